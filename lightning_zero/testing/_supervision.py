"""Wait for the ranks that ``spawn`` started, and explain what went wrong."""

import contextlib
import os
import re
import signal
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

from lightning_zero.testing._rank import DUMP_STACK_SIGNAL, Call, Raised, Returned

_LOST_PEER = re.compile(r"(closed|reset) by (remote )?peer|Broken pipe|remote process exited", re.IGNORECASE)
_SECONDS_TO_FIND_CAUSE = 2.0
_SECONDS_TO_DUMP_STACKS = 0.5


class Died(NamedTuple):
    exit_code: int | None


@dataclass
class Rank:
    index: int
    process: BaseProcess
    connection: Connection
    stack_file: Path
    outcome: Returned | Raised | Died | None = None

    def begin(self, call: Call) -> None:
        self.outcome = None
        with contextlib.suppress(ConnectionError):  # `poll` finds out how it died
            self.connection.send(call)

    def poll(self) -> None:
        is_alive = self.process.is_alive()
        if self.connection.poll():
            with contextlib.suppress(EOFError, OSError):
                self.outcome = self.connection.recv()
        elif is_alive:
            return
        if self.outcome is None:
            self.process.join(_SECONDS_TO_FIND_CAUSE)
            self.outcome = Died(self.process.exitcode)

    def stack(self) -> str:
        return self.stack_file.read_text(errors="replace") if self.stack_file.exists() else ""


class Failure(NamedTuple):
    """Sorts causes before their consequences."""

    lost_a_peer: bool
    time: float
    message: str


def collect_results(ranks: list[Rank], timeout: float | None) -> list[bytes]:
    """Return every rank's pickled result, or raise as soon as the cause of a failure is known."""
    deadline = None if timeout is None else time.monotonic() + timeout
    failure = None
    while _poll_until(ranks, deadline):
        failure = min(filter(None, map(_failure, ranks)), default=None)
        if failure is None:
            continue
        if not failure.lost_a_peer:
            break
        deadline = failure.time + _SECONDS_TO_FIND_CAUSE
    if failure is not None:
        raise RuntimeError(failure.message)
    results = [rank.outcome.pickled_value for rank in ranks if isinstance(rank.outcome, Returned)]
    if len(results) < len(ranks):
        raise TimeoutError(f"The ranks did not finish within {timeout:g} seconds.\n\n{_stacks(ranks)}")
    return results


def _poll_until(ranks: list[Rank], deadline: float | None) -> bool:
    """Wait for news from the ranks that still run. False if there are none, or the deadline passed."""
    running = [rank for rank in ranks if rank.outcome is None]
    events: list[Connection | int] = [event for rank in running for event in (rank.connection, rank.process.sentinel)]
    if not running or not wait(events, None if deadline is None else max(0.0, deadline - time.monotonic())):
        return False
    for rank in running:
        rank.poll()
    return True


def _failure(rank: Rank) -> Failure | None:
    match rank.outcome:
        case Raised(when, traceback):
            return Failure(bool(_LOST_PEER.search(traceback)), when, f"Rank {rank.index} failed:\n\n{traceback}")
        case Died(exit_code):
            return Failure(
                False, 0.0, f"Rank {rank.index} {_cause_of_death(rank, exit_code)}\n\n{rank.stack()}".strip()
            )
    return None


def _cause_of_death(rank: Rank, exit_code: int | None) -> str:
    if exit_code is not None and exit_code < 0:
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}."
    if rank.stack_file.exists():
        return f"exited with code {exit_code} before it returned."
    return (
        f"exited with code {exit_code} while it imported the main module; its error is on stderr."
        ' A script must be a file, and start ranks under `if __name__ == "__main__":`.'
    )


def _stacks(ranks: list[Rank]) -> str:
    for rank in ranks:
        if rank.outcome is None and DUMP_STACK_SIGNAL is not None and rank.process.pid and rank.process.is_alive():
            os.kill(rank.process.pid, DUMP_STACK_SIGNAL)
    time.sleep(_SECONDS_TO_DUMP_STACKS)
    return "\n".join(
        f"Rank {rank.index} is at:\n{rank.stack() or '(no stack available)'}"
        if rank.outcome is None
        else f"Rank {rank.index} has returned.\n"
        for rank in ranks
    )
