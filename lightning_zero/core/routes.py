"""Chooses the ranks among which each bucket is reduced and gathered, and the collectives that do it."""

from __future__ import annotations

import torch

from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.context import CommContext
from lightning_zero.comm.hybrid import HybridCollectives
from lightning_zero.comm.quantization import ERROR_DTYPE, QuantizedCollectives
from lightning_zero.core.layout import Bucket, Sharding
from lightning_zero.core.settings import Settings


class Routes:
    """Picks plain, hybrid or quantized collectives for a bucket. All ranks must ask in the same order."""

    def __init__(self, settings: Settings, comm: CommContext) -> None:
        self._settings = settings
        self._comm = comm

    def within_shard_group(self, bucket: Bucket) -> Collectives:
        """Return uncompressed collectives among the ranks that shard this bucket."""
        return self._comm.collectives_among(self._comm.mesh.shard_groups(bucket.entries[0].replicas))

    def of(self, bucket: Bucket) -> Collectives:
        """Return the collectives for the bucket's gradients. Their `rank` and `size` fit its bounds unless sparse."""
        comm = self._comm
        replicas = bucket.entries[0].replicas
        if bucket.sharding is Sharding.SPARSE:
            return comm.collectives_among(replicas)
        within = self.within_shard_group(bucket)
        if comm.mesh.shard_size is None:
            return self._compressed(within, bucket, bucket.size)
        if (replicate_groups := comm.mesh.replicate_groups(replicas)) is None:
            return within  # nothing leaves the host
        across = self._compressed(comm.collectives_among(replicate_groups), bucket, bucket.shard_numel)
        bounds = bucket.bounds if bucket.is_sharded else None
        return HybridCollectives(within, across, comm.collectives.comm_stream, bounds)

    def _compressed(self, exact: Collectives, bucket: Bucket, numel: int) -> Collectives:
        """Add quantization where it applies.

        Only a sharded bucket gets error feedback, since only it has a place for that state in a checkpoint.
        """
        if self._settings.compression is None or exact.size == 1 or not can_be_quantized(bucket):
            return exact
        errors = torch.zeros(numel, dtype=ERROR_DTYPE, device=exact.device) if bucket.is_sharded else None
        return QuantizedCollectives(exact, errors, self._comm.collectives.comm_stream)


def can_be_quantized(bucket: Bucket) -> bool:
    return bucket.dtype.is_floating_point and bucket.sharding is not Sharding.SPARSE
