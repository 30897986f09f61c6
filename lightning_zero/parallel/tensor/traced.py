"""The autograd functions of `layers.py` in a form that `torch.compile` takes into its graph.

They use torch's functional collectives, and take only tensors and constants. Dynamo does not look inside an
`allow_in_graph` function. The backend does, by running it as ordinary Python on stand-ins for the tensors.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_zero import _private_torch
from lightning_zero.core.placement import Split


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, full: Tensor, group_name: str) -> Tensor:
        ctx.group_name = group_name
        ctx.opens_region = True
        return full.view_as(full)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Reduce.apply(gradient, ctx.group_name), None


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, group_name: str) -> Tensor:
        ctx.group_name = group_name
        ctx.closes_region = True
        return _private_torch.functional_all_reduce(term, group_name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Copy.apply(gradient, ctx.group_name), None


class _Stack(torch.autograd.Function):
    """All-gathers the ranks' parts along a new first dimension."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, rank: int, size: int, group_name: str) -> Tensor:
        ctx.group = rank, size, group_name
        ctx.closes_region = True
        return _private_torch.functional_all_gather(part, size, group_name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Select.apply(gradient, *ctx.group), None, None, None


class _Select(torch.autograd.Function):
    """Takes this rank's part out of such a stack."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, rank: int, size: int, group_name: str) -> Tensor:
        ctx.group = rank, size, group_name
        ctx.opens_region = True
        return parts[rank].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Stack.apply(gradient, *ctx.group), None, None, None


# The latest copy, by its input's id and version, its group, and the saved-tensor hooks: a recomputation could not share
# a copy from outside its activation checkpoint. The input is kept so that its id stays taken. Dynamo must not see this
# state, since it refuses side effects inside a checkpoint.
_latest: dict[tuple[int, int, str, object], tuple[Tensor, Tensor]] = {}


@torch.compiler.allow_in_graph
def copy(full: Tensor, group_name: str) -> Tensor:
    """As `Region.copy`: layers with the same input share one all-reduce of its gradient."""
    if not (full.requires_grad and torch.is_grad_enabled()):
        return full.view_as(full)
    key = id(full), _private_torch.version(full), group_name, _private_torch.innermost_saved_tensor_hooks()
    if key not in _latest:
        forget_copy()
        _latest[key] = full, _Copy.apply(full, group_name)
    return _latest[key][1].view_as(full)  # each node of a graph needs a tensor of its own


def forget_copy() -> None:
    _latest.clear()


@torch.compiler.allow_in_graph
def reduce(term: Tensor, group_name: str) -> Tensor:
    forget_copy()
    return _Reduce.apply(term, group_name)


@torch.compiler.allow_in_graph
def _stack(part: Tensor, rank: int, size: int, group_name: str) -> Tensor:
    return _Stack.apply(part, rank, size, group_name)


@torch.compiler.allow_in_graph
def _select(parts: Tensor, rank: int, size: int, group_name: str) -> Tensor:
    return _Select.apply(parts, rank, size, group_name)


def gather(part: Tensor, weight_split: Split, group_name: str) -> Tensor:
    axis = weight_split.axis
    parts = _stack(part, axis.rank, axis.size, group_name)
    spans = sorted([(*span, rank) for rank in range(axis.size) for span in weight_split.spans(rank)])
    return torch.cat([parts[rank].narrow(-1, offset, length) for _, offset, length, rank in spans], -1)


def scatter(full: Tensor, weight_split: Split, group_name: str) -> Tensor:
    axis = weight_split.axis
    width = weight_split.local_shape[weight_split.dim]
    parts = [torch.cat([full[..., start:stop] for start, stop in own], -1) for own in weight_split.ranges_by_rank]
    padded = torch.stack([F.pad(part, (0, width - part.shape[-1])) for part in parts])
    return _select(padded, axis.rank, axis.size, group_name)
