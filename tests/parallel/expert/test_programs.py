"""The manual's code, the example, the notebook and the benchmark."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_zero.cli.gpt import MixtureShape
from lightning_zero.cli.text import python_reference
from lightning_zero.cli.training import Workload, train
from lightning_zero.parallel.expert.find import find_experts
from lightning_zero.testing import spawn
from tests.models import has_recent_transformers
from tests.notebooks import run

ROOT = Path(__file__).parents[3]


def test_the_manuals_layers_run_and_can_be_spread():
    blocks = re.findall(r"```python\n(import torch\n.*?)```", (ROOT / "docs" / "experts.md").read_text(), re.DOTALL)
    assert len(blocks) == 2
    for block in blocks:
        exec(block, names := {})
        assert list(find_experts(names["layer"])) == ["experts"]


@pytest.mark.slow
def test_the_example_learns_and_saves_whole_experts(tmp_path):
    (tmp_path / "text.txt").write_text("to be or not to be\n" * 40)
    command = [sys.executable, ROOT / "examples" / "train_experts.py", "text.txt", "--steps", "25"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "to be or not to be\nto be" in result.stdout
    assert len(torch.load(tmp_path / "experts.ckpt")["state_dict"]["network.blocks.0.1.experts.up_proj"]) == 8


@pytest.mark.slow
def test_the_notebook_shows_that_balancing_helps(tmp_path):
    unbalanced, *balanced = map(float, re.findall(r"busiest expert (\S+),", run("experts", tmp_path)))
    assert len(balanced) == 2
    assert max(balanced) < unbalanced


def train_each_contender():
    sys.path.insert(0, str(ROOT / "benchmarks"))
    workload = Workload(python_reference(), MixtureShape(64, 1, 8), 5, 2, "cpu")
    for model, count in [("gpt", 3), ("mixtral", 4)] if has_recent_transformers() else [("gpt", 3)]:
        losses = {}
        for name, contender in importlib.import_module("experts").contenders(model).items():
            train(workload, contender, losses.setdefault(name, []).append, keep_weights=False)
        assert losses.pop("no_exchange", None) != losses["ddp"]  # it is another model
        assert list(losses.values()) == [pytest.approx(losses["ddp"], abs=1e-4)] * count


@pytest.mark.slow
def test_the_benchmarks_contenders_train_alike():
    spawn(train_each_contender)
