"""Run a function on real ranks."""

import contextlib
import multiprocessing
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext, SpawnContext
from pathlib import Path
from typing import Self, TypeVar

import torch
import torch.distributed as dist

from lightning_zero.comm.loopback import free_port, has_nccl
from lightning_zero.testing._environment import check_world_size
from lightning_zero.testing._pickling import dumps
from lightning_zero.testing._rank import Call, Launch, run_rank
from lightning_zero.testing._supervision import Rank, collect_results

T = TypeVar("T")

PRELOADED_MODULES = ["torch", "torch._dynamo", "pytorch_lightning", "lightning_zero.testing"]
_SECONDS_TO_EXIT = 10.0


def spawn(
    function: Callable[..., T],
    world_size: int = 2,
    *,
    args: Sequence[object] = (),
    backend: str = "gloo",
    timeout: float | None = 180.0,
) -> list[T]:
    """Call ``function`` in ``world_size`` processes, as torchrun would, and return what each rank returned.

    The default process group is ready, torch uses one thread, and the random generators are seeded with the rank.

    Args:
        function: Called as ``function(*args)``, or as ``function(rank, *args)`` if it requires one more argument.
        world_size: The number of ranks.
        args: Every rank gets its own copy.
        backend: With ``"nccl"``, rank ``i`` uses CUDA device ``i``. If there are too few, ranks share them in turn.
        timeout: Seconds after which the ranks count as hung, or ``None`` to wait for ever.

    Raises:
        RuntimeError: A rank raised or died. The message holds the traceback of the first one that did.
        TimeoutError: The time ran out. The message holds every rank's stack.
    """
    with Ranks(world_size, backend) as ranks:
        return ranks.run(function, args, timeout)


class Ranks:
    """Processes that start with the first call, and can serve more. After a failure, the next call starts new ones."""

    def __init__(self, world_size: int, backend: str) -> None:
        check_world_size(world_size)
        _check_backend(backend)
        self._world_size, self._backend = world_size, backend
        self._ranks: list[Rank] = []
        self._running = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(self, function: Callable[..., T], args: Sequence[object], timeout: float | None) -> list[T]:
        _check_call(function, timeout)
        call = Call(dumps((function, tuple(args)), "the function and its arguments"), dict(os.environ), os.getcwd())
        try:
            if not self._ranks:
                self._start()
            for rank in self._ranks:
                rank.begin(call)
            return [pickle.loads(result) for result in collect_results(self._ranks, timeout)]
        except BaseException:
            self._kill()
            raise

    def close(self) -> None:
        try:
            _dismiss(self._ranks)
        finally:
            self._kill()

    def _start(self) -> None:
        folder = self._running.enter_context(tempfile.TemporaryDirectory(prefix="lightning-zero-"))
        launch = Launch(self._world_size, self._backend, free_port(), Path(folder))
        self._ranks = [self._running.enter_context(_running_rank(launch, index)) for index in range(self._world_size)]

    def _kill(self) -> None:
        self._ranks = []
        self._running.close()


def _check_call(function: object, timeout: float | None) -> None:
    if not callable(function):
        raise TypeError(f"`function` must be callable, not {function!r}.")
    if timeout is not None and timeout <= 0:
        raise ValueError(f"`timeout` must be a positive number of seconds or None, not {timeout!r}.")


def _check_backend(backend: str) -> None:
    if not dist.is_available() or not dist.is_backend_available(backend):
        raise RuntimeError(f"This build of torch has no distributed backend {backend!r}.")
    if backend == "nccl" and not has_nccl():
        raise RuntimeError(
            "NCCL needs a GPU, and torch sees none. Use `backend='gloo'`, or mark the test with `RunIf(nccl=True)`."
        )


def _process_context() -> ForkServerContext | SpawnContext:
    # Any import may touch the CUDA driver, and a process forked after that cannot use it.
    if sys.platform != "linux" or torch.cuda.is_available():
        return multiprocessing.get_context("spawn")
    # The server pays for the imports once. Unlike this process, it has never run autograd or OpenMP threads.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES + (["pytest"] if "pytest" in sys.modules else []))
    return context


@contextlib.contextmanager
def _running_rank(launch: Launch, index: int) -> Iterator[Rank]:
    context = _process_context()
    ours, theirs = context.Pipe()
    with ours:
        with theirs, _output_streams() as streams:
            process = context.Process(target=run_rank, args=(launch, index, theirs, streams), name=f"rank-{index}")
            process.start()
        try:
            yield Rank(index, process, ours, launch.stack_file(index))
        finally:
            if process.is_alive():
                process.kill()
            process.join()
            process.close()


@contextlib.contextmanager
def _output_streams() -> Iterator[dict[int, Connection]]:
    """Today's stdout and stderr: the fork server's are those of the first launch, which pytest may have closed."""
    descriptors = () if sys.platform == "win32" else (1, 2)
    with contextlib.ExitStack() as streams:
        yield {number: streams.enter_context(Connection(os.dup(number), readable=False)) for number in descriptors}


def _dismiss(ranks: list[Rank]) -> None:
    for rank in ranks:
        with contextlib.suppress(ConnectionError):
            rank.connection.send(None)
    for rank in ranks:
        rank.process.join(_SECONDS_TO_EXIT)
