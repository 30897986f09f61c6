"""One backward pass that averages gradients, bucket by bucket, while autograd goes on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, compress, islice
from typing import NamedTuple

import torch

from lightning_zero.comm.agreement import Tally
from lightning_zero.comm.channel import Channel
from lightning_zero.core import claims
from lightning_zero.core.backward import BackwardPass, running_passes
from lightning_zero.core.gradients import BucketGradients, share_norms
from lightning_zero.core.slots import NEVER, Slot


class Observation(NamedTuple):
    """What the ranks together saw of a parameter."""

    moment: int  # the latest at which a rank's gradient was ready; NEVER if some rank had none
    arrivals: int
    exchanges: int = NEVER


class Task(NamedTuple):
    """What one backward pass is to reduce."""

    buckets: Sequence[BucketGradients]
    slots: Sequence[Slot]
    channel: Channel
    mid_window: bool  # DDP would not reduce in this pass
    on_finish: Callable[[dict[int, Observation]], None]  # by key, if a parameter took part for the first time


class Reduction(BackwardPass):
    """Sends buckets strictly in order, so that the order of collectives never depends on a rank's data.

    At the end the ranks tally what they saw. Reading the tally makes the host wait for the device, so a rank reads it
    only if it cannot know the answer: mostly, when one of its own parameters had no gradient.
    """

    def __init__(self, task: Task) -> None:
        buckets, slots, channel, mid_window, self._on_finish = task
        self._buckets, self._slots, self._channel, self._mid_window = buckets, slots, channel, mid_window
        channel.lockstep.announce(
            claims.operation("a backward pass"), claims.window(mid_window), claims.gradients_kept(buckets)
        )
        self._countdown = [NEVER] * len(slots)  # by key: the arrivals still to come
        self._position = [0] * len(slots)  # by key: of its bucket
        self._missing = [0] * len(buckets)
        self._late = [False] * len(buckets)
        self._expected: list[Slot] = []
        self._arrived: list[int] = []
        self._sent, self._allowed = 0, len(buckets)
        for position, gradients in enumerate(buckets):
            self._expect(position, gradients)
        self._learning = not all(slot.arrivals for slot in self._expected)
        self._allows_late = self._learning or any(slot.arrivals > 1 for slot in self._expected)

    def _expect(self, position: int, gradients: BucketGradients) -> None:
        gradients.mid_window = self._mid_window
        gradients.open()
        for member in gradients.bucket.members:
            slot = self._slots[member.key]
            if slot.parameter.requires_grad:
                self._countdown[member.key], self._position[member.key] = slot.arrivals or 1, position
                self._missing[position] += 1
                self._expected.append(slot)

    def arrive(self, key: int) -> None:
        self._arrived.append(key)
        left = self._countdown[key] = self._countdown[key] - 1
        if left > 0:
            return
        position = self._position[key]
        if left == 0:
            self._missing[position] -= 1
            while self._sent < self._allowed and not self._missing[self._sent]:
                self._send_next()
        elif position < self._sent:
            self._note_late(key)

    def _note_late(self, key: int) -> None:
        if not self._allows_late:
            raise RuntimeError(
                f"`{self._slots[key].name}` got a second gradient after its first was sent, which did not happen in "
                "the first backward pass. That comes from reentrant checkpointing of a layer whose number of uses "
                "varies. Pass `use_reentrant=False` to `checkpoint`."
            )
        self._late[self._position[key]] = True

    def _send_next(self) -> None:
        self._late[self._sent] = False
        self._sent += 1
        self._send(self._buckets[self._sent - 1])

    @torch.no_grad()
    def _send(self, gradients: BucketGradients) -> None:
        # While another model's buckets are held up here, other ranks may be waiting for them: don't wait in turn.
        may_wait = not any(other.is_held_up() for other in running_passes() if other is not self)
        if may_wait:
            self._channel.lockstep.verify_before_blocking()
        self._channel.window.add(gradients.send(), heavy=may_wait)

    def is_held_up(self) -> bool:
        return self._sent < len(self._buckets)

    def flush(self) -> None:
        while self.is_held_up():
            self._send_next()

    @torch.no_grad()
    def finish(self) -> None:
        for running in (self, *running_passes()):
            running.flush()
        self._channel.lockstep.verify()
        self._conclude(self._agree(self._report()))

    def _agree(self, report: list[int]) -> list[int]:
        tally = Tally(report, self._channel.device, self._channel.group)
        self._channel.window.drain()
        if self._must_read():
            return tally.read()
        tally.discard()
        return report

    def _report(self) -> list[int]:
        for gradients in compress(self._buckets, self._late):
            gradients.note_present()
        present = chain.from_iterable(gradients.present for gradients in self._buckets)
        report: list[int] = [*self._late, *present]
        if self._learning:
            moments = {key: moment for moment, key in enumerate(self._arrived)}
            for slot in self._expected:
                moment = moments.get(slot.key, NEVER)
                report += moment, (slot.arrivals or 1) - self._countdown[slot.key], self._exchanges_before(moment)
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
        self._channel.window.drain()
        for gradients in self._buckets:
            gradients.close(list(islice(values, len(gradients.parameters))), self._mid_window)
            gradients.unreduced = False
            gradients.reductions += 1
        share_norms(self._buckets, self._channel.collectives)
        learned = self._expected if self._learning else []
        self._on_finish({slot.key: Observation(*islice(values, 3)) for slot in learned})

    @torch.no_grad()
    def abort(self) -> None:
        """Forget the pass. Users zero their gradients after a failed one, and we had taken some out of their reach."""
        for gradients in self._buckets:
            if gradients.bucket.key in gradients.collectives.expected:  # a posted receive cannot be taken back
                self._channel.window.add(gradients.send())
        self._channel.window.drain()
        for gradients in self._buckets:
            gradients.abandon()
