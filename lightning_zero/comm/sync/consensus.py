"""Small collectives by which the ranks reach the same decision, or notice that they have diverged.

`AllReduceMax`, and the `DesyncCheck` that is built on it, need not block the host. The others do, though
`TimedAllReduce` does not wait for the work that is queued on the device.
"""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import secrets
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_zero.comm import streams
from lightning_zero.comm.streams import Handle
from lightning_zero.comm.sync import watchdog
from lightning_zero.comm.sync.waiting import SyncPoint
from lightning_zero.errors import RanksAbsentError, SetupError


class AllReduceMax:
    """An asynchronous all-reduce of the ranks' integers to their elementwise maxima. Only `read` waits for a GPU."""

    def __init__(self, values: Sequence[int], device: torch.device, group: dist.ProcessGroup | None = None) -> None:
        host = torch.frombuffer(array("q", values), dtype=torch.int64)
        self._values = streams.to_device(host, device)
        self.work = dist.all_reduce(self._values, dist.ReduceOp.MAX, group, async_op=True)
        self._handle = Handle([self.work], [self._values], device)
        self._copied: torch.cuda.Event | None = None

    def prefetch(self) -> None:
        """Queue the copy to the host now, so that a later `read` need not wait for the work queued in between."""
        if streams.has_streams(self._values.device):
            self._handle.wait()
            self._values, self._copied = streams.to_host(self._values)

    def is_done(self) -> bool:
        return self._copied is not None and self._copied.query()

    def discard(self) -> None:
        self._handle.wait()

    def read(self) -> list[int]:
        self._handle.wait()
        if self._copied is not None:
            self._copied.synchronize()
        return self._values.tolist()


def gather_objects(value: Any, device: torch.device, group: dist.ProcessGroup | None = None) -> list[Any]:
    values = [value] * dist.get_world_size(group)
    if len(values) > 1 and not is_fake_backend():
        # `all_gather_object` uses the current CUDA device.
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            dist.all_gather_object(values, value, group)
    return values


def merge_dicts(own: dict[int, Any], count: int, device: torch.device, group: dist.ProcessGroup) -> dict[int, Any]:
    """Merge the ranks' dicts, whose keys are in `range(count)`. For each key, the lowest rank that has it wins.

    Only that rank sends its value. With `gather_objects`, every rank would unpickle every rank's copy.
    """
    rank = group.rank()
    size = group.size()
    if size == 1 or not count or is_fake_backend():
        return own
    lowest = AllReduceMax([-rank if key in own else -size for key in range(count)], device, group).read()
    won = {key: value for key, value in own.items() if lowest[key] == -rank}
    merged: dict[int, Any] = {}
    for message in _gather_bytes(pickle.dumps(won) if won else b"", device, group):
        merged |= pickle.loads(message)
    return merged


def _gather_bytes(own: bytes, device: torch.device, group: dist.ProcessGroup) -> list[bytes]:
    """Return the ranks' messages that are not empty. They are summed, as an all-gather would pad all to the longest."""
    rank = group.rank()
    lengths = AllReduceMax([len(own) * (other == rank) for other in range(group.size())], device, group).read()
    bounds = list(accumulate(lengths, initial=0))
    if not bounds[-1]:
        return []
    padded = bytearray(bounds[-1])
    padded[bounds[rank] : bounds[rank + 1]] = own
    messages = torch.frombuffer(padded, dtype=torch.uint8).to(device)
    dist.all_reduce(messages, group=group)
    data = messages.cpu().numpy().tobytes()
    return [data[start:stop] for start, stop in pairwise(bounds) if stop > start]


def same_everywhere(value: object, device: torch.device, group: dist.ProcessGroup | None = None) -> bool:
    """Whether `repr(value)` is the same on every rank."""
    if dist.get_world_size(group) == 1:
        return True
    digest = int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7], "big")
    return AllReduceMax([digest, -digest], device, group).read() == [digest, -digest]


def on_any_rank(flag: bool, device: torch.device, group: dist.ProcessGroup | None = None) -> bool:
    return bool(AllReduceMax([flag], device, group).read()[0])


def fresh_name(device: torch.device, group: dist.ProcessGroup) -> str:
    """Agree on a random prefix for keys in the store, which may still hold the keys from before a restart."""
    return f"lightning_zero/{AllReduceMax([secrets.randbits(62)], device, group).read()[0]}"


def first_failure(message: str | None, device: torch.device, group: dist.ProcessGroup | None = None) -> str | None:
    """Every rank passes its own failure or None, and gets that of the lowest rank that has one."""
    if not on_any_rank(message is not None, device, group):
        return None
    messages = gather_objects(message, device, group)
    failures = {rank: text for rank, text in enumerate(messages) if text is not None}
    rank = min(failures)
    return failures[rank] if len(failures) == len(messages) else f"On rank {rank}: {failures[rank]}"


@contextlib.contextmanager
def fail_together(describe: Callable[[Exception], str], device: torch.device | None) -> Iterator[None]:
    """If the block raises on any rank, raise a `SetupError` with `describe(error)` on all of them.

    Pass None for `device` if the ranks cannot communicate. Only this rank's own error is then raised.
    """
    cause: Exception | None = None
    try:
        yield
    except Exception as error:
        cause = error
    failure = None if cause is None else describe(cause)
    if device is not None:
        failure = first_failure(failure, device)
    if failure:
        raise SetupError(failure) from cause


def is_fake_backend() -> bool:
    """Whether torch's fake backend simulates the other ranks, as in a unit test."""
    return dist.get_backend() == "fake"


class Claim(NamedTuple):
    """A value that the ranks compare, and the error message for when it differs. With None it may differ."""

    value: bytes
    complaint: str | None


class DesyncCheck:
    """Notices when ranks are about to run different collectives, which would hang or mix up their results.

    Before each backward pass and each step, every rank announces a few claims in one small all-reduce. These all have
    the same size, so they match even when the collectives that follow them would not.

    Attributes:
        is_unanimous: Whether all claims of the last verified announcement were the same on every rank.
    """

    SIZE = 4

    def __init__(self, group: dist.ProcessGroup, device: torch.device, sync_point: SyncPoint) -> None:
        self.is_unanimous = True
        self._group = group
        self._device = device
        self._sync_point = sync_point
        self._stream = torch.cuda.Stream(device, priority=-1) if streams.has_streams(device) else None
        self._pending: tuple[AllReduceMax, tuple[Claim, ...]] | None = None
        self._is_aborted = False

    @property
    def is_waiting(self) -> bool:
        """Whether an announcement may still be in flight. On a GPU, that of the last step is never read."""
        return self._is_aborted or (self._pending is not None and not self._pending[0].is_done())

    def announce(self, *claims: Claim) -> None:
        """Verify the previous announcement and start a new one. The first claim identifies the collectives to come."""
        self.verify()
        digests = [zlib.crc32(claim.value) for claim in claims] + [0] * (self.SIZE - len(claims))
        self._sync_point.enter(self._group)
        # Only a side stream waits for it. If the compute stream did, it could deadlock with another rank's, which waits
        # for a bucket of another model that this rank has yet to reduce.
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with _on(self._stream):
            maximum = AllReduceMax([*digests, *(-digest for digest in digests)], self._device, self._group)
            maximum.prefetch()
        self._pending = maximum, claims

    def verify_before_blocking(self) -> None:
        """Verify at once on the CPU, where waiting for a mismatched collective would hang. A GPU can verify later."""
        if not streams.has_streams(self._device):
            self.verify()

    def wait_for_all(self, what: str, explain: Callable[[str], str]) -> None:
        """Verify an announcement that other ranks may never make, since they may be in a collective of their own."""
        assert self._pending is not None
        self._sync_point.wait_for(self._pending[0].work, self._group, self._device, what, None, explain)
        self.verify()

    def verify(self) -> None:
        """Raise if the ranks' last claims differ. On a GPU this waits only for work queued before the announcement."""
        if self._pending is None:
            return
        maximum, claims = self._pending
        self._pending = None
        with _on(self._stream):
            extremes = maximum.read()
        differing = [index for index in range(len(claims)) if extremes[index] != -extremes[index + self.SIZE]]
        self.is_unanimous = not differing
        for index in differing:
            if (complaint := claims[index].complaint) is not None:
                if index == 0 and streams.has_streams(self._device):  # mismatched collectives are queued already
                    self._is_aborted = True
                    watchdog.abort_collectives(complaint, self._device)
                raise RuntimeError(complaint)


def _on(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)


class TimedAllReduce:
    """Small all-reduces that can be given up. They have their own group and stream, so no queued work delays them."""

    def __init__(self, sync_point: SyncPoint, group: dist.ProcessGroup, device: torch.device) -> None:
        self._sync_point = sync_point
        self._device = device
        self._group = group
        self._stream = torch.cuda.Stream(device, priority=-1) if streams.has_streams(device) else None
        self.failure: str | None = None  # it is final, since the ranks no longer agree on which round this is
        self.largest([0], "Setting up")  # NCCL connects on first use, and that cannot time out

    def largest(
        self, values: Sequence[int], what: str, limit: timedelta | None = None, explain: Callable[[str], str] = str
    ) -> list[int]:
        """Return the elementwise maxima of the ranks' values. The other arguments are those of `SyncPoint.wait_for`."""
        if self.failure is not None:
            raise RanksAbsentError(self.failure)
        if self._group.size() == 1:
            return list(values)
        self._sync_point.enter(self._group)
        with _on(self._stream):
            tensor = streams.to_device(torch.tensor(values, dtype=torch.int64, device="cpu"), self._device)
            work = dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group, async_op=True)
            try:
                self._sync_point.wait_for(work, self._group, self._device, what, limit, explain)
            except RanksAbsentError as error:
                self.failure = str(error)
                raise
            if self._stream is not None:  # `tolist` alone would trip `torch.cuda.set_sync_debug_mode`
                tensor, copied = streams.to_host(tensor)
                copied.synchronize()
            return tensor.tolist()
