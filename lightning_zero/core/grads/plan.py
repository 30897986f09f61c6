"""Lays the parameters out in buckets, and carries the gradients over when that layout changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.context import CommContext
from lightning_zero.core.grads.buckets import (
    GradBucket,
    HybridGradBucket,
    ShardedGradBucket,
    SparseGradBucket,
    share_norms,
)
from lightning_zero.core.grads.offloaded import OffloadedGradBucket, OffloadedHybridGradBucket
from lightning_zero.core.grads.reducer import Observation
from lightning_zero.core.grads.sharded_grad import ShardStatus
from lightning_zero.core.layout import Bucket, BucketEntry, Sharding, plan_buckets
from lightning_zero.core.offload import Offload
from lightning_zero.core.param_info import NEVER, ParamInfo
from lightning_zero.core.placement import split_of
from lightning_zero.core.routes import Routes
from lightning_zero.core.settings import OptimizerKind, Settings
from lightning_zero.errors import SetupError

GradBucketFactory = Callable[[Bucket, list[Tensor], Collectives, torch.dtype | None], GradBucket]

SHARDINGS = {"elementwise": Sharding.SLICED, "tensorwise": Sharding.OWNED, "global": Sharding.REPLICATED}


class GradientAccess(NamedTuple):
    """What user code may ask of `p.grad`."""

    full: bool
    norms: bool


class BucketPlan:
    """Holds the current layout, and a `GradBucket` for each of its buckets that trains.

    Attributes:
        expects_optimizers: Optimizers come one at a time, so a stage-3 parameter that none holds yet stays sharded.
    """

    def __init__(
        self,
        settings: Settings,
        comm: CommContext,
        offload: Offload,
        make_grad_bucket: GradBucketFactory,
        agree: Callable[[str], object],
    ) -> None:
        """`agree` waits for all ranks, before they all-gather a gradient that the user's code reads."""
        collectives = comm.collectives
        self.layout: list[Bucket] = []
        self.buckets: list[GradBucket] = []
        self.access = GradientAccess(full=False, norms=False)
        self.bucket_bytes = settings.bucket_bytes or collectives.bucket_bytes
        self.routes = Routes(settings, comm)
        self.expects_optimizers = False
        self._mesh = comm.mesh
        self._settings = settings
        self._offload = offload
        self._collectives = collectives
        self._make_grad_bucket = make_grad_bucket
        self._agree = agree
        self._order: list[int] = []  # parameter keys, in the order in which their gradients are expected

    def entries(self, infos: Sequence[ParamInfo], optimizers: Mapping[Optimizer, OptimizerKind]) -> list[BucketEntry]:
        """Return an entry for every parameter that has ever needed a gradient, and at stage 3 for frozen ones."""
        new = [info for info in infos if not info.planned and (info.parameter.requires_grad or info.has_saved_master)]
        for info in reversed(new):  # until a pass is observed, assume the reverse order of definition
            info.planned = True
            self._order.append(info.key)
        holders: dict[int, dict[int, Sharding]] = {}
        for number, (optimizer, kind) in enumerate(optimizers.items()):
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    holders.setdefault(id(parameter), {})[number] = SHARDINGS[kind]
        listed = [
            *(infos[key] for key in self._order),
            *(info for info in infos if info.unit is not None and not info.planned),
        ]
        are_all = bool(optimizers) and not self.expects_optimizers
        entries = [_entry(info, holders.get(id(info.parameter), {}), list(optimizers), are_all) for info in listed]
        return [
            entry._replace(divisor=entry.divisor or self._mesh.world_size)
            for entry in entries
            if entry.trains or entry.unit is not None
        ]

    def learn(self, infos: Sequence[ParamInfo], observations: Mapping[int, Observation]) -> None:
        """Order the parameters as their gradients came. Those that some rank lacked go last, to stall no bucket."""
        for key, observation in observations.items():
            infos[key].arrivals = max(observation.arrivals, 1)
            infos[key].exchanges = observation.exchanges
        unobserved = Observation(NEVER - 1, 0)
        self._order.sort(key=lambda key: observations.get(key, unobserved).moment)

    def lay_out(self, entries: Sequence[BucketEntry]) -> list[Bucket]:
        mesh = self._mesh
        return plan_buckets(entries, self.bucket_bytes, mesh.rank, mesh.world_size, mesh.shard_size)

    def rebuild(self, entries: Sequence[BucketEntry], infos: Sequence[ParamInfo], access: GradientAccess) -> None:
        """Lay the entries out again, keep the buckets that stay the same, and move the other gradients over."""
        self.layout = self.lay_out(entries)
        unchanged = access == self.access
        layout = [bucket for bucket in self.layout if bucket.entries[0].trains]
        wanted = set(layout) if unchanged else set()
        self.access = access
        kept = {grad_bucket.bucket: grad_bucket for grad_bucket in self.buckets if grad_bucket.bucket in wanted}
        leaving = [grad_bucket for grad_bucket in self.buckets if grad_bucket.bucket not in kept]
        self.buckets = [kept.get(bucket) or self._allocate(bucket, infos) for bucket in layout]
        locations = {
            entry.key: (grad_bucket, position)
            for grad_bucket in self.buckets
            for position, entry in enumerate(grad_bucket.bucket.entries)
        }
        for old in leaving:
            for entry in old.bucket.entries:
                locations[entry.key][0].inherit(old)
            for moved in old.move_out():
                new, position = locations[moved.key]
                new.move_in(position, moved)
        if leaving:
            share_norms(self.buckets, self._collectives)

    def _allocate(self, bucket: Bucket, infos: Sequence[ParamInfo]) -> GradBucket:
        own = [infos[entry.key] for entry in bucket.entries]
        arguments = bucket, [info.parameter for info in own], self.routes.of(bucket), self._settings.comm_dtype
        is_split = bucket.entries[0].replicas is not None  # a plain local gradient would report a wrong norm
        if bucket.sharding is Sharding.SPARSE:
            return SparseGradBucket(*arguments)
        if not bucket.is_sharded or (self.access.full and not is_split):
            return self._make_grad_bucket(*arguments)
        status = ShardStatus(self._collectives.group, self.access.norms, is_split)
        is_hybrid = arguments[2].replicate_size > 1
        kind: type[ShardedGradBucket] = HybridGradBucket if is_hybrid else ShardedGradBucket
        if self._offload.optimizer.is_offloaded:
            kind = OffloadedHybridGradBucket if is_hybrid else OffloadedGradBucket
        return kind(*arguments, [info.name for info in own], status, self._agree, self._offload)


def _entry(
    info: ParamInfo, holders: Mapping[int, Sharding], optimizers: Sequence[Optimizer], are_all: bool
) -> BucketEntry:
    """Choose a parameter's sharding. `are_all` says that no other optimizer is to come.

    One that trains outside every optimizer stays replicated, with its full gradient: the user may update it by hand.
    """
    is_split = split_of(info.parameter) is not None
    is_loose = is_split or (info.unit is not None and not (info.planned and are_all))
    loose = Sharding.SLICED if is_loose else Sharding.REPLICATED
    sharding = max(info.finest_sharding, max(holders.values(), default=loose))
    if is_split and info.planned and sharding >= Sharding.REPLICATED:
        name = type(optimizers[max(holders, key=holders.__getitem__)]).__name__ if holders else "its optimizer"
        raise SetupError(
            f"`{info.name}` is split over ranks, and {name} needs it whole on every rank: the optimizer's kind is "
            "global or unknown, or the tensor is sparse or shares memory. Give it to an optimizer such as AdamW or "
            'Muon, pass `optimizer_kind="elementwise"` or "tensorwise" if yours is one, or leave its layer whole.'
        )
    is_cut = is_split and sharding >= Sharding.REPLICATED  # it is frozen
    return info.entry(Sharding.SLICED if is_cut else sharding, tuple(holders), info.planned)
