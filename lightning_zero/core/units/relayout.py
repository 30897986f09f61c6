"""Moves parameters into chunks, between chunks, and back out, one unit at a time. Every rank makes the same calls."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_zero.core import replicas
from lightning_zero.core.layout import Bucket
from lightning_zero.core.released import providers
from lightning_zero.core.slots import Slot
from lightning_zero.core.units.access import Access
from lightning_zero.core.units.chunk import Chunk
from lightning_zero.core.units.keeper import Home, Keeper
from lightning_zero.core.units.unit import Unit


@torch.no_grad()
def relayout(access: Access, layout: Sequence[Bucket], slots: Sequence[Slot], plain_on: torch.device) -> None:
    """Keep the buckets of `layout` that belong to a unit. Parameters that leave become plain, on `plain_on`."""
    keeper = access.keeper
    wanted: dict[int | None, list[Bucket]] = {}
    for bucket in sorted(layout, key=lambda bucket: bucket.key):
        wanted.setdefault(bucket.unit, []).append(bucket)
    for unit in keeper.units:
        buckets = wanted.get(unit.number, [])
        if [bucket.arrangement for bucket in buckets] != [chunk.bucket.arrangement for chunk in unit.chunks]:
            keeper.sweep()
            _move(access, unit, buckets, slots, plain_on)
            keeper.pacer.scripts.clear()


def _move(access: Access, unit: Unit, buckets: list[Bucket], slots: Sequence[Slot], plain_on: torch.device) -> None:
    keeper, pins = access.keeper, unit.pins
    wholes: dict[int, Tensor | float] = {
        member.key: view
        for copy in unit.fetch().wait()
        for member, view in zip(copy.chunk.bucket.members, copy.views, strict=True)
    }
    staying = {member.key for bucket in buckets for member in bucket.members}
    for key in sorted(wholes.keys() - staying):
        _make_plain(keeper, slots[key], torch.as_tensor(wholes[key]).to(plain_on, copy=True))
    wholes |= _take_in(keeper, [slots[key] for key in sorted(staying - wholes.keys())])
    chunks = [
        Chunk(bucket, [slots[member.key].parameter for member in bucket.members], keeper.routes.among_sharers(bucket))
        for bucket in buckets
    ]
    for number, chunk in enumerate(chunks):
        for position, (member, parameter) in enumerate(zip(chunk.bucket.members, chunk.parameters, strict=True)):
            chunk.write(position, wholes[member.key])
            keeper.homes[id(parameter)], providers[id(parameter)] = Home(unit, number, position), access
    if unit.copies is not None:
        keeper.forget(unit, unit.copies)
    unit.pins = 0
    unit.hold(chunks)
    if pins:
        keeper.install(unit, unit.fetch().wait())
        for _ in range(pins):
            unit.pin()


def _take_in(keeper: Keeper, slots: Sequence[Slot]) -> dict[int, Tensor | float]:
    """Rank 0's values of parameters that are still plain; NaN for those that have none yet."""
    real = {slot.key: slot.parameter.data.to(keeper.channel.device) for slot in slots if not slot.is_empty}
    replicas.broadcast_parameters(((s.parameter, real[s.key]) for s in slots if s.key in real), keeper.channel)
    for slot in slots:
        slot.kept_geometry, slot.is_empty = slot.geometry, False
    return {slot.key: real.get(slot.key, torch.nan) for slot in slots}


def _make_plain(keeper: Keeper, slot: Slot, whole: Tensor) -> None:
    slot.parameter.__class__ = nn.Parameter
    slot.parameter.data, slot.kept_geometry = whole, None
    del keeper.homes[id(slot.parameter)], providers[id(slot.parameter)]
