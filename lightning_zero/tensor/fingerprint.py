"""Numbers by which peers compare their batches."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_zero.core.checksum import digest


def of_shapes(batch: Any) -> int:
    """It reads no tensor, so the host does not wait for the device."""
    return digest([leaf.shape for leaf in _leaves(batch) if _is_dense(leaf)])


def of_values(batch: Any) -> int:
    """Objects of unknown classes do not count."""
    total = 0
    for leaf in _leaves(batch):
        if _is_dense(leaf):
            flat = leaf.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            total = zlib.crc32(flat.view(torch.uint8).numpy().data, total)
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            total = zlib.crc32(leaf.tobytes(), total)
        elif isinstance(leaf, str | bytes | int | float | np.generic):
            total = zlib.crc32(repr(leaf).encode(), total)
    return total


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not (value.is_nested or value.is_meta)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
