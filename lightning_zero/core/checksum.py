"""Small numbers by which ranks tell whether they have the same values."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

DIFFERENT_WRITES = (
    "The ranks wrote different values in `gathered()`. Each keeps only its own piece, so all must make the same "
    "change: seed them alike, or broadcast the new values inside the block."
)


def digest(value: object) -> int:
    """32 bits of `repr(value)`. Unlike `hash`, they are the same in every process."""
    return zlib.crc32(repr(value).encode())


@torch.no_grad()
def checksum(tensors: Iterable[Tensor]) -> int:
    """Of the bits, since a sum of floats would miss a small change; and of every third word, for changes of order."""
    sums = []
    for tensor in tensors:
        words = _as_words(tensor.detach())
        sums += [words.sum(dtype=words.dtype).long(), words[::3].sum(dtype=words.dtype).long()]
    return digest(torch.stack(sums).tolist() if sums else [])


def _as_words(tensor: Tensor) -> Tensor:
    """Bytes, if their number is no multiple of four. A view of a bucket may start anywhere, and words cannot."""
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,) or flat.data_ptr() % 4 or flat.storage_offset() * flat.itemsize % 4:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8) if flat.nbytes % 4 else flat.view(torch.uint8).view(torch.int32)
