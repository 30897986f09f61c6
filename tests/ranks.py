"""Ranks that serve one test after another, on the CPU or on NCCL.

Use `spawn` instead for a test that leaves its ranks unusable, as a timeout does, or that changes them for good.
"""

import gc
import logging
import math
import multiprocessing.forkserver
import os
import sys
import time
import uuid
import warnings
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist

from lightning_zero._private_torch import default_store, process_groups
from lightning_zero.launch import PRELOADED_MODULES, Ranks, call_on_rank
from lightning_zero.testing import RunIf

BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
CUDA = pytest.param("cuda", marks=RunIf(nccl=True))
only_on_gpu = pytest.mark.parametrize("device", [CUDA])

MOST_THREADS = 60  # beyond that, fresh ranks are cheaper

deadline = math.inf  # set by `--time-limit`, so that a hang still ends with every rank's stack
_running = {}


def on_ranks(function, world_size=2, *, args=(), device="cpu", timeout=180):
    """As `spawn`, in processes that earlier tests have warmed up."""
    preload_the_fork_server()
    key = world_size, BACKENDS[device]
    if key not in _running:
        if device == "cuda":  # idle ranks would keep their CUDA contexts and communicators
            dismiss_ranks()
        _running[key] = Ranks(*key)
    outcomes = _running[key].run(partial(leaving_no_trace, function, args), (), time_left(timeout))
    results, group_counts = zip(*outcomes, strict=True)
    if device == "cpu" and max(group_counts) > 1:
        threads = _running[key].run(renew_the_world, (str(uuid.uuid4()),), timeout)
        if max(threads) > MOST_THREADS:
            _running.pop(key).close()
    return list(results)


def time_left(timeout):
    return max(1, min(timeout, deadline - time.monotonic()))


def dismiss_ranks():
    while _running:
        _running.popitem()[1].close()


def leaving_no_trace(function, args, rank):
    try:
        with warnings.catch_warnings():
            return call_on_rank(function, args, rank), len(process_groups())
    finally:
        logging.disable(logging.NOTSET)
        gc.collect()  # a model that has not been collected still holds its process groups
        gc.collect()  # its engine becomes garbage only by the first collection
        gc.freeze()  # so that later collections skip what has been imported


def renew_the_world(name):
    """An idle gloo group wakes a hundred times a second, and tests leave many. They end with the default group.

    Those that an object still refers to live on, so return the number of threads.
    """
    store, rank, world_size = dist.PrefixStore(name, first_store()), dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    return len(os.listdir("/proc/self/task")) if sys.platform == "linux" else 0


first_store = cache(default_store)


@cache
def preload_the_fork_server():
    """Each rank would otherwise spend seconds on importing transformers. A missing package is passed over."""
    if sys.platform == "linux" and not torch.cuda.is_available():
        multiprocessing.set_forkserver_preload([*PRELOADED_MODULES, "pytest", "transformers.modeling_utils", "peft"])
        multiprocessing.forkserver.ensure_running()
