"""The tensor subclass that `p.grad` is while each rank holds only its shard of the gradient."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.core.layout import TensorLayout

_WAY_OUT = "To work with whole gradients, pass `full_gradients=True` to `ZeroStrategy` or `shard`."
_WAY_OUT_FOR_PARTS = (
    "This parameter is split over ranks, so no rank ever has its whole gradient. Leave its layer whole, or train "
    "without splitting and with `full_gradients=True`."
)
_ACCUMULATING = (
    "Stage 2 averages gradients after every micro-batch, where DDP would hold this rank's own until the last one. "
    'Use the gradient just before the optimizer step, or use stage 1 ("zero1").'
)


class ShardStatus:
    """The state that the sharded gradients of one bucket have in common."""

    def __init__(self, group: dist.ProcessGroup, has_norms: bool = False, is_split: bool = False) -> None:
        self.group = group
        self.has_norms = has_norms
        self.way_out = _WAY_OUT_FOR_PARTS if is_split else _WAY_OUT
        self.accumulating = False  # they were reduced under `no_sync`, where DDP would not have reduced them


class GradientShard:
    """This rank's state of one gradient, whose full value is all ranks' `average` plus this rank's `local`.

    It never refers to the parameter: the garbage collector cannot see a cycle that runs through `p.grad`.
    """

    __slots__ = ("average", "clamped", "layout", "local", "name", "norm", "status", "zeroed")

    def __init__(
        self, name: str, layout: TensorLayout, average: Tensor | None, norm: Tensor, status: ShardStatus
    ) -> None:
        self.name = name
        self.layout = layout
        self.status = status
        self.average = average
        self.norm = norm  # of the full gradient
        self.local: Tensor | None = None  # a full-size gradient that has not been reduced yet
        self.clamped = self.zeroed = False

    def refuse(self, what: str, way_out: str | None = None, first: str = "") -> NoReturn:
        way_out = way_out or first + self.status.way_out
        raise RuntimeError(f"The gradient of `{self.name}` is sharded over the ranks, so {what}. {way_out}")

    def known_norm(self) -> Tensor:
        if self.clamped:
            self.refuse("its norm is unknown after clamping")
        if self.local is not None:
            self.refuse("its norm is unknown after a backward pass that was not synchronized")
        if not self.status.has_norms:
            self.refuse("its norm is unknown here", first="Ask for it in `on_before_optimizer_step`. ")
        if self.status.accumulating:
            warnings.warn(f"This gradient norm differs from DDP's. {_ACCUMULATING}", stacklevel=1)
        return self.norm


class ShardedGrad(Tensor):
    """A gradient of full shape that supports its L2 norm, scaling, clamping and zeroing, and raises on the rest.

    None of that communicates, except `GradScaler`'s check for overflow, which every rank makes.
    """

    shard: GradientShard

    __torch_function__ = _private_torch.disabled_torch_function

    @staticmethod
    def __new__(cls: type[ShardedGrad], shard: GradientShard, like: Tensor) -> ShardedGrad:
        sharded_grad = _private_torch.make_wrapper(cls, shard.layout.shape, shard.layout.stride, like)
        sharded_grad.shard = shard
        return sharded_grad

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        handler = _HANDLERS.get(func.overloadpacket.__name__)
        result = handler(*args, **(kwargs or {})) if handler else NotImplemented
        if result is NotImplemented:
            culprit = next(value for value in _private_torch.flatten((args, kwargs)) if isinstance(value, ShardedGrad))
            culprit._refuse(func.overloadpacket.__name__)
        return result

    def _refuse(self, operation: str) -> NoReturn:
        if operation == "_to_copy":
            self.shard.refuse("it cannot be moved or cast", first="Call `zero_grad()` before you move the model. ")
        self.shard.refuse(
            f"`{operation}` is not possible in this form: it gives its L2 norm, and takes `mul_` and `div_` by a "
            "scalar, `clamp_` and `zero_`"
        )

    # Returning `self` keeps `p.grad = p.grad.detach()` and `p.grad.data *= 2` from replacing the `ShardedGrad`.
    def detach(self) -> ShardedGrad:
        return self

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            self._refuse("data =")

    # These would bypass the dispatcher.
    def tolist(self) -> NoReturn:
        self._refuse("tolist")

    def numpy(self, *, force: bool = False) -> NoReturn:
        self._refuse("numpy")

    def __deepcopy__(self, memo: Any) -> NoReturn:
        self._refuse("deepcopy")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self._refuse("pickle")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<sharded gradient of {self.shard.name}, shape {tuple(self.shape)}, {self.dtype}>"


_private_torch.allow_foreach(ShardedGrad)


def _shards(gradients: Sequence[Tensor]) -> list[GradientShard]:
    return [gradient.shard for gradient in gradients if isinstance(gradient, ShardedGrad)]


def _held(gradients: Sequence[Tensor]) -> list[Tensor]:
    """Return the real tensors behind `gradients`, which may mix `ShardedGrad`s with plain tensors."""
    shards = _shards(gradients)
    return [
        *(gradient for gradient in gradients if not isinstance(gradient, ShardedGrad)),
        *(shard.average for shard in shards if shard.average is not None),
        *(shard.local for shard in shards if shard.local is not None),
    ]


def _is_scalar(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not isinstance(value, ShardedGrad)
    return isinstance(value, int | float)


def _refuse_while_accumulating(shards: Sequence[GradientShard], what: str) -> None:
    for shard in shards:
        if shard.status.accumulating:
            shard.refuse(f"{what} between micro-batches would not give DDP's result", _ACCUMULATING)


def _norms(gradients: Sequence[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    if ord != 2:
        _shards(gradients)[0].refuse(f"only its L2 norm is known, not that of order {ord}")
    known = torch.stack([shard.known_norm() for shard in _shards(gradients)])
    answers = iter(known.to(dtype or gradients[0].dtype.to_real()).unbind())
    return [
        next(answers) if isinstance(gradient, ShardedGrad) else torch.linalg.vector_norm(gradient, dtype=dtype)
        for gradient in gradients
    ]


def _norm(gradient: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if dim and len(dim) < gradient.ndim:
        return NotImplemented
    (norm,) = _norms([gradient], ord, dtype)
    return norm.reshape([1] * gradient.ndim) if keepdim else norm


def _scale(scale_: Callable[..., None]) -> Callable[..., Any]:
    def handler(gradients: Sequence[Tensor], factor: Any) -> Any:
        if not _is_scalar(factor):
            return NotImplemented
        shards = _shards(gradients)
        if isinstance(factor, Tensor):
            _refuse_while_accumulating(shards, "clipping it")
            factor = factor.reshape(())
        if held := _held(gradients):
            scale_(held, factor)
        scale_([shard.norm for shard in shards], abs(factor))
        return None

    return handler


def _clamp(gradients: Sequence[Tensor], min: Any = None, max: Any = None) -> Any:
    if not all(bound is None or isinstance(bound, int | float) for bound in (min, max)):
        return NotImplemented
    shards = _shards(gradients)
    _refuse_while_accumulating(shards, "clamping it")
    for shard in shards:
        if shard.local is not None:
            shard.refuse("it cannot be clamped after a backward pass that was not synchronized")
        shard.clamped = True
    held = _held(gradients)
    if held and min is not None:
        _private_torch.foreach_clamp_min_(held, min)
    if held and max is not None:
        _private_torch.foreach_clamp_max_(held, max)
    return None


def _zero(gradients: Sequence[Tensor]) -> None:
    shards = _shards(gradients)
    for shard in shards:
        shard.local = None
        shard.clamped = False
        shard.zeroed = True
    _private_torch.foreach_zero_([*_held(gradients), *(shard.norm for shard in shards)])


def _accumulate(gradient: Tensor, other: Any, alpha: float = 1) -> Any:
    """Handle autograd's `p.grad += new`. The new gradient stays in `local` until it is reduced."""
    if not (_private_torch.in_backward() and isinstance(gradient, ShardedGrad)) or isinstance(other, ShardedGrad):
        return NotImplemented
    shard = gradient.shard
    if shard.local is None:
        shard.local = torch.empty_strided(
            gradient.shape, gradient.stride(), dtype=gradient.dtype, device=gradient.device
        ).zero_()
    shard.local.add_(other, alpha=alpha)
    return gradient


def _unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    shards = _shards(gradients)
    if held := _held(gradients):
        _private_torch.check_and_unscale_(held, found_inf, inverse_scale)
    _private_torch.foreach_mul_([shard.norm for shard in shards], inverse_scale.reshape(()))
    for group in dict.fromkeys(shard.status.group for shard in shards):
        dist.all_reduce(found_inf, dist.ReduceOp.MAX, group)  # so that all ranks skip the step, or none


def _in_place(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt a handler for a list of gradients to the in-place operator on a single one."""

    def single(gradient: Tensor, *args: Any, rounding_mode: str | None = None, **kwargs: Any) -> Any:
        if rounding_mode or not isinstance(gradient, ShardedGrad):
            return NotImplemented
        return NotImplemented if handler([gradient], *args, **kwargs) is NotImplemented else gradient

    return single


_LIST_HANDLERS: dict[str, Callable[..., Any]] = {
    "mul_": _scale(_private_torch.foreach_mul_),
    "div_": _scale(_private_torch.foreach_div_),
    "zero_": _zero,
    "clamp_": _clamp,
    "clamp_min_": _clamp,
    "clamp_max_": lambda gradients, bound: _clamp(gradients, max=bound),
}
_HANDLERS: dict[str, Callable[..., Any]] = {
    **{name: _in_place(handler) for name, handler in _LIST_HANDLERS.items()},
    **{f"_foreach_{name}": handler for name, handler in _LIST_HANDLERS.items()},
    "detach": lambda gradient: ShardedGrad(gradient.shard, gradient),
    "add_": _accumulate,
    "linalg_vector_norm": _norm,
    "_foreach_norm": _norms,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}
