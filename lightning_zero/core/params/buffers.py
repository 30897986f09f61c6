"""The memory of stage 3: this rank's bucket shards, and the full copies that are all-gathered from them."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.streams import Handle
from lightning_zero.core.heap import HeapTrimmer
from lightning_zero.core.layout import LARGE_BYTES, Bucket, ParamShard
from lightning_zero.core.lazy_tensor import shard_of
from lightning_zero.core.offload import Offload
from lightning_zero.core.params.rounding import RoundedGather

_REUSED_BYTES = 16 * 2**20  # up to this size, making a full copy's views can take longer than its all-gather
_MOST_REUSED = 2


class BucketShard:
    """This rank's shard of one bucket of parameters, which is the only lasting copy of those values."""

    def __init__(
        self,
        bucket: Bucket,
        parameters: list[Tensor],
        collectives: Collectives,
        rounding: RoundedGather | None,
        offload: Offload,
    ) -> None:
        self.offload = offload
        self.rounding = rounding
        self.bucket = bucket
        self.parameters = parameters
        self.collectives = collectives
        self.flat = offload.parameters.empty(bucket.shard_numel, bucket.dtype)
        self._param_shards = {param_shard.position: param_shard for param_shard in bucket.param_shards}
        cuts = bucket.segment_cuts if collectives.takes_segments else ()
        self.first_entries = [0, *cuts, len(bucket.entries)]  # each segment's first entry, and then their number
        self.spans = list(pairwise([*(bucket.offsets[first] for first in (0, *cuts)), bucket.size]))
        # Buckets with the same key can use each other's full copies, as those of identical blocks do.
        is_reusable = (
            not cuts and not self.can_alias(0, bucket.size) and bucket.size * self.flat.itemsize <= _REUSED_BYTES
        )
        self.reuse_key = (
            repr((bucket.bounds, bucket.rank, [entry.layout for entry in bucket.entries])) if is_reusable else None
        )

    @property
    def rounds_own_shard(self) -> bool:
        """With `gather_dtype`, all ranks must compute with the same rounded values, their own included."""
        return self.rounding is not None and not self.rounding.guards

    def can_alias(self, start: int, stop: int) -> bool:
        """Whether this range of a full copy can be a view of the bucket shard."""
        low, high = self.bucket.bounds[self.bucket.rank : self.bucket.rank + 2]
        return low <= start and stop <= high and not self.rounds_own_shard

    def new_empty(self) -> Tensor:
        return torch.empty(0, dtype=self.bucket.dtype, device=self.collectives.device)

    def read_ahead(self) -> None:
        """Hint that `on_device` will be called soon."""

    def on_device(self) -> Tensor:
        """Return the values for an all-gather."""
        return self.flat

    def update(self, own: Tensor, ranges: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        """Keep new values for these ranges of `own`, which `on_device` has returned."""
        copy_all(ranges, values)

    def write(self, position: int, full: Tensor | float) -> None:
        if (param_shard := self._param_shards.get(position)) is None:
            return
        if isinstance(full, Tensor):
            self._write(param_shard, shard_of(full, param_shard))
        else:
            self._write(
                param_shard, self.new_empty().new_full((), full).expand_as(param_shard.of_bucket_shard(self.flat))
            )

    def _write(self, param_shard: ParamShard, values: Tensor) -> None:
        param_shard.of_bucket_shard(self.flat).copy_(values)

    def read(self, position: int) -> Tensor | None:
        return self._param_shards[position].of_bucket_shard(self.flat) if position in self._param_shards else None


class BufferPool:
    """Allocates the memory for full copies.

    It keeps a few small copies whole, with their views. On the CPU it also keeps two larger buffers, since faulting in
    fresh pages costs more than the all-gather itself.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spare: list[torch.UntypedStorage] = []  # smallest first
        self._heap = HeapTrimmer()
        self._spare_copies: deque[UnshardedBucket] = deque(maxlen=_MOST_REUSED)

    def copy_for(self, bucket_shard: BucketShard) -> UnshardedBucket:
        """Return a full copy that has yet to be gathered."""
        for copy in self._spare_copies:
            if copy.bucket_shard.reuse_key == bucket_shard.reuse_key:
                self._spare_copies.remove(copy)
                return copy.reused_for(bucket_shard)
        return UnshardedBucket(bucket_shard, self)

    def take(self, nbytes: int) -> torch.UntypedStorage:
        for index, storage in enumerate(self._spare if nbytes >= LARGE_BYTES else ()):
            if storage.nbytes() >= nbytes:
                return self._spare.pop(index)
        return torch.UntypedStorage(nbytes, device=self._device)

    def give_back(self, copy: UnshardedBucket) -> None:
        copy.forget_own()
        is_large_on_cpu = self._device.type == "cpu" and copy.memory.nbytes() >= LARGE_BYTES
        if copy.bucket_shard.reuse_key is not None:
            self._spare_copies.append(copy)
        elif is_large_on_cpu:  # CUDA's allocator does this itself
            self._spare = sorted([*self._spare, copy.memory], key=torch.UntypedStorage.nbytes)[-2:]
        if is_large_on_cpu:
            self._heap.trim_if_wasteful()


class UnshardedBucket:
    """The full copy of one bucket, in memory that is never freed by force.

    Whoever holds a view keeps the memory alive, so nothing can read freed memory. `is_borrowed` tells whether anyone
    does. A segment that lies entirely in this rank's bucket shard is a view of that shard, not a copy.
    """

    def __init__(self, bucket_shard: BucketShard, pool: BufferPool) -> None:
        self.bucket_shard = bucket_shard
        self.rounded_to: torch.dtype | None = None
        self.views: list[Tensor] = []
        self.storages: list[torch.UntypedStorage] = []
        self._segments: list[Tensor] = []
        self._copied: list[Tensor] = []  # where the copied segments overlap this rank's bucket shard
        self._ranges: list[slice] = []  # the same ranges, in the bucket shard
        self._own: Tensor | None = None  # the bucket shard on the device, from `gather` on
        self._originals: list[Tensor] = []  # its `_ranges`
        sizes = [0 if bucket_shard.can_alias(*span) else span[1] - span[0] for span in bucket_shard.spans]
        self.memory = pool.take(sum(sizes) * bucket_shard.flat.itemsize)
        buffers = bucket_shard.new_empty().set_(self.memory, 0, (sum(sizes),), (1,)).split(sizes)
        for span, entries, buffer in zip(
            bucket_shard.spans, pairwise(bucket_shard.first_entries), buffers, strict=True
        ):
            self._add_segment(*span, *entries, buffer)
        self.storage_ids = list(map(_private_torch.storage_id, self.storages))
        self._own_users = _private_torch.users_of_storages(self.storages)

    def _add_segment(self, start: int, stop: int, first: int, end: int, segment: Tensor) -> None:
        bucket = self.bucket_shard.bucket
        flat = self.bucket_shard.flat
        low, high = bucket.bounds[bucket.rank : bucket.rank + 2]
        if self.bucket_shard.can_alias(start, stop):
            segment = flat[start - low : stop - low]
        elif (shared_start := max(start, low)) < (shared_stop := min(stop, high)):
            self._copied.append(segment[shared_start - start : shared_stop - start])
            self._ranges.append(slice(shared_start - low, shared_stop - low))
        self._segments.append(segment)
        # Each parameter gets a storage object of its own, as under DDP: safetensors and `torch.save` go by storages.
        # Its use count also leaves out what the collectives hold.
        memory = segment.untyped_storage()
        origin = int(segment.storage_offset()) - start
        size = segment.itemsize
        for position in range(first, end):
            shape, stride, _ = bucket.entries[position].layout
            storage = memory[
                (origin + bucket.offsets[position]) * size : (origin + bucket.offsets[position + 1]) * size
            ]
            self.views.append(segment.new_empty(0).set_(storage, 0, shape, stride))
            self.storages.append(storage)

    def reused_for(self, bucket_shard: BucketShard) -> UnshardedBucket:
        """Such a copy is one segment, which includes all of this rank's shard."""
        self.bucket_shard = bucket_shard
        self.rounded_to = None
        return self

    def gather(self, dtype: torch.dtype | None) -> Handle:
        shard = self.bucket_shard
        own = self.reload_own()
        if shard.rounding is None or dtype is None:
            return shard.collectives.all_gather(self._segments, shard.bucket.bounds)
        self.rounded_to = dtype
        starts = [start for start, _ in shard.spans]
        return shard.rounding.start(own, self._segments, starts, dtype, shard.collectives)

    def is_rounded(self, position: int) -> bool:
        rounding = self.bucket_shard.rounding
        return self.rounded_to is not None and rounding is not None and rounding.rounded[position]

    def is_guarded(self, position: int) -> bool:
        return self.is_rounded(position) and not self.bucket_shard.rounds_own_shard

    def reload_own(self) -> Tensor:
        own = self._own = self.bucket_shard.on_device()
        self._originals = [own] if self.bucket_shard.reuse_key and self._ranges else [own[at] for at in self._ranges]
        copy_all(self._copied, self._originals)
        return own

    def forget_own(self) -> None:
        self._own = None
        self._originals = []

    def write_back(self) -> None:
        assert self._own is not None
        values = self._copied
        if self.rounded_to is not None and self.bucket_shard.rounds_own_shard:
            pairs = zip(self._originals, self._copied, strict=True)
            values = [torch.where(new == old.to(self.rounded_to), old, new) for old, new in pairs]
        self.bucket_shard.update(self._own, self._originals, values)

    def is_borrowed(self) -> bool:
        return _private_torch.users_of_storages(self.storages) != self._own_users

    def is_borrowed_at(self, position: int) -> bool:
        """Whether an entry has views besides its parameter, which must point at it."""
        return _private_torch.storage_users(self.storages[position]) > self._own_users[position] + 1


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        _private_torch.foreach_copy_(list(targets), list(sources))
