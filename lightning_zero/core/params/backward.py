"""Backward passes that gather parameters as they go."""

from __future__ import annotations

from bisect import bisect_right

from lightning_zero import _private_torch
from lightning_zero.core.grads.buckets import GradBucket
from lightning_zero.core.grads.reducer import BackwardPass, Reducer, Task, running_passes
from lightning_zero.core.param_info import NEVER
from lightning_zero.core.params.manager import ParamManager
from lightning_zero.core.params.prefetch import ExecutionOrder, ForwardRecord, guess_backward
from lightning_zero.core.replicas import digest


class GatheringPass(BackwardPass):
    """One that reduces nothing, such as `torch.autograd.grad`."""

    def __init__(self, manager: ParamManager) -> None:
        self._manager, prefetcher = manager, manager.prefetcher
        self._has_phase = prefetcher.phase is None and not manager.is_full()
        if self._has_phase:
            key, guess = ("gradients", digest(manager.forward())), guess_backward(manager.forward(), {})
            prefetcher.begin(key, ExecutionOrder(()) if manager.gated else guess, "A backward pass", prefetcher.limit)

    def finish(self) -> None:
        if self._has_phase:
            self._manager.end_phase()

    def abort(self) -> None:
        if self._has_phase:
            self._manager.prefetcher.abandon()


class PacedReduction(Reducer):
    """Buckets go at fixed places between the gathers, ready or not, so that all ranks keep one order of collectives.

    A gradient that comes after its bucket's place goes in a second round. Call it right after the ranks have met.
    """

    def __init__(self, task: Task, manager: ParamManager, forward: ForwardRecord) -> None:
        by_unit: dict[int, list[int]] = {}
        for gradients in task.buckets:
            if (unit := gradients.bucket.unit) is not None:
                by_unit.setdefault(unit, []).append(gradients.bucket.key)
        key = "backward", digest((forward, by_unit))
        order = manager.prefetcher.orders.get(key) or guess_backward(forward, by_unit)
        places = {bucket: count for count, bucket in order.due}
        end = NEVER if manager.gated and not order.gathers else len(order.gathers) + 1
        ordered = sorted(task.buckets, key=lambda gradients: places.get(gradients.bucket.key, end))
        with _private_torch.without_torch_function():  # on a released parameter, even `.grad` goes through Python
            super().__init__(task._replace(buckets=ordered))
        self._manager, self._allows_late = manager, True
        self._places = [places.get(gradients.bucket.key, end) for gradients in ordered]
        self._frees_early = task.comm.collectives.blocks_host and not running_passes()
        self._last_arrival = [NEVER] * len(ordered)
        manager.prefetcher.begin_together(key, order, self)
        assert manager.prefetcher.phase is not None
        self._phase = manager.prefetcher.phase

    def mark_ready(self, key: int) -> None:
        if self._countdown[key] < NEVER // 2:
            position = self._position[key]
            self._last_arrival[position] = len(self._phase.needed)
            self._late[position] = True  # until it is sent
            if self._frees_early:
                self._comm.in_flight.drain()  # the last unit's gradients, before this one's pile up
        super().mark_ready(key)

    def _send(self, gradients: GradBucket) -> None:
        with _private_torch.without_torch_function():
            super()._send(gradients)

    def reduce_due(self, gathers: int) -> None:
        while self._sent < bisect_right(self._places, gathers):
            self._reduce_next()

    def allow(self, gathers: int) -> None:
        allowed = bisect_right(self._places, gathers)
        if allowed < self._sent:
            self._comm.in_flight.drain()  # a bucket has one staging buffer, which its second trip would take over
            self._sent = allowed
        # An early bucket could pass an exchange on some ranks only.
        self._allowed = 0 if self._manager.gated else allowed

    def observed(self) -> tuple[tuple[int, int], ...]:
        seen = zip(self._last_arrival, self._buckets, strict=True)
        return tuple(sorted((count, gradients.bucket.key) for count, gradients in seen if count != NEVER))

    def flush(self) -> None:
        self._phase.run_out()
        if self.is_held_up():  # there is no script, so others may still ask for units
            self._manager.prefetcher.wait_for_all("the end of a backward pass")
            super().flush()

    def _agree(self, report: list[int]) -> list[int]:
        self._manager.end_phase()
        report = self._manager.prefetcher.timed_all_reduce.largest(report)
        self._comm.in_flight.drain()
        return report

    def abort(self) -> None:
        self._manager.prefetcher.abandon()
        super().abort()
