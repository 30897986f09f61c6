"""Bagua's "async" algorithm: the weights are averaged in the background while each rank trains at its own pace.

Ranks may be at different batches, so they cannot use a collective to decide when to average. They vote in the job's
key-value store instead (`Voting`).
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

_PACE = Backoff(0.0002, 0.2)  # polls begin frequent, since there may be a barrier in every step
_TRAINING_PAUSE = (
    0.002  # the least seconds between two visits to the store by a rank that trains, whatever its steps take
)
_POLLS_PER_SECOND = 20_000  # of all ranks together. One thread serves the store, so the ranks of a large job poll less.

# The votes that a rank can cast in a round.
DUE = "d"  # it is training, and wants an average
TRAINING = "t"  # it is training, and wants no average yet
WAITING = "w"  # it waits for the others before a collective
FINISHED = "f"  # it waits for the others after its last batch
SIGNALLED = "s"  # it has received a signal that all ranks should act on
LEAVING = "!"  # it has stopped with an exception, which decides the round at once

SILENT_SECONDS = 1.0  # a rank votes at least this often, so that signals and failures reach all ranks
# A rank keeps training for this long after another has left. If the fault is common to all, it then raises it itself.
GRACE_SECONDS = 3.0
LEAVING_SECONDS = 10.0  # how long a leaving rank waits for an all-reduce that is in flight


class AsyncModelAverage(Algorithm):
    """The settings of the "async" algorithm, which `AsyncReplica` carries out."""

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
    """A replica that averages its weights with the others' without waiting for them. It uses no thread.

    Ranks decide what to do in *rounds* of voting, which `advance` polls between steps. A rank votes for an average once
    the interval has passed. When all have voted, each starts an all-reduce of a copy of its weights. When that has
    finished, the rank adds the copy's change to its weights.

    Before a blocking collective, a rank votes `WAITING` in every round until all ranks do so in the same one. It thus
    keeps joining the averages of ranks that still train, and nothing is in flight when the collective starts.

    Attributes:
        has_signal: Returns whether this rank has received a signal that all ranks should act on.
        on_signal: Called on all ranks after a round in which some rank had such a signal.
    """

    algorithm: AsyncModelAverage

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.has_signal: Callable[[], bool] = lambda: False
        self.on_signal: Callable[[], None] = lambda: None
        liveness.ignore(self.engine.comm.group)
        self._voting = Voting(self.engine.comm)
        self._works: list[Any] = []
        self._interval = self.algorithm.sync_interval_ms / 1000 if self.algorithm.sync_interval_ms > 0 else math.inf
        self._averaged_at = self._decided_at = time.monotonic()
        self._gives_up_at = math.inf
        self._voted_at = self._next_visit = -math.inf
        least = min(self.engine.comm.size / _POLLS_PER_SECOND, _PACE.longest)
        self._waiting_pace = _PACE._replace(shortest=max(_PACE.shortest, least))
        self._least_pause = max(_TRAINING_PAUSE, least)

    @property
    def keeps_step(self) -> bool:
        return not self.is_alone

    @outside_autograd()
    def advance(self) -> None:
        """Make what progress needs no waiting. It does nothing within a step, whose batches need equal weights."""
        if self._begun or not self._has_arrived():
            return
        self._finish_average()
        self._take_average()
        if (now := time.monotonic()) >= self._next_visit:
            self._visit_store(now)

    def _visit_store(self, now: float) -> None:
        is_due = now >= self._averaged_at + self._interval
        if is_due or now >= self._decided_at + SILENT_SECONDS:
            self._vote(DUE if is_due else TRAINING)
        if not self._voting.has_voted:
            return
        # A decision is seen late by at most a tenth of the interval, and a tenth of the wait for it.
        pause = (min(self._interval, SILENT_SECONDS) + max(now - self._voted_at, 0)) / 10
        self._next_visit = now + max(min(pause, _PACE.longest), self._least_pause)
        if not (votes := self._voting.decision()):
            return
        if LEAVING not in votes:
            self._next_visit = now + self._least_pause
            self._act_on(votes)
        elif now < self._gives_up_at:
            self._gives_up_at = min(self._gives_up_at, now + GRACE_SECONDS)
        else:
            raise RanksAbsentError(self._voting.reason())

    def _vote(self, vote: str) -> None:
        if not self._voting.has_voted:
            self._voted_at = time.monotonic()
            self._voting.cast(SIGNALLED if self.has_signal() else vote)

    def _act_on(self, votes: str) -> None:
        self._decided_at = time.monotonic()
        if SIGNALLED in votes:
            self.on_signal()
        elif DUE in votes:
            self._start_average()

    def _start_average(self) -> None:
        comm = self.engine.comm
        for weights in self._weights:  # divided first, since in float16 a sum can overflow where the mean does not
            self._works.append(dist.all_reduce(weights.copy_out().div_(comm.size), group=comm.group, async_op=True))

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
            weights.apply_change()

    # Synchronizing the ranks

    def barrier(self) -> None:
        """Wait for all ranks. It may be called between forward and backward, so it does not change the weights."""
        self._serve_until_all_vote(WAITING)

    def finish(self) -> None:
        self._serve_until_all_vote(FINISHED)

    @outside_autograd()
    def _serve_until_all_vote(self, vote: str) -> None:
        while True:
            self._finish_average()
            self._vote(vote)
            votes = self._await_decision()
            if set(votes) == {vote}:
                return
            if set(votes) == {WAITING, FINISHED}:
                raise RuntimeError(
                    "Some ranks have finished training, and others have come to a validation, a checkpoint or a "
                    "`sync_dist` log. Under `async` ranks may differ in their batches, but not in how many of those "
                    "they come to. If their epochs differ in length, stop with `max_epochs`, not `max_steps`."
                )
            self._act_on(votes)

    def _await_decision(self) -> str:
        comm = self.engine.comm
        timeout = comm.timeout.total_seconds()
        probe = LivenessProbe((comm.rank + 1) % comm.size)

        def decision() -> str:
            if not (votes := self._voting.decision()) and (failure := probe.failure()):
                raise RanksAbsentError(f"This rank waited for the others, but {failure}.")
            return votes

        if not (votes := poll(decision, timeout, self._waiting_pace)):
            raise RanksAbsentError(
                f"This rank waited {timeout:g} s for the others, which have ended or are stuck. Under `async` every "
                "rank must still come to the same validations, checkpoints and `sync_dist` logs."
            )
        if LEAVING in votes:
            raise RanksAbsentError(self._voting.reason())
        return votes

    def _has_drifted(self) -> bool:
        """Ask all ranks, since this one may have had no batch while others trained."""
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
        """Join an all-reduce that the others may have started, and keep them from starting another."""
        self._voting.give_reason(reason)
        if self._voting.has_voted:
            self._voting.cast(LEAVING)  # it counts only if the round is still open
            votes = self._voting.decision()
            if DUE in votes and not {LEAVING, SIGNALLED} & set(votes):
                self._start_average()
        self._voting.cast(LEAVING)
        if poll(self._has_arrived, LEAVING_SECONDS, _PACE):
            self._finish_average()


class Voting:
    """Rounds of voting in the key-value store, whose cost to a rank does not depend on the number of ranks.

    A rank sets a key for its kind of vote, and adds one to the round's counter. The last to do so writes the round's
    *decision*: the kinds that were cast, one character each. A leaving rank writes the decision itself. Only the first
    write counts, so all ranks read the same. Unlike a collective, a vote does not occupy the GPU, and leaves nothing in
    flight if the other ranks never come.
    """

    def __init__(self, comm: CommContext) -> None:
        self._size = comm.size
        self._round = 0
        self._previous = ""  # the decision of the round before
        self._decision = ""  # of this round, once this rank knows it
        self._store = dist.PrefixStore(fresh_name(comm.device, comm.group), _private_torch.default_store())
        self.has_voted = False  # in this round

    def cast(self, vote: str) -> None:
        self.has_voted = True  # first, so that a rank that is interrupted here looks for a decision as it leaves
        if vote == LEAVING:
            self._decide(LEAVING)
            return
        self._store.set(self._key(vote), "1")
        if self._store.add(self._key("count"), self._size if is_fake_backend() else 1) == self._size:
            self._forget_previous_round()
            kinds = DUE, TRAINING, WAITING, FINISHED, SIGNALLED
            self._decide("".join(kind for kind in kinds if self._store.check([self._key(kind)])))

    def decision(self) -> str:
        """Return the kinds of vote once all ranks have voted, `LEAVING` if one has left first, and "" until then.

        Call it only after voting. If all have voted and none has left, the next round begins.
        """
        if not self._decision and self._store.check([key := self._key("decision")]):
            self._decision = self._store.get(key).decode()
        if (votes := self._decision) not in ("", LEAVING):
            self._round = self._round + 1
            self._previous = votes
            self._decision = ""
            self.has_voted = False
        return votes

    def _key(self, name: str) -> str:
        return f"{self._round}/{name}"

    def _decide(self, votes: str) -> None:
        self._decision = self._store.compare_set(self._key("decision"), "", votes).decode()

    def _forget_previous_round(self) -> None:
        """All ranks have voted in this round, so they have all read the decision before it."""
        if self._round:
            for name in (*self._previous, "count", "decision"):
                self._store.delete_key(f"{self._round - 1}/{name}")

    def give_reason(self, reason: str) -> None:
        """Record why this rank leaves. Call it before voting `LEAVING`, so that the others find the reason."""
        self._store.compare_set("reason", "", reason)

    def reason(self) -> str:
        """Return the reason of the first rank that left."""
        return self._store.get("reason").decode()
