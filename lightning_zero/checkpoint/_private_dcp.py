"""Every use of `torch.distributed.checkpoint` (DCP), including its private names.

Import this module late, since that takes a second. We use only DCP's classes for `.metadata`. `dcp.save` communicates
while it writes and does not replace `.metadata` atomically, and DCP's reader unpickles whatever a file says.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint import metadata as md

from lightning_zero.checkpoint.format import (
    BOX,
    CHECKSUM,
    FILE,
    LENGTH,
    NO_CHECKSUM,
    OUTLINE,
    START,
    Index,
    Rows,
    SavedTensor,
    Span,
    boxes_of,
    check_format,
)
from lightning_zero.compatibility import Feature
from lightning_zero.errors import SetupError

SHARDED_FORMAT = Feature("A sharded checkpoint")

_StorageInfo = SHARDED_FORMAT.needs("torch.distributed.checkpoint.filesystem:_StorageInfo")
_MemoryFormat = SHARDED_FORMAT.needs("torch.distributed.checkpoint.metadata:_MEM_FORMAT_ENCODING")
_get_layout = SHARDED_FORMAT.needs("torch.serialization:_get_layout")

_VERSION_KEY = "lightning_zero.version"
_CHECKSUMS_KEY = "lightning_zero.checksums"
_DCP_VERSION = "1.0.0"  # of the layout that we write, whichever torch is installed
_ALLOWED: dict[tuple[str, str], Any] = {
    **{
        (md.__name__, name): getattr(md, name)
        for name in (
            "Metadata",
            "MetadataIndex",
            "StorageMeta",
            "TensorStorageMetadata",
            "BytesStorageMetadata",
            "ChunkStorageMetadata",
            "TensorProperties",
        )
    },
    (md.__name__, "_MEM_FORMAT_ENCODING"): _MemoryFormat,
    (filesystem.__name__, "_StorageInfo"): _StorageInfo,
    ("torch.serialization", "_get_layout"): _get_layout,
    ("torch", "Size"): torch.Size,
    **{("torch", name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}


# Writing. `pickle.dumps` would need several objects for each block, so we write the pickle's opcodes ourselves, for all
# blocks of a tensor at once. Each block's opcodes are a record of fixed width, which calls the classes' constructors.

Part = bytes | np.ndarray  # of a record: the same bytes in each, or a matrix of bytes with a row for each

_FIRST_SLOT = 64  # in the pickle's memo. The lower ones are left to `_opcodes`.
_INTEGERS = (  # the largest value, the opcode, and the type of its argument
    (2**8 - 1, pickle.BININT1, "u1"),
    (2**16 - 1, pickle.BININT2, "<u2"),
    (2**31 - 1, pickle.BININT, "<i4"),
    (2**63 - 1, pickle.LONG1 + bytes([8]), "<i8"),
)


class _Memo:
    """The objects that records refer to. The pickle begins by putting them in its memo."""

    def __init__(self, index: Index) -> None:
        classes = [torch.Size, md.ChunkStorageMetadata, md.TensorStorageMetadata, md.MetadataIndex, _StorageInfo]
        self._constants = [*classes, *{tensor.dtype for tensor in index.tensors.values()}, *index.tensors]
        self._slots = {constant: _FIRST_SLOT + number for number, constant in enumerate(self._constants)}
        self._first_file = _FIRST_SLOT + len(self._constants)
        self._constants += index.files

    def definitions(self) -> Iterator[bytes]:
        """A dtype stands for the properties of a tensor of that dtype."""
        for slot, constant in enumerate(self._constants, _FIRST_SLOT):
            value = md.TensorProperties(constant) if isinstance(constant, torch.dtype) else constant
            yield _opcodes(value) + pickle.LONG_BINPUT + slot.to_bytes(4, "little") + pickle.POP

    def get(self, constant: Any) -> bytes:
        slot = self._slots[constant]
        return pickle.BINGET + bytes([slot]) if slot < 2**8 else pickle.LONG_BINGET + slot.to_bytes(4, "little")

    def files(self, rows: Rows) -> list[Part]:
        return [pickle.LONG_BINGET, _as_bytes(rows[:, FILE] + self._first_file, "<u4")]


def pickled(index: Index) -> Iterator[bytes]:
    """Yield the parts of a pickle of DCP's `Metadata`. Every block must have a checksum."""
    memo = _Memo(index)
    file, start, length, checksum = index.outline
    yield pickle.PROTO + bytes([4])
    yield from memo.definitions()
    yield _opcodes(md.Metadata)
    yield _opcodes({OUTLINE: md.BytesStorageMetadata()})
    for key, tensor in index.tensors.items():
        yield memo.get(key) + _tensor_metadata(tensor, memo) + pickle.SETITEM
    yield _opcodes({_VERSION_KEY: index.version}) + _opcodes(_CHECKSUMS_KEY) + _opcodes({(file, start): checksum})
    for tensor in index.tensors.values():
        yield _checksum_items(tensor.blocks.rows(), memo)
    yield pickle.SETITEM
    yield _opcodes({md.MetadataIndex(OUTLINE): _StorageInfo(file, start, length)})
    for key, tensor in index.tensors.items():
        yield _storage_items(key, tensor.blocks.rows(), memo)
    yield pickle.TUPLE3 + pickle.REDUCE
    yield (
        _opcodes({"version": _DCP_VERSION}) + pickle.BUILD
    )  # not an argument before torch 2.9, whose reader ignores it
    yield pickle.STOP


def _tensor_metadata(tensor: SavedTensor, memo: _Memo) -> bytes:
    def size(columns: Rows) -> list[Part]:
        return _call(memo.get(torch.Size), *_tuple(columns))

    offsets, sizes = boxes_of(tensor.blocks.rows())
    chunks = _records(len(offsets), _call(memo.get(md.ChunkStorageMetadata), *size(offsets), *size(sizes)))
    arguments = memo.get(tensor.dtype) + _opcodes(torch.Size(tensor.shape)) + pickle.MARK + chunks + pickle.LIST
    return memo.get(md.TensorStorageMetadata) + arguments + pickle.TUPLE3 + pickle.REDUCE


def _checksum_items(rows: Rows, memo: _Memo) -> bytes:
    record = [*memo.files(rows), *_integer(rows[:, START]), pickle.TUPLE2, *_integer(rows[:, CHECKSUM])]
    return pickle.MARK + _records(len(rows), record) + pickle.SETITEMS


def _storage_items(key: str, rows: Rows, memo: _Memo) -> bytes:
    at = _call(memo.get(md.MetadataIndex), memo.get(key), *_tuple(boxes_of(rows)[0]), *_integer(np.arange(len(rows))))
    info = _call(memo.get(_StorageInfo), *memo.files(rows), *_integer(rows[:, START]), *_integer(rows[:, LENGTH]))
    return pickle.MARK + _records(len(rows), at + info) + pickle.SETITEMS


def _opcodes(value: Any) -> bytes:
    """Return the opcodes that push one small object. Protocol 3 has no frames, and numbers its slots explicitly."""
    return pickle.dumps(value, protocol=3)[2:-1]  # without PROTO and STOP


def _call(function: bytes, *arguments: Part) -> list[Part]:
    return [function + pickle.MARK, *arguments, pickle.TUPLE + pickle.REDUCE]


def _tuple(columns: Rows) -> list[Part]:
    return [pickle.MARK, *(part for column in columns.T for part in _integer(column)), pickle.TUPLE]


def _integer(column: Rows) -> list[Part]:
    """The values must not be negative."""
    largest = int(column.max(initial=0))
    opcode, dtype = next((opcode, dtype) for limit, opcode, dtype in _INTEGERS if largest <= limit)
    return [opcode, _as_bytes(column, dtype)]


def _as_bytes(column: Rows, dtype: str) -> np.ndarray:
    return column.astype(dtype).view(np.uint8).reshape(len(column), np.dtype(dtype).itemsize)


def _records(count: int, parts: Sequence[Part]) -> bytes:
    arrays = [np.frombuffer(part, np.uint8) if isinstance(part, bytes) else part for part in parts]
    records = np.empty((count, sum(array.shape[-1] for array in arrays)), np.uint8)
    start = 0
    for array in arrays:
        records[:, start : start + array.shape[-1]] = array
        start += array.shape[-1]
    return records.tobytes()


# Reading


class _Unpickler(pickle.Unpickler):
    """Reads `.metadata`, and refuses every global that is not in `_ALLOWED`."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise SetupError(
                f"its `.metadata` names `{module}.{name}`, which is not allowed. Another program or a newer "
                "lightning_zero wrote it."
            )
        return _ALLOWED[module, name]


def loads(data: bytes) -> Index:
    SHARDED_FORMAT.check()
    try:
        return _index_of(_Unpickler(io.BytesIO(data)).load())
    except SetupError:
        raise
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())  # on one line
        raise SetupError(f"its `.metadata` is truncated or damaged ({reason}).") from error


def _index_of(metadata: md.Metadata) -> Index:
    version = (metadata.planner_data or {}).get(_VERSION_KEY)
    if version is None:
        raise SetupError("another program wrote it, with `torch.distributed.checkpoint`.")
    check_format(version)
    checksums = metadata.planner_data.get(_CHECKSUMS_KEY, {})
    numbers: dict[str, int] = {}
    spans = {}
    for at, info in metadata.storage_data.items():
        file = str(info.relative_path)
        checksum = checksums.get((file, info.offset), NO_CHECKSUM)
        number = numbers.setdefault(file, len(numbers))
        spans[at.fqn, tuple(at.offset or ())] = number, int(info.offset), int(info.length), checksum
    files = list(numbers)
    tensors = {}
    for key, item in metadata.state_dict_metadata.items():
        if isinstance(item, md.TensorStorageMetadata):
            if not isinstance(item.properties.dtype, torch.dtype):
                raise TypeError(f"`{key}` has no dtype")
            blocks = [(*spans[key, tuple(chunk.offsets)], *chunk.offsets, *chunk.sizes) for chunk in item.chunks]
            rows = np.array(blocks, np.int64).reshape(len(blocks), BOX + 2 * len(item.size))
            tensors[key] = SavedTensor.of(item.size, item.properties.dtype, files, rows)
    return Index.of(tensors, Span.of_row(spans[OUTLINE, ()], files), files)
