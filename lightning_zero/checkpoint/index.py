"""What a sharded checkpoint holds, and where.

Note [Format]: the directory is one of `torch.distributed.checkpoint`. Its `.metadata` lists the tensors, and where
each block of them lies in the data files. One more item, the *outline*, is the checkpoint's dict as `torch.save` writes
it, with `{REFERENCE: key, "stride": ...}` in the place of each listed tensor.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from lightning_zero.errors import SetupError

VERSION = 1
OUTLINE = "lightning_zero.outline"
REFERENCE = "lightning_zero.tensor"


class Span(NamedTuple):
    file: str
    start: int
    length: int


class SavedBlock(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    span: Span


class SavedTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: list[SavedBlock]


class Index(NamedTuple):
    tensors: dict[str, SavedTensor]
    outline: Span

    def spans(self) -> Iterator[Span]:
        yield self.outline
        yield from (block.span for tensor in self.tensors.values() for block in tensor.blocks)

    def check(self, sizes: dict[str, int]) -> None:
        """Against the sizes of the directory's files."""
        for span in self.spans():
            if span.file not in sizes:
                raise SetupError(f"it is incomplete: `{span.file}` is missing. It needs storage that all hosts see.")
            if span.start + span.length > sizes[span.file]:
                raise SetupError(f"`{span.file}` is truncated, at {sizes[span.file]} bytes.")
        for key, tensor in self.tensors.items():
            if (count := sum(math.prod(block.sizes) for block in tensor.blocks)) != math.prod(tensor.shape):
                raise SetupError(f"it has {count} of the {math.prod(tensor.shape)} elements of `{key}`.")
