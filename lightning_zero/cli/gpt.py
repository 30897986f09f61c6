"""A byte-level GPT."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_zero.moe import MoE

VOCABULARY_SIZE = 256
EXPERTS = 8


class Shape(NamedTuple):
    width: int
    layers: int
    tokens: int
    """The length of the one sequence that a rank trains on in a step."""

    @property
    def heads(self) -> int:
        return self.width // math.gcd(self.width, 64)


class MixtureShape(Shape):
    """A mixture-of-experts model: each block has an MoE layer in place of its MLP."""

    experts = EXPERTS
    top_k = 2
    expert_widths = 2
    """An expert's hidden size, as a multiple of `width`."""


class TransformersShape(Shape):
    """Hugging Face's GPT-2 with a real tokenizer's number of words, so that its logits fill most of the memory."""

    vocabulary = 32768


def transformers_gpt(shape: TransformersShape) -> nn.Module:
    import transformers

    sizes = {"n_embd": shape.width, "n_layer": shape.layers, "n_head": shape.heads, "n_positions": shape.tokens + 1}
    config = transformers.GPT2Config(vocab_size=shape.vocabulary, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.width
        self.head_width = shape.width // shape.heads
        self.attention_norm = nn.LayerNorm(width)
        # No bias: a key bias has zero gradient, and Adam would amplify its rounding noise until the two runs differ.
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.attention_output = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width))
        if isinstance(shape, MixtureShape):
            self.mlp.append(MoE(width, shape.expert_widths * width, shape.experts, shape.top_k, bias_update_rate=0.01))
        else:
            self.mlp.extend([nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)])

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self._attend(self.attention_norm(hidden))
        return hidden + self.mlp(hidden)

    def _attend(self, hidden: Tensor) -> Tensor:
        heads = self.query_key_value(hidden).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
        query, key, value = heads.chunk(3, dim=1)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.attention_output(attended.transpose(1, 2).flatten(2))


class ByteGPT(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, shape.width)
        self.positions = nn.Parameter(torch.zeros(shape.tokens, shape.width))
        self.blocks = nn.Sequential(*(Block(shape) for _ in range(shape.layers)))
        self.head = nn.Sequential(nn.LayerNorm(shape.width), nn.Linear(shape.width, VOCABULARY_SIZE))

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the logits for the next byte at each position."""
        return self.head(self.blocks(self.embedding(tokens) + self.positions[: tokens.shape[1]]))


def tensor_parallel_plan(shape: Shape) -> dict[str, str]:
    plan = {"blocks.*.query_key_value": "packed_colwise:3", "blocks.*.attention_output": "rowwise"}
    mlp = {"blocks.*.mlp.1": "colwise", "blocks.*.mlp.3": "rowwise"}
    return plan if isinstance(shape, MixtureShape) else plan | mlp


def build_gpt(shape: Shape) -> nn.Module:
    return transformers_gpt(shape) if isinstance(shape, TransformersShape) else ByteGPT(shape)


def parameter_sizes(shape: Shape) -> list[int]:
    with torch.device("meta"):
        return [parameter.numel() for parameter in build_gpt(shape).parameters()]
