"""Stage 3, as the engine sees it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from lightning_zero.comm.channel import Channel
from lightning_zero.core.checksum import digest
from lightning_zero.core.layout import Bucket, Sharding
from lightning_zero.core.routes import Routes
from lightning_zero.core.settings import Settings
from lightning_zero.core.slots import Slot
from lightning_zero.core.units.access import Access
from lightning_zero.core.units.find import REST, UnitMap, find_units
from lightning_zero.core.units.hooks import hook_modules
from lightning_zero.core.units.keeper import Keeper
from lightning_zero.core.units.relayout import relayout
from lightning_zero.core.units.scripts import Forward


def assign_units(model: nn.Module, slots: Sequence[Slot], settings: Settings) -> UnitMap:
    """Give a unit to each parameter that can be sharded. Quantized and other special ones stay whole."""
    units = find_units(model, settings.units)
    for slot in slots:
        if type(slot.parameter) is nn.Parameter and slot.finest_sharding is Sharding.SLICED:
            slot.unit = units.of_parameter[id(slot.parameter)]
    return units


class ShardedParameters:
    def __init__(
        self, model: nn.Module, slots: list[Slot], settings: Settings, channel: Channel, routes: Routes
    ) -> None:
        units = assign_units(model, slots, settings)
        self.keeper = Keeper(units.names, channel, routes, settings.rank_timeout)
        self.access = Access(self.keeper)
        self.built_sharded = any(slot.parameter.is_meta for slot in slots)
        self._slots = slots
        self._handles = hook_modules(model, units, self.access)

    def follow(self, layout: Sequence[Bucket]) -> None:
        relayout(self.access, layout, self._slots, self.keeper.channel.device)

    def meet_for_backward(self) -> Forward:
        """What forward did, if that was the same on every rank; otherwise a pass through all units."""
        keeper, forward = self.keeper, self.keeper.forward()
        agreed = keeper.pacer.meet("a backward pass", digest(forward)).unanimous
        keeper.visits = []
        numbers = [unit.number for unit in keeper.units if unit.chunks]
        if keeper.gated and not agreed:
            return Forward([], [])
        return forward if agreed and forward.visits else Forward(numbers + [REST] * (REST in numbers), [])

    def make_whole(self) -> None:
        """Leave a plain model, on the CPU. Every rank calls it."""
        self.keeper.meet("the end of the run")
        relayout(self.access, [], self._slots, torch.device("cpu"))
        for handle in self._handles:
            handle.remove()
