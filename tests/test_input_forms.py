"""`units` and `tensor_parallel_plan` as people give them: from Hydra, from YAML, or one alone."""

import pytest
import torch
from torch import nn

from lightning_zero import MoEStrategy, Topology, ZeroStrategy, parallelize, placement, shard
from lightning_zero.core.settings import Settings
from lightning_zero.errors import SetupError
from tests.models import Layer, Module, Net, assert_same, loader, momentum_sgd, quiet_trainer
from tests.ranks import on_ranks

OmegaConf = pytest.importorskip("omegaconf").OmegaConf

YAML = """
style: colwise
units: [net.0, net.2]
tensor_parallel_plan: {net.0: "${style}", net.2: rowwise}
by_index: {0: colwise, 2: rowwise}
"""


@pytest.mark.parametrize(
    "forms",
    [
        [["a", "b"], ("b", "a"), {"a", "b"}, ["a", "b", "a"], iter("ab"), OmegaConf.create(["b", "a"])],
        [["Layer"], "Layer", OmegaConf.create({"name": "Layer", "units": ["${name}"]}).units],
        [[Layer], Layer, {Layer}],
        [[Layer, "last"], ["last", Layer]],
    ],
)
def test_equal_units_compare_equal(forms):
    first, *others = (Settings(3, units=units) for units in forms)
    assert others == [first] * len(others)
    assert first != Settings(3, units="other")


@pytest.mark.parametrize("units", [3, int, b"Layer", Layer(), nn.ModuleList(), {"a": "b"}, OmegaConf.create([["a"]])])
def test_what_names_no_module_is_refused(units):
    with pytest.raises(SetupError, match="`units` must be a module class or name, or a list"):
        Settings(3, units=units)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def in_a_trainer(config):
    def trained(strategy):
        quiet_trainer(strategy).fit(module := Module(mlp()), loader(rank=0))
        return module.state_dict()

    strategy = ZeroStrategy(
        3, units=config.units, tensor_parallel_size=2, tensor_parallel_plan=config.tensor_parallel_plan
    )
    assert_same(trained(strategy), trained("ddp"))
    MoEStrategy(3, units=config.units, tensor_parallel_plan=config.tensor_parallel_plan)


def in_a_plain_loop(config):
    model = parallelize(mlp(), Topology(2), tensor_parallel_plan=config.by_index)
    assert [placement(model[index].weight).split_dim for index in (0, 2)] == [0, 1]
    for units in Layer, "Layer", "layers.*", OmegaConf.create(["Layer"]):
        shard(model := Net(), momentum_sgd(model.parameters()), stage=3, units=units)
        model(torch.ones(6)).sum().backward()


def test_they_train():
    config = OmegaConf.create(YAML)
    on_ranks(lambda: (in_a_trainer(config), in_a_plain_loop(config)))
