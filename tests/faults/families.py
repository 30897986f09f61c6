"""The strategies that every fault is tried on. To add one, add a line."""

import itertools
import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest

from lightning_zero import BaguaStrategy, MoEStrategy, ZeroStrategy
from lightning_zero.moe import MoE
from tests.models import TINY_BUCKET_MB, WIDTH, Layer, Net

ALL_FAULTS = os.environ.get("ALL_FAULTS") == "1"  # `make faults`


class Family(NamedTuple):
    strategy: Callable
    net: Callable = Net
    size: int = 2  # the fewest ranks on which it does what it is for
    peers: int = 1  # ranks that share a batch
    tolerance: float = 1e-5  # from plain torch's weights
    resumes_exactly: bool = True  # to the bit; otherwise within `tolerance`
    has_whole_weights: bool = True
    writer: int = 0  # a rank that writes in a save; unless it is 0, the hosts must share a disk


class ExpertLayer(Layer):
    def __init__(self):
        super().__init__()
        self.linear = MoE(WIDTH, 5, num_experts=4)


def zero(stage, strategy=ZeroStrategy, **arguments):
    return partial(strategy, stage, bucket_size_mb=TINY_BUCKET_MB, **arguments)


SPLIT = {"tensor_parallel_size": 2, "tensor_parallel_plan": {"layers.*.linear": "colwise_gather_output"}}

FAMILIES = {
    "zero1": Family(zero(1)),
    "zero2": Family(zero(2)),
    "zero3": Family(zero(3), has_whole_weights=False),
    "moe_ep": Family(zero(2, MoEStrategy), partial(Net, ExpertLayer, 2), has_whole_weights=False),
    "tensor": Family(zero(2, **SPLIT), peers=2, has_whole_weights=False),
    "bagua": Family(BaguaStrategy),
    "shard_size": Family(zero(2, shard_size=2), size=4),
    "int8": Family(zero(2, compression="int8"), tolerance=2e-2, resumes_exactly=False),
    "sharded": Family(zero(3, checkpoint_format="sharded"), has_whole_weights=False, writer=1),
}


def sampled(cases, sample):
    """All cases under `make faults`, and otherwise the sample."""
    return list(dict.fromkeys([*sample, *(cases if ALL_FAULTS else ())]))


def dealt(cases, each=2):
    """A few of the cases for each family, in turn: the whole product would take too long."""
    deck = itertools.cycle(cases)
    return [(family, *next(deck)) for family in FAMILIES for _ in range(each)]


exhaustive = pytest.mark.skipif(not ALL_FAULTS, reason="`make faults` runs it")
