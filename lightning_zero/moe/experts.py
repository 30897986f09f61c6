"""The feed-forward networks of `MoE`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero.moe.grouped import grouped_linear
from lightning_zero.moe.pairs import Pairs

Activation = Callable[[Tensor], Tensor]


class Experts(nn.Module):
    """Keeps the contract in Note [Experts]. If gated, each `up_proj` has the gate's rows first."""

    def __init__(
        self, hidden_size: int, size: int, num_experts: int, gated: bool, activation: Activation, **factory: Any
    ) -> None:
        super().__init__()
        self.num_experts, self.gated, self.activation = num_experts, gated, activation
        self.up_proj = nn.Parameter(torch.empty(num_experts, size * (1 + gated), hidden_size, **factory))
        self.down_proj = nn.Parameter(torch.empty(num_experts, hidden_size, size, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each expert starts as an `nn.Linear` would."""
        for weight in (self.up_proj, self.down_proj):
            bound = weight.shape[-1] ** -0.5
            nn.init.uniform_(weight, -bound, bound)

    def forward(self, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        # The last expert also takes the pairs that have none, with no weight: leaving them out would stall a GPU.
        pairs = Pairs(index.clamp(max=self.num_experts - 1), self.num_experts)
        ends = pairs.bounds[1:].int()
        inner = _activate(grouped_linear(pairs.rows(hidden), self.up_proj, ends), self.gated, self.activation)
        rows = grouped_linear(inner, self.down_proj, ends)
        return pairs.combine(rows, weights.masked_fill(index >= self.num_experts, 0))

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, up_proj={tuple(self.up_proj.shape[1:])}, gated={self.gated}"


class SharedExperts(nn.Module):
    """The sum of several experts that see every token is one wider network."""

    def __init__(self, hidden_size: int, size: int, gated: bool, activation: Activation, **factory: Any) -> None:
        super().__init__()
        self.gated, self.activation = gated, activation
        self.up_proj = nn.Linear(hidden_size, size * (1 + gated), bias=False, **factory)
        self.down_proj = nn.Linear(size, hidden_size, bias=False, **factory)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(_activate(self.up_proj(hidden), self.gated, self.activation))


def _activate(projected: Tensor, gated: bool, activation: Activation) -> Tensor:
    if not gated:
        return activation(projected)
    gate, value = projected.chunk(2, dim=-1)
    return activation(gate) * value
