"""Every use of `torch.distributed.checkpoint` (DCP), including its private names.

Import this module late, since that takes a second. We drive DCP's writer directly, because `dcp.save` communicates
while it writes, and does not replace `.metadata` atomically. We avoid DCP's reader, which unpickles whatever a file
says.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, filesystem
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from lightning_zero.checkpoint.format import OUTLINE, VERSION, Index, SavedBlock, SavedTensor, Span
from lightning_zero.compatibility import Feature
from lightning_zero.errors import SetupError

SHARDED_FORMAT = Feature("A sharded checkpoint")

_FsspecWriter = SHARDED_FORMAT.needs("torch.distributed.checkpoint._fsspec_filesystem:FsspecWriter")
_StorageInfo = SHARDED_FORMAT.needs("torch.distributed.checkpoint.filesystem:_StorageInfo")
_StoragePrefix = SHARDED_FORMAT.needs("torch.distributed.checkpoint.filesystem:_StoragePrefix")
_MemoryFormat = SHARDED_FORMAT.needs("torch.distributed.checkpoint.metadata:_MEM_FORMAT_ENCODING")
_get_layout = SHARDED_FORMAT.needs("torch.serialization:_get_layout")

_VERSION_KEY = "lightning_zero.version"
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


class _Planner(DefaultSavePlanner):
    """Hands DCP's writer the values to write, each named by its index in the list."""

    def __init__(self, values: Sequence[Tensor | bytes]) -> None:
        self._values = values

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        value = self._values[int(write_item.index.fqn)]
        return io.BytesIO(value) if isinstance(value, bytes) else value


def write_file(folder: str, prefix: str, values: Sequence[Tensor | bytes]) -> list[Span]:
    """Write one data file, and return where each value lies."""
    writer = _FsspecWriter(folder, sync_files=False, per_thread_copy_ahead=0)  # its sync may flush every file system
    plan = SavePlan([_item(*each) for each in enumerate(values)], _StoragePrefix(prefix))
    results = {int(each.index.fqn): each.storage_data for each in writer.write_data(plan, _Planner(values)).wait()}
    return [_span(results[number]) for number in range(len(values))]


def _item(number: int, value: Tensor | bytes) -> WriteItem:
    if isinstance(value, bytes):
        return WriteItem(md.MetadataIndex(str(number)), WriteItemType.BYTE_IO)
    chunk = md.ChunkStorageMetadata(torch.Size([0] * value.ndim), value.shape)
    data = TensorWriteData(chunk, md.TensorProperties(value.dtype), value.shape)
    return WriteItem(md.MetadataIndex(str(number)), WriteItemType.SHARD, tensor_data=data)


def _span(info: Any) -> Span:
    return Span(info.relative_path, info.offset, info.length)


def dumps(index: Index) -> bytes:
    items: dict[str, Any] = {OUTLINE: md.BytesStorageMetadata()}
    storage = {md.MetadataIndex(OUTLINE): _StorageInfo(*index.outline)}
    for key, (shape, dtype, blocks) in index.tensors.items():
        chunks = [md.ChunkStorageMetadata(torch.Size(block.offsets), torch.Size(block.sizes)) for block in blocks]
        items[key] = md.TensorStorageMetadata(md.TensorProperties(dtype), torch.Size(shape), chunks)
        for number, block in enumerate(blocks):
            storage[md.MetadataIndex(key, block.offsets, number)] = _StorageInfo(*block.span)
    metadata = md.Metadata(items, {_VERSION_KEY: VERSION}, storage)
    metadata.version = _DCP_VERSION  # not an argument before torch 2.9, whose reader ignores it
    return pickle.dumps(metadata, protocol=4)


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
        raise SetupError(f"its `.metadata` is truncated or damaged ({type(error).__name__}: {error}).") from error


def _index_of(metadata: md.Metadata) -> Index:
    version = (metadata.planner_data or {}).get(_VERSION_KEY)
    if version is None:
        raise SetupError("another program wrote it, with `torch.distributed.checkpoint`.")
    if version > VERSION:
        raise SetupError(f"it has format {version} of a newer lightning_zero. Upgrade it.")
    spans = {(at.fqn, tuple(at.offset or ())): _span(info) for at, info in metadata.storage_data.items()}
    tensors = {}
    for key, item in metadata.state_dict_metadata.items():
        if isinstance(item, md.TensorStorageMetadata):
            boxes = [(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in item.chunks]
            blocks = [SavedBlock(offsets, sizes, spans[key, offsets]) for offsets, sizes in boxes]
            tensors[key] = SavedTensor(tuple(item.size), item.properties.dtype, blocks)
    return Index(tensors, spans[OUTLINE, ()])
