"""Decides which layer the ranks of an expert group run next.

Before each exchange, they tell each other which layer they are in and how many rows they have. In training they must
all be in the same layer. Without gradients they need not be: a rank that is in another layer, or has run out of
batches, first serves the others' call.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_zero.comm.mesh import MeshAxis
from lightning_zero.comm.sync.timeouts import Timeouts
from lightning_zero.core.params.sharded import ShardedParameters, before_exchange, sharded_parameters_of

_LEAST_WIDTH = 256  # tables are padded to this, so that the all-reduces of different models match in size


class Pass(IntEnum):
    """The kind of pass that a rank is in when it makes a call."""

    NONE = 0  # this rank has no more to do, and will serve the others
    SKIPPED = 1  # its training step went through no experts
    INFERENCE = 2
    TRAINING = 3
    RECOMPUTATION = 4
    BACKWARD = 5


class Call(NamedTuple):
    """What a rank is about to run, encoded as integers. Ranks with equal calls can share one exchange."""

    kind: int = Pass.NONE
    model: int = 0
    layer: int = 0
    width: int = 0
    dtype: int = 0
    autocast_dtype: int = 0
    training: int = 0


class CallTable(NamedTuple):
    """Every rank's call and its `numbers` (flags and row counts). `device_numbers` has the same on the device."""

    calls: list[Call]
    numbers: Tensor
    device_numbers: Tensor


def all_gather_calls(
    axis: MeshAxis, call: Call, numbers: Tensor | None, width: int, limit: timedelta | None
) -> CallTable:
    """Gather every rank's call and its `numbers`, of which there are at most `width`.

    This is the only point in a layer at which the host waits for the device.
    """
    fields = len(call)
    table = torch.zeros(axis.size, fields + max(width, _LEAST_WIDTH), dtype=torch.int32, device=axis.device)
    own = torch.tensor(call, dtype=torch.int32, device="cpu", pin_memory=table.is_cuda)
    table[axis.rank, :fields].copy_(own, non_blocking=True)
    if numbers is not None:
        table[axis.rank, fields : fields + len(numbers)] = numbers
    axis.sync_point.enter(axis.group)
    work = dist.all_reduce(table, dist.ReduceOp.MAX, axis.group, async_op=True)
    axis.sync_point.wait_for(work, axis.group, axis.device, "A pass through experts", limit, _explain_absence)
    host = table.cpu()
    return CallTable([Call(*row) for row in host[:, :fields].tolist()], host[:, fields:], table[:, fields:])


def _explain_absence(absence: str) -> str:
    return (
        f"A pass through experts needs every rank that holds some of them, but {absence}. Run it on every rank; or "
        "enter `with lightning_zero.gathered(model):` on every rank, and run it inside on some. For transformers' "
        "`generate`, pass `synced_gpus=True`."
    )


_EXPERT_PASS = "a pass through experts"
_DOING = {
    Pass.NONE: "has finished",
    Pass.SKIPPED: "has taken a training step without experts",
    Pass.INFERENCE: "runs {} without gradients",
    Pass.TRAINING: "runs {} with gradients",
    Pass.RECOMPUTATION: "recomputes {}",
    Pass.BACKWARD: "is in the backward pass of {}",
}

_models_split: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # a count per world group


class Exchange(NamedTuple):
    """The call that the ranks have agreed to run next."""

    call: Call
    callers: list[bool]  # by rank; the others serve
    table: CallTable


class Layer(Protocol):
    """What the schedule needs of a layer. `Dispatch` implements it."""

    name: str
    experts: nn.Module

    def serve(self, exchange: Exchange) -> None: ...


class ExpertSchedule:
    """Keeps the ranks of an expert group in the same exchange. Each split model has one.

    Attributes:
        patient_once: The other ranks are known to be coming, so the next wait has the process group's own timeout.
    """

    def __init__(self, axis: MeshAxis, timeouts: Timeouts) -> None:
        self.axis = axis
        self.patient_once = False
        self._timeouts = timeouts
        self._model = _number_model()
        self._width = 0
        self._layers: dict[int, Layer] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _model=state["_model"] | 1 << 30)  # a deep copy is another model

    def add(self, layer: Layer, width: int) -> int:
        """Register a layer whose calls come with `width` integers, and return its number, counted from 1."""
        self._layers[len(self._layers) + 1] = layer
        self._width = max(self._width, width)
        return len(self._layers)

    def call(self, kind: Pass, layer: int = 0) -> Call:
        return Call(kind, self._model, layer)

    def take(self, call: Call, numbers: Tensor) -> Exchange:
        """Serve the other ranks until this call is chosen, and return its exchange."""
        parameter = next(self._layers[call.layer].experts.parameters())
        sharded = self._sharded_parameters()
        if sharded is not None and call.kind == Pass.INFERENCE and not sharded.ranks_are_in_one_pass:
            exchange = self._take_sharded(sharded, call, numbers)
        else:
            before_exchange(parameter)
            while not (exchange := self._next(call, numbers, may_serve=sharded is None)).callers[self.axis.rank]:
                self._layers[exchange.call.layer].serve(exchange)
        assert exchange is not None
        return exchange

    def check(self, call: Call) -> None:
        """Raise on every rank unless all make this same call."""
        self._next(call, None, may_serve=False)

    def serve_until_all_finish(self) -> None:
        """Serve the other ranks until all of them have called this too."""
        if (sharded := self._sharded_parameters()) is not None:
            sharded.end_pass()
            self._take_sharded(sharded, self.call(Pass.NONE), None)
            return
        while (exchange := self._next(self.call(Pass.NONE), None, may_serve=True)).call.kind != Pass.NONE:
            self._layers[exchange.call.layer].serve(exchange)

    @contextmanager
    def in_step(self, trains: bool) -> Iterator[None]:
        """Wrap a step, whose first exchange may wait long because other ranks are still loading their batches.

        Stage 3 needs no such allowance, since it has already synchronized the ranks.
        """
        self.patient_once = self._sharded_parameters() is None
        try:
            yield
            if trains and self.patient_once:  # no experts ran here, and others may be waiting with the long timeout
                self.check(self.call(Pass.SKIPPED))
        finally:
            self.patient_once = False

    def _take_sharded(self, sharded: ShardedParameters, call: Call, numbers: Tensor | None) -> Exchange | None:
        """At stage 3, all ranks first agree on a layer and unshard it. While they wait, they join other all-gathers."""
        limit = self._timeouts.for_forward(trains=False) if call.layer else None
        while chosen := sharded.all_reduce_max(_EXPERT_PASS, call.layer, limit):
            layer = self._layers[chosen]
            with sharded.pinned(layer.experts.parameters()):
                sharded.all_reduce_max(_EXPERT_PASS)
                own = (call, numbers) if chosen == call.layer else (self.call(Pass.NONE), None)
                exchange = self._next(*own, may_serve=True)
                if exchange.call.kind != Pass.NONE:
                    if exchange.callers[self.axis.rank]:
                        return exchange
                    layer.serve(exchange)
        return None

    def _next(self, call: Call, numbers: Tensor | None, may_serve: bool) -> Exchange:
        table = all_gather_calls(self.axis, call, numbers, self._width, self._limit_for(call))
        # The rank that is furthest through the model goes first, so that all are together again at its start.
        chosen = max([each for each in table.calls if each.kind == Pass.INFERENCE] or table.calls)
        for rank, other in enumerate(table.calls):
            serves = may_serve and chosen.kind == Pass.INFERENCE and _can_serve(other, chosen)
            if other not in (chosen, Call()) and not serves:  # a mock backend leaves other ranks' calls empty
                raise RuntimeError(self._out_of_step({table.calls.index(chosen): chosen, rank: other}))
        return Exchange(chosen, [other == chosen for other in table.calls], table)

    def _limit_for(self, call: Call) -> timedelta | None:
        patient = self.patient_once
        self.patient_once = False
        # In a plain loop the others may be waiting for rank 0 to save, as they would in DDP's backward pass.
        starts = call.kind == Pass.TRAINING and call.layer == 1 and self._sharded_parameters() is None
        if patient or call.kind == Pass.NONE:
            return None
        return self._timeouts.for_forward(call.kind != Pass.INFERENCE, waits_for_rank_0=starts and dist.get_rank() > 0)

    def _sharded_parameters(self) -> ShardedParameters | None:
        return next(iter(sharded_parameters_of(self._layers[1].experts.parameters())), None)

    def _out_of_step(self, calls: dict[int, Call]) -> str:
        ranks = self.axis.partition.group_of(dist.get_rank())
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


def _number_model() -> int:
    """Return a new model's number. It is the same on every rank, since all split their models in the same order."""
    if not (dist.is_available() and dist.is_initialized()):
        return 1
    number = _models_split[dist.group.WORLD] = _models_split.get(dist.group.WORLD, 0) + 1
    return number
