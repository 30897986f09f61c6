"""Whole parameters on the user's request."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from lightning_zero.core.checksum import DIFFERENT_WRITES, checksum, digest
from lightning_zero.core.parts.state_dict import call_roll, deferring_joins
from lightning_zero.core.placement import split_of
from lightning_zero.core.released import providers
from lightning_zero.core.units.access import Access
from lightning_zero.core.units.keeper import Keeper
from lightning_zero.core.units.unit import Unit


def providers_of(parameters: Iterable[Tensor]) -> list[Access]:
    return list(dict.fromkeys(providers[id(parameter)] for parameter in parameters if id(parameter) in providers))


@contextmanager
def whole_inside(keeper: Keeper, parameters: Iterable[Tensor]) -> Iterator[None]:
    units = [unit for unit in keeper.units_of(parameters) if not unit.pins]
    if not units:  # inside another such block, where ranks may go their own ways
        yield
        return
    _meet_on(keeper, "`gathered()`", units, patient=False)
    with ExitStack() as pins:
        pins.callback(keeper.sweep)
        for unit in units:
            copies = unit.fetch().wait()
            if unit.copies is None:
                keeper.install(unit, copies)
            unit.pin()
            pins.callback(unit.unpin)
        del copies
        common = [p for unit in units for chunk in unit.chunks for p in chunk.parameters if not split_of(p)]
        before = checksum(common)
        yield
        after = checksum(common)
    if not keeper.meet("the end of `gathered()`", 0 if after == before else after).unanimous:
        raise RuntimeError(DIFFERENT_WRITES)


def deferred_state_dict(model: nn.Module, accesses: Iterable[Access]) -> dict[str, Any]:
    """`model.state_dict()` without communication: it lists sharded and split parameters themselves."""
    with deferring_joins(), ExitStack() as deferrals:
        for access in accesses:
            deferrals.enter_context(access.deferring_detach())
        return model.state_dict()


def whole_state_dict(model: nn.Module, keep: bool, patient: bool, copy: bool = False) -> dict[str, Any]:
    """`model.state_dict()`, with sharded and split parameters gathered to the CPU a few at a time.

    Ranks that don't `keep` them get meta tensors. With `copy`, all other tensors are copied to the CPU too.
    """
    accesses = providers_of(model.parameters())
    state = deferred_state_dict(model, accesses)
    wholes: dict[int, Tensor] = {}
    listed = {id(value) for value in state.values()}

    def collect(parameter: Tensor, values: Tensor) -> None:
        if id(parameter) in listed:
            whole = split.join(values) if (split := split_of(parameter)) else values
            wholes[id(parameter)] = whole.to("cpu" if keep else "meta", copy=split is None)

    for keeper in (access.keeper for access in accesses):
        if units := keeper.units_of(state.values()):
            _meet_on(keeper, "gathering the model's state", units, patient)
        for whole in (whole for unit in units for whole in unit.fetch().wait()):
            for parameter, view in zip(whole.chunk.parameters, whole.views, strict=True):
                collect(parameter, view)
    parts = {id(value): (value, split) for value in state.values() if (split := split_of(value))}
    for number, (part, split) in enumerate(parts[key] for key in list(parts) if key not in wholes):
        if number == 0:
            call_roll(split, "Gathering the model's state", patient)
        collect(part, part)
    copies: dict[object, Tensor] = {}  # so that tied tensors stay tied
    for name, value in list(state.items()):
        if id(value) in wholes:
            state[name] = wholes[id(value)]
        elif copy and isinstance(value, Tensor):
            key = name if value.is_sparse else (value.data_ptr(), value.shape, value.stride(), value.dtype)
            state[name] = copies[key] = copies[key] if key in copies else value.to("cpu", copy=True)
    return state


def _meet_on(keeper: Keeper, what: str, units: list[Unit], patient: bool) -> None:
    limit = None if patient else keeper.pacer.limit
    if not keeper.meet(what, digest([unit.number for unit in units]), limit).unanimous:
        raise RuntimeError(f"The ranks came to {what} for different modules. Use the same one on every rank.")
