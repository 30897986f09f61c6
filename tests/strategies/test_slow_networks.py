"""`shard_size` and `compression` in a Trainer, and together with split layers and experts."""

import torch
import torch.distributed as dist
from torch import nn

from lightning_zero import Topology, ZeroStrategy, full_state_dict, parallelize, shard
from lightning_zero.moe import MoE
from tests.models import (
    WIDTH,
    Module,
    Net,
    assert_same,
    batches,
    loss_of,
    momentum_sgd,
    quiet_trainer,
    rank_device,
)
from tests.ranks import on_ranks


def fit(epochs, start=None, save=None, **arguments):
    torch.manual_seed(0)
    module = Module()
    trainer = quiet_trainer(ZeroStrategy(**arguments), max_epochs=epochs, accumulate_grad_batches=4)
    trainer.fit(module, ckpt_path=start)
    if save is not None:
        trainer.save_checkpoint(save)
    return module.state_dict()


def resumes(folder):
    for number, arguments in enumerate([{"compression": "int8"}, {"compression": "int8", "shard_size": 2}]):
        full, sharded = folder / f"full{number}.ckpt", folder / f"sharded{number}.ckpt"
        first = fit(1, save=full, **arguments)
        fit(1, save=sharded, checkpoint_format="sharded", **arguments)
        saved = torch.load(full, weights_only=True)
        assert_same(saved["state_dict"], first, 0)
        kinds = {"version", "gradient_errors"} | (set() if "shard_size" in arguments else {"weight_errors"})
        assert saved["optimizer_states"][0]["lightning_zero"].keys() == kinds
        resumed = fit(2, full, **arguments)
        assert_same(fit(2, sharded, **arguments), resumed, 0)
        assert_same(fit(2, full), resumed, 5e-3)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.moe = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH), MoE(WIDTH, 8, 4)

    def forward(self, x):
        return self.moe(x + self.down(self.up(x).tanh()))


def train_split(topology, **arguments):
    torch.manual_seed(0)
    plan = {"layers.*.up": "colwise", "layers.*.down": "rowwise"} if topology.tensor_parallel_size > 1 else None
    model = parallelize(Net(Block, depth=1).to(rank_device()), topology, tensor_parallel_plan=plan)
    _, optimizer = shard(model, momentum_sgd(model.parameters()), **arguments)
    for batch in batches(2, topology.data_parallel_rank):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    optimizer.load_state_dict(state := optimizer.state_dict())
    return full_state_dict(model), state["state"]


def composes():
    for topology in (Topology(tensor_parallel_size=2), Topology(expert_parallel_size=2)):
        expected = train_split(topology)
        for arguments in ({"shard_size": 1}, {"shard_size": 2, "stage": 3}):
            assert_same(train_split(topology, **arguments), expected, path=f"{topology} {arguments}")
        for arguments in ({}, {"shard_size": 2}):
            ours, everyones = train_split(topology, compression="int8", **arguments), [None] * 4
            assert_same(ours, expected, 5e-3, path=f"{topology} {arguments}")
            dist.all_gather_object(everyones, ours)
            assert_same(everyones, [ours] * 4, 0)


def test_checkpoints(tmp_path, device):
    on_ranks(resumes, 4, args=(tmp_path,), device=device)


def test_split_layers_and_experts(device):
    on_ranks(composes, 4, device=device)
