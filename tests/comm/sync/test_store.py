"""Waits end, and nap longer as they go on."""

from datetime import timedelta
from types import SimpleNamespace

import pytest

from lightning_zero.comm.sync import store


@pytest.fixture
def backoff_loop(monkeypatch):
    """Those taken, on a clock that only they move."""
    taken = []
    clock = SimpleNamespace(sleep=taken.append, monotonic=lambda: sum(taken) + 1e-3 * len(taken))
    monkeypatch.setattr(store, "time", clock)
    return taken


def test_the_first_true_answer_ends_the_wait(backoff_loop):
    assert store.poll(iter(["", "", "here", "late"]).__next__, 60) == "here"
    assert len(backoff_loop) == 2


def test_it_asks_once_even_with_no_time(backoff_loop):
    assert [store.poll(lambda: "here", 0), store.poll(str, 0), backoff_loop] == ["here", "", []]


def test_it_gives_up_on_time(backoff_loop):
    assert store.poll(str, 10) == ""
    assert store.time.monotonic() == pytest.approx(10.1, abs=0.11)
    assert backoff_loop == sorted(backoff_loop)
    assert (backoff_loop[0], backoff_loop[-1]) == store.STORE[:2]


def test_a_device_is_not_left_idle_for_a_nap(backoff_loop):
    assert not store.completes_on_device(SimpleNamespace(is_completed=bool), timedelta(seconds=1))
    assert set(backoff_loop[:50]) == {0}
    assert max(backoff_loop) == 0.001
