"""Stage 3's implementation of `Parameters`.

It also moves values into bucket shards, between layouts, and back into plain parameters. That happens one unit at a
time, and every rank makes the same calls.
"""

from __future__ import annotations

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_zero import _private_torch
from lightning_zero.comm.context import CommContext
from lightning_zero.comm.sync.consensus import AllReduceMax
from lightning_zero.core import replicas
from lightning_zero.core.deferred import forget_source, is_deferred
from lightning_zero.core.grads.hooks import BackwardPass, notify_of_exchange
from lightning_zero.core.grads.reducer import Schedule
from lightning_zero.core.heap import trim_heap
from lightning_zero.core.layout import SIXTEEN_BITS, Bucket, Sharding
from lightning_zero.core.offload import Offload
from lightning_zero.core.param_info import ParamInfo
from lightning_zero.core.params.backward import LocalBackward, UnshardSchedule
from lightning_zero.core.params.base import Parameters
from lightning_zero.core.params.buffers import BucketShard
from lightning_zero.core.params.hooks import ParamAccess, hook_modules
from lightning_zero.core.params.manager import ParamManager
from lightning_zero.core.params.offloaded import OffloadedBucketShard
from lightning_zero.core.params.rounding import GatherPrecision
from lightning_zero.core.params.unit import Unit
from lightning_zero.core.params.wrap_policy import UnitMap, find_units, merge_units
from lightning_zero.core.placement import placement_of
from lightning_zero.core.quantized import find_quantized, is_quantized, quantized_layers
from lightning_zero.core.routes import Routes
from lightning_zero.core.settings import Settings
from lightning_zero.core.sharded_param import providers
from lightning_zero.errors import SetupError

_TRIMMED_BYTES = 2**20


def assign_units(model: nn.Module, infos: Sequence[ParamInfo], settings: Settings, bucket_bytes: int) -> UnitMap:
    """Give a unit to each parameter that can be sharded. Special ones stay replicated."""
    units = find_units(model, settings.units)
    # Around a layer's own collective, ranks rely on each unit's all-gather to keep their places in the pass.
    has_collectives = any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()) or any(
        placement_of(info.parameter)._has_backward_collectives for info in infos
    )
    if settings.units is None and not has_collectives:
        units = merge_units(model, units, bucket_bytes)
    # TorchScript takes no hooks, and its fused kernels read memory directly.
    scripted = {
        id(p) for part in model.modules() if isinstance(part, torch.jit.ScriptModule) for p in part.parameters()
    }
    # A quantized layer casts its bias in place, to the dtype of its input.
    excluded = scripted | {id(getattr(layer, "bias", None)) for layer, _ in quantized_layers(model)}
    for info in infos:
        is_plain = _has_known_class(info.parameter) and info.finest_sharding is Sharding.SLICED
        if is_plain and id(info.parameter) not in excluded:
            info.unit = units.unit_of(info.parameter)
    return units


def _has_known_class(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter or is_deferred(parameter) or is_quantized(parameter)


def _warn_of_subclasses(infos: Sequence[ParamInfo], comm: CommContext) -> None:
    unknown = [info for info in infos if not _has_known_class(info.parameter)]
    if unknown and comm.rank == 0 and comm.size > 1:
        warnings.warn(
            f"Stage 3 keeps {len(unknown)} parameters whole on every rank, such as `{unknown[0].name}`, since it "
            f"cannot shard their class, {type(unknown[0].parameter).__name__}. Of quantized weights, it shards "
            "bitsandbytes' frozen 4-bit and 8-bit ones.",
            stacklevel=1,
        )


def _leave_viewed_unsharded(infos: Sequence[ParamInfo], comm: CommContext) -> None:
    """Take the unit from parameters whose memory another tensor shares on some rank. That would stop following them."""
    if any(_are_viewed(infos, comm.device)):
        gc.collect()
    viewed = AllReduceMax([0, *_are_viewed(infos, comm.device)], comm.device, comm.group).read()[1:]
    names = [info.name for info in compress(infos, viewed)]
    for info in compress(infos, viewed):
        info.unit = None
    if names and comm.rank == 0:
        warnings.warn(
            f"Stage 3 keeps {len(names)} parameters whole on every rank, such as `{names[0]}`, since other "
            "tensors share their memory, as a view or a `state_dict()` does. To shard them, delete or clone those.",
            stacklevel=1,
        )


def _are_viewed(infos: Sequence[ParamInfo], device: torch.device) -> list[bool]:
    """A parameter that moves to another device leaves its views behind under DDP too."""
    storages = {
        info.key: info.parameter.untyped_storage()
        for info in infos
        if type(info.parameter) is nn.Parameter and info.parameter.device == device
    }
    parameters = Counter(map(_private_torch.storage_id, storages.values()))
    return [
        info.unit is not None
        and (storage := storages.get(info.key)) is not None
        and _private_torch.storage_users(storage) > parameters[_private_torch.storage_id(storage)] + 1  # and `storage`
        for info in infos
    ]


class ShardedParameters(Parameters):
    """Stage 3: each rank keeps a shard of every bucket, and a unit is all-gathered while it is used.

    `enter_backward` is called before an all-gather in the backward pass, which may come before its first gradient.
    """

    is_sharded = True

    def __init__(
        self,
        model: nn.Module,
        infos: list[ParamInfo],
        settings: Settings,
        comm: CommContext,
        routes: Routes,
        offload: Offload,
        has_backward_collectives: bool,
        enter_backward: Callable[[], object],
    ) -> None:
        super().__init__(has_backward_collectives)
        if has_backward_collectives and settings.gather_dtype in SIXTEEN_BITS:
            raise SetupError(
                "A 16-bit `gather_dtype` does not work with expert parallelism. To gather in 16 bits, train in "
                'bfloat16 (`precision="bf16-true"`) with `master_weights=True`.'
            )
        self.units = assign_units(model, infos, settings, settings.bucket_bytes or comm.collectives.bucket_bytes)
        _leave_viewed_unsharded(infos, comm)
        _warn_of_subclasses(infos, comm)
        self.quantized = find_quantized(model)
        precision = GatherPrecision(model, settings.gather_dtype, comm.device)
        self.manager = ParamManager(
            self.units, precision, comm, routes, settings, has_backward_collectives, enter_backward
        )
        self.access = ParamAccess(self.manager)
        self.built_sharded = any(info.parameter.is_meta for info in infos)
        self.offload = offload
        self._infos = infos
        self._handles = hook_modules(model, self.units, self.access)

    @override
    def local_shard(self, parameter: Tensor) -> Tensor | None:
        return self.manager.bucket_shard_of(parameter).flat if self.manager.manages(parameter) else None

    @override
    def apply_layout(self, layout: Sequence[Bucket]) -> None:
        _relayout(self, layout, self._infos, self.manager.comm.device)

    @override
    def pinned(self, parameters: Iterable[Tensor]) -> AbstractContextManager[None]:
        return self.manager.pinned(parameters)

    @override
    def reshard(self) -> None:
        self.manager.reshard()
        self.manager.drop_kept()

    @override
    def barrier(self, what: str) -> None:
        self.manager.barrier(what)

    @override
    def in_step(self, name: str) -> AbstractContextManager[None]:
        return self.manager.in_step(name)

    @override
    def updating(self) -> AbstractContextManager[None]:
        return self.manager.updating_shards("an optimizer step")

    @override
    def raw_access(self) -> AbstractContextManager[object]:
        return _private_torch.without_torch_function()

    @override
    def reduce_schedule(self) -> Schedule:
        return UnshardSchedule(self.manager)

    @override
    def local_backward(self) -> BackwardPass:
        return LocalBackward(self.manager)

    @override
    def close(self) -> None:
        """Leave the full parameters on the CPU, since the device may not have room for them all."""
        self.barrier("the end of the run")
        _relayout(self, [], self._infos, torch.device("cpu"))
        for handle in self._handles:
            handle.remove()

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a torch function on the full values of `ShardedParameter`s."""
        return self.access.run(function, args, kwargs)

    # For checkpoints

    def bucket_shards(self) -> list[BucketShard]:
        """This rank's bucket shards, of all units, ready for direct use."""
        self.offload.transfers.drain()
        return [shard for unit in self.manager.units for shard in unit.bucket_shards]

    # For expert parallelism, where ranks must agree on a layer before they unshard it

    @property
    def ranks_are_in_one_pass(self) -> bool:
        phase = self.manager.prefetcher.phase
        return phase is not None and phase.is_common

    def end_pass(self) -> None:
        self.manager.end_phase()

    def all_reduce_max(self, what: str, value: int = 0, limit: timedelta | None = None) -> int:
        """Return the largest of the ranks' values, and meanwhile join the all-gathers that other ranks request."""
        return self.manager.prefetcher.wait_for_all(what, value, limit).largest


def sharded_parameters_of(parameters: Iterable[Tensor]) -> list[ShardedParameters]:
    """The stage-3 models that any of these parameters belong to."""
    owners = dict.fromkeys(providers.get(id(parameter)) for parameter in parameters)
    return [owner for owner in owners if isinstance(owner, ShardedParameters)]


def before_exchange(parameter: Tensor) -> None:
    """An expert layer calls this before each exchange, so that all ranks order our collectives alike around it."""
    notify_of_exchange(parameter)
    for owner in sharded_parameters_of([parameter]):
        owner.manager.before_exchange(parameter)


@torch.no_grad()
def _relayout(
    owner: ShardedParameters, layout: Sequence[Bucket], infos: Sequence[ParamInfo], plain_on: torch.device
) -> None:
    """Move each unit's values into its buckets in `layout`. Parameters in none become plain, on `plain_on`."""
    manager = owner.manager
    wanted: dict[int | None, list[Bucket]] = {}
    for bucket in sorted(layout, key=lambda bucket: bucket.key):
        wanted.setdefault(bucket.unit, []).append(bucket)
    for unit in manager.units:
        buckets = wanted.get(unit.number, [])
        if [bucket.arrangement for bucket in buckets] != [
            bucket_shard.bucket.arrangement for bucket_shard in unit.bucket_shards
        ]:
            owner.reshard()
            _move(owner, unit, buckets, infos, plain_on)
            manager.prefetcher.orders.clear()
            if sum(layout.nbytes for layout in unit.layouts) >= _TRIMMED_BYTES:
                trim_heap()  # each new shard would keep the freed full values around it resident


def _move(
    owner: ShardedParameters, unit: Unit, buckets: list[Bucket], infos: Sequence[ParamInfo], plain_on: torch.device
) -> None:
    manager = owner.manager
    pins = [module for module in unit.modules for _ in range(module.pins)]
    full_tensors: dict[int, Tensor | float] = {
        entry.key: view
        for copy in unit.start_all_gather().wait()
        for entry, view in zip(copy.bucket_shard.bucket.entries, copy.views, strict=True)
    }
    staying = {entry.key for bucket in buckets for entry in bucket.entries}
    for key in sorted(full_tensors.keys() - staying):
        _make_plain(owner, infos[key], torch.as_tensor(full_tensors[key]).to(plain_on, copy=True))
    full_tensors |= _take_in(owner, [infos[key] for key in sorted(staying - full_tensors.keys())])
    kind = OffloadedBucketShard if owner.offload.parameters.is_offloaded else BucketShard
    bucket_shards = []
    for bucket in buckets:
        parameters = [infos[entry.key].parameter for entry in bucket.entries]
        rounding = manager.precision.for_bucket(bucket, parameters)
        bucket_shards.append(
            kind(bucket, parameters, manager.routes.within_shard_group(bucket), rounding, owner.offload)
        )
        for position, entry in enumerate(bucket.entries):
            bucket_shards[-1].write(position, full_tensors[entry.key])
    if unit.copies is not None:
        manager.forget(unit, unit.copies)
    for location in unit.hold(
        bucket_shards, lambda p: manager.modules[owner.units.of_parameter[id(p)]], owner.quantized
    ):
        manager.locations[id(location.parameter)] = location
        providers[id(location.parameter)] = owner
    if pins:
        manager.install(unit, unit.start_all_gather().wait())
        for module in pins:
            module.pin()


def _take_in(owner: ShardedParameters, infos: Sequence[ParamInfo]) -> dict[int, Tensor | float]:
    """Return rank 0's values of parameters that are about to be sharded, or NaN for those that have none yet."""
    comm = owner.manager.comm
    filled = {info.key: info.parameter for info in infos if not info.is_empty}
    real = dict(zip(filled, replicas.rank_0s_values(list(filled.values()), comm), strict=True))
    for info in infos:
        info.sharded_layout = info.layout
        info.is_empty = False
        forget_source(info.parameter)
        if (weight := owner.quantized.get(id(info.parameter))) is not None:
            weight.take_over(comm.device)
    return {info.key: real.get(info.key, torch.nan) for info in infos}


def _make_plain(owner: ShardedParameters, info: ParamInfo, full: Tensor) -> None:
    weight = owner.quantized.get(id(info.parameter))
    info.parameter.__class__ = nn.Parameter if weight is None else weight.plain_class
    info.parameter.data = full
    if weight is not None:
        weight.hand_back()
    info.sharded_layout = None
    del owner.manager.locations[id(info.parameter)], providers[id(info.parameter)]
