"""Keeps the tensors that autograd saves in pinned host memory, until the backward pass nears them.

Each direction has a stream of its own, and the host never waits. Device memory is allocated and freed on the compute
stream, which first waits for the copy that uses it. So the computation slows down to the speed of the link, rather than
let the copies in flight pile up.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.hooks import RemovableHandle

from lightning_zero import _private_torch
from lightning_zero.activations._private_torch import WeakStorage, backward_retains_graph
from lightning_zero.activations.saved import PLAIN, VersionWatch, is_dense, span
from lightning_zero.core.params.saved_weights import changed_in_place
from lightning_zero.core.patch import has_forward

LEAST_BYTES = 2**18  # a smaller copy costs more in launches than it saves
IN_FLIGHT_BYTES = 2**28  # in each direction, unless one tensor is larger
_MOST_WASTE = 4  # a copy has at most this many times the bytes of the tensor that it was made for
_LOOKAHEAD = 64  # how many earlier ranges a prefetch considers


def pinned_bytes(count: int) -> Tensor:
    """torch's caching allocator reuses pinned memory only after the copies that use it."""
    return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=True)


class _Range:
    """Bytes of one storage that have been copied to the host. All saved tensors that view them share it.

    Attributes:
        number: Its place in the order of the forward pass.
        fetched: The bytes on the device, once the backward pass has asked for them.
    """

    def __init__(self, number: int, source: Tensor, host: Tensor, stored: torch.cuda.Event) -> None:
        self.number = number
        self.host = host
        self.stored = stored
        self.fetched: Tensor | None = None
        self._storage = WeakStorage(source.untyped_storage())
        self._start = int(source.storage_offset())

    def original(self) -> Tensor | None:
        """Return the bytes where they were, if something else has kept them there."""
        storage = self._storage.get()
        if storage is None or storage.nbytes() < self._start + len(self.host):
            return None
        return _bytes_of(storage, self._start, len(self.host))


class _Offloaded(NamedTuple):
    """What autograd holds in place of a saved tensor."""

    range: _Range
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int  # in elements, from the start of the range
    watch: VersionWatch


class _Copy(NamedTuple):
    """A copy in flight, which keeps the memory at both of its ends."""

    done: torch.cuda.Event
    device_bytes: Tensor
    host_bytes: Tensor


class ActivationOffload:
    """The saved-tensor hooks of one model on a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._compute: Any = None
        self._count = 0
        self._by_number: weakref.WeakValueDictionary[int, _Range] = weakref.WeakValueDictionary()
        self._by_source: weakref.WeakValueDictionary[tuple[int, ...], _Range] = weakref.WeakValueDictionary()
        self._downloads: deque[_Copy] = deque()
        self._uploads: dict[int, _Copy] = {}  # by the number of the range
        self._awaits_end = False

    @cached_property
    def _download_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    @cached_property
    def _upload_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Offload what is saved in this context, unless other hooks, such as the user's own, already take it."""
        is_free = _private_torch.saved_tensor_hooks_allowed() and not _private_torch.innermost_saved_tensor_hooks()
        if not (is_free and torch.is_grad_enabled()) or _private_torch.in_backward():
            yield
            return
        if self._awaits_end or self._compute != torch.cuda.current_stream(self._device):
            self.settle()  # a backward pass has failed, or the user has changed streams
        self._compute = torch.cuda.current_stream(self._device)
        with saved_tensors_hooks(self._pack, self._unpack):
            yield

    def settle(self) -> None:
        """Let go of the memory of all copies in flight, and of what was prefetched in vain."""
        for number in list(self._uploads):
            self._compute.wait_event(self._uploads[number].done)
            del self._uploads[number]
            if (unused := self._by_number.get(number)) is not None:
                unused.fetched = None
        while self._downloads:
            self._end_oldest_download()
        self._awaits_end = False

    # The forward pass

    @torch.compiler.disable
    def _pack(self, tensor: Tensor) -> Any:
        if (extent := self._extent_to_copy(tensor)) is None:
            return PLAIN.pack(tensor)
        start, count = extent
        storage = tensor.untyped_storage()
        watch = VersionWatch(tensor)
        key = _private_torch.storage_id(storage), start, count, watch.expected
        if (found := self._by_source.get(key)) is None:
            found = self._by_source[key] = self._download(_bytes_of(storage, start, count))
        offset = int(tensor.storage_offset()) - start // tensor.itemsize
        return _Offloaded(found, tensor.dtype, tensor.shape, tensor.stride(), offset, watch)

    def _extent_to_copy(self, tensor: Tensor) -> tuple[int, int] | None:
        """Return the first byte and their number, or None for a tensor that stays. Views of one base share a copy."""
        if type(tensor) is not Tensor or not is_dense(tensor) or tensor.device != self._device:
            return None
        base = _private_torch.base_of(tensor)
        is_elsewhere = _private_torch.in_backward() or torch.cuda.current_stream(self._device) != self._compute
        if type(base) is not Tensor or is_elsewhere:  # such as a view of a parameter
            return None
        for each in (base, tensor) if is_dense(base) and base.dtype == tensor.dtype else (tensor,):
            start, count = int(each.storage_offset()), span(each)
            covers = start <= tensor.storage_offset() <= start + count - span(tensor)
            if covers and LEAST_BYTES <= count * tensor.itemsize <= _MOST_WASTE * tensor.nbytes:
                return start * tensor.itemsize, count * tensor.itemsize
        return None

    def _download(self, source: Tensor) -> _Range:
        copy = self._start_copy(self._download_stream, source, pinned_bytes(len(source)), to_host=True)
        self._downloads.append(copy)
        while len(self._downloads) > 1 and sum(len(each.host_bytes) for each in self._downloads) > IN_FLIGHT_BYTES:
            self._end_oldest_download()
        self._count += 1
        result = self._by_number[self._count] = _Range(self._count, source, copy.host_bytes, copy.done)
        return result

    def _end_oldest_download(self) -> None:
        self._compute.wait_event(self._downloads[0].done)
        self._downloads.popleft()

    def _start_copy(self, stream: torch.cuda.Stream, device_bytes: Tensor, host_bytes: Tensor, to_host: bool) -> _Copy:
        """It follows the compute stream, which fills a source, and may still be using the memory of a new target."""
        target, source = (host_bytes, device_bytes) if to_host else (device_bytes, host_bytes)
        stream.wait_stream(self._compute)
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        return _Copy(stream.record_event(), device_bytes, host_bytes)

    # The backward pass

    @torch.compiler.disable
    def _unpack(self, saved: Any) -> Tensor:
        if type(saved) is not _Offloaded:
            return PLAIN.unpack(saved)
        wanted, dtype, shape, stride, offset, watch = saved
        if watch.has_changed:
            raise changed_in_place(shape, watch.current, watch.expected)
        in_backward = _private_torch.in_backward()
        values = self._fetch(wanted).view(dtype)
        if in_backward:
            self._prefetch_before(wanted.number)
        if wanted.number in self._uploads:
            torch.cuda.current_stream(self._device).wait_event(self._uploads[wanted.number].done)
            del self._uploads[wanted.number]
        if not in_backward or backward_retains_graph():  # otherwise the range goes when its last node has run
            wanted.fetched = None
        return values.as_strided(shape, stride, values.storage_offset() + offset)

    def _fetch(self, wanted: _Range) -> Tensor:
        if wanted.fetched is None:
            wanted.fetched = wanted.original()
        if wanted.fetched is None:
            with torch.cuda.stream(self._compute):
                wanted.fetched = torch.empty(len(wanted.host), dtype=torch.uint8, device=self._device)
            self._upload_stream.wait_event(wanted.stored)
            copy = self._start_copy(self._upload_stream, wanted.fetched, wanted.host, to_host=False)
            self._uploads[wanted.number] = copy
        return wanted.fetched

    def _prefetch_before(self, number: int) -> None:
        """The backward pass needs the ranges in about the reverse of their order."""
        if not self._awaits_end:
            self._awaits_end = True
            _private_torch.call_after_backward(self.settle)
        total = 0
        for earlier in range(number - 1, max(number - 1 - _LOOKAHEAD, 0), -1):
            if (wanted := self._by_number.get(earlier)) is not None:
                if total and total + len(wanted.host) > IN_FLIGHT_BYTES:
                    break
                total += len(wanted.host)
                self._fetch(wanted)
        # The last ranges of the forward pass are still on the device, and have just been taken from there.
        while self._downloads and self._downloads[0].done.query():
            self._end_oldest_download()


def _bytes_of(storage: torch.UntypedStorage, start: int, count: int) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, start, (count,), (1,))


class OffloadHooks:
    """Offloads during the calls of a model in a plain loop, which has no step to enclose them.

    They are module hooks, and are registered after those of stage 3. So they enclose those, and never see a weight.
    """

    def __init__(self, offload: ActivationOffload) -> None:
        self._offload = offload
        self._calls: list[ExitStack] = []

    def register(self, module: nn.Module) -> list[RemovableHandle]:
        """Hook the module, or the members of a mere container."""
        if not has_forward(module):
            return [handle for child in module.children() for handle in self.register(child)]
        if isinstance(module, torch.jit.ScriptModule):
            return []
        return [
            module.register_forward_pre_hook(_Hook(self._enter), prepend=True),
            module.register_forward_hook(_Hook(self._leave), always_call=True),
        ]

    def _enter(self) -> None:
        self._calls.append(contexts := ExitStack())
        contexts.enter_context(self._offload.saving())

    def _leave(self) -> None:
        if self._calls:
            self._calls.pop().close()


class _Hook:
    """A module hook that `torch.compile` does not trace."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    @torch.compiler.disable
    def __call__(self, *_: Any) -> None:
        self._action()

    def __reduce__(self) -> Any:
        return _Hook, (_do_nothing,)  # a copy of the model does not offload


def _do_nothing() -> None:
    pass
