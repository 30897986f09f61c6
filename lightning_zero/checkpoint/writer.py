"""Writes and commits one sharded checkpoint. Rank 0's dict decides what is saved, as under DDP.

Rank 0 makes a `Coordinator`, whose `SavePlan` goes to all ranks. Each rank's `Writer` writes its blocks, and a report
of where they lie. Rank 0 then commits: it renames a new directory, or replaces an earlier checkpoint's `.metadata`.
Until then the earlier checkpoint is intact, since each save's files have names of their own. Nothing here communicates.
"""

from __future__ import annotations

import contextlib
import io
import os
import secrets
import zlib
from collections.abc import Hashable, Iterator
from typing import IO, Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from lightning_zero.checkpoint import compact, storage
from lightning_zero.checkpoint.format import (
    BOX,
    FILE,
    OUTLINE,
    PARTS,
    REFERENCE,
    Index,
    KeyPath,
    Rows,
    SavedTensor,
    Span,
    rebuilt,
)
from lightning_zero.checkpoint.shards import LocalShards, ShardedPlaceholder, is_plain
from lightning_zero.checkpoint.storage import METADATA, StoragePath
from lightning_zero.comm.sync.store import poll
from lightning_zero.core.layout import TensorLayout, is_dense
from lightning_zero.core.offload.stores import evict_after, host_copy
from lightning_zero.errors import SetupError

BLOCK_BYTES = 16 * 2**20  # the largest block, since a reader must load a block entirely to use any of it
FILE_BYTES = 2**30  # a rank begins a new file after so many, since object stores limit an upload's size
VISIBILITY_SECONDS = 10.0  # a network file system may be slow to show another host's file

_SMALL_BYTES = 2**16  # outside `state_dict`, smaller tensors stay in the outline
_OUTLINE_NUMBER = -1


class SavePlan(NamedTuple):
    """What the coordinator tells every rank: where to write, and which tensors."""

    folder: str
    stamp: str  # a random prefix for the names of this save's files
    identities: list[Hashable]  # each tensor's `Description.identity`, by its number
    ndim: int  # the most dimensions that a tensor has

    def data_file(self, rank: int, number: int) -> str:
        return f"{self.stamp}_{rank}_{number}.distcp"

    def report_file(self, rank: int) -> str:
        """A report is an int64 matrix: an item's number, then its row of the index, padded to `ndim` dimensions."""
        return f"{self.stamp}_{rank}_report"

    @property
    def report_columns(self) -> int:
        return 1 + BOX + 2 * self.ndim


class Item(NamedTuple):
    """One thing to write: a block of a tensor, or the outline's bytes."""

    number: int  # of its tensor
    offsets: tuple[int, ...]
    values: Tensor | bytes


class Coordinator:
    """Rank 0's side of a save, which builds the outline and the save plan, and commits or abandons the result."""

    def __init__(self, checkpoint: dict[str, Any], local_shards: LocalShards, target: StoragePath) -> None:
        self._target = target
        self._local_shards = local_shards
        self._layouts: dict[str, TensorLayout] = {}
        self._keys: dict[Hashable, str] = {}  # each tensor's key in the checkpoint, by its identity
        self._version = 1
        torch.save(rebuilt(checkpoint, self._refer), outline := io.BytesIO())
        self.outline = outline.getvalue()
        storage.check_replaceable(target)
        # An object store cannot rename a directory.
        self._folder = target.beside() if target.is_local or target.files.isfile(target.path) else target
        ndim = max((len(layout.shape) for layout in self._layouts.values()), default=0)
        self.plan = SavePlan(self._folder.url, new_stamp(), list(self._keys), ndim)
        if self._folder is not target:
            storage.vacate(self._folder, target)
        try:
            write_marker(self._folder, self.plan.stamp)
        except BaseException:
            self.abandon()
            raise

    def _refer(self, node: Any, path: KeyPath) -> Any:
        is_listed = is_plain(node) and PARTS not in path and (path[0] == "state_dict" or node.nbytes >= _SMALL_BYTES)
        if not (is_listed or isinstance(node, ShardedPlaceholder)):
            return node
        if PARTS in path:
            self._version = 2
        description = self._local_shards.describe(node)
        if description.identity not in self._keys:
            key = ".".join(map(str, path))
            while key in self._layouts or key == OUTLINE:
                key += "'"
            self._keys[description.identity] = key
            self._layouts[key] = description.layout
        return {REFERENCE: self._keys[description.identity], "stride": description.layout.stride}

    def commit(self, world_size: int) -> None:
        """Write `.metadata`, and make the checkpoint visible. Call it once every rank has written."""
        folder = self._folder
        target = self._target
        index = self._collect_reports(world_size)
        index.check(folder.listing())
        names = set(index.files)
        storage.sync(folder, folder.path)
        with storage.replacing(StoragePath(f"{folder}/{METADATA}"), may_buffer=True) as file:
            file.write(compact.dumps(index))
        _keep_only(names, folder)
        if folder is not target and target.is_local and target.is_directory() and not storage.is_link(target):
            self._move_in(names)
        elif folder is not target:
            storage.move_over(folder, target)

    def _move_in(self, names: set[str]) -> None:
        """Move the files into the existing directory, `.metadata` last.

        Network file systems cannot swap two directories in one step.
        """
        for batch in names, [METADATA]:
            for name in batch:
                os.replace(self._folder.child(name), self._target.child(name))
            storage.sync(self._target, self._target.path)
        _keep_only(names, self._target)
        storage.vacate(self._folder, self._target)

    def _collect_reports(self, world_size: int) -> Index:
        files: list[str] = []
        reports = []
        for rank, data in enumerate(self._folder.read_all(map(self.plan.report_file, range(world_size)))):
            report = np.frombuffer(data, "<i8").reshape(-1, self.plan.report_columns).astype(np.int64)
            count = report[:, 1 + FILE].max(initial=-1) + 1
            report[:, 1 + FILE] += len(files)
            files += [self.plan.data_file(rank, number) for number in range(count)]
            reports.append(report)
        (outline,), *by_tensor = _rows_by_item(np.concatenate(reports), len(self._layouts))
        tensors = {}
        for (key, (shape, _, dtype)), rows in zip(self._layouts.items(), by_tensor, strict=True):
            tensors[key] = SavedTensor.of(shape, dtype, files, rows[:, : BOX + 2 * len(shape)])
        return Index.of(tensors, Span.of_row(outline.tolist(), files), files)._replace(version=self._version)

    def abandon(self) -> None:
        """Delete the files of a failed save, as far as that is possible."""
        folder = self._folder
        with contextlib.suppress(Exception):
            if folder is not self._target:
                storage.vacate(folder, self._target)
            elif METADATA not in folder.listing():
                storage.remove(folder)
            elif self.plan.stamp.encode() not in folder.files.cat_file(folder.child(METADATA)):
                for name in (name for name in folder.listing() if name.startswith(self.plan.stamp)):
                    folder.files.rm_file(folder.child(name))


def _rows_by_item(reports: Rows, tensors: int) -> list[Rows]:
    """Return the outline's row, and then each tensor's rows in the order of the ranks."""
    in_order = reports[reports[:, 0].argsort(kind="stable")]
    return np.split(in_order[:, 1:], in_order[:, 0].searchsorted(np.arange(tensors)))


class Writer:
    """Writes one rank's blocks.

    With `takes_snapshot`, it takes a CPU snapshot when it is built. Otherwise it reads the live tensors when it writes.
    """

    def __init__(
        self, plan: SavePlan, local_shards: LocalShards, rank: int, outline: bytes | None, takes_snapshot: bool
    ) -> None:
        self.rank = rank
        self._folder = StoragePath(plan.folder)
        self._plan = plan
        require_marker(self._folder, plan.stamp)
        self._items = [] if outline is None else [Item(_OUTLINE_NUMBER, (), outline)]
        for number, identity in enumerate(plan.identities):
            for block in local_shards.blocks.get(identity, ()):
                for offsets, values in block.no_larger_than(BLOCK_BYTES):
                    kept = host_copy(values) if takes_snapshot else values
                    self._items.append(Item(number, offsets, kept))

    def write(self) -> None:
        folder = self._folder
        items = self._items
        report = np.zeros((len(items), self._plan.report_columns), "<i8")
        rows = iter(report)
        self._items = []
        for file_number, batch in enumerate(_files(items)):
            name = self._plan.data_file(self.rank, file_number)
            with storage.os_errors_unmasked(), folder.files.open(folder.child(name), "wb") as file:
                for number, offsets, values in batch:
                    _, start, length, checksum = _append(values, file, name)
                    row = [number, file_number, start, length, checksum, *offsets, *getattr(values, "shape", ())]
                    next(rows)[: len(row)] = row
            storage.sync(folder, folder.child(name))
        folder.files.pipe_file(folder.child(self._plan.report_file(self.rank)), report.tobytes())


class _ChecksummedStream:
    """Passes bytes on to a file, and keeps their CRC-32."""

    def __init__(self, file: IO[bytes]) -> None:
        self.checksum = 0
        self._file = file

    def write(self, data: bytes) -> int:
        self.checksum = zlib.crc32(data, self.checksum)
        return self._file.write(data)

    def flush(self) -> None:
        """Do nothing, since torch calls this after every block, and closing the file flushes it."""


def _append(values: Tensor | bytes, file: IO[bytes], name: str) -> Span:
    start = file.tell()
    stream = _ChecksummedStream(file)
    if isinstance(values, bytes):
        stream.write(values)
    else:
        torch.save(_with_own_storage(values.detach().cpu()), cast(IO[bytes], stream))
        evict_after(values.nbytes)
    return Span(name, start, file.tell() - start, stream.checksum)


def check_torch() -> None:
    """Raise unless this torch can write a sharded checkpoint."""
    from lightning_zero.checkpoint import _private_dcp

    _private_dcp.SHARDED_FORMAT.check()


def _keep_only(names: set[str], folder: StoragePath) -> None:
    for name in filter(storage.is_ours, folder.listing().keys() - names - {METADATA}):
        with contextlib.suppress(OSError):  # the checkpoint is complete, and the next save tries again
            folder.files.rm_file(folder.child(name))


def write_marker(folder: StoragePath, stamp: str) -> None:
    folder.files.makedirs(folder.path, exist_ok=True)
    folder.files.pipe_file(folder.child(f"{stamp}_begun"), b"")


def remove_marker(folder: StoragePath, stamp: str) -> None:
    with contextlib.suppress(OSError):
        folder.files.rm_file(folder.child(f"{stamp}_begun"))


def require_marker(folder: StoragePath, stamp: str) -> None:
    if not poll(
        lambda: folder.is_directory() and folder.files.exists(folder.child(f"{stamp}_begun")), VISIBILITY_SECONDS
    ):
        raise SetupError(
            "this rank does not see rank 0's files. A sharded checkpoint needs storage that all hosts see; "
            '`checkpoint_format="full"` does not'
        )


def new_stamp() -> str:
    return secrets.token_hex(4)


def _with_own_storage(values: Tensor) -> Tensor:
    """Return the values in a storage that holds nothing else, since `torch.save` writes all of a view's storage."""
    if not is_dense(values):
        return values.clone()
    start = values.storage_offset() * values.itemsize
    storage = values.untyped_storage()[start : start + values.nbytes]
    return values.new_empty(0).set_(storage, 0, values.shape, values.stride())


def _files(items: list[Item]) -> Iterator[list[Item]]:
    """Group the items into files of about `FILE_BYTES`."""
    batch: list[Item] = []
    total = 0
    for item in items:
        batch.append(item)
        total += item.values.nbytes if isinstance(item.values, Tensor) else len(item.values)
        if total >= FILE_BYTES:
            yield batch
            batch = []
            total = 0
    if batch:
        yield batch
