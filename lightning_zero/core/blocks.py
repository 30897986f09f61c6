"""Where a rank's values lie in a whole tensor.

Note [Blocks]: a piece is a stretch of memory, of a part or of a whole tensor. By index it is a few boxes of the whole
tensor. A *block* is one such box, with its values. Checkpoints speak of blocks, which depend on no layout.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from operator import add, ge, sub
from typing import NamedTuple

from torch import Tensor

from lightning_zero.core.layout import Piece
from lightning_zero.core.placement import Split

Index = tuple[int, ...]


class Block(NamedTuple):
    offsets: Index  # in the whole tensor
    values: Tensor  # a view

    @classmethod
    def whole(cls, tensor: Tensor) -> Block:
        return cls((0,) * tensor.ndim, tensor)

    def within(self, offsets: Sequence[int], sizes: Sequence[int]) -> Block | None:
        """What lies in that box of the whole tensor, if anything does."""
        starts = tuple(map(max, self.offsets, offsets))
        stops = tuple(map(min, map(add, self.offsets, self.values.shape), map(add, offsets, sizes)))
        if any(map(ge, starts, stops)):
            return None
        cuts = map(slice, map(sub, starts, self.offsets), map(sub, stops, self.offsets))
        return Block(starts, self.values[tuple(cuts)])

    def no_larger_than(self, nbytes: int) -> Iterator[Block]:
        """Cut across the outermost dimensions in memory, so that a dense block gives dense ones."""
        values = self.values
        if values.nbytes <= nbytes or values.numel() == 1:
            yield self
            return
        dim = _memory_order(values.shape, values.stride())[0]
        length = max(nbytes * values.shape[dim] // values.nbytes, 1)
        for number, rows in enumerate(values.split(length, dim)):
            yield from Block(_moved(self.offsets, dim, number * length), rows).no_larger_than(nbytes)


def blocks_of_piece(values: Tensor, piece: Piece) -> list[Block]:
    """`values` is a piece as `Piece.of_whole` gives it."""
    if piece.is_whole:
        return [Block.whole(values)]
    shape, stride, flat = piece.geometry.shape, piece.geometry.stride, values.contiguous()
    order, blocks = _memory_order(shape, stride), []
    for spans in _boxes([shape[dim] for dim in order], piece.start, piece.stop):
        by_dim = dict(zip(order, spans, strict=True))
        offsets, sizes = zip(*(by_dim.get(dim, (0, 1)) for dim in range(len(shape))), strict=True)
        first = sum(offset * step for offset, step in zip(offsets, stride, strict=True)) - piece.start
        blocks.append(Block(offsets, flat.as_strided(sizes, stride, flat.storage_offset() + first)))
    return blocks


def in_whole(blocks: Iterable[Block], split: Split | None, once: bool = False) -> list[Block]:
    """Blocks of this rank's part, as blocks of the whole tensor, without the padding.

    With `once`, leave out the ranges that an earlier part has too.
    """
    if split is None:
        return list(blocks)
    taken = {span for ranges in split.parts[: split.team.rank] for span in ranges} if once else set()
    stretches = [stretch for stretch in split.stretches() if (stretch[0], stretch[0] + stretch[2]) not in taken]
    origin, shape, dim, found = (0,) * len(split.whole_shape), split.part_shape, split.dim, []
    for block in blocks:
        for start, offset, length in stretches:
            if inside := block.within(_moved(origin, dim, offset), _moved(shape, dim, length - shape[dim])):
                found.append(Block(_moved(inside.offsets, dim, start - offset), inside.values))
    return found


def _boxes(sizes: Sequence[int], start: int, stop: int) -> Iterator[tuple[tuple[int, int], ...]]:
    """The elements `start:stop` of a row-major tensor, as boxes: an offset and a length per dimension."""
    if start >= stop:
        return
    if not sizes:
        yield ()
        return
    row = math.prod(sizes[1:])
    first, end = -(-start // row), stop // row  # the rows that are complete
    ends = [(end, start, stop)] if first > end else [(first - 1, start, first * row), (end, end * row, stop)]
    if first < end:
        yield (first, end - first), *((0, size) for size in sizes[1:])
    for index, low, high in ends:
        for inner in _boxes(sizes[1:], low - index * row, high - index * row):
            yield (index, 1), *inner


def _memory_order(shape: Sequence[int], stride: Sequence[int]) -> list[int]:
    """Outermost first. The stride of a dimension of size 1 means nothing."""
    return sorted((dim for dim, size in enumerate(shape) if size > 1), key=lambda dim: -stride[dim])


def _moved(index: Sequence[int], dim: int, by: int) -> Index:
    return (*index[:dim], index[dim] + by, *index[dim + 1 :])
