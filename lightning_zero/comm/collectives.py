"""The collectives that move a bucket.

A bucket reaches this module as *segments*: 1-D tensors that would form the bucket if they were joined.
Its *bounds* are `size + 1` offsets: rank r's *chunk* is `bounds[r]:bounds[r + 1]`.
"""

from __future__ import annotations

import atexit
import functools
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm import streams
from lightning_zero.comm.streams import CommStream, CudaCommStream, Handle, ThreadCommStream, on_comm_thread

MIB = 2**20


class Collectives:
    """The backend's own reduce-scatter and all-gather, on one segment. This is NCCL's path."""

    takes_segments = False
    blocks_host = False
    bucket_bytes = 25 * MIB
    max_in_flight = 2
    copies = 1  # how many ranks end with the same chunk

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.size = group.rank(), group.size()
        self.expected: dict[int, list[Any]] = {}  # receives that were posted ahead, by tag

    @functools.cached_property
    def comm_stream(self) -> CommStream:
        """Where transfers of several stages run."""
        return CudaCommStream(self.device, self.max_in_flight) if streams.has_streams(self.device) else CommStream()

    def expect(self, sizes: Sequence[int], bounds: Sequence[int], output: Tensor, tag: int) -> None:
        """A hint: segments of these sizes will be reduced into `output`, which is free until then, under `tag`."""

    def reduce_scatter(
        self, segments: Sequence[Tensor], bounds: Sequence[int], output: Tensor, divisor: float, tag: int | None = None
    ) -> Handle:
        """Put this rank's chunk, summed over all ranks and divided, into `output`. The segments may be overwritten."""
        (flat,), divisor = segments, _divide_early(segments, divisor)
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
        """Fill in the other ranks' chunks, in place."""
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

    def all_to_all(self, parts: Sequence[Tensor], inbox: Tensor) -> Handle:
        """Send `parts[r]` to rank r, and receive rank r's part for this one in `inbox[r]`."""
        outbox, sizes = torch.cat([part.view(-1) for part in parts]), [part.numel() for part in parts]
        work = dist.all_to_all_single(
            inbox.view(-1), outbox, [sizes[self.rank]] * self.size, sizes, group=self.group, async_op=True
        )
        return Handle([work], [outbox, inbox], self.device)

    def swap(self, values: Tensor, partners: Sequence[int], inbox: Tensor) -> Handle:
        """Send `values` to the partners, in rising order, and receive theirs in `inbox`. Every rank calls it."""
        sizes = [values.numel() * (rank in partners) for rank in range(self.size)]
        outbox = values.expand_as(inbox).contiguous()
        work = dist.all_to_all_single(inbox.view(-1), outbox.view(-1), sizes, sizes, self.group, async_op=True)
        return Handle([work], [outbox, inbox], self.device)

    def _own_shard(self, flat: Tensor, bounds: Sequence[int]) -> Tensor:
        return flat[bounds[self.rank] : bounds[self.rank + 1]]

    def _shards_by_owner(self, flat: Tensor, bounds: Sequence[int]) -> list[tuple[int, Tensor]]:
        return [
            (dist.get_global_rank(self.group, rank), flat[start:stop])
            for rank, (start, stop) in enumerate(pairwise(bounds))
            if stop > start
        ]


class GlooCollectives(Collectives):
    """Sends and receives, in place: gloo's own reduce-scatter is an all-reduce, and its all-gather copies twice."""

    takes_segments = True
    blocks_host = True
    bucket_bytes = 8 * MIB
    max_in_flight = 1

    _GATHER_TAG, _EXCHANGE_TAG, _FIRST_REDUCE_TAG = 0, 1, 2
    _FIRST_THREAD_TAG = 2**30

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        # glibc returns free memory to the system beyond twice the largest block (under 32 MiB) that it has seen
        # freed. Show it one, never touched, or each backward pass faults its gradients' pages in anew.
        torch.empty(31 * MIB, dtype=torch.uint8, device=device)
        _let_gloo_finish_at_exit()

    @functools.cached_property
    def comm_stream(self) -> CommStream:
        return ThreadCommStream()

    def expect(self, sizes: Sequence[int], bounds: Sequence[int], output: Tensor, tag: int) -> None:
        """Gloo sends only to a posted receive. Posted early, a gradient leaves at once, while it is in the cache."""
        parts = output.split([stop - start for _, start, stop in _overlaps(sizes, bounds, self.rank)])
        self.expected[tag] = [self._receive(part, self._peers()[0], self._FIRST_REDUCE_TAG + tag) for part in parts]

    def reduce_scatter(
        self, segments: Sequence[Tensor], bounds: Sequence[int], output: Tensor, divisor: float, tag: int | None = None
    ) -> Handle:
        own = segments_in_shard(segments, bounds, self.rank)
        sizes, peers = [part.numel() for part in own], self._peers()
        inboxes = {peer: output if peer == peers[0] else torch.empty_like(output) for peer in peers}
        terms = {peer: inbox.split(sizes) for peer, inbox in inboxes.items()} | {self.rank: tuple(own)}
        works = [] if tag is None else self.expected.pop(tag, [])
        tag = self._EXCHANGE_TAG if tag is None else self._FIRST_REDUCE_TAG + tag
        works += [self._receive(part, peer, tag) for peer in (peers[1:] if works else peers) for part in terms[peer]]
        for peer in peers:
            works += [self._send(part, peer, tag) for part in segments_in_shard(segments, bounds, peer)]

        def add_in_rank_order() -> None:  # so that a sum does not depend on who owns it
            totals, one = terms.pop(peers[0]), output.new_ones(1)
            for count, rank in enumerate(sorted(terms)):
                for total, term in zip(totals, terms[rank], strict=True):
                    # `addr_` scales both terms as it adds them, in one pass over memory.
                    total[None].addr_(one, term, beta=1 if count else 1 / divisor, alpha=1 / divisor)

        return Handle(works, segments, self.device).then(add_in_rank_order)

    def all_gather(self, segments: Sequence[Tensor], bounds: Sequence[int]) -> Handle:
        own, peers = segments_in_shard(segments, bounds, self.rank), self._peers()
        works = [
            self._receive(part, peer, self._GATHER_TAG)
            for peer in peers
            for part in segments_in_shard(segments, bounds, peer)
        ]
        works += [self._send(part, peer, self._GATHER_TAG) for peer in peers for part in own]
        return Handle(works, segments, self.device)

    def all_reduce(self, segments: Sequence[Tensor], divisor: float) -> Handle:
        if not on_comm_thread():
            return super().all_reduce(segments, divisor)
        for segment in segments:  # gloo's own would pair up with whatever another rank's main thread has started
            bounds = even_bounds(segment.numel(), self.size)
            own = self._own_shard(segment, bounds)
            total = torch.empty_like(own)
            self.reduce_scatter([segment], bounds, total, divisor).wait()
            own.copy_(total)
            self.all_gather([segment], bounds).wait()
        return Handle([], segments, self.device)

    def all_to_all(self, parts: Sequence[Tensor], inbox: Tensor) -> Handle:
        works = [self._receive(inbox[peer], peer, self._EXCHANGE_TAG) for peer in self._peers() if inbox.numel()]
        works += [self._send(parts[peer], peer, self._EXCHANGE_TAG) for peer in self._peers() if parts[peer].numel()]
        inbox[self.rank] = parts[self.rank]
        return Handle(works, [*parts, inbox], self.device)

    def swap(self, values: Tensor, partners: Sequence[int], inbox: Tensor) -> Handle:
        """Receives first, or the notice that one is posted would queue behind this rank's own data."""
        works = [self._receive(part, peer, self._EXCHANGE_TAG) for part, peer in zip(inbox, partners, strict=True)]
        works += [self._send(values, peer, self._EXCHANGE_TAG) for peer in partners]
        return Handle(works, [values, inbox], self.device)

    def _peers(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    def _send(self, tensor: Tensor, peer: int, tag: int) -> Any:
        return self.group.send([as_real(tensor)], peer, tag + self._FIRST_THREAD_TAG * on_comm_thread())

    def _receive(self, tensor: Tensor, peer: int, tag: int) -> Any:
        return self.group.recv([as_real(tensor)], peer, tag + self._FIRST_THREAD_TAG * on_comm_thread())


class SoloCollectives(Collectives):
    """For a group of one rank: nothing travels."""

    takes_segments = True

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


def collectives_for(group: dist.ProcessGroup, device: torch.device) -> Collectives:
    # Gloo's sends take CPU tensors only.
    sends = device.type == "cpu" and group.size() > 1 and _private_torch.backend_name(group, device) == "gloo"
    return GlooCollectives(group, device) if sends else Collectives(group, device)


def segments_in_shard(segments: Sequence[Tensor], bounds: Sequence[int], rank: int) -> list[Tensor]:
    sizes = [segment.numel() for segment in segments]
    return [segments[index][start:stop] for index, start, stop in _overlaps(sizes, bounds, rank)]


def even_bounds(numel: int, size: int) -> list[int]:
    """Chunks that differ by one element at most."""
    return [numel * rank // size for rank in range(size + 1)]


@functools.cache
def _let_gloo_finish_at_exit() -> None:
    """Gloo's threads need the GIL to drop a finished collective, and abort the process if Python has shut down."""
    atexit.register(time.sleep, 0.1)


def _overlaps(sizes: Sequence[int], bounds: Sequence[int], rank: int) -> Iterator[tuple[int, int, int]]:
    """Each segment that reaches into a rank's chunk, with the range of it that does."""
    offset = 0
    for index, size in enumerate(sizes):
        start, stop = max(bounds[rank] - offset, 0), min(bounds[rank + 1] - offset, size)
        if stop > start:
            yield index, start, stop
        offset += size


def _divide_early(segments: Sequence[Tensor], divisor: float) -> float:
    """Return what is left to divide by. In float16 a sum can overflow where the mean does not."""
    if segments[0].dtype != torch.float16:
        return divisor
    _divide(segments, divisor)
    return 1


def _divide(tensors: Sequence[Tensor], divisor: float) -> None:
    if divisor != 1:
        _private_torch.foreach_div_(list(tensors), divisor)


def _is_even(bounds: Sequence[int]) -> bool:
    return len({stop - start for start, stop in pairwise(bounds)}) == 1


def as_real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).flatten() if flat.is_complex() else flat
