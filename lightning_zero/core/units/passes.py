"""Backward passes that gather parameters as they go."""

from __future__ import annotations

from bisect import bisect_right

from lightning_zero import _private_torch
from lightning_zero.core.backward import BackwardPass, running_passes
from lightning_zero.core.checksum import digest
from lightning_zero.core.gradients import BucketGradients
from lightning_zero.core.reduction import Reduction, Task
from lightning_zero.core.slots import NEVER
from lightning_zero.core.units.keeper import Keeper
from lightning_zero.core.units.scripts import Forward, Script, guess_backward


class GatheringPass(BackwardPass):
    """One that reduces nothing, such as `torch.autograd.grad`."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper, pacer = keeper, keeper.pacer
        self._has_phase = pacer.phase is None and not keeper.is_whole()
        if self._has_phase:
            key, guess = ("gradients", digest(keeper.forward())), guess_backward(keeper.forward(), {})
            pacer.begin(key, Script(()) if keeper.gated else guess, "A backward pass", pacer.limit)

    def finish(self) -> None:
        if self._has_phase:
            self._keeper.end_phase()

    def abort(self) -> None:
        if self._has_phase:
            self._keeper.pacer.abandon()


class PacedReduction(Reduction):
    """Buckets go at fixed places between the gathers, ready or not, so that all ranks keep one order of collectives.

    A gradient that comes after its bucket's place goes in a second round. Call it right after the ranks have met.
    """

    def __init__(self, task: Task, keeper: Keeper, forward: Forward) -> None:
        by_unit: dict[int, list[int]] = {}
        for gradients in task.buckets:
            if (unit := gradients.bucket.unit) is not None:
                by_unit.setdefault(unit, []).append(gradients.bucket.key)
        key = "backward", digest((forward, by_unit))
        script = keeper.pacer.scripts.get(key) or guess_backward(forward, by_unit)
        places = {bucket: count for count, bucket in script.due}
        end = NEVER if keeper.gated and not script.gathers else len(script.gathers) + 1
        ordered = sorted(task.buckets, key=lambda gradients: places.get(gradients.bucket.key, end))
        with _private_torch.without_torch_function():  # on a released parameter, even `.grad` goes through Python
            super().__init__(task._replace(buckets=ordered))
        self._keeper, self._allows_late = keeper, True
        self._places = [places.get(gradients.bucket.key, end) for gradients in ordered]
        self._frees_early = task.channel.collectives.blocks_host and not running_passes()
        self._last_arrival = [NEVER] * len(ordered)
        keeper.pacer.begin_together(key, script, self)
        assert keeper.pacer.phase is not None
        self._phase = keeper.pacer.phase

    def arrive(self, key: int) -> None:
        if self._countdown[key] < NEVER // 2:
            position = self._position[key]
            self._last_arrival[position] = len(self._phase.needed)
            self._late[position] = True  # until it is sent
            if self._frees_early:
                self._channel.window.drain()  # the last unit's gradients, before this one's pile up
        super().arrive(key)

    def _send(self, gradients: BucketGradients) -> None:
        with _private_torch.without_torch_function():
            super()._send(gradients)

    def send_due(self, gathers: int) -> None:
        while self._sent < bisect_right(self._places, gathers):
            self._send_next()

    def allow(self, gathers: int) -> None:
        allowed = bisect_right(self._places, gathers)
        if allowed < self._sent:
            self._channel.window.drain()  # a bucket has one staging buffer, which its second trip would take over
            self._sent = allowed
        # An early bucket could pass an exchange on some ranks only.
        self._allowed = 0 if self._keeper.gated else allowed

    def observed(self) -> tuple[tuple[int, int], ...]:
        seen = zip(self._last_arrival, self._buckets, strict=True)
        return tuple(sorted((count, gradients.bucket.key) for count, gradients in seen if count != NEVER))

    def flush(self) -> None:
        self._phase.run_out()
        if self.is_held_up():  # there is no script, so others may still ask for units
            self._keeper.pacer.wait_for_all("the end of a backward pass")
            super().flush()

    def _agree(self, report: list[int]) -> list[int]:
        self._keeper.end_phase()
        report = self._keeper.pacer.rounds.largest(report)
        self._channel.window.drain()
        return report

    def abort(self) -> None:
        self._keeper.pacer.abandon()
        super().abort()
