"""Follows autograd: when a backward pass begins, when each gradient is ready, and when the outermost pass ends.

One backward pass that averages gradients, bucket by bucket, while autograd goes on.

Backward passes in which the model's own layers exchange data between ranks that have different batches.

What ranks must have in common for a sharded update to equal DDP's.
"""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain, compress, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer

from lightning_zero import _private_torch
from lightning_zero.comm.context import CommContext
from lightning_zero.comm.sync.consensus import AllReduceMax, Claim
from lightning_zero.core.grads.buckets import GradBucket, share_norms
from lightning_zero.core.param_info import NEVER, ParamInfo
from lightning_zero.core.parameters import providers


class BackwardPass:
    """One model's part in a backward pass. This base class reduces nothing."""

    def mark_ready(self, key: int) -> None:
        """A gradient has been added to this parameter's `grad`."""

    def before_exchange(self) -> None:
        """A layer is about to wait for other ranks."""

    def is_held_up(self) -> bool:
        """Whether other ranks may be waiting for something that this one has not sent."""
        return False

    def flush(self) -> None:
        """No more gradients will come."""

    def finish(self) -> None:
        """The outermost pass has ended."""

    def abort(self) -> None:
        """An exception ended the pass."""


_watchers: weakref.WeakKeyDictionary[BackwardWatcher, None] = weakref.WeakKeyDictionary()  # oldest first


def running_passes() -> list[BackwardPass]:
    """One backward pass may run through several sharded models."""
    return [watcher._pass for watcher in _watchers if watcher._pass is not None and watcher._ending() is not None]


def before_exchange(parameter: Tensor) -> None:
    """A layer whose parameters gate backward calls this, with one of them, before each of its collectives."""
    if _private_torch.in_backward():
        for watcher in [watcher for watcher in _watchers if id(parameter) in watcher._watched]:
            watcher.enter().before_exchange()
    if (access := providers.get(id(parameter))) is not None:  # stage 3
        access.manager.before_exchange(parameter)


class BackwardWatcher:
    def __init__(self, begin: Callable[[], BackwardPass]) -> None:
        self._begin = begin
        self._pass: BackwardPass | None = None
        self._ending: Callable[[], object] = lambda: None  # weak: autograd drops its callbacks when a pass fails
        self._hooks: dict[int, tuple[Any, Any]] = {}
        self._watched: set[int] = set()
        _watchers[self] = None

    def watch(self, key: int, parameter: Tensor) -> None:
        """Hook the node that accumulates this gradient, as DDP does, so that users' own hooks run before ours.

        Holding the node also keeps every accumulation on one CUDA stream, and spares each forward pass a new one.
        """
        with _private_torch.without_torch_function():
            wanted = parameter.requires_grad
            node = get_gradient_edge(parameter.requires_grad_()).node
            parameter.requires_grad_(wanted)
        self._watched.add(id(parameter))
        if key in self._hooks:
            self._hooks[key][1].remove()
        this = weakref.ref(self)  # the collector cannot see a cycle that runs through a node

        def hook(*_: object) -> None:
            if (watcher := this()) is not None:
                watcher.enter().mark_ready(key)

        self._hooks[key] = node, node.register_hook(hook)

    def enter(self) -> BackwardPass:
        """The running pass. Call it from within backward."""
        if self._pass is None or self._ending() is None:
            self.settle()
            self._pass = self._begin()
            self._await_end()
        return self._pass

    def settle(self) -> None:
        """Clean up after a pass that an exception ended."""
        if self._pass is not None and self._ending() is None:
            failed, self._pass = self._pass, None
            failed.abort()

    def close(self) -> None:
        for _, handle in self._hooks.values():
            handle.remove()
        self._hooks, self._watched, self._pass = {}, set(), None

    def _await_end(self) -> None:
        ending = self._end  # a new object, which only autograd holds
        self._ending = weakref.ref(ending)
        _private_torch.call_after_backward(ending)

    def _end(self) -> None:
        outer = _private_torch.running_node()
        if outer is None:
            finished, self._pass = self._pass, None
            if finished is not None:
                finished.finish()
            return

        # Reentrant checkpointing runs a backward pass inside a node of another: wait for that one.
        def resume(*_: object) -> None:
            handle.remove()
            self._await_end()

        self._ending = weakref.ref(resume)
        handle = outer.register_hook(resume)


class Observation(NamedTuple):
    """What the ranks together saw of a parameter."""

    moment: int  # the latest at which a rank's gradient was ready; NEVER if some rank had none
    arrivals: int
    exchanges: int = NEVER


class Task(NamedTuple):
    """What one backward pass is to reduce."""

    buckets: Sequence[GradBucket]
    infos: Sequence[ParamInfo]
    comm: CommContext
    accumulating: bool  # DDP would not reduce in this pass
    on_finish: Callable[[dict[int, Observation]], None]  # by key, if a parameter took part for the first time


class Reducer(BackwardPass):
    """Sends buckets strictly in order, so that the order of collectives never depends on a rank's data.

    At the end the ranks tally what they saw. Reading the tally makes the host wait for the device, so a rank reads it
    only if it cannot know the answer: mostly, when one of its own parameters had no gradient.
    """

    def __init__(self, task: Task) -> None:
        buckets, infos, comm, accumulating, self._on_finish = task
        self._buckets, self._infos, self._comm, self._accumulating = buckets, infos, comm, accumulating
        comm.desync_check.announce(operation("a backward pass"), in_flight(accumulating), gradients_kept(buckets))
        self._countdown = [NEVER] * len(infos)  # by key: the arrivals still to come
        self._position = [0] * len(infos)  # by key: of its bucket
        self._missing = [0] * len(buckets)
        self._late = [False] * len(buckets)
        self._expected: list[ParamInfo] = []
        self._arrived: list[int] = []
        self._sent, self._allowed = 0, len(buckets)
        for position, gradients in enumerate(buckets):
            self._expect(position, gradients)
        self._learning = not all(info.arrivals for info in self._expected)
        self._allows_late = self._learning or any(info.arrivals > 1 for info in self._expected)

    def _expect(self, position: int, gradients: GradBucket) -> None:
        gradients.accumulating = self._accumulating
        gradients.open()
        for entry in gradients.bucket.entries:
            info = self._infos[entry.key]
            if info.parameter.requires_grad:
                self._countdown[entry.key], self._position[entry.key] = info.arrivals or 1, position
                self._missing[position] += 1
                self._expected.append(info)

    def mark_ready(self, key: int) -> None:
        self._arrived.append(key)
        left = self._countdown[key] = self._countdown[key] - 1
        if left > 0:
            return
        position = self._position[key]
        if left == 0:
            self._missing[position] -= 1
            while self._sent < self._allowed and not self._missing[self._sent]:
                self._reduce_next()
        elif position < self._sent:
            self._note_late(key)

    def _note_late(self, key: int) -> None:
        if not self._allows_late:
            raise RuntimeError(
                f"`{self._infos[key].name}` got a second gradient after its first was sent, which did not happen in "
                "the first backward pass. That comes from reentrant checkpointing of a layer whose number of uses "
                "varies. Pass `use_reentrant=False` to `checkpoint`."
            )
        self._late[self._position[key]] = True

    def _reduce_next(self) -> None:
        self._late[self._sent] = False
        self._sent += 1
        self._send(self._buckets[self._sent - 1])

    @torch.no_grad()
    def _send(self, gradients: GradBucket) -> None:
        # While another model's buckets are held up here, other ranks may be waiting for them: don't wait in turn.
        may_wait = not any(other.is_held_up() for other in running_passes() if other is not self)
        if may_wait:
            self._comm.desync_check.verify_before_blocking()
        self._comm.in_flight.add(gradients.send(), heavy=may_wait)

    def is_held_up(self) -> bool:
        return self._sent < len(self._buckets)

    def flush(self) -> None:
        while self.is_held_up():
            self._reduce_next()

    @torch.no_grad()
    def finish(self) -> None:
        for running in (self, *running_passes()):
            running.flush()
        self._comm.desync_check.verify()
        self._conclude(self._agree(self._report()))

    def _agree(self, report: list[int]) -> list[int]:
        maximum = AllReduceMax(report, self._comm.device, self._comm.group)
        self._comm.in_flight.drain()
        if self._must_read():
            return maximum.read()
        maximum.discard()
        return report

    def _report(self) -> list[int]:
        for gradients in compress(self._buckets, self._late):
            gradients.note_present()
        present = chain.from_iterable(gradients.present for gradients in self._buckets)
        report: list[int] = [*self._late, *present]
        if self._learning:
            moments = {key: moment for moment, key in enumerate(self._arrived)}
            for info in self._expected:
                moment = moments.get(info.key, NEVER)
                report += moment, (info.arrivals or 1) - self._countdown[info.key], self._exchanges_before(moment)
        return report or [0]

    def _exchanges_before(self, moment: int) -> int:
        return 0

    def _must_read(self) -> bool:
        if self._allows_late:
            return True
        return any(
            not present and (parameter.requires_grad or gradients.unreduced)
            for gradients in self._buckets
            if not all(gradients.present)
            for parameter, present in zip(gradients.parameters, gradients.present, strict=True)
        )

    def _conclude(self, report: list[int]) -> None:
        values = iter(report)
        for gradients, late in zip(self._buckets, list(islice(values, len(self._buckets))), strict=True):
            if late:
                self._send(gradients)
        self._comm.in_flight.drain()
        for gradients in self._buckets:
            gradients.close(list(islice(values, len(gradients.parameters))), self._accumulating)
            gradients.unreduced = False
            gradients.reductions += 1
        share_norms(self._buckets, self._comm.collectives)
        learned = self._expected if self._learning else []
        self._on_finish({info.key: Observation(*islice(values, 3)) for info in learned})

    @torch.no_grad()
    def abort(self) -> None:
        """Forget the pass. Users zero their gradients after a failed one, and we had taken some out of their reach."""
        for gradients in self._buckets:
            if gradients.bucket.key in gradients.collectives.expected:  # a posted receive cannot be taken back
                self._comm.in_flight.add(gradients.send())
        self._comm.in_flight.drain()
        for gradients in self._buckets:
            gradients.abandon()


class GatedReduction(Reducer):
    """Each bucket goes between the same two exchanges on every rank, ready or not.

    Otherwise a rank with an unused parameter would hold a bucket back, and wait in an exchange for a rank that waits
    for that bucket. Until their places have been observed, buckets go at the end.
    """

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        places = [0] * len(task.buckets)
        for info in self._expected:
            position = self._position[info.key]
            places[position] = max(places[position], info.exchanges)
        self._places = list(accumulate(places, max))
        self._moments: list[int] = []  # of the exchanges
        self._allowed, self._allows_late = bisect_right(self._places, 0), True

    def mark_ready(self, key: int) -> None:
        if self._countdown[key] < NEVER // 2:
            self._late[self._position[key]] = True  # until it is sent
        super().mark_ready(key)

    def before_exchange(self) -> None:
        while self._sent < self._allowed:
            self._reduce_next()
        self._moments.append(len(self._arrived))
        self._allowed = bisect_right(self._places, len(self._moments))

    def _exchanges_before(self, moment: int) -> int:
        return NEVER if moment == NEVER else bisect_right(self._moments, moment)


def operation(name: str) -> Claim:
    return Claim(
        name.encode(),
        f"The ranks are out of step: this one has come to {name}, and another to something else. Every rank must run "
        "the same backward passes and optimizer steps. Decide on skipping a step together (all-reduce the condition), "
        "and use `torch.autograd.grad` for gradients that only one rank wants.",
    )


def in_flight(accumulating: bool) -> Claim:
    return Claim(
        bytes([accumulating]),
        "Some ranks ran this backward pass under `no_sync` and others did not. This stage reduces after every "
        "backward pass, so all ranks must run the same number of them. Use stage 1 where they differ.",
    )


def gradients_kept(buckets: Iterable[GradBucket]) -> Claim:
    return Claim(
        b"".join(bytes(gradients.kept()) for gradients in buckets),
        "Some ranks have cleared gradients that others have kept. Each rank holds a piece of everyone's, so all must "
        'clear them together. To drop a micro-batch on one rank, use stage 1 ("zero1").',
    )


def hyperparameters(optimizer: Optimizer) -> Claim:
    values = [[group.get(key) for key in optimizer.defaults] for group in optimizer.param_groups]
    numbers = [[value for value in group if _is_numeric(value)] for group in values]
    return Claim(
        repr(numbers).encode(),
        "The ranks' optimizers differ in learning rate or another setting. Under DDP the replicas would drift apart; "
        "a sharded optimizer cannot follow that. If a scheduler follows a metric, log it with `sync_dist=True`.",
    )


def _is_numeric(value: object) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, tuple | list) else isinstance(value, int | float)
