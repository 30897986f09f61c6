"""The collectives for gloo on the CPU."""

from __future__ import annotations

import atexit
import functools
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero.comm.collectives import MIB, Collectives, as_real, even_bounds, overlaps, segments_in_shard
from lightning_zero.comm.streams import CommStream, Handle, ThreadCommStream, on_comm_thread


class GlooCollectives(Collectives):
    """Builds the collectives from point-to-point sends and receives, which work on the segments in place.

    Gloo's own reduce-scatter is an all-reduce, and its all-gather copies the data twice.
    """

    takes_segments = True
    blocks_host = True
    bucket_bytes = 8 * MIB
    max_in_flight = 1

    _GATHER_TAG = 0
    _EXCHANGE_TAG = 1
    _FIRST_REDUCE_TAG = 2
    _FIRST_THREAD_TAG = 2**30

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        # glibc keeps free memory only up to twice the largest block (under 32 MiB) that it has seen freed. Freeing one
        # large, untouched block raises that limit. Otherwise each backward pass page-faults on its gradients again.
        torch.empty(31 * MIB, dtype=torch.uint8, device=device)
        _let_gloo_finish_at_exit()

    @functools.cached_property
    def comm_stream(self) -> CommStream:
        return ThreadCommStream()

    def expect(self, sizes: Sequence[int], bounds: Sequence[int], output: Tensor, tag: int) -> None:
        """Post the first peer's receives early.

        Gloo sends only to a posted receive, so this lets a gradient leave at once, while it is still in the cache.
        """
        parts = output.split([stop - start for _, start, stop in overlaps(sizes, bounds, self.rank)])
        self.expected[tag] = [self._receive(part, self._peers()[0], self._FIRST_REDUCE_TAG + tag) for part in parts]

    def reduce_scatter(
        self, segments: Sequence[Tensor], bounds: Sequence[int], output: Tensor, divisor: float, tag: int | None = None
    ) -> Handle:
        own = segments_in_shard(segments, bounds, self.rank)
        sizes = [part.numel() for part in own]
        peers = self._peers()
        inboxes = {peer: output if peer == peers[0] else torch.empty_like(output) for peer in peers}
        terms = {peer: inbox.split(sizes) for peer, inbox in inboxes.items()} | {self.rank: tuple(own)}
        works = [] if tag is None else self.expected.pop(tag, [])
        tag = self._EXCHANGE_TAG if tag is None else self._FIRST_REDUCE_TAG + tag
        works += [self._receive(part, peer, tag) for peer in (peers[1:] if works else peers) for part in terms[peer]]
        for peer in peers:
            works += [self._send(part, peer, tag) for part in segments_in_shard(segments, bounds, peer)]

        def add_in_rank_order() -> None:  # so that a sum does not depend on which rank owns it
            totals = terms.pop(peers[0])
            one = output.new_ones(1)
            for count, rank in enumerate(sorted(terms)):
                for total, term in zip(totals, terms[rank], strict=True):
                    # `addr_` scales both terms as it adds them, in one pass over memory.
                    total[None].addr_(one, term, beta=1 if count else 1 / divisor, alpha=1 / divisor)

        return Handle(works, segments, self.device).then(add_in_rank_order)

    def all_gather(self, segments: Sequence[Tensor], bounds: Sequence[int]) -> Handle:
        own = segments_in_shard(segments, bounds, self.rank)
        peers = self._peers()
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
        # Gloo's own all-reduce has no tag, so it could be matched with one that another rank's main thread has started.
        for segment in segments:
            bounds = even_bounds(segment.numel(), self.size)
            own = self._own_shard(segment, bounds)
            total = torch.empty_like(own)
            self.reduce_scatter([segment], bounds, total, divisor).wait()
            own.copy_(total)
            self.all_gather([segment], bounds).wait()
        return Handle([], segments, self.device)

    def all_to_all(self, parts: Sequence[Tensor] | Tensor, inbox: Tensor) -> Handle:
        works = [self._receive(inbox[peer], peer, self._EXCHANGE_TAG) for peer in self._peers() if inbox.numel()]
        works += [self._send(parts[peer], peer, self._EXCHANGE_TAG) for peer in self._peers() if parts[peer].numel()]
        inbox[self.rank] = parts[self.rank]
        return Handle(works, [*parts, inbox], self.device)

    def swap(self, values: Tensor, partners: Sequence[int], inbox: Tensor) -> Handle:
        """Post the receives first, or gloo's notice that they are ready would queue behind this rank's own data."""
        works = [self._receive(part, peer, self._EXCHANGE_TAG) for part, peer in zip(inbox, partners, strict=True)]
        works += [self._send(values, peer, self._EXCHANGE_TAG) for peer in partners]
        return Handle(works, [values, inbox], self.device)

    def _peers(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    def _send(self, tensor: Tensor, peer: int, tag: int) -> Any:
        return self.group.send([as_real(tensor)], peer, tag + self._FIRST_THREAD_TAG * on_comm_thread())

    def _receive(self, tensor: Tensor, peer: int, tag: int) -> Any:
        return self.group.recv([as_real(tensor)], peer, tag + self._FIRST_THREAD_TAG * on_comm_thread())


@functools.cache
def _let_gloo_finish_at_exit() -> None:
    """Gloo's threads need the GIL to drop a finished collective, and abort the process if Python has shut down."""
    atexit.register(time.sleep, 0.1)
