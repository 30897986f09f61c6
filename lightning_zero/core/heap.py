"""Keeps glibc's heap from growing with the number of units.

Small tensors that live until the backward pass fragment the space that large, short-lived ones free, so each unit
needs new memory. The free space stays resident until the heap is trimmed.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from pathlib import Path
from typing import Any

_TOLERATED_BYTES = 128 * 2**20  # trimmed pages must be faulted in again, so a steady step should stay below this
_GROWTH_BETWEEN_COUNTS = 8 * 2**20


class _MallocInfo(ctypes.Structure):
    """The `struct mallinfo2` of glibc."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keepcost",
        )
    )


@functools.cache
def libc() -> Any:
    return ctypes.CDLL(None) if sys.platform == "linux" else None


def trim_heap() -> None:
    if hasattr(libc(), "malloc_trim"):
        libc().malloc_trim(ctypes.c_size_t(0))


class HeapTrimmer:
    """Calls `malloc_trim` when too much freed memory is still resident.

    Measuring the heap walks all its free blocks, whose number grows with the model. So it is measured only after
    resident memory has grown.
    """

    def __init__(self, tolerated_bytes: int = _TOLERATED_BYTES) -> None:
        self._tolerated_bytes = tolerated_bytes
        self._least_waste = sys.maxsize
        self._least_resident = 0  # since the heap was last measured

    def trim_if_wasteful(self) -> None:
        if not hasattr(libc(), "mallinfo2"):
            return
        if (resident := _resident_bytes()) < self._least_resident + _GROWTH_BETWEEN_COUNTS:
            self._least_resident = min(self._least_resident, resident)
            return
        allocated = _allocated_bytes()
        if resident - allocated - self._least_waste > self._tolerated_bytes:
            trim_heap()
            resident = _resident_bytes()
            self._least_waste = sys.maxsize
        self._least_resident = resident
        self._least_waste = min(self._least_waste, resident - allocated)


def _resident_bytes() -> int:
    _, resident, from_files = map(int, Path("/proc/self/statm").read_text().split()[:3])
    return (resident - from_files) * mmap.PAGESIZE


def _allocated_bytes() -> int:
    libc().mallinfo2.restype = _MallocInfo
    heap = libc().mallinfo2()
    return heap.uordblks + heap.hblkhd
