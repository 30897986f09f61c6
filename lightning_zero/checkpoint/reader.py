"""Reads a sharded checkpoint, without communicating with other ranks."""

from __future__ import annotations

import io
import pickle
import weakref
import zipfile
import zlib
from collections.abc import Container, Sequence
from functools import partial
from typing import Any, Literal

import torch

from lightning_zero.checkpoint import compact
from lightning_zero.checkpoint.format import OUTLINE, REFERENCE, KeyPath, SavedBlock, Span, rebuilt
from lightning_zero.checkpoint.storage import METADATA, StoragePath
from lightning_zero.core.layout import TensorLayout
from lightning_zero.core.lazy_tensor import Block, LazyTensor, LazyTensors
from lightning_zero.errors import SetupError

LazyKeys = Container[Any] | Literal[True]  # some keys of the checkpoint's dict, or all


class ShardedCheckpoint:
    """An open sharded checkpoint. The constructor refuses one that is incomplete, truncated or of a newer format.

    Args:
        registry: Where its lazy tensors are listed.

    Attributes:
        failure: Why a block could not be read. It is kept because `load_state_dict` hides the errors of its copies.
    """

    def __init__(self, folder: StoragePath, registry: LazyTensors | None = None) -> None:
        if METADATA not in (sizes := folder.listing()):
            raise SetupError(f"it is a directory without `{METADATA}`: an unfinished save, or no checkpoint.")
        self.failure: str | None = None
        self._folder = folder
        self._registry = weakref.WeakValueDictionary() if registry is None else registry
        path = folder.child(METADATA)
        self.index = compact.load(lambda start: folder.files.cat_file(path, start=start or None), sizes[METADATA])
        self.index.check(sizes)

    def load(self, weights_only: bool | None = None, lazy: LazyKeys = ()) -> dict[str, Any]:
        """Return the checkpoint's dict as DDP has it. Tensors under the keys in `lazy` are read only when used."""
        tensors: dict[tuple[str, bool], torch.Tensor] = {}  # so that tied tensors stay tied

        def resolve(node: Any, path: KeyPath) -> Any:
            if type(node) is not dict or REFERENCE not in node:
                return node
            # A module's extra state goes to the user's own code, which may keep it.
            is_extra = any(str(name).endswith("_extra_state") for name in path)
            key = node[REFERENCE]
            waits = (lazy is True or path[0] in lazy) and not is_extra
            if key not in self.index.tensors:
                raise SetupError(f"its `{METADATA}` is damaged: it does not list `{key}`.")
            if (key, waits) not in tensors:
                saved = self.index.tensors[key]
                layout = TensorLayout(saved.shape, node["stride"], saved.dtype)
                stored = LazyTensor(layout, partial(self._fill, key), self._registry)
                tensors[key, waits] = stored if waits else stored.read()
            return tensors[key, waits]

        return rebuilt(self._read_outline(weights_only), resolve)

    def _read_outline(self, weights_only: bool | None) -> Any:
        span = self.index.outline
        try:
            return self._read(span, weights_only)
        except pickle.UnpicklingError:  # the bytes are sound, and `weights_only` has refused an object
            raise
        except Exception as error:
            raise SetupError(self._describe_failure(OUTLINE, span, error)) from error

    def _fill(self, key: str, wanted: Sequence[Block]) -> None:
        boxes = [(block.offsets, block.values.shape) for block in wanted]
        for saved in self.index.tensors[key].blocks.overlapping(boxes):
            if targets := [inside for block in wanted if (inside := block.within(saved.offsets, saved.sizes))]:
                source = self._read_block(key, saved)
                for target in targets:
                    shared = source.within(target.offsets, target.values.shape)
                    assert shared is not None
                    target.values.copy_(shared.values)

    def _read_block(self, key: str, saved: SavedBlock) -> Block:
        try:
            values = self._read(saved.span, weights_only=True)
            if (values.shape, values.dtype) != (saved.sizes, self.index.tensors[key].dtype):
                raise ValueError("another tensor lies in its place")
        except Exception as error:
            self.failure = self._describe_failure(key, saved.span, error)
            raise SetupError(self.failure) from error
        return Block(saved.offsets, values)

    def _read(self, span: Span, weights_only: bool | None) -> Any:
        # File systems differ in the order of these arguments.
        data = self._folder.files.cat_file(
            self._folder.child(span.file), start=span.start, end=span.start + span.length
        )
        _verify(data, span)
        return torch.load(io.BytesIO(data), "cpu", weights_only=weights_only, mmap=False)

    def _describe_failure(self, key: str, span: Span, error: Exception) -> str:
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        return f"`{key}` could not be read from {self._folder}/{span.file}: {reason}."


def _verify(data: bytes, span: Span) -> None:
    """Raise if these are not the bytes that were saved. `torch.load` checks nothing."""
    if span.checksum is not None:
        if zlib.crc32(data) != span.checksum:
            raise ValueError("the checksum does not match, so the file is damaged or belongs to another save")
        return
    # Without a checksum of ours, the archive's own can still show damage. `set_crc32_options(False)` leaves them at 0.
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for record in archive.infolist():
                if record.CRC:
                    archive.read(record)
    except Exception as error:
        raise ValueError(f"the file is damaged ({error})") from error
