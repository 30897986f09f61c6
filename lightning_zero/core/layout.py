"""Which parameters travel together, and which rank owns what. Arithmetic only: nothing is allocated or sent.

Note [Terms]: a *bucket* is a list of parameters, its *members*, laid end to end in memory order. Its *bounds* cut it
into one *chunk* per rank. The part of a member that lies in a rank's chunk is that rank's *piece* of it.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_zero.comm.partition import Partition
from lightning_zero.errors import SetupError

ALIGNMENT = 8  # elements; CUDA's fused kernels vectorize only over aligned pointers
LARGE_BYTES = 2**18  # from here on, a message of its own costs less than a copy


class Sharding(IntEnum):
    """How a parameter's update is shared out. Where two optimizers disagree, the larger value serves both."""

    SLICED = 0  # cut anywhere
    OWNED = 1  # whole, on one rank
    REPLICATED = 2  # whole, on every rank
    SPARSE = 3  # whole, on every rank, from sparse gradients


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Geometry:
        """A tensor's layout; for one with gaps or overlaps, that of its gradient."""
        stride = tensor.stride() if is_dense(tensor) else torch.empty(tensor.shape, device="meta").stride()
        return cls(tuple(tensor.shape), stride, tensor.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def view(self, flat: Tensor, offset: int = 0) -> Tensor:
        return flat.as_strided(self.shape, self.stride, flat.storage_offset() + offset)

    def flatten(self, tensor: Tensor) -> Tensor:
        """The elements in this layout's memory order: a view if `tensor` has this layout, otherwise a copy."""
        if tensor.stride() != self.stride:
            tensor = tensor.new_empty_strided(self.shape, self.stride).copy_(tensor)
        return tensor.as_strided((tensor.numel(),), (1,))


class Member(NamedTuple):
    """A parameter, as the layout sees it. Only members of one family share a bucket."""

    key: int
    geometry: Geometry
    sharding: Sharding
    family: tuple[int, ...]  # the optimizers that hold it
    unit: int | None = None  # at stage 3, the unit with which its values are gathered
    trains: bool = True  # only a unit has members that do not
    replicas: Partition | None = None  # the ranks that have the same values; None for all
    divisor: int | None = None  # of their summed gradient; None for the world size


class Piece(NamedTuple):
    position: int  # of the member in its bucket
    geometry: Geometry
    start: int  # in the member
    stop: int
    chunk_offset: int

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.geometry.numel

    def of_whole(self, tensor: Tensor) -> Tensor:
        """This piece of a tensor that has the member's shape. A whole member keeps that shape; a part is 1-D."""
        flat = self.geometry.flatten(tensor)
        return self.geometry.view(flat) if self.is_whole else flat[self.start : self.stop]

    def of_chunk(self, chunk: Tensor) -> Tensor:
        if self.is_whole:
            return self.geometry.view(chunk, self.chunk_offset)
        return chunk[self.chunk_offset : self.chunk_offset + self.stop - self.start]


@dataclass(frozen=True)
class Bucket:
    members: tuple[Member, ...]
    bounds: tuple[int, ...] = field(repr=False)
    rank: int

    def __hash__(self) -> int:
        return self.key

    @property
    def key(self) -> int:
        return self.members[0].key

    @property
    def unit(self) -> int | None:
        return self.members[0].unit

    @property
    def arrangement(self) -> tuple[object, ...]:
        """Equal for buckets whose chunks hold the same elements."""
        return self.bounds, *((member.key, member.geometry) for member in self.members)

    @property
    def sharding(self) -> Sharding:
        return self.members[0].sharding

    @property
    def is_sharded(self) -> bool:
        return self.sharding < Sharding.REPLICATED

    @property
    def dtype(self) -> torch.dtype:
        return self.members[0].geometry.dtype

    @property
    def size(self) -> int:
        """In elements, with the padding at its end."""
        return self.bounds[-1]

    @property
    def chunk_size(self) -> int:
        return self.bounds[self.rank + 1] - self.bounds[self.rank]

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """Where each member starts, and where the last one ends."""
        return tuple(accumulate((member.geometry.numel for member in self.members), initial=0))

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        """This rank's."""
        low, high = self.bounds[self.rank : self.rank + 2]
        pieces = []
        for position, member in enumerate(self.members):
            offset = self.offsets[position]
            start, stop = max(offset, low), min(self.offsets[position + 1], high)
            if stop > start:
                pieces.append(Piece(position, member.geometry, start - offset, stop - offset, start - low))
        return tuple(pieces)


def plan_buckets(
    members: Sequence[Member], bucket_bytes: int, rank: int, world_size: int, shard_size: int | None = None
) -> list[Bucket]:
    """Buckets for members that are listed in the order their gradients come, in the order they fill up."""
    seats: dict[Partition | None, tuple[int, int]] = {}
    owners: dict[int, int] = {}
    for replicas in dict.fromkeys(member.replicas for member in members):
        sharers = sharers_among(replicas, world_size, shard_size)
        seats[replicas] = (rank, world_size) if sharers is None else (sharers.position_of(rank), sharers.size)
        owned = [member for member in members if member.sharding is Sharding.OWNED and member.replicas == replicas]
        owners |= _balance(owned, seats[replicas][1])
    arrival = {member.key: position for position, member in enumerate(members)}
    runs = sorted(_runs(members, bucket_bytes), key=lambda run: arrival[run[-1].key])
    return [_lay_out(run, owners, *seats[run[0].replicas]) for run in runs]


@lru_cache(maxsize=64)
def sharers_among(replicas: Partition | None, world_size: int, shard_size: int | None) -> Partition | None:
    """The ranks over which a bucket is cut: its replicas within one block of `shard_size` ranks. None for all."""
    if shard_size is None or shard_size == world_size:
        return replicas
    sharers = (replicas or Partition((tuple(range(world_size)),))).cut_by(lambda rank: rank // shard_size)
    if not sharers.is_even:
        raise SetupError(
            f"`shard_size={shard_size}` would cut some parameters into more pieces than others. It must divide the "
            f"{world_size} ranks, and be a multiple of the number of ranks that split a layer."
        )
    return sharers


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])).is_contiguous()


def _runs(members: Iterable[Member], bucket_bytes: int) -> list[list[Member]]:
    runs: list[list[Member]] = []
    filling: dict[Hashable, tuple[list[Member], int]] = {}
    for member in members:
        kind = member.geometry.dtype, *member[2:]  # all but its key and shape
        nbytes = member.geometry.nbytes if member.unit is None else 0  # a unit travels in one piece
        if nbytes >= bucket_bytes or member.sharding is Sharding.SPARSE:
            runs.append([member])  # alone, it needs no packing
            continue
        run, filled = filling.pop(kind, ([], 0))
        if not run:
            runs.append(run)
        run.append(member)
        if filled + nbytes < bucket_bytes:
            filling[kind] = run, filled + nbytes
    return runs


def _balance(members: Iterable[Member], world_size: int) -> dict[int, int]:
    """An owner for each member: the largest goes first, to the rank that has least."""
    loads, owners = [(0, rank) for rank in range(world_size)], {}
    for member in sorted(members, key=lambda member: (-member.geometry.nbytes, member.key)):
        load, owners[member.key] = loads[0]
        heapq.heapreplace(loads, (load + member.geometry.nbytes, owners[member.key]))
    return owners


def _lay_out(run: list[Member], owners: dict[int, int], rank: int, world_size: int) -> Bucket:
    def position(member: Member) -> tuple[int, bool, bool, int]:
        # Odd sizes go last, so that the rest stay aligned; small ones go together, so that they share a message.
        geometry = member.geometry
        return owners.get(member.key, 0), geometry.numel % ALIGNMENT > 0, geometry.nbytes < LARGE_BYTES, member.key

    members, sizes = tuple(sorted(run, key=position)), [0] * world_size
    if members[0].sharding is Sharding.SLICED:
        total = sum(member.geometry.numel for member in members)
        sizes = [-(-total // (world_size * ALIGNMENT)) * ALIGNMENT] * world_size
    else:
        for member in members:
            sizes[owners.get(member.key, rank)] += member.geometry.numel
    return Bucket(members, tuple(accumulate(sizes, initial=0)), rank)
