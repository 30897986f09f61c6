"""The places in which shards can live: the device, pinned host memory, and files in a folder.

The last two cut their tensors from *arenas*, which are large memory mappings whose unused pages cost nothing. torch's
own pinned allocator would round every size up to a power of two.

The files have no names. So jobs can share a folder, and the system frees the space however a process ends.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import mmap
import os
import re
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_zero.comm import streams
from lightning_zero.errors import SetupError

Direction = Literal["upload", "download"]

PAGE = mmap.PAGESIZE  # direct I/O needs addresses, offsets and lengths that are multiples of the disk's block size

_LEAST_ARENA_BYTES = 2**20
_MOST_ARENA_BYTES = 2**34  # unless one tensor is larger
_MOST_UNEVICTED_BYTES = 2**25
_ALLOCATION = "_lightning_zero_allocation"
_IN_MEMORY = re.compile(r"(tmpfs|ramfs|devtmpfs|hugetlbfs) |\S+ /dev/z?ram\d")  # a mount's type and source

_files: weakref.WeakSet[FileArena] = weakref.WeakSet()
_unevicted = 0


class Store:
    """Allocates tensors on the device. Its subclasses allocate them elsewhere."""

    is_offloaded = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(numel, dtype=dtype, device=self.device)

    def empty_like(self, tensor: Tensor) -> Tensor:
        strides = torch.empty_like(tensor, device="meta").stride()
        return self.empty(tensor.numel(), tensor.dtype).as_strided(tensor.shape, strides)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.device == self.device and allocation_of(tensor) is None


class Arena:
    """One mapping, of anonymous memory or of a file. Its addresses are never used twice, but freed pages are."""

    def __init__(self, nbytes: int, descriptor: int = -1) -> None:
        self.memory = mmap.mmap(descriptor, nbytes)
        self.used = 0


class Allocation:
    """The pages behind one home or staging buffer. It lives as long as their storage does.

    Attributes:
        copies: The events of the latest upload from these pages, and of the latest download into them.
    """

    def __init__(self, store: HostStore, arena: Arena, offset: int) -> None:
        self.store = store
        self.arena = arena
        self.offset = offset
        self.copies: dict[Direction, torch.cuda.Event] = {}


def allocation_of(tensor: Tensor) -> Allocation | None:
    is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided
    return getattr(tensor.untyped_storage(), _ALLOCATION, None) if is_plain else None


class HostStore(Store):
    """The host's memory. It is pinned if the device is a GPU, which can then copy it while it computes."""

    is_offloaded = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._arena: Arena | None = None
        self._allocated = 0

    @torch.inference_mode(False)
    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        nbytes = whole_pages(max(numel * dtype.itemsize, 1))
        if self._arena is None or self._arena.used + nbytes > len(self._arena.memory):
            grown = min(max(self._allocated, _LEAST_ARENA_BYTES), _MOST_ARENA_BYTES)
            self._arena = self._new_arena(max(nbytes, grown))
        allocation = Allocation(self, self._arena, self._arena.used)
        self._arena.used += nbytes
        self._allocated += nbytes
        pages = torch.frombuffer(self._arena.memory, dtype=torch.uint8, count=nbytes, offset=allocation.offset)
        setattr(pages.untyped_storage(), _ALLOCATION, allocation)
        unpin = self._commit(pages, allocation)
        weakref.finalize(allocation, _free, self._arena, allocation.offset, nbytes, unpin, os.getpid()).atexit = False
        return pages.view(dtype)[:numel].data

    def holds(self, tensor: Tensor) -> bool:
        return (allocation := allocation_of(tensor)) is not None and allocation.store is self

    def _new_arena(self, nbytes: int) -> Arena:
        return Arena(nbytes)

    def _commit(self, pages: Tensor, allocation: Allocation) -> Callable[[], None] | None:
        """Make new pages ready for use, and return what undoes that."""
        if not streams.has_streams(self.device):
            return None
        unpin = streams.pin(pages, self.device)
        copies = allocation.copies

        def unpin_after_copies() -> None:
            for event in list(copies.values()):
                event.synchronize()
            unpin()

        return unpin_after_copies


def _free(arena: Arena, offset: int, nbytes: int, unpin: Callable[[], None] | None, owner: int) -> None:
    if os.getpid() != owner:  # a data loader's forked worker shares the pages
        return
    if unpin is not None:
        unpin()
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a file system without holes keeps the space until the arena goes
            arena.memory.madvise(mmap.MADV_REMOVE, offset, nbytes)


class FileArena(Arena):
    """A sparse file. Transfers read and write it directly, past the page cache, which would hide memory."""

    def __init__(self, nbytes: int, folder: str) -> None:
        import fcntl  # Windows has none

        with tempfile.TemporaryFile(buffering=0, dir=folder) as file:
            file.truncate(nbytes)
            super().__init__(nbytes, file.fileno())
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        try:
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_DIRECT)
            self._is_direct = True
        except OSError:
            self._is_direct = False
        _files.add(self)

    def read(self, pages: memoryview, offset: int) -> None:
        self._in_full(os.preadv, pages, offset)

    def write(self, pages: memoryview, offset: int) -> None:
        self._in_full(os.pwritev, pages, offset)

    def _in_full(self, call: Callable[[int, Any, int], int], pages: memoryview, offset: int) -> None:
        done = 0
        while done < len(pages):
            if not (count := call(self.descriptor, [pages[done:]], offset + done)):
                raise OSError(errno.EIO, "The file ended early")
            done += count
        if not self._is_direct:
            os.fdatasync(self.descriptor)
            os.posix_fadvise(self.descriptor, offset, len(pages), os.POSIX_FADV_DONTNEED)


class DiskStore(HostStore):
    """Files in a folder. `argument` is the option that named it.

    Attributes:
        failure: Set once space has run out or a write has failed. From then on nothing is written, and reads give NaN.
    """

    def __init__(self, device: torch.device, folder: str, argument: str) -> None:
        super().__init__(device)
        self.failure: str | None = None
        self._folder = folder
        self._problem = f"`{argument}` cannot use the folder {folder}"
        self._way_out = f"Choose a writable folder on a local disk, or pass `{argument}=True` for the host's memory."
        self._edge = HostStore(torch.device("cpu")).empty(PAGE, torch.uint8)
        if sys.platform != "linux":
            raise SetupError(f"{self._problem}: that needs Linux. Pass `{argument}=True` for the host's memory.")
        try:
            os.makedirs(folder, exist_ok=True)
            if _is_in_memory(folder):
                raise SetupError(f"{self._problem}: its files are in memory, so nothing is saved. {self._way_out}")
            FileArena(PAGE, folder).write(_buffer(self._edge), 0)
        except OSError as error:
            raise SetupError(f"{self._problem}: {error.strerror}. {self._way_out}") from error

    def _new_arena(self, nbytes: int) -> Arena:
        with self._noting_failure():
            return FileArena(nbytes, self._folder)
        return Arena(nbytes)  # it stays untouched

    def _commit(self, pages: Tensor, allocation: Allocation) -> None:
        """Reserve the space now, since a write through the mapping would end the process on a full disk."""
        if self.failure is None and isinstance(allocation.arena, FileArena):
            with self._noting_failure():
                os.posix_fallocate(allocation.arena.descriptor, allocation.offset, len(pages))

    def read(self, home: Tensor, staged: Tensor) -> None:
        """Read bytes into a staging buffer, at the same offset within a page. The rest of its edge pages is lost."""
        if self.failure is not None:
            _buffer(staged)[:] = b"\xff" * len(staged)
            return
        file, offset, pages = _pages_around(home, staged)
        try:
            file.read(pages, offset)
        except OSError as error:
            self._fail(error)
            raise SetupError(self.failure) from error  # an evaluation would otherwise go on with these values

    def write(self, home: Tensor, staged: Tensor) -> None:
        """The inverse of `read`. Only whole pages can be written, so those at the edges are read and patched."""
        if self.failure is not None:
            return
        file, offset, pages = _pages_around(home, staged)
        start = home.data_ptr() % PAGE
        stop = start + len(home)
        inner = range(whole_pages(start), stop // PAGE * PAGE)
        edge = _buffer(self._edge)
        with self._noting_failure():
            for page in {0, len(pages) - PAGE}:
                if page not in inner:
                    low, high = max(start, page), min(stop, page + PAGE)
                    file.read(edge, offset + page)
                    edge[low - page : high - page] = pages[low:high]
                    file.write(edge, offset + page)
            if inner:
                file.write(pages[inner.start : inner.stop], offset + inner.start)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        if self.failure is None:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            way_out = "Make room there, or choose another folder" if is_full else "Choose another folder"
            self.failure = (
                f"{self._problem}: {error.strerror}. {way_out}, and resume from the last checkpoint, which is "
                "unchanged. `python -m lightning_zero plan` shows how much space is needed."
            )
            logging.getLogger(__name__).error(self.failure)


def disk_of(tensor: Tensor) -> DiskStore | None:
    allocation = allocation_of(tensor)
    return allocation.store if allocation is not None and isinstance(allocation.store, DiskStore) else None


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // PAGE) * PAGE


def evict() -> None:
    """Drop from memory what has been read or written through the files' mappings."""
    for file in list(_files):
        file.memory.madvise(mmap.MADV_DONTNEED)
        os.fdatasync(file.descriptor)  # or what was written would stay
        os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def evict_after(nbytes: int) -> None:
    """Note that so many bytes may have been read through the mappings, and evict them once they add up."""
    global _unevicted
    _unevicted += nbytes
    if _unevicted >= _MOST_UNEVICTED_BYTES:
        _unevicted = 0
        evict()


def host_copy(tensor: Tensor) -> Tensor:
    """Copy a tensor to the host's memory, or within its folder if it is offloaded to one."""
    if (disk := disk_of(tensor)) is None:
        return tensor.detach().to("cpu", copy=True)
    copy = disk.empty_like(tensor)
    if disk.failure is not None:
        raise SetupError(disk.failure)
    copy.copy_(tensor)
    evict_after(2 * tensor.nbytes)
    return copy


def _place_of(tensor: Tensor) -> tuple[Any, int]:
    allocation = allocation_of(tensor)
    assert allocation is not None
    return allocation.arena, allocation.offset + int(tensor.storage_offset())


def _buffer(staged: Tensor) -> memoryview:
    arena, start = _place_of(staged)
    return memoryview(arena.memory)[start : start + len(staged)]


def _pages_around(home: Tensor, staged: Tensor) -> tuple[FileArena, int, memoryview]:
    """Return the home's file, the offset of its first page there, and the staging buffer's matching pages."""
    file, offset = _place_of(home)
    arena, start = _place_of(staged)
    margin = offset % PAGE
    return file, offset - margin, memoryview(arena.memory)[start - margin : whole_pages(start + len(staged))]


def _is_in_memory(folder: str) -> bool:
    device = os.stat(folder).st_dev
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    number = f"{os.major(device)}:{os.minor(device)}"
    return any(mount.split()[2] == number and _IN_MEMORY.match(mount.partition(" - ")[2]) for mount in mounts)
