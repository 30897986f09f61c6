"""Asynchronous communication: handles, the in-flight queue, and the streams that overlap it with computation.

A CUDA device queues its work, so the host runs ahead and waits only for the values that it reads. The helpers here are
careful not to make it wait anywhere else.
"""

from __future__ import annotations

import itertools
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import torch
from torch import Tensor

_PINNED_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


def has_streams(device: torch.device) -> bool:
    return device.type == "cuda"


def is_on_device(tensor: Tensor) -> bool:
    """Whether it is in a GPU's memory, and not in the host's."""
    return not tensor.is_cpu


def pin(pages: Tensor, device: torch.device) -> Callable[[], None]:
    """Pin host memory where it is, and return the function that unpins it."""
    runtime = torch.cuda.cudart()
    address = pages.data_ptr()
    with torch.cuda.device(device):
        torch.cuda.check_error(runtime.cudaHostRegister(address, pages.nbytes, _PINNED_FOR_ALL_DEVICES))

    def unpin() -> None:
        with torch.cuda.device(device):
            runtime.cudaHostUnregister(address)

    return unpin


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy CPU values to the device without blocking. A plain `to` would wait for all work on the current stream."""
    if device.type != "cuda":
        return values.to(device)
    with torch.cuda.device(device):  # or pinning would open a context on the current one
        return values.pin_memory().to(device, non_blocking=True)


def to_host(values: Tensor) -> tuple[Tensor, torch.cuda.Event]:
    """Queue a copy into pinned memory. The copy is valid once the returned event has completed."""
    copy = values.to("cpu", non_blocking=True)
    return copy, torch.cuda.current_stream(values.device).record_event()


class Pending(Protocol):
    """Anything that can be waited for, such as a `torch.distributed` work or a `Handle`."""

    def wait(self) -> object: ...


class Handle:
    """Collectives in flight, the tensors that they use, and the callbacks to run once they are done.

    An asynchronous NCCL collective runs on the group's own stream, after all that is queued on the current one.
    `Work.wait()` makes the current stream wait for it, and never the host. The caching allocator gives freed memory
    back to the stream that allocated it, so buffers are held until that same stream has waited.
    """

    def __init__(self, works: Sequence[Any], buffers: Sequence[Tensor], device: torch.device) -> None:
        self._works = list(works)
        self._buffers = list(buffers)
        self._steps: list[Callable[[], object]] = []
        self._stream = torch.cuda.current_stream(device) if has_streams(device) else None

    def then(self, step: Callable[[], object]) -> Handle:
        self._steps.append(step)
        return self

    def wait(self) -> None:
        if self._stream is None or self._stream == (current := torch.cuda.current_stream(self._stream.device)):
            self._complete()
            return
        with torch.cuda.stream(self._stream):
            self._complete()
        current.wait_stream(self._stream)

    def _complete(self) -> None:
        for work in self._works:
            work.wait()
        with torch.no_grad():
            for step in self._steps:
                step()
        self._works = []
        self._buffers = []
        self._steps = []


class InFlightQueue:
    """The handles in flight, oldest first.

    A handle is *heavy* if it holds memory that waiting for it would free. `add` waits for the oldest handles until at
    most `size` heavy ones are left.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._handles: deque[tuple[Handle, bool]] = deque()
        self._heavy = 0

    def __len__(self) -> int:
        return len(self._handles)

    def add(self, handle: Handle, heavy: bool = True) -> None:
        self._handles.append((handle, heavy))
        self._heavy += heavy
        while self._heavy > self._size:
            self._wait_for_oldest()

    def forget(self, handles: Iterable[Handle]) -> None:
        """Drop these light handles, for which someone else will wait."""
        gone = set(handles)
        self._handles = deque(entry for entry in self._handles if entry[0] not in gone)

    def drain(self) -> None:
        while self._handles:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        self._handles[0][0].wait()
        self._heavy -= self._handles.popleft()[1]


Start = Callable[[], Handle]
Rest = Callable[[], object]

_this_thread = threading.local()


def on_comm_thread() -> bool:
    return getattr(_this_thread, "is_comm_thread", False)


class CommStream:
    """Runs communication that has several stages, each of which must wait for the one before.

    Every rank must start the same operations on it, in the same order. This base class runs them in line, and the
    subclasses overlap them with the caller's computation.
    """

    def run(self, start: Start, rest: Rest, buffers: Sequence[Tensor], device: torch.device) -> Handle:
        """Call `start`, wait for the handle that it returns, and call `rest`, which waits for whatever it starts.

        Args:
            buffers: The caller's tensors that the stages use.
        """
        start().wait()
        rest()
        return Handle([], buffers, device)


class CudaCommStream(CommStream):
    """Queues all stages at once on a side stream, so only that stream waits between them. See `Handle` on streams."""

    def __init__(self, device: torch.device, width: int) -> None:
        # With several streams, a bucket's first stage need not wait for the last stage of the bucket before.
        self._streams = [torch.cuda.Stream(device, priority=-1) for _ in range(width)]
        self._round_robin = itertools.cycle(self._streams)

    def run(self, start: Start, rest: Rest, buffers: Sequence[Tensor], device: torch.device) -> Handle:
        current = torch.cuda.current_stream(device)
        if current in self._streams:
            return super().run(start, rest, buffers, device)
        side = next(self._round_robin)
        side.wait_stream(current)
        with torch.cuda.stream(side):
            super().run(start, rest, buffers, device)
        done = side.record_event()
        return Handle([], buffers, device).then(lambda: current.wait_event(done))


class ThreadCommStream(CommStream):
    """For gloo, where waiting blocks the host: a thread waits for the first stage and runs the others.

    How the thread's sends interleave with the caller's differs between ranks. The thread therefore uses tags of its
    own, and a process group may be used by only one such stream.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Handle, Future[None]] | None] = queue.SimpleQueue()
        # The thread is a daemon, since after an exception it may wait for ranks that never arrive.
        threading.Thread(target=_serve, args=(self._jobs,), name="lightning_zero-comm", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def run(self, start: Start, rest: Rest, buffers: Sequence[Tensor], device: torch.device) -> Handle:
        if on_comm_thread():
            return super().run(start, rest, buffers, device)
        done: Future[None] = Future()
        self._jobs.put((start().then(rest), done))
        return Handle([], buffers, device).then(done.result)


def _serve(jobs: queue.SimpleQueue[tuple[Handle, Future[None]] | None]) -> None:
    _this_thread.is_comm_thread = True
    while job := jobs.get():
        _finish(*job)
        del job  # or its tensors would live until the next job


def _finish(handle: Handle, done: Future[None]) -> None:
    try:
        handle.wait()
    except Exception as error:
        done.set_exception(error)
    else:
        done.set_result(None)
