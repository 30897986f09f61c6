"""`compression="int8"`, against its rule played through in one process."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_zero import full_state_dict, no_sync, shard
from lightning_zero.errors import SetupError
from lightning_zero.testing import mock_backend
from tests.comm.rounding import rounded
from tests.models import (
    TINY_BUCKET_MB,
    Net,
    assert_same,
    batches,
    blunt_adam,
    loss_of,
    momentum_sgd,
    rank_device,
    unknown_sgd,
)
from tests.ranks import on_ranks

SIZES, STEPS, LEARNING_RATE = (400, 520, 296), 5, 0.25
TOTAL = sum(SIZES)


class Bowl(nn.Module):
    """Its gradient is its weights minus the target."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ParameterList(part.clone() for part in target(-1, 0).split(SIZES))

    def forward(self, target):
        return (self.flat() - target.to(self.parts[0].device)).square().sum() / 2

    def flat(self):
        return torch.cat(list(self.parts))


def target(step, rank):
    return torch.randn(TOTAL, generator=torch.Generator().manual_seed(100 + 10 * step + rank))


class Sender:
    def __init__(self, size):
        self.error = torch.zeros(size, dtype=torch.bfloat16)

    def send(self, values):
        limit = torch.cat([block.abs().max().expand(len(block)) for block in values.split(256)])
        wanted = values + self.error.float().clamp(-limit, limit)
        self.error = (wanted - rounded(wanted)).bfloat16()
        return rounded(wanted)


def mean_for_owners(senders, values):
    return sum(sender.send(own) for sender, own in zip(senders, values, strict=True)) / len(senders)


def mean_for_all(senders, values):
    """Rounded once more, and what that loses is the owner's to make up for."""
    mean = mean_for_owners(senders, values)
    lost, share = (mean - rounded(mean)).bfloat16(), -(-len(mean) // (256 * len(senders))) * 256
    for rank, sender in enumerate(senders):
        sender.error[rank * share : (rank + 1) * share] += len(senders) * lost[rank * share : (rank + 1) * share]
    return rounded(mean)


def simulate_one_level(average):
    weights, senders = target(-1, 0), [Sender(TOTAL), Sender(TOTAL)]
    exact = weights.clone()
    for step in range(STEPS):
        exact -= LEARNING_RATE * average(senders, [weights - target(step, rank) for rank in range(2)])
        weights = weights + torch.cat([rounded(change) for change in (exact - weights).chunk(2)])
    return weights, exact


def simulate_two_hosts():
    weights, senders = target(-1, 0), [[Sender(TOTAL // 2) for _host in range(2)] for _bucket_shard in range(2)]
    for step in range(STEPS):
        hosts = [sum((weights - target(step, 2 * host + rank)) / 2 for rank in range(2)) for host in range(2)]
        chunks = [mean_for_all(senders[chunk], [host.chunk(2)[chunk] for host in hosts]) for chunk in range(2)]
        weights = weights - LEARNING_RATE * torch.cat(chunks)
    return weights


def bowl(stage=2, **arguments):
    model = Bowl().to(rank_device())
    return shard(model, torch.optim.SGD(model.parameters(), LEARNING_RATE), stage, compression="int8", **arguments)


def descend(model, optimizer, steps=range(STEPS)):
    for step in steps:
        optimizer.zero_grad()
        model(target(step, dist.get_rank())).backward()
        optimizer.step()
    return torch.cat(list(full_state_dict(model).values()))


def extra(optimizer, name):
    return torch.cat(list(optimizer.state_dict()["lightning_zero"][name].values()))


def assert_replicas_identical(weights):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, weights)
    assert_same(everyones, [weights] * len(everyones), tolerance=0)


def follows_the_rule():
    for stage, whole in [(1, False), (1, True), (2, False)]:
        model, optimizer = bowl(stage, full_gradients=whole)
        weights = descend(model, optimizer)
        expected, exact = simulate_one_level(mean_for_all if whole else mean_for_owners)
        assert_same(weights, expected, 1e-6)
        assert_same(weights + extra(optimizer, "weight_errors"), exact, 1e-6)
        assert (weights - exact).abs().max() > 1e-4
        assert_replicas_identical(weights)


def hosts_follow_the_rule():
    for stage in (1, 2, 3):
        weights = descend(*bowl(stage, shard_size=2))
        assert_same(weights, simulate_two_hosts(), 1e-6)
        assert_replicas_identical(weights)


def nothing_is_lost(**arguments):
    """With a gradient that does not depend on the weights, what arrived and the saved errors add up to the truth."""
    size, state, weights = dist.get_world_size(), None, None
    for run in (range(2), range(2, STEPS)):
        model = Bowl()
        if weights is not None:
            model.load_state_dict(weights)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        shard(model, optimizer, compression="int8", **arguments)
        if state is not None:
            optimizer.load_state_dict(state)
        for step in run:
            optimizer.zero_grad()
            model.flat().dot(target(step, dist.get_rank())).backward()
            optimizer.step()
        state, weights = optimizer.state_dict(), full_state_dict(model)
    truth = target(-1, 0) - sum(target(step, rank) for step in range(STEPS) for rank in range(size)) / size
    reached = model.flat().detach() + (0 if "shard_size" in arguments else extra(optimizer, "weight_errors"))
    assert (reached - truth).abs().max() > 3e-3
    assert_same(reached - extra(optimizer, "gradient_errors"), truth, 3e-4)


def an_overflow_leaves_no_trace(**arguments):
    for fused in (False, True):
        model = Bowl()
        optimizer, scaler = torch.optim.SGD(model.parameters(), LEARNING_RATE, fused=fused), torch.GradScaler("cpu")
        shard(model, optimizer, compression="int8", **arguments)
        history, exact = [], []
        for step in range(3):
            aim = target(step, dist.get_rank())
            if step == 1 and dist.get_rank() == 1:
                aim[7] = torch.inf
            if step == 2:
                aim = model.flat().detach() - 1  # a gradient that rounds without any error
            optimizer.zero_grad()
            scaler.scale(model(aim)).backward()
            if step == 2:
                assert_same(
                    torch.stack([p.grad.norm() ** 2 for p in model.parameters()]) / 2**30, torch.tensor(SIZES) * 1.0
                )
            scaler.step(optimizer)
            scaler.update()
            history.append(model.flat().detach())
            exact.append(history[-1] + (0 if arguments else extra(optimizer, "weight_errors")))
        assert scaler.get_scale() == 2**15
        assert torch.equal(history[1], history[0])
        assert_same(exact[2], exact[0] - LEARNING_RATE)


def writes_count_and_frozen_weights_rest():
    model, optimizer = bowl()
    descend(model, optimizer, range(2))
    model.parts[0].requires_grad_(False)
    frozen = model.parts[0].clone()
    model.parts[1].data = torch.full((SIZES[1],), 50.0)
    descend(model, optimizer, [2])
    assert torch.equal(model.parts[0], frozen)
    assert 36 < model.parts[1].min() < model.parts[1].max() < 39


def an_infinite_weight_harms_no_other():
    model, optimizer = bowl()
    model.parts[0].data[3] = -torch.inf
    model.flat().sigmoid().sum().backward()
    optimizer.step()
    assert model.flat().isfinite().tolist() == [index != 3 for index in range(TOTAL)]


def masters_gather_small_updates():
    saved = None
    for _ in range(2):
        model = nn.Linear(40, 20, bias=False, dtype=torch.bfloat16)
        nn.init.ones_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), 2**-12)
        shard(model, optimizer, compression="int8", master_weights=True)
        if saved is not None:  # the optimizer first
            optimizer.load_state_dict(saved[0])
            model.load_state_dict(saved[1])
        for _ in range(20):
            optimizer.zero_grad()
            model.weight.sum().backward()
            optimizer.step()
        saved = optimizer.state_dict(), full_state_dict(model)
    assert_same(extra(optimizer, "master_weights"), torch.full((20, 40), 1 - 40 * 2**-12), 1e-6)
    assert_same(model.weight.float(), torch.full((20, 40), 1 - 40 * 2**-12), 2**-9)
    assert model.weight.max() < 1


def masters_survive_a_resume_without_compression(stage):
    """The saved weights lag behind their masters by more than rounding, which must not pass for a user's write."""

    def start(stage, saved=None, **arguments):
        model = Bowl().to(rank_device(), torch.bfloat16)
        optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
        shard(model, optimizer, stage, master_weights=True, bucket_size_mb=1e-3, **arguments)
        if saved is not None:
            optimizer.load_state_dict(saved[0])
            model.load_state_dict(saved[1])
        return model, optimizer

    model, optimizer = start(2, compression="int8")
    weights, masters = descend(model, optimizer), extra(optimizer, "master_weights")
    assert all(part.any() for part in (masters.bfloat16() != weights).split(SIZES))
    for _ in range(2):  # a checkpoint from before the first step is as good
        model, optimizer = start(stage, (optimizer.state_dict(), full_state_dict(model)))
        assert_same(extra(optimizer, "master_weights"), masters, 0)
        assert_same(descend(model, optimizer, []), weights, 0)

    model.parts[0].requires_grad_(False)
    model.load_state_dict({"parts.1": torch.full((SIZES[1],), 8.0)}, strict=False)
    model.forward = lambda _: model.flat().sum()
    stepped, frozen = descend(model, optimizer, [0]), SIZES[0]
    masters[frozen : frozen + SIZES[1]] = 8
    masters[frozen:] -= LEARNING_RATE
    assert_same(extra(optimizer, "master_weights"), masters, 0)
    assert_same(stepped, torch.cat([weights[:frozen], masters[frozen:].bfloat16()]), 0)
    assert_replicas_identical(stepped)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_masters_survive_a_resume_without_compression(stage, device):
    on_ranks(masters_survive_a_resume_without_compression, args=(stage,), device=device)


def train_net(build_optimizer, dtype=torch.float32, **arguments):
    torch.manual_seed(0)
    model = Net().to(rank_device(), dtype)
    optimizer = build_optimizer(model.parameters())
    shard(model, optimizer, bucket_size_mb=TINY_BUCKET_MB, **arguments)
    for index, (x, y) in enumerate(batches(6)):
        with no_sync(model) if index % 2 == 0 else nullcontext():
            loss_of(model, (x.to(dtype), y)).backward()
        if index % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return full_state_dict(model), optimizer


def stays_near_exact_training(**shared):
    cases = [
        (blunt_adam, {"stage": 1}),
        (momentum_sgd, {"stage": 2, "reduce_dtype": "float16"}),
        (momentum_sgd, {"dtype": torch.float64, "optimizer_kind": "global"}),
        (unknown_sgd, {"optimizer_kind": "tensorwise"}),
        (unknown_sgd, {"optimizer_kind": "tensorwise", "stage": 1}),
    ]
    for build_optimizer, arguments in cases:
        weights, optimizer = train_net(build_optimizer, compression="int8", **shared, **arguments)
        exact, plain = train_net(build_optimizer, **shared, **arguments)
        assert_same(weights, exact, 5e-3)
        assert not torch.equal(weights["first.weight"], exact["first.weight"])
        assert_replicas_identical(weights)
        plain.load_state_dict(state := optimizer.state_dict())  # a run without compression ignores the errors
        assert_same(plain.state_dict(), {key: state[key] for key in ("state", "param_groups")}, 0)
        assert_same(copy.deepcopy(optimizer).state_dict(), plain.state_dict(), 0)


def on_two_ranks():
    follows_the_rule()
    nothing_is_lost(stage=2)
    nothing_is_lost(stage=1)
    an_overflow_leaves_no_trace()
    writes_count_and_frozen_weights_rest()
    an_infinite_weight_harms_no_other()
    masters_gather_small_updates()


def on_two_hosts():
    hosts_follow_the_rule()
    nothing_is_lost(stage=2, shard_size=2)
    nothing_is_lost(stage=1, shard_size=1)
    an_overflow_leaves_no_trace(shard_size=2)
    stays_near_exact_training(shard_size=2)


@pytest.mark.parametrize(("body", "world_size"), [(on_two_ranks, 2), (on_two_hosts, 4)])
def test_compression(body, world_size):
    on_ranks(body, world_size)


def test_it_stays_near_exact_training(device):
    on_ranks(stays_near_exact_training, 3, device=device)


@pytest.mark.parametrize("arguments", [{"stage": 1}, {"stage": 2}, {"stage": 3, "shard_size": 1}], ids=str)
def test_replicas_stay_identical_and_near_the_rule(arguments, device):
    """Within a few steps of int8, since a GPU can round a value to the next code."""
    first, second = on_ranks(lambda: descend(*bowl(**arguments)), device=device)
    assert torch.equal(first, second)
    assert_same(first, simulate_one_level(mean_for_owners)[1], 1e-2)


def test_stage_3_needs_a_shard_size():
    with mock_backend(), pytest.raises(SetupError, match="At stage 3 `compression` needs `shard_size`"):
        bowl(stage=3)
