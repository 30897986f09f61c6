"""The collectives of hybrid sharding (HSDP), in which only the all-reduce of a bucket shard goes between hosts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.collectives import Collectives, even_bounds, segments_in_shard
from lightning_zero.comm.streams import CommStream, Handle, Pending


class HybridCollectives(Collectives):
    """Shards each bucket within a host and replicates it across hosts. `rank`, `size` and `group` are the host's.

    Args:
        within: The collectives among this host's ranks.
        across: The collectives among the ranks that hold the same bucket shard, one on each host.
        bounds: How `all_reduce` cuts the bucket into shards. By default it cuts evenly.
    """

    def __init__(
        self, within: Collectives, across: Collectives, comm_stream: CommStream, bounds: Sequence[int] | None = None
    ) -> None:
        super().__init__(within.group, within.device)
        self.within = within
        self.across = across
        self.comm_stream = comm_stream
        self._bounds = bounds
        self.replicate_size = across.size
        self.expected = within.expected
        self.takes_segments = within.takes_segments
        self.blocks_host = across.blocks_host
        self.max_in_flight = across.max_in_flight
        self.bucket_bytes = across.bucket_bytes

    def expect(self, sizes: Sequence[int], bounds: Sequence[int], output: Tensor, tag: int) -> None:
        self.within.expect(sizes, bounds, output, tag)

    def reduce_scatter(
        self, segments: Sequence[Tensor], bounds: Sequence[int], output: Tensor, divisor: float, tag: int | None = None
    ) -> Handle:
        """Reduce within the host only. The caller must then average `output` over the hosts with `average_copies`."""
        return self.within.reduce_scatter(segments, bounds, output, divisor / self.replicate_size, tag)

    def average_copies(self, bucket_shard: Tensor) -> Handle:
        if not bucket_shard.numel():
            return Handle([], [], self.device)
        return self.across.all_reduce([bucket_shard], self.replicate_size)

    def all_gather(self, segments: Sequence[Tensor], bounds: Sequence[int]) -> Handle:
        return self.within.all_gather(segments, bounds)

    def all_reduce(self, segments: Sequence[Tensor], divisor: float) -> Handle:
        bounds = self._bounds or even_bounds(sum(map(torch.numel, segments)), self.size)
        return hierarchical_all_reduce(
            segments, bounds, self.within, divisor / self.replicate_size, self.average_copies, self.comm_stream
        )


def hierarchical_all_reduce(
    segments: Sequence[Tensor],
    bounds: Sequence[int],
    within: Collectives,
    divisor: float,
    across: Callable[[Tensor], Pending | None],
    comm_stream: CommStream,
) -> Handle:
    """Reduce-scatter within the host, let `across` exchange this rank's shard with other hosts, and all-gather.

    The host's sum is divided by `divisor`. `across` works in place.
    """
    bucket_shard = segments[0].new_empty(bounds[within.rank + 1] - bounds[within.rank])

    def cross_and_gather() -> None:
        if parts := segments_in_shard(segments, bounds, within.rank):
            if (pending := across(bucket_shard)) is not None:
                pending.wait()
            _private_torch.foreach_copy_(parts, bucket_shard.split([part.numel() for part in parts]))
        within.all_gather(segments, bounds).wait()

    return comm_stream.run(
        lambda: within.reduce_scatter(segments, bounds, bucket_shard, divisor),
        cross_and_gather,
        [*segments, bucket_shard],
        within.device,
    )
