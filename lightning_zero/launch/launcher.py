"""What runs in the parent process: it starts the ranks, waits for their results, and explains a failure or a hang.

Lightning's launchers either rerun the command line or copy a model from the parent into the ranks. A test cannot use
the first, and both spoil a memory measurement.
"""

import multiprocessing
import os
import pickle
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkServerContext, SpawnContext
from multiprocessing.process import BaseProcess
from typing import IO, Any, NamedTuple, Self, TypeVar
from unittest import mock

import torch
import torch.distributed as dist

from lightning_zero.comm.loopback import free_port, has_nccl, rank_environment
from lightning_zero.launch import worker
from lightning_zero.launch.worker import DUMP_STACK_SIGNAL, Call, Progress, Raised, Report, Returned, World

T = TypeVar("T")
OnReport = Callable[[int, Any], None]

PRELOADED_MODULES = ["torch", "torch._dynamo", "pytorch_lightning", "lightning_zero.launch"]
_LOST_PEER = re.compile(r"(closed|reset) by (remote )?peer|Broken pipe|remote process exited", re.IGNORECASE)
_SECONDS_TO_EXIT = 10.0
_SECONDS_TO_FIND_CAUSE = 2.0
_SECONDS_TO_DUMP_STACKS = 0.5
_LOG_CHARACTERS_SHOWN = 16_000


class RankFailedError(RuntimeError):
    """A rank raised or died."""


def launch(job: Callable[[Report], T], world_size: int, on_report: OnReport) -> list[T]:
    """Return each rank's `job(report)`, run in a new interpreter so that its peak memory can be measured.

    The job creates its own process group. Its `report(value)` calls `on_report(rank, value)` in this process.
    What a rank prints is shown only if its process dies.
    """
    ranks = Ranks(world_size, backend=None)
    try:
        return ranks.run(job, (), timeout=None, on_report=on_report)
    finally:
        ranks.kill()


class Ranks:
    """Processes that start at the first `run` and serve later ones too. After a failure, `run` starts new ones.

    With a `backend`, calls find the default process group ready. `None` is for `launch`.
    """

    def __init__(self, world_size: int, backend: str | None) -> None:
        check_world_size(world_size)
        if backend is not None:
            _check_backend(backend)
        self._world_size = world_size
        self._backend = backend
        self._ranks: list[_Rank] = []
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(
        self, function: Callable[..., T], args: Sequence[object], timeout: float | None, on_report: OnReport = print
    ) -> list[T]:
        if not callable(function):
            raise TypeError(f"`function` must be callable, not {function!r}.")
        if timeout is not None and timeout <= 0:
            raise ValueError(f"`timeout` must be a positive number of seconds or None, not {timeout!r}.")
        pickled = worker.dumps((function, tuple(args)), "the function and its arguments")
        try:
            if not self._ranks:
                self._start()
            for rank in self._ranks:
                rank.send(Call(pickled, dict(os.environ), os.getcwd()))
            return _wait_for_results(self._ranks, timeout, on_report)
        except BaseException:
            self.kill()
            raise

    def close(self) -> None:
        """Let the ranks destroy their process group and exit, and kill those that take too long."""
        try:
            for rank in self._ranks:
                rank.send(None)
            for rank in self._ranks:
                rank.process.join(_SECONDS_TO_EXIT)
        finally:
            self.kill()

    def kill(self) -> None:
        self._ranks = []
        self._cleanup.close()

    def _start(self) -> None:
        world = World(self._world_size, free_port())
        if self._backend is not None:
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lightning-zero-"))
            world = world._replace(backend=self._backend, store_path=os.path.join(folder, "store"))
        self._ranks = [self._cleanup.enter_context(_running_rank(world, index)) for index in range(world.size)]


def check_world_size(world_size: int) -> None:
    if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"`world_size` must be a positive integer, not {world_size!r}.")


def _check_backend(backend: str) -> None:
    if not dist.is_available() or not dist.is_backend_available(backend):
        raise RuntimeError(f"This build of torch has no distributed backend {backend!r}.")
    if backend == "nccl" and not has_nccl():
        raise RuntimeError(
            "NCCL needs a GPU, and torch sees none. Use `backend='gloo'`, or mark the test with `RunIf(nccl=True)`."
        )


class _Failure(NamedTuple):
    """The smallest is the root cause: a rank that only lost its connection to a peer sorts after all others."""

    lost_a_peer: bool
    time: float
    message: str


@dataclass
class _Rank:
    index: int
    process: BaseProcess
    connection: Connection
    log: IO[bytes]  # gets stack dumps, and under `launch` also the rank's output
    has_started: bool = False
    outcome: Returned | _Failure | None = None  # None while a call runs

    def send(self, call: Call | None) -> None:
        self.outcome = None
        with suppress(ConnectionError):  # the rank is dead, which `poll` will report
            self.connection.send(call)

    def poll(self, on_report: OnReport) -> None:
        is_alive = self.process.is_alive()  # read first, so that a message sent just before an exit is not missed
        message = None
        if self.connection.poll():
            with suppress(EOFError, OSError):
                message = self.connection.recv()
        elif is_alive:
            return
        match message:
            case worker.STARTED:
                self.has_started = True
            case Progress(pickled_value):
                on_report(self.index, pickle.loads(pickled_value))
            case Returned():
                self.outcome = message
            case Raised(when, trace):
                self.outcome = _Failure(bool(_LOST_PEER.search(trace)), when, f"Rank {self.index} failed:\n\n{trace}")
            case None:
                cause = self._cause_of_death()
                log = self.read_log()[-_LOG_CHARACTERS_SHOWN:]
                self.outcome = _Failure(False, 0.0, f"Rank {self.index} {cause}\n\n{log}")

    def read_log(self) -> str:
        self.log.seek(0)
        return self.log.read().decode(errors="replace")

    def _cause_of_death(self) -> str:
        self.process.join(_SECONDS_TO_FIND_CAUSE)
        code = self.process.exitcode
        if code is not None and code < 0:
            names = {number.value: number.name for number in signal.Signals}
            return f"was killed by {names.get(-code, f'signal {-code}')}."
        if self.has_started:
            return f"exited with code {code} before it returned."
        return (
            f"exited with code {code} while it imported the main module; its error is on stderr."
            ' A script must be a file, and start ranks under `if __name__ == "__main__":`.'
        )


@contextmanager
def _running_rank(world: World, index: int) -> Iterator[_Rank]:
    is_fresh = world.backend is None
    context = _process_context(is_fresh)
    ours, theirs = context.Pipe()
    # The log has no name, so it leaves no file behind even if this process is killed.
    with ours, tempfile.TemporaryFile() as log:
        # Pass the current stdout and stderr: the fork server has those of the first launch, which pytest may close.
        output = [log.fileno()] * 2 if is_fresh else [1, 2]
        descriptors = [] if sys.platform == "win32" else [*output, log.fileno()]
        with theirs, ExitStack() as stack:
            files = [stack.enter_context(Connection(os.dup(each), readable=False)) for each in descriptors]
            process = context.Process(target=worker.serve, args=(world, index, theirs, files), name=f"rank-{index}")
            if is_fresh:
                stack.enter_context(mock.patch.dict(os.environ, _fresh_environment(world, index)))
                # The rank inherits this and ignores Ctrl-C, on which Lightning shuts down slowly. We kill it instead.
                stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
            process.start()
        try:
            yield _Rank(index, process, ours, log)
        finally:
            if process.is_alive():
                process.kill()
            process.join()
            process.close()


def _process_context(is_fresh: bool) -> ForkServerContext | SpawnContext:
    # With a GPU, any import may initialize the CUDA driver, and a process forked after that cannot use CUDA.
    if is_fresh or sys.platform != "linux" or torch.cuda.is_available():
        return multiprocessing.get_context("spawn")
    # The server does the slow imports once. It is safe to fork because it has never run autograd or OpenMP threads.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES + (["pytest"] if "pytest" in sys.modules else []))
    return context


def _fresh_environment(world: World, rank: int) -> dict[str, str]:
    """A new interpreter needs these from its start, because OpenMP and Lightning read them at import."""
    inherited = rank_environment(dict(os.environ), rank, world.size)
    rendezvous = worker.rendezvous_variables(rank, world.size, world.port)
    return {"OMP_NUM_THREADS": "1", **inherited, **rendezvous, "NODE_RANK": "0"}


def _wait_for_results(ranks: list[_Rank], timeout: float | None, on_report: OnReport) -> list[Any]:
    """Return every rank's result, or raise as soon as the root cause of a failure is known."""
    deadline = None if timeout is None else time.monotonic() + timeout
    failure = None
    while running := [rank for rank in ranks if rank.outcome is None]:
        events: list[Any] = [event for rank in running for event in (rank.connection, rank.process.sentinel)]
        if not wait(events, None if deadline is None else max(0.0, deadline - time.monotonic())):
            break
        for rank in running:
            rank.poll(on_report)
        if failure := min((rank.outcome for rank in ranks if isinstance(rank.outcome, _Failure)), default=None):
            if not failure.lost_a_peer:
                break
            deadline = failure.time + _SECONDS_TO_FIND_CAUSE  # the peer's own error may still be on its way
    if failure is not None:
        raise RankFailedError(failure.message.rstrip())
    if running:
        raise TimeoutError(f"The ranks did not finish within {timeout:g} seconds.\n\n{_stacks(ranks)}")
    return [pickle.loads(rank.outcome.pickled_value) for rank in ranks if isinstance(rank.outcome, Returned)]


def _stacks(ranks: list[_Rank]) -> str:
    for rank in ranks:
        if rank.outcome is None and DUMP_STACK_SIGNAL is not None and rank.process.pid and rank.process.is_alive():
            os.kill(rank.process.pid, DUMP_STACK_SIGNAL)
    time.sleep(_SECONDS_TO_DUMP_STACKS)
    return "\n".join(
        f"Rank {rank.index} is at:\n{rank.read_log() or '(no stack available)'}"
        if rank.outcome is None
        else f"Rank {rank.index} has returned.\n"
        for rank in ranks
    )
