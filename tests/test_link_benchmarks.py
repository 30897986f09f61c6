import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lightning_zero.testing import RunIf

pytestmark = pytest.mark.slow


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


def test_int8_sends_a_quarter_through_the_interface(benchmark, capsys):
    if reason := benchmark("namespaces").why_unavailable():
        pytest.skip(reason)
    benchmark("slow_link").main(["int8", "bytegrad", "--megabits=1000", "--untimed-steps=1", "--timed-steps=3"])
    shares = dict(re.findall(r"^(\w+) .* MB +([\d.]+)x", capsys.readouterr().out, re.MULTILINE))
    assert list(shares) == ["ddp", "int8", "bytegrad"]
    assert all(0.22 < float(shares[mode]) < 0.3 for mode in ("int8", "bytegrad")), shares


def test_compare_sends_through_the_slow_link(benchmark):
    if reason := benchmark("namespaces").why_unavailable():
        pytest.skip(reason)
    # In a process of its own, since it stays in the namespace.
    command = [sys.executable, benchmark("compare").__file__, "zero2", "--shape=128,2,8", "--rounds=1", "--link=200"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    milliseconds, mebibytes = re.search(r"^zero2 +([\d.]+) ms .* ([\d.]+) MiB", output, re.MULTILINE).groups()
    assert float(milliseconds) > 0.8 * 2 * float(mebibytes) * 2**20 * 8 / 200e3


@RunIf(packages=["matplotlib"])
@pytest.mark.parametrize("worst", [2.05, np.nan])
def test_convergence_fails_on_one_bad_seed(benchmark, worst, monkeypatch, capsys, tmp_path):
    convergence = benchmark("convergence")
    curves = {mode: np.full((2, convergence.VALIDATIONS), 2.0) for mode in ("ddp", "int8", "async", "ddp_powersgd")}
    curves["int8"][:, -1], curves["async"][0, -1], curves["ddp_powersgd"][:] = (2.0, 2.02), worst, 3.0
    monkeypatch.setattr(convergence, "launch", lambda *_: [curves])
    with pytest.raises(SystemExit, match=r"above DDP's loss: async$"):
        convergence.main(["--plot", str(tmp_path / "curves.png")])
    assert re.search(r"int8 +2.0100 +\+0.50% +\+1.00%", capsys.readouterr().out)
    assert (tmp_path / "curves.png").stat().st_size
