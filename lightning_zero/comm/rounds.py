"""Meetings of the ranks' hosts that do not wait for their devices."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_zero import _private_torch
from lightning_zero.comm import progress, streams
from lightning_zero.comm.board import BRIEF_SECONDS, Board
from lightning_zero.comm.waiting import completes_on_device
from lightning_zero.errors import RanksAbsentError

_SIGN_IN_AFTER = timedelta(seconds=0.5)


class Rounds:
    """Small all-reduces on a group and a stream of their own, so that no queued work stands before them."""

    def __init__(self, name: str, device: torch.device, timeout: timedelta) -> None:
        self._name, self._device, self._timeout = name, device, timeout
        self._group = dist.new_group(timeout=timeout)
        self._stream = torch.cuda.Stream(device, priority=-1) if streams.has_streams(device) else None
        self._count = 0
        self.failure: str | None = None  # after one, the ranks no longer agree on which round this is
        self.largest([0])  # NCCL connects on first use, and that cannot time out

    def largest(
        self, values: Sequence[int], limit: timedelta | None = None, explain: Callable[[str], str] = str
    ) -> list[int]:
        """The largest of the ranks' values. If they don't all come within `limit`, raise `explain(who came)`."""
        if self.failure is not None:
            raise RanksAbsentError(self.failure)
        if self._group.size() == 1:
            return list(values)
        self._count += 1
        progress.count(self._group)
        limit = min(limit or self._timeout, self._timeout)
        with torch.cuda.stream(self._stream) if self._stream is not None else contextlib.nullcontext():
            tensor = streams.to_device(torch.tensor(values, dtype=torch.int64, device="cpu"), self._device)
            work = _private_torch.all_reduce_max(tensor, self._group, limit)
            try:
                self._wait(work, limit)
            except RuntimeError as error:
                self.failure = explain(self._attendance(limit))
                if self._stream is not None:
                    self._group.abort()  # or its kernel would spin for ever
                raise RanksAbsentError(self.failure) from error
            if self._stream is not None:  # `tolist` alone would trip `torch.cuda.set_sync_debug_mode`
                tensor, copied = streams.to_host(tensor)
                copied.synchronize()
            return tensor.tolist()

    def _wait(self, work: Any, limit: timedelta) -> None:
        if not self._completes(work, _SIGN_IN_AFTER):
            with contextlib.suppress(RuntimeError):  # it only serves the error message
                Board(self._name, BRIEF_SECONDS).append(self._key, f"{self._group.rank()},")
            if not self._completes(work, limit):
                raise RuntimeError("The round timed out.")
        work.wait()

    def _completes(self, work: Any, limit: timedelta) -> bool:
        if self._stream is None:
            with contextlib.suppress(RuntimeError):  # a real error comes again from the final `wait`
                work.wait(limit)
                return True
            return bool(work.is_completed())
        return completes_on_device(work, limit)

    @property
    def _key(self) -> str:
        return f"round/{self._count}"

    def _attendance(self, limit: timedelta) -> str:
        present = {self._group.rank()}
        with contextlib.suppress(RuntimeError):  # the store may have gone with another rank
            present |= {int(rank) for rank in Board(self._name, BRIEF_SECONDS).read(self._key).split(",") if rank}
        absent = sorted(set(range(self._group.size())) - present)
        return (
            f"ranks {sorted(present)} came to it, and ranks {absent} had ended or did not come "
            f"within {limit.total_seconds():g} s"
        )
