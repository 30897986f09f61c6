"""Which layer the ranks of a team run next.

Note [Turns]: in training they must all be in the same layer. Without gradients they need not be: a rank that is in
another layer, or has run out of batches, first *serves* the others' call with no rows of its own.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor, nn

from lightning_zero.comm.topology import Team
from lightning_zero.core.backward import before_exchange
from lightning_zero.core.settings import TRAINING_PATIENCE
from lightning_zero.core.units.keeper import Keeper
from lightning_zero.core.units.whole import providers_of
from lightning_zero.moe.roll import Call, Pass, Roll, take_roll

_MEETING = "a pass through experts"
_DOING = {
    Pass.NONE: "has finished",
    Pass.SKIPPED: "has taken a training step without experts",
    Pass.INFERENCE: "runs {} without gradients",
    Pass.TRAINING: "runs {} with gradients",
    Pass.RECOMPUTATION: "recomputes {}",
    Pass.BACKWARD: "is in the backward pass of {}",
}

_models_split: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by world


class Turn(NamedTuple):
    call: Call
    callers: list[bool]  # by rank; the others serve
    roll: Roll


class Layer(Protocol):
    name: str
    experts: nn.Module

    def serve(self, turn: Turn) -> None: ...


class Turns:
    """One for each split model.

    Attributes:
        patient_once: The ranks are known to be on their way, so the next wait may be as long as any collective's.
    """

    def __init__(self, team: Team, limit: timedelta) -> None:
        self.team, self.patient_once = team, False
        self._limit, self._model, self._width = limit, _number_model(), 0
        self._layers: dict[int, Layer] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _model=state["_model"] | 1 << 30)  # a deep copy is another model

    def add(self, layer: Layer, width: int) -> int:
        """Number a layer, whose calls bring `width` integers."""
        self._layers[len(self._layers) + 1] = layer
        self._width = max(self._width, width)
        return len(self._layers)

    def call(self, kind: Pass, layer: int = 0) -> Call:
        return Call(kind, self._model, layer)

    def take(self, call: Call, numbers: Tensor) -> Turn:
        """Serve the other ranks until this call's turn has come."""
        parameter = next(self._layers[call.layer].experts.parameters())
        keeper = self._keeper()
        if keeper is not None and call.kind == Pass.INFERENCE and not _in_common_phase(keeper):
            turn = self._take_sharded(keeper, call, numbers)
        else:
            before_exchange(parameter)
            while not (turn := self._next(call, numbers, may_serve=keeper is None)).callers[self.team.rank]:
                self._layers[turn.call.layer].serve(turn)
        assert turn is not None
        return turn

    def check(self, call: Call) -> None:
        """Raise on every rank unless all bring this call."""
        self._next(call, None, may_serve=False)

    def rest(self) -> None:
        """Serve the other ranks until all are here."""
        if (keeper := self._keeper()) is not None:
            keeper.end_phase()
            self._take_sharded(keeper, self.call(Pass.NONE), None)
            return
        while (turn := self._next(self.call(Pass.NONE), None, may_serve=True)).call.kind != Pass.NONE:
            self._layers[turn.call.layer].serve(turn)

    @contextmanager
    def in_step(self, trains: bool) -> Iterator[None]:
        """Around a step for which ranks may have waited long for their batches. Stage 3 has met by itself."""
        self.patient_once = self._keeper() is None
        try:
            yield
            if trains and self.patient_once:  # others may be waiting patiently
                self.check(self.call(Pass.SKIPPED))
        finally:
            self.patient_once = False

    def _take_sharded(self, keeper: Keeper, call: Call, numbers: Tensor | None) -> Turn | None:
        """At stage 3 all ranks first agree on a layer and gather it, where they can serve other gathers meanwhile."""
        limit = self._limit if call.layer else None
        while chosen := keeper.pacer.wait_for_all(_MEETING, call.layer, limit).largest:
            layer = self._layers[chosen]
            with keeper.pinned(keeper.units_of(layer.experts.parameters())):
                keeper.pacer.wait_for_all(_MEETING)
                own = (call, numbers) if chosen == call.layer else (self.call(Pass.NONE), None)
                turn = self._next(*own, may_serve=True)
                if turn.call.kind != Pass.NONE:
                    if turn.callers[self.team.rank]:
                        return turn
                    layer.serve(turn)
        return None

    def _next(self, call: Call, numbers: Tensor | None, may_serve: bool) -> Turn:
        roll = take_roll(self.team, call, numbers, self._width, self._limit_for(call))
        # The rank that is furthest through the model goes first, so that all meet again at its start.
        chosen = max([each for each in roll.calls if each.kind == Pass.INFERENCE] or roll.calls)
        for rank, other in enumerate(roll.calls):
            serves = may_serve and chosen.kind == Pass.INFERENCE and _can_serve(other, chosen)
            if other not in (chosen, Call()) and not serves:  # the ranks of a mock backend say nothing
                raise RuntimeError(self._out_of_step({roll.calls.index(chosen): chosen, rank: other}))
        return Turn(chosen, [other == chosen for other in roll.calls], roll)

    def _limit_for(self, call: Call) -> timedelta | None:
        patient, self.patient_once = self.patient_once, False
        # In a plain loop the others may be waiting for rank 0 to save, as they would in DDP's backward pass.
        starts = call.kind == Pass.TRAINING and call.layer == 1 and self._keeper() is None
        if patient or call.kind == Pass.NONE or (starts and dist.get_rank() > 0):
            return None
        return self._limit if call.kind == Pass.INFERENCE else TRAINING_PATIENCE * self._limit

    def _keeper(self) -> Keeper | None:
        accesses = providers_of(self._layers[1].experts.parameters())
        return accesses[0].keeper if accesses else None

    def _out_of_step(self, calls: dict[int, Call]) -> str:
        ranks = self.team.partition.group_of(dist.get_rank())
        doings = [f"rank {ranks[rank]} {self._describe(call)}" for rank, call in sorted(calls.items())]
        first, second = calls.values()
        differ = " Their inputs' width or dtype, autocast or `training` differ." if first[:3] == second[:3] else ""
        return (
            f"The ranks that share the experts are out of step: {', and '.join(doings)}.{differ} They must run the "
            "same layers in the same order, forward and backward. A rank with nothing for a layer can pass it no "
            "tokens, or masked ones, as long as its loss still depends on the result."
        )

    def _describe(self, call: Call) -> str:
        known = call.model == self._model and call.layer
        layer = f"`{self._layers[call.layer].name}`" if known else "another model's experts"
        return _DOING[Pass(call.kind)].format(layer)


def _can_serve(own: Call, other: Call) -> bool:
    return own.model == other.model and own.kind in (Pass.NONE, Pass.INFERENCE, Pass.TRAINING)


def _in_common_phase(keeper: Keeper) -> bool:
    return keeper.pacer.phase is not None and keeper.pacer.phase.is_common


def _number_model() -> int:
    """The same on every rank, since all split their models in one order."""
    if not (dist.is_available() and dist.is_initialized()):
        return 1
    number = _models_split[dist.group.WORLD] = _models_split.get(dist.group.WORLD, 0) + 1
    return number
