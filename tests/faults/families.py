"""The strategies that every fault is tried on. To add one, add a line."""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest

from lightning_zero import ZeroStrategy
from tests.models import TINY_BUCKET_MB, Net

ALL_FAULTS = os.environ.get("ALL_FAULTS") == "1"  # `make faults`


class Family(NamedTuple):
    strategy: Callable
    net: Callable = Net
    tolerance: float = 1e-5  # of the difference from DDP's weights; a resumed run must have none from its own
    has_whole_weights: bool = True


def zero(stage, **arguments):
    return partial(ZeroStrategy, stage, bucket_size_mb=TINY_BUCKET_MB, **arguments)


FAMILIES = {
    "zero1": Family(zero(1)),
    "zero2": Family(zero(2)),
    "zero3": Family(zero(3), has_whole_weights=False),
}


def sampled(cases, sample):
    """All cases under `make faults`, and otherwise the sample."""
    assert set(sample) <= set(cases)
    return list(cases if ALL_FAULTS else sample)


slow = pytest.mark.skipif(not ALL_FAULTS, reason="`make faults` runs it")
