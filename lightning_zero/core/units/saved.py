"""Keeps autograd from holding whole weights between forward and backward."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.core.masters import SIXTEEN_BITS

CAST_OF = "_lightning_zero_cast_of"  # marks the cast of a frozen parameter, which autograd does not record


class Weights(Protocol):
    def locate(self, tensor: Tensor) -> tuple[Tensor, int] | None:
        """The parameter that `tensor` is a view of, and the view's offset in it."""

    def keeps(self, parameter: Tensor) -> bool: ...

    def stride(self, parameter: Tensor) -> tuple[int, ...]: ...

    def whole(self, parameter: Tensor) -> Tensor:
        """Its values, gathered if need be."""


class _Recipe(NamedTuple):
    """How to make a saved view of a parameter, or of its cast, again."""

    weights: Weights
    parameter: Tensor
    version: int
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class SavedWeights(torch.autograd.graph.saved_tensors_hooks):
    """Saves a recipe in place of each weight, and passes other tensors on to the hooks that were there before."""

    def __init__(self, weights: Weights) -> None:
        outer_pack, outer_unpack = _private_torch.innermost_saved_tensor_hooks() or (_pack_plain, _unpack_plain)
        if isinstance(outer_pack, _ForCheckpoint) or _private_torch.is_checkpoint_hook(outer_pack):
            super().__init__(_ForCheckpoint(weights, outer_pack), outer_unpack)
        elif getattr(outer_pack, "weights", None) is weights:  # a unit inside another
            super().__init__(outer_pack, outer_unpack)
        else:
            super().__init__(_packer(weights, outer_pack), _unpacker(outer_unpack))


@dataclass(frozen=True)
class _ForCheckpoint:
    """Non-reentrant checkpointing counts what is saved, so it gets the weights too. It keeps only recomputed ones."""

    weights: Weights
    pack: Callable[[Tensor], Any]

    def __call__(self, tensor: Tensor) -> Any:
        return self.pack(self.weights.whole(tensor).detach() if self.weights.keeps(tensor) else tensor)


def _packer(weights: Weights, otherwise: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    def pack(tensor: Tensor) -> Any:
        with _private_torch.without_torch_function():
            found = weights.locate(tensor) or _locate_cast(weights, tensor)
            if found is not None:
                parameter, offset = found
                stride = weights.stride(parameter) if tensor is parameter else tensor.stride()
                version = _private_torch.version(parameter)
                return _Recipe(weights, parameter, version, tensor.dtype, tensor.shape, stride, offset)
        return otherwise(tensor)

    vars(pack)["weights"] = weights
    return pack


def _unpacker(otherwise: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    def unpack(recipe: Any) -> Tensor:
        if type(recipe) is not _Recipe:
            return otherwise(recipe)
        _check_unchanged(recipe.parameter, recipe.version)
        whole = recipe.weights.whole(recipe.parameter).to(recipe.dtype)
        return whole.as_strided(recipe.shape, recipe.stride, whole.storage_offset() + recipe.offset)

    return unpack


def _locate_cast(weights: Weights, tensor: Tensor) -> tuple[Tensor, int] | None:
    if tensor.dtype not in SIXTEEN_BITS or tensor.layout != torch.strided:
        return None
    cast = _private_torch.base_of(tensor)
    source = getattr(cast, CAST_OF, None) if cast.grad_fn is None else _private_torch.cast_source(cast)
    if source is None or not weights.keeps(source) or _private_torch.version(cast) or cast.device != source.device:
        return None
    return (source, int(tensor.storage_offset())) if cast.stride() == weights.stride(source) else None


def _pack_plain(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), _private_torch.version(tensor)  # under hooks, autograd leaves the version check to them


def _unpack_plain(saved: tuple[Tensor, int]) -> Tensor:
    _check_unchanged(*saved)
    return saved[0]


def _check_unchanged(tensor: Tensor, version: int) -> None:
    if (now := _private_torch.version(tensor)) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a tensor of shape {tuple(tensor.shape)} is at version {now}; expected version {version} instead."
        )
