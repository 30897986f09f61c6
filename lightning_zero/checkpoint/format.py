"""The format of a sharded checkpoint, and a helper to walk the nested containers of a checkpoint's dict.

The directory's `.metadata` lists the tensors, and where each of their blocks lies in the data files. One more item is
the outline, as `torch.save` writes it, with `{REFERENCE: key, "stride": ...}` in place of each listed tensor.

Version 2 differs only in that the parts of a composite tensor, such as the codes and scales of torchao's state, may be
such references too. A checkpoint without any is written as version 1, so that older releases open it.

Checksums and the compact index (see `compact`) are optional parts of version 1: release 0.1.1 neither writes nor reads
them. A large job saves millions of blocks, so they are kept as rows of integers, and never as an object each.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_zero import _private_torch
from lightning_zero.errors import SetupError

VERSION = 2  # the newest
OUTLINE = "lightning_zero.outline"
REFERENCE = "lightning_zero.tensor"
PARTS = "<parts>"  # in a key path, the step into a composite tensor

# A row describes one block. These are its first columns; the block's offsets follow, and then its sizes.
FILE, START, LENGTH, CHECKSUM, BOX = range(5)
NO_CHECKSUM = -1
Rows = NDArray[np.int64]


class Span(NamedTuple):
    """A range of bytes in one data file, and their CRC-32 if the save recorded it."""

    file: str
    start: int
    length: int
    checksum: int | None = None

    @classmethod
    def of_row(cls, row: Sequence[int], files: Sequence[str]) -> Span:
        return cls(files[row[FILE]], row[START], row[LENGTH], None if row[CHECKSUM] == NO_CHECKSUM else row[CHECKSUM])


class SavedBlock(NamedTuple):
    """Where one block lies in its full tensor, and in the data files."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    span: Span


def boxes_of(rows: Rows) -> tuple[Rows, Rows]:
    """Return the blocks' offsets and their sizes."""
    middle = (BOX + rows.shape[1]) // 2
    return rows[:, BOX:middle], rows[:, middle:]


class SavedBlocks:
    """The blocks of one tensor.

    Args:
        files: The names of the data files, by their numbers in the rows.
        rows: Returns a row for each block. It may have to decode them.
    """

    def __init__(self, files: Sequence[str], rows: Callable[[], Rows]) -> None:
        self._files = files
        self.rows = rows

    def __getitem__(self, number: int) -> SavedBlock:
        return self._blocks(self.rows()[[number]])[0]

    def overlapping(self, boxes: Iterable[tuple[Sequence[int], Sequence[int]]]) -> list[SavedBlock]:
        """Return the blocks that reach into any of the boxes, each of which is given by its offsets and sizes."""
        rows = self.rows()
        starts, sizes = boxes_of(rows)
        stops = starts + sizes
        is_wanted = np.zeros(len(rows), dtype=bool)
        for offsets, shape in boxes:
            is_wanted |= ((starts < np.add(offsets, shape)) & (stops > offsets)).all(axis=1)
        return self._blocks(rows[is_wanted])

    def _blocks(self, rows: Rows) -> list[SavedBlock]:
        offsets, sizes = boxes_of(rows)
        spans = [Span.of_row(row, self._files) for row in rows.tolist()]
        return list(map(SavedBlock, map(tuple, offsets.tolist()), map(tuple, sizes.tolist()), spans))


class SavedTensor(NamedTuple):
    """A full tensor's shape and dtype, and the blocks that it was saved in."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: SavedBlocks

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, files: Sequence[str], rows: Rows) -> SavedTensor:
        return cls(tuple(shape), dtype, SavedBlocks(files, lambda: rows))


class Index(NamedTuple):
    """The contents of `.metadata`: where each tensor and the outline are stored."""

    tensors: dict[str, SavedTensor]
    outline: Span
    files: dict[str, int]  # where the last block of each data file ends, in the order of the files' numbers
    version: int = 1  # to be written

    @classmethod
    def of(cls, tensors: dict[str, SavedTensor], outline: Span, files: Sequence[str]) -> Index:
        """Raise unless the blocks add up to their tensors."""
        ends = np.zeros(len(files), dtype=np.int64)
        ends[files.index(outline.file)] = outline.start + outline.length
        for key, tensor in tensors.items():
            rows = tensor.blocks.rows()
            np.maximum.at(ends, rows[:, FILE], rows[:, START] + rows[:, LENGTH])
            if (count := boxes_of(rows)[1].prod(axis=1).sum()) != math.prod(tensor.shape):
                raise SetupError(f"it has {count} of the {math.prod(tensor.shape)} elements of `{key}`.")
        return cls(tensors, outline, dict(zip(files, ends.tolist(), strict=True)))

    def check(self, sizes: dict[str, int]) -> None:
        """Raise unless the blocks fit in data files of these `sizes`."""
        for file, end in self.files.items():
            if file not in sizes:
                raise SetupError(f"it is incomplete: `{file}` is missing. It needs storage that all hosts see.")
            if end > sizes[file]:
                raise SetupError(f"`{file}` is truncated, at {sizes[file]} bytes.")


def check_format(version: int) -> None:
    if version > VERSION:
        raise SetupError(f"it has format {version} of a newer lightning_zero. Upgrade it.")


KeyPath = tuple[Any, ...]


def rebuilt(node: Any, replace: Callable[[Any, KeyPath], Any], path: KeyPath = ()) -> Any:
    """Return the nested containers with `replace(node, path)` in place of each node.

    The input is not changed: containers with a replacement inside are copied, and keep their class and attributes.
    """
    if (replacement := replace(node, path)) is not node:
        return replacement
    if _private_torch.is_composite(node):
        parts = rebuilt(vars(node), replace, (*path, PARTS))
        return node if parts is vars(node) else _private_torch.composite_on_cpu(node, parts)
    if not (isinstance(node, dict) or type(node) in (list, tuple)):
        return node
    changes = {}
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        if (new := rebuilt(child, replace, (*path, key))) is not child:
            changes[key] = new
    if not changes:
        return node
    changed: Any = copy.copy(node) if isinstance(node, dict) else list(node)
    for key, new in changes.items():
        changed[key] = new
    return tuple(changed) if type(node) is tuple else changed
