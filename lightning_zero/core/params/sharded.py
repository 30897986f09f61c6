"""Stage 3, as the engine sees it.

Moves parameters into chunks, between chunks, and back out, one unit at a time. Every rank makes the same calls.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_zero.comm.context import CommContext
from lightning_zero.core import replicas
from lightning_zero.core.layout import Bucket, Sharding
from lightning_zero.core.param_info import ParamInfo
from lightning_zero.core.parameters import providers
from lightning_zero.core.params.hooks import ParamAccess, hook_modules
from lightning_zero.core.params.manager import ParamLocation, ParamManager
from lightning_zero.core.params.prefetch import ForwardRecord
from lightning_zero.core.params.unit import BucketShard, Unit
from lightning_zero.core.params.wrap_policy import ROOT_UNIT, UnitMap, find_units
from lightning_zero.core.replicas import digest
from lightning_zero.core.routes import Routes
from lightning_zero.core.settings import Settings


def assign_units(model: nn.Module, infos: Sequence[ParamInfo], settings: Settings) -> UnitMap:
    """Give a unit to each parameter that can be sharded. Quantized and other special ones stay whole."""
    units = find_units(model, settings.units)
    for info in infos:
        if type(info.parameter) is nn.Parameter and info.finest_sharding is Sharding.SLICED:
            info.unit = units.of_parameter[id(info.parameter)]
    return units


class ShardedParameters:
    def __init__(
        self, model: nn.Module, infos: list[ParamInfo], settings: Settings, comm: CommContext, routes: Routes
    ) -> None:
        units = assign_units(model, infos, settings)
        self.manager = ParamManager(units.names, comm, routes, settings.rank_timeout)
        self.access = ParamAccess(self.manager)
        self.built_sharded = any(info.parameter.is_meta for info in infos)
        self._infos = infos
        self._handles = hook_modules(model, units, self.access)

    def follow(self, layout: Sequence[Bucket]) -> None:
        relayout(self.access, layout, self._infos, self.manager.comm.device)

    def agree_on_forward(self) -> ForwardRecord:
        """What forward did, if that was the same on every rank; otherwise a pass through all units."""
        manager, forward = self.manager, self.manager.forward()
        agreed = manager.prefetcher.barrier("a backward pass", digest(forward)).unanimous
        manager.visits = []
        numbers = [unit.number for unit in manager.units if unit.bucket_shards]
        if manager.gated and not agreed:
            return ForwardRecord([], [])
        return (
            forward if agreed and forward.visits else ForwardRecord(numbers + [ROOT_UNIT] * (ROOT_UNIT in numbers), [])
        )

    def make_whole(self) -> None:
        """Leave a plain model, on the CPU. Every rank calls it."""
        self.manager.barrier("the end of the run")
        relayout(self.access, [], self._infos, torch.device("cpu"))
        for handle in self._handles:
            handle.remove()


@torch.no_grad()
def relayout(access: ParamAccess, layout: Sequence[Bucket], infos: Sequence[ParamInfo], plain_on: torch.device) -> None:
    """Keep the buckets of `layout` that belong to a unit. Parameters that leave become plain, on `plain_on`."""
    manager = access.manager
    wanted: dict[int | None, list[Bucket]] = {}
    for bucket in sorted(layout, key=lambda bucket: bucket.key):
        wanted.setdefault(bucket.unit, []).append(bucket)
    for unit in manager.units:
        buckets = wanted.get(unit.number, [])
        if [bucket.arrangement for bucket in buckets] != [
            bucket_shard.bucket.arrangement for bucket_shard in unit.bucket_shards
        ]:
            manager.reshard()
            _move(access, unit, buckets, infos, plain_on)
            manager.prefetcher.orders.clear()


def _move(
    access: ParamAccess, unit: Unit, buckets: list[Bucket], infos: Sequence[ParamInfo], plain_on: torch.device
) -> None:
    manager, pins = access.manager, unit.pins
    full_tensors: dict[int, Tensor | float] = {
        entry.key: view
        for copy in unit.unshard().wait()
        for entry, view in zip(copy.bucket_shard.bucket.entries, copy.views, strict=True)
    }
    staying = {entry.key for bucket in buckets for entry in bucket.entries}
    for key in sorted(full_tensors.keys() - staying):
        _make_plain(manager, infos[key], torch.as_tensor(full_tensors[key]).to(plain_on, copy=True))
    full_tensors |= _take_in(manager, [infos[key] for key in sorted(staying - full_tensors.keys())])
    bucket_shards = [
        BucketShard(
            bucket, [infos[entry.key].parameter for entry in bucket.entries], manager.routes.within_shard_group(bucket)
        )
        for bucket in buckets
    ]
    for number, bucket_shard in enumerate(bucket_shards):
        for position, (entry, parameter) in enumerate(
            zip(bucket_shard.bucket.entries, bucket_shard.parameters, strict=True)
        ):
            bucket_shard.write(position, full_tensors[entry.key])
            manager.locations[id(parameter)], providers[id(parameter)] = ParamLocation(unit, number, position), access
    if unit.copies is not None:
        manager.forget(unit, unit.copies)
    unit.pins = 0
    unit.hold(bucket_shards)
    if pins:
        manager.install(unit, unit.unshard().wait())
        for _ in range(pins):
            unit.pin()


def _take_in(manager: ParamManager, infos: Sequence[ParamInfo]) -> dict[int, Tensor | float]:
    """Rank 0's values of parameters that are still plain; NaN for those that have none yet."""
    real = {info.key: info.parameter.data.to(manager.comm.device) for info in infos if not info.is_empty}
    replicas.broadcast_parameters(((s.parameter, real[s.key]) for s in infos if s.key in real), manager.comm)
    for info in infos:
        info.sharded_layout, info.is_empty = info.layout, False
    return {info.key: real.get(info.key, torch.nan) for info in infos}


def _make_plain(manager: ParamManager, info: ParamInfo, full: Tensor) -> None:
    info.parameter.__class__ = nn.Parameter
    info.parameter.data, info.sharded_layout = full, None
    del manager.locations[id(info.parameter)], providers[id(info.parameter)]
