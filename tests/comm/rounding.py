"""The int8 rule, written apart from the codec."""

import torch


def rounded(values):
    """What is left of a 1-D tensor after a trip through int8."""
    blocks = []
    for block in values.float().split(256):
        scale = block.abs().max() / 127
        blocks.append((block / scale).round() * scale if scale else block)
    return torch.cat(blocks)
