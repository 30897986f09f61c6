"""The report's whole path, on CPU ranks."""

import importlib
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch.distributed as dist

from lightning_zero.cli import demo
from lightning_zero.cli.gpt import MixtureShape, Shape
from lightning_zero.cli.training import Contender, LanguageModel

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


@pytest.fixture
def gpu_report(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "SHAPE", Shape(width=128, layers=1, tokens=32))
    monkeypatch.setattr(demo, "MIXTURE_SHAPE", MixtureShape(width=64, layers=1, tokens=8))
    return importlib.import_module("gpu_report")


def report_of(gpu_report, *arguments):
    """The exit code, and each part's verdict and text."""
    with pytest.raises(SystemExit) as ending:
        gpu_report.main([*arguments, "--cpu", "--shape", "32,2,8"])
    sections = re.findall(r"^## (\S+): (\w+) in \d+ s\n(.*?)(?=^## )", Path("gpu-report.md").read_text(), re.M | re.S)
    return ending.value.code, {name: (verdict, text) for name, verdict, text in sections}


def results_in(text):
    rows = [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")]
    return {row[0]: row[-1] for row in rows[2:]}


def without_gloos_lines(text):
    """Some versions of torch print a line on each rank, word by word, so that the ranks' lines mix."""
    words = r"\[Gloo\] Rank | is connected to | peer ranks\. |Expected number of connected peer ranks is : "
    return re.sub(rf"\[Gloo\] Rank (?:{words}|[\d\n])*", "", text)


def test_every_kind_of_part_passes(gpu_report, monkeypatch, capfd):
    monkeypatch.setitem(gpu_report.TESTS, "core", ["test_devices.py"])
    code, parts = report_of(gpu_report, "training", "one-rank", "all-gpus", "core")
    assert (code, {verdict for verdict, _ in parts.values()}) == (0, {"passed"}), parts
    trained = results_in(parts["training"][1])
    assert {"ddp", "zero1", "zero2", "zero3", "moe_ep", *gpu_report.ALGORITHMS} <= trained.keys()
    assert (trained["zero3"], trained["bytegrad"]) == ("exact", "lossy")
    for part in "one-rank", "all-gpus":
        assert list(results_in(parts[part][1])) == [
            *("ddp", "fsdp2", "zero1", "zero2", "zero3"),
            *("zero2_offload", "zero3_offload", "zero3_activations"),
        ]
    assert "3 passed" in parts["core"][1]
    output = capfd.readouterr().out
    assert without_gloos_lines(output) == Path("gpu-report.md").read_text()
    assert "says nothing about GPUs" in output


class Raises(LanguageModel):
    def training_step(self, batch):
        raise KeyError("a fault on the device")


class Hangs(LanguageModel):
    def on_train_start(self):
        threading.Event().wait() if self.global_rank else dist.barrier()


class Differs(LanguageModel):
    def training_step(self, batch):
        return 1.01 * super().training_step(batch)


def test_it_goes_on_past_errors_hangs_and_wrong_results(gpu_report, monkeypatch):
    modules = {"ddp": LanguageModel, "raises": Raises, "hangs": Hangs, "differs": Differs, "sound": LanguageModel}
    monkeypatch.setattr(gpu_report, "TIMED", list(modules))
    monkeypatch.setattr(gpu_report, "contenders", lambda _: {k: Contender("ddp", cls) for k, cls in modules.items()})
    run = gpu_report.Ranks.run

    def sooner_for_the_hang(ranks, function, args, seconds):
        return run(ranks, function, args, 10 if args[1].module_class is Hangs else seconds)

    monkeypatch.setattr(gpu_report.Ranks, "run", sooner_for_the_hang)
    monkeypatch.setitem(gpu_report.PARTS, "later", lambda setting: gpu_report.Section(True, ""))
    code, parts = report_of(gpu_report, "all-gpus", "later")
    verdict, text = parts["all-gpus"]
    assert (code, verdict, parts["later"][0]) == (1, "FAILED", "passed")
    assert list(results_in(text).values()) == ["DDP's", "FAILED", "FAILED", "WRONG", "DDP's"]
    assert "a fault on the device" in text
    assert re.search(r"Rank 0 is at.*barrier.*Rank 1 is at.*on_train_start", text, re.S)


HANGING_TESTS = """
import threading
from tests.ranks import on_ranks

def wait_for_ever():
    threading.Event().wait()

def test_hangs(device):
    on_ranks(wait_for_ever, device=device)

def test_comes_too_late(device):
    pass
"""


def test_a_test_that_hangs_ends_within_the_part_with_every_stack(gpu_report, monkeypatch, tmp_path):
    (tmp_path / "conftest.py").write_text("from tests.conftest import *")
    (tmp_path / "test_hanging.py").write_text(HANGING_TESTS)
    monkeypatch.setitem(gpu_report.TESTS, "core", [tmp_path / "test_hanging.py"])
    monkeypatch.setattr(gpu_report, "PART_SECONDS", gpu_report.GRACE_SECONDS + 40)
    code, parts = report_of(gpu_report, "core")
    assert code == 1
    assert re.search(r"Rank 0 is at.*wait_for_ever.*Rank 1 is at.*wait_for_ever", parts["core"][1], re.S)
    assert "1 tests have not run" in parts["core"][1]


def test_the_parts_hold_every_test_that_takes_a_gpu(gpu_report):
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", "--device=cuda"]
    listing = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    files = {Path(name) for name in re.findall(r"^tests/(\S+)::", listing, re.M)}
    paths = [path for paths in gpu_report.TESTS.values() for path in paths]
    assert {file: sum(map(file.is_relative_to, paths)) for file in files} == dict.fromkeys(files, 1)
    assert [path for path in paths if not any(file.is_relative_to(path) for file in files)] == []


def test_without_a_gpu_the_plain_command_says_so(tmp_path):
    command = [sys.executable, ROOT / "benchmarks" / "gpu_report.py"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "found no GPU, so nothing was run" in done.stderr
    assert not list(tmp_path.iterdir())
