"""Gathers a unit for its forward pass, and makes a phase of each outermost call."""

from __future__ import annotations

from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_zero import _private_torch
from lightning_zero.core.settings import TRAINING_PATIENCE
from lightning_zero.core.units.access import Access, saving_weights
from lightning_zero.core.units.find import REST, UnitMap
from lightning_zero.core.units.scripts import Script


def hook_modules(model: nn.Module, units: UnitMap, access: Access) -> list[RemovableHandle]:
    """Hook each unit, and each module that has units inside it."""
    numbers = {name: number for number, name in enumerate(units.names) if name}
    outer = {"", *(name.rsplit(".", up)[0] for name in numbers for up in range(1, name.count(".") + 1))}
    handles = []
    for name, module in model.named_modules():
        if name in numbers or name in outer:
            inside = sorted({units.of_parameter.get(id(p), REST) for p in module.parameters()})
            own = [numbers[name]] if name in numbers else []
            call = ModuleCall(access, name, [REST] * (REST in inside) + own, inside if name in outer else None)
            handles.append(module.register_forward_pre_hook(_Hook(call.enter), prepend=True))
            handles.append(module.register_forward_hook(_Hook(call.leave), always_call=True))
    return handles


class ModuleCall:
    def __init__(self, access: Access, name: str, pins: list[int], inside: list[int] | None) -> None:
        self._access = access  # so that the model keeps its values alive
        self._name, self._pins, self._inside = name, pins, inside
        self._calls: list[ExitStack] = []

    def enter(self) -> None:
        keeper, call = self._access.keeper, ExitStack()
        self._calls.append(call)
        recomputes = _private_torch.in_backward()
        if (
            self._inside is not None
            and keeper.pacer.phase is None
            and not (recomputes or keeper.is_whole(self._inside))
        ):
            self._begin_phase(self._inside)
            call.callback(self._end_phase, keeper.pacer.phase)
            keeper.records_visits = torch.is_grad_enabled()
        autocasts = torch.is_autocast_enabled(keeper.channel.device.type)
        for unit in (keeper.units[number] for number in self._pins if keeper.units[number].chunks):
            keeper.need(unit)
            if not (recomputes or unit.pins) and (keeper.records_visits or torch.is_grad_enabled()):
                keeper.visit(unit)
                call.callback(keeper.visit, unit)
            unit.pin(guard_frozen=autocasts and torch.is_grad_enabled())
            call.callback(unit.unpin)
        if self._pins:
            call.enter_context(saving_weights(keeper))
        if autocasts:
            call.callback(torch.clear_autocast_cache)  # it would collect a cast of every weight

    def leave(self) -> None:
        if self._calls:
            self._calls.pop().close()

    def _begin_phase(self, inside: list[int]) -> None:
        keeper, trains = self._access.keeper, torch.is_grad_enabled()
        guess = Script(tuple(number for number in inside if keeper.units[number].chunks))
        limit: timedelta | None = keeper.pacer.limit
        if trains and keeper.step_name is None:
            # In a plain loop the others may be waiting for rank 0 to save, as they would in DDP's backward pass.
            limit = TRAINING_PATIENCE * keeper.pacer.limit if keeper.channel.rank == 0 else None
        what = f"A forward pass of {f'`{self._name}`' if self._name else 'the model'}"
        keeper.begin_phase((self._name, trains), guess, what, limit)

    def _end_phase(self, phase: object) -> None:
        keeper = self._access.keeper
        keeper.records_visits = False
        if keeper.pacer.phase is phase:
            keeper.end_phase()


class _Hook:
    def __init__(self, action: Any) -> None:
        self._action = action

    @torch.compiler.disable
    def __call__(self, *_: Any) -> None:
        self._action()

    def __reduce__(self) -> Any:
        return _Inert, ()  # a copy of the model is a plain one


class _Inert:
    def __call__(self, *_: Any) -> None:
        pass
