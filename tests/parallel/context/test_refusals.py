"""Blocks that cannot be split by their tokens are refused by name, on every rank, before they train."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from lightning_zero import Topology, ZeroStrategy
from lightning_zero.comm.mesh import Mesh
from lightning_zero.errors import SetupError
from lightning_zero.moe import MoE
from tests.parallel.context.models import Block, build, loss_of, split, tokens
from tests.parallel.tensor.models import WIDTH
from tests.ranks import on_ranks


class Applied(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(x) if self.layer is None else self.function(self.layer, x)


def mixing(function, make_layer=lambda: None):
    return lambda: Block(mix=Applied(function, make_layer()))


def channels_first(layer, x):
    return layer(x.mT).mT


def convolution_from_zero():
    layer = nn.Conv1d(WIDTH, WIDTH, 3, padding=1, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def attending(function):
    return type("Block", (Block,), {"attend": staticmethod(function)})


def by_hand(query, key, value):
    return (query @ key.mT).softmax(-1) @ value


def with_own_positions(query, key, value):
    angles = torch.arange(query.shape[-2]).unsqueeze(1) / 10
    return F.scaled_dot_product_attention(query * angles.cos(), key, value)


def with_own_mask(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, torch.ones(query.shape[-2], key.shape[-2]).tril().bool())


def with_pooled_keys(query, key, value):
    return F.scaled_dot_product_attention(query, key[:, :, ::2], value[:, :, ::2])


REFUSED = [
    (mixing(channels_first, partial(nn.Conv1d, WIDTH, WIDTH, 3, padding=1)), "convolution, in `blocks.0.mix.layer`"),
    (mixing(channels_first, convolution_from_zero), "convolution"),
    (mixing(lambda layer, x: layer(x)[0], partial(nn.GRU, WIDTH, WIDTH, batch_first=True)), "recurrence"),
    (mixing(lambda x: 1e-3 * x.cumsum(1)), "mixes tokens.*in `blocks.0.mix`"),
    (mixing(lambda x: F.pad(x, (0, 0, 1, -1))), "mixes tokens"),
    (mixing(lambda x: x / x.shape[1]), "from the length"),
    (mixing(channels_first, partial(nn.BatchNorm1d, WIDTH)), "statistics span"),
    (mixing(channels_first, partial(nn.GroupNorm, 2, WIDTH)), "mixes tokens"),
    (attending(by_hand), "mixes tokens"),
    (attending(with_own_positions), "derives positions"),
    (attending(with_own_mask), "derives an attention mask"),
    (attending(with_pooled_keys), "other keys"),
    (lambda: Block(mix=MoE(WIDTH, 8, 4, capacity_factor=1.0)), "capacity_factor=None"),
    (partial(Block, heads=1), "1 attention heads.*These sizes would: 1"),
]


def blocks_that_mix_tokens():
    for block, words in REFUSED:
        with pytest.raises(SetupError, match=rf"`blocks\.0.*{words}"):
            loss_of(split(build("stack", block))[0], tokens(2))


def other_mistakes():
    with pytest.raises(SetupError, match="Linear has none"):
        split(nn.Linear(2, 2))
    model, _ = split(build("stack"))
    with pytest.raises(SetupError, match=r"a part of the tokens.*different batches"):
        loss_of(model, tokens(2, seed=dist.get_rank()))


def test_mistakes_raise_on_every_rank():
    on_ranks(partial(run_all, blocks_that_mix_tokens, other_mistakes))


def run_all(*functions):
    for function in functions:
        function()


def test_a_size_that_does_not_fit_names_those_that_do():
    with pytest.raises(
        SetupError, match=r"`context_parallel_size=4`.*tensor-parallel groups, 6. These would: 1, 2, 3, 6"
    ):
        Mesh(Topology(2, context_parallel_size=4), world_size=12, rank=0)
    with pytest.raises(Exception, match="`context_parallel_size` must be a positive integer"):
        ZeroStrategy(context_parallel_size=0)


def test_the_axes_of_a_mesh():
    mesh = Mesh(Topology(2, 4, 2), world_size=8, rank=5)
    groups = [axis.partition.group_of(5) for axis in (mesh.tensor, mesh.context, mesh.batch, mesh.data, mesh.expert)]
    assert groups == [(4, 5), (5, 7), (4, 5, 6, 7), (1, 5), (1, 3, 5, 7)]
    assert (mesh.data_size, mesh.data_rank) == (2, 1)
