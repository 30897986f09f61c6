"""The life of one process that ``spawn`` starts."""

import contextlib
import faulthandler
import inspect
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from lightning_zero.comm.loopback import gpu_of, rank_environment
from lightning_zero.strategies.shared_gpu import let_trainers_share_gpus
from lightning_zero.testing._environment import become_rank
from lightning_zero.testing._pickling import dumps

# Not SIGUSR1, which Lightning takes on SLURM. Windows has neither.
DUMP_STACK_SIGNAL: int | None = getattr(signal, "SIGUSR2", None)


@dataclass(frozen=True)
class Launch:
    """What all ranks of one launch have in common."""

    world_size: int
    backend: str
    port: int
    folder: Path

    def stack_file(self, rank: int) -> Path:
        return self.folder / f"stack-{rank}.txt"


class Call(NamedTuple):
    """What every rank is to run next, and the caller's surroundings."""

    pickled_call: bytes
    environment: dict[str, str]
    working_directory: str


class Returned(NamedTuple):
    pickled_value: bytes


class Raised(NamedTuple):
    time: float
    traceback: str


def run_rank(launch: Launch, rank: int, parent: Connection, output_streams: dict[int, Connection]) -> None:
    for descriptor, stream in output_streams.items():
        os.dup2(stream.fileno(), descriptor)
    _record_stacks_in(launch.stack_file(rank))
    threading.Thread(target=_exit_with_parent, name="exit-with-parent", daemon=True).start()
    # A rank stays until it is dismissed: leaving early would close connections that others may still be reading from.
    with contextlib.suppress(EOFError):
        while (call := parent.recv()) is not None:
            outcome = _outcome(launch, rank, call)
            sys.stdout.flush()
            sys.stderr.flush()
            parent.send(outcome)
        if dist.is_initialized():
            dist.destroy_process_group()


def _outcome(launch: Launch, rank: int, call: Call) -> Returned | Raised:
    try:
        _set_up_process(launch, rank, call)
        function, args = pickle.loads(call.pickled_call)
        if not dist.is_initialized():
            _join_process_group(launch, rank)
        return Returned(dumps(call_on_rank(function, args, rank), "the return value"))
    except BaseException:  # pytest's failures and SystemExit are not Exceptions
        return Raised(time.monotonic(), traceback.format_exc())


def _set_up_process(launch: Launch, rank: int, call: Call) -> None:
    # The fork server's environment dates from the first launch.
    os.environ.clear()
    os.environ.update(rank_environment(call.environment, rank, launch.world_size), OMP_NUM_THREADS="1")
    os.chdir(call.working_directory)
    become_rank(rank, launch.world_size, launch.port)
    torch.set_num_threads(1)
    # DataLoader workers start as they would under torchrun, not by the method that started this process.
    multiprocessing.set_start_method(None, force=True)
    # Forked ranks would draw equal numbers, which hides a missing broadcast.
    torch.manual_seed(rank)
    np.random.seed(rank)
    random.seed(rank)


def _join_process_group(launch: Launch, rank: int) -> None:
    device = None
    if launch.backend == "nccl":
        device = gpu_of(rank)
        torch.cuda.set_device(device)
        let_trainers_share_gpus(launch.world_size)
    # A file, unlike a port, cannot be taken by a launch that runs beside this one.
    store = dist.FileStore(str(launch.folder / "store"), launch.world_size)
    dist.init_process_group(launch.backend, store=store, rank=rank, world_size=launch.world_size, device_id=device)


def call_on_rank(function: Callable[..., Any], args: tuple[Any, ...], rank: int) -> Any:
    return function(rank, *args) if _wants_rank(function, args) else function(*args)


def _wants_rank(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-in functions have no signature
        return False
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return sum(p.kind in positional and p.default is p.empty for p in parameters) > len(args)


def _record_stacks_in(path: Path) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(descriptor)
    if DUMP_STACK_SIGNAL is not None:
        faulthandler.register(DUMP_STACK_SIGNAL, descriptor)


def _exit_with_parent() -> None:
    """A rank that is stuck in a collective must not outlive a killed test run."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
