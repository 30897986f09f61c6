"""Communication in flight."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_zero.comm import streams


class Transfer:
    """Started collectives, the tensors that they use, and what to do once they are done.

    Note [Streams]: an asynchronous NCCL collective runs on the group's own stream, after all that is queued on the
    current one. `Work.wait()` makes the current stream wait for it, and never the host. The caching allocator gives
    freed memory back to the stream that allocated it, so buffers are held until that same stream has waited.
    """

    def __init__(self, works: Sequence[Any], buffers: Sequence[Tensor], device: torch.device) -> None:
        self._works = list(works)
        self._buffers = list(buffers)
        self._steps: list[Callable[[], object]] = []
        self._stream = torch.cuda.current_stream(device) if streams.has_streams(device) else None

    def then(self, step: Callable[[], object]) -> Transfer:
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
        self._works, self._buffers, self._steps = [], [], []


class Window:
    """The transfers in flight, oldest first. At most `size` of them hold memory that waiting would free."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._transfers: deque[tuple[Transfer, bool]] = deque()
        self._heavy = 0

    def __len__(self) -> int:
        return len(self._transfers)

    def add(self, transfer: Transfer, heavy: bool = True) -> None:
        self._transfers.append((transfer, heavy))
        self._heavy += heavy
        while self._heavy > self._size:
            self._wait_for_oldest()

    def drain(self) -> None:
        while self._transfers:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        self._transfers[0][0].wait()
        self._heavy -= self._transfers.popleft()[1]
