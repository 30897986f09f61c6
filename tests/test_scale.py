"""What a rank does must not grow with the number of ranks. These tests count, and measure no time."""

import gc
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_zero import Topology, parallelize, shard
from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.mesh import Partition, new_group_of_all
from lightning_zero.core.layout import LARGE_BYTES
from lightning_zero.testing import mock_backend
from tests.counting import counted

FEW, MANY = 8, 1024
WIDTH = 384
assert WIDTH**2 * torch.bfloat16.itemsize > LARGE_BYTES  # stage 3 merges smaller units
SLACK = 100  # padding differs between the two sizes. A loop over the ranks, or over the hosts, adds hundreds.

MODES = {
    "zero1": {"stage": 1},
    "zero2": {"stage": 2},
    "zero3": {"stage": 3},
    "int8-zero1": {"stage": 1, "compression": "int8"},
    "int8-zero2": {"stage": 2, "compression": "int8"},
    "hybrid-zero1": {"stage": 1, "shard_size": 4},
    "hybrid-zero2": {"stage": 2, "shard_size": 4},
    "hybrid-zero3": {"stage": 3, "shard_size": 4},
    "hybrid-int8-zero3": {"stage": 3, "shard_size": 4, "compression": "int8"},
    "masters-zero2": {"stage": 2, "master_weights": True},
    "masters-zero3": {"stage": 3, "master_weights": True},
    "autocast-zero3": {"stage": 3},
    "adafactor-zero2": {"stage": 2},  # it needs whole tensors, so the shards are uneven
    "adafactor-int8-zero2": {"stage": 2, "compression": "int8"},
}


def trained(mode, tensor_parallel_size=1):
    """Shard a model and train it for a few steps. Return a function that makes one more."""
    dtype = torch.bfloat16 if mode.startswith("masters") else torch.float32
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, dtype=dtype) for _ in range(3)))
    if tensor_parallel_size > 1:
        parallelize(model, Topology(tensor_parallel_size), tensor_parallel_plan={"0": "colwise", "1": "rowwise"})
    optimizer = (torch.optim.Adafactor if mode.startswith("adafactor") else torch.optim.AdamW)(model.parameters())
    shard(model, optimizer, **MODES[mode], units=nn.Linear if mode.endswith("zero3") else None)

    def step():
        with torch.autocast("cpu", torch.bfloat16, enabled=mode.startswith("autocast")):
            loss = model(torch.ones(2, WIDTH, dtype=dtype)).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    return step


def work_of_a_step(mode, world_size):
    with mock_backend(world_size=world_size, rank=1):
        step = trained(mode)
        with counted() as work:
            step()
    return work


@pytest.mark.parametrize("mode", MODES)
def test_a_step_does_not_grow_with_the_world(mode):
    for few, many in zip(work_of_a_step(mode, FEW), work_of_a_step(mode, MANY), strict=True):
        assert few.total() > 10 * SLACK
        assert many.total() <= few.total() + SLACK, (many - few).most_common(5)


@contextmanager
def new_groups(world_size):
    """Yield the ranks of each group that is created, as rank 0 sees them."""
    created, new_group = [], dist.new_group

    def note(ranks=None, *args, **kwargs):
        created.append(tuple(range(world_size) if ranks is None else ranks))
        return new_group(ranks, *args, **kwargs)

    with (
        mock_backend(world_size=world_size),
        mock.patch.object(dist, "new_group", note),
        mock.patch.object(dist.distributed_c10d, "new_group", note),
    ):
        yield created


@pytest.mark.parametrize("mode", ["zero1", "zero2", "zero3", "int8-zero2"])
def test_one_rank_creates_no_group(mode):
    with new_groups(1) as created:
        trained(mode)
    assert created == []


@pytest.mark.parametrize("world_size", [FEW, MANY])
@pytest.mark.parametrize("mode", ["zero1", "zero2", "zero3", "hybrid-zero2", "hybrid-int8-zero3"])
def test_each_set_of_ranks_gets_one_group(mode, world_size):
    """Stage 3 has a second of all ranks, for the small all-reduces that must not queue behind its buckets."""
    with new_groups(world_size) as created:
        trained(mode)
    expected = {tuple(range(world_size)): 1 + mode.endswith("zero3")}
    if mode.startswith("hybrid"):
        expected |= {(0, 1, 2, 3): 1, tuple(range(0, world_size, 4)): 1}
    assert Counter(created) == expected


@pytest.mark.parametrize("mode", ["zero2", "hybrid-zero2"])
def test_tensor_parallelism_creates_as_many_groups_in_any_world(mode):
    counts = []
    for world_size in (FEW, MANY):
        with new_groups(world_size) as created:
            trained(mode, tensor_parallel_size=2)
        counts.append(sorted(Counter(created).values()))
    assert counts[0] == counts[1]


def test_a_later_model_reuses_the_groups():
    with new_groups(MANY) as created:
        trained("hybrid-zero3")
        created.clear()
        gc.collect()
        trained("hybrid-zero3")
    assert created == []


def test_a_group_of_one_rank_gets_no_communicator():
    """With a bound device, torch would connect a new group at once."""
    bound = []
    with mock_backend(world_size=FEW), mock.patch.object(dist, "new_group") as new_group:
        dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
        new_group.side_effect = lambda *_: bound.append(dist.group.WORLD.bound_device_id is not None)
        for size in (1, 2):
            Partition.by(FEW, lambda rank, size=size: rank // size).new_group(timedelta(seconds=1))
        dist.group.WORLD.bound_device_id = None
    assert bound == [False, True]


def test_an_urgent_group_asks_nccl_for_a_priority_stream():
    with (
        mock_backend(world_size=FEW),
        mock.patch.object(dist, "get_backend", return_value="nccl"),
        mock.patch.object(dist, "ProcessGroupNCCL", mock.Mock(Options=dict), create=True),
        mock.patch.object(dist, "new_group") as new_group,
    ):
        new_group_of_all(timedelta(seconds=1), urgent_on=torch.device("cuda", 0))
    assert new_group.call_args.kwargs["pg_options"] == {"is_high_priority_stream": True}


def test_a_swap_involves_only_the_partners():
    with mock_backend(world_size=MANY, rank=1) as record:
        collectives = Collectives(dist.group.WORLD, torch.device("cpu"))
        collectives.swap(torch.ones(5), [0, 2], torch.empty(2, 5)).wait()
        assert sorted(record.names) == ["recv", "recv", "send", "send"]
        with counted() as (_, near):
            collectives.swap(torch.ones(5), [0], torch.empty(1, 5)).wait()
        with counted() as (_, far):
            collectives.swap(torch.ones(5), [MANY - 1], torch.empty(1, 5)).wait()
    assert far.total() <= near.total() + SLACK
