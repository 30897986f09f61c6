import contextlib
import weakref
from types import SimpleNamespace
from unittest import mock

import torch

from lightning_zero.comm.streams import Handle, InFlightQueue

CPU = torch.device("cpu")


def work(log, name):
    return SimpleNamespace(wait=lambda: log.append(name))


def test_buffers_live_until_the_wait():
    log, buffer = [], torch.ones(1)
    alive = weakref.ref(buffer)
    transfer = Handle([work(log, "wait")], [buffer], CPU).then(lambda: log.append(alive() is not None))
    del buffer
    transfer.wait()
    assert (log, alive()) == (["wait", True], None)


def test_the_window_counts_only_heavy_transfers_and_keeps_their_order():
    log, window = [], InFlightQueue(1)
    for name, heavy in ("a", False), ("b", True), ("c", False):
        window.add(Handle([work(log, name)], [], CPU), heavy)
    assert log == []
    window.add(Handle([work(log, "d")], [], CPU))
    assert log == ["a", "b"]
    window.drain()
    assert log == ["a", "b", "c", "d"]


def test_a_transfer_ends_on_the_stream_that_began_it():
    log = []
    first, second = (
        SimpleNamespace(name=name, device=None, wait_stream=lambda other: log.append(f"join {other.name}"))
        for name in ("first", "second")
    )
    current = [first]

    @contextlib.contextmanager
    def use(stream):
        current.append(stream)
        yield
        current.pop()

    with mock.patch.multiple("torch.cuda", current_stream=lambda _: current[-1], stream=use):
        waiter = SimpleNamespace(wait=lambda: log.append(f"wait on {current[-1].name}"))
        transfer = Handle([waiter], [], torch.device("cuda")).then(lambda: log.append(f"free on {current[-1].name}"))
        with use(second):
            transfer.wait()
    assert log == ["wait on first", "free on first", "join first"]
