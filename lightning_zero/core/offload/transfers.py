"""Copies values between their homes and the device or the host, behind the computation.

On a GPU each direction has a stream. One thread reads and writes the disk, in the order of the requests. So a fetch
sees every store that was started before it, without the caller waiting for any.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm import streams
from lightning_zero.comm.streams import Handle, InFlightQueue
from lightning_zero.core.offload.stores import PAGE, Direction, HostStore, allocation_of, disk_of, whole_pages

T = TypeVar("T")

_MOST_STORES = 2  # in flight, since each holds its values in memory
_MOST_UNDECIDED = 4  # so that the host stays a few units ahead of the device


class Span(NamedTuple):
    """The bytes of neighbouring homes, and those of their copy."""

    home: Tensor
    copy: Tensor


class Fetched(NamedTuple):
    """Values on their way from their homes. A home that is already in the right place stands for itself."""

    values: list[Tensor]  # valid after `wait`
    spans: list[Span]
    handle: Handle

    def wait(self) -> list[Tensor]:
        self.handle.wait()
        return self.values


class _Undecided(NamedTuple):
    """A store that is needed only if a flag, which is on its way to the host, turns out to be set."""

    home: Tensor
    flag: Tensor
    arrived: torch.cuda.Event
    store: Callable[[], None]


class StagingPool:
    """Reuses staging buffers, since pinning memory is slow. One is free again once nobody has a view of it."""

    _MOST_WASTE = 6  # a buffer serves requests down to this fraction of its size

    def __init__(self, device: torch.device) -> None:
        self._store = HostStore(device)
        self._buffers: list[Tensor] = []  # smallest first
        self._own_users = 0

    def beside(self, homes: Sequence[Tensor]) -> list[Tensor]:
        """Return room for each run of bytes, in pages of its own. For a file's, at the same offset within a page."""
        if not homes:
            return []
        margins = [home.data_ptr() % PAGE if disk_of(home) else 0 for home in homes]
        sizes = (whole_pages(margin + len(home)) for margin, home in zip(margins, homes, strict=True))
        *starts, total = accumulate(sizes, initial=0)
        buffer = self._take(total)
        return [
            buffer[start + margin :][: len(home)] for start, margin, home in zip(starts, margins, homes, strict=True)
        ]

    def _take(self, nbytes: int) -> Tensor:
        free = [each for each in self._buffers if _users(each) == self._own_users]
        if fitting := [each for each in free if nbytes <= len(each) <= nbytes * self._MOST_WASTE]:
            return fitting[0]
        outgrown = {id(each) for each in free if len(each) < nbytes <= len(each) * self._MOST_WASTE}
        buffer = self._store.empty(whole_pages(nbytes + nbytes // 8), torch.uint8)
        self._own_users = _users(buffer)
        self._buffers = sorted([buffer, *(each for each in self._buffers if id(each) not in outgrown)], key=len)
        return buffer

    def clear(self) -> None:
        self._buffers = []


def _users(buffer: Tensor) -> int:
    return _private_torch.storage_users(buffer.untyped_storage())


class Transfers:
    """The copies of one model. All tensors must be dense, and a copy has the strides of its home.

    Attributes:
        drains: How often `drain` was called. A home may have been written to directly after each call.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.drains = 0
        self._has_streams = streams.has_streams(device)
        self._staging = StagingPool(device)
        self._stores = InFlightQueue(_MOST_STORES)
        self._undecided: deque[_Undecided] = deque()
        self._latest: dict[Direction, torch.cuda.Event] = {}

    @cached_property
    def _disk(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "lightning_zero-disk")

    @cached_property
    def _streams(self) -> dict[Direction, torch.cuda.Stream]:
        return {"upload": torch.cuda.Stream(self.device), "download": torch.cuda.Stream(self.device)}

    # From the homes

    @torch.inference_mode(False)
    def fetch(self, homes: Sequence[Tensor], to_host: bool = False) -> Fetched:
        """Start to bring these values to the device, or to the host."""
        to_host |= not self._has_streams
        elsewhere = [home for home in homes if disk_of(home) or streams.is_on_device(home) == to_host]
        runs = _runs([home for home in elsewhere if home.numel()])
        sources = [_bytes(run[0], sum(home.numel() for home in run)) for run in runs]
        copies = self._staging.beside(sources) if to_host else [self._on_device(len(each)) for each in sources]
        spans = list(map(Span, sources, copies))
        views = {id(home): view for run, copy in zip(runs, copies, strict=True) for home, view in _views(run, copy)}
        handle = Handle([], [*sources, *copies], self.device)
        if to_host:
            self._fetch_to_host(spans, handle)
            handle.then(partial(_wait_on_host, [home for home in homes if id(home) not in views]))
        else:
            self._fetch_to_device(spans, handle)
        return Fetched([views.get(id(home), home) for home in homes], spans, handle)

    def _fetch_to_host(self, spans: list[Span], handle: Handle) -> None:
        if on_disk := [span for span in spans if disk_of(span.home)]:
            handle.then(self._in_thread(_read, on_disk))
        if on_device := [(copy, home) for home, copy in spans if not disk_of(home)]:
            handle.then(self._copy(on_device, self._now(), "download").synchronize)

    def _fetch_to_device(self, spans: list[Span], handle: Handle) -> None:
        now = self._now()
        if on_host := [(copy, home) for home, copy in spans if not disk_of(home)]:
            handle.then(partial(self._join, self._copy(on_host, now, "upload")))
        if on_disk := [span for span in spans if disk_of(span.home)]:
            staged = self._staging.beside([span.home for span in on_disk])

            def read_and_upload() -> torch.cuda.Event:
                _read([Span(span.home, each) for span, each in zip(on_disk, staged, strict=True)])
                return self._copy(
                    [(span.copy, each) for span, each in zip(on_disk, staged, strict=True)], now, "upload"
                )

            uploaded = self._in_thread(read_and_upload)
            handle.then(partial(self._join_upload, uploaded, staged))

    def _join_upload(self, uploaded: Callable[[], torch.cuda.Event], staged: list[Tensor]) -> None:
        """It holds `staged`, which must not be reused before the current stream has waited for the upload."""
        self._join(uploaded())

    def read(self, home: Tensor, to_host: bool = False) -> Tensor:
        return self.fetch([home], to_host).wait()[0]

    @torch.inference_mode(False)
    def buffer_for(self, home: Tensor) -> Tensor:
        """Return uninitialized memory on the device, for values that will replace those of this 1-D home."""
        if self._has_streams or not home.numel():
            return torch.empty(len(home), dtype=home.dtype, device=self.device)
        return self._staging.beside([_bytes(home)])[0].view(home.dtype) if disk_of(home) else home

    # To the homes

    @torch.inference_mode(False)
    def store(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Start to copy values into homes, given in pairs of (home, values). The values must not change meanwhile."""
        spans = [Span(_bytes(home), _bytes(_laid_out_as(home, values))) for home, values in pairs if home.numel()]
        indirect = [span.home for span in spans if disk_of(span.home) and not _is_staged(span)]
        staged = dict(zip(map(id, indirect), self._staging.beside(indirect), strict=True))
        copies = [(staged.get(id(home), home), copy) for home, copy in spans if id(home) in staged or not disk_of(home)]
        handle = Handle([], [tensor for span in spans for tensor in span], self.device)
        self._copy_anywhere(copies, handle)
        if on_disk := [Span(home, staged.get(id(home), copy)) for home, copy in spans if disk_of(home)]:
            handle.then(self._in_thread(_write, on_disk))
            self._stores.drain()  # one write keeps the disk busy, and each further one would hold a staging buffer
        self._stores.add(handle)

    def write(self, home: Tensor, values: Tensor) -> None:
        self.store([(home, values)])
        self.drain()

    def _copy_anywhere(self, pairs: list[tuple[Tensor, Tensor]], handle: Handle) -> None:
        crossing: dict[Direction, list[tuple[Tensor, Tensor]]] = {}
        for target, source in pairs:
            if streams.is_on_device(target) != streams.is_on_device(source):
                crossing.setdefault("upload" if streams.is_on_device(target) else "download", []).append(
                    (target, source)
                )
            elif target.data_ptr() != source.data_ptr():
                _wait_on_host([target, source])
                target.copy_(source)
        for direction, each in crossing.items():
            handle.then(partial(self._join, self._copy(each, self._now(), direction)))

    def store_if(self, flag: Tensor, home: Tensor, store: Callable[[], None]) -> None:
        """Call `store` if this flag on the device is set. Reading it now would make the host wait for the device."""
        self._undecided.append(_Undecided(home, *streams.to_host(flag), store))
        while len(self._undecided) > _MOST_UNDECIDED:
            self._decide_oldest()

    def decide(self, home: Tensor) -> None:
        """Start the stores of `store_if` that this home needs."""
        while any(each.home is home for each in self._undecided):
            self._decide_oldest()

    def _decide_oldest(self) -> None:
        _, flag, arrived, store = self._undecided.popleft()
        arrived.synchronize()
        if flag.item():
            store()

    def drain(self) -> None:
        """Wait for all stores. Until the next transfer, the homes can then be used as ordinary tensors."""
        while self._undecided:
            self._decide_oldest()
        self._stores.drain()
        for event in list(self._latest.values()):
            event.synchronize()
        self.drains += 1

    def release(self) -> None:
        """Free the staging buffers."""
        self._staging.clear()

    # Streams

    def _on_device(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def _now(self) -> torch.cuda.Event:
        return torch.cuda.current_stream(self.device).record_event()

    def _join(self, event: torch.cuda.Event) -> None:
        torch.cuda.current_stream(self.device).wait_event(event)

    def _copy(
        self, pairs: list[tuple[Tensor, Tensor]], after: torch.cuda.Event, direction: Direction
    ) -> torch.cuda.Event:
        """Queue copies for pairs of (target, source), and return the event that follows them."""
        stream = self._streams[direction]
        allocations = {each for pair in pairs for each in map(allocation_of, pair) if each}
        # A download needs no such wait: `after` follows every upload whose values someone has waited for.
        downloads = {each.copies.get("download") for each in allocations if direction == "upload"}
        for event in filter(None, [after, *downloads]):
            stream.wait_event(event)
        with torch.cuda.stream(stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        done = self._latest[direction] = stream.record_event()
        for allocation in allocations:
            allocation.copies[direction] = done
        return done

    def _in_thread(self, function: Callable[..., T], *args: object) -> Callable[[], T]:
        """Queue a call on the disk's thread, and return a function that waits for its result."""
        return self._disk.submit(function, *args).result


def _read(spans: list[Span]) -> None:
    _wait_on_host([span.copy for span in spans])
    for home, staged in spans:
        disk_of(home).read(home, staged)  # type: ignore[union-attr]


def _write(spans: list[Span]) -> None:
    _wait_on_host([span.copy for span in spans])
    for home, staged in spans:
        disk_of(home).write(home, staged)  # type: ignore[union-attr]


def _wait_on_host(tensors: Sequence[Tensor]) -> None:
    """Wait until the device's copies have finished with this host memory."""
    for allocation in filter(None, set(map(allocation_of, tensors))):
        for event in list(allocation.copies.values()):
            event.synchronize()


def _is_staged(span: Span) -> bool:
    """Whether the disk can take these bytes from where they are."""
    is_host_memory = allocation_of(span.copy) is not None and not disk_of(span.copy)
    return is_host_memory and span.copy.data_ptr() % PAGE == span.home.data_ptr() % PAGE


def _bytes(tensor: Tensor, numel: int | None = None) -> Tensor:
    """View a dense tensor as bytes. With `numel`, the view goes on into the tensors that follow it in memory."""
    return tensor.data.as_strided((tensor.numel() if numel is None else numel,), (1,)).view(torch.uint8)


def _laid_out_as(home: Tensor, values: Tensor) -> Tensor:
    if (values.dtype, values.stride()) == (home.dtype, home.stride()) and not (values.is_conj() or values.is_neg()):
        return values
    return values.new_empty_strided(home.shape, home.stride(), dtype=home.dtype).copy_(values.detach())


def _runs(homes: list[Tensor]) -> list[list[Tensor]]:
    """Group the homes that lie end to end in one storage, so that one copy serves them all."""
    runs: list[list[Tensor]] = []
    end = None
    for home in sorted(homes, key=Tensor.data_ptr):
        storage = home.untyped_storage().data_ptr(), home.dtype
        if end != (storage, home.data_ptr()):
            runs.append([])
        runs[-1].append(home)
        end = storage, home.data_ptr() + home.nbytes
    return runs


def _views(run: list[Tensor], copy: Tensor) -> list[tuple[Tensor, Tensor]]:
    flat = copy.view(run[0].dtype)
    shift = flat.storage_offset() - run[0].storage_offset()
    return [(home, flat.as_strided(home.shape, home.stride(), home.storage_offset() + shift)) for home in run]
