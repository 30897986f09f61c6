import sys
from types import SimpleNamespace

import pytest
import torch

from lightning_zero.cli import training
from lightning_zero.cli.training import WARM_UP_STEPS, Meter


def costs_of(durations, monkeypatch):
    clock = iter(torch.tensor([0, *durations]).cumsum(0).tolist())
    monkeypatch.setattr(training, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    meter = Meter(torch.device("cpu"))
    for _ in range(len(durations) + 1):
        meter.mark()
    return meter.costs()


def test_step_time_is_the_median_after_the_warm_up(monkeypatch):
    assert costs_of([100] * WARM_UP_STEPS + [1, 2, 30], monkeypatch).step_seconds == 2


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has its own memory counter")
def test_a_platform_without_counters_gives_no_figures(monkeypatch, tmp_path):
    monkeypatch.setattr(training, "Path", lambda *_: tmp_path / "missing")
    assert costs_of([1] * (WARM_UP_STEPS + 1), monkeypatch) == (1, None, None)
