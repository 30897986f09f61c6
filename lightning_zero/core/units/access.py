"""Uses of released parameters from outside their unit's forward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn import functional as F

from lightning_zero import _private_torch
from lightning_zero.core.mapped import drop_pages
from lightning_zero.core.released import ReleasedParameter, released_among
from lightning_zero.core.stored import StoredTensor
from lightning_zero.core.units.keeper import Keeper
from lightning_zero.core.units.saved import CAST_OF, SavedWeights

_CONVERSIONS = frozenset(getattr(Tensor, name) for name in ("to", "cpu", "cuda", "float", "double", "half", "bfloat16"))
_AUTOCAST = frozenset(
    [F.linear, F.conv1d, F.conv2d, F.conv3d, torch.addmm, torch.mm, torch.bmm, torch.matmul, Tensor.matmul]
)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class Access:
    """Runs the user's operation on whole values; what it writes goes back to the chunks."""

    def __init__(self, keeper: Keeper) -> None:
        self.keeper = keeper
        self._defers_detach = False

    @contextmanager
    def deferring_detach(self) -> Iterator[None]:
        """Let `state_dict()` list released parameters themselves, to be gathered one unit at a time."""
        self._defers_detach = True
        try:
            yield
        finally:
            self._defers_detach = False

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if args and self.keeper.keeps(args[0]) and (result := self._without_gather(function, args, kwargs)):
            return result[0]
        released = released_among((args, kwargs))
        units = self.keeper.units_of(released)
        if torch.is_grad_enabled() and not _private_torch.in_backward():
            for unit in units:
                if not unit.pins:
                    self.keeper.visit(unit)
        self.keeper.pacer.has_loaded |= function is Tensor.copy_ and args[0] is released[0]
        with self.keeper.pinned(units), saving_weights(self.keeper):
            if function in _AUTOCAST:
                args = [self._cast(argument) for argument in args]
            if any(type(each) is ReleasedParameter and not self.keeper.keeps(each) for each in released):
                return function(*args, **kwargs)  # another model's turn
            with _private_torch.without_torch_function():
                return function(*args, **kwargs)

    def _without_gather(self, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any] | None:
        parameter, home = args[0], self.keeper.homes[id(args[0])]
        if function is Tensor.detach and self._defers_detach:
            return (parameter,)
        if function == _SET_DATA and args[1] is parameter:
            return (None,)
        if function in _CONVERSIONS and "memory_format" not in kwargs and not released_among(args[1:]):
            probe = parameter.new_empty(0)
            return (parameter,) if function(probe, *args[1:], **kwargs) is probe else None
        is_load = function is Tensor.copy_ and type(args[1]) in (Tensor, torch.nn.Parameter, StoredTensor)
        is_at_rest = home.unit.copies is None and self.keeper.pacer.phase is None
        if is_load and is_at_rest and args[1].shape == parameter.shape and not torch.is_grad_enabled():
            self.keeper.pacer.has_loaded = True
            self.keeper.chunk_of(parameter).write(home.position, args[1])
            drop_pages(args[1])
            increment_version(parameter)
            return (parameter,)
        return None

    def _cast(self, argument: Any) -> Any:
        """Do autocast's work for a frozen weight, so that the cast can be recognized when autograd saves it."""
        if type(argument) is not ReleasedParameter or not self.keeper.keeps(argument):
            return argument
        device = argument.device.type
        if argument.requires_grad or argument.dtype != torch.float32 or not torch.is_autocast_enabled(device):
            return argument
        cast = self.keeper.whole(argument).to(torch.get_autocast_dtype(device))
        setattr(cast, CAST_OF, argument)
        return cast


def saving_weights(keeper: Keeper) -> Any:
    """A context in which autograd may record operations on the keeper's parameters."""
    if not torch.is_grad_enabled():
        return nullcontext()
    if _private_torch.saved_tensor_hooks_allowed():
        return SavedWeights(keeper)
    if keeper.is_whole():
        return nullcontext()
    raise RuntimeError("`torch.func` cannot gather sharded parameters. Run it inside `lightning_zero.gathered(model)`.")
