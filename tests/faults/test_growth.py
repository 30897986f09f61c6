"""Nothing piles up in a long run, or over many runs in one process."""

import gc
import itertools
import os
import sys
import time
from collections import Counter
from functools import partial

import psutil
import pytest
import torch
from pytorch_lightning import Callback

from lightning_zero import _private_torch
from tests.faults.families import ALL_FAULTS, FAMILIES, sampled
from tests.faults.program import BATCHES, Program

pytestmark = pytest.mark.slow

STEPS, FITS = (2000, 50) if ALL_FAULTS else (200, 12)
WARM_FITS = 6
# What may come on top once caches are warm. One object a step, or a fit, would exceed it in the full run.
SLACK = {"objects": 30, "Python blocks": 500, "resident KiB": 1024, "tensors": 0, "threads": 0, "files": 0, "groups": 0}


def census():
    """The least of a few looks: a call to the store, or a finished collective, holds on to things for a moment."""
    gc.collect()
    looks = [look() for _ in range(3)]
    return {name: min(each[name] for each in looks) for name in SLACK}


def look():
    time.sleep(0.05)
    sys._clear_type_cache()  # it keeps up to a few thousand attribute names alive
    objects, process = gc.get_objects(), psutil.Process()
    return {
        "objects": len(objects),
        "Python blocks": sys.getallocatedblocks(),
        "resident KiB": process.memory_info().rss // 1024,
        "tensors": sum(count for kind, count in Counter(map(type, objects)).items() if issubclass(kind, torch.Tensor)),
        "threads": process.num_threads(),
        "files": process.num_fds(),
        "groups": len(_private_torch.process_groups()),
    }


def assert_no_growth(what, early, late):
    growth = {name: late[name] - early[name] for name in SLACK}
    print(f"Growth {what}: {growth}")
    assert all(growth[name] <= most for name, most in SLACK.items()), (what, early, late)


class Censuses(Callback):
    def __init__(self):
        self.taken = []

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step in (STEPS // 10, STEPS // 5, STEPS):  # the first warms the census itself up
            self.taken.append(census())


def long_run(family):
    """With ten saves."""
    program = Program(family, save_every=STEPS // BATCHES // 10, trainer={"max_epochs": STEPS // BATCHES})
    program.become_rank()
    trainer, module = program.build()
    trainer.callbacks.append(censuses := Censuses())
    trainer.fit(module)
    assert_no_growth(f"over {STEPS} steps", *censuses.taken[1:])


def many_fits(family):
    """Each with a new Trainer and module, which resume and save."""
    taken = []
    for fit in range(1, FITS + 1):
        Program(family, trainer={"max_epochs": fit, "limit_train_batches": 2})()
        gc.collect()  # a Trainer is a cycle, and the heap does not shrink after several have piled up
        if fit in (1, WARM_FITS, FITS):
            taken.append(census())
    assert_no_growth(f"over {FITS} fits", *taken[1:])


def without_flight_recorder(run, family):
    """torch keeps the stacks of its last 2,000 collectives: a few MB that take long to fill, under DDP too."""
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    run(family)


RUNS = list(itertools.product(FAMILIES, (long_run, many_fits)))


@pytest.mark.parametrize(("family", "run"), sampled(RUNS, [("zero2", long_run), ("zero3", many_fits)]))
def test_no_growth(family, run, cluster):
    for rank in cluster.run(partial(without_flight_recorder, run, family)):
        print(*(line for line in rank.output.splitlines() if line.startswith("Growth")))
