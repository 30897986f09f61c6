"""The watchdog thread, which polls the store for other ranks' failures, even while its rank is in a collective."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import threading
from typing import Protocol

import torch.distributed as dist

from lightning_zero.comm.sync.barrier import WAITING_KEY, verdict_key
from lightning_zero.comm.sync.liveness import Progress
from lightning_zero.comm.sync.store import BRIEF_SECONDS, Store, StoreLostError

POLL_SECONDS = 1.0
LAST_SECONDS = 10.0  # the grace period in which a rank may notice a failure by itself, and clean up

_FAILURE_KEY = "failure"


class MonitoredRun(Protocol):
    """What the watchdog needs to know about the run."""

    @property
    def is_running(self) -> bool:
        """False once this rank is handling an exception of its own."""

    @property
    def needs_all(self) -> bool:
        """True while no rank can have finished, so that losing the store means that a rank has failed."""


class Watchdog:
    """Ends this process if another rank has failed, and fails a `MonitoredBarrier` that this rank has skipped.

    Nothing can interrupt a collective, and NCCL may not notice a lost peer before its timeout, hence the hard exit.
    `LIGHTNING_ZERO_WATCHDOG=0` in the environment turns that exit off.
    """

    def __init__(self, name: str, timeout_seconds: float, progress: Progress, run: MonitoredRun) -> None:
        self._store = Store(name, timeout_seconds)
        self._brief = Store(name, BRIEF_SECONDS)
        self._progress = progress
        self._run = run
        self._rank = dist.get_rank()
        self._answered = ""
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lightning_zero-watchdog", daemon=True)
        self._thread.start()
        atexit.register(self.stop)  # a thread that returns from torch while Python shuts down aborts the process

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._stopped.set()
        self._thread.join(BRIEF_SECONDS)

    def report(self, failure: str) -> str | None:
        """Publish this rank's failure. Return another rank's, if that came first and differs."""
        own = f"Rank {self._rank} failed first, with {failure}"
        with contextlib.suppress(RuntimeError):
            if not (first := self._brief.setdefault(_FAILURE_KEY, own)).endswith(failure):
                return first
        return None

    def _watch(self) -> None:
        failure = None
        while not failure and self._pause(POLL_SECONDS):
            try:
                self._answer_barrier()
                failure = self._store.read(_FAILURE_KEY)
            except StoreLostError as error:
                if not self._run.needs_all:
                    return
                failure = f"Another rank has failed: {error}."
            except RuntimeError:  # a store in a file that has been removed, or a group that has been destroyed
                return
        if failure and os.environ.get("LIGHTNING_ZERO_WATCHDOG") != "0" and self._pause(LAST_SECONDS):
            os.write(2, f"{failure}\nRank {self._rank} cannot go on without it, and ends.\n".encode())
            os._exit(1)

    def _pause(self, seconds: float) -> bool:
        """Sleep, and return whether there is still a run to watch."""
        return not self._stopped.wait(seconds) and self._run.is_running

    def _answer_barrier(self) -> None:
        if (notice := self._store.read(WAITING_KEY)) != self._answered:
            number, rank, position = json.loads(notice)
            if self._progress.is_past(position):  # if this rank did reach that barrier, its verdict is already set
                self._store.setdefault(
                    verdict_key(number), f"rank {rank} came, and rank {self._rank} went on without it"
                )
                self._answered = notice
