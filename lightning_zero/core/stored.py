"""Tensors of a sharded checkpoint that have not been read yet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.core.blocks import Block, blocks_of_piece, in_whole
from lightning_zero.core.layout import Geometry, Piece
from lightning_zero.core.placement import Split

Fill = Callable[[Sequence[Block]], None]  # reads the whole tensor's values into these blocks

_PROPERTIES = "shape dtype device layout ndim nbytes itemsize requires_grad is_cpu is_cuda is_meta is_sparse"
_METHODS = "size stride dim numel element_size is_floating_point is_complex __len__ __hash__"
NEEDS_NO_VALUES = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
        *(getattr(Tensor, name) for name in _METHODS.split()),
    ]
)


class StoredTensor(Tensor):
    """Loading it reads only what this rank keeps. Any other use, such as a hook's, reads it whole and for good."""

    _fill: Fill
    _kept_values: Tensor | None  # once there, they are the truth: a hook may have written to them

    def __new__(cls, geometry: Geometry, fill: Fill) -> StoredTensor:
        like = torch.empty(0, dtype=geometry.dtype, device="cpu")
        stored = _private_torch.make_wrapper(cls, geometry.shape, geometry.stride, like)
        stored._fill, stored._kept_values = fill, None
        return stored

    def __init__(self, geometry: Geometry, fill: Fill) -> None:
        pass

    def read(self) -> Tensor:
        if self._kept_values is not None:
            return self._kept_values
        return self.read_into(torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="cpu"))

    def read_into(self, whole: Tensor) -> Tensor:
        """What was saved, whatever has been written to this tensor since."""
        self._fill([Block.whole(whole)])
        return whole

    def read_piece(self, piece: Piece, split: Split | None = None) -> Tensor:
        """What `piece.of_whole` would give, of this tensor or of this rank's part of it, in memory of its own."""
        if self._kept_values is not None:
            return piece.of_whole(self._kept_values if split is None else split.cut(self._kept_values)).clone()
        flat = torch.zeros(piece.stop - piece.start, dtype=self.dtype, device="cpu")
        values = piece.geometry.view(flat) if piece.is_whole else flat
        self._fill(in_whole(blocks_of_piece(values, piece), split))
        return values

    def read_part(self, split: Split) -> Tensor:
        if self._kept_values is not None:
            return split.cut(self._kept_values)
        part = torch.zeros(split.part_shape, dtype=self.dtype, device="cpu")
        self._fill(in_whole([Block.whole(part)], split))
        return part

    def _kept(self) -> Tensor:
        self._kept_values = self.read()
        return self._kept_values

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NEEDS_NO_VALUES and args[0]._kept_values is None:
            with _private_torch.without_torch_function():
                return func(*args, **(kwargs or {}))
        if func is Tensor.copy_ and len(args) == 2 and not isinstance(args[0], StoredTensor):
            return func(args[0], args[1].read(), **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = _private_torch.map_tensors(_with_values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.read().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<tensor of a sharded checkpoint, shape {tuple(self.shape)}, {self.dtype}>"


def piece_of(whole: Tensor, piece: Piece) -> Tensor:
    return whole.read_piece(piece) if isinstance(whole, StoredTensor) else piece.of_whole(whole)


def part_of(whole: Tensor, split: Split) -> Tensor:
    return whole.read_part(split) if isinstance(whole, StoredTensor) else split.cut(whole)


def _with_values(tensor: Tensor) -> Tensor:
    return tensor._kept() if isinstance(tensor, StoredTensor) else tensor
