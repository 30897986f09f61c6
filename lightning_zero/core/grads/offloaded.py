"""Gradient shards that go to the host's memory or to a disk as soon as they have been reduced.

Their norms are taken on the device before they leave. Clipping and unscaling are `Deferred` until the step fetches
them, so a gradient crosses over once in each direction, and once more for each further micro-batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_zero.comm.streams import Handle
from lightning_zero.core.grads.buckets import HybridGradBucket, ShardedGradBucket
from lightning_zero.core.grads.sharded_grad import ZERO, Deferred
from lightning_zero.core.layout import ParamShard
from lightning_zero.core.offload.transfers import Fetched


class OffloadedGradBucket(ShardedGradBucket):
    """A sharded bucket whose `_bucket_shard` is on the device only from `_load` until `_unload`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._home = self._bucket_shard
        self._transfers = self._offload.transfers
        self._ahead: Fetched | None = None
        self._recorded_norms = self._norms.new_zeros(len(self._averages))  # of the home's values
        self._deferred: dict[int, list[Deferred]] = {position: [ZERO] for position in self._averages}
        for position, deferred in self._deferred.items():
            self._shards[position].deferred = deferred

    @override
    def _prepare_shard(self) -> None:
        for position, deferred in self._deferred.items():
            if not self._had_sharded_grad[position]:
                deferred[:] = [ZERO]

    @override
    def read_ahead(self) -> None:
        if self._ahead is None and not all(map(_is_zero, self._deferred.values())):
            self._ahead = self._transfers.fetch([self._home])

    @override
    def reduce(self) -> Handle:
        self._load(with_values=self._adds_to_shard)
        return super().reduce().then(self._unload)

    @override
    def abandon(self) -> None:
        if self._ahead is not None:
            self._ahead.wait()
            self._ahead = None

    def _load(self, with_values: bool = True) -> None:
        self.read_ahead()
        ahead = self._ahead
        self._ahead = None
        self._bucket_shard = self._transfers.buffer_for(self._home) if ahead is None else ahead.wait()[0]
        if with_values and ahead is None:
            self._bucket_shard.zero_()
        for view, deferred in zip(self._views(), self._deferred.values(), strict=True):
            apply_deferred(() if ahead is None else deferred, view)
            deferred.clear()

    def _unload(self) -> None:
        if self._averages:
            self._recorded_norms = self._norms_of(self._views())
        self._transfers.store([(self._home, self._bucket_shard)])
        self._bucket_shard = self._home
        self._offload.trim_heap()

    def _views(self) -> list[Tensor]:
        return [param_shard.of_bucket_shard(self._bucket_shard) for param_shard in self.bucket.param_shards]

    @override
    def home_of(self, param_shard: ParamShard) -> tuple[Tensor | None, Sequence[Deferred]]:
        position = param_shard.position
        if self.parameters[position].grad is self._sharded_grads[position] and self._shards[position].local is None:
            return self._averages[position], self._deferred[position]
        return super().home_of(param_shard)

    @override
    def _read(self, position: int) -> Tensor:
        return apply_deferred(self._deferred[position], self._transfers.read(self._averages[position]).clone())

    @override
    def _write(self, position: int, full: Tensor) -> None:
        values = self._param_shard(position).of_full(full)
        self._recorded_norms[self._index(position)] = self._norms_of([values])[0]
        self._deferred[position].clear()
        self._transfers.write(self._averages[position], values)

    @override
    def _own_norms(self) -> Tensor:
        if any(self._deferred.values()):
            return torch.cat([self._norms_of([self._read(position)]) for position in self._averages])
        return self._recorded_norms

    @override
    def check_offloaded(self, positions: Sequence[int], found_inf: Tensor) -> None:
        """A finite norm proves that all elements are finite. An infinite one may just have overflowed."""
        are_finite = self._recorded_norms.isfinite().tolist()
        for position in positions:
            if self._deferred[position] or not are_finite[self._index(position)]:
                found_inf.masked_fill_(~self._read(position).isfinite().all(), 1)

    def _index(self, position: int) -> int:
        return position - self.bucket.param_shards[0].position


class OffloadedHybridGradBucket(OffloadedGradBucket, HybridGradBucket):
    """The same under hybrid sharding, whose all-reduce between hosts needs the bucket shard on the device."""

    @override
    def settle(self) -> None:
        if self._copies_differ:
            self._load()
            super().settle()
            self._unload()


def apply_deferred(deferred: Sequence[Deferred], values: Tensor) -> Tensor:
    for function, operands in deferred:
        function([values], *operands)
    return values


def _is_zero(deferred: Sequence[Deferred]) -> bool:
    return len(deferred) == 1 and deferred[0] is ZERO
