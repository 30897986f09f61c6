"""Every use of `torch.distributed.checkpoint` (DCP), including its private names.

Import this module late, since that takes a second. We use only DCP's classes for `.metadata`. `dcp.save` communicates
while it writes and does not replace `.metadata` atomically, and DCP's reader unpickles whatever a file says.
"""

from __future__ import annotations

import io
import pickle
import zlib
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint import metadata as md

from lightning_zero.checkpoint.format import OUTLINE, VERSION, Index, SavedBlock, SavedTensor, Span
from lightning_zero.compatibility import Feature
from lightning_zero.errors import SetupError

SHARDED_FORMAT = Feature("A sharded checkpoint")

_StorageInfo = SHARDED_FORMAT.needs("torch.distributed.checkpoint.filesystem:_StorageInfo")
_MemoryFormat = SHARDED_FORMAT.needs("torch.distributed.checkpoint.metadata:_MEM_FORMAT_ENCODING")
_get_layout = SHARDED_FORMAT.needs("torch.serialization:_get_layout")

_VERSION_KEY = "lightning_zero.version"
_CHECKSUMS_KEY = "lightning_zero.checksums"
_TRAILER = b"lightning_zero.crc32"  # it follows the pickle, where other readers have stopped, and precedes its checksum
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


def dumps(index: Index) -> bytes:
    items: dict[str, Any] = {OUTLINE: md.BytesStorageMetadata()}
    storage = {md.MetadataIndex(OUTLINE): _storage_info(index.outline)}
    for key, (shape, dtype, blocks) in index.tensors.items():
        chunks = [md.ChunkStorageMetadata(torch.Size(block.offsets), torch.Size(block.sizes)) for block in blocks]
        items[key] = md.TensorStorageMetadata(md.TensorProperties(dtype), torch.Size(shape), chunks)
        for number, block in enumerate(blocks):
            storage[md.MetadataIndex(key, block.offsets, number)] = _storage_info(block.span)
    checksums = {(span.file, span.start): span.checksum for span in index.spans()}
    metadata = md.Metadata(items, {_VERSION_KEY: VERSION, _CHECKSUMS_KEY: checksums}, storage)
    metadata.version = _DCP_VERSION  # not an argument before torch 2.9, whose reader ignores it
    pickled = pickle.dumps(metadata, protocol=4)
    return pickled + _trailer_of(pickled)


def _storage_info(span: Span) -> Any:
    return _StorageInfo(span.file, span.start, span.length)


def _trailer_of(pickled: bytes) -> bytes:
    return _TRAILER + zlib.crc32(pickled).to_bytes(4, "little")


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
    if data[:-4].endswith(_TRAILER) and not data.endswith(_trailer_of(data[: -4 - len(_TRAILER)])):
        raise SetupError("its `.metadata` is damaged: the checksum does not match.")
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
    if version > VERSION:
        raise SetupError(f"it has format {version} of a newer lightning_zero. Upgrade it.")
    checksums = metadata.planner_data.get(_CHECKSUMS_KEY, {})
    spans = {(at.fqn, tuple(at.offset or ())): _span(info, checksums) for at, info in metadata.storage_data.items()}
    tensors = {}
    for key, item in metadata.state_dict_metadata.items():
        if isinstance(item, md.TensorStorageMetadata):
            if not isinstance(item.properties.dtype, torch.dtype):
                raise TypeError(f"`{key}` has no dtype")
            boxes = [(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in item.chunks]
            blocks = [SavedBlock(offsets, sizes, spans[key, offsets]) for offsets, sizes in boxes]
            tensors[key] = SavedTensor(tuple(item.size), item.properties.dtype, blocks)
    return Index(tensors, spans[OUTLINE, ()])


def _span(info: Any, checksums: dict[tuple[str, int], int]) -> Span:
    file = str(info.relative_path)
    return Span(file, int(info.offset), int(info.length), checksums.get((file, info.offset)))
