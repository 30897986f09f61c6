"""Refuses an update of a split parameter that takes this rank's local slice for the full tensor.

`p.mul_(1 / p.norm())` would scale each slice by its own norm. Reading a slice is allowed, and so is writing to it. The
mistake is to write a value that was computed *across* the split dimension. So between passes, what the user computes
from a split parameter is followed, and marked once it is such a value. During passes nothing is followed, at no cost.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.core.placement import is_known_to_user, split_of

_ORIGIN = "_lightning_zero_origin"
_GET_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
# Functions that combine elements along the dimensions that they are given, and the position of that argument.
_REDUCTIONS = {
    **dict.fromkeys(["sum", "mean", "amax", "amin", "max", "min", "std", "var", "prod", "median", "logsumexp"], 1),
    **dict.fromkeys(["std_mean", "var_mean", "softmax", "cumsum", "sort"], 1),
    **dict.fromkeys(["norm", "linalg_norm", "linalg_vector_norm", "normalize", "quantile", "topk", "kthvalue"], 2),
}
_DEFAULT_DIMS = {"normalize": 1, "sort": -1, "topk": -1, "kthvalue": -1}
_PRODUCTS = ("matmul", "mm", "bmm", "__matmul__")
_ON_MATRICES = ("linalg_", "svd", "qr", "orthogonal_")
_COLLECTIVES = ("all_reduce", "broadcast")
_FLATTENED = -1
_ASSIGNMENTS = ("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")


class _Origin(NamedTuple):
    """How a tensor derives from a local slice."""

    split_dim: int | None  # None if it has none, as one row has, or if that is not known; or `_FLATTENED`
    is_partial: bool  # it combines elements along the split dimension, so it lacks those of other ranks
    is_alias: bool  # writing to it writes to the parameter


_followed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by id
_guarded: list[Tensor] = []


def start(parameters: Iterable[Tensor]) -> None:
    """Follow the uses of those parameters that are split. At stage 3, `ParamAccess` passes theirs to `run`."""
    for parameter in parameters:
        if split_of(parameter) and not is_known_to_user(parameter):
            _guarded.append(parameter)
            if type(parameter) is nn.Parameter:
                parameter.__class__ = _GuardedParameter


def resume(parameters: Iterable[Tensor]) -> None:
    """Follow those of these parameters that were pending at `start`, now that they are plain."""
    if _guarded:
        start(parameters)


def stop() -> None:
    """Make all tensors plain again. A split layer calls it before it runs."""
    if not _guarded:
        return
    for tensor in (*_guarded, *_followed.values()):
        if type(tensor) in (_GuardedParameter, _FollowedTensor):
            tensor.__class__ = nn.Parameter if type(tensor) is _GuardedParameter else Tensor
            vars(tensor).pop(_ORIGIN, None)
    _guarded.clear()
    _followed.clear()


@contextmanager
def suspended() -> Iterator[None]:
    """A context for our own uses of split parameters."""
    guarded = list(_guarded)
    stop()
    try:
        yield
    finally:
        start(guarded)


class _Following:
    """Sends every function through `run`. A copy or a pickle is plain."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(each, _Following) or each in (Tensor, nn.Parameter) for each in types):
            return NotImplemented
        with _private_torch.without_torch_function():
            return run(func, args, kwargs or {})

    def __deepcopy__(self, memo: Any) -> Any:
        stop()
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        stop()
        return self.__reduce_ex__(protocol)


class _GuardedParameter(_Following, nn.Parameter):
    """A split parameter between passes."""


class _FollowedTensor(_Following, Tensor):
    """A tensor that the user has computed from one."""


def run(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a torch function, raise if it writes a partial value to a split parameter, and follow its results."""
    name = getattr(function, "__name__", "")
    inputs = _private_torch.flatten((args, kwargs)) if _guarded else []
    sources = [(each, origin) for each in inputs if (origin := _origin_of(each))]
    if not sources or function == _GET_GRAD:
        return function(*args, **kwargs)
    if name in _COLLECTIVES:  # the result is the same on all ranks
        for each, _ in sources:
            if type(each) is _FollowedTensor:
                vars(each)[_ORIGIN] = vars(each)[_ORIGIN]._replace(is_partial=False)
        return function(*args, **kwargs)
    source, origin = max(sources, key=lambda each: each[0].numel())
    is_partial = any(each.is_partial for _, each in sources) or _combines_slices(name, args, kwargs, source, origin)
    if is_partial and (name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__")) or "out" in kwargs):
        _write_partial(_private_torch.flatten(kwargs.get("out", args[0] if args else kwargs.get("tensor"))))
    result = function(*args, **kwargs)
    for each in _private_torch.flatten(result):
        if not is_partial and any(each is given for given in inputs):  # such as an average that was updated in place
            continue
        if type(each) is Tensor and each.layout == torch.strided and (is_partial or each.is_floating_point()):
            _follow(each, source, origin, is_partial)
    return result


def _origin_of(value: object) -> _Origin | None:
    if type(value) is _FollowedTensor:
        return vars(value)[_ORIGIN]
    if isinstance(value, nn.Parameter) and (split := split_of(value)) and not is_known_to_user(value):
        return _Origin(split.dim, is_partial=False, is_alias=True)
    return None


def _combines_slices(name: str, args: Any, kwargs: Any, source: Tensor, origin: _Origin) -> bool:
    """Whether a function certainly combines elements along the split dimension. In doubt it does not."""
    if name in _PRODUCTS and len(args) == 2:
        left, right = (found.split_dim if (found := _origin_of(each)) else None for each in args)
        return left == args[0].ndim - 1 or right == max(args[1].ndim - 2, 0) or (left == 0 and right == 1)
    if (split_dim := origin.split_dim) is None:
        return False
    if name in ("renorm", "renorm_"):  # it takes norms over all dimensions but one
        return split_dim != kwargs.get("dim", args[2] if len(args) > 2 else 0) % source.ndim
    if name not in _REDUCTIONS:
        return name == "_foreach_norm" or (name.startswith(_ON_MATRICES) and split_dim >= source.ndim - 2)
    position = _REDUCTIONS[name]
    dims = args[position] if len(args) > position else kwargs.get("dim", kwargs.get("axis", _DEFAULT_DIMS.get(name)))
    if isinstance(dims, Tensor):  # the elementwise forms of `max` and `min`
        return False
    if dims is None or isinstance(dims, bool) or split_dim == _FLATTENED:
        return True
    return split_dim in [dim % source.ndim for dim in (dims if isinstance(dims, tuple | list) else [dims])]


def _write_partial(targets: list[Any]) -> None:
    for target in targets:
        if (origin := _origin_of(target)) is not None and origin.is_alias:
            stop()
            raise RuntimeError(
                "This parameter is split over ranks, and its new value comes from a norm, sum or product over this "
                "rank's slice alone. Make the change inside `with lightning_zero.gathered(model):`, or leave its layer "
                "whole. If you mean the slice, call `lightning_zero.placement(p)` first."
            )
        if type(target) is _FollowedTensor and origin is not None:
            vars(target)[_ORIGIN] = origin._replace(is_partial=True)


def _follow(result: Tensor, source: Tensor, origin: _Origin, is_partial: bool) -> None:
    is_view = result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    split_dim = _split_dim_of(result, source, origin.split_dim, is_view)
    result.__class__ = _FollowedTensor
    vars(result)[_ORIGIN] = _Origin(split_dim, is_partial, origin.is_alias and is_view)
    _followed[id(result)] = result


def _split_dim_of(result: Tensor, source: Tensor, dim: int | None, is_view: bool) -> int | None:
    if dim is None or not result.ndim:
        return None
    if result.ndim == 1 and result.numel() == source.numel():
        return _FLATTENED
    if dim == _FLATTENED:
        return None
    if is_view:
        extents = list(zip(result.shape, result.stride(), strict=True))
        extent = source.shape[dim], source.stride(dim)
        return extents.index(extent) if extent in extents else None
    if result.ndim == source.ndim or dim == 0:
        return dim if result.shape[dim] == source.shape[dim] else None
    return 0 if result.shape == (source.shape[dim],) else None
