import dataclasses

import pytest
import torch
from torch import nn

from lightning_zero import no_sync, shard
from lightning_zero.core.engine import engines
from lightning_zero.core.footprint import ModelState, RunConfig, format_bytes, sharded_footprint, state_tensors_of
from lightning_zero.core.layout import BucketEntry, Sharding, TensorLayout, plan_buckets
from lightning_zero.strategies.report import describe, memory_of
from lightning_zero.testing import RunIf, mock_backend

WIDTH, LAYERS, RANKS = 64, 4, 4
WHOLE = LAYERS * WIDTH * WIDTH * 4
SHARE = WHOLE // RANKS


def sharded(stage, optimizer=torch.optim.Adam, frozen=0, **arguments):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    model[:frozen].requires_grad_(False)
    return shard(model, optimizer(model.parameters()), stage, **arguments)


@pytest.mark.parametrize(
    ("stage", "whole", "accumulation", "parameters", "gradients", "times_ddp"),
    [
        (1, False, 1, WHOLE, SHARE, 1),
        (1, True, 1, WHOLE, WHOLE, 1.5),
        (1, False, 3, WHOLE, WHOLE + SHARE, 1),
        (2, False, 3, WHOLE, SHARE, 2),
        (2, True, 3, WHOLE, WHOLE, 1.5),
        (3, False, 1, SHARE, SHARE, 1.5),
        (3, False, 3, SHARE, SHARE, 4.5),
    ],
)
def test_stages(stage, whole, accumulation, parameters, gradients, times_ddp):
    with mock_backend(RANKS):
        model, _ = sharded(stage, full_gradients=whole)
        memory = memory_of(engines[model], accumulation)
    assert dataclasses.astuple(memory.ddp)[:4] == (WHOLE, WHOLE, 2 * WHOLE, 2 * (WHOLE - SHARE))
    assert dataclasses.astuple(memory.sharded)[:4] == (parameters, gradients, 2 * SHARE, times_ddp * memory.ddp.traffic)


@pytest.mark.parametrize("option", [{"reshard_after_forward": False}, {"gather_dtype": "bfloat16"}])
def test_half_the_gathers_bring_stage_3_to_ddps_traffic(option):
    with mock_backend(RANKS):
        model, _ = sharded(3, full_gradients=False, **option)
        memory = memory_of(engines[model], 1)
    assert memory.sharded.traffic == memory.ddp.traffic


@pytest.mark.parametrize("compression", [None, "int8"])
@pytest.mark.parametrize("shard_size", [None, 2])
@pytest.mark.parametrize(("stage", "whole"), [(1, False), (1, True), (2, False)])
def test_traffic_is_what_the_collectives_carry(stage, whole, shard_size, compression):
    with mock_backend(RANKS) as record:
        model, optimizer = sharded(stage, full_gradients=whole, shard_size=shard_size, compression=compression)
        for _ in range(2):  # the first step also lays the buckets out again
            record.clear()
            with no_sync(model):
                model(torch.ones(WIDTH)).sum().backward()
            model(torch.ones(WIDTH)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        predicted = memory_of(engines[model], 2).sharded.traffic
    large = [each for each in record.collectives if each.numel >= WIDTH * WIDTH]
    carried = sum(each.numel * each.dtype.itemsize * (2 if each.name == "all_reduce" else 1) for each in large)
    size = shard_size or RANKS  # of every group
    assert predicted == carried * (size - 1) // size


@pytest.mark.parametrize(
    ("arguments", "gradients", "state", "link_traffic", "line"),
    [
        ({"compression": "int8"}, SHARE + WHOLE // 2, 4 * SHARE, None, "a rank sends 49.9 kB (DDP: 98.3 kB)."),
        ({"shard_size": 2}, WHOLE // 2, WHOLE, WHOLE // 2, "of which 32.8 kB go to other hosts."),
        ({"shard_size": 2, "compression": "int8"}, 3 * SHARE, WHOLE, 8320, "8.3 kB go to other hosts, as int8"),
        ({"shard_size": 4, "compression": "int8"}, SHARE, 2 * SHARE, 0, "nothing is compressed"),
    ],
)
def test_slow_networks(arguments, gradients, state, link_traffic, line):
    with mock_backend(RANKS):
        model, _ = sharded(2, **arguments)
        ours, lines = memory_of(engines[model], 3).sharded, describe(engines[model], None, 3)
    assert (ours.gradients, ours.optimizer_state, ours.link_traffic) == (gradients, state, link_traffic)
    assert line in lines[1]


@pytest.mark.parametrize(("stage", "parameters"), [(2, WHOLE), (3, SHARE)])
def test_frozen_parameters_have_no_gradients_or_state(stage, parameters):
    with mock_backend(RANKS):
        model, _ = sharded(stage, frozen=LAYERS // 2)
        memory = memory_of(engines[model], 1)
    assert dataclasses.astuple(memory.sharded)[:3] == (parameters, SHARE // 2, SHARE)
    assert dataclasses.astuple(memory.ddp)[:3] == (WHOLE, WHOLE // 2, WHOLE)


def test_a_global_optimizer_saves_nothing():
    with mock_backend(RANKS):
        model, _ = sharded(2, optimizer_kind="global")
        memory = memory_of(engines[model], 4)
    assert memory.sharded == memory.ddp


def test_the_largest_rank_counts():
    sizes = {torch.float32: 100, torch.float16: 190}  # the second owner has fewer bytes of weights, but more state
    members = [
        BucketEntry(key, TensorLayout((size,), (1,), dtype), Sharding.OWNED, (0,))
        for key, (dtype, size) in enumerate(sizes.items())
    ]
    model = ModelState(plan_buckets(members, 2**20, 0, 2), 780, {0: 1, 1: 1}, master_weights=True)
    assert dataclasses.astuple(sharded_footprint(model, RunConfig(2, 2)))[:3] == (780, 380, 190 * 8)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, {}) for name in ("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam")),
        pytest.param("Muon", {}, marks=RunIf(min_torch="2.9")),
        *((name, {}) for name in ("RAdam", "RMSprop", "Rprop", "SGD")),
        ("AdamW", {"amsgrad": True}),
        ("SGD", {"momentum": 0.9}),
        ("RMSprop", {"momentum": 0.9, "centered": True}),
    ],
)
def test_state_sizes_are_torchs(name, arguments):
    parameter = nn.Parameter(torch.ones(3, 5))
    parameter.grad = torch.ones(3, 5)
    optimizer = getattr(torch.optim, name)([parameter], **arguments)
    predicted = state_tensors_of(optimizer)
    optimizer.step()
    kept = [value for value in optimizer.state[parameter].values() if value.shape == parameter.shape]
    assert predicted == {id(parameter): len(kept)}


def test_unknown_state_is_not_guessed():
    class Adam(torch.optim.Adam):
        def step(self, closure=None):
            return super().step(closure)

    with mock_backend(RANKS):
        model, _ = sharded(2, Adam, optimizer_kind="elementwise")
        memory, lines = memory_of(engines[model], 1), describe(engines[model], None, 1)
    assert (memory.sharded.optimizer_state, memory.sharded.total, memory.ddp.total) == (None, None, None)
    assert "The size of the state of Adam is unknown." in lines[-1]


def test_the_report_disturbs_nothing():
    with mock_backend(RANKS) as record:
        model, optimizer = sharded(3)
        record.clear()
        random_state = torch.get_rng_state()
        report = " ".join(" ".join(describe(engines[model], None, 2)).split())
        assert not record.collectives
    assert torch.equal(random_state, torch.get_rng_state())
    assert not dict.keys(optimizer.state)
    assert "sends 3 times DDP's bytes" in report
    assert "parameters 16.4 kB DDP: 65.5 kB" in report
    assert "optimizer state 32.8 kB DDP: 131.1 kB" in report


def test_the_report_says_what_is_offloaded():
    with mock_backend(RANKS):
        model, _ = sharded(3, offload_optimizer=True)
        report = " ".join(describe(engines[model], None, 1))
    assert "Gradient shards and optimizer state are offloaded to the host." in report
    assert "moves 49.2 kB, and leaves 16.4 kB on the device" in report


def test_format_bytes():
    assert list(map(format_bytes, [0, 999, 1500, 31_406_250_000])) == ["0 B", "999 B", "1.5 kB", "31.4 GB"]
