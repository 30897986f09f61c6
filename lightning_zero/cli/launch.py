"""Runs a job on fresh local ranks.

Lightning's launchers would either rerun the command line or hand the ranks a model from this process, and both spoil
a memory measurement. Everything travels through pipes, so there is no file to clean up. :mod:`.rank` is the other end.
"""

import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, TypeVar

from lightning_zero.cli.rank import Kind, Report
from lightning_zero.comm.loopback import LOOPBACK, free_port, rank_environment

Result = TypeVar("Result")
_Inbox = queue.SimpleQueue[tuple[int, Kind, Any]]


class RankFailedError(RuntimeError):
    """A rank raised or died."""


def launch(job: Callable[[Report], Result], world_size: int, on_report: Callable[[int, Any], None]) -> list[Result]:
    """Return each rank's ``job(report)``. A rank's ``report(value)`` calls ``on_report(rank, value)`` here."""
    inbox: _Inbox = queue.SimpleQueue()
    pickled_job, port = pickle.dumps(job), free_port()
    results: dict[int, Result] = {}
    with ExitStack() as ranks:
        for rank in range(world_size):
            ranks.enter_context(_running(rank, _environment(rank, world_size, port), pickled_job, inbox))
        while len(results) < world_size:
            rank, kind, value = inbox.get()
            if kind is Kind.REPORT:
                on_report(rank, value)
            elif kind is Kind.RESULT:
                results[rank] = value
            else:
                raise RankFailedError(f"Rank {rank} failed:\n{value}".rstrip())
    return [results[rank] for rank in range(world_size)]


@contextmanager
def _running(rank: int, environment: dict[str, str], pickled_job: bytes, inbox: _Inbox) -> Iterator[None]:
    command = [sys.executable, "-P", "-c", "from lightning_zero.cli.rank import serve; serve()"]
    with tempfile.TemporaryFile() as log:
        # In a session of its own a rank never sees Ctrl-C, which Lightning would answer with a slow shutdown.
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, start_new_session=True
        )
        relay = threading.Thread(target=_relay, args=(rank, process, pickled_job, log, inbox), daemon=True)
        relay.start()
        try:
            yield
        finally:
            process.kill()
            relay.join()
            process.communicate()


def _relay(rank: int, process: "subprocess.Popen[bytes]", pickled_job: bytes, log: IO[bytes], inbox: _Inbox) -> None:
    assert process.stdin is not None
    assert process.stdout is not None
    try:
        process.stdin.write(pickled_job)
        process.stdin.flush()
        # Whatever the imports printed comes before the first message.
        while process.stdout.read(1) not in (b"\0", b""):
            pass
        while True:
            kind, value = pickle.load(process.stdout)
            inbox.put((rank, kind, value))
    except (EOFError, OSError, pickle.UnpicklingError):
        code = process.wait()
        log.seek(0)
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        inbox.put((rank, Kind.FAILURE, f"Its process {ending}.\n{log.read()[-4000:].decode(errors='replace')}"))


def _environment(rank: int, world_size: int, port: int) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": "1",
        **rank_environment(dict(os.environ), rank, world_size),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(world_size),
        "NODE_RANK": "0",
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
    }
