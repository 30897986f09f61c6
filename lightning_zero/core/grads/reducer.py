"""Reduces gradients bucket by bucket while autograd goes on, as DDP's `Reducer` does.

Every rank must start its collectives in the same order, whatever gradients it gets. So buckets are reduced strictly
in the order of their list, and a `Schedule` decides how early each one may go.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, chain, compress, islice
from typing import NamedTuple

import torch

from lightning_zero import _private_torch
from lightning_zero.comm.context import CommContext
from lightning_zero.comm.sync.consensus import AllReduceMax
from lightning_zero.core.grads import claims
from lightning_zero.core.grads.buckets import GradBucket, share_norms
from lightning_zero.core.grads.hooks import BackwardPass, running_passes
from lightning_zero.core.grads.users_collectives import UsersCollectives
from lightning_zero.core.param_info import NEVER, ParamInfo


class Observation(NamedTuple):
    """How a parameter's gradient came in its first backward pass. The next bucket layout is built from this."""

    moment: int  # how many gradients came before it; NEVER if there was none
    arrivals: int  # how often autograd added to it; reentrant checkpointing makes that more than once
    exchanges: int = NEVER  # how many collectives of the model's own layers came before it


class Report(NamedTuple):
    """What a rank saw in a backward pass. The ranks combine their reports in an all-reduce of maxima."""

    late: Sequence[int]  # by bucket: a gradient came after the bucket had been reduced
    used: Sequence[Sequence[int]]  # by bucket and entry: the parameter got a gradient
    observations: Sequence[Observation]  # empty unless a parameter takes part for the first time

    def flatten(self) -> list[int]:
        return [*self.late, *chain.from_iterable(self.used), *chain.from_iterable(self.observations)] or [0]

    def with_values(self, flat: Sequence[int]) -> Report:
        """The inverse of `flatten`, for a report of this one's shape."""
        values = iter(flat)
        late = list(islice(values, len(self.late)))
        used = [list(islice(values, len(bucket))) for bucket in self.used]
        return Report(late, used, [Observation(*islice(values, len(each))) for each in self.observations])


class Reducer(BackwardPass):
    """One backward pass of one model: `mark_ready` for each gradient, and then `finish`.

    Args:
        accumulating: The pass runs under `no_sync`, where DDP would not reduce.
        on_finish: Gets the observations by parameter key, once every `p.grad` is in place, and whether the pass only
            took a derivative, as `torch.autograd.grad` does. Such a pass comes here if it needs collectives.

    Attributes:
        started: How many buckets have begun their reduction.
        allowed: How many may begin it as soon as they are complete. The schedule sets it.
    """

    def __init__(
        self,
        buckets: Sequence[GradBucket],
        infos: Sequence[ParamInfo],
        comm: CommContext,
        schedule: Schedule,
        users_collectives: UsersCollectives,
        accumulating: bool,
        on_finish: Callable[[dict[int, Observation], bool], None],
    ) -> None:
        self.buckets = schedule.sort(buckets)
        self.infos = infos
        self.comm = comm
        self.started = 0
        self.allowed = len(buckets)
        self.arrived: list[int] = []  # parameter keys, in the order of their gradients
        self._schedule = schedule
        self._accumulating = accumulating
        self._on_finish = on_finish
        self._has_chosen_inputs = not _private_torch.computes_all_gradients()
        self._countdown = [NEVER] * len(infos)  # by key: how many more gradients are expected
        self._position = [0] * len(infos)  # by key: the index of its bucket
        self._missing = [0] * len(buckets)  # by bucket: how many of its parameters are not ready
        self._late = [False] * len(buckets)
        self._expected: list[ParamInfo] = []
        self._users_collectives = users_collectives
        users_collectives.begin_pass()
        self._is_first_pass = not any(grad_bucket.reductions for grad_bucket in buckets)
        with schedule.raw_access():
            comm.desync_check.announce(
                claims.operation("a backward pass"),
                claims.no_sync(accumulating),
                claims.gradients_kept(self.buckets),
                claims.may_differ(users_collectives.reached() if self._is_first_pass else None),
            )
            for position, grad_bucket in enumerate(self.buckets):
                self._expect(position, grad_bucket)
        self._is_learning = not all(info.arrivals for info in self._expected)
        repeats = any(info.arrivals > 1 for info in self._expected)
        self._allows_late = schedule.is_fixed or self._is_learning or repeats
        self._read_ahead()
        schedule.start(self)

    def _expect(self, position: int, grad_bucket: GradBucket) -> None:
        grad_bucket.accumulating = self._accumulating
        grad_bucket.open()
        for entry in grad_bucket.bucket.entries:
            info = self.infos[entry.key]
            if info.parameter.requires_grad:
                self._countdown[entry.key] = info.arrivals or 1
                self._position[entry.key] = position
                self._missing[position] += 1
                self._expected.append(info)

    # During the pass

    def mark_ready(self, key: int) -> None:
        position = self._position[key]
        if self._schedule.is_fixed and self._countdown[key] < NEVER // 2:
            self._late[position] = True  # `_reduce_next` clears this, so it stays only if the bucket has gone already
            self._schedule.on_gradient(self, position)
        self.arrived.append(key)
        left = self._countdown[key] = self._countdown[key] - 1
        if left == 0:
            self._missing[position] -= 1
            while self.started < self.allowed and not self._missing[self.started]:
                self._reduce_next()
        elif left < 0 and position < self.started:
            self._note_late(key)

    def _note_late(self, key: int) -> None:
        if not self._allows_late:
            raise RuntimeError(
                f"`{self.infos[key].name}` got a second gradient after its first was sent, which did not happen in "
                "the first backward pass. That comes from reentrant checkpointing of a layer whose number of uses "
                "varies. Pass `use_reentrant=False` to `checkpoint`."
            )
        self._late[self._position[key]] = True

    def before_exchange(self) -> None:
        self._schedule.before_exchange(self)

    def reduce_first(self, count: int) -> None:
        """Start the first `count` buckets, complete or not. A missing gradient counts as zeros."""
        while self.started < count:
            self._reduce_next()

    def rewind(self, count: int) -> None:
        """Treat all but the first `count` buckets as not reduced, since the pass runs through their layers again."""
        if count < self.started:
            self.comm.in_flight.drain()  # a bucket has one flat buffer, which its second reduction would overwrite
            self.started = count

    def _reduce_next(self) -> None:
        self._late[self.started] = False
        self.started += 1
        self._start_reduce(self.buckets[self.started - 1])
        self._read_ahead()

    def _read_ahead(self) -> None:
        if self.has_unreduced_buckets():
            self.buckets[self.started].read_ahead()

    @torch.no_grad()
    def _start_reduce(self, grad_bucket: GradBucket) -> None:
        with _private_torch.profiler_range("lightning_zero::reduce"), self._schedule.raw_access():
            may_wait = self._may_wait()
            self.comm.in_flight.add(grad_bucket.reduce(), heavy=may_wait)

    def _may_wait(self) -> bool:
        """Whether this rank can block on its buckets, with no risk that another rank needs it elsewhere first."""
        # If another model has unreduced buckets on this rank, other ranks may be blocked on those.
        if any(other.has_unreduced_buckets() for other in running_passes() if other is not self):
            return False
        check = self.comm.desync_check
        if self._schedule.is_fixed:  # no rank holds a bucket back
            check.verify_before_blocking()
            return True
        if self._users_collectives.exist:
            return False
        if self._is_first_pass:  # the user's collectives are not known yet, so all ranks must have the same gradients
            check.verify()
            return check.is_unanimous
        check.verify_before_blocking()
        return True

    def has_unreduced_buckets(self) -> bool:
        return self.started < len(self.buckets)

    # At the end of the pass

    def flush(self) -> None:
        self._schedule.before_flush(self)
        self.reduce_first(len(self.buckets))

    @torch.no_grad()
    def finish(self) -> None:
        for running in (self, *running_passes()):
            running.flush()
        self._users_collectives.end_pass()
        self.comm.desync_check.verify()
        report = self._schedule.agree(self, self._own_report())
        for grad_bucket in compress(self.buckets, report.late):
            self._start_reduce(grad_bucket)
        self.comm.in_flight.drain()
        with self._schedule.raw_access():
            for grad_bucket, used in zip(self.buckets, report.used, strict=True):
                grad_bucket.close(used, self._accumulating)
                grad_bucket.unreduced = False
                grad_bucket.bypassed = False
                grad_bucket.reductions += 1
        share_norms(self.buckets, self.comm.collectives)
        observations = {info.key: seen for info, seen in zip(self._expected, report.observations, strict=False)}
        self._on_finish(observations, self._has_chosen_inputs and not self.arrived)

    def _own_report(self) -> Report:
        for grad_bucket in compress(self.buckets, self._late):
            grad_bucket.note_present()
        observations = []
        if self._is_learning:
            moments = {key: moment for moment, key in enumerate(self.arrived)}
            for info in self._expected:
                moment = moments.get(info.key, NEVER)
                arrivals = (info.arrivals or 1) - self._countdown[info.key]
                observations.append(Observation(moment, arrivals, self._schedule.exchanges_before(moment)))
        return Report(list(self._late), [list(grad_bucket.present) for grad_bucket in self.buckets], observations)

    def needs_other_reports(self) -> bool:
        """Whether other ranks' reports could change this one. They cannot if no gradient can be late or missing."""
        return self._allows_late or any(
            not present and (parameter.requires_grad or grad_bucket.unreduced)
            for grad_bucket in self.buckets
            if not all(grad_bucket.present)
            for parameter, present in zip(grad_bucket.parameters, grad_bucket.present, strict=True)
        )

    @torch.no_grad()
    def abort(self) -> None:
        """Drop the pass's gradients. Users zero theirs after a failed pass, but cannot reach those that we hold."""
        self._schedule.abort()
        for grad_bucket in self.buckets:
            if grad_bucket.bucket.key in grad_bucket.collectives.expected:  # a posted receive cannot be cancelled
                self.comm.in_flight.add(grad_bucket.reduce())
        self.comm.in_flight.drain()
        for grad_bucket in self.buckets:
            grad_bucket.abandon()


class Bypass(BackwardPass):
    """A pass that is not part of training. It marks the buckets that it adds to, so that a step can check them."""

    def __init__(self, local: BackwardPass, buckets: Sequence[GradBucket]) -> None:
        self._local = local
        self._buckets = {entry.key: grad_bucket for grad_bucket in buckets for entry in grad_bucket.bucket.entries}

    def mark_ready(self, key: int) -> None:
        if key in self._buckets:
            self._buckets[key].bypassed = True

    def finish(self) -> None:
        self._local.finish()

    def abort(self) -> None:
        self._local.abort()


class Schedule:
    """When the buckets of one backward pass are reduced. With this base class, each goes as soon as it is complete.

    Attributes:
        is_fixed: The pass has other collectives too, so each bucket goes at a fixed place between those, complete or
            not. A gradient that misses its place is reduced again at the end.
    """

    is_fixed = False

    def sort(self, buckets: Sequence[GradBucket]) -> Sequence[GradBucket]:
        """Return the buckets in the order in which to reduce them."""
        return buckets

    def raw_access(self) -> AbstractContextManager[object]:
        """A context for the reducer's own reads of `p.grad`."""
        return nullcontext()

    def start(self, reducer: Reducer) -> None:
        """The reducer is ready for its first gradient."""

    def on_gradient(self, reducer: Reducer, position: int) -> None:
        """A gradient of the bucket at this position has come. Only a fixed schedule is told."""

    def before_exchange(self, reducer: Reducer) -> None:
        """One of the model's own layers is about to start a collective."""

    def exchanges_before(self, moment: int) -> int:
        """How many exchanges came before the gradient with this `Observation.moment`."""
        return 0

    def before_flush(self, reducer: Reducer) -> None:
        """The remaining buckets are about to be reduced."""

    def agree(self, reducer: Reducer, own: Report) -> Report:
        """Combine the ranks' reports. Reading the result blocks the host, so it is read only when needed."""
        maximum = AllReduceMax(own.flatten(), reducer.comm.device, reducer.comm.group)
        reducer.comm.in_flight.drain()
        if reducer.needs_other_reports():
            return own.with_values(maximum.read())
        maximum.discard()
        return own

    def abort(self) -> None:
        """An exception has ended the pass."""


class ExchangeSchedule(Schedule):
    """For expert parallelism, whose layers run an all-to-all (an *exchange*) in the backward pass.

    Each bucket goes between the same two exchanges on every rank. Otherwise a rank with an unused parameter would hold
    a bucket back and wait in an exchange, while another rank waits for that bucket. In the first pass nobody knows the
    places yet, so all buckets go at the end.
    """

    is_fixed = True

    def start(self, reducer: Reducer) -> None:
        def place_of(grad_bucket: GradBucket) -> int:
            infos = (reducer.infos[entry.key] for entry in grad_bucket.bucket.entries)
            return max((info.exchanges for info in infos if info.parameter.requires_grad), default=0)

        self._places = list(accumulate(map(place_of, reducer.buckets), max))  # by bucket: exchanges before it
        self._moments: list[int] = []  # by exchange: the gradients before it
        reducer.allowed = bisect_right(self._places, 0)

    def before_exchange(self, reducer: Reducer) -> None:
        reducer.reduce_first(reducer.allowed)
        self._moments.append(len(reducer.arrived))
        reducer.allowed = bisect_right(self._places, len(self._moments))

    def exchanges_before(self, moment: int) -> int:
        return NEVER if moment == NEVER else bisect_right(self._moments, moment)
