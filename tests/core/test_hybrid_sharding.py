"""`shard_size`: exact, and only a chunk crosses between hosts."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from lightning_zero import full_state_dict, no_sync, shard
from lightning_zero.errors import SetupError
from lightning_zero.testing import mock_backend
from tests.comm.native import with_native_collectives
from tests.models import (
    TINY_BUCKET_MB,
    Net,
    assert_same,
    batches,
    loss_of,
    momentum_sgd,
    rank_device,
    unknown_sgd,
)
from tests.ranks import on_ranks


def build(optimizer=momentum_sgd):
    torch.manual_seed(0)
    model = Net().to(rank_device())
    return model, optimizer(model.parameters())


def reference(world_size, ends_in_sync):
    model, optimizer = build()
    for step in range(3):
        optimizer.zero_grad()
        for rank in range(world_size):
            for batch in batches(2, rank, seed=step):
                (loss_of(model, batch) / world_size).backward()
        if ends_in_sync:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return model.state_dict(), optimizer.state_dict()


def train(ends_in_sync=True, **arguments):
    model, optimizer = shard(
        *build(unknown_sgd if "optimizer_kind" in arguments else momentum_sgd),
        bucket_size_mb=TINY_BUCKET_MB,
        **arguments,
    )
    for step in range(3):
        optimizer.zero_grad()
        for index, batch in enumerate(batches(2, seed=step)):
            with nullcontext() if index and ends_in_sync else no_sync(model):
                loss_of(model, batch).backward()
        if ends_in_sync:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return full_state_dict(model), optimizer.state_dict()


def matches_one_process():
    cases = [{"stage": stage, "shard_size": size} for stage in (1, 2, 3) for size in (1, 2)]
    cases += [{"shard_size": 2, "optimizer_kind": kind} for kind in ("tensorwise", "global")]
    cases += [{"shard_size": 2, "optimizer_kind": "tensorwise", "stage": 1}, {"shard_size": 4, "compression": "int8"}]
    cases += [{"shard_size": 2, "reduce_dtype": "float64"}]
    expected = reference(4, ends_in_sync=True)
    for arguments in cases:
        assert_same(train(**arguments), expected, path=str(arguments))
    assert_same(train(False, shard_size=2), reference(4, ends_in_sync=False))


def test_four_ranks_match_one_process(device):
    on_ranks(matches_one_process, 4, device=device)


def test_four_ranks_match_one_process_with_nccls_collectives_on_gloo():
    def body():
        for arguments in ({"stage": 1}, {"stage": 2}, {"optimizer_kind": "global"}):
            assert_same(train(shard_size=2, **arguments), reference(4, ends_in_sync=True))

    on_ranks(with_native_collectives, 4, args=(body,))


@pytest.mark.parametrize("stage", [2, 3])
def test_a_chunk_crosses_once_per_step(stage):
    with mock_backend(8) as record:
        model = nn.Linear(64, 64, bias=False)
        _, optimizer = shard(model, momentum_sgd(model.parameters()), stage, shard_size=4)
        for _ in range(2):
            record.clear()
            for index in range(3):
                with no_sync(model) if index < 2 else nullcontext():
                    model(torch.ones(64)).sum().backward()
            optimizer.step()
    reductions = [each[:2] for each in record.collectives if each.dtype == torch.float32 and "reduce" in each.name]
    assert reductions == [("reduce_scatter", 64 * 64)] * 3 + [("all_reduce", 64 * 64 // 4)]


@pytest.mark.parametrize("shard_size", [3, 8])
def test_it_must_divide_the_ranks(shard_size):
    with mock_backend(4), pytest.raises(SetupError, match="These would: 1, 2, 4"):
        shard(*build(), shard_size=shard_size)
