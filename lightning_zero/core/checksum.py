"""Small numbers by which ranks tell whether they have the same values."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

DIFFERENT_WRITES = (
    "The ranks wrote different values in `gathered()`. Each keeps only its own piece, so all must make the same "
    "change: seed them alike, or broadcast the new values inside the block."
)


def digest(value: object) -> int:
    """32 bits of `repr(value)`. Unlike `hash`, they are the same in every process."""
    return zlib.crc32(repr(value).encode())


@torch.no_grad()
def checksum(tensors: Iterable[Tensor]) -> int:
    """Of the bits, since a sum of floats would miss a small change; and of every third word, for changes of order."""
    sums = []
    for tensor in tensors:
        words = tensor.detach().reshape(-1).view(torch.uint8)
        words = words.view(torch.int32) if len(words) % 4 == 0 else words
        sums += [words.sum(dtype=words.dtype).long(), words[::3].sum(dtype=words.dtype).long()]
    return digest(torch.stack(sums).tolist() if sums else [])
