"""The current buckets, and the change from one set of them to the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_zero.comm.channel import Channel
from lightning_zero.comm.collectives import MIB, Collectives
from lightning_zero.core.gradients import BucketGradients, ShardedGradients, SparseGradients, share_norms
from lightning_zero.core.layout import Bucket, Member, Sharding, plan_buckets
from lightning_zero.core.placement import split_of
from lightning_zero.core.reduction import Observation
from lightning_zero.core.routes import Routes
from lightning_zero.core.settings import OptimizerKind, Settings
from lightning_zero.core.slots import NEVER, Slot
from lightning_zero.core.stand_in import ShardStatus
from lightning_zero.core.two_level_gradients import TwoLevelGradients
from lightning_zero.errors import SetupError

GradientsFor = Callable[[Bucket, list[Tensor], Collectives, torch.dtype | None], BucketGradients]

_SHARDINGS = {"elementwise": Sharding.SLICED, "tensorwise": Sharding.OWNED, "global": Sharding.REPLICATED}


class GradientAccess(NamedTuple):
    """What user code may ask of `p.grad`."""

    whole: bool
    norms: bool


class Plan:
    def __init__(self, settings: Settings, channel: Channel, gradients_for: GradientsFor) -> None:
        collectives = channel.collectives
        self.layout: list[Bucket] = []
        self.buckets: list[BucketGradients] = []  # for those that train
        self.access = GradientAccess(whole=False, norms=False)
        self.bucket_bytes = int(settings.bucket_size_mb * MIB) if settings.bucket_size_mb else collectives.bucket_bytes
        self.routes = Routes(settings, channel)
        self._settings, self._collectives, self._gradients_for = settings, collectives, gradients_for
        self._order: list[int] = []  # keys, as their gradients are expected

    def members(self, slots: Sequence[Slot], optimizers: Mapping[Optimizer, OptimizerKind]) -> list[Member]:
        """Every parameter that has needed a gradient, and at stage 3 the frozen ones too."""
        new = [slot for slot in slots if slot.parameter.requires_grad and not slot.planned]
        for slot in reversed(new):  # until it is observed, backward is taken to undo the order of definition
            slot.planned = True
            self._order.append(slot.key)
        holders: dict[int, dict[int, Sharding]] = {}
        for number, (optimizer, kind) in enumerate(optimizers.items()):
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    holders.setdefault(id(parameter), {})[number] = _SHARDINGS[kind]
        listed = [*(slots[key] for key in self._order), *(s for s in slots if s.unit is not None and not s.planned)]
        members = [_member(slot, holders.get(id(slot.parameter), {}), list(optimizers)) for slot in listed]
        return [member for member in members if member.trains or member.unit is not None]

    def learn(self, slots: Sequence[Slot], observations: Mapping[int, Observation]) -> None:
        """Expect gradients as they came, and those that some rank lacked last, where they stall nothing."""
        for key, observation in observations.items():
            slots[key].arrivals, slots[key].exchanges = max(observation.arrivals, 1), observation.exchanges
        unobserved = Observation(NEVER - 1, 0)
        self._order.sort(key=lambda key: observations.get(key, unobserved).moment)

    def lay_out(self, members: Sequence[Member]) -> list[Bucket]:
        world = self._collectives
        return plan_buckets(members, self.bucket_bytes, world.rank, world.size, self._settings.shard_size)

    def rebuild(self, members: Sequence[Member], slots: Sequence[Slot], access: GradientAccess) -> None:
        """Lay the members out, keep the buckets that stay the same, and move the other gradients over."""
        self.layout, unchanged = self.lay_out(members), access == self.access
        layout = [bucket for bucket in self.layout if bucket.members[0].trains]
        wanted, self.access = set(layout) if unchanged else set(), access
        kept = {gradients.bucket: gradients for gradients in self.buckets if gradients.bucket in wanted}
        leaving = [gradients for gradients in self.buckets if gradients.bucket not in kept]
        self.buckets = [kept.get(bucket) or self._allocate(bucket, slots) for bucket in layout]
        homes = {
            member.key: (gradients, position)
            for gradients in self.buckets
            for position, member in enumerate(gradients.bucket.members)
        }
        for old in leaving:
            for member in old.bucket.members:
                homes[member.key][0].inherit(old)
            for moved in old.move_out():
                new, position = homes[moved.key]
                new.move_in(position, moved)
        if leaving:
            share_norms(self.buckets, self._collectives)

    def _allocate(self, bucket: Bucket, slots: Sequence[Slot]) -> BucketGradients:
        own = [slots[member.key] for member in bucket.members]
        arguments = bucket, [slot.parameter for slot in own], self.routes.of(bucket), self._settings.wire_dtype
        is_part = bucket.members[0].replicas is not None  # as a plain tensor, its gradient would give a wrong norm
        if bucket.sharding is Sharding.SPARSE:
            return SparseGradients(*arguments)
        if not bucket.is_sharded or (self.access.whole and not is_part):
            return self._gradients_for(*arguments)
        status = ShardStatus(self._collectives.group, self.access.norms, is_part)
        return (TwoLevelGradients if arguments[2].copies > 1 else ShardedGradients)(
            *arguments, [slot.name for slot in own], status
        )


def _member(slot: Slot, holders: Mapping[int, Sharding], optimizers: Sequence[Optimizer]) -> Member:
    """One that trains outside every optimizer stays whole, with its gradient: the user may update it by hand."""
    is_part = split_of(slot.parameter) is not None
    is_loose = is_part or (slot.unit is not None and not (slot.planned and bool(optimizers)))
    loose = Sharding.SLICED if is_loose else Sharding.REPLICATED
    sharding = max(slot.finest_sharding, max(holders.values(), default=loose))
    if is_part and slot.planned and sharding is not Sharding.SLICED:
        name = type(optimizers[max(holders, key=holders.__getitem__)]).__name__ if holders else "its optimizer"
        raise SetupError(
            f"`{slot.name}` is split over ranks, and {name} needs it whole: the optimizer's kind is tensorwise, "
            "global or unknown, or the tensor is sparse or shares memory. Give it to an elementwise optimizer such as "
            'AdamW, pass `optimizer_kind="elementwise"` if yours is one, or leave its layer whole.'
        )
    return slot.member(Sharding.SLICED if is_part else sharding, tuple(holders), slot.planned)
