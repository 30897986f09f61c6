"""Turns tokens into rows that are sorted by expert, and the experts' results back into tokens.

Note [Pairs]: a token that chose k experts makes k (token, expert) *pairs*, and each pair is one *row* of an expert's
input. A pair whose index is `num_experts` has no expert: it is padding, or was dropped.
"""

from __future__ import annotations

import torch
from torch import Tensor


class Pairs:
    """Nothing here makes the host wait for the device, or adds floats in an order that can vary.

    Attributes:
        bounds: Expert e has the rows from `bounds[e]` to `bounds[e + 1]`. Those without an expert come last.
    """

    def __init__(self, index: Tensor, num_experts: int) -> None:
        experts, self._order = index.flatten().sort(stable=True)
        self._shape = index.shape
        self.bounds = torch.searchsorted(experts, torch.arange(num_experts + 1, device=index.device))

    @property
    def row_numbers(self) -> Tensor:
        """Of each pair, in the shape of the index."""
        numbers = torch.arange(len(self._order), device=self._order.device)
        return torch.empty_like(numbers).scatter_(0, self._order, numbers).view(self._shape)

    def rows(self, hidden: Tensor) -> Tensor:
        rows = hidden.new_empty(len(self._order), hidden.shape[1])
        return rows.index_put_((self.row_numbers,), hidden.unsqueeze(1))

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum. The rows without an expert may be left off."""
        create = rows.new_empty if len(rows) == len(self._order) else rows.new_zeros
        unsorted = create(len(self._order), rows.shape[1]).index_copy_(0, self._order[: len(rows)], rows)
        return (unsorted.unflatten(0, self._shape) * weights.unsqueeze(-1)).sum(1).to(rows.dtype)
