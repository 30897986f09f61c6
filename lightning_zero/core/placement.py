"""Where a parameter lives.

Note [Parts]: a parameter is *whole*, or one *part* of a whole tensor. Every rank has exactly one part of each, and the
ranks that have the same part are its *replicas*. All parts have one shape: a short one is filled up with zeros.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.mesh import MeshAxis, Partition

Ranges = tuple[tuple[int, int], ...]  # (start, stop) pairs

PLACEMENT = "_lightning_zero_placement"  # an attribute of each parameter that has no default placement


@dataclass(frozen=True)
class Split:
    """How a whole tensor is cut. `parts[i]` lists the indices along `dim` that the team's rank i has."""

    full_shape: tuple[int, ...]
    dim: int
    parts: tuple[Ranges, ...]
    axis: MeshAxis

    @property
    def local_shape(self) -> tuple[int, ...]:
        length = max(sum(stop - start for start, stop in ranges) for ranges in self.parts)
        return (*self.full_shape[: self.dim], length, *self.full_shape[self.dim + 1 :])

    def stretches(self, part: int | None = None) -> list[tuple[int, int, int]]:
        """Of a part, this rank's by default: where each range starts in the whole and in the part, and its length."""
        stretches = []
        offset = 0
        for start, stop in self.parts[self.axis.rank if part is None else part]:
            stretches.append((start, offset, stop - start))
            offset += stop - start
        return stretches

    def cut(self, full: Tensor) -> Tensor:
        """This rank's part, in memory of its own."""
        part = full.new_zeros(self.local_shape)
        for start, offset, length in self.stretches():
            part.narrow(self.dim, offset, length).copy_(full.narrow(self.dim, start, length))
        return part

    @torch.no_grad()
    def join(self, part: Tensor) -> Tensor:
        """The whole tensor, on the team's device. Every rank of the team calls it."""
        own = part.detach().to(self.axis.device).contiguous()
        parts = own.new_empty(self.axis.size, *own.shape)
        full = own.new_empty(self.full_shape)
        all_bytes, own_bytes = (tensor.view(-1).view(torch.uint8) for tensor in (parts, own))  # gloo lacks some dtypes
        _private_torch.all_gather(all_bytes, own_bytes, self.axis.group).wait()
        for number, theirs in enumerate(parts):
            for start, offset, length in self.stretches(number):
                full.narrow(self.dim, start, length).copy_(theirs.narrow(self.dim, offset, length))
        return full


@dataclass(frozen=True)
class Placement:
    """Which part of a whole tensor a rank's parameter is, and which ranks hold the same part.

    ZeRO shards a parameter's gradient and optimizer state among those replicas; that does not show here.

    Attributes:
        split_dim: The dimension along which the whole tensor is split, or None if the parameter is whole.
        split_size: The number of parts.
        replica_group: The ranks that hold this same part; None outside a distributed run.
        replica_size: How many they are.
    """

    split_dim: int | None
    split_size: int
    replica_group: dist.ProcessGroup | None
    replica_size: int
    _split: Split | None = field(default=None, repr=False)
    _divisor: int | None = field(default=None, repr=False)  # of the replicas' summed gradient; None for the world size
    _has_backward_collectives: bool = field(default=False, repr=False)  # see `GatedReduction`
    _model_parallel: Any = field(default=None, repr=False, compare=False)  # which made it

    @property
    def _replicas(self) -> Partition | None:
        """None for all ranks."""
        return None if self._split is None else self._split.axis.partition.across


def placement(parameter: Tensor) -> Placement:
    """Where `parameter` lives. Unless `parallelize` or a strategy has split it, it is whole, on every rank."""
    if not isinstance(parameter, Tensor):
        raise TypeError(f"placement() takes a parameter, such as `layer.weight`, not a {type(parameter).__name__}.")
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
