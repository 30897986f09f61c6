"""Gives an optimizer's state and masters their homes in a store. `windows.py` brings them back for each step."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_zero import _private_torch
from lightning_zero.core.layout import Sharding
from lightning_zero.core.offload import Offload
from lightning_zero.core.optim import masters
from lightning_zero.core.optim.buckets import OptimBucket
from lightning_zero.core.optim.state import StateEntry, is_per_element


class _FlatState(NamedTuple):
    """One kind of state, such as `exp_avg`, for all of a bucket shard. Small neighbours can then share a transfer."""

    flat: Tensor
    taken: set[int]  # the parameter shards whose part is in use, or may still be held by someone


class StateHomes:
    """Allocates the homes of one optimizer's state. Scalars, such as step counts, need none."""

    def __init__(self, offload: Offload) -> None:
        self._offload = offload
        self._flats: weakref.WeakKeyDictionary[OptimBucket, dict[Any, _FlatState]] = weakref.WeakKeyDictionary()

    def needs_home(self, bucket: OptimBucket, index: int, tensor: Tensor) -> bool:
        if bucket.bucket.sharding is Sharding.OWNED:
            return tensor.numel() > 1 and tensor.layout == torch.strided
        return is_per_element(tensor, bucket.bucket.param_shards[index])

    def new_home(self, bucket: OptimBucket, index: int, key: str, like: Tensor) -> Tensor:
        store = self._offload.optimizer
        if bucket.bucket.sharding is Sharding.OWNED:
            return store.empty_like(like)
        flats = self._flats.setdefault(bucket, {})
        if (key, like.dtype) not in flats or index in flats[key, like.dtype].taken:
            flats[key, like.dtype] = _FlatState(store.empty(bucket.bucket.shard_numel, like.dtype), set())
        flat, taken = flats[key, like.dtype]
        taken.add(index)
        return bucket.bucket.param_shards[index].of_bucket_shard(flat)

    def place(self, bucket: OptimBucket, index: int, entry: StateEntry) -> StateEntry:
        """Return the entry, with each tensor that needs a home in one."""

        def placed(key: str, tensor: Tensor) -> Tensor:
            if self._offload.optimizer.holds(tensor) or not self.needs_home(bucket, index, tensor):
                return tensor
            home = self.new_home(bucket, index, key, tensor)
            self._offload.transfers.write(home, tensor)
            return home

        return {
            key: _private_torch.map_plain_tensors(lambda tensor: placed(key, tensor), value)  # noqa: B023
            for key, value in entry.items()
        }


class OffloadedMastersBucket(OptimBucket):
    """A bucket with masters, of which either they or the weights are offloaded. It works on one tensor at a time."""

    @override
    def _new_shard_tensors(self) -> list[Tensor]:
        flat = self.offload.optimizer.empty(self.bucket.shard_numel, torch.float32)
        homes = [param_shard.of_bucket_shard(flat) for param_shard in self.bucket.param_shards]
        transfers = self.offload.transfers
        transfers.drain()
        for home, weight in zip(homes, self.weights, strict=True):
            transfers.store([(home, transfers.read(weight))])
        transfers.drain()
        return [home.data for home in homes]

    @override
    def _set_master(self, index: int, values: Tensor) -> None:
        self.offload.transfers.write(self.shard_tensors[index].data, values)

    @override
    def reconcile(self) -> None:
        transfers = self.offload.transfers
        for index, weight in enumerate(self.weights):
            home = self.shard_tensors[index].data
            master, weight = transfers.fetch([home, weight], self.offload.optimizer.is_offloaded).wait()
            if not torch.equal(master.to(weight.dtype), weight):
                masters.reconcile(master, weight, self.weight_errors.get(index))
                transfers.write(home, master)
