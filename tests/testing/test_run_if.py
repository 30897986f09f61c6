import os
import sys

import pytest
import torch

from lightning_zero.testing import RunIf


@pytest.mark.parametrize(
    ("requirements", "reason"),
    [
        ({"min_gpus": 1000}, "GPUs>=1000"),
        ({"min_gpus": 1000, "standalone": True}, "GPUs>=1000"),
        ({"min_torch": "1000.0"}, "torch>=1000.0"),
        ({"packages": "no_such_package.child"}, "no_such_package.child"),
        ({"packages": ["torch", "no_such_package"]}, "no_such_package"),
        ({"skip_windows": True}, "a system other than Windows"),
    ],
)
def test_skips_and_says_what_is_missing(requirements, reason, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32" if "skip_windows" in requirements else sys.platform)
        mark = RunIf(**requirements)
    assert (mark.args, mark.kwargs["reason"]) == ((True,), f"Requires {reason}")


def test_runs_when_everything_is_there():
    assert RunIf(min_gpus=torch.cuda.device_count(), min_torch="2.8", packages="torch").args == (False,)


SUITE = """
import os
import pytest
from pytorch_lightning import Trainer
from lightning_zero.testing import BoringModel, RunIf

def test_ordinary():
    assert "PL_RUN_STANDALONE_TESTS" not in os.environ

@RunIf(standalone=True)
def test_passes():
    assert os.environ["PL_RUN_STANDALONE_TESTS"] == "1"

@RunIf(standalone=True)
def test_skips():
    pytest.skip("not today")

@RunIf(standalone=True)
def test_fails_late_on_rank_one():
    trainer = Trainer(strategy="ddp", accelerator="cpu", devices=2, max_steps=1, barebones=True)
    trainer.fit(BoringModel())
    assert trainer.global_rank == 0, "only rank one fails"
"""
WITH_PLUGIN = ("-p", "lightning_zero.testing.plugin")


@pytest.fixture
def run_suite(pytester):
    pytester.makepyfile(test_suite=SUITE)
    return pytester.runpytest


def test_standalone_tests_skip_without_the_plugin(run_suite):
    run_suite().assert_outcomes(passed=1, skipped=3)


@pytest.mark.parametrize("plugin", [(), WITH_PLUGIN])
def test_one_standalone_test_runs_in_place_with_lightnings_variable(run_suite, plugin, monkeypatch):
    monkeypatch.setenv("PL_RUN_STANDALONE_TESTS", "1")
    run_suite(*plugin, "test_suite.py::test_passes").assert_outcomes(passed=1)


@pytest.mark.slow
def test_the_plugin_counts_every_ranks_outcome(run_suite):
    result = run_suite(*WITH_PLUGIN, "-rs")
    result.assert_outcomes(passed=2, skipped=1, failed=1)
    result.stdout.fnmatch_lines(["*AssertionError: only rank one fails*", "SKIPPED*not today"])


@RunIf(standalone=True)
@pytest.mark.slow
def test_this_suite_runs_standalone_tests():
    assert os.environ["PL_RUN_STANDALONE_TESTS"] == "1"
