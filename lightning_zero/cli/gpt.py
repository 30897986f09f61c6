"""A byte-level GPT."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

VOCABULARY_SIZE = 256


class Shape(NamedTuple):
    width: int
    layers: int
    tokens: int
    """The length of the one sequence that a rank trains on in a step."""


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_width = math.gcd(width, 64)
        self.attention_norm = nn.LayerNorm(width)
        # The true gradient of a key bias is zero. Adam would blow its rounding noise up into weight differences.
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.attention_output = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self._attend(self.attention_norm(hidden))
        return hidden + self.mlp(hidden)

    def _attend(self, hidden: Tensor) -> Tensor:
        heads = self.query_key_value(hidden).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
        query, key, value = heads.chunk(3, dim=1)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.attention_output(attended.transpose(1, 2).reshape_as(hidden))


class ByteGPT(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, shape.width)
        self.positions = nn.Parameter(torch.zeros(shape.tokens, shape.width))
        self.blocks = nn.Sequential(*(Block(shape.width) for _ in range(shape.layers)))
        self.head = nn.Sequential(nn.LayerNorm(shape.width), nn.Linear(shape.width, VOCABULARY_SIZE))

    def forward(self, tokens: Tensor) -> Tensor:
        """The logits of each position's next byte."""
        return self.head(self.blocks(self.embedding(tokens) + self.positions[: tokens.shape[1]]))


def parameter_sizes(shape: Shape) -> list[int]:
    with torch.device("meta"):
        return [parameter.numel() for parameter in ByteGPT(shape).parameters()]
