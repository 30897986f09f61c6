"""Orders the all-gathers of units, so that each rank gets those that it needs, though ranks may need different ones.

All ranks follow one execution order through a phase, so their collectives always match. The order changes only by what
all ranks know, so it stays the same on all. A rank that skips a unit still joins its all-gather. A rank that needs a
unit that the order lacks runs the order to its end, and then requests the unit in a round. Ranks that wait in a round
join the all-gathers that others request. While all follow the order, a phase costs two rounds, however many units it
has.

Note [Exchanges]: a rank that waits in a layer's own collective cannot join anyone's all-gather. So a model with such
layers follows an execution order only once all ranks have agreed on it. Until then it requests each unit in a round,
and runs a barrier before each exchange.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import NamedTuple, Protocol

import torch

from lightning_zero.comm.context import CommContext
from lightning_zero.comm.sync.waiting import SyncPoint
from lightning_zero.core.params.buffers import UnshardedBucket
from lightning_zero.core.params.unit import Unit, UnshardHandle
from lightning_zero.core.params.writes import WriteDigests, WriteLog
from lightning_zero.core.replicas import digest

_REMEMBERED = 64


class ExecutionOrder(NamedTuple):
    """The all-gathers of one phase, and the places between them at which gradient buckets are complete."""

    gathers: tuple[int, ...]  # unit numbers
    due: tuple[tuple[int, int], ...] = ()  # sorted pairs of (all-gathers before a bucket is complete, its key)


class ForwardRecord(NamedTuple):
    """What the forward passes did, from which the backward pass's execution order is guessed."""

    visits: Sequence[int]  # a unit's number where it was entered, and again where it was left
    unsharded: Sequence[int]  # the units that are still unsharded
    kept: Sequence[int] = ()  # the units whose full copies were kept, under `reshard_after_forward=False`
    dtype: torch.dtype | None = None  # the 16-bit dtype of its all-gathers


class ExecutionOrderCache:
    """Remembers a phase's execution order once all ranks have observed the same one twice in a row."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[ExecutionOrder | None, ExecutionOrder | None]] = OrderedDict()

    def get(self, key: Hashable) -> ExecutionOrder | None:
        return self._entries.get(key, (None, None))[0]

    def observe(self, key: Hashable, agreed: ExecutionOrder | None) -> None:
        order, previous = self._entries.pop(key, (None, None))
        self._entries[key] = (agreed if agreed is not None and agreed == previous else order), agreed
        if len(self._entries) > _REMEMBERED:
            self._entries.popitem(last=False)

    def clear(self) -> None:
        self._entries.clear()


def guess_backward(forward: ForwardRecord, buckets: Mapping[int, Sequence[int]]) -> ExecutionOrder:
    """Guess that the backward pass visits the units in the reverse of the forward order."""
    gathers: list[int] = []
    complete: dict[int, int] = {}
    for unit in reversed(forward.visits):
        if gathers[-1:] != [unit] and (gathers or unit not in forward.unsharded):
            gathers.append(unit)
        complete[unit] = len(gathers)
    due = sorted((count, key) for unit, count in complete.items() for key in buckets.get(unit, ()))
    return ExecutionOrder(tuple(gathers), tuple(due))


# Each rank encodes what it needs next as an integer: one of these, plus a digest or the number of a unit. An all-reduce
# takes the maximum, and all ranks serve that request. So an all-gather takes priority over a barrier.
_BEGIN = 0
_BARRIER = 1 << 32
_UNSHARD = 2 << 32
_MAKE_EXACT = 3 << 32


class BucketReductions(Protocol):
    """The reductions of a backward pass, which run at fixed places between the all-gathers."""

    def reduce_due(self, gather_count: int) -> None:
        """Reduce every bucket that should be complete after this many all-gathers."""

    def allow(self, gather_count: int) -> None:
        """Let the buckets due by then be reduced as soon as they are complete. Later ones count as not reduced."""

    def observed(self) -> tuple[tuple[int, int], ...]: ...


_SOME_HAVE_LOADED = (
    "Only some ranks have loaded values into sharded parameters, and each holds just its own piece. Load on every "
    "rank; or load on one inside `gathered()`, and broadcast before you leave it."
)
_DIFFERENT_WRITES = (
    "The ranks have written different values to sharded parameters, and each keeps only its own piece. Make the same "
    "change on every rank. If they differ only for a while, as under SAM or with an average swapped in on one rank, do "
    "that inside `lightning_zero.gathered(model)`, or use stage 2."
)


class _Extremes(NamedTuple):
    """The range of one number over the ranks."""

    smallest: int
    largest: int

    @property
    def are_equal(self) -> bool:
        return self.smallest == self.largest


class RoundResult(NamedTuple):
    """The extremes of what the ranks sent in one round."""

    granted: int  # the largest request, which all ranks serve
    smallest_request: int
    largest_value: int
    smallest_value: int

    @property
    def is_unanimous(self) -> bool:
        return self.granted == self.smallest_request


class BarrierResult(NamedTuple):
    """What the ranks learn of the values that each passed to a barrier."""

    unanimous: bool  # all ranks passed the same value
    largest: int


class Phase:
    """This rank's progress through the execution order of one forward or backward pass.

    `order` is None if the ranks did not all begin the same phase. Each unit is then requested in a round.

    Attributes:
        dtype: The 16-bit dtype of the order's all-gathers. Those that a round requests are always exact.
        kept: Full copies that all ranks still have, by unit. Each replaces its unit's first all-gather.
    """

    def __init__(
        self,
        key: Hashable,
        order: ExecutionOrder | None,
        units: Sequence[Unit],
        reductions: BucketReductions | None,
        sync_point: SyncPoint,
        dtype: torch.dtype | None,
    ) -> None:
        self.key = key
        self.dtype = dtype
        self.kept: dict[int, list[UnshardedBucket]] = {}
        self.is_common = order is not None
        self.reductions = reductions
        self.needed: list[int] = []
        self._gathers = order.gathers if order else ()
        self._units = units
        self._next = 0
        self._sync_point = sync_point
        self._in_flight: dict[int, tuple[UnshardHandle, int]] = {}  # by place, with its number at the sync point

    @property
    def has_order(self) -> bool:
        return bool(self._gathers)

    def take(self, unit: Unit) -> list[UnshardedBucket] | None:
        """Follow the order up to this unit's next all-gather. If there is none, run to the end and return None."""
        while self._next < len(self._gathers):
            wanted = self._gathers[self._next] == unit.number
            copies = self._step()
            if wanted:
                return copies
            del copies
        self.run_to_end()
        return None

    def run_to_end(self) -> None:
        while self._next < len(self._gathers):
            self._step()
        if self.reductions is not None:
            self.reductions.reduce_due(len(self._gathers) + 1)

    def resume_at(self, unit: Unit) -> bool:
        """Go back to this unit's place in the order, and return whether it has one.

        It is called when all ranks request the same unit, as when `generate` starts on the next token.
        """
        places = [place for place, number in enumerate(self._gathers) if number == unit.number]
        if places:
            self._next = places[0 if self.reductions is None else -1]
            if self.reductions is not None:
                self.reductions.allow(self._next)
        return bool(places)

    def abandon(self) -> None:
        for handle, _ in self._in_flight.values():
            handle.wait()

    def prefetch(self, place: int) -> None:
        if place < len(self._gathers) and place not in self._in_flight:
            self._sync_point.enter()
            unit = self._units[self._gathers[place]]
            copies = self.kept.pop(unit.number, None)
            handle = unit.start_all_gather(self.dtype) if copies is None else UnshardHandle(copies, [])
            self._in_flight[place] = handle, self._sync_point.calls
            # An offloaded shard must be on the device when its all-gather starts, so it is fetched one place earlier.
            for number in self._gathers[place + 1 : place + 2]:
                if number not in self.kept:
                    self._units[number].read_ahead()

    def _step(self) -> list[UnshardedBucket]:
        place = self._next
        self._next = self._next + 1
        if self.reductions is not None:
            self.reductions.reduce_due(place)
        self.prefetch(place)
        self.prefetch(place + 1)
        if self.reductions is not None:
            self.reductions.allow(self._next + (self._next == len(self._gathers)))
        handle, call = self._in_flight.pop(place)
        unit = self._units[self._gathers[place]]
        groups = [each.collectives.group for each in unit.bucket_shards if each.collectives.blocks_host]
        if not groups:
            return handle.wait()
        with self._sync_point.supervising(call, groups, partial(_explain_absence, f"The all-gather of {unit.name}")):
            return handle.wait()


class Prefetcher:
    """Runs the phases and the rounds of one model.

    Attributes:
        patient_once: The next round may wait as long as any collective, since all ranks are known to be coming.
        has_loaded: This rank has loaded values into its bucket shards since the ranks last all made the same request.
    """

    def __init__(self, units: Sequence[Unit], comm: CommContext, limit: timedelta | None, writes: WriteLog) -> None:
        self._writes = writes
        self.phase: Phase | None = None
        self.orders = ExecutionOrderCache()
        self.patient_once = self.has_loaded = False
        self.timed_all_reduce = comm.timed_all_reduce()
        self._gathers = comm.new_sync_point()
        self.limit = limit
        self._units = units

    def begin(
        self, key: Hashable, guess: ExecutionOrder, what: str, limit: timedelta | None, dtype: torch.dtype | None = None
    ) -> None:
        """Begin a phase. Unless all ranks begin the same one, it has no execution order."""
        request = _BEGIN + digest((key, dtype))
        while (result := self._round(request, 0, what, limit)).granted >= _UNSHARD:
            pass
        order = self.orders.get(key) or guess if result.is_unanimous else None
        self.phase = Phase(key, order, self._units, None, self._gathers, dtype)

    def begin_backward(
        self,
        key: Hashable,
        order: ExecutionOrder,
        reductions: BucketReductions,
        dtype: torch.dtype | None,
        kept: dict[int, list[UnshardedBucket]],
    ) -> Phase:
        """Begin a backward phase without a round. The ranks must have just agreed on it in a barrier."""
        self.phase = Phase(key, order, self._units, reductions, self._gathers, dtype)
        self.phase.kept = kept
        self.phase.prefetch(0)
        reductions.allow(0 if order.gathers else 1)
        return self.phase

    def end(self) -> None:
        phase = self.phase
        self.phase = None
        if phase is not None and phase.is_common and self.timed_all_reduce.failure is None:
            phase.run_to_end()
            phase.kept.clear()
            seen = ExecutionOrder(tuple(phase.needed), phase.reductions.observed() if phase.reductions else ())
            result = self.barrier("the end of a pass", digest(seen))
            self.orders.observe(phase.key, seen if result.unanimous else None)

    def abandon(self) -> None:
        phase = self.phase
        self.phase = None
        if phase is not None:
            phase.kept.clear()
            phase.abandon()

    def get(self, unit: Unit) -> list[UnshardedBucket]:
        phase = self.phase
        request = _UNSHARD + unit.number
        copies = phase.take(unit) if phase is not None else None
        while copies is None:
            result = self._all_reduce(request, 0, f"A use of {unit.name}", self.limit)
            if phase is not None and phase.is_common and result.is_unanimous and phase.resume_at(unit):
                copies = phase.take(unit)
            else:
                copies = self._serve(result.granted)
                copies = copies if result.granted == request else None
        if phase is not None:
            phase.needed.append(unit.number)
        return copies

    def get_exact(self, unit: Unit) -> list[UnshardedBucket]:
        """Gather a unit again in float32, since its rounded values will not do."""
        if self.phase is not None:
            self.phase.run_to_end()
        request = _MAKE_EXACT + unit.number
        what = f"A use of the unrounded weights of {unit.name} (`gather_dtype=torch.float32` always gathers those)"
        while (granted := self._all_reduce(request, 0, what, self.limit).granted) != request:
            self._serve(granted)
        return self._serve(request)

    def barrier(self, what: str, value: int = 0, limit: timedelta | None = None) -> BarrierResult:
        """End the current phase, and then wait for all ranks."""
        self.end()
        return self.wait_for_all(what, value, limit)

    def wait_for_all(self, what: str, value: int = 0, limit: timedelta | None = None) -> BarrierResult:
        """Wait until all ranks are here, and meanwhile join the all-gathers that they request."""
        request = _BARRIER + digest(what)
        while True:
            result = self._round(request, value, what[0].upper() + what[1:], limit)
            if result.is_unanimous:
                return BarrierResult(result.largest_value == result.smallest_value, result.largest_value)
            if result.granted < _UNSHARD and result.smallest_request >= _BARRIER:
                raise RuntimeError(
                    f"The ranks are out of step: this one has come to {what}, and another to something else. Every "
                    "rank must run the same backward passes, optimizer steps, saves and `gathered()` blocks. If "
                    "layers exchange data between ranks, a step's forward passes must match too: pass "
                    "`synced_gpus=True` to `generate`."
                )

    def _round(self, request: int, value: int, what: str, limit: timedelta | None) -> RoundResult:
        result = self._all_reduce(request, value, what, limit)
        if result.granted >= _UNSHARD:
            self._serve(result.granted)
        return result

    def _serve(self, granted: int) -> list[UnshardedBucket]:
        if granted < _MAKE_EXACT:
            return self._units[granted - _UNSHARD].start_all_gather().wait()
        unit = self._units[granted - _MAKE_EXACT]
        layouts = unit.layouts
        for each in self._units:  # identical blocks run the same code, so each would ask in turn
            each.needs_exact |= each.layouts == layouts
        return unit.start_all_gather().wait()

    def _all_reduce(self, request: int, value: int, what: str, limit: timedelta | None) -> RoundResult:
        explain = partial(_explain_absence, what)
        patient = self.patient_once
        self.patient_once = False
        # A rank that asks for a unit may be in the middle of writes that the others have finished.
        writes = self._writes.digests() if request < _UNSHARD else WriteDigests()
        own = [request, value, self.has_loaded, *writes]
        extremes = self.timed_all_reduce.largest(
            [*own, *(-each for each in own)], what, None if patient else limit, explain
        )
        requests, values, loads, samples, digests, incomplete = (
            _Extremes(-extremes[len(own) + i], extremes[i]) for i in range(len(own))
        )
        if requests.are_equal:
            self.has_loaded = False
            if request < _UNSHARD:
                self._writes.clear()
            if not loads.are_equal:
                raise RuntimeError(_SOME_HAVE_LOADED)
            if not (samples.are_equal and (digests.are_equal or incomplete.largest)):
                raise RuntimeError(_DIFFERENT_WRITES)
        return RoundResult(requests.largest, requests.smallest, values.largest, values.smallest)


def _explain_absence(what: str, absence: str) -> str:
    return (
        f"{what} needs every rank, since the parameters are sharded: {absence}. Run it on every rank; or enter "
        "`with lightning_zero.gathered(model):` on every rank, and run it inside on some. Before a collective of your "
        "own, call `trainer.strategy.barrier()` or `fabric.barrier()`. For transformers' `generate`, pass "
        "`synced_gpus=True`."
    )
