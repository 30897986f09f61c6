"""Writes and reads `.metadata`, in which a compact index follows torch's.

torch's index is a pickle with several objects for each block, which takes minutes to load for a large job. The compact
index says the same, and a tensor's rows in it are decoded only when that tensor is read. The file has, in this order:

- torch's pickle, at whose end other readers stop;
- the compact index: one line of JSON, and then each tensor's rows, compressed;
- `_FOOTER`, with the compact index's length and CRC-32;
- `_TRAILER`, and the CRC-32 of all that precedes it.

All but the pickle is optional. A tool that rewrites the pickle drops the rest, so the two indexes cannot disagree.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from lightning_zero.checkpoint.format import BOX, Index, Rows, SavedBlocks, SavedTensor, Span, check_format
from lightning_zero.errors import SetupError

TAIL_BYTES = 2**20  # a reader begins with so much of the file's end, which for a small job is all of it

_MARK = b"lightning_zero.index"
_FOOTER = struct.Struct(f"<QI{len(_MARK)}s")
_TRAILER = b"lightning_zero.crc32"
_TRAILER_BYTES = len(_TRAILER) + 4
_END_BYTES = _FOOTER.size + _TRAILER_BYTES
_DAMAGED = "its `.metadata` is damaged: the checksum does not match."


def dumps(index: Index) -> bytes:
    from lightning_zero.checkpoint import _private_dcp

    compact = _encode(index)
    data = b"".join([*_private_dcp.pickled(index), compact, _FOOTER.pack(len(compact), zlib.crc32(compact), _MARK)])
    return data + _trailer_of(data)


def load(read_from: Callable[[int], bytes], size: int) -> Index:
    """Read the index of a `.metadata` of this size. `read_from` returns the file's bytes from a position on."""
    start = max(size - TAIL_BYTES, 0)
    data = read_from(start)
    if start == 0:
        _verify(data)
    if not data[:-4].endswith(_MARK + _TRAILER):
        return _load_pickle(_verify(read_from(0)) if start else data)
    length, checksum, _ = _FOOTER.unpack(data[-_END_BYTES:-_TRAILER_BYTES].rjust(_FOOTER.size))
    if len(data) < length + _END_BYTES <= size:
        data = read_from(size - length - _END_BYTES)
    compact = data[-length - _END_BYTES : -_END_BYTES]
    if (len(compact), zlib.crc32(compact)) != (length, checksum):
        raise SetupError(_DAMAGED)
    return _decode(compact)


def _load_pickle(data: bytes) -> Index:
    from lightning_zero.checkpoint import _private_dcp

    return _private_dcp.loads(data)


def _trailer_of(data: bytes) -> bytes:
    return _TRAILER + zlib.crc32(data).to_bytes(4, "little")


def _verify(data: bytes) -> bytes:
    if data[:-4].endswith(_TRAILER) and not data.endswith(_trailer_of(data[:-_TRAILER_BYTES])):
        raise SetupError(_DAMAGED)
    return data


def _encode(index: Index) -> bytes:
    packed = {key: _pack(tensor.blocks.rows()) for key, tensor in index.tensors.items()}
    tensors = [
        [key, tensor.shape, str(tensor.dtype).removeprefix("torch."), len(packed[key])]
        for key, tensor in index.tensors.items()
    ]
    header = {"version": index.version, "files": index.files, "outline": index.outline, "tensors": tensors}
    return b"".join([json.dumps(header).encode(), b"\n", *packed.values()])


def _decode(compact: bytes) -> Index:
    position = compact.index(b"\n") + 1
    header = json.loads(compact[:position])
    check_format(header["version"])
    files = list(header["files"])
    tensors = {}
    for key, shape, name, length in header["tensors"]:
        if not isinstance(dtype := vars(torch).get(name), torch.dtype):
            raise SetupError(f"`{key}` has the dtype {name}, which this torch does not know.")
        rows = partial(_unpack, compact[position : position + length], BOX + 2 * len(shape))
        tensors[key] = SavedTensor(tuple(shape), dtype, SavedBlocks(files, rows))
        position += length
    return Index(tensors, Span(*header["outline"]), header["files"])


def _pack(rows: Rows) -> bytes:
    """Store each column as the differences between its neighbours, which are nearly all the same."""
    return zlib.compress(np.diff(rows, axis=0, prepend=0).T.astype("<i8").tobytes(), 1)


def _unpack(packed: bytes, columns: int) -> Rows:
    return np.frombuffer(zlib.decompress(packed), "<i8").reshape(columns, -1).cumsum(axis=1, dtype=np.int64).T
