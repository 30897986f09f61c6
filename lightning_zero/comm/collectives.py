"""The collectives that reduce and gather a bucket: their interface, and its implementation for NCCL.

A bucket's `bounds` are `size + 1` offsets, and rank r's bucket shard is `bounds[r]:bounds[r + 1]`. If all shards are
equal, the bounds are a `range`, so that no step has to loop over the ranks. Otherwise `owners_in` remembers the loop.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm import streams
from lightning_zero.comm.streams import CommStream, CudaCommStream, Handle

MIB = 2**20
REMEMBERED_BOUNDS = 4096  # more than a model has buckets, since each step goes through them all


class Collectives:
    """Calls the backend's own collectives, as suits NCCL. Subclasses provide the other paths."""

    takes_segments = False  # whether a bucket may come as several segments
    blocks_host = False  # whether waiting for a handle blocks the host, and not just a stream
    bucket_bytes = 25 * MIB
    max_in_flight = 2
    replicate_size = 1  # how many ranks hold the same bucket shard

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group = group
        self.device = device
        self.rank = group.rank()
        self.size = group.size()
        self.expected: dict[int, list[Any]] = {}  # receives that were posted ahead, by tag

    @functools.cached_property
    def comm_stream(self) -> CommStream:
        """The stream on which operations of several stages run."""
        width = max(self.max_in_flight, 1)
        return CudaCommStream(self.device, width) if streams.has_streams(self.device) else CommStream()

    @functools.cached_property
    def _has_sends(self) -> bool:
        """Gloo cannot send a GPU's tensors. An all-to-all serves then, in which every pair of ranks takes part."""
        return _private_torch.backend_name(self.group, self.device) != "gloo"

    @functools.cached_property
    def _global_ranks(self) -> list[int]:
        """`dist.get_global_rank` searches all of the group's ranks each time."""
        return dist.get_process_group_ranks(self.group)

    def expect(self, sizes: Sequence[int], bounds: Sequence[int], output: Tensor, tag: int) -> None:
        """Hint that segments of these sizes will be reduced into `output` under `tag`. It must be unused until then."""

    def reduce_scatter(
        self, segments: Sequence[Tensor], bounds: Sequence[int], output: Tensor, divisor: float, tag: int | None = None
    ) -> Handle:
        """Sum over all ranks, divide, and put this rank's shard into `output`. The segments may be overwritten."""
        (flat,) = segments
        divisor = _divide_early(segments, divisor)
        if _is_even(bounds):
            work = _private_torch.reduce_scatter(as_real(output), as_real(flat), self.group)
            return Handle([work], [flat, output], self.device).then(lambda: _divide([output], divisor))
        works = [
            dist.reduce(as_real(bucket_shard), owner, group=self.group, async_op=True)
            for owner, bucket_shard in self._shards_by_owner(flat, bounds)
        ]
        own = self._own_shard(flat, bounds)
        return Handle(works, [flat], self.device).then(lambda: torch.div(own, divisor, out=output))

    def all_gather(self, segments: Sequence[Tensor], bounds: Sequence[int]) -> Handle:
        """Fill in the other ranks' bucket shards, in place."""
        (flat,) = segments
        if _is_even(bounds):
            works = [_private_torch.all_gather(as_real(flat), as_real(self._own_shard(flat, bounds)), self.group)]
        else:
            works = [
                dist.broadcast(as_real(bucket_shard), owner, group=self.group, async_op=True)
                for owner, bucket_shard in self._shards_by_owner(flat, bounds)
            ]
        return Handle(works, [flat], self.device)

    def all_reduce(self, segments: Sequence[Tensor], divisor: float) -> Handle:
        """Sum over all ranks and divide, in place."""
        divisor = _divide_early(segments, divisor)
        works = [dist.all_reduce(segment, group=self.group, async_op=True) for segment in segments]
        return Handle(works, segments, self.device).then(lambda: _divide(segments, divisor))

    def all_to_all(self, parts: Sequence[Tensor] | Tensor, inbox: Tensor) -> Handle:
        """Send `parts[r]` to rank r, and receive what rank r sends to this rank in `inbox[r]`."""
        if isinstance(parts, Tensor):
            work = dist.all_to_all_single(inbox.view(-1), parts.view(-1), group=self.group, async_op=True)
            return Handle([work], [parts, inbox], self.device)
        outbox = torch.cat([part.view(-1) for part in parts])
        return self.all_to_all_packed(outbox, [part.numel() for part in parts], inbox)

    def all_to_all_packed(self, outbox: Tensor, sizes: list[int], inbox: Tensor) -> Handle:
        """Like `all_to_all`, for parts of these sizes that lie end to end in the 1-D `outbox`."""
        work = dist.all_to_all_single(
            inbox.view(-1), outbox, [sizes[self.rank]] * self.size, sizes, group=self.group, async_op=True
        )
        return Handle([work], [outbox, inbox], self.device)

    def swap(self, values: Tensor, partners: Sequence[int], inbox: Tensor) -> Handle:
        """Send `values` to `partners`, a sorted list of ranks, and receive theirs in `inbox`. Every rank calls it."""
        if self._has_sends:
            peers = [self._global_ranks[partner] for partner in partners]
            receives = [dist.P2POp(dist.irecv, part, peer, self.group) for part, peer in zip(inbox, peers, strict=True)]
            sends = [dist.P2POp(dist.isend, values, peer, self.group) for peer in peers]
            return Handle(dist.batch_isend_irecv(receives + sends), [values, inbox], self.device)
        sizes = [values.numel() * (rank in partners) for rank in range(self.size)]
        outbox = values.expand_as(inbox).contiguous()
        work = dist.all_to_all_single(inbox.view(-1), outbox.view(-1), sizes, sizes, self.group, async_op=True)
        return Handle([work], [outbox, inbox], self.device)

    def _own_shard(self, flat: Tensor, bounds: Sequence[int]) -> Tensor:
        return flat[bounds[self.rank] : bounds[self.rank + 1]]

    def _shards_by_owner(self, flat: Tensor, bounds: Sequence[int]) -> list[tuple[int, Tensor]]:
        return [(self._global_ranks[rank], flat[start:stop]) for rank, start, stop in owners_in(tuple(bounds))]


class SoloCollectives(Collectives):
    """The collectives of a group of one rank, which sends nothing."""

    takes_segments = True
    max_in_flight = 0  # there is nothing to overlap, and a bucket in flight holds its gradients

    def reduce_scatter(
        self, segments: Sequence[Tensor], bounds: Sequence[int], output: Tensor, divisor: float, tag: int | None = None
    ) -> Handle:
        for segment, part in zip(segments, output.split([segment.numel() for segment in segments]), strict=True):
            torch.div(segment, divisor, out=part)
        return Handle([], [], self.device)

    def all_gather(self, segments: Sequence[Tensor], bounds: Sequence[int]) -> Handle:
        return Handle([], [], self.device)

    def all_reduce(self, segments: Sequence[Tensor], divisor: float) -> Handle:
        _divide(segments, divisor)
        return Handle([], [], self.device)


def segments_in_shard(segments: Sequence[Tensor], bounds: Sequence[int], rank: int) -> list[Tensor]:
    sizes = [segment.numel() for segment in segments]
    return [segments[index][start:stop] for index, start, stop in overlaps(sizes, bounds, rank)]


def equal_bounds(shard_numel: int, size: int) -> range:
    return range(0, shard_numel * size + 1, shard_numel)


def even_bounds(numel: int, size: int) -> list[int]:
    """Return bounds whose shards differ in size by at most one element."""
    return [numel * rank // size for rank in range(size + 1)]


@functools.lru_cache(maxsize=REMEMBERED_BOUNDS)
def owners_in(bounds: tuple[int, ...]) -> tuple[tuple[int, int, int], ...]:
    """Return `(rank, start, stop)` for each shard that is not empty. Whole tensors go to few of a large job's ranks."""
    return tuple((rank, start, stop) for rank, (start, stop) in enumerate(pairwise(bounds)) if stop > start)


def overlaps(sizes: Sequence[int], bounds: Sequence[int], rank: int) -> Iterator[tuple[int, int, int]]:
    """Yield `(index, start, stop)` for each segment that overlaps a rank's shard. The range is within the segment."""
    offset = 0
    for index, size in enumerate(sizes):
        start = max(bounds[rank] - offset, 0)
        stop = min(bounds[rank + 1] - offset, size)
        if stop > start:
            yield index, start, stop
        offset += size


def _divide_early(segments: Sequence[Tensor], divisor: float) -> float:
    """Divide float16 values before the sum, which can overflow where the mean does not. Return the divisor left."""
    if segments[0].dtype != torch.float16:
        return divisor
    _divide(segments, divisor)
    return 1


def _divide(tensors: Sequence[Tensor], divisor: float) -> None:
    if divisor != 1:
        _private_torch.foreach_div_(list(tensors), divisor)


def _is_even(bounds: Sequence[int]) -> bool:
    if isinstance(bounds, range):
        return True
    owners = owners_in(tuple(bounds))
    return not owners or (len(owners) == len(bounds) - 1 and len({stop - start for _, start, stop in owners}) == 1)


def as_real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).flatten() if flat.is_complex() else flat
