import argparse
import re
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from lightning_zero.cli import demo
from lightning_zero.cli.gpt import MixtureShape, Shape, TransformersShape
from lightning_zero.cli.main import main
from lightning_zero.cli.measure import Measurement, choose_device_type
from lightning_zero.cli.training import Costs, Workload, train
from tests.ranks import on_ranks


def rows(table):
    cells = (re.split(r" {3,}", line) for line in table.splitlines())
    return {name: figures for name, *figures in cells}


@pytest.mark.slow
def test_zero2_learns_a_file_as_ddp_does_in_less_memory(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(demo, "SHAPE", Shape(width=512, layers=4, tokens=8))
    monkeypatch.setattr(demo, "TOTAL_BATCHES", 24)
    monkeypatch.chdir(tmp_path)
    text = tmp_path / "text.txt"
    text.write_text("to be or not to be\n" * 10, encoding="utf-16")

    main(["demo", "--text", "text.txt", "--accelerator", "cpu"])

    output, progress = capfd.readouterr()
    table = rows(output)
    assert "190 bytes" in output
    ddp_loss, our_loss = map(float, table["loss, last 10 steps"])
    assert our_loss == pytest.approx(ddp_loss, abs=2e-4)
    assert our_loss < float(table["loss, first step"][1]) / 2
    assert float(table["largest weight difference"][0]) < 1e-4
    assert float(table["peak memory per rank"][2].removesuffix("x")) < 1
    assert all(re.match(r"(ddp|zero2) +(starting|\[)", line) for line in progress.splitlines())
    assert list(tmp_path.iterdir()) == [text]


def train_with_each(rank, options):
    """As the demo would, but on tiny models and in one launch."""
    demo.configure(parser := argparse.ArgumentParser())
    results = {}
    for line in options:
        shape = (MixtureShape if "moe_ep" in line else TransformersShape if "chunked" in line else Shape)(
            width=128, layers=1, tokens=8
        )
        run = partial(train, Workload(bytes(range(64)), shape, 5, 2, "cpu"), keep_weights=True)
        contenders = demo.contenders(parser.parse_args(line.split()), shape)
        ddp, ours = (run(contender, float).weights for contender in contenders)
        results[line] = max(((ours[name] - weight).abs().max() for name, weight in ddp.items()), default=None)
    return results


def test_every_option_reaches_its_strategy():
    exact = ["--strategy moe_ep", "--tensor-parallel-size 2", "--strategy bagua", "--strategy zero3 --shard-size 1"]
    exact += ["--strategy zero2_offload", "--strategy zero3 --offload-parameters --activation-checkpointing"]
    exact += ["--context-parallel-size 2"]
    exact += ["--chunked-loss"] * bool(find_spec("transformers"))
    lossy = ["--compression int8", "--strategy qadam", "--strategy decentralized"]
    differences, _ = on_ranks(train_with_each, args=(exact + lossy,))
    assert [line for line, difference in differences.items() if difference < 3e-5] == exact
    assert all(difference < 0.02 for difference in differences.values())


def test_the_table_shows_what_was_measured():
    ddp = Measurement([5.0] + [2.0] * 10, Costs(0.2, None, None), {"a": torch.zeros(2), "b": torch.ones(2)})
    ours = Measurement([4.0] + [3.0] * 10, Costs(0.1, None, None), {"a": torch.zeros(2), "b": torch.tensor([1, 0.75])})
    assert rows(demo.format_comparison(ddp, ours, "zero1")) == {
        "": ["ddp", "zero1", "zero1 / ddp"],
        "loss, first step": ["5.0000", "4.0000"],
        "loss, last 10 steps": ["2.0000", "3.0000"],
        "largest weight difference": ["0.25"],
        "step time": ["200.0 ms", "100.0 ms", "0.50x"],
        "peak memory per rank": ["n/a", "n/a", "n/a"],
        "sent per rank and step": ["n/a", "n/a", "n/a"],
    }


@pytest.mark.parametrize(("gpus", "expected"), [(0, "cpu"), (1, "cpu"), (2, "cuda"), (8, "cuda")])
def test_benchmarks_use_gpus_when_every_rank_gets_one(monkeypatch, gpus, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert choose_device_type(world_size=2) == expected


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required: COMMAND"),
        (["demo", "--strategy", "zero9"], "zero9.*ddp.*zero1.*zero2"),
        (["demo", "--strategy", "zero2_spawn"], "invalid choice"),
        (["demo", "--strategy", "bytegrad", "--compression", "int8"], "--compression needs one of zero1.*not bytegrad"),
        (["demo", "--offload-parameters"], "`offload_parameters` must be None below stage 3"),
        (["demo", "--offload-optimizer", "empty.txt"], "cannot use the folder .*empty.txt"),
        (["demo", "--shard-size", "3"], "--shard-size must divide --devices"),
        (["demo", "--devices", "3", "--tensor-parallel-size", "3"], "8 heads"),
        (["demo", "--tensor-parallel-size", "2", "--context-parallel-size", "2"], "must divide --devices"),
        (["demo", "--accelerator", "GPU"], "no CUDA GPU.*--accelerator cpu"),
        (["demo", "--devices", "0"], "1 or more"),
        (["demo", "--devices", "-1"], "1 or more"),
        (["demo", "--devices", "100000"], "room for at most"),
        (["demo", "--devices", "two"], "1 or more"),
        (["demo", "--text", "missing.txt"], "missing.txt.*No such file"),
        (["demo", "--text", "."], "directory"),
        (["demo", "--text", "empty.txt"], "is empty"),
        (["demo", "--text", "short.txt"], "too short"),
    ],
)
def test_bad_input_is_one_line_before_any_launch(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.delattr(demo, "measure")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("x" * demo.SHAPE.tokens)
    with pytest.raises(SystemExit, match=r"^2$"):
        main(arguments)
    [line] = capsys.readouterr().err.splitlines()
    assert re.search(cause, line)


def test_the_ranks_must_fit_the_containers_memory(tmp_path, monkeypatch, capsys):
    (tmp_path / "memory.max").write_text(f"{2 * 2**30}\n")
    monkeypatch.setattr("lightning_zero.planning.budget._CONTROL_GROUPS", tmp_path)
    demo.configure(parser := argparse.ArgumentParser())
    assert parser.parse_args(["--devices", "4"]).devices == 4
    with pytest.raises(SystemExit, match=r"^2$"):
        parser.parse_args(["--devices", "5"])
    assert "at most 4" in capsys.readouterr().err
