"""Runs the code for CUDA and NCCL on CPU tensors, and finds what would be a deadlock on a GPU.

Unlike in `fake_cuda`, collectives are asynchronous. The host plays the compute stream, so it blocks wherever that
stream would wait. A side stream only notes what it has to wait for.
"""

import weakref
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from lightning_zero import _private_torch
from lightning_zero.comm import mesh, streams

REAL_WAIT = dist.Work.wait


class Device:
    def __init__(self, seconds):
        self.limit = timedelta(seconds=seconds)
        self.current = self.compute = Stream(self)

    @contextmanager
    def using(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    def finish(self, works):
        for work in works:
            try:
                REAL_WAIT(work, self.limit)
            except RuntimeError as error:
                raise AssertionError("deadlock: another rank cannot reach this collective") from error


class Event:
    def __init__(self, gpu, works):
        self.gpu, self.works = gpu, works

    def query(self):
        return True

    def synchronize(self):
        self.gpu.finish(self.works)


class Stream:
    device = torch.device("cpu")

    def __init__(self, gpu):
        self.gpu, self.works = gpu, []

    def wait_for(self, works):
        if self is self.gpu.compute:
            self.gpu.finish(works)
        else:
            self.works += works

    def record_event(self):
        return Event(self.gpu, list(self.works))

    def wait_event(self, event):
        self.wait_for(event.works)

    def wait_stream(self, other):
        self.wait_for(other.works)


@contextmanager
def streams_played_by_host(seconds=60):
    """For a rank on gloo, which should build its model inside."""
    gpu = Device(seconds)
    patches = [
        (mesh, "_caches", weakref.WeakKeyDictionary()),
        (streams, "has_streams", lambda device: True),
        (streams, "to_host", lambda values: (values, gpu.current.record_event())),
        (_private_torch, "backend_name", lambda group, device: "nccl"),
        (torch.cuda, "Stream", lambda device=None, priority=0: Stream(gpu)),
        (torch.cuda, "current_stream", lambda device=None: gpu.current),
        (torch.cuda, "stream", gpu.using),
        (dist.Work, "wait", lambda work, *_: gpu.current.wait_for([work])),
    ]
    with ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield
