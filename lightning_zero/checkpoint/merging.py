"""Merges a sharded checkpoint into one file, in a single process that may have too little memory to hold it."""

from __future__ import annotations

import json
import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_zero.checkpoint import storage
from lightning_zero.checkpoint.format import KeyPath, rebuilt
from lightning_zero.checkpoint.reader import ShardedCheckpoint
from lightning_zero.checkpoint.storage import StoragePath
from lightning_zero.core.lazy_tensor import LazyTensor
from lightning_zero.errors import SetupError

MEMORY_BYTES = 2**31  # a container's limit may lie far below the machine's memory

_ALIGNMENT = 64
_SAFETENSORS_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def merge_checkpoint(source: ShardedCheckpoint, target: StoragePath, weights_only: bool) -> None:
    """Write the full format. `torch.save` needs all tensors at once, so a large checkpoint's go in a mapped file."""
    checkpoint = source.load(weights_only, lazy=True)
    saved = source.index.tensors.values()
    nbytes = sum(_aligned(math.prod(tensor.shape) * tensor.dtype.itemsize) for tensor in saved)
    with _scratch_storage(nbytes, target) as scratch:
        full_tensors: dict[int, Tensor] = {}
        used = 0

        def read(node: Any, _: KeyPath) -> Any:
            nonlocal used
            if isinstance(node, LazyTensor) and id(node) not in full_tensors:
                full = torch.empty(0, dtype=node.dtype).set_(
                    scratch[used : used + node.nbytes], 0, node.shape, node.stride()
                )
                full_tensors[id(node)] = node.read_into(full)
                used = used + _aligned(node.nbytes)
            return full_tensors.get(id(node), node)

        storage.save_file(rebuilt(checkpoint, read), target, may_buffer=False)


def merge_weights(source: ShardedCheckpoint, target: StoragePath, weights_only: bool) -> None:
    """Write the model as safetensors, one tensor at a time. A tied tensor is written under each of its names."""
    weights = _weights_in(source.load(weights_only, lazy=True))
    for name, value in weights.items():
        if not isinstance(value, Tensor) or value.is_sparse or value.dtype not in _SAFETENSORS_DTYPES:
            raise SetupError(f"safetensors cannot hold `{name}`. Merge to a .ckpt file instead.")
    in_order = dict(sorted(weights.items(), key=lambda item: -item[1].itemsize))  # so that each one is aligned
    with storage.replacing(target) as file:
        file.write(_safetensors_header(in_order))
        for value in in_order.values():
            full = value.read() if isinstance(value, LazyTensor) else value.detach()
            if full.numel():
                file.write(full.contiguous().view(-1).view(torch.uint8).numpy().data)


def _weights_in(checkpoint: dict[str, Any]) -> Mapping[str, Any]:
    """Return a Trainer's `state_dict`. In Fabric's checkpoints the user has chosen the keys."""

    def has_only_tensors(value: object) -> bool:
        return isinstance(value, Mapping) and bool(value) and all(isinstance(each, Tensor) for each in value.values())

    if has_only_tensors(checkpoint):
        return checkpoint
    usual = [key for key in ("state_dict", "model") if isinstance(checkpoint.get(key), Mapping)]
    keys = usual[:1] or [key for key, value in checkpoint.items() if has_only_tensors(value)]
    if len(keys) != 1:
        found = f"several models ({', '.join(map(str, keys))})" if keys else "no model"
        raise SetupError(f"it has {found}, and safetensors takes one. Merge to a .ckpt file instead.")
    return checkpoint[keys[0]]


def _safetensors_header(weights: Mapping[str, Tensor]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}  # transformers asks for this
    offset = 0
    for name, value in weights.items():
        dtype = _SAFETENSORS_DTYPES[value.dtype]
        span = [offset, offset + value.nbytes]
        header[name] = {"dtype": dtype, "shape": list(value.shape), "data_offsets": span}
        offset = span[1]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@contextmanager
def _scratch_storage(nbytes: int, target: StoragePath) -> Iterator[torch.UntypedStorage]:
    if nbytes <= MEMORY_BYTES or os.name != "posix":
        yield torch.UntypedStorage(nbytes)
        return
    folder = os.path.dirname(target.path) if target.is_local else tempfile.gettempdir()
    os.makedirs(folder, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".", suffix=".part") as file:
        if hasattr(os, "posix_fallocate"):  # on a full disk, writing to a mapping kills the process
            os.posix_fallocate(file.fileno(), 0, nbytes)
        yield torch.from_file(file.name, shared=True, size=nbytes, dtype=torch.uint8).untyped_storage()


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
