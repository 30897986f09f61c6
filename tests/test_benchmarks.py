import importlib
import re
import sys
from functools import partial
from pathlib import Path

import pytest

from lightning_zero.cli.gpt import Shape, parameter_sizes
from lightning_zero.cli.measure import Measurement
from lightning_zero.cli.text import python_reference
from lightning_zero.cli.training import Costs, Workload, train
from lightning_zero.launch import launch

pytestmark = pytest.mark.slow


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("compare")


@pytest.fixture
def large_model(compare):
    return importlib.import_module("large_model")


def fake_runs(compare, monkeypatch, runs):
    """Serve `(loss, costs)` pairs in turn instead of training, and return the labels that were asked for."""
    labels, remaining = [], iter(runs)

    def measure(workload, contender, label):
        labels.append(label.strip())
        loss, costs = next(remaining)
        return Measurement([loss, 1.0], costs, {})

    monkeypatch.setattr(compare, "measure", measure)
    return labels


def row(output, name):
    return next(" ".join(line.split()[1:]) for line in output.splitlines() if line.startswith(f"{name} "))


def train_each(workload, contenders, report):
    results = {}
    for name, contender in contenders.items():
        losses = []
        results[name] = losses, train(workload, contender, losses.append, keep_weights=False).costs
    return results


def test_every_contender_trains_as_ddp_does(compare):
    # One launch for them all, because a launch costs far more than the training.
    workload = Workload(python_reference(), Shape(128, 2, 8), steps=6, world_size=2, device_type="cpu")
    results, _ = launch(partial(train_each, workload, compare.contenders(2)), 2, print)
    ddp_losses, ddp_costs = results["ddp"]
    assert len(results) == 9
    for name, (losses, _) in results.items():
        assert losses == pytest.approx(ddp_losses, abs=1e-4), name
    if sys.platform == "linux":
        # An all-reduce between two ranks sends each gradient once.
        assert ddp_costs.sent_bytes_per_step == pytest.approx(4 * sum(parameter_sizes(workload.shape)), rel=0.02)
        assert results["fsdp2"][1].sent_bytes_per_step > results["fsdp2_no_reshard"][1].sent_bytes_per_step


def test_figures_are_medians_over_interleaved_rounds(compare, monkeypatch, capsys):
    runs = [(2.0, Costs(size / 1000, size * 2**20, None)) for size in (100, 40, 200, 50, 900, 70)]
    labels = fake_runs(compare, monkeypatch, runs)
    compare.main(["zero2", "--shape", "16,1,8"])
    assert labels == [f"round {number}/3 {name}" for number in (1, 2, 3) for name in ("ddp", "zero2")]
    assert row(capsys.readouterr().out, "zero2") == "50.0 ms 0.25x 50 MiB 0.25x n/a n/a 1.0000"


def test_a_missing_peer_is_named_and_the_rest_still_run(compare, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "fairscale", None)
    fake_runs(compare, monkeypatch, [(2.0, Costs(1, 1, 1))] * 2)
    compare.main(["fairscale2", "zero2", "--rounds", "1"])
    output = capsys.readouterr().out
    assert row(output, "fairscale2").startswith("did not run: No module named 'fairscale")
    assert "1.00x" in row(output, "zero2")


@pytest.mark.parametrize("wrong_loss", [2.01, float("nan")])
def test_another_loss_fails_the_run(compare, monkeypatch, wrong_loss):
    fake_runs(compare, monkeypatch, [(loss, Costs(1, 1, 1)) for loss in (2.0, wrong_loss, 2.0)])
    with pytest.raises(SystemExit, match=r"under: zero1$"):
        compare.main(["zero1", "zero2", "--rounds", "1"])


@pytest.mark.parametrize("arguments", [["zero9"], ["--shape", "huge"], ["--shape", "8,0,8"], ["--world", "0"]])
def test_bad_input_is_refused(compare, arguments):
    with pytest.raises(SystemExit, match=r"^2$"):
        compare.main(arguments)


def test_a_meta_model_trains_saves_and_resumes(large_model, tmp_path, capsys):
    # At this size a process's fixed costs exceed the budget.
    with pytest.raises(SystemExit, match=r"^Over budget: bf16-mixed, build and train, rank 0"):
        large_model.main(["--shape", "32,3,8", "--world", "2", "--precision", "bf16-mixed", f"--directory={tmp_path}"])
    output, progress = capsys.readouterr()
    assert re.findall(r"step (\d+), loss", progress) == ["1", "2", "3", "4"]
    phases = ("build and train", "save", "resume and train")
    assert re.findall(r"^([a-z ]+?) +(\d) +\d+ MiB", output, re.MULTILINE) == [(p, r) for p in phases for r in "01"]
    assert not list(tmp_path.iterdir())


def test_the_large_budget_follows_from_the_shape(large_model):
    budget = large_model.budget_of(large_model.SHAPE, world_size=4)
    assert budget.share == pytest.approx(16 * 403e6 / 4, rel=0.01)
    assert budget.unit == pytest.approx(4 * 12 * 1024**2, rel=0.01)
    assert budget.ddp == 5 * budget.share


def test_only_rank_0_may_hold_the_checkpoint_and_only_while_saving(large_model, monkeypatch):
    limit = int(large_model.budget_of(large_model.SHAPE, world_size=4).limit("save", rank=1))
    peaks = {"build and train": [limit] * 4, "save": [2 * limit, limit, limit, limit], "resume and train": [limit] * 4}
    monkeypatch.setattr(large_model, "measure_phases", lambda *_: peaks)
    large_model.main([])
    peaks["save"][1] = peaks["resume and train"][0] = limit + 1
    with pytest.raises(SystemExit, match=r"^Over budget: 32-true, save, rank 1; 32-true, resume and train, rank 0$"):
        large_model.main(["--precision", "32-true"])


def test_the_index_benchmark_finds_each_block(compare, capsys):
    importlib.import_module("checkpoint_index").main(["--world=8", "--layers=1"])
    assert re.search(r"^zero2 +[1-9].*\nzero3 +[1-9]", capsys.readouterr().out, re.MULTILINE)
