"""Tiny models with batches of padded sequences, and training on one process to compare with."""

import copy
from unittest import mock

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from lightning_zero import Topology, parallelize, shard
from tests.models import rank_device
from tests.parallel.tensor.models import HEADS, VOCABULARY, WIDTH, Net, hugging_face, plan_of, sgd

LENGTH, PER_REPLICA, MICRO_BATCHES, CLIP = 11, 2, 2, 0.1  # no size divides the length
CONTEXT_2 = Topology(context_parallel_size=2)


class Stack(nn.Module):
    """A language model around any blocks, which get what `extras` computes from the hidden state."""

    def __init__(self, make_block, extras=lambda x: (), depth=2):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.randn(64, WIDTH))
        self.blocks = nn.ModuleList(make_block() for _ in range(depth))
        self.head, self.extras = nn.Linear(WIDTH, VOCABULARY), extras

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        extras = self.extras(x)
        for block in self.blocks:
            x = block(x, *extras)
        return self.head(x)


class Block(nn.Module):
    """Subclasses change `attend`, or `mix`, which stands where a feed-forward layer would."""

    def __init__(self, heads=HEADS, mix=None):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mix = mix or nn.Sequential(nn.Linear(WIDTH, 24), nn.Tanh(), nn.Linear(24, WIDTH))

    def attend(self, query, key, value, *extras):
        return F.scaled_dot_product_attention(query, key, value, *extras, is_causal=not extras)

    def forward(self, x, *extras):
        parts = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in self.qkv(self.norm(x)).chunk(3, -1))
        x = x + self.out(self.attend(*parts, *extras).transpose(1, 2).flatten(2))
        return x + self.mix(x)


def build(name, *args, **changes):
    torch.manual_seed(0)
    if name == "net":
        return Net(**changes)
    if name == "stack":
        return Stack(*args or [Block], **changes)
    return hugging_face(name, **changes)


def tokens(count, seed=0, length=LENGTH):
    return torch.randint(VOCABULARY, (count, length), generator=torch.Generator().manual_seed(seed))


def loss_of(model, batch, **arguments):
    """Every second sample is so short that the last peer has only its padding."""
    if isinstance(model, Net | Stack):
        return F.cross_entropy(model(batch).flatten(0, 1), batch.roll(1, 1).flatten())
    mask = torch.ones_like(batch)
    mask[1::2, 4:] = 0
    return model(input_ids=batch, attention_mask=mask, labels=batch.masked_fill(mask == 0, -100), **arguments).loss


def train(model, optimizer, replicas, rank=None, loss=loss_of, steps=2):
    """On one replica's share of each batch, or with no rank, on all of it. Return the norms before clipping."""
    norms = []
    for step in range(steps):
        optimizer.zero_grad()
        for micro_batch in range(MICRO_BATCHES):
            batch = tokens(replicas * PER_REPLICA, 9 * step + micro_batch, LENGTH + micro_batch).to(rank_device())
            (loss(model, batch if rank is None else batch.chunk(replicas)[rank]) / MICRO_BATCHES).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), CLIP)))
        optimizer.step()
    assert min(norms) > CLIP
    return norms


def split(model, stage=2, topology=CONTEXT_2, **options):
    parallelize(model.to(rank_device()), topology, tensor_parallel_plan=plan_of(model))
    return shard(model, sgd(model.parameters()), stage, **options)


def assert_trains_like_one_process(model, stage=2, topology=CONTEXT_2, loss=loss_of, **options):
    reference, replicas = copy.deepcopy(model).to(rank_device()), topology.data_parallel_size
    expected = train(reference, sgd(reference.parameters()), replicas, loss=loss)
    model, optimizer = split(model, stage, topology, **options)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all:
        norms = train(model, optimizer, replicas, topology.data_parallel_rank, loss)

    def where(text):
        return f"{type(model).__name__}, stage {stage}, {options}: {text}"

    assert all_to_all.called, where("no attention ran on split tokens")
    torch.testing.assert_close(norms, expected, rtol=1e-4, atol=0, msg=where)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-5, msg=where)
    return reference


class Module(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, index):
        return loss_of(self.net, batch)

    def validation_step(self, batch, index):
        self.log("loss", loss_of(self.net, batch), sync_dist=True)
        self.log("samples", float(len(batch)), sync_dist=True, reduce_fx="sum")

    def configure_optimizers(self):
        return sgd(self.parameters())
