"""Tracks the tensors whose values are still in a checkpoint's files, and cuts them loose when the load is over.

A load maps its tensors or reads them lazily, so that a rank reads only what it keeps. Hooks see those tensors, and may
keep any of them, or a view, anywhere. Whatever is still alive after the load gets its values in memory, since the file
may be overwritten or removed from then on.
"""

from __future__ import annotations

import ctypes
import gc
import mmap
import os
import sys
import weakref
from typing import Any

import torch
from torch import UntypedStorage

from lightning_zero import _private_torch
from lightning_zero.core.heap import libc
from lightning_zero.core.lazy_tensor import LazyTensors

CAN_MAP = sys.platform == "linux"  # `_replace_pages` needs it

_SMALL_BYTES = 2**16  # smaller tensors are copied at once: one that is kept would hold on to the file's disk space
_CHUNK_BYTES = 16 * 2**20
_MAP_FIXED = 0x10


class BorrowedTensors:
    """Weak references to the tensors that depend on a checkpoint's files."""

    def __init__(self) -> None:
        self.lazy: LazyTensors = weakref.WeakValueDictionary()
        self._mapped: weakref.WeakValueDictionary[int, UntypedStorage] = weakref.WeakValueDictionary()  # by address

    def __reduce__(self) -> tuple[Any, ...]:
        """A strategy is pickled for spawned ranks, and weak references cannot be."""
        return type(self), ()

    def load_mapped(self, path: str, weights_only: bool | None) -> Any:
        return torch.load(path, self._note, weights_only=weights_only, mmap=True)  # type: ignore[arg-type]

    def _note(self, storage: UntypedStorage, location: str) -> UntypedStorage:
        """torch calls this for every storage, also for one inside an object that no walk of the dict would enter."""
        _private_torch.load_composites_on_cpu()
        if storage.nbytes() < _SMALL_BYTES:
            return storage.clone()
        self._mapped[storage.data_ptr()] = storage
        return storage

    def release(self) -> None:
        """Give those that are still in use their values in memory. Call it once the checkpoint's dict is dropped."""
        if not (self.lazy or self._mapped):
            return
        gc.collect()  # the unpickler, for one, leaves a cycle that holds every storage
        while self.lazy:
            self.lazy.popitem()[1].become_plain()
        while self._mapped:
            address, storage = self._mapped.popitem()
            if storage.data_ptr() == address:  # `share_memory_` moves a storage
                _replace_pages(address, storage.nbytes())


def _replace_pages(address: int, nbytes: int) -> None:
    """Put ordinary memory with the same contents in the place of mapped pages.

    The addresses stay, so every view follows, even a numpy array. Writing to the pages would not be enough: truncating
    a file discards the private copies of its pages too.
    """
    signature = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    map_pages = ctypes.CFUNCTYPE(ctypes.c_void_p, *signature, use_errno=True)(("mmap", libc()))
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    first = address // mmap.PAGESIZE * mmap.PAGESIZE
    end = -(-(address + nbytes) // mmap.PAGESIZE) * mmap.PAGESIZE
    for start in range(first, end, _CHUNK_BYTES):
        contents = ctypes.string_at(start, min(_CHUNK_BYTES, end - start))
        if map_pages(start, len(contents), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) != start:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        ctypes.memmove(start, contents, len(contents))
