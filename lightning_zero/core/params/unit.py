"""The memory of one unit: this rank's bucket shards, and the full copies that are all-gathered from them."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.streams import Handle
from lightning_zero.core.heap import HeapTrimmer
from lightning_zero.core.layout import LARGE_BYTES, Bucket
from lightning_zero.core.lazy_tensor import shard_of
from lightning_zero.core.sharded_param import ShardedParameter, placeholder
from lightning_zero.errors import SetupError

_REUSED_BYTES = 16 * 2**20  # up to this size, making a full copy's views can take longer than its all-gather
_MOST_REUSED = 2


class BucketShard:
    """This rank's shard of one bucket of parameters, which is the only lasting copy of those values."""

    def __init__(self, bucket: Bucket, parameters: list[Tensor], collectives: Collectives) -> None:
        self.bucket = bucket
        self.parameters = parameters
        self.collectives = collectives
        self.flat = torch.empty(bucket.shard_numel, dtype=bucket.dtype, device=collectives.device)
        self._param_shards = {param_shard.position: param_shard for param_shard in bucket.param_shards}
        large = [entry.layout.nbytes >= LARGE_BYTES for entry in bucket.entries]
        cuts = [i for i in range(1, len(large)) if large[i] or large[i - 1]] if collectives.takes_segments else []
        self.first_entries = [0, *cuts, len(large)]  # each segment's first entry, and then the number of entries
        self.spans = list(pairwise([*(bucket.offsets[first] for first in (0, *cuts)), bucket.size]))
        # Buckets with the same key can use each other's full copies, as those of identical blocks do.
        is_reusable = (
            not cuts and not self.contains(0, bucket.size) and bucket.size * self.flat.itemsize <= _REUSED_BYTES
        )
        self.reuse_key = (
            repr((bucket.bounds, bucket.rank, [entry.layout for entry in bucket.entries])) if is_reusable else None
        )

    def contains(self, start: int, stop: int) -> bool:
        low, high = self.bucket.bounds[self.bucket.rank : self.bucket.rank + 2]
        return low <= start and stop <= high

    def write(self, position: int, full: Tensor | float) -> None:
        if (param_shard := self._param_shards.get(position)) is not None:
            if isinstance(full, Tensor):
                param_shard.of_bucket_shard(self.flat).copy_(shard_of(full, param_shard))
            else:
                param_shard.of_bucket_shard(self.flat).fill_(full)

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
        self.views: list[Tensor] = []
        self.storages: list[torch.UntypedStorage] = []
        self._segments: list[Tensor] = []
        self._copied: list[Tensor] = []  # where the copied segments overlap this rank's bucket shard
        self._originals: list[Tensor] = []  # the same ranges, in the bucket shard itself
        sizes = [0 if bucket_shard.contains(*span) else span[1] - span[0] for span in bucket_shard.spans]
        self.memory = pool.take(sum(sizes) * bucket_shard.flat.itemsize)
        buffers = bucket_shard.flat.new_empty(0).set_(self.memory, 0, (sum(sizes),), (1,)).split(sizes)
        for span, entries, buffer in zip(
            bucket_shard.spans, pairwise(bucket_shard.first_entries), buffers, strict=True
        ):
            self._add_segment(*span, *entries, buffer)
        self._own_users = [_private_torch.storage_users(storage) for storage in self.storages]

    def _add_segment(self, start: int, stop: int, first: int, end: int, segment: Tensor) -> None:
        bucket = self.bucket_shard.bucket
        flat = self.bucket_shard.flat
        low, high = bucket.bounds[bucket.rank : bucket.rank + 2]
        if self.bucket_shard.contains(start, stop):
            segment = flat[start - low : stop - low]
        elif (shared_start := max(start, low)) < (shared_stop := min(stop, high)):
            self._copied.append(segment[shared_start - start : shared_stop - start])
            self._originals.append(flat[shared_start - low : shared_stop - low])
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
            self.views.append(flat.new_empty(0).set_(storage, 0, shape, stride))
            self.storages.append(storage)

    def reused_for(self, bucket_shard: BucketShard) -> UnshardedBucket:
        """Such a copy is one segment, which includes all of this rank's shard."""
        self.bucket_shard = bucket_shard
        self._originals = [bucket_shard.flat] * len(self._copied)
        return self

    def gather(self) -> Handle:
        self.reload_own()
        return self.bucket_shard.collectives.all_gather(self._segments, self.bucket_shard.bucket.bounds)

    def reload_own(self) -> None:
        _copy(self._copied, self._originals)

    def write_back(self) -> None:
        _copy(self._originals, self._copied)

    def is_borrowed(self) -> bool:
        return [_private_torch.storage_users(storage) for storage in self.storages] != self._own_users

    def is_borrowed_at(self, position: int) -> bool:
        """Whether an entry has views besides its parameter, which must point at it."""
        return _private_torch.storage_users(self.storages[position]) > self._own_users[position] + 1


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        _private_torch.foreach_copy_(list(targets), list(sources))


class UnshardHandle(NamedTuple):
    """The all-gathers of one unit, while they are in flight."""

    copies: list[UnshardedBucket]
    handles: list[Handle]

    def wait(self) -> list[UnshardedBucket]:
        for handle in self.handles:
            handle.wait()
        return self.copies


class Unit:
    """One unit's parameters, which are sharded, unsharded, or unsharded and pinned.

    While the full `copies` exist, they hold the current values, and writes to them are copied back to the bucket
    shards.
    """

    def __init__(self, number: int, name: str, pool: BufferPool) -> None:
        self.number = number
        self._pool = pool
        self.name = f"`{name}`" if name else "the model's parameters outside its blocks"
        self.bucket_shards: list[BucketShard] = []
        self.copies: list[UnshardedBucket] | None = None
        self.pins = 0
        self.assignments: Counter[int] = Counter()  # how often `p.data` has been assigned to, by the id of `p`
        self._exposed = False  # user code may have written to the copies
        self._placeholders: dict[int, Tensor] = {}

    def hold(self, bucket_shards: list[BucketShard]) -> None:
        """Make these bucket shards the unit's storage, and turn their parameters into `ShardedParameter`s."""
        self.bucket_shards = bucket_shards
        self.copies = None
        self._exposed = False
        self._placeholders = {}
        for bucket_shard in bucket_shards:
            nan = bucket_shard.flat.new_full((), torch.nan)
            for parameter, entry in zip(bucket_shard.parameters, bucket_shard.bucket.entries, strict=True):
                self._placeholders[id(parameter)] = placeholder(nan, entry.layout.shape)
        self._release()

    @torch.inference_mode(False)
    @torch.no_grad()
    def start_all_gather(self) -> UnshardHandle:
        """Start the unit's all-gathers. Every rank must call it."""
        self.write_back()
        copies = [self._pool.copy_for(bucket_shard) for bucket_shard in self.bucket_shards]
        with _private_torch.profiler_range("lightning_zero::gather"):
            return UnshardHandle(copies, [copy.gather() for copy in copies])

    def pin(self, guard_frozen: bool = False) -> None:
        """Point the parameters at their full copies. Pins nest.

        With `guard_frozen`, frozen parameters stay `ShardedParameter`s, so that `ParamAccess` sees their casts.
        """
        assert self.copies is not None
        self.pins = self.pins + 1
        self._exposed = True
        if self.pins == 1:
            with _private_torch.without_torch_function(), _private_torch.hidden_from_transforms():
                for copy in self.copies:
                    for parameter, view in zip(copy.bucket_shard.parameters, copy.views, strict=True):
                        parameter.data = view
                        if parameter.requires_grad or not guard_frozen:
                            parameter.__class__ = nn.Parameter

    def unpin(self) -> None:
        if self.pins > 1:
            self.pins -= 1
            return
        with _private_torch.hidden_from_transforms():
            try:
                self.follow_assignments()
            finally:
                self.pins = 0
                self._release()

    def write_back(self) -> None:
        if self.copies is not None and self._exposed:
            for copy in self.copies:
                copy.write_back()

    def reshard(self) -> bool:
        """Free the full copies unless they are in use, and return whether they are gone."""
        self.write_back()
        if self.pins or any(copy.is_borrowed() for copy in self.copies or ()):
            return False
        for copy in self.copies or ():
            self._pool.give_back(copy)
        self.copies = None
        self._exposed = False
        return True

    def follow_assignments(self) -> None:
        """Copy what the user has assigned with `p.data = ...` into the full copies, and point `p` at those again."""
        with _private_torch.without_torch_function():
            for copy in self.copies if self.pins and self.copies else ():
                for position, (parameter, view) in enumerate(
                    zip(copy.bucket_shard.parameters, copy.views, strict=True)
                ):
                    if not parameter.is_set_to(view):
                        self._take_assigned(copy, position)

    def _take_assigned(self, copy: UnshardedBucket, position: int) -> None:
        parameter = copy.bucket_shard.parameters[position]
        view = copy.views[position]
        assigned = parameter.data.clone()
        parameter.data = view
        if (assigned.shape, assigned.dtype, assigned.device) != (view.shape, view.dtype, view.device):
            raise SetupError(
                f"A sharded parameter of {self.name} cannot change its shape, dtype or device, not even in "
                "`gathered()`. Do that before sharding, or to a `copy.deepcopy` of the model."
            )
        if copy.is_borrowed_at(position):
            raise RuntimeError(
                f"Assigning to `.data` of a sharded parameter of {self.name} would overwrite a view of its old value "
                "that is still in use. Keep a `.clone()` instead, or swap and swap back inside one `gathered()`."
            )
        view.copy_(assigned)
        self.assignments[id(parameter)] += 1

    def _release(self) -> None:
        with _private_torch.without_torch_function():
            for bucket_shard in self.bucket_shards:
                for parameter in bucket_shard.parameters:
                    parameter.data = self._placeholders[id(parameter)]
                    parameter.__class__ = ShardedParameter
