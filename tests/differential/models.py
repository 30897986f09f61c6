"""Builds the model of a drawn case. Its functions are smooth, so that rounding errors stay small."""

import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_zero.moe import MoE
from tests.differential.cases import EXPERTS

HEADS = 4


class Dense(nn.Module):
    def __init__(self, model, size):
        super().__init__()
        self.norm = nn.LayerNorm(model.width)
        self.linear = nn.Linear(model.width, model.width, bias=size > 1)

    def forward(self, x):
        return self.linear(self.norm(x)).tanh()


class Odd(nn.Module):
    """With a scalar, a matrix that is not contiguous, a constant buffer and a parameter that nothing uses."""

    def __init__(self, model, size):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.7))
        self.matrix = nn.Parameter((torch.randn(size, model.width) / 3).t())
        self.spare = nn.Parameter(torch.randn(size))
        self.register_buffer("offset", torch.randn(size))

    def forward(self, x):
        return self.gain * (x @ self.matrix + self.offset).tanh() @ self.matrix.t()


class Mlp(nn.Module):
    def __init__(self, model, size):
        super().__init__()
        self.up = nn.Linear(model.width, 4 * size)
        self.down = nn.Linear(4 * size, model.width, bias=size > 1)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class Attention(nn.Module):
    def __init__(self, model, size):
        super().__init__()
        self.head_dim = size
        self.qkv = nn.Linear(model.width, 3 * HEADS * size)
        self.down = nn.Linear(HEADS * size, model.width)

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        return self.down(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))


class Experts(MoE):
    def __init__(self, model, size):
        options = {"shared_experts": int(size == 1), "gated": size < 3, "aux_loss_weight": 0.05}
        super().__init__(model.width, 2 + 3 * size, num_experts=EXPERTS, top_k=model.top_k, **options)


class BatchNorm(nn.BatchNorm1d):
    def __init__(self, model, size):
        super().__init__(model.width)

    def forward(self, x):
        return super().forward(x.mT).mT.tanh()


class RunningMean(nn.Module):
    """Its buffer reaches the loss, so the result shows when rank 0's is broadcast."""

    def __init__(self, model, size):
        super().__init__()
        self.linear = nn.Linear(model.width, model.width)
        self.register_buffer("mean", torch.randn(model.width) / 3)

    def forward(self, x):
        output = self.linear(x - self.mean).tanh()
        if self.training:
            self.mean.lerp_(x.detach().mean((0, 1)), 0.3)
        return output


BLOCKS = {
    "dense": Dense,
    "odd": Odd,
    "mlp": Mlp,
    "attention": Attention,
    "experts": Experts,
    "batch norm": BatchNorm,
    "running mean": RunningMean,
}


class Net(nn.Module):
    def __init__(self, case):
        super().__init__()
        model = self.drawn = case.model
        self.embedding = nn.Embedding(model.vocabulary, model.width)
        self.blocks = nn.ModuleList(BLOCKS[block.kind](model, block.size) for block in model.blocks)
        self.norm = nn.LayerNorm(model.width)
        self.head = nn.Linear(model.width, model.vocabulary)
        nn.init.normal_(self.embedding.weight, std=0.5)
        if model.tied_blocks:  # a parameter that a block shares with the layers outside all blocks
            for block in filter(lambda block: isinstance(block, Dense), self.blocks):
                block.norm.bias = self.norm.bias
        if model.tied_head:
            self.head.weight = self.embedding.weight
        square = [block.linear for block in self.blocks if isinstance(block, Dense | RunningMean)]
        for linear in square[1:] if model.tied_blocks else ():
            linear.weight = square[0].weight
        dice = random.Random(case.seed)
        for parameter in self.parameters():
            parameter.requires_grad_(dice.random() >= model.frozen_share)
        self.norm.requires_grad_(True)  # so that every loss has a gradient, and every optimizer a parameter

    def forward(self, tokens, step, data_rank):
        x = self.embedding(tokens)
        for index in self.drawn.calls:
            block = self.drawn.blocks[index]
            runs = {"always": True, "never": False, "by step": (step + index) % 2, "by rank": (step + data_rank) % 3}
            if runs[block.runs]:
                x = x + self.call(self.blocks[index], x, block.checkpointing)
        return self.head(self.norm(x))

    def call(self, block, x, checkpointing):
        if checkpointing is None or not self.training:
            return block(x)
        if checkpointing == "reentrant" and not x.requires_grad:  # it would give the block no gradients
            x = x.detach().requires_grad_()
        return checkpoint(block, x, use_reentrant=checkpointing == "reentrant")


def tensor_parallel_plan(model):
    plan = {"net.embedding": "embedding_rowwise"} if model.split_embedding else {}
    for index, block in enumerate(model.blocks):
        styles = {
            "dense": {"linear": "colwise_gather_output" if block.size % 2 else "rowwise_split_input"},
            "mlp": {"up": "colwise", "down": "rowwise"},
            "attention": {"qkv": "packed_colwise:3", "down": "rowwise"},
        }
        if block.split and not (block.kind == "dense" and model.tied_blocks):
            plan |= {f"net.blocks.{index}.{name}": style for name, style in styles[block.kind].items()}
    return plan


def may_be_split(name):
    return not {"embedding", "head", "linear", "up", "down", "qkv", "experts"}.isdisjoint(name.split("."))
