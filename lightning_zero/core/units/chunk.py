"""A rank's chunk of a bucket's parameters, and the whole copies that are gathered from all ranks' chunks."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.transfer import Transfer
from lightning_zero.core.heap import HeapTrimmer
from lightning_zero.core.layout import LARGE_BYTES, Bucket
from lightning_zero.core.stored import piece_of


class Chunk:
    """The only lasting copy of these values."""

    def __init__(self, bucket: Bucket, parameters: list[Tensor], collectives: Collectives) -> None:
        self.bucket, self.parameters, self.collectives = bucket, parameters, collectives
        self.flat = torch.empty(bucket.chunk_size, dtype=bucket.dtype, device=collectives.device)
        self._pieces = {piece.position: piece for piece in bucket.pieces}
        large = [member.geometry.nbytes >= LARGE_BYTES for member in bucket.members]
        cuts = [i for i in range(1, len(large)) if large[i] or large[i - 1]] if collectives.takes_segments else []
        self.first_members = [0, *cuts, len(large)]  # of each segment
        self.spans = list(pairwise([*(bucket.offsets[first] for first in (0, *cuts)), bucket.size]))

    def contains(self, start: int, stop: int) -> bool:
        low, high = self.bucket.bounds[self.bucket.rank : self.bucket.rank + 2]
        return low <= start and stop <= high

    def write(self, position: int, whole: Tensor | float) -> None:
        if (piece := self._pieces.get(position)) is not None:
            if isinstance(whole, Tensor):
                piece.of_chunk(self.flat).copy_(piece_of(whole, piece))
            else:
                piece.of_chunk(self.flat).fill_(whole)

    def read(self, position: int) -> Tensor | None:
        return self._pieces[position].of_chunk(self.flat) if position in self._pieces else None


class Scratch:
    """Memory for whole copies. On the CPU two buffers are kept, since fresh pages cost more than the gather itself."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spare: list[torch.UntypedStorage] = []  # smallest first
        self._heap = HeapTrimmer()

    def take(self, nbytes: int) -> torch.UntypedStorage:
        for index, storage in enumerate(self._spare if nbytes >= LARGE_BYTES else ()):
            if storage.nbytes() >= nbytes:
                return self._spare.pop(index)
        return torch.UntypedStorage(nbytes, device=self._device)

    def give_back(self, storage: torch.UntypedStorage) -> None:
        if self._device.type == "cpu" and storage.nbytes() >= LARGE_BYTES:  # CUDA's allocator does this itself
            self._spare = sorted([*self._spare, storage], key=torch.UntypedStorage.nbytes)[-2:]
            self._heap.trim_if_wasteful()


class WholeCopy:
    """Gathered values, in memory that is never freed by force.

    Whoever holds a view keeps it alive, so nothing can read freed memory; `is_borrowed` tells that someone does.
    A segment that lies wholly in this rank's chunk is not copied at all.
    """

    def __init__(self, chunk: Chunk, scratch: Scratch) -> None:
        self.chunk = chunk
        self.views: list[Tensor] = []
        self.storages: list[torch.UntypedStorage] = []
        self._segments: list[Tensor] = []
        self._copied: list[Tensor] = []  # this rank's parts of the segments,
        self._originals: list[Tensor] = []  # and the same in its chunk
        sizes = [0 if chunk.contains(*span) else span[1] - span[0] for span in chunk.spans]
        self.memory = scratch.take(sum(sizes) * chunk.flat.itemsize)
        buffers = chunk.flat.new_empty(0).set_(self.memory, 0, (sum(sizes),), (1,)).split(sizes)
        for span, members, buffer in zip(chunk.spans, pairwise(chunk.first_members), buffers, strict=True):
            self._add_segment(*span, *members, buffer)
        self._own_users = [_private_torch.storage_users(storage) for storage in self.storages]

    def _add_segment(self, start: int, stop: int, first: int, end: int, segment: Tensor) -> None:
        bucket, flat = self.chunk.bucket, self.chunk.flat
        low, high = bucket.bounds[bucket.rank : bucket.rank + 2]
        if self.chunk.contains(start, stop):
            segment = flat[start - low : stop - low]
        elif (shared_start := max(start, low)) < (shared_stop := min(stop, high)):
            self._copied.append(segment[shared_start - start : shared_stop - start])
            self._originals.append(flat[shared_start - low : shared_stop - low])
        # A storage object of their own lets us count the views, apart from what the collectives hold.
        byte = segment.storage_offset() * segment.itemsize
        storage = segment.untyped_storage()[byte : byte + segment.nbytes]
        lent = flat.new_empty(0).set_(storage)
        self.views += [bucket.members[i].geometry.view(lent, bucket.offsets[i] - start) for i in range(first, end)]
        self._segments.append(segment)
        self.storages.append(storage)

    def gather(self) -> Transfer:
        self.reload_own()
        return self.chunk.collectives.all_gather(self._segments, self.chunk.bucket.bounds)

    def reload_own(self) -> None:
        _copy(self._copied, self._originals)

    def write_back(self) -> None:
        _copy(self._originals, self._copied)

    def is_borrowed(self) -> bool:
        return [_private_torch.storage_users(storage) for storage in self.storages] != self._own_users

    def is_borrowed_at(self, position: int, attached: Sequence[bool]) -> bool:
        """Whether a member's segment has views besides those of the members that are `attached` to it."""
        segment = bisect_right(self.chunk.first_members, position) - 1
        ours = sum(attached[slice(*self.chunk.first_members[segment : segment + 2])])
        return _private_torch.storage_users(self.storages[segment]) > self._own_users[segment] + ours

    def member_at(self, segment: int, offset: int) -> int:
        """The position of the member that has this element of a segment."""
        offsets = self.chunk.bucket.offsets
        return bisect_right(offsets, offsets[self.chunk.first_members[segment]] + offset) - 1


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        _private_torch.foreach_copy_(list(targets), list(sources))
