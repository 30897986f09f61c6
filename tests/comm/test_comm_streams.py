import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from lightning_zero.comm.streams import CudaCommStream, Handle, ThreadCommStream

CPU = torch.device("cpu")


def test_a_thread_runs_the_later_stages_in_order_while_the_caller_goes_on():
    lane, arrived, log = ThreadCommStream(), threading.Event(), []
    slow = mock.Mock(wait=lambda: log.append(arrived.wait(timeout=60)))
    transfers = [lane.run(lambda: Handle([slow], [], CPU), lambda n=n: log.append(n), [], CPU) for n in "ab"]
    assert not log
    arrived.set()
    transfers[1].wait()
    assert log == [True, "a", True, "b"]


def test_a_threads_error_reaches_the_caller():
    lane = ThreadCommStream()
    failed, fine = (lane.run(lambda: Handle([], [], CPU), lambda n=n: 1 / n, [], CPU) for n in range(2))
    with pytest.raises(ZeroDivisionError):
        failed.wait()
    fine.wait()


def test_a_thread_ends_with_its_lane():
    before = set(threading.enumerate())
    lane = ThreadCommStream()
    (thread,) = set(threading.enumerate()) - before
    del lane
    thread.join(timeout=60)
    assert not thread.is_alive()


def test_only_a_side_stream_waits_between_stages():
    """With stand-ins for CUDA's streams, which record who waits for what."""
    log, device = [], torch.device("cuda")

    def new_stream(name):
        stream = mock.Mock(device=device, record_event=lambda: f"the end of {name}")
        stream.label = name
        stream.wait_stream = lambda other: log.append((name, other.label))
        stream.wait_event = lambda event: log.append((name, event))
        return stream

    current = [new_stream("compute")]

    @contextmanager
    def using(stream):
        current.append(stream)
        yield
        current.pop()

    def stage(name):
        return Handle([mock.Mock(wait=lambda: log.append((current[-1].label, name)))], [], device)

    def nested():
        lane.run(lambda: stage("second"), lambda: stage("third").wait(), [], device).wait()

    streams = mock.Mock(side_effect=map(new_stream, ["side", "other side"]))
    with mock.patch.multiple(torch.cuda, Stream=streams, stream=using, current_stream=lambda _: current[-1]):
        lane = CudaCommStream(device, width=2)
        transfer = lane.run(lambda: stage("first"), nested, [], device)
        lane.run(lambda: stage("next bucket"), lambda: None, [], device)
        transfer.wait()
    assert log == [
        *(("side", awaited) for awaited in ("compute", "first", "second", "third")),
        *(("other side", awaited) for awaited in ("compute", "next bucket")),
        ("compute", "the end of side"),
    ]
