"""Which ranks a bucket travels among, and by which collectives."""

from __future__ import annotations

import torch

from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.context import CommContext
from lightning_zero.comm.hybrid import HybridCollectives
from lightning_zero.comm.quantization import ERROR_DTYPE, QuantizedCollectives
from lightning_zero.core.layout import Bucket, Sharding
from lightning_zero.core.settings import Settings


class Routes:
    """Every rank asks in the same order."""

    def __init__(self, settings: Settings, comm: CommContext) -> None:
        self._settings = settings
        self._comm = comm

    def within_shard_group(self, bucket: Bucket) -> Collectives:
        """Exact, among the ranks over which the bucket is cut."""
        return self._comm.collectives_among(self._comm.mesh.shard_groups(bucket.entries[0].replicas))

    def of(self, bucket: Bucket) -> Collectives:
        """For its gradients. Unless those are sparse, `rank` and `size` are those of the bucket's bounds."""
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
        """Errors are state, and only a sharded bucket has a place for state in a checkpoint."""
        if self._settings.compression is None or exact.size == 1 or not can_be_quantized(bucket):
            return exact
        errors = torch.zeros(numel, dtype=ERROR_DTYPE, device=exact.device) if bucket.is_sharded else None
        return QuantizedCollectives(exact, errors, self._comm.collectives.comm_stream)


def can_be_quantized(bucket: Bucket) -> bool:
    return bucket.dtype.is_floating_point and bucket.sharding is not Sharding.SPARSE
