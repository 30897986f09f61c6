"""Describes how tensor or expert parallelism has split a parameter.

Every rank has exactly one local slice of each split parameter, and the ranks that have the same slice are its replicas.
All slices of a parameter have one shape: a short one is padded with zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.mesh import MeshAxis, Partition

Ranges = tuple[tuple[int, int], ...]  # (start, stop) pairs

PLACEMENT = "_lightning_zero_placement"  # the attribute that holds a parameter's non-default placement


@dataclass(frozen=True)
class Split:
    """How a full tensor is sliced: rank i of `axis` holds the index ranges `ranges_by_rank[i]` along `dim`."""

    full_shape: tuple[int, ...]
    dim: int
    ranges_by_rank: tuple[Ranges, ...]
    axis: MeshAxis

    @property
    def local_shape(self) -> tuple[int, ...]:
        length = max(sum(stop - start for start, stop in ranges) for ranges in self.ranges_by_rank)
        return (*self.full_shape[: self.dim], length, *self.full_shape[self.dim + 1 :])

    def spans(self, rank: int | None = None) -> list[tuple[int, int, int]]:
        """List (start in the full tensor, start in the local slice, length) for each range of a slice.

        `rank` is a rank of the axis, and defaults to this rank.
        """
        spans = []
        offset = 0
        for start, stop in self.ranges_by_rank[self.axis.rank if rank is None else rank]:
            spans.append((start, offset, stop - start))
            offset += stop - start
        return spans

    def slice(self, full: Tensor, rank: int | None = None) -> Tensor:
        """Copy a local slice of `full` into new memory. `rank` is as for `spans`."""
        local = full.new_zeros(self.local_shape)
        for start, offset, length in self.spans(rank):
            local.narrow(self.dim, offset, length).copy_(full.narrow(self.dim, start, length))
        return local

    @torch.no_grad()
    def all_gather(self, local: Tensor) -> Tensor:
        """All-gather the local slices into the full tensor, on the axis's device. All its ranks must call this."""
        own = local.detach().to(self.axis.device).contiguous()
        slices = own.new_empty(self.axis.size, *own.shape)
        all_bytes, own_bytes = (tensor.view(-1).view(torch.uint8) for tensor in (slices, own))  # gloo lacks some dtypes
        _private_torch.all_gather(all_bytes, own_bytes, self.axis.group).wait()
        return self.join(slices.unbind())

    def join(self, slices: Sequence[Tensor]) -> Tensor:
        """Copy all ranks' local slices into a new full tensor."""
        full = slices[0].new_empty(self.full_shape)
        for number, theirs in enumerate(slices):
            for start, offset, length in self.spans(number):
                full.narrow(self.dim, start, length).copy_(theirs.narrow(self.dim, offset, length))
        return full


@dataclass(frozen=True)
class Placement:
    """Which slice of a full tensor a rank's parameter is, and which ranks hold the same slice.

    ZeRO shards a parameter's gradient and optimizer state among those replicas; that does not show here.

    Attributes:
        split_dim: The dimension along which the full tensor is split, or None if the parameter is not split.
        split_size: The number of slices.
        replica_group: The ranks that hold this same slice; None outside a distributed run.
        replica_size: The number of those ranks.
    """

    split_dim: int | None
    split_size: int
    replica_group: dist.ProcessGroup | None
    replica_size: int
    _split: Split | None = field(default=None, repr=False)
    _divisor: int | None = field(default=None, repr=False)  # divides the summed gradient; None for the world size
    _has_backward_collectives: bool = field(default=False, repr=False)  # see `ExchangeSchedule`
    _model_parallel: Any = field(default=None, repr=False, compare=False)  # the `ModelParallel` that made it

    @property
    def _replicas(self) -> Partition | None:
        """The groups of ranks that hold the same slice, or None if the parameter is not split."""
        return None if self._split is None else self._split.axis.partition.across


def placement(parameter: Tensor) -> Placement:
    """Return the placement of `parameter`. It is replicated unless `parallelize` or a strategy has split it."""
    if not isinstance(parameter, Tensor):
        raise TypeError(f"placement() takes a parameter, such as `layer.weight`, not a {type(parameter).__name__}.")
    if PLACEMENT in vars(parameter):
        vars(parameter)[PLACEMENT]._model_parallel.known_to_user.add(id(parameter))
    return placement_of(parameter)


def is_known_to_user(parameter: Tensor) -> bool:
    """Whether the user's code has asked for this split parameter's placement, and so knows that it has a slice."""
    return id(parameter) in vars(parameter)[PLACEMENT]._model_parallel.known_to_user


def placement_of(parameter: Tensor) -> Placement:
    if PLACEMENT in vars(parameter):
        return vars(parameter)[PLACEMENT]
    if not (dist.is_available() and dist.is_initialized()):
        return Placement(None, 1, None, 1)
    return Placement(None, 1, dist.group.WORLD, dist.get_world_size())


def split_of(value: object) -> Split | None:
    found = vars(value).get(PLACEMENT) if isinstance(value, Tensor) else None
    return None if found is None else found._split


def full_shape_of(tensor: Tensor) -> tuple[int, ...]:
    return split.full_shape if (split := split_of(tensor)) else tuple(tensor.shape)
