import contextlib
import os
from unittest import mock

import pytest
import torch.distributed as dist
from pytorch_lightning.utilities import rank_zero_only

pytest_plugins = ["lightning_zero.testing.plugin", "pytester"]


def pytest_addoption(parser):
    parser.addoption("--only-gpu-tests", action="store_true", help="run only the tests behind RunIf(min_gpus=...)")


def pytest_configure():
    """Gloo's thread spins for a whole time slice if it preempts a rank that holds its lock. Batch threads never
    preempt, which makes a small collective several times quicker where ranks outnumber cores. Children inherit it."""
    with contextlib.suppress(AttributeError, OSError):  # Linux only
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_modifyitems(config, items):
    if config.getoption("only_gpu_tests"):
        items[:] = [item for item in items if any(mark.kwargs.get("min_gpus") for mark in item.iter_markers("skipif"))]


@pytest.fixture(autouse=True)
def restore_process_state():
    """A Trainer leaves its seed, rank and process group behind, where the next test would find them."""
    had_process_group = dist.is_initialized()
    with mock.patch.dict(os.environ), mock.patch.object(rank_zero_only, "rank", rank_zero_only.rank):
        yield
    if dist.is_initialized() and not had_process_group:
        dist.destroy_process_group()
