"""Helpers for tensors that wait for the backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.activations._private_torch import class_of
from lightning_zero.core.params.saved_weights import pack_plain, unpack_plain


class Hooks(NamedTuple):
    """A pair of saved-tensor hooks."""

    pack: Callable[[Tensor], Any]
    unpack: Callable[[Any], Tensor]


PLAIN = Hooks(pack_plain, unpack_plain)


def enclosing_hooks() -> Hooks:
    return Hooks(*(_private_torch.innermost_saved_tensor_hooks() or PLAIN))


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, whose values lie in its storage just as its strides say."""
    return (
        class_of(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_conj() or tensor.is_neg())
    )


def span(tensor: Tensor) -> int:
    """Count the elements of storage from a tensor's first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def copy_with_strides(tensor: Tensor) -> Tensor:
    """Copy a tensor. `clone` would change gapped strides, by which operators choose their kernels and what to save."""
    if not is_dense(tensor) or tensor.is_contiguous():
        return tensor.clone()
    return tensor.as_strided((span(tensor),), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def version_of(tensor: Tensor) -> int:
    """Return the number of in-place changes so far. Tensors that were made in inference mode do not count them."""
    with _private_torch.without_torch_function():
        return 0 if tensor.is_inference() else _private_torch.version(tensor)


class VersionWatch:
    """Tells whether a tensor has been changed in place, without keeping its memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._alias = tensor
        if class_of(tensor) is Tensor and is_dense(tensor) and not tensor.is_inference():
            self._alias = tensor.detach()
            self._alias.data = tensor.new_empty(0)  # this keeps the version counter that the two share
        self.expected = self.current

    @property
    def current(self) -> int:
        return version_of(self._alias)

    @property
    def has_changed(self) -> bool:
        return self.current != self.expected
