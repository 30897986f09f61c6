"""Random models, optimizers, layouts and patterns of use, against one process that sees every rank's loss."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_zero import no_sync, shard
from tests.comm.native import with_native_collectives
from tests.models import assert_same, blunt_adam, momentum_sgd, rank_device
from tests.ranks import on_ranks


def random_parameter(generator):
    shape = generator.choice([[], [1], [7], [3, 5], [2, 3, 4], [16, 8], [190, 200]])  # the last travels unpacked
    tensor = torch.randn(shape, dtype=torch.float64).permute(generator.sample(range(len(shape)), len(shape)))
    return nn.Parameter(tensor, requires_grad=generator.random() < 0.9)


def random_loss(model, seed):
    generator = random.Random(seed)
    trainable = [p for p in model if p.requires_grad]
    used = generator.sample(trainable, generator.randint(1, len(trainable)))
    return sum((p * generator.uniform(-2, 2)).sin().mean() for p in used)


def check_one_case(seed):
    generator, world_size = random.Random(seed), dist.get_world_size()
    torch.manual_seed(seed)
    model = nn.ParameterList([torch.randn(9).double(), *(random_parameter(generator) for _ in range(8))]).to(
        rank_device()
    )
    reference = copy.deepcopy(model)
    build, split = generator.choice([momentum_sgd, blunt_adam, torch.optim.Adafactor]), generator.randint(1, 8)
    optimizer, expected = (
        build([{"params": list(m)[:split]}, {"params": list(m)[split:]}]) for m in (model, reference)
    )
    stage, whole, size = generator.choice([1, 2, 3]), generator.random() < 0.3, generator.choice([1e-5, 1e-3, 1])
    shard(model, optimizer, stage, full_gradients=whole, bucket_size_mb=size)
    for step in range(4):
        micro_batches = generator.randint(1, 3)
        for micro_batch in range(micro_batches):
            with no_sync(model) if micro_batch < micro_batches - 1 else torch.enable_grad():
                random_loss(model, f"{seed} {step} {micro_batch} {dist.get_rank()}").backward()
            for rank in range(world_size):
                (random_loss(reference, f"{seed} {step} {micro_batch} {rank}") / world_size).backward()
        assert [p.grad is None for p in model] == [p.grad is None for p in reference]
        assert_same(*(nn.utils.clip_grad_norm_(m.parameters(), 0.5) for m in (model, reference)), 1e-9)
        clear = generator.choice([partial(nn.Module.zero_grad, set_to_none=False), nn.Module.zero_grad, id])
        unfrozen, reload = generator.randrange(len(model)), generator.random() < 0.3
        for each_model, each_optimizer in (model, optimizer), (reference, expected):
            each_optimizer.step()
            clear(each_model)
            each_model[unfrozen].requires_grad_()
            if reload:
                each_optimizer.load_state_dict(copy.deepcopy(each_optimizer.state_dict()))
    assert_same(
        [model.state_dict(), optimizer.state_dict()],
        [reference.state_dict(), expected.state_dict()],
        1e-9,
        f"seed {seed}",
    )


def check_cases(first_seed):
    for seed in range(first_seed, first_seed + 12):
        check_one_case(seed)


@pytest.mark.parametrize("world_size", [2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_random_training(world_size, device):
    on_ranks(check_cases, world_size, args=(100 * world_size,), device=device)


@pytest.mark.parametrize("world_size", [2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_random_training_with_nccls_collectives_on_gloo(world_size):
    on_ranks(
        with_native_collectives,
        world_size,
        args=(
            check_cases,
            100 * world_size + 50,
        ),
    )
