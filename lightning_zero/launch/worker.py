"""What runs in a rank's process: it receives calls from the parent, runs them, and sends back how each one ended."""

import contextlib
import faulthandler
import importlib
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
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from pytorch_lightning.utilities import rank_zero_only

from lightning_zero.comm.loopback import LOOPBACK, gpu_of, rank_environment
from lightning_zero.strategies.shared_gpu import let_trainers_share_gpus

Report = Callable[[Any], None]

# Lightning uses SIGUSR1 on SLURM. Windows has neither signal.
DUMP_STACK_SIGNAL: int | None = getattr(signal, "SIGUSR2", None)
STARTED = "started"  # a rank's first message, which shows that its imports succeeded


class World(NamedTuple):
    """What all ranks of one launch have in common."""

    size: int
    port: int
    backend: str | None = None  # None if the job creates the process group itself
    store_path: str = ""


class Call(NamedTuple):
    pickled_function_and_args: bytes
    environment: dict[str, str]
    working_directory: str


class Progress(NamedTuple):
    pickled_value: bytes


class Returned(NamedTuple):
    pickled_value: bytes


class Raised(NamedTuple):
    time: float
    traceback: str


def serve(world: World, rank: int, parent: Connection, files: list[Connection]) -> None:
    """A rank's main function. `files` holds the descriptors of its stdout, stderr and log, except on Windows."""
    if files:
        stdout, stderr, log = files
        os.dup2(stdout.fileno(), 1)
        os.dup2(stderr.fileno(), 2)
        faulthandler.enable(log)
        if DUMP_STACK_SIGNAL is not None:
            faulthandler.register(DUMP_STACK_SIGNAL, log)
    threading.Thread(target=_exit_with_parent, name="parent-watchdog", daemon=True).start()
    # A rank stays alive after a call, even a failed one: exiting would close connections that its peers still use.
    with contextlib.suppress(EOFError, ConnectionError):
        parent.send(STARTED)
        while (call := parent.recv()) is not None:
            outcome = _run(world, rank, call, parent)
            sys.stdout.flush()
            sys.stderr.flush()
            parent.send(outcome)
        if dist.is_initialized():
            dist.destroy_process_group()


def _exit_with_parent() -> None:
    """If the parent is killed it cannot end the ranks, and one that waits in a collective would stay for ever."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _run(world: World, rank: int, call: Call, parent: Connection) -> Returned | Raised:
    try:
        # DataLoader workers should start by the platform's default method, not by the one that started this rank.
        multiprocessing.set_start_method(None, force=True)
        if world.backend is None:
            job, _ = pickle.loads(call.pickled_function_and_args)
            result = job(lambda value: parent.send(Progress(dumps(value, "the progress report"))))
        else:
            _reset_process(world, rank, call)
            function, args = pickle.loads(call.pickled_function_and_args)
            if not dist.is_initialized():
                _join_process_group(world, rank)
            result = call_on_rank(function, args, rank)
        return Returned(dumps(result, "the return value"))
    except BaseException:  # pytest's failures and SystemExit are not Exceptions
        return Raised(time.monotonic(), traceback.format_exc())


def _reset_process(world: World, rank: int, call: Call) -> None:
    # A forked rank inherits the fork server's environment, which is that of the first launch and may be stale.
    os.environ.clear()
    os.environ.update(rank_environment(call.environment, rank, world.size), OMP_NUM_THREADS="1")
    os.chdir(call.working_directory)
    become_rank(rank, world.size, world.port)
    torch.set_num_threads(1)
    # Forked ranks would all draw the same random numbers, which would hide a missing broadcast.
    torch.manual_seed(rank)
    np.random.seed(rank)
    random.seed(rank)


def _join_process_group(world: World, rank: int) -> None:
    device = None
    if world.backend == "nccl":
        device = gpu_of(rank)
        torch.cuda.set_device(device)
        let_trainers_share_gpus(world.size)
    # The rendezvous uses a file because a concurrent launch could take our port first.
    store = dist.FileStore(world.store_path, world.size)
    dist.init_process_group(world.backend, store=store, rank=rank, world_size=world.size, device_id=device)


def rendezvous_variables(rank: int, world_size: int, port: int) -> dict[str, str]:
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
    }


def become_rank(rank: int, world_size: int, port: int) -> None:
    """Set the variables that torchrun sets on a single node, so that a Trainer starts no processes of its own."""
    os.environ.update(rendezvous_variables(rank, world_size, port))
    os.environ.update(LOCAL_WORLD_SIZE=str(world_size), GROUP_RANK="0", TORCHELASTIC_RUN_ID="lightning_zero.testing")
    # Lightning cached the rank at import. `pytorch_lightning` and `lightning.pytorch` share this attribute.
    rank_zero_only.rank = rank  # type: ignore[attr-defined]


def call_on_rank(function: Callable[..., Any], args: tuple[Any, ...], rank: int) -> Any:
    """Pass the rank first if `function` requires more positional arguments than `args` has."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # some built-in functions have no signature
        parameters = []
    required = sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) and p.default is p.empty for p in parameters)
    return function(rank, *args) if required > len(args) else function(*args)


def dumps(value: Any, description: str) -> bytes:
    """Pickle tensors by value. multiprocessing would put them in shared memory, which is lost when the sender exits."""
    try:
        pickler = importlib.import_module("cloudpickle")
        advice = ""
    except ImportError:
        pickler = pickle
        advice = " Define functions and classes at the top level of a module, or `pip install cloudpickle`."
    try:
        return pickler.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"Cannot send {description} to another process: {error}.{advice}") from error
