"""Small exchanges by which ranks reach the same decision. All but `Tally` block the host: none is for a hot path."""

from __future__ import annotations

import hashlib
import secrets
from array import array
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

from lightning_zero.comm import streams
from lightning_zero.comm.transfer import Transfer


class Tally:
    """The largest of the ranks' integers, position by position. The host waits only if it reads the result."""

    def __init__(self, values: Sequence[int], device: torch.device, group: dist.ProcessGroup | None = None) -> None:
        host = torch.frombuffer(array("q", values), dtype=torch.int64)
        self._values = streams.to_device(host, device)
        work = dist.all_reduce(self._values, dist.ReduceOp.MAX, group, async_op=True)
        self._transfer = Transfer([work], [self._values], device)
        self._copied: torch.cuda.Event | None = None

    def prefetch(self) -> None:
        """Queue the copy to the host now, so that a later `read` need not wait for the work queued in between."""
        if streams.has_streams(self._values.device):
            self._transfer.wait()
            self._values, self._copied = streams.to_host(self._values)

    def is_done(self) -> bool:
        return self._copied is not None and self._copied.query()

    def discard(self) -> None:
        self._transfer.wait()

    def read(self) -> list[int]:
        self._transfer.wait()
        if self._copied is not None:
            self._copied.synchronize()
        return self._values.tolist()


def gather_objects(value: Any, device: torch.device, group: dist.ProcessGroup | None = None) -> list[Any]:
    values = [value] * dist.get_world_size(group)
    if len(values) > 1 and not is_fake():
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():  # it uses the current one
            dist.all_gather_object(values, value, group)
    return values


def same_everywhere(value: object, device: torch.device, group: dist.ProcessGroup | None = None) -> bool:
    """Whether `repr(value)` is the same on every rank."""
    digest = int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7], "big")
    return Tally([digest, -digest], device, group).read() == [digest, -digest]


def on_any_rank(flag: bool, device: torch.device, group: dist.ProcessGroup | None = None) -> bool:
    return bool(Tally([flag], device, group).read()[0])


def fresh_name(device: torch.device, group: dist.ProcessGroup) -> str:
    """For the ranks' keys in the store, which outlives a restarted job."""
    return f"lightning_zero/{Tally([secrets.randbits(62)], device, group).read()[0]}"


def first_failure(message: str | None, device: torch.device) -> str | None:
    """Every rank reports its failure or None, and learns the lowest failing rank's."""
    if not on_any_rank(message is not None, device):
        return None
    failures = {rank: text for rank, text in enumerate(gather_objects(message, device)) if text is not None}
    rank = min(failures)
    return failures[rank] if len(failures) == dist.get_world_size() else f"On rank {rank}: {failures[rank]}"


def is_fake() -> bool:
    """Whether the other ranks are only imagined, as in a unit test."""
    return dist.get_backend() == "fake"
