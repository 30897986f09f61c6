import contextlib
import os
import sys
import tempfile
import time
from unittest import mock

import pytest
import torch.distributed as dist
from pytorch_lightning.utilities import rank_zero_only

from tests import ranks
from tests.models import DISK

pytest_plugins = ["lightning_zero.testing.plugin", "pytester"]


def pytest_addoption(parser):
    parser.addoption("--device", choices=ranks.BACKENDS, help="run only the tests that take a device, on this one")
    parser.addoption("--time-limit", type=float, metavar="SECONDS", help="end the ranks and the run after so long")


def pytest_configure(config):
    if (seconds := config.getoption("time_limit")) is not None:
        ranks.deadline = time.monotonic() + seconds
    # Gloo's thread spins for a whole time slice if it preempts a rank that holds its lock. Batch threads never
    # preempt, which makes a small collective several times quicker where ranks outnumber cores. Children inherit it.
    with contextlib.suppress(AttributeError, OSError):  # Linux only
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_modifyitems(config, items):
    if device := config.getoption("device"):
        chosen = [item for item in items if parameter_of(item, "device") == device]
        items[:] = sorted(chosen, key=lambda item: parameter_of(item, "world_size") not in (None, 2))  # fewer launches


def parameter_of(item, name):
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


def pytest_runtest_teardown(item, nextitem):
    if nextitem is not None and time.monotonic() > ranks.deadline:
        unrun = len(item.session.items) - item.session.items.index(nextitem)
        item.session.shouldfail = f"The time is up, and {unrun} tests have not run."


def pytest_sessionfinish():
    ranks.dismiss_ranks()


@pytest.fixture(params=["cpu", ranks.CUDA])
def device(request):
    """Pass it to `on_ranks`. The helpers in `tests.models` then follow the ranks' backend."""
    return request.param


@pytest.fixture
def disk():
    if sys.platform != "linux":
        pytest.skip("offload to a folder needs Linux")
    with tempfile.TemporaryDirectory(dir=DISK) as folder:
        yield folder


@pytest.fixture(autouse=True)
def restore_process_state():
    """A Trainer leaves its seed, rank and process group behind, where the next test would find them."""
    had_process_group = dist.is_initialized()
    with mock.patch.dict(os.environ), mock.patch.object(rank_zero_only, "rank", rank_zero_only.rank):
        yield
    if dist.is_initialized() and not had_process_group:
        dist.destroy_process_group()
