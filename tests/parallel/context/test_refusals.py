"""Blocks that cannot be split by their tokens are refused by name, on every rank, before they train."""

from functools import partial
from types import SimpleNamespace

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


def with_late_window(query, key, value):
    if query.shape[-2] <= 12:
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)
    return with_own_mask(query, key, value)


class ByHandInTraining(Block):
    def attend(self, *parts):
        return by_hand(*parts) if self.training else super().attend(*parts)


class FaintPooling(Block):
    def forward(self, x):
        return super().forward(x + 1e-4 * F.avg_pool1d(x.mT, 3, 1, 1).mT)


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.zeros(WIDTH))

    def forward(self, x):
        self.counts += (x > 0).sum((0, 1))
        return super().forward(x)


class Balancing(Block):
    def forward(self, x):
        self.aux_loss = x.softmax(-1).mean((0, 1)).square().sum() if self.training else None
        return super().forward(x)


class Wrapping(Block):
    def forward(self, x):
        return SimpleNamespace(hidden=super().forward(x))


class Collecting(Block):
    def forward(self, x, seen):
        seen.append(x.mean())
        return super().forward(x)


class OwnPositions(Block):
    def forward(self, x):
        return super().forward(x + 0.02 * torch.arange(x.shape[1]).sin().unsqueeze(1))


def with_weights(layer, x):
    output, weights = layer(x, x, x)
    return output if weights is None else output * weights.max()


REFUSED = [
    (ByHandInTraining, "hand-written attention"),
    (FaintPooling, "mixes tokens"),
    (Counting, "computes `blocks.0.counts` from several tokens"),
    (Balancing, "computes `blocks.0.aux_loss` from several tokens"),
    (Wrapping, "returns a SimpleNamespace"),
    (mixing(lambda x: x * torch.rand(()) * torch.rand_like(x)), "draws random numbers both"),
    (mixing(channels_first, partial(nn.Conv1d, WIDTH, WIDTH, 3, padding=1)), "convolution, in `blocks.0.mix.layer`"),
    (mixing(channels_first, convolution_from_zero), "convolution"),
    (mixing(lambda layer, x: layer(x)[0], partial(nn.GRU, WIDTH, WIDTH, batch_first=True)), "recurrence"),
    (mixing(lambda x: 1e-3 * x.cumsum(1)), "mixes tokens.*in `blocks.0.mix`"),
    (mixing(lambda x: F.pad(x, (0, 0, 1, -1))), "mixes tokens"),
    (mixing(lambda x: x / x.shape[1]), "input's length"),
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


def mistakes_that_a_first_batch_could_hide():
    model = build("stack", attending(by_hand))
    nn.init.zeros_(model.positions)
    with pytest.raises(SetupError, match="hand-written attention"):
        loss_of(split(model)[0], torch.zeros_like(tokens(2)))
    with pytest.raises(SetupError, match="derives positions"), torch.autocast("cpu", torch.bfloat16):
        loss_of(split(build("stack", OwnPositions))[0], tokens(2))
    model, _ = split(build("stack", attending(with_late_window)))
    loss_of(model, tokens(2, length=12))
    with pytest.raises(SetupError, match="derives an attention mask"):
        loss_of(model, tokens(2, length=13))


def uses_of_local_tokens():
    with pytest.raises(SetupError, match="writes to a list"):
        loss_of(split(build("stack", Collecting, lambda x: ([],)))[0], tokens(2))
    attention = partial(nn.MultiheadAttention, WIDTH, 2, batch_first=True)
    with pytest.raises(SetupError, match="no attention weights"):
        loss_of(split(build("stack", mixing(with_weights, attention)))[0], tokens(2))
    model, _ = split(build("stack"))
    with pytest.raises(RuntimeError, match=r"`torch.autograd.grad` for a parameter of `blocks.1`"):
        torch.autograd.grad(loss_of(model, tokens(2)), model.blocks[1].out.weight)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(loss_of(model, tokens(2)), model.positions, create_graph=True)
    model, _ = split(build("stack"))  # those backward passes have failed with attention still intercepted
    loss_of(model, tokens(2))
    model.blocks[0].mix.register_full_backward_hook(lambda *_: None)
    with pytest.raises(SetupError, match="has a backward hook"):
        loss_of(model, tokens(2))


def other_mistakes():
    with pytest.raises(SetupError, match="Linear has none"):
        split(nn.Linear(2, 2))
    model, _ = split(build("stack"))
    with pytest.raises(SetupError, match=r"a part of the tokens.*different batches"):
        loss_of(model, tokens(2, seed=dist.get_rank()))


def all_mistakes():
    blocks_that_mix_tokens()
    mistakes_that_a_first_batch_could_hide()
    uses_of_local_tokens()
    other_mistakes()


def test_mistakes_raise_on_every_rank():
    on_ranks(all_mistakes)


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
