"""Collectives for ranks on several hosts, by which only a chunk's reduction crosses the link between them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.collectives import Collectives, even_bounds, parts_in_chunk
from lightning_zero.comm.lanes import Lane
from lightning_zero.comm.transfer import Transfer


class TwoLevelCollectives(Collectives):
    """Buckets are cut over a host's ranks, so `rank`, `size` and `group` are the host's, and each host has a copy.

    Args:
        within: Among this host's ranks.
        across: Among the ranks that have this rank's chunk, one on each host.
        bounds: Where `all_reduce` cuts. By default evenly.
    """

    def __init__(
        self, within: Collectives, across: Collectives, lane: Lane, bounds: Sequence[int] | None = None
    ) -> None:
        super().__init__(within.group, within.device)
        self.within, self.across, self.lane, self._bounds = within, across, lane, bounds
        self.copies, self.expected, self.takes_segments = across.size, within.expected, within.takes_segments
        self.blocks_host, self.window_size = across.blocks_host, across.window_size
        self.bucket_bytes = across.bucket_bytes

    def expect(self, sizes: Sequence[int], bounds: Sequence[int], output: Tensor, tag: int) -> None:
        self.within.expect(sizes, bounds, output, tag)

    def reduce_scatter(
        self, segments: Sequence[Tensor], bounds: Sequence[int], output: Tensor, divisor: float, tag: int | None = None
    ) -> Transfer:
        """The first level only: the result is the mean of the hosts' outputs, which `average_copies` takes."""
        return self.within.reduce_scatter(segments, bounds, output, divisor / self.copies, tag)

    def average_copies(self, chunk: Tensor) -> Transfer:
        if not chunk.numel():
            return Transfer([], [], self.device)
        return self.across.all_reduce([chunk], self.copies)

    def all_gather(self, segments: Sequence[Tensor], bounds: Sequence[int]) -> Transfer:
        return self.within.all_gather(segments, bounds)

    def all_reduce(self, segments: Sequence[Tensor], divisor: float) -> Transfer:
        bounds = self._bounds or even_bounds(sum(map(torch.numel, segments)), self.size)
        chunk = segments[0].new_empty(bounds[self.rank + 1] - bounds[self.rank])

        def cross_and_gather() -> None:
            self.average_copies(chunk).wait()
            if parts := parts_in_chunk(segments, bounds, self.rank):
                _private_torch.foreach_copy_(parts, chunk.split([part.numel() for part in parts]))
            self.all_gather(segments, bounds).wait()

        return self.lane.run(
            lambda: self.reduce_scatter(segments, bounds, chunk, divisor),
            cross_and_gather,
            [*segments, chunk],
            self.device,
        )
