"""Transfers of several stages that go on while the caller computes."""

from __future__ import annotations

import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import torch
from torch import Tensor

from lightning_zero.comm.transfer import Transfer

Start = Callable[[], Transfer]
Rest = Callable[[], object]

_this_thread = threading.local()


def on_lane_thread() -> bool:
    return getattr(_this_thread, "is_lane", False)


class Lane:
    """Every rank starts the same transfers on its lane, in the same order. This base class overlaps nothing."""

    def run(self, start: Start, rest: Rest, buffers: Sequence[Tensor], device: torch.device) -> Transfer:
        """Call `start`, wait for its transfer, and call `rest`, which waits for whatever it starts.

        Args:
            buffers: The caller's tensors that the stages use.
        """
        start().wait()
        rest()
        return Transfer([], buffers, device)


class StreamLane(Lane):
    """The stages are queued at once on a side stream, and only that stream waits between them. See Note [Streams]."""

    def __init__(self, device: torch.device, width: int) -> None:
        # Several, so that a bucket's first stage does not wait for the last stage of the one before.
        self._streams = [torch.cuda.Stream(device, priority=-1) for _ in range(width)]
        self._turns = itertools.cycle(self._streams)

    def run(self, start: Start, rest: Rest, buffers: Sequence[Tensor], device: torch.device) -> Transfer:
        current = torch.cuda.current_stream(device)
        if current in self._streams:
            return super().run(start, rest, buffers, device)
        side = next(self._turns)
        side.wait_stream(current)
        with torch.cuda.stream(side):
            super().run(start, rest, buffers, device)
        done = side.record_event()
        return Transfer([], buffers, device).then(lambda: current.wait_event(done))


class ThreadLane(Lane):
    """For gloo, where waiting blocks the host: a thread waits for the first stage and runs the others.

    The thread's order relative to the caller's differs between ranks, so it sends only under tags of its own, and a
    process group serves one lane only.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Transfer, Future[None]] | None] = queue.SimpleQueue()
        # A daemon, since after an exception it may wait for ranks that never come.
        threading.Thread(target=_serve, args=(self._jobs,), name="lightning_zero.lane", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def run(self, start: Start, rest: Rest, buffers: Sequence[Tensor], device: torch.device) -> Transfer:
        if on_lane_thread():
            return super().run(start, rest, buffers, device)
        done: Future[None] = Future()
        self._jobs.put((start().then(rest), done))
        return Transfer([], buffers, device).then(done.result)


def _serve(jobs: queue.SimpleQueue[tuple[Transfer, Future[None]] | None]) -> None:
    _this_thread.is_lane = True
    while job := jobs.get():
        _finish(*job)
        del job  # or its tensors would live until the next one


def _finish(transfer: Transfer, done: Future[None]) -> None:
    try:
        transfer.wait()
    except Exception as error:
        done.set_exception(error)
    else:
        done.set_result(None)
