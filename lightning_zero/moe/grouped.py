"""One linear layer for each stretch of rows."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ALIGNMENT = 16  # bytes
_TOO_MANY_GROUPS = 1024  # for CUDA's kernel


@torch.compiler.disable  # the compiler knows the kernel in bfloat16 only
def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """`weight[e]`, of shape (out, in), serves the rows up to `ends[e]`. One that has no rows gets a zero gradient."""
    if (dtype := autocast_dtype(rows)) is not None:  # the kernel ignores autocast
        rows, weight = rows.to(dtype), weight.to(dtype)
    if _suits_kernel(rows, weight):
        return F.grouped_mm(rows, weight.mT, offs=ends)
    stretches = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([F.linear(*operands) for operands in zip(stretches, weight.unbind(), strict=True)])


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What autocast would cast this input of a matrix product to."""
    device = tensor.device.type
    casts = tensor.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if casts else None


def _suits_kernel(rows: Tensor, weight: Tensor) -> bool:
    has_kernel = rows.is_cpu or (rows.is_cuda and torch.cuda.get_device_capability(rows.device) >= (8, 0))
    offsets = rows.data_ptr(), weight.data_ptr(), *(size * weight.itemsize for size in weight.shape[1:])
    return (
        has_kernel
        and hasattr(F, "grouped_mm")
        and len(rows) > 0
        and len(weight) < _TOO_MANY_GROUPS
        and weight.dtype in _KERNEL_DTYPES
        and weight.is_contiguous()
        and not any(offset % _ALIGNMENT for offset in offsets)
    )
