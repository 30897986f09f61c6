"""The class that a parameter takes on while this rank does not hold its full values."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_zero import _private_torch


class Provider(Protocol):
    """The object that can all-gather a sharded parameter's values."""

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a function that needs the values of sharded parameters."""


providers: weakref.WeakValueDictionary[int, Provider] = weakref.WeakValueDictionary()  # by the id of the parameter

_PROPERTIES = "shape dtype device layout ndim nbytes itemsize is_leaf grad_fn is_cpu is_cuda is_meta is_mps is_xpu "
_PROPERTIES += "is_sparse is_sparse_csr is_nested is_quantized is_mkldnn retains_grad output_nr"
_METHODS = "size dim ndimension numel nelement element_size is_floating_point is_complex get_device __len__ __hash__ "
_METHODS += "requires_grad_ register_hook register_post_accumulate_grad_hook is_inference __dir__ "
_METHODS += "new_empty new_zeros new_ones new_full new_tensor"
_WRITABLE_PROPERTIES = "grad requires_grad"
NEEDS_NO_VALUES = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
        *(getattr(Tensor, name) for name in _METHODS.split()),
        *(getattr(Tensor, name).__get__ for name in _WRITABLE_PROPERTIES.split()),
        *(getattr(Tensor, name).__set__ for name in _WRITABLE_PROPERTIES.split()),
        *(torch.numel, torch.is_floating_point, torch.is_complex, *_private_torch.METADATA_FUNCTIONS),
        *(torch.empty_like, torch.zeros_like, torch.ones_like, torch.full_like, torch.rand_like, torch.randn_like),
    ]
)


class ShardedParameter(nn.Parameter):
    """A parameter that answers for its shape and dtype locally. Any use of its values all-gathers them first.

    Code that bypasses this class, such as TorchScript or `torch.tensor`, is caught through its `placeholder`.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NEEDS_NO_VALUES:
            with _private_torch.without_torch_function():
                return func(*args, **(kwargs or {}))
        return with_values(func, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self) not in memo:
            memo[id(self)] = nn.Parameter(self.detach().clone(), self.requires_grad)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach().clone(), self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded parameter, shape {tuple(self.shape)}, {self.dtype}; see lightning_zero.gathered()>"


def is_sharded(value: object) -> bool:
    """`isinstance` will not do: for a subclass of `nn.Parameter`, some versions of torch accept any parameter."""
    return ShardedParameter in type(value).__mro__


def sharded_among(value: Any) -> list[Tensor]:
    if is_sharded(value):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [found for item in value for found in sharded_among(item)] if isinstance(value, list | tuple) else []


@torch.compiler.disable
def with_values(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function while the sharded parameters among its arguments are full."""
    found = sharded_among((args, kwargs))
    provider = providers.get(id(found[0])) if found else None
    if provider is None:
        raise RuntimeError(
            "This parameter is sharded, and its values cannot be gathered here. Use it inside "
            "`with lightning_zero.gathered(model):` on every rank, while the model that it belongs to exists."
        )
    return provider.run(function, args, kwargs)


def placeholder(nan: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the data of a `ShardedParameter`, on which any operator runs as it would through that class.

    Its memory is this one NaN, so that a kernel that takes its address cannot compute a plausible result.
    """
    intercept_operators()
    return _private_torch.intercepted(nan, shape, [0] * len(shape))


_BEFORE_ACCESS = "_lightning_zero_before_access"


def guarded_alias(values: Tensor, before_access: Callable[[], None] | None = None) -> Tensor:
    """Return data for a parameter that has these values, and whose operators are intercepted like a placeholder's.

    `before_access` serves a tensor that is not a `ShardedParameter`. It runs before each operator.
    """
    intercept_operators()
    if before_access is not None:
        setattr(values.untyped_storage(), _BEFORE_ACCESS, before_access)
    return _private_torch.intercepted(values, values.shape, values.stride())


_OPERATORS_WITHOUT_VALUES = [
    *(f"new_{name}" for name in ("empty", "zeros", "ones", "full")),
    *(f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn")),
    "is_set_to",
]


def intercept_operators() -> None:
    _private_torch.intercept_operators(_run_operator, _OPERATORS_WITHOUT_VALUES)


def _run_operator(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if sharded_among((args, kwargs)):
        return with_values(operator, args, kwargs)
    tensors = [each for each in _private_torch.flatten((args, kwargs)) if isinstance(each, Tensor)]
    if deferred := [each for each in tensors if getattr(each, "is_deferred_copy", False)]:  # a `DeferredTensor`
        for each in {id(each): each for each in deferred}.values():
            each.become_plain()  # type: ignore[attr-defined]
        return operator(*args, **kwargs)
    is_lazy = any(getattr(each, "reads_itself", False) for each in tensors)  # a `LazyTensor`
    with _private_torch.without_torch_function():
        storages = [each.untyped_storage() for each in tensors if each.layout == torch.strided]
    waits = {getattr(storage, _BEFORE_ACCESS) for storage in storages if hasattr(storage, _BEFORE_ACCESS)}
    if is_lazy or waits:
        for wait in waits:
            wait()
        with _private_torch.without_interception():
            return operator(*args, **kwargs)
    raise RuntimeError(
        "This tensor has no values, since its `.data` was set to a sharded parameter, or to a tensor of a sharded "
        "checkpoint that had not been read. Assign `tensor.detach()` instead."
    )
