"""The watchdog thread, which polls the store for other ranks' failures, even while its rank is in a collective."""

from __future__ import annotations

import atexit
import contextlib
import json
import logging
import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

import torch
import torch.distributed as dist

from lightning_zero import _private_torch
from lightning_zero.comm.sync.liveness import VERDICT_KEY, Progress, sync_points
from lightning_zero.comm.sync.store import BRIEF_SECONDS, Store, StoreLostError

POLL_SECONDS = 1.0
LAST_SECONDS = 10.0  # the grace period in which a rank may notice a failure by itself, and clean up

_FAILURE_KEY = "failure"
_QUESTION_KEY = "waiting"
checks: list[Callable[[], None]] = []  # run at each poll, for a thread that is blocked and cannot poll
_running: list[Watchdog] = []  # the newest one answers for this rank


class MonitoredRun(Protocol):
    """What the watchdog needs to know about the run."""

    @property
    def is_running(self) -> bool:
        """False once this rank is handling an exception of its own."""

    @property
    def needs_all(self) -> bool:
        """True while no rank can have finished, so that losing the store means that a rank has failed."""


class Watchdog:
    """Ends this process if another rank has failed, and tells a waiting rank that this one has gone on without it.

    Nothing can interrupt a collective, and NCCL may not notice a lost peer before its timeout, hence the hard exit.
    `LIGHTNING_ZERO_WATCHDOG=0` in the environment turns that exit off. A plain loop has no `run`, and never gets it.
    """

    def __init__(self, name: str, timeout_seconds: float, progress: Progress, run: MonitoredRun | None) -> None:
        self._store = Store(name, timeout_seconds, own_connection=True)
        self._brief = Store(name, BRIEF_SECONDS)
        self._seconds = timeout_seconds
        self._progress = progress
        self._run = run
        self._rank = dist.get_rank()
        self._world = weakref.ref(dist.group.WORLD)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lightning_zero-watchdog", daemon=True)
        self._thread.start()
        _running.append(self)
        atexit.register(self.stop)  # a thread that returns from torch while Python shuts down aborts the process

    def stop(self) -> None:
        atexit.unregister(self.stop)
        if self in _running:
            _running.remove(self)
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
                self._answer()
                for check in list(checks):
                    check()
                failure = None if self._run is None else self._store.read(_FAILURE_KEY)
            except StoreLostError as error:
                if self._run is None or not self._run.needs_all:
                    return
                failure = f"Another rank has failed: {error}."
            except (RuntimeError, ValueError):  # a store in a file that has been removed, or a destroyed group
                return
        if failure and _may_exit() and self._pause(LAST_SECONDS):
            _exit(f"{failure}\nRank {self._rank} cannot go on without it, and ends.")

    def _pause(self, seconds: float) -> bool:
        """Sleep, and return whether there is still something to watch."""
        if self._stopped.wait(seconds):
            return False
        return self._is_in_its_world if self._run is None else self._run.is_running

    @property
    def _is_in_its_world(self) -> bool:
        return dist.is_initialized() and self._world() is dist.group.WORLD

    def ask(self, name: str, call: int) -> None:
        self._store.write(_QUESTION_KEY, json.dumps([name, call, self._rank, self._progress.position()]))

    def _answer(self) -> None:
        """The ranks have parted if this one has not come to that call, and has started a collective instead."""
        if question := self._store.read(_QUESTION_KEY):
            name, call, rank, position = json.loads(question)
            is_past = self._progress.is_past(position)  # first, since this rank may come at any moment
            if is_past and (point := sync_points.get(name)) is not None and point.calls < call:
                verdict = f"rank {rank} came, and rank {self._rank} went on without it"
                Store(f"{name}/{call}", self._seconds).setdefault(VERDICT_KEY, verdict)


def watch_plain_loop(name: str, timeout_seconds: float, device: torch.device) -> None:
    """Start a watchdog that only answers, in place of an earlier one. Every rank calls it."""
    for earlier in [each for each in _running if each._run is None]:
        earlier.stop()
    Watchdog(name, timeout_seconds, Progress(device), None)


def ask_who_has_gone_on(name: str, call: int) -> None:
    """Ask the other ranks' watchdogs about this call of a `SyncPoint`. An answer becomes the call's verdict."""
    if _running and _running[-1]._is_in_its_world:
        _running[-1].ask(name, call)


def abort_collectives(message: str, device: torch.device) -> None:
    """Abort NCCL's collectives, some of which will never be matched.

    The abort may itself hang, before the caller can raise. So the message goes out first, and a hard exit is armed.
    """
    logging.getLogger("lightning_zero").error(message)
    for each in _running[-1:]:
        each.report(message)
    last_resort = threading.Timer(LAST_SECONDS, _exit, [f"NCCL did not abort on rank {dist.get_rank()}, which ends."])
    if _may_exit():
        last_resort.start()
    try:
        _private_torch.abort_all_groups(device)
    finally:
        last_resort.cancel()


def _may_exit() -> bool:
    return os.environ.get("LIGHTNING_ZERO_WATCHDOG") != "0"


def _exit(message: str) -> None:
    os.write(2, f"{message}\n".encode())
    os._exit(1)
