"""The tensor subclass that `p.grad` is while each rank holds only its shard of the gradient.

It answers for the L2 norm, scaling, clamping, zeroing and checks for NaN or infinity from what this rank has. Any other
use all-gathers the gradient, so every rank must make it.
"""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.core.grads.finite_mask import FINITE, INFINITE, NAN, FiniteMask
from lightning_zero.core.layout import TensorLayout

_SPLIT = (
    "This parameter is split over ranks, so no rank ever has its whole gradient. Leave its layer whole, or train "
    "without splitting."
)
_ACCUMULATING = (
    "Stage 2 averages gradients after every micro-batch, where DDP would hold this rank's own until the last one. "
    'Use the gradient just before the optimizer step, or use stage 1 ("zero1") or `full_gradients=True`.'
)


class FullGradients(Protocol):
    """What the bucket does for code that needs the full gradient of the entry at `position`."""

    def all_gather(self, position: int) -> Tensor:
        """Return it in new memory. Every rank must call it."""

    def write(self, position: int, full: Tensor) -> None:
        """Keep this rank's shard of new values."""

    def replace(self, position: int, full: Tensor) -> None:
        """Make this plain tensor the parameter's gradient."""

    def check_offloaded(self, positions: Sequence[int], found_inf: Tensor) -> None:
        """Set the flag if this rank's offloaded shard of one of these entries has a NaN or an infinity."""


class Deferred(NamedTuple):
    """An operation in place that an offloaded gradient gets when it is next fetched, which spares a round trip."""

    function: Callable[..., None]  # takes a list of tensors, and then the operands
    operands: tuple[Any, ...] = ()


ZERO = Deferred(_private_torch.foreach_zero_)


class ShardStatus:
    """The state that the sharded gradients of one bucket have in common."""

    def __init__(self, group: dist.ProcessGroup, has_norms: bool = False, is_split: bool = False) -> None:
        self.group = group
        self.has_norms = has_norms
        self.is_split = is_split
        self.accumulating = False  # they were reduced under `no_sync`, where DDP would not have reduced them
        self.passes = 0
        self.bucket: Callable[[], FullGradients | None] = lambda: None  # weak, since it refers to the parameters


_forwarding: weakref.WeakSet[GradientShard] = weakref.WeakSet()  # empty in most programs, which spares a search


class GradientShard:
    """This rank's state of one gradient, whose full value is all ranks' `average` plus this rank's `local`.

    It never refers to the parameter: the garbage collector cannot see a cycle that runs through `p.grad`.
    """

    def __init__(
        self, name: str, position: int, layout: TensorLayout, average: Tensor | None, norm: Tensor, status: ShardStatus
    ) -> None:
        self.name = name
        self.position = position
        self.layout = layout
        self.status = status
        self.average = average
        self.deferred: list[Deferred] | None = None  # a list if `average` is offloaded
        self.norm = norm  # of the full gradient
        self.local: Tensor | None = None  # a full-size gradient that has not been reduced yet
        self.successor: Tensor | None = None  # the plain tensor that has become `p.grad`
        self.clamped = False
        self.zeroed = False
        self.writes = 0

    def refuse(self, what: str, way_out: str) -> NoReturn:
        raise RuntimeError(f"The gradient of `{self.name}` is sharded over the ranks, so {what}. {way_out}")

    @property
    def knows_norm(self) -> bool:
        return self.status.has_norms and not self.clamped and self.local is None

    def bucket_for(self, operation: str) -> FullGradients:
        """Return the bucket, or raise if the full gradient would not be DDP's."""
        if (bucket := self.status.bucket()) is None:
            self.refuse("its values have gone with a later backward pass", "Keep `p.grad.clone()` instead.")
        if self.status.is_split:
            self.refuse(f"`{operation}` is not possible", _SPLIT)
        if self.status.accumulating or _private_torch.in_backward():
            self.refuse(f"`{operation}` between micro-batches would not give DDP's result", _ACCUMULATING)
        return bucket

    def all_gather(self, operation: str) -> Tensor:
        return self.bucket_for(operation).all_gather(self.position) if self.successor is None else self.successor

    def unshard(self, operation: str) -> Tensor:
        """Make the full gradient `p.grad`, for a view through which the user may write at any time."""
        if self.successor is None:
            self.bucket_for(operation).replace(self.position, self.all_gather(operation))
        assert self.successor is not None
        return self.successor

    def forward_to(self, full: Tensor) -> None:
        self.successor = full
        _forwarding.add(self)


class ShardedGrad(Tensor):
    """A gradient of full shape, of which this rank has a shard."""

    shard: GradientShard

    @staticmethod
    def __new__(cls: type[ShardedGrad], shard: GradientShard, like: Tensor) -> ShardedGrad:
        sharded_grad = _private_torch.make_wrapper(cls, shard.layout.shape, shard.layout.stride, like)
        sharded_grad.shard = shard
        return sharded_grad

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """`isfinite` would reach the dispatcher as four other operators."""
        if func in _VALUE_TESTS and args and (mask := _test_values(args[0], func)) is not None:
            return mask
        return _private_torch.disabled_torch_function(func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if _forwarding:
            args, kwargs = _private_torch.map_tensors(_successor_of, (args, kwargs))
            if not _shards(_private_torch.flatten((args, kwargs))):
                return func(*args, **(kwargs or {}))
        handler = _HANDLERS.get(func.overloadpacket.__name__)
        result = handler(*args, **(kwargs or {})) if handler else NotImplemented
        return _on_full_gradients(func, args, kwargs or {}) if result is NotImplemented else result

    # Returning `self` keeps `p.grad = p.grad.detach()` and `p.grad.data *= 2` from replacing the `ShardedGrad`.

    def detach(self) -> ShardedGrad:
        return self

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if self.shard.successor is not None:
            self.shard.successor.data = _successor_of(value)
        elif value is not self:
            self.shard.bucket_for("data =").replace(self.shard.position, value.detach())

    # These would bypass the dispatcher.

    def tolist(self) -> Any:
        return self.shard.all_gather("tolist").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.shard.unshard("numpy").numpy(force=force)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.shard.all_gather("deepcopy").clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.shard.all_gather("pickle").__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<sharded gradient of {self.shard.name}, shape {tuple(self.shape)}, {self.dtype}>"


_private_torch.allow_foreach(ShardedGrad)


def _successor_of(tensor: Tensor) -> Tensor:
    successor = tensor.shard.successor if isinstance(tensor, ShardedGrad) else None
    return tensor if successor is None else successor


def _on_full_gradients(operator: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator on all-gathered gradients. They are freed again, unless the result is a view of one."""
    name = operator.overloadpacket.__name__
    # A collective writes to its first argument without declaring it, and may do so after it has returned.
    is_collective = operator.namespace == "c10d"
    written = _private_torch.flatten(args[0]) if is_collective else []
    aliased = _shards(written or _private_torch.aliased_arguments(operator, args, kwargs))
    full: dict[GradientShard, Tensor] = {}
    for shard in _shards(_private_torch.flatten((args, kwargs))):
        if shard not in full:
            stays = shard in aliased and (operator.is_view or is_collective or shard.local is not None)
            full[shard] = shard.unshard(name) if stays else shard.all_gather(name)
    args, kwargs = _private_torch.map_tensors(
        lambda tensor: full[tensor.shard] if isinstance(tensor, ShardedGrad) else tensor, (args, kwargs)
    )
    result = operator(*args, **kwargs)
    for shard in aliased:
        if shard.successor is None:
            shard.bucket_for(name).write(shard.position, full[shard])
    return result


_VALUE_TESTS = {
    getattr(owner, name): frozenset([kind])
    for owner in (torch, Tensor)
    for name, kind in (("isnan", NAN), ("isinf", INFINITE), ("isfinite", FINITE))
}


@dataclass(frozen=True)
class _AsTested:
    """Gives a `FiniteMask` the full gradient, unless that has changed since it was tested."""

    shard: GradientShard
    writes: int
    passes: int

    def __call__(self) -> Tensor:
        if (self.shard.writes, self.shard.status.passes) != (self.writes, self.passes):
            self.shard.refuse("a mask of its NaNs is lost once it changes", "Use the mask first, or clone it.")
        return self.shard.all_gather("isfinite")


def _test_values(gradient: ShardedGrad, test: Callable[[Tensor], Tensor]) -> Tensor | None:
    """Answer `isnan`, `isinf` or `isfinite` from the norm, which is NaN or infinite if an element is."""
    shard = gradient.shard
    if not shard.status.has_norms or (shard.clamped and not shard.norm.isfinite()):
        return None
    kinds = _VALUE_TESTS[test]
    if math.isfinite(norm := shard.norm.item()):
        if shard.local is not None:
            return test(shard.local)
        return torch.full(gradient.shape, FINITE in kinds, device=gradient.device)
    if shard.status.accumulating:
        warnings.warn(f"Every rank sees this NaN or infinity. {_ACCUMULATING}", stacklevel=1)
    present = {NAN: True} if math.isnan(norm) else {NAN: False, INFINITE: True}
    return FiniteMask.of(gradient, kinds, present, _AsTested(shard, shard.writes, shard.status.passes))


def _shards(gradients: Sequence[Tensor]) -> list[GradientShard]:
    return [gradient.shard for gradient in gradients if isinstance(gradient, ShardedGrad)]


def _held(gradients: Sequence[Tensor]) -> list[Tensor]:
    """Return the device's tensors behind `gradients`, which may mix `ShardedGrad`s with plain tensors."""
    shards = _shards(gradients)
    return [
        *(gradient for gradient in gradients if not isinstance(gradient, ShardedGrad)),
        *(shard.average for shard in shards if shard.average is not None and shard.deferred is None),
        *(shard.local for shard in shards if shard.local is not None),
    ]


def _apply(function: Callable[..., None], gradients: Sequence[Tensor], operand: Any) -> None:
    if held := _held(gradients):
        function(held, operand)
    _defer(function, gradients, operand)


def _defer(function: Callable[..., None], gradients: Sequence[Tensor], operand: Any) -> None:
    if waiting := [shard.deferred for shard in _shards(gradients) if shard.deferred is not None]:
        operation = Deferred(function, (operand.detach().clone() if isinstance(operand, Tensor) else operand,))
        for deferred in waiting:
            deferred.append(operation)


def _is_scalar(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not isinstance(value, ShardedGrad)
    return isinstance(value, int | float)


def _refuse_while_accumulating(shards: Sequence[GradientShard], what: str) -> None:
    for shard in shards:
        if shard.status.accumulating:
            shard.refuse(f"{what} between micro-batches would not give DDP's result", _ACCUMULATING)


def _norms(gradients: Sequence[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    shards = _shards(gradients)
    if ord != 2 or not all(shard.knows_norm for shard in shards):
        return NotImplemented
    if any(shard.status.accumulating for shard in shards):
        warnings.warn(f"This gradient norm differs from DDP's. {_ACCUMULATING}", stacklevel=1)
    known = torch.stack([shard.norm for shard in shards])
    answers = iter(known.to(dtype or gradients[0].dtype.to_real()).unbind())
    return [
        next(answers) if isinstance(gradient, ShardedGrad) else torch.linalg.vector_norm(gradient, dtype=dtype)
        for gradient in gradients
    ]


def _norm(gradient: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if dim and len(dim) < gradient.ndim:
        return NotImplemented
    if (norms := _norms([gradient], ord, dtype)) is NotImplemented:
        return NotImplemented
    return norms[0].reshape([1] * gradient.ndim) if keepdim else norms[0]


def _scale(scale_: Callable[..., None]) -> Callable[..., Any]:
    def handler(gradients: Sequence[Tensor], factor: Any) -> Any:
        if not _is_scalar(factor):
            return NotImplemented
        shards = _shards(gradients)
        if isinstance(factor, Tensor):
            _refuse_while_accumulating(shards, "clipping it")
            factor = factor.reshape(())
        _apply(scale_, gradients, factor)
        scale_([shard.norm for shard in shards], abs(factor))
        return None

    return handler


def _clamp(gradients: Sequence[Tensor], min: Any = None, max: Any = None) -> Any:
    if not all(bound is None or isinstance(bound, int | float) for bound in (min, max)):
        return NotImplemented
    shards = _shards(gradients)
    _refuse_while_accumulating(shards, "clamping it")
    if any(shard.local is not None for shard in shards):
        return NotImplemented
    for shard in shards:
        shard.clamped = True
        shard.writes += 1
    if min is not None:
        _apply(_private_torch.foreach_clamp_min_, gradients, min)
    if max is not None:
        _apply(_private_torch.foreach_clamp_max_, gradients, max)
    return None


def _zero(gradients: Sequence[Tensor]) -> None:
    shards = _shards(gradients)
    for shard in shards:
        shard.local = None
        shard.clamped = False
        shard.zeroed = True
        shard.writes += 1
        if shard.deferred is not None:
            shard.deferred[:] = [ZERO]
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
    offloaded: dict[FullGradients, list[int]] = {}
    for shard in shards:
        if shard.deferred is not None and (bucket := shard.status.bucket()) is not None:
            offloaded.setdefault(bucket, []).append(shard.position)
    for bucket, positions in offloaded.items():
        bucket.check_offloaded(positions, found_inf)
    _defer(_private_torch.foreach_mul_, gradients, inverse_scale.reshape(()))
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
