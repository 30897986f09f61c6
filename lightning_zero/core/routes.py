"""Which ranks a bucket travels among, and by which collectives."""

from __future__ import annotations

from functools import lru_cache

import torch

from lightning_zero.comm.channel import Channel
from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.partition import Partition
from lightning_zero.comm.quantization import ERROR_DTYPE
from lightning_zero.comm.quantized import QuantizedCollectives
from lightning_zero.comm.topology import require_divisor
from lightning_zero.comm.two_level import TwoLevelCollectives
from lightning_zero.core.layout import Bucket, Sharding, sharers_among
from lightning_zero.core.settings import Settings


class Routes:
    """Every rank asks in the same order."""

    def __init__(self, settings: Settings, channel: Channel) -> None:
        self._settings, self._channel = settings, channel
        require_divisor("shard_size", settings.shard_size or 1, channel.size, "ranks")

    def among_sharers(self, bucket: Bucket) -> Collectives:
        """Exact, among the ranks over which the bucket is cut."""
        return self._channel.collectives_among(self._sharers(bucket))

    def of(self, bucket: Bucket) -> Collectives:
        """For its gradients. Unless those are sparse, `rank` and `size` are those of the bucket's bounds."""
        channel, replicas = self._channel, bucket.members[0].replicas
        if bucket.sharding is Sharding.SPARSE:
            return channel.collectives_among(replicas)
        within, sharers = self.among_sharers(bucket), self._sharers(bucket)
        if self._settings.shard_size is None:
            return self._compressed(within, bucket, bucket.size)
        if sharers is None or sharers.size == (replicas.size if replicas else channel.size):
            return within  # nothing leaves the host
        across = channel.collectives_among(_same_chunk(replicas, sharers))
        across, bounds = self._compressed(across, bucket, bucket.chunk_size), bucket.bounds
        return TwoLevelCollectives(within, across, channel.collectives.lane, bounds if bucket.is_sharded else None)

    def _sharers(self, bucket: Bucket) -> Partition | None:
        return sharers_among(bucket.members[0].replicas, self._channel.size, self._settings.shard_size)

    def _compressed(self, exact: Collectives, bucket: Bucket, numel: int) -> Collectives:
        """Errors are state, and only a sharded bucket has a place for state in a checkpoint."""
        if self._settings.compression is None or exact.size == 1 or not can_be_quantized(bucket):
            return exact
        errors = torch.zeros(numel, dtype=ERROR_DTYPE, device=exact.device) if bucket.is_sharded else None
        return QuantizedCollectives(exact, errors, self._channel.collectives.lane)


def can_be_quantized(bucket: Bucket) -> bool:
    return bucket.dtype.is_floating_point and bucket.sharding is not Sharding.SPARSE


@lru_cache(maxsize=64)
def _same_chunk(replicas: Partition | None, sharers: Partition) -> Partition:
    return sharers.across if replicas is None else replicas.cut_by(sharers.position_of)
