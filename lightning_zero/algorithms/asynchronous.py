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

_PACE = Backoff(0.0002, 0.02)  # polls are frequent, since there may be a barrier in every step

# The votes that a rank can cast in a round.
DUE = "d"  # it is training, and wants an average
TRAINING = "t"  # it is training, and wants no average yet
WAITING = "w"  # it waits for the others before a collective
FINISHED = "f"  # it waits for the others after its last batch
SIGNALLED = "s"  # it has received a signal that all ranks should act on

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
        now = time.monotonic()
        is_due = now >= self._averaged_at + self._interval
        if is_due or now >= self._decided_at + SILENT_SECONDS:
            self._vote(DUE if is_due else TRAINING)
        if not (self._voting.has_voted and (votes := self._voting.decision())):
            return
        if LEAVING not in votes:
            self._act_on(votes)
        elif now < self._gives_up_at:
            self._gives_up_at = min(self._gives_up_at, now + GRACE_SECONDS)
        else:
            raise RanksAbsentError(self._voting.reason())

    def _vote(self, vote: str) -> None:
        if not self._voting.has_voted:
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

        if not (votes := poll(decision, timeout, _PACE)):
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


LEAVING = "!"  # the vote of a rank that has stopped with an exception


class Voting:
    """Rounds of voting in the key-value store. Each rank appends its vote, as one character, to the round's key.

    All ranks read the votes in the same order, so they all take the first `size` as the decision. Unlike a
    collective, a vote does not occupy the GPU, and leaves nothing in flight if the other ranks never come.
    """

    def __init__(self, comm: CommContext) -> None:
        self._size = comm.size
        self._rank = comm.rank
        self._round = 0
        self._store = dist.PrefixStore(fresh_name(comm.device, comm.group), _private_torch.default_store())
        self.has_voted = False  # in this round

    def cast(self, vote: str) -> None:
        # The entry includes the rank, since a `FileStore` would mistake another rank's equal entry for this one.
        entry = f"{vote}{self._rank} " * (self._size if is_fake_backend() else 1)
        self._store.append(str(self._round), entry)  # type: ignore[attr-defined]
        self.has_voted = True

    def decision(self) -> str:
        """Return the round's votes once all ranks have voted or one has left, and "" until then.

        Call it only after voting. If all have voted and none has left, the next round begins.
        """
        entries = self._store.get(str(self._round)).decode().split()
        votes = "".join(entry[0] for entry in entries[: self._size])
        if LEAVING in votes:
            return votes
        if len(votes) < self._size:
            return ""
        if self._rank == 0 and self._round:  # all ranks have read the previous round
            self._store.delete_key(str(self._round - 1))
        self._round = self._round + 1
        self.has_voted = False
        return votes

    def give_reason(self, reason: str) -> None:
        """Record why this rank leaves. Call it before voting `LEAVING`, so that the others find the reason."""
        self._store.compare_set("reason", "", reason)

    def reason(self) -> str:
        """Return the reason of the first rank that left."""
        return self._store.get("reason").decode()
