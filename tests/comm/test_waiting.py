"""Waits end, and nap longer as they go on."""

from datetime import timedelta
from types import SimpleNamespace

import pytest

from lightning_zero.comm import waiting


@pytest.fixture
def naps(monkeypatch):
    """Those taken, on a clock that only they move."""
    taken = []
    clock = SimpleNamespace(sleep=taken.append, monotonic=lambda: sum(taken) + 1e-3 * len(taken))
    monkeypatch.setattr(waiting, "time", clock)
    return taken


def test_the_first_true_answer_ends_the_wait(naps):
    assert waiting.poll(iter(["", "", "here", "late"]).__next__, 60) == "here"
    assert len(naps) == 2


def test_it_asks_once_even_with_no_time(naps):
    assert [waiting.poll(lambda: "here", 0), waiting.poll(str, 0), naps] == ["here", "", []]


def test_it_gives_up_on_time(naps):
    assert waiting.poll(str, 10) == ""
    assert waiting.time.monotonic() == pytest.approx(10.1, abs=0.11)
    assert naps == sorted(naps)
    assert (naps[0], naps[-1]) == waiting.STORE[:2]


def test_a_device_is_not_left_idle_for_a_nap(naps):
    assert not waiting.completes_on_device(SimpleNamespace(is_completed=bool), timedelta(seconds=1))
    assert set(naps[:50]) == {0}
    assert max(naps) == 0.001
