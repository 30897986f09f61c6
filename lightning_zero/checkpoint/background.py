"""Saves in background threads while training goes on.

The threads use no collectives, since those could be matched with the collectives of training on another rank.
"""

from __future__ import annotations

import copy
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch import Tensor

from lightning_zero.checkpoint.format import KeyPath, rebuilt
from lightning_zero.checkpoint.writer import Coordinator, Writer
from lightning_zero.comm.sync.store import Store, StoreLostError, backoff_loop
from lightning_zero.core.offload.stores import disk_of, host_copy
from lightning_zero.errors import SetupError

MOST_SAVES = 2  # each holds a copy, and `ModelCheckpoint` saves a best one and a last one in a row
LAST_SECONDS = 20.0  # once the run has failed, the least that a rank waits for the others

T = TypeVar("T")


class _Job(NamedTuple):
    """One save or removal, and the thread that runs it."""

    thread: threading.Thread
    path: str
    is_save: bool


class BackgroundSaver:
    """Runs saves and removals one after another, in the order in which they were submitted.

    Attributes:
        failure: The message of the first failure. Later removals are skipped, since they rely on the save before them.
    """

    def __init__(self) -> None:
        self.failure: str | None = None
        self._jobs: list[_Job] = []
        self._run_has_failed = False

    def submit(self, path: str, work: Callable[[], None], is_save: bool) -> None:
        earlier = [job.thread for job in self._jobs[-1:]]

        def run() -> None:
            while earlier:
                earlier.pop().join()
            try:
                if is_save or self.failure is None:
                    work()
            except Exception as error:
                verb = "saved" if is_save else "removed"
                self.failure = self.failure or f"{path} could not be {verb} in the background: {describe_error(error)}"

        self._jobs.append(_Job(threading.Thread(target=run, name="lightning_zero-checkpoint"), path, is_save))
        self._jobs[-1].thread.start()

    def make_room(self, path: str) -> None:
        """Wait until fewer than `MOST_SAVES` saves are pending, and no job is pending for this path."""
        saves = [job for job in self._jobs if job.is_save]
        for job in (*saves[: 1 - MOST_SAVES], *(job for job in self._jobs if job.path == path)):
            job.thread.join()
        self._jobs = [job for job in self._jobs if job.thread.is_alive()]

    def finish(self, run_has_failed: bool = False) -> str | None:
        """Wait for all jobs, and return and clear the first failure."""
        self._run_has_failed = run_has_failed
        for job in self._jobs:
            job.thread.join()
        failure = self.failure
        self.failure = None
        self._jobs = []
        return failure

    def write_and_commit(
        self, writer: Writer, coordinator: Coordinator | None, stamp: str, size: int, seconds: float
    ) -> None:
        """Write this rank's blocks, and report the outcome in the store.

        Rank 0 waits for all ranks' reports, and then commits. Any rank may be late by up to `seconds`.
        """
        try:
            start = time.monotonic()
            failure = _try_to_write(writer)
            reports = _Reports(stamp, seconds, time.monotonic() - start, self._is_ending)
            reports.send(writer.rank, failure)
            if coordinator is not None:
                reports.wait_for_all(size)
                coordinator.commit(size)
        except Exception:
            if coordinator is not None:
                coordinator.abandon()
            raise

    def _is_ending(self) -> bool:
        return self._run_has_failed or not threading.main_thread().is_alive()


def _try_to_write(writer: Writer) -> str | None:
    try:
        writer.write()
    except Exception as error:
        return f"on rank {writer.rank}: {describe_error(error)}"
    return None


class _Reports:
    """The ranks' reports on one save, in the store. The store does not answer while rank 0, which serves it, is paused.

    Args:
        seconds: How long to wait in all.
        own_seconds: How long this rank took to write.
        is_ending: Whether the run has failed. The wait is then cut short, since the other ranks may be gone.
    """

    def __init__(self, stamp: str, seconds: float, own_seconds: float, is_ending: Callable[[], bool]) -> None:
        self._store = Store(f"lightning_zero/save/{stamp}", min(seconds, LAST_SECONDS))
        self._start = time.monotonic()
        self._seconds = seconds
        self._last_seconds = max(LAST_SECONDS, own_seconds)
        self._is_ending = is_ending

    def send(self, rank: int, failure: str | None) -> None:
        if failure is not None:
            self._ask(lambda: self._store.setdefault("failure", failure))
        self._ask(lambda: self._store.append("done", f"{rank} "))

    def wait_for_all(self, size: int) -> None:
        """Raise if a rank has failed, or has not reported in time."""
        for _ in backoff_loop():
            is_last_try = self._time_is_up()  # decided first, so that our own pause cannot outdate the answer
            done = self._ask(lambda: self._store.read("done"))
            if not (missing := sorted(set(range(size)) - set(map(int, done.split())))):
                break
            if is_last_try:
                raise SetupError(f"ranks {missing} had not written their shards after {self._waited:.0f} s")
        if failure := self._ask(lambda: self._store.read("failure")):
            raise SetupError(failure)

    def _ask(self, call: Callable[[], T]) -> T:
        """Repeat a call until the store answers. The earlier tries may still arrive, so a repeat must do no harm."""
        while True:
            try:
                return call()
            except StoreLostError as error:
                if isinstance(error.__cause__, dist.DistNetworkError):  # the store has ended
                    raise
                if self._time_is_up():
                    raise SetupError(f"the job's store had not answered after {self._waited:.0f} s") from error

    @property
    def _waited(self) -> float:
        return time.monotonic() - self._start

    def _time_is_up(self) -> bool:
        if self._is_ending():
            self._seconds = min(self._seconds, self._waited + self._last_seconds)
        return self._waited > self._seconds


def snapshot(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a deep copy of the checkpoint that training cannot change, with its tensors on the CPU."""
    copies: dict[int, Any] = {}

    def note(node: Any, _: KeyPath) -> Any:
        if (
            isinstance(node, Tensor)
            and id(node) not in copies
            and (disk_of(node) or not (node.is_cpu and node.is_leaf))
        ):
            copies[id(node)] = host_copy(node)
        return node

    rebuilt(checkpoint, note)
    return copy.deepcopy(checkpoint, copies)


def describe_error(error: BaseException) -> str:
    return str(error).rstrip(".") if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
