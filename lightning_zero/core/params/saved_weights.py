"""Keeps autograd from holding full weights between the forward and the backward pass.

Saved-tensor hooks replace each weight, each view of one and each autocast copy with a reference. Unpacking that in the
backward pass is what unshards the unit again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.core.layout import SIXTEEN_BITS
from lightning_zero.core.params.manager import ParamManager
from lightning_zero.core.params.unit import ParamLocation, UnitModule


def saving_weights(manager: ParamManager) -> Any:
    """A context in which autograd may record operations on the manager's parameters, without keeping them full."""
    if not torch.is_grad_enabled():
        return nullcontext()
    if _private_torch.saved_tensor_hooks_allowed():
        outer = _private_torch.innermost_saved_tensor_hooks() or (pack_plain, unpack_plain)
        is_nested = type(outer[0]) is not _ForCheckpoint and getattr(outer[0], "manager", None) is manager
        return nullcontext() if is_nested else SavedWeights(manager, *outer)
    if manager.is_full():
        return nullcontext()
    raise RuntimeError("`torch.func` cannot gather sharded parameters. Run it inside `lightning_zero.gathered(model)`.")


CAST_OF = "_lightning_zero_cast_of"  # marks the cast of a frozen parameter, which autograd does not record


class _SavedWeight(NamedTuple):
    """A saved reference, from which the backward pass rebuilds a view of a parameter or of its cast."""

    manager: ParamManager
    module: UnitModule
    parameter: Tensor
    version: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    assignments: int | None  # None for the parameter itself, which follows `p.data = ...` under DDP too


class SavedWeights(torch.autograd.graph.saved_tensors_hooks):
    """Saves a reference in place of each weight, and passes other tensors on to the enclosing saved-tensor hooks."""

    def __init__(
        self, manager: ParamManager, outer_pack: Callable[[Tensor], Any], outer_unpack: Callable[[Any], Tensor]
    ) -> None:
        if _is_for_checkpoint(outer_pack):
            super().__init__(_ForCheckpoint(manager, outer_pack), outer_unpack)
        else:
            super().__init__(_packer(manager, outer_pack), _unpacker(outer_unpack))


@dataclass(frozen=True)
class _ForCheckpoint:
    """The pack hook under non-reentrant activation checkpointing, which passes weights on as well.

    Checkpointing counts the saved tensors, so it must see them all. It keeps only those of the recomputation.
    """

    manager: ParamManager
    pack: Callable[[Tensor], Any]

    @torch.compiler.disable
    def __call__(self, tensor: Tensor) -> Any:
        if self.manager.manages(tensor):
            with _private_torch.hidden_from_transforms():
                tensor = self.manager.full(tensor).detach()
        return self.pack(tensor)


def checkpoint_hook(pack: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """Mark a pack hook of our own activation checkpointing."""
    vars(pack)["is_for_checkpoint"] = True
    return pack


def is_checkpointing() -> bool:
    """Whether a non-reentrant activation checkpoint, torch's or ours, takes the tensors that are saved now."""
    hooks = _private_torch.innermost_saved_tensor_hooks()
    return hooks is not None and _is_for_checkpoint(hooks[0])


def _is_for_checkpoint(pack: Callable[[Tensor], Any]) -> bool:
    is_ours = isinstance(pack, _ForCheckpoint) or hasattr(pack, "is_for_checkpoint")
    return is_ours or _private_torch.is_checkpoint_hook(pack)


@torch.compiler.disable  # the compiler takes every frame below one that it has given up on, as at a break in a loop
def _pack(manager: ParamManager, otherwise: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    found = manager.locate(tensor) or (tensor.dtype in SIXTEEN_BITS and _locate_cast(manager, tensor))
    if not found:
        return otherwise(tensor)
    location, offset = found
    parameter = location.parameter
    version = _version_of(parameter)
    if tensor is parameter:
        shape, stride, dtype = location.entry.layout
        return _SavedWeight(manager, location.module, parameter, version, dtype, shape, stride, 0, None)
    assignments = location.module.assignments.get(id(parameter), 0)
    layout = tensor.dtype, tensor.shape, tensor.stride(), offset
    return _SavedWeight(manager, location.module, parameter, version, *layout, assignments)


def _packer(manager: ParamManager, otherwise: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    pack = partial(_pack, manager, otherwise)
    vars(pack)["manager"] = manager
    return pack


def _unpacker(otherwise: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    def unpack(saved: Any) -> Tensor:
        if type(saved) is not _SavedWeight:
            return otherwise(saved)
        manager, module, parameter, version, dtype, shape, stride, offset, assignments = saved
        if _version_of(parameter) != version:
            raise changed_in_place(parameter.shape, _version_of(parameter), version)
        if assignments is not None and assignments != module.assignments.get(id(parameter), 0):
            raise RuntimeError(
                "A sharded parameter's `.data` was assigned to between its use and the backward pass, which needs the "
                "old values. Stage 3 keeps only the new ones. Assign before the use, or after the backward pass."
            )
        full = manager.full(parameter, dtype)
        if full.dtype != dtype:
            full = full.to(dtype)
        if assignments is None:
            return full
        return full.as_strided(shape, stride, full.storage_offset() + offset)

    return unpack


def _locate_cast(manager: ParamManager, tensor: Tensor) -> tuple[ParamLocation, int] | None:
    if tensor.layout != torch.strided:
        return None
    cast = _private_torch.base_of(tensor)
    source = getattr(cast, CAST_OF, None) if cast.grad_fn is None else _private_torch.cast_source(cast)
    location = manager.locations.get(id(source))
    if location is None or _private_torch.version(cast) or cast.device != location.placeholder.device:
        return None
    return (location, int(tensor.storage_offset())) if cast.stride() == location.entry.layout.stride else None


def pack_plain(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), _private_torch.version(tensor)  # autograd skips its own version check under hooks


def unpack_plain(saved: tuple[Tensor, int]) -> Tensor:
    tensor, version = saved
    if _private_torch.version(tensor) != version:
        raise changed_in_place(tensor.shape, _version_of(tensor), version)
    return tensor


def _version_of(parameter: Tensor) -> int:
    with _private_torch.without_torch_function():
        return _private_torch.version(parameter)


def changed_in_place(shape: Sequence[int], version: int, expected: int) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: a tensor of "
        f"shape {tuple(shape)} is at version {version}; expected version {expected} instead."
    )
