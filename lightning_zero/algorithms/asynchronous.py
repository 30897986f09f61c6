"""Model averaging in the background, while each rank trains at its own pace.

How ranks that run at their own pace come to decisions, without waiting for each other.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from lightning_zero import _private_torch
from lightning_zero.algorithms.base import Algorithm, Payload, check_choice, check_count
from lightning_zero.algorithms.replica import Replica, outside_autograd
from lightning_zero.comm.context import CommContext
from lightning_zero.comm.sync import liveness
from lightning_zero.comm.sync.consensus import fresh_name, is_fake_backend
from lightning_zero.comm.sync.liveness import LivenessProbe
from lightning_zero.comm.sync.store import Backoff, poll
from lightning_zero.errors import RanksAbsentError, SetupError

_PACE = Backoff(0.0002, 0.02)  # ranks may meet in every step

# What a rank signs
# it trains, and wants an average or doesn't
DUE = "d"
TRAINING = "t"
# it waits for the others, before a collective or after its last batch
WAITING = "w"
FINISHED = "f"
SIGNALLED = "s"

SILENT_SECONDS = 1.0  # the longest between rounds, so that signals and failures get around
GRACE_SECONDS = 3.0  # for which a rank trains on after another has left, so that a fault common to all is its own
LEAVING_SECONDS = 10.0  # that a leaving rank gives the others to finish an all-reduce with it


class AsyncModelAverage(Algorithm):
    def __init__(self, peer_selection_mode: str = "all", sync_interval_ms: float = 500, warmup_steps: int = 0) -> None:
        self.peer_selection_mode = check_choice("peer_selection_mode", peer_selection_mode, ("all",))
        self.warmup_steps = check_count("warmup_steps", warmup_steps, least=0)
        is_number = isinstance(sync_interval_ms, int | float) and not isinstance(sync_interval_ms, bool)
        if not is_number or math.isnan(sync_interval_ms):
            raise SetupError(f"`sync_interval_ms` must be a number (0 turns averaging off), not {sync_interval_ms!r}.")
        self.sync_interval_ms = sync_interval_ms

    def what_travels(self, step: int) -> Payload | None:
        return "gradients" if step < self.warmup_steps else None


class AsyncReplica(Replica):
    """Between steps it moves a *round* on as far as it can without waiting; there is no thread.

    A rank signs the roster when the interval has passed. When all have signed, each starts an all-reduce of a copy of
    its weights, and when that is done it adds the copy's change to them.

    A rank that comes to a blocking collective signs every round as waiting, until all ranks do so in the same round.
    So it serves those that still train, and nothing is in flight when the collective starts.

    Attributes:
        has_signal: Whether this rank has a signal that all should act on.
        on_signal: Called on all ranks after a round in which one had.
    """

    algorithm: AsyncModelAverage

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.has_signal: Callable[[], bool] = lambda: False
        self.on_signal: Callable[[], None] = lambda: None
        liveness.ignore(self.engine.comm.group)
        self._roster = Roster(self.engine.comm)
        self._works: list[Any] = []
        self._interval = self.algorithm.sync_interval_ms / 1000 if self.algorithm.sync_interval_ms > 0 else math.inf
        self._averaged_at = self._decided_at = time.monotonic()
        self._gives_up_at = math.inf

    @property
    def keeps_step(self) -> bool:
        return not self.is_alone

    @outside_autograd()
    def advance(self) -> None:
        """Between batches. The micro-batches of a step see the same weights."""
        if self._begun or not self._has_arrived():
            return
        self._finish_average()
        self._take_average()
        now = time.monotonic()
        is_due = now >= self._averaged_at + self._interval
        if is_due or now >= self._decided_at + SILENT_SECONDS:
            self._sign(DUE if is_due else TRAINING)
        if not (self._roster.has_signed and (letters := self._roster.decision())):
            return
        if LEAVING not in letters:
            self._act_on(letters)
        elif now < self._gives_up_at:
            self._gives_up_at = min(self._gives_up_at, now + GRACE_SECONDS)
        else:
            raise RanksAbsentError(self._roster.reason())

    def _sign(self, letter: str) -> None:
        if not self._roster.has_signed:
            self._roster.sign(SIGNALLED if self.has_signal() else letter)

    def _act_on(self, letters: str) -> None:
        self._decided_at = time.monotonic()
        if SIGNALLED in letters:
            self.on_signal()
        elif DUE in letters:
            self._start_average()

    def _start_average(self) -> None:
        comm = self.engine.comm
        for weights in self._weights:  # divided first, since in float16 a sum can overflow where the mean does not
            self._works.append(dist.all_reduce(weights.lend().div_(comm.size), group=comm.group, async_op=True))

    def _has_arrived(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def _finish_average(self) -> None:
        if self._works:
            for work in self._works:
                work.wait()
            self._works = []
            self._averaged_at = time.monotonic()

    def _take_average(self) -> None:
        for weights in self._weights:
            weights.take_back()

    # Coming together

    def barrier(self) -> None:
        """It may be called between forward and backward, so it leaves the weights as they are."""
        self._serve_until_all_sign(WAITING)

    def finish(self) -> None:
        self._serve_until_all_sign(FINISHED)

    @outside_autograd()
    def _serve_until_all_sign(self, letter: str) -> None:
        while True:
            self._finish_average()
            self._sign(letter)
            letters = self._await_decision()
            if set(letters) == {letter}:
                return
            if set(letters) == {WAITING, FINISHED}:
                raise RuntimeError(
                    "Some ranks have finished training, and others have come to a validation, a checkpoint or a "
                    "`sync_dist` log. Under `async` ranks may differ in their batches, but not in how many of those "
                    "they come to. If their epochs differ in length, stop with `max_epochs`, not `max_steps`."
                )
            self._act_on(letters)

    def _await_decision(self) -> str:
        comm = self.engine.comm
        timeout = comm.timeout.total_seconds()
        probe = LivenessProbe((comm.rank + 1) % comm.size)

        def decision() -> str:
            if not (letters := self._roster.decision()) and (loss := probe.loss()):
                raise RanksAbsentError(f"This rank waited for the others, but {loss}.")
            return letters

        if not (letters := poll(decision, timeout, _PACE)):
            raise RanksAbsentError(
                f"This rank waited {timeout:g} s for the others, which have ended or are stuck. Under `async` every "
                "rank must still come to the same validations, checkpoints and `sync_dist` logs."
            )
        if LEAVING in letters:
            raise RanksAbsentError(self._roster.reason())
        return letters

    def _has_drifted(self) -> bool:
        """A rank may have had no batch at all."""
        self.barrier()
        return self._on_any_rank(self._drifted)

    @outside_autograd()
    def _settle(self) -> None:
        self.barrier()
        self._take_average()

    def abandon(self, exception: BaseException) -> None:
        with contextlib.suppress(RuntimeError):  # the store may have gone with another rank
            self._leave(f"Rank {self.engine.comm.rank} has stopped with {type(exception).__name__}: {exception}")
        if self._works:
            self._retire_comm()

    @outside_autograd()
    def _leave(self, reason: str) -> None:
        """Do this rank's part of an all-reduce that the others may have started, and keep them from another."""
        self._roster.give_reason(reason)
        if self._roster.has_signed:
            self._roster.sign(LEAVING)  # it counts only if the round is still open
            letters = self._roster.decision()
            if DUE in letters and not {LEAVING, SIGNALLED} & set(letters):
                self._start_average()
        self._roster.sign(LEAVING)
        if poll(self._has_arrived, LEAVING_SECONDS, _PACE):
            self._finish_average()


LEAVING = "!"


class Roster:
    """A sheet per round, in the store, that each rank signs with one letter.

    All ranks read the letters in the same order, so the first `size` of them are a decision that they share. Unlike a
    collective, a signature holds no GPU and leaves nothing behind if the others never come.
    """

    def __init__(self, comm: CommContext) -> None:
        self._size = comm.size
        self._rank = comm.rank
        self._round = 0
        self._store = dist.PrefixStore(fresh_name(comm.device, comm.group), _private_torch.default_store())
        self.has_signed = False  # in this round

    def sign(self, letter: str) -> None:
        # With the rank, since a store in a file takes another rank's equal entry for this one.
        entry = f"{letter}{self._rank} " * (self._size if is_fake_backend() else 1)
        self._store.append(str(self._round), entry)  # type: ignore[attr-defined]
        self.has_signed = True

    def decision(self) -> str:
        """After signing: the letters once all have signed, which ends the round, or once a rank has left. Else ""."""
        entries = self._store.get(str(self._round)).decode().split()
        letters = "".join(entry[0] for entry in entries[: self._size])
        if LEAVING in letters:
            return letters
        if len(letters) < self._size:
            return ""
        if self._rank == 0 and self._round:  # all have read the last sheet
            self._store.delete_key(str(self._round - 1))
        self._round = self._round + 1
        self.has_signed = False
        return letters

    def give_reason(self, reason: str) -> None:
        """Before signing as leaving."""
        self._store.compare_set("reason", "", reason)

    def reason(self) -> str:
        """Why the first rank to leave has left."""
        return self._store.get("reason").decode()
