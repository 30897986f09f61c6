"""Waits for ranks that may be late, or may never come.

A late rank is no error, so a wait lasts as long as a collective of DDP's would. After a short while it logs who waits
for whom, and where. It ends early only on proof that a rank will never come: its process has ended, or its `Watchdog`
answers that it has gone on to another collective.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lightning_zero.comm import streams
from lightning_zero.comm.sync import liveness, timeouts, watchdog
from lightning_zero.comm.sync.store import BRIEF_SECONDS, Store, StoreLostError, completes_on_device
from lightning_zero.errors import RanksAbsentError

_CHECK_EVERY = timedelta(seconds=0.25)
_LIGHTNING = {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"}
_LIBRARIES = {"lightning_zero", "torch", "contextlib", "copy", *_LIGHTNING}


class SyncPoint:
    """A series of calls that some ranks make together, such as the rounds of one model.

    Args:
        name: The prefix of its keys in the store, which is the same on those ranks.
        ranks: Their global ranks.

    Attributes:
        calls: How many of the calls this rank has come to.
    """

    def __init__(self, name: str, ranks: Sequence[int], timeout: timedelta) -> None:
        self.name = name
        self.ranks = list(ranks)
        self.timeout = timeout
        self.calls = 0
        self.reported: set[str] = set()  # the places at which a long wait has been logged
        liveness.sync_points[name] = self

    def enter(self, group: dist.ProcessGroup | None = None) -> None:
        """Begin the next call, before starting its collective on `group`, if it has one."""
        self.calls += 1
        if group is not None:
            liveness.count(group)

    def wait_for(
        self,
        work: Any,
        group: Any,
        device: torch.device | None,
        what: str,
        limit: timedelta | None,
        explain: Callable[[str], str],
    ) -> None:
        """Block the host until this call's collective is done, or raise `RanksAbsentError`, which ends `group`.

        `device` is None for a gloo group on the hosts. `explain` makes the message from a clause that says which
        ranks came.
        """
        wait = Wait(self, what, limit, asks_after=timeouts.SHORT_WAIT_SECONDS)
        while not _completes(work, device):
            if (absence := wait.check()) and not _completes(work, device):
                message = with_caller(explain(absence))
                _give_up(group, device, message)
                raise RanksAbsentError(message)
        try:
            work.wait()
        except RuntimeError as error:
            raise RanksAbsentError(with_caller(explain(wait.after_lost_connection()))) from error

    @contextlib.contextmanager
    def supervising(self, call: int, groups: Sequence[Any], explain: Callable[[str], str]) -> Iterator[None]:
        """A context for a wait on gloo's sends and receives, which cannot be polled.

        The watchdog asks on this rank's behalf. On proof that a rank will not come to `call`, it closes the groups.
        """
        start = time.monotonic()
        verdict = ""

        def check() -> None:
            nonlocal verdict
            if time.monotonic() - start > timeouts.SHORT_WAIT_SECONDS:
                watchdog.ask_who_has_gone_on(self.name, call)
                if verdict := Store(f"{self.name}/{call}", self.timeout.total_seconds()).read(liveness.VERDICT_KEY):
                    for group in groups:
                        liveness.close_connections(group)

        watchdog.checks.append(check)
        try:
            yield
        except RuntimeError as error:
            if verdict:
                raise RanksAbsentError(
                    with_caller(explain(f"{verdict}, for {time.monotonic() - start:.0f} s"))
                ) from error
            raise
        finally:
            watchdog.checks.remove(check)


class Wait:
    """This rank's wait in the latest call of a `SyncPoint`. It uses the store only once `check` is called.

    The call has one *verdict* in the store. The first rank that knows the outcome writes it, and all ranks follow it.

    Args:
        asks_after: After this many seconds, ask the watchdogs of the absent ranks whether those have gone on.
    """

    def __init__(self, point: SyncPoint, what: str, limit: timedelta | None, asks_after: float) -> None:
        self._point = point
        self._what = what
        self._seconds = min(limit or point.timeout, point.timeout).total_seconds()
        self._start = time.monotonic()
        self._asks_after = asks_after
        self._is_listed = False
        self._has_reported = False
        self._has_store = True

    def store(self, seconds: float | None = None) -> Store:
        """The keys of this call."""
        return Store(
            f"{self._point.name}/{self._point.calls}", seconds or max(self._seconds - self.waited, BRIEF_SECONDS)
        )

    @property
    def waited(self) -> float:
        return time.monotonic() - self._start

    def check(self) -> str:
        """Return the verdict, or "" while the wait should go on."""
        if self._has_store:
            try:
                return self._check_store(self.store())
            except StoreLostError as error:
                if 0 in self._point.ranks:  # other ranks may outlive rank 0, on whose host the store is
                    return f"{error}, after {self.waited:.1f} s"
                self._has_store = False
        return f"some did not come within {self.waited:.1f} s" if self.waited > self._seconds else ""

    def _check_store(self, store: Store) -> str:
        if verdict := store.read(liveness.VERDICT_KEY):
            return verdict
        if not self._is_listed:
            store.append("present", f"{dist.get_rank()},")
            self._is_listed = True
        if self.waited > self._seconds:
            present, absent = self._attendance(store)
            verdict = f"ranks {present} came, and ranks {absent} did not within {self.waited:.1f} s"
            return store.setdefault(liveness.VERDICT_KEY, verdict)
        if self.waited > timeouts.SHORT_WAIT_SECONDS and not self._has_reported:
            self._report(store)
        if self.waited > self._asks_after:
            self._asks_after = self.waited + watchdog.POLL_SECONDS  # another wait's question may replace this one
            watchdog.ask_who_has_gone_on(self._point.name, self._point.calls)
        return ""

    def _report(self, store: Store) -> None:
        self._has_reported = True
        place = with_caller(f"{self._what} needs them.")
        present, absent = self._attendance(store)
        if absent and present[0] == dist.get_rank() and place not in self._point.reported:
            self._point.reported.add(place)
            logging.getLogger("lightning_zero").warning(
                f"Ranks {present} have waited {self.waited:.0f} s for ranks {absent}, and go on waiting for up to "
                f"{self._seconds:g} s. {place} If those ranks are merely slow, nothing is wrong."
            )

    def after_lost_connection(self) -> str:
        """Explain a collective that has failed. Another waiting rank may have given it up, and left a verdict."""
        with contextlib.suppress(RuntimeError):
            store = self.store(BRIEF_SECONDS)
            if verdict := store.read(liveness.VERDICT_KEY):
                return verdict
        return f"one of ranks {self._others} has ended or cannot be reached, after {self.waited:.1f} s"

    @property
    def _others(self) -> list[int]:
        return [rank for rank in self._point.ranks if rank != dist.get_rank()]

    def _attendance(self, store: Store) -> tuple[list[int], list[int]]:
        present = {dist.get_rank(), *(int(rank) for rank in store.read("present").split(",") if rank)}
        return sorted(present), sorted(set(self._point.ranks) - present)


def with_caller(message: str) -> str:
    """Add the user's own line of code, since one of our calls serves many of theirs."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            code = frame.f_code
            return f"{message} Rank {dist.get_rank()} is at {Path(code.co_filename).name}:{line}, in `{code.co_name}`."
    return message


def _completes(work: Any, device: torch.device | None) -> bool:
    if device is not None and streams.has_streams(device):
        return completes_on_device(work, _CHECK_EVERY)
    with contextlib.suppress(RuntimeError):  # a real error comes again from the caller's own `wait`
        work.wait(_CHECK_EVERY)
        return True
    return bool(work.is_completed())


def _give_up(group: Any, device: torch.device | None, message: str) -> None:
    """End the pending collective. NCCL's kernel would spin for ever, and gloo's thread would keep the process alive."""
    if device is not None and streams.has_streams(device):
        watchdog.abort_collectives(message, device)
    else:
        liveness.close_connections(group)
