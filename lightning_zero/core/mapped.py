"""Tensors that are mapped from a checkpoint file."""

from __future__ import annotations

import ctypes
import mmap
import sys
from typing import Any

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.core.heap import libc
from lightning_zero.core.stored import StoredTensor

_MADV_PAGEOUT = 21  # Linux: reclaim these pages now. Their contents stay valid.


def is_mapped(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.untyped_storage().resizable()


def unmapped(value: Any) -> Any:
    """For what outlives the load: the file may be overwritten."""
    return _private_torch.map_tensors(_in_memory, value)


def _in_memory(tensor: Tensor) -> Tensor:
    if isinstance(tensor, StoredTensor):
        return tensor.read()
    return tensor.clone() if is_mapped(tensor) else tensor


def drop_pages(tensor: Tensor) -> None:
    """Once it has been copied, a mapped tensor should not go on counting as this process's memory."""
    if sys.platform == "linux" and type(tensor) is Tensor and is_mapped(tensor):
        storage = tensor.untyped_storage()
        start = storage.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        size = storage.data_ptr() + storage.nbytes() - start
        libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_PAGEOUT)
