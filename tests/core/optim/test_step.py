"""Reduce, step and gather as operations on a bucket."""

import copy

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_zero import full_state_dict, shard
from lightning_zero.testing import mock_backend
from tests.models import TINY_BUCKET_MB, Net, assert_same, batches, blunt_adam, loss_of, momentum_sgd
from tests.ranks import on_ranks


def step_bucket_by_bucket(optimizer):
    shards = optimizer._shards
    assert len(shards.buckets) > 1
    with shards.engine.updating():
        for index, bucket in enumerate(shards.buckets):
            shards.step_buckets([bucket], lambda: torch.optim.AdamW.step(optimizer), with_replicated=index == 0)
            shards.gather_buckets([bucket])
        shards.comm.in_flight.drain()


def train_beside_ddp(stage):
    model = Net()
    model.first.weight = torch.nn.Parameter(torch.randn(11, 12)[:, ::2])  # it has gaps, so it stays replicated
    reference = copy.deepcopy(model)
    wrapped, theirs = DistributedDataParallel(reference), blunt_adam(reference.parameters())
    _, ours = shard(model, blunt_adam(model.parameters()), stage, bucket_size_mb=TINY_BUCKET_MB)
    for batch in batches():
        for net, optimizer in (wrapped, theirs), (model, ours):
            optimizer.zero_grad()
            loss_of(net, batch).backward()
        theirs.step()
        step_bucket_by_bucket(ours)
    assert_same(full_state_dict(model), dict(reference.state_dict()))


@pytest.mark.parametrize("stage", [2, 3])
def test_a_step_bucket_by_bucket_gives_ddps_weights(stage):
    on_ranks(train_beside_ddp, args=(stage,))


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_profiler_shows_reduce_step_and_gather(stage):
    with mock_backend():
        model = Net()
        _, optimizer = shard(model, momentum_sgd(model.parameters()), stage)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            loss_of(model, batches()[0]).backward()
            optimizer.step()
    ranges = {event.name for event in profile.events() if event.name.startswith("lightning_zero::")}
    assert ranges == {"lightning_zero::reduce", "lightning_zero::step", "lightning_zero::gather"}


def test_a_tensorwise_optimizer_gets_aligned_tensors():
    """The sizes in `Net` are odd, so most tensors of a bucket start at unaligned addresses."""

    class Checking(torch.optim.SGD):
        def step(self, closure=None):
            addresses.extend(each.data_ptr() % 16 for p in self.param_groups[0]["params"] for each in (p, p.grad))
            super().step()

    addresses = []
    with mock_backend(world_size=1):
        model, reference = copy.deepcopy(net := Net()), net
        _, optimizer = shard(model, Checking(model.parameters(), lr=0.1), 3, optimizer_kind="tensorwise")
        for each, own in (model, optimizer), (reference, torch.optim.SGD(reference.parameters(), lr=0.1)):
            loss_of(each, batches()[0]).backward()
            own.step()
        assert_same(full_state_dict(model), dict(reference.state_dict()))
    assert set(addresses) == {0}
