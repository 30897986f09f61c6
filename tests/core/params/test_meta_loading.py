"""Weights that are loaded into a model on the meta device are the ones that it trains from."""

import copy
import warnings

import pytest
import torch
from torch import nn

from lightning_zero import ZeroStrategy, full_state_dict, shard
from tests.models import (
    WIDTH,
    Module,
    Net,
    assert_same,
    batches,
    loader,
    loss_of,
    momentum_sgd,
    quiet_trainer,
    rank_device,
)
from tests.ranks import on_ranks

SPLIT = {"tensor_parallel_size": 2, "tensor_parallel_plan": {"net.layers.*.linear": "colwise_gather_output"}}


def build(device):
    with torch.device(device):
        net = Net()
        net.register_buffer("scale", torch.ones(WIDTH))
        net.layers[1].linear.weight = net.layers[0].linear.weight
    return net


def pretrained():
    torch.manual_seed(0)
    return {name: 0.5 * value for name, value in build("cpu").state_dict().items()}


def loaded(device):
    warnings.filterwarnings("ignore", ".*to a meta parameter")
    (net := build(device)).load_state_dict(pretrained())
    return net


WAYS = {
    "on every rank": lambda rank: loaded("meta"),
    "and then copied": lambda rank: copy.deepcopy(loaded("meta")),
    "on rank 0": lambda rank: build("meta") if rank else loaded("meta"),
    "into a real model on rank 0": lambda rank: build("meta") if rank else loaded("cpu"),
}


class Late(Module):
    def __init__(self, build=lambda: build("meta")):
        super().__init__()
        self.net, self.build = None, build

    def configure_model(self):
        self.net = self.net or self.build()

    def train_dataloader(self):
        return loader(2, rank=0)  # which also suits tensor parallelism


def trained(module, strategy):
    quiet_trainer(strategy, max_epochs=1).fit(module)
    return full_state_dict(module)


@pytest.mark.parametrize("arguments", [{"stage": 2}, {"stage": 3}, {"stage": 2, **SPLIT}], ids=["2", "3", "split"])
def test_in_a_trainer(arguments, device):
    def body(rank):
        expected = trained(Late(lambda: loaded("cpu")), "ddp")
        for name, way in WAYS.items():
            module = Late(lambda way=way: way(rank))
            assert_same(trained(module, ZeroStrategy(**arguments)), expected, path=name)
        if arguments != {"stage": 2}:  # it stays distributed, so its next collective needs it on the device
            assert module.net.layers[2].linear.weight.device == rank_device()

    on_ranks(body, device=device)


def test_load_from_checkpoint(tmp_path):
    def body():
        warnings.filterwarnings("ignore", ".*to a meta parameter")
        (trainer := quiet_trainer("ddp", max_epochs=1)).fit(module := Late(lambda: loaded("cpu")))
        trainer.save_checkpoint(tmp_path / "first.ckpt")
        assert_same(trained(Late.load_from_checkpoint(tmp_path / "first.ckpt"), "zero3"), trained(module, "ddp"))

    on_ranks(body)


def test_in_a_plain_loop():
    def body(rank):
        for net, weights in (loaded("meta"), None), (build("meta"), None if rank else pretrained()):
            shard(net, momentum_sgd(net.parameters()), 3, weights=weights)
            assert_same(full_state_dict(net), pretrained())

    on_ranks(body)


def test_a_later_load_wins_and_a_real_model_remembers_nothing():
    net = loaded("meta").to_empty(device="cpu")
    net.load_state_dict(pretrained())
    assert not any(vars(module).get("_loaded_into_meta") for module in nn.Sequential(net, loaded("cpu")).modules())


def test_values_are_copied_and_gradient_hooks_survive():
    def body():
        warnings.filterwarnings("ignore", ".*to a meta parameter")
        (net := build("meta")).load_state_dict(weights := pretrained())
        weights["last.weight"].zero_()
        net.last.weight.register_hook(torch.zeros_like)
        shard(net, momentum_sgd(net.parameters()), 3)
        loss_of(net, batches(1)[0]).backward()
        assert_same(full_state_dict(net), pretrained())
        assert net.last.weight.grad.norm() == 0 < net.last.bias.grad.norm()

    on_ranks(body)
