"""A local slice never passes for the full tensor, and code that knows of its slice keeps working."""

import copy
import pickle

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.nn import functional as F

from lightning_zero import Topology, ZeroStrategy, full_state_dict, gathered, parallelize, placement, shard
from tests.models import Module, Net, assert_same, batches, loader, loss_of, momentum_sgd, quiet_trainer
from tests.ranks import on_ranks

PLAN = {"layers.*.linear": "colwise_gather_output"}

ACROSS_SLICES = [
    lambda p: p.mul_(1 / p.norm()),
    lambda p: p.data.div_(p.data.abs().max()),
    lambda p: p.sub_(p.mean(0)),
    lambda p: p.copy_(F.normalize(p, dim=0)),
    lambda p: setattr(p, "data", p.data / p.data.pow(2).sum().sqrt()),
    lambda p: p.renorm_(2, 1, 0.1),
    lambda p: p.mul_(p.abs() > p.abs().flatten().median()),
    lambda p: (dist.all_reduce(p.norm().clone()), p.div_(p.norm())),
    lambda p: p.sub_(0.1 * p @ p.T @ p),
]
WITHIN_A_SLICE = [
    lambda p: p.clamp_(-0.2, 0.2),
    lambda p: (p.norm().item(), p.data.mul_(0.9)),
    lambda p: p.copy_(F.normalize(p, dim=1)),
    lambda p: p.div_(p.norm(dim=1, keepdim=True) + 1),
    lambda p: p.copy_(torch.lerp(p.detach().clone(), p.tanh(), 0.5)),
    lambda p: p.renorm_(2, 0, 0.3),
    lambda p: [row.div_(row.norm() + 1) for row in p],
    lambda p: p.copy_(F.normalize(p.T, dim=0).T),
    lambda p: p.copy_(p @ torch.eye(p.shape[1]).roll(1, 0)),
]


def step(model, optimizer):
    optimizer.zero_grad()
    loss_of(model, batches(1, rank=0)[0]).backward()
    optimizer.step()


@pytest.mark.parametrize("stage", [2, 3])
def test_updates_after_a_step(stage):
    def body():
        torch.manual_seed(0)
        plain = Net()
        model = parallelize(copy.deepcopy(plain), Topology(2), tensor_parallel_plan=PLAN)
        ours = shard(model, momentum_sgd(model.parameters()), stage)
        theirs = plain, momentum_sgd(plain.parameters())
        for update in WITHIN_A_SLICE:
            for each, optimizer in ours, theirs:
                step(each, optimizer)
                with torch.no_grad():
                    update(each.layers[0].linear.weight)
        for each, optimizer in ours, theirs:
            step(each, optimizer)
            with torch.no_grad(), gathered(each):
                ACROSS_SLICES[0](each.layers[0].linear.weight)
        assert_same(full_state_dict(model), dict(plain.state_dict()))

        weight = model.layers[0].linear.weight
        for update in ACROSS_SLICES:
            step(*ours)
            model.state_dict()
            with torch.no_grad(), pytest.raises(RuntimeError, match=r"slice alone.*gathered"):
                update(weight)
        step(*ours)
        kept = weight.detach().clone()
        assert type(pickle.loads(pickle.dumps(weight.norm().detach()))) is torch.Tensor
        assert placement(weight).split_dim == 0
        step(*ours)
        assert type(kept) is torch.Tensor
        with torch.no_grad():
            assert weight.mul_(1 / weight.norm()).norm() == pytest.approx(1)

    on_ranks(body)


class Peers(Module):
    def train_dataloader(self):
        return loader(2, rank=0)


def split(stage=2, **arguments):
    return ZeroStrategy(
        stage, tensor_parallel_size=2, tensor_parallel_plan={f"net.{k}": v for k, v in PLAN.items()}, **arguments
    )


class Merges(nn.Module):
    """Its state dict has one more entry, which is computed from a child's weight."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(11, 11)

    def forward(self, x):
        return self.linear(x).tanh()

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "gram"] = (self.linear.weight.T @ self.linear.weight).detach()


def doubles_the_last_matrix(module, state, prefix, _):
    state[prefix + "layers.2.linear.weight"] = 2 * state[prefix + "layers.2.linear.weight"]


class Remembers(Peers):
    def __init__(self, net):
        super().__init__(net)
        self.save_hyperparameters("net", logger=False)


@pytest.mark.parametrize("stage", [2, 3])
def test_hooks_overrides_and_modules_in_a_checkpoint(stage, tmp_path):
    def saved(strategy, name):
        class Saves(pl.Callback):
            def on_train_end(self, trainer, module):
                trainer.save_checkpoint(tmp_path / name)

        torch.manual_seed(0)
        (net := Net(Merges)).register_state_dict_post_hook(doubles_the_last_matrix)
        quiet_trainer(strategy, callbacks=[Saves()], max_epochs=1).fit(Remembers(net))
        checkpoint = torch.load(tmp_path / name, weights_only=False)
        return checkpoint["state_dict"], checkpoint["hyper_parameters"]["net"](torch.ones(6))

    on_ranks(lambda: assert_same(saved(split(stage), "split.ckpt"), saved("ddp", "ddp.ckpt")))


def test_a_copy_of_a_slice_is_not_saved(tmp_path):
    class Averages(Peers):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["average"] = [parameter.detach().clone() for parameter in self.parameters()]

        def on_train_end(self):
            with pytest.raises(MisconfigurationException, match=r"`average.\d+` is a copy of this rank's slice"):
                self.trainer.save_checkpoint(tmp_path / "slices.ckpt")

    on_ranks(lambda: quiet_trainer(split(), max_epochs=1).fit(Averages()))
    assert not list(tmp_path.iterdir())


def test_a_loss_that_takes_a_frozen_slice_for_the_whole():
    class Fused(Peers):
        def training_step(self, batch, index):
            weight = self.net.layers[0].linear.weight.detach()
            return F.linear(self.net.first(batch[0]), weight).logsumexp(1).mean()

    def body():
        with pytest.raises(RuntimeError, match="different losses"):
            quiet_trainer(split()).fit(Fused())

    on_ranks(body)
