"""The feed-forward networks of `MoE`, and the token permutation and grouped linear layer that they run on.

A token that chose k experts becomes k *rows*, one in the input of each. An index of `num_experts` means that the row
has no expert, because it is padding or was dropped.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class TokenPermutation:
    """Sorts tokens into rows by expert, and combines the experts' results into tokens again.

    It never makes the host wait for the device, and never adds floats in an order that can vary.

    Attributes:
        bounds: Expert e has the rows from `bounds[e]` to `bounds[e + 1]`. Rows without an expert come last.
    """

    def __init__(self, index: Tensor, num_experts: int) -> None:
        experts, self._order = index.flatten().sort(stable=True)
        self._shape = index.shape
        self.bounds = torch.searchsorted(experts, torch.arange(num_experts + 1, device=index.device))

    @property
    def row_numbers(self) -> Tensor:
        """The row that each choice of an expert becomes, in the shape of the index."""
        numbers = torch.arange(len(self._order), device=self._order.device)
        return torch.empty_like(numbers).scatter_(0, self._order, numbers).view(self._shape)

    def rows(self, hidden: Tensor) -> Tensor:
        rows = hidden.new_empty(len(self._order), hidden.shape[1])
        return rows.index_put_((self.row_numbers,), hidden.unsqueeze(1))

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Return the weighted sum of each token's rows. `rows` may omit those without an expert."""
        create = rows.new_empty if len(rows) == len(self._order) else rows.new_zeros
        unsorted = create(len(self._order), rows.shape[1]).index_copy_(0, self._order[: len(rows)], rows)
        return (unsorted.unflatten(0, self._shape) * weights.unsqueeze(-1)).sum(1).to(rows.dtype)


class HostCounts:
    """Each expert's number of rows as the host knows it. Unless they are given, they are read once, if ever needed."""

    def __init__(self, counts: list[int] | None = None) -> None:
        self._counts = counts

    def of(self, ends: Tensor) -> list[int]:
        if self._counts is None:
            self._counts = [stop - start for start, stop in pairwise([0, *ends.tolist()])]
        return self._counts


Activation = Callable[[Tensor], Tensor]


class Experts(nn.Module):
    """The routed experts, with their weights stacked as `parallel/expert/find.py` requires.

    If they are gated, the first half of each expert's `up_proj` is the gate.
    """

    def __init__(
        self, hidden_size: int, size: int, num_experts: int, gated: bool, activation: Activation, **factory: Any
    ) -> None:
        super().__init__()
        self.num_experts = num_experts
        self.gated = gated
        self.activation = activation
        self.up_proj = nn.Parameter(torch.empty(num_experts, size * (1 + gated), hidden_size, **factory))
        self.down_proj = nn.Parameter(torch.empty(num_experts, hidden_size, size, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialize each expert as an `nn.Linear` would be."""
        for weight in (self.up_proj, self.down_proj):
            bound = weight.shape[-1] ** -0.5
            nn.init.uniform_(weight, -bound, bound)

    def forward(self, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        return self._run(hidden, index, weights, HostCounts())

    def _run(self, hidden: Tensor, index: Tensor, weights: Tensor, counts: HostCounts) -> Tensor:
        # Rows without an expert go to the last one, with weight 0. Removing them would make the host wait for the GPU.
        pairs = TokenPermutation(index.clamp(max=self.num_experts - 1), self.num_experts)
        ends = pairs.bounds[1:].int()
        projected = grouped_linear(pairs.rows(hidden), self.up_proj, ends, counts)
        rows = grouped_linear(_activate(projected, self.gated, self.activation), self.down_proj, ends, counts)
        return pairs.combine(rows, weights.masked_fill(index >= self.num_experts, 0))

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, up_proj={tuple(self.up_proj.shape[1:])}, gated={self.gated}"


class SharedExperts(nn.Module):
    """The experts that see every token. Their sum is computed as one wider network."""

    def __init__(self, hidden_size: int, size: int, gated: bool, activation: Activation, **factory: Any) -> None:
        super().__init__()
        self.gated = gated
        self.activation = activation
        self.up_proj = nn.Linear(hidden_size, size * (1 + gated), bias=False, **factory)
        self.down_proj = nn.Linear(size, hidden_size, bias=False, **factory)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(_activate(self.up_proj(hidden), self.gated, self.activation))


def _activate(projected: Tensor, gated: bool, activation: Activation) -> Tensor:
    if not gated:
        return activation(projected)
    gate, value = projected.chunk(2, dim=-1)
    return activation(gate) * value


_CPU_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CUDA_GENERATIONS = (9, 10)  # major compute capabilities
_ALIGNMENT = 16  # bytes
_TOO_MANY_GROUPS = 1024  # for CUDA's kernel


@torch.compiler.disable  # the compiler supports `grouped_mm` only in bfloat16
def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor, counts: HostCounts | None = None) -> Tensor:
    """Apply `weight[e]`, of shape (out, in), to the rows from `ends[e - 1]` to `ends[e]`.

    An expert that has no rows gets a zero gradient.
    """
    if (dtype := autocast_dtype(rows)) is not None:  # the kernel ignores autocast
        rows = rows.to(dtype)
        weight = weight.to(dtype)
    if _suits_kernel(rows, weight):
        return F.grouped_mm(rows, weight.mT, offs=ends)
    stretches = rows.split((counts or HostCounts()).of(ends))
    return torch.cat([F.linear(*operands) for operands in zip(stretches, weight.unbind(), strict=True)])


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Return the dtype to which autocast would cast this input of a matrix product, or None if it would not."""
    device = tensor.device.type
    casts = tensor.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if casts else None


def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `grouped_mm` runs without a wait for the device.

    Without a kernel it reads the offsets on the host and loops, in each of a layer's six products.
    """
    if device.type != "cuda":
        return device.type == "cpu" and dtype in _CPU_DTYPES
    is_nvidia = torch.version.hip is None  # AMD's cards report such capabilities too
    return dtype == torch.bfloat16 and is_nvidia and torch.cuda.get_device_capability(device)[0] in _CUDA_GENERATIONS


def _suits_kernel(rows: Tensor, weight: Tensor) -> bool:
    offsets = rows.data_ptr(), weight.data_ptr(), *(size * weight.itemsize for size in weight.shape[1:])
    return (
        _has_kernel(rows.device, weight.dtype)
        and hasattr(F, "grouped_mm")
        and len(rows) > 0
        and len(weight) < _TOO_MANY_GROUPS
        and weight.is_contiguous()
        and not any(offset % _ALIGNMENT for offset in offsets)
    )
