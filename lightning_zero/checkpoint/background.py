"""Saves in background threads while training goes on.

The threads use no collectives, since those could be matched with the collectives of training on another rank.
"""

from __future__ import annotations

import copy
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from lightning_zero.checkpoint.format import KeyPath, rebuilt
from lightning_zero.checkpoint.writer import Coordinator, Writer
from lightning_zero.comm.sync.store import Store, backoff_loop
from lightning_zero.errors import SetupError

MOST_SAVES = 2  # each holds a copy, and `ModelCheckpoint` saves a best one and a last one in a row
LAST_SECONDS = 20.0  # once the run has failed, the least that rank 0 waits for the others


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

        Rank 0 waits up to `seconds` for all ranks' reports, and then commits.
        """
        try:
            self._write_and_commit(
                writer, coordinator, Store(f"lightning_zero/save/{stamp}", LAST_SECONDS), size, seconds
            )
        except Exception:
            if coordinator is not None:
                coordinator.abandon()
            raise

    def _write_and_commit(
        self, writer: Writer, coordinator: Coordinator | None, store: Store, size: int, seconds: float
    ) -> None:
        start = time.monotonic()
        try:
            writer.write()
        except Exception as error:
            store.setdefault("failure", f"on rank {writer.rank}: {describe_error(error)}")
        store.add("done", 1)
        if coordinator is not None:
            self._wait_for_all(store, size, seconds, time.monotonic() - start)
            if failure := store.read("failure"):
                raise SetupError(failure)
            coordinator.commit(size)

    def _wait_for_all(self, store: Store, size: int, seconds: float, own_seconds: float) -> None:
        for waited in backoff_loop():
            if (done := store.add("done", 0)) >= size:
                return
            if self._run_has_failed or not threading.main_thread().is_alive():
                seconds = min(seconds, waited + max(LAST_SECONDS, own_seconds))
            if waited > seconds:
                raise SetupError(f"only {done} of {size} ranks had written their pieces after {waited:.0f} s")


def snapshot(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a deep copy of the checkpoint that training cannot change, with its tensors on the CPU."""
    copies: dict[int, Any] = {}

    def note(node: Any, _: KeyPath) -> Any:
        if isinstance(node, Tensor) and id(node) not in copies and not (node.is_cpu and node.is_leaf):
            copies[id(node)] = node.detach().to("cpu", copy=True)
        return node

    rebuilt(checkpoint, note)
    return copy.deepcopy(checkpoint, copies)


def describe_error(error: BaseException) -> str:
    return str(error).rstrip(".") if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
