"""Decides which parameters share a bucket, and which rank owns which elements. Nothing is allocated or sent.

A bucket's entries lie end to end, each in its own memory order. The bucket's *bounds* cut it into bucket shards.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_zero.comm.collectives import equal_bounds
from lightning_zero.comm.mesh import Partition, shard_groups

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
ALIGNMENT = 8  # elements; CUDA's fused kernels vectorize only over aligned pointers
LARGE_BYTES = 2**18  # from this size on, sending a tensor separately costs less than copying it


class Sharding(IntEnum):
    """How a parameter's update is divided among ranks. If two optimizers disagree, the larger value suits both."""

    SLICED = 0  # cut at any element
    OWNED = 1  # updated in full by one rank
    REPLICATED = 2  # updated in full by every rank
    SPARSE = 3  # updated in full by every rank, from sparse gradients


class TensorLayout(NamedTuple):
    """The shape, strides and dtype of a dense tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> TensorLayout:
        """Return the tensor's layout. One with gaps or overlaps gets a contiguous layout, as its gradient does."""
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


class BucketEntry(NamedTuple):
    """A parameter, as the layout sees it. Entries share a bucket only if they differ just in key, shape and strides."""

    key: int
    layout: TensorLayout
    sharding: Sharding
    optimizer_ids: tuple[int, ...]  # the optimizers that hold it
    unit: int | None = None  # at stage 3, the unit with which its values are gathered
    trains: bool = True  # False only for a unit's frozen parameters
    replicas: Partition | None = None  # the ranks that have the same values; None for all
    divisor: int | None = None  # divides the sum of their gradients; None for the world size


class ParamShard(NamedTuple):
    """Locates one parameter shard, both in its flattened parameter and in this rank's bucket shard."""

    position: int  # the index of the entry in its bucket
    layout: TensorLayout
    start: int  # in the flattened entry
    stop: int
    shard_offset: int  # where it starts in the bucket shard

    @property
    def is_full(self) -> bool:
        return self.stop - self.start == self.layout.numel

    def of_full(self, tensor: Tensor) -> Tensor:
        """Take this shard from a tensor of the entry's shape. It is 1-D, unless it covers the entire entry."""
        flat = self.layout.flatten(tensor)
        return self.layout.view(flat) if self.is_full else flat[self.start : self.stop]

    def of_bucket_shard(self, bucket_shard: Tensor) -> Tensor:
        if self.is_full:
            return self.layout.view(bucket_shard, self.shard_offset)
        return bucket_shard[self.shard_offset : self.shard_offset + self.stop - self.start]


@dataclass(frozen=True)
class Bucket:
    """The layout of one bucket. `rank` is this rank's position in the group that shards it."""

    entries: tuple[BucketEntry, ...]
    bounds: Sequence[int] = field(repr=False)
    rank: int

    def __hash__(self) -> int:
        return self.key

    @property
    def key(self) -> int:
        return self.entries[0].key

    @property
    def unit(self) -> int | None:
        return self.entries[0].unit

    @property
    def arrangement(self) -> tuple[object, ...]:
        """A value that is equal for two buckets if their bucket shards hold the same elements."""
        return self.bounds, *((entry.key, entry.layout) for entry in self.entries)

    @property
    def sharding(self) -> Sharding:
        return self.entries[0].sharding

    @property
    def is_sharded(self) -> bool:
        return self.sharding < Sharding.REPLICATED

    @property
    def dtype(self) -> torch.dtype:
        return self.entries[0].layout.dtype

    @property
    def size(self) -> int:
        """The number of elements, including the padding at the end."""
        return self.bounds[-1]

    @property
    def shard_numel(self) -> int:
        return self.bounds[self.rank + 1] - self.bounds[self.rank]

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """Where each entry starts, and where the last one ends."""
        return tuple(accumulate((entry.layout.numel for entry in self.entries), initial=0))

    @cached_property
    def segment_cuts(self) -> tuple[int, ...]:
        """The entries at which a new segment starts, if each large one is all-gathered on its own."""
        large = [entry.layout.nbytes >= LARGE_BYTES for entry in self.entries]
        return tuple(i for i in range(1, len(large)) if large[i] or large[i - 1])

    @cached_property
    def param_shards(self) -> tuple[ParamShard, ...]:
        """The parameter shards that lie in this rank's bucket shard."""
        low, high = self.bounds[self.rank : self.rank + 2]
        param_shards = []
        for position, entry in enumerate(self.entries):
            offset = self.offsets[position]
            start = max(offset, low)
            stop = min(self.offsets[position + 1], high)
            if stop > start:
                param_shards.append(ParamShard(position, entry.layout, start - offset, stop - offset, start - low))
        return tuple(param_shards)


def plan_buckets(
    entries: Sequence[BucketEntry], bucket_bytes: int, rank: int, world_size: int, shard_size: int | None = None
) -> list[Bucket]:
    """Group entries, given in the order of their gradients, into buckets, returned in the order they fill up."""
    rank_and_size: dict[Partition | None, tuple[int, int]] = {}
    owners: dict[int, int] = {}
    for replicas in dict.fromkeys(entry.replicas for entry in entries):
        groups = shard_groups(replicas, world_size, shard_size)
        rank_and_size[replicas] = (rank, world_size) if groups is None else (groups.position_of(rank), groups.size)
        owned = [entry for entry in entries if entry.sharding is Sharding.OWNED and entry.replicas == replicas]
        owners |= _balance(owned, rank_and_size[replicas][1])
    arrival = {entry.key: position for position, entry in enumerate(entries)}
    runs = sorted(_runs(entries, bucket_bytes), key=lambda run: arrival[run[-1].key])
    return [_lay_out(run, owners, *rank_and_size[run[0].replicas]) for run in runs]


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])).is_contiguous()


def _runs(entries: Iterable[BucketEntry], bucket_bytes: int) -> list[list[BucketEntry]]:
    runs: list[list[BucketEntry]] = []
    filling: dict[Hashable, tuple[list[BucketEntry], int]] = {}
    for entry in entries:
        kind = entry.layout.dtype, *entry[2:]  # all but its key and shape
        nbytes = entry.layout.nbytes if entry.unit is None else 0  # the size limit does not apply to a unit
        if nbytes >= bucket_bytes or entry.sharding is Sharding.SPARSE:
            runs.append([entry])  # alone, it needs no packing
            continue
        run, filled = filling.pop(kind, ([], 0))
        if not run:
            runs.append(run)
        run.append(entry)
        if filled + nbytes < bucket_bytes:
            filling[kind] = run, filled + nbytes
    return runs


def _balance(entries: Iterable[BucketEntry], group_size: int) -> dict[int, int]:
    """Choose an owner for each entry, by key: the largest goes first, to the rank that has least."""
    loads = [(0, rank) for rank in range(group_size)]
    owners = {}
    for entry in sorted(entries, key=lambda entry: (-entry.layout.nbytes, entry.key)):
        load, owners[entry.key] = loads[0]
        heapq.heapreplace(loads, (load + entry.layout.nbytes, owners[entry.key]))
    return owners


def _lay_out(run: list[BucketEntry], owners: dict[int, int], rank: int, group_size: int) -> Bucket:
    def position(entry: BucketEntry) -> tuple[int, int, bool, int]:
        # Odd sizes go last, so that the rest stay aligned; small ones go together, so that they share a message.
        layout = entry.layout
        return owners.get(entry.key, 0), -math.gcd(layout.numel, ALIGNMENT), layout.nbytes < LARGE_BYTES, entry.key

    entries = tuple(sorted(run, key=position))
    if entries[0].sharding is Sharding.SLICED:
        total = sum(entry.layout.numel for entry in entries)
        return Bucket(entries, equal_bounds(-(-total // (group_size * ALIGNMENT)) * ALIGNMENT, group_size), rank)
    sizes = [0] * group_size
    for entry in entries:
        sizes[owners.get(entry.key, rank)] += entry.layout.numel
    return Bucket(entries, tuple(accumulate(sizes, initial=0)), rank)
