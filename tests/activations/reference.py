"""Trains a model with our options, and a plain one whose gradients are averaged by hand."""

import random
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_zero import full_state_dict, shard
from tests.models import assert_same, batches, loss_of, momentum_sgd, rank_device


def usual_step(model, step):
    loss = loss_of(model, batches(1, seed=step)[0])
    loss.backward()
    return loss.detach()


def train(build, step, stage=None, steps=3, **options):
    """Without a stage it uses nothing of ours. Each rank has its own data, random numbers and buffers."""
    torch.manual_seed(0)
    model = build().to(rank_device())
    optimizer = momentum_sgd([parameter for parameter in model.parameters() if parameter.requires_grad])
    if stage is not None:
        shard(model, optimizer, stage, broadcast_buffers=False, **options)
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(dist.get_rank() + 1)
    seen = []
    for number in range(steps):
        optimizer.zero_grad()
        seen.append(step(model, number))
        for parameter in model.parameters() if stage is None else ():
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
        optimizer.step()
    weights = model.state_dict() if stage is None else full_state_dict(model)
    drawn = [torch.rand(1, device=rank_device()), random.random(), np.random.rand()]
    return {"weights": dict(weights), "seen": seen, "drawn": drawn}


def assert_trains_alike(build, step=usual_step, stages=(2, 3), tolerance=1e-5, **options):
    expected = train(build, step)
    for stage in stages:
        name = f"{getattr(build, '__name__', build)} at stage {stage}"
        assert_same(train(build, step, stage, **options), expected, tolerance, name)


def sharded(model, stage=2, **options):
    model.to(rank_device())
    return shard(model, momentum_sgd(model.parameters()), stage, **options)


class Results(TorchDispatchMode):
    """Lists the name of each operator that makes a plain tensor, with that tensor's shape."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            self.made.append((func._opname, tuple(result.shape)))
        return result


@contextmanager
def recorded_results():
    with Results() as results:
        yield results.made
