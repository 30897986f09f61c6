"""What stage 3 must know of bitsandbytes' frozen 4-bit and 8-bit weights, in order to shard their codes.

The codes are the parameter's data, and are sharded like any frozen weight's. The scales are attributes of the parameter
or its layer, and stay replicated. The classes are recognized by name, so the library is never imported.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_zero.core.lazy_tensor import LazyTensor
from lightning_zero.core.sharded_param import ShardedParameter, is_sharded, with_values

_FOUR_BITS = "Params4bit"
_EIGHT_BITS = "Int8Params"
_REPACKS = "support_avx512bf16_for_cpu"


@cache
def _kind_of(cls: type) -> str | None:
    names = {each.__name__ for each in cls.__mro__ if each.__module__.partition(".")[0] == "bitsandbytes"}
    return next((kind for kind in (_FOUR_BITS, _EIGHT_BITS) if kind in names), None)


def is_quantized(parameter: Tensor) -> bool:
    """Whether this is a frozen bitsandbytes weight whose data are its codes, in the form in which they are saved."""
    kind = _kind_of(type(parameter))
    if kind is None or parameter.requires_grad or parameter.is_meta:
        return False
    if kind == _EIGHT_BITS:
        return parameter.dtype == torch.int8
    state = getattr(parameter, "quant_state", None)
    return state is not None and not getattr(state, "packing_format_for_cpu", False)


def quantize_pending(model: nn.Module, device: torch.device) -> None:
    """Quantize the weights that bitsandbytes would quantize on their way to `device`, and leave them where they are."""
    for parameter in model.parameters():
        kind = _kind_of(type(parameter))
        has_floats = kind == _EIGHT_BITS and parameter.is_floating_point() and not vars(parameter)["has_fp16_weights"]
        is_pending = has_floats or (kind == _FOUR_BITS and not vars(parameter)["bnb_quantized"])
        if is_pending and parameter.is_cpu and not parameter.requires_grad:
            parameter.data = parameter.to(device).data.cpu()
            if has_floats:
                vars(parameter)["CB"] = parameter.data


class SkipEqualCodes(TorchFunctionMode):
    """While a checkpoint loads, writes to a quantized weight only if its codes differ, which they seldom do.

    The weight may be mapped from a file, and a write or a backup would give every rank a copy of the whole model.
    `before_write` gets each weight that does change.
    """

    def __init__(self, before_write: Callable[[Tensor], object]) -> None:
        super().__init__()
        self._before_write = before_write

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and len(args) == 2 and is_quantized(args[0]) and not is_sharded(args[0]):
            weight, saved = args
            args = weight, saved.read() if isinstance(saved, LazyTensor) else saved
            if _have_same_bits(weight.data, args[1]):
                return weight
            self._before_write(weight)
        return func(*args, **(kwargs or {}))


def _have_same_bits(own: Tensor, other: Tensor) -> bool:
    """Codes that are stored as floats may be NaNs, which equal nothing."""
    if (own.shape, own.dtype) != (other.shape, other.dtype):
        return False
    return torch.equal(own.reshape(-1).view(torch.uint8), other.to(own.device).reshape(-1).view(torch.uint8))


class _ShardedQuantized(ShardedParameter):
    """The base of a quantized parameter's class while it is sharded."""

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return Tensor.to(self, *args, **kwargs)  # the library's would gather, even if there is nothing to convert

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self) not in memo:
            memo[id(self)] = with_values(lambda pinned: pinned.__deepcopy__(memo), (self,), {})
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)


@cache
def _sharded_class(plain: type[nn.Parameter]) -> type[nn.Parameter]:
    """It has the plain class's name too, since peft goes by that."""
    return type(plain.__name__, (_ShardedQuantized, plain), {"__module__": __name__})


class QuantizedWeight:
    """One quantized parameter, for as long as it is sharded, with the layers that hold it.

    An 8-bit layer keeps a second reference to the codes, `CB`, which it uses in both passes. That must follow the
    parameter's data, or it would keep the full codes alive.
    """

    def __init__(self, parameter: Tensor, layers: list[nn.Module]) -> None:
        self.plain_class = type(parameter)
        self.sharded_class = _sharded_class(self.plain_class)
        self._parameter = parameter
        self._states = [layer.state for layer in layers if hasattr(vars(layer).get("state"), "CB")]
        self._repacking = [vars(layer) for layer in layers if vars(layer).get(_REPACKS)]

    def take_over(self, device: torch.device) -> None:
        # In evaluation on some CPUs, a 4-bit layer would replace its codes by others, of another shape.
        for layer in self._repacking:
            layer[_REPACKS] = False
        self._move_scales(device)

    def hand_back(self) -> None:
        """Call it once the parameter is plain again."""
        for layer in self._repacking:
            layer[_REPACKS] = True
        self._move_scales(self._parameter.device)
        self.follow(self._parameter.data)

    def follow(self, codes: Tensor) -> None:
        """Point `CB` at the full codes, or at the sharded parameter, which gathers itself when it is used."""
        for holder in self._holders():
            if holder.get("CB") is not None:
                holder["CB"] = codes

    def _move_scales(self, device: torch.device) -> None:
        for holder in self._holders():
            if holder.get("quant_state") is not None:
                holder["quant_state"].to(device)
            if holder.get("SCB") is not None:
                holder["SCB"] = holder["SCB"].to(device)

    def _holders(self) -> Iterable[dict[str, Any]]:
        return map(vars, (self._parameter, *self._states))


def quantized_layers(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Parameter]]:
    for layer in model.modules():
        yield from ((layer, each) for each in layer.parameters(recurse=False) if is_quantized(each))


def find_quantized(model: nn.Module) -> dict[int, QuantizedWeight]:
    """Return the model's quantized weights, by their ids."""
    found: dict[int, tuple[Tensor, list[nn.Module]]] = {}
    for layer, parameter in quantized_layers(model):
        found.setdefault(id(parameter), (parameter, []))[1].append(layer)
    return {key: QuantizedWeight(*each) for key, each in found.items()}
