"""The core under a split that it has never heard of: a layer whose ranks pool their batches and share out its rows."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_zero import Topology, full_state_dict, gathered, placement, shard
from lightning_zero.comm.mesh import Mesh
from lightning_zero.core.engine import engines
from lightning_zero.core.model_parallel import ModelParallel
from lightning_zero.core.params.sharded import before_exchange
from lightning_zero.core.slice_checks import check_loss
from lightning_zero.errors import SetupError
from tests.models import (
    TINY_BUCKET_MB,
    WIDTH,
    Net,
    batches,
    loss_of,
    momentum_sgd,
)
from tests.ranks import on_ranks

PARTS = [[(0, 3), (8, WIDTH)], [(3, 8)]]  # uneven, and not contiguous


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer, team):
        ctx.layer, ctx.axis = layer, team
        before_exchange(layer.weight)
        dist.all_reduce(total := x.clone(), group=team.group)
        return total

    @staticmethod
    def backward(ctx, gradient):
        return Summed.apply(gradient, ctx.layer, ctx.axis), None, None


def pooled_forward(layer, team, x):
    pool = Summed.apply(torch.stack([x * (rank == team.rank) for rank in range(team.size)]), layer, team)
    rows = torch.cat([torch.arange(*span) for span in PARTS[team.rank]])
    own = nn.functional.linear(pool, layer.weight, layer.bias)[..., : len(rows)]
    return Summed.apply(torch.zeros_like(pool).index_copy(-1, rows, own), layer, team)[team.rank]


class Uneven(Net):
    """Only odd ranks use `extra`, whose gradient comes first."""

    def __init__(self):
        super().__init__()
        self.extra = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        x = super().forward(x)
        for layer in self.extra if dist.get_rank() % 2 else ():
            x = x + layer(x)
        return x


def split(model):
    grid = Mesh.of(Topology(expert_parallel_size=2))
    splitting = ModelParallel(model, grid)
    for layer in model.layers:
        for parameter in layer.linear.parameters():
            splitting.split(parameter, 0, PARTS, grid.expert, grid.world_size, has_backward_collectives=True)
        splitting.patch(layer.linear, "forward", partial(pooled_forward, layer.linear, grid.expert))
    splitting.apply(torch.device("cpu"))
    return splitting


def train(model, optimizer, seed=0):
    norms = []
    for batch in batches(3, seed=seed):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
    return norms


def assert_same_state(optimizer, reference):
    torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])


def trains_like_ddp(stage, model_class, build_optimizer=momentum_sgd):
    model = model_class()
    reference = DistributedDataParallel(copy.deepcopy(model), find_unused_parameters=True)
    plain = build_optimizer(reference.parameters())
    split(model)
    assert placement(model.layers[0].linear.weight).replica_size == dist.get_world_size() // 2
    model, optimizer = shard(model, build_optimizer(model.parameters()), stage, bucket_size_mb=TINY_BUCKET_MB)
    torch.testing.assert_close(train(model, optimizer), train(reference, plain))
    torch.testing.assert_close(full_state_dict(model), reference.module.state_dict())
    torch.testing.assert_close(model.state_dict(), reference.module.state_dict())
    assert_same_state(optimizer, plain)

    train(reference, plain, seed=1)
    model.load_state_dict(reference.module.state_dict())
    optimizer.load_state_dict(copy.deepcopy(plain.state_dict()))
    with gathered(model), torch.no_grad():
        if dist.get_rank() == 0:
            torch.testing.assert_close(loss_of(model, batches()[0]), loss_of(reference.module, batches()[0]))
        for each in (model, reference.module):
            each.layers[1].linear.weight.mul_(0.5)
    torch.testing.assert_close(train(model, optimizer, seed=2), train(reference, plain, seed=2))
    torch.testing.assert_close(full_state_dict(model), reference.module.state_dict())
    assert_same_state(optimizer, plain)


def built_on_meta(stage, is_split):
    with torch.device("meta"):
        model = Net()
    if is_split:
        split(model)
    torch.manual_seed(5)
    return full_state_dict(shard(model, momentum_sgd(model.parameters()), stage)[0])


def undoing_gives_rank_0s_model():
    torch.manual_seed(0)
    expected = Net()
    torch.manual_seed(dist.get_rank())
    model = Net()
    split(model).undo()
    assert placement(model.layers[0].linear.weight).split_dim is None
    torch.testing.assert_close(
        model.layers[0].linear(torch.ones(WIDTH)), expected.layers[0].linear(torch.ones(WIDTH)), rtol=0, atol=0
    )


def refuses_an_optimizer_that_needs_all_tensors():
    split(model := Net())
    with pytest.raises(SetupError, match=r"linear\.(weight|bias)` is split over ranks, and LBFGS.*global"):
        shard(model, torch.optim.LBFGS(model.parameters()))


def notices_a_penalty_on_parts():
    split(model := Net())
    loss = loss_of(model, batches()[0]) + model.first.weight.square().sum()
    check_loss(loss, model)
    with pytest.raises(RuntimeError, match=r"`layers\.1\.linear\.weight` is split.*weight_decay"):
        check_loss(loss + model.layers[1].linear.weight.square().sum(), model)


def masters_of_a_split_model_start_from_each_ranks_own_part():
    torch.manual_seed(0)
    split(model := Net())
    expected, uncast = full_state_dict(model), {id(p): p.data for p in model.parameters()}
    model, optimizer = shard(model.bfloat16(), momentum_sgd(model.parameters()), master_weights=True)
    engines[model].set_masters(uncast)
    masters = optimizer.state_dict()["lightning_zero"]["master_weights"]
    torch.testing.assert_close(list(masters.values()), list(expected.values()), rtol=0, atol=0)


def all_cases():
    for stage in (1, 2, 3):
        for model_class in (Net, Uneven):
            trains_like_ddp(stage, model_class)
        torch.testing.assert_close(built_on_meta(stage, True), built_on_meta(3, False), rtol=0, atol=0)
    undoing_gives_rank_0s_model()
    notices_a_penalty_on_parts()
    masters_of_a_split_model_start_from_each_ranks_own_part()
    trains_like_ddp(3, Uneven, torch.optim.Adafactor)
    refuses_an_optimizer_that_needs_all_tensors()


@pytest.mark.parametrize("world_size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_split_model_trains_saves_and_loads_as_under_ddp(world_size):
    on_ranks(all_cases, world_size, timeout=60)
