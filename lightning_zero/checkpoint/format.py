"""The format of a sharded checkpoint, and a helper to walk the nested containers of a checkpoint's dict.

The directory's `.metadata` lists the tensors, and where each of their blocks lies in the data files. One more item is
the outline, as `torch.save` writes it, with `{REFERENCE: key, "stride": ...}` in place of each listed tensor.

Checksums are an optional part of version 1: release 0.1.1 neither writes nor reads them.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from lightning_zero.errors import SetupError

VERSION = 1
OUTLINE = "lightning_zero.outline"
REFERENCE = "lightning_zero.tensor"


class Span(NamedTuple):
    """A range of bytes in one data file, and their CRC-32 if the save recorded it."""

    file: str
    start: int
    length: int
    checksum: int | None = None


class SavedBlock(NamedTuple):
    """Where one block lies in its full tensor, and in the data files."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    span: Span


class SavedTensor(NamedTuple):
    """A full tensor's shape and dtype, and the blocks that it was saved in."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: list[SavedBlock]


class Index(NamedTuple):
    """The contents of `.metadata`: where each tensor and the outline are stored."""

    tensors: dict[str, SavedTensor]
    outline: Span

    def spans(self) -> Iterator[Span]:
        yield self.outline
        yield from (block.span for tensor in self.tensors.values() for block in tensor.blocks)

    def check(self, sizes: dict[str, int]) -> None:
        """Raise unless the blocks add up to their tensors, and fit in data files of these `sizes`."""
        for span in self.spans():
            if span.file not in sizes:
                raise SetupError(f"it is incomplete: `{span.file}` is missing. It needs storage that all hosts see.")
            if span.start + span.length > sizes[span.file]:
                raise SetupError(f"`{span.file}` is truncated, at {sizes[span.file]} bytes.")
        for key, tensor in self.tensors.items():
            if (count := sum(math.prod(block.sizes) for block in tensor.blocks)) != math.prod(tensor.shape):
                raise SetupError(f"it has {count} of the {math.prod(tensor.shape)} elements of `{key}`.")


KeyPath = tuple[Any, ...]


def rebuilt(node: Any, replace: Callable[[Any, KeyPath], Any], path: KeyPath = ()) -> Any:
    """Return the nested containers with `replace(node, path)` in place of each node.

    The input is not changed: containers with a replacement inside are copied, and keep their class and attributes.
    """
    if (replacement := replace(node, path)) is not node:
        return replacement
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
