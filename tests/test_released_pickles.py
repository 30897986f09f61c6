"""Whole models that earlier releases pickled. They name our classes by module, so never change or remove a fixture.

To add a release's, run `python -m tests.test_released_pickles` with that release installed.
"""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import lightning_zero
from lightning_zero import Topology, gathered, parallelize, shard
from lightning_zero.moe import MoE, routing_metrics
from lightning_zero.testing import spawn

FIXTURES = Path(__file__).with_name("released_pickles")


def write_fixture():
    """Stage 3 and expert parallelism each leave hooks of ours in the pickle."""
    model = nn.Sequential(nn.Linear(3, 4), MoE(4, 2, 2), nn.Linear(4, 2))
    topology = Topology(expert_parallel_size=2)
    parallelize(model, topology)
    shard(model, torch.optim.SGD(model.parameters()), 3)
    with gathered(model), torch.no_grad():
        inputs = torch.linspace(-1, 1, 15).view(5, 3)
        saved = {"model": model, "topology": topology, "inputs": inputs, "outputs": model(inputs)}
        if dist.get_rank() == 0:
            torch.save(saved, FIXTURES / f"{lightning_zero.__version__}.pt")


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.pt")), ids=lambda path: path.stem)
def test_a_pickled_model_loads_and_trains(path):
    saved = torch.load(path, weights_only=False)
    model = copy.deepcopy(saved["model"])
    model.load_state_dict(saved["model"].state_dict())
    outputs = model(saved["inputs"])
    torch.testing.assert_close(outputs, saved["outputs"])
    outputs.sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    assert routing_metrics(model)["1/max_load"] == 1
    assert saved["topology"] == Topology(expert_parallel_size=2)


@pytest.mark.slow
def test_it_loads_before_the_package_is_imported():
    program = "import sys, pickle; pickle.loads(b'clightning_zero.core.units.hooks\\n_Inert\\n.')"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=FIXTURES.parents[1])


if __name__ == "__main__":
    spawn(write_fixture)
