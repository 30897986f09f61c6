"""The result of `isnan`, `isinf` or `isfinite` on a sharded gradient that is not finite.

Programs usually ask it only for `any()` or `all()`, perhaps on one rank alone, and the gradient's norm can answer that.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_zero import _private_torch

NAN, INFINITE, FINITE = "isnan", "isinf", "isfinite"  # the kinds of element, by the function that finds each
_KINDS = frozenset([NAN, INFINITE, FINITE])
_COMBINATIONS = {
    "bitwise_or": operator.or_,
    "logical_or": operator.or_,
    "bitwise_and": operator.and_,
    "logical_and": operator.and_,
}


class FiniteMask(Tensor):
    """True for the elements of some `kinds`. Uses that need their positions all-gather the gradient."""

    kinds: frozenset[str]
    present: Mapping[str, bool]  # whether the gradient has an element of each kind, as far as that is known
    gradient: Callable[[], Tensor]
    computed: Tensor | None = None  # once set, it may have been written to
    __torch_function__ = _private_torch.disabled_torch_function

    @classmethod
    def of(
        cls, like: Tensor, kinds: frozenset[str], present: Mapping[str, bool], gradient: Callable[[], Tensor]
    ) -> FiniteMask:
        mask = _private_torch.make_wrapper(
            cls, like.shape, like.stride(), torch.empty(0, dtype=torch.bool, device=like.device)
        )
        vars(mask).update(kinds=kinds, present=present, gradient=gradient)
        return mask

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if not kwargs and all(isinstance(each, cls) and each.computed is None for each in args):
            answer = args[0]._answer(func.overloadpacket.__name__, *args[1:])
            if answer is not None:
                return answer
        args, kwargs = _private_torch.map_tensors(_with_values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _answer(self, name: str, other: FiniteMask | None = None) -> Tensor | None:
        if name in ("bitwise_not", "logical_not"):
            return FiniteMask.of(self, _KINDS - self.kinds, self.present, self.gradient)
        if name in _COMBINATIONS and other is not None and other.gradient == self.gradient:
            return FiniteMask.of(self, _COMBINATIONS[name](self.kinds, other.kinds), self.present, self.gradient)
        if name in ("any", "all"):
            found = {self.present.get(kind) for kind in (self.kinds if name == "any" else _KINDS - self.kinds)}
            if True in found or None not in found:
                return torch.tensor((True in found) == (name == "any"), device=self.device)
        return None

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<mask of a sharded gradient, shape {tuple(self.shape)}>"


def _with_values(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, FiniteMask):
        return tensor
    if tensor.computed is None:
        gradient = tensor.gradient()
        tensor.computed = torch.zeros_like(gradient, dtype=torch.bool)
        for kind in tensor.kinds:
            tensor.computed |= getattr(gradient, kind)()
    return tensor.computed
