"""The router, which chooses each token's experts, and the capacity limit on its choices."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_zero.moe._private_torch import KeepsBufferDtypes
from lightning_zero.moe.experts import TokenPermutation

Scoring = Literal["softmax", "sigmoid"]
Total = Callable[[Tensor], Tensor]

_TINY = 1e-20  # sigmoid scores can all be zero


class Choice(NamedTuple):
    """The router's output for one batch of tokens, with its unweighted losses."""

    experts: Tensor  # indices of shape (tokens, top_k), with `num_experts` for padding
    weights: Tensor
    load: Tensor  # how many tokens chose each expert
    aux_loss: Tensor
    z_loss: Tensor


class Router(KeepsBufferDtypes):
    """Scores the experts for each token in at least float32, and chooses the best `top_k`.

    Its `selection_bias` stays in float32, since 16 bits would round each update away.
    """

    selection_bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        scoring: Scoring,
        normalize: bool,
        has_bias: bool,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.top_k = top_k
        self.scoring = scoring
        self.normalize = normalize
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, **factory))
        bias = torch.empty(num_experts, dtype=torch.float32, device=self.weight.device) if has_bias else None
        self.register_buffer("selection_bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.selection_bias is not None:
            self.selection_bias.zero_()

    def forward(self, tokens: Tensor, is_padding: Tensor | None, total: Total = lambda term: term) -> Choice:
        """`total` completes a sum over the tokens, if other ranks have some of them."""
        dtype = torch.promote_types(tokens.dtype, torch.float32)
        with torch.autocast(tokens.device.type, enabled=False):
            logits = F.linear(tokens.to(dtype), self.weight.to(dtype))
        scores = logits.softmax(-1) if self.scoring == "softmax" else logits.sigmoid()
        preferences = scores.detach() if self.selection_bias is None else scores.detach() + self.selection_bias
        index = preferences.topk(self.top_k).indices
        weights = _shares(scores.gather(1, index)) if self.normalize else scores.gather(1, index)
        if is_padding is not None:
            index = index.masked_fill(is_padding, logits.shape[1])
        load = total(count_by_expert(index, logits.shape[1]))
        probabilities = scores if self.scoring == "softmax" else _shares(scores)
        fractions = load.to(dtype) / load.sum().clamp(min=1)
        values = torch.cat([probabilities, logits.logsumexp(-1, keepdim=True).square()], 1)
        if is_padding is not None:
            values = values.masked_fill(is_padding, 0)
        means = total(values.sum(0)) / (load.sum() // self.top_k).clamp(min=1)
        return Choice(index, weights, load, len(load) * (fractions * means[:-1]).sum(), means[-1])

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, scoring={self.scoring!r}, normalize={self.normalize}"


def count_by_expert(index: Tensor, num_experts: int) -> Tensor:
    """Count the choices of each expert. `bincount` would do so too, but makes the host wait for the device."""
    pairs = index.flatten()
    return pairs.new_zeros(num_experts + 1).index_add_(0, pairs, torch.ones_like(pairs))[:-1]


def capacity_for(load: Tensor, factor: float, least: int) -> Tensor:
    """Return `factor` times an even load, rounded up. It uses integers, since float error could round up too far."""
    numerator, denominator = (Fraction(factor).limit_denominator(1000) / len(load)).as_integer_ratio()
    return ((load.sum() * numerator + denominator - 1) // denominator).clamp(min=least)


def within_capacity(index: Tensor, num_experts: int, capacity: Tensor) -> Tensor:
    """Drop the choices that exceed their expert's capacity. First choices have priority, and then earlier tokens."""
    queues = TokenPermutation(index.T, num_experts)
    places = queues.row_numbers.T - queues.bounds[index]
    return index.masked_fill(places >= capacity, num_experts)


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + _TINY)
