"""Intercepts the uses of sharded parameters, and unshards their units first.

Module hooks (`ModuleCall`) unshard a unit for its forward pass, and make a phase of each outermost call. `ParamAccess`
handles uses outside the unit's forward pass. Both run under the saved-tensor hooks of `saved_weights.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.nn import functional as F
from torch.utils.hooks import RemovableHandle

from lightning_zero import _private_torch
from lightning_zero.core import slice_guard
from lightning_zero.core.deferred import is_deferred
from lightning_zero.core.lazy_tensor import LazyTensor, as_tensor, drop_pages
from lightning_zero.core.params.manager import ParamManager
from lightning_zero.core.params.prefetch import ExecutionOrder
from lightning_zero.core.params.rounding import autocast_dtype
from lightning_zero.core.params.saved_weights import CAST_OF, saving_weights
from lightning_zero.core.params.unit import ParamLocation, UnitModule
from lightning_zero.core.params.unsaved_weights import release_weights_on_ctx
from lightning_zero.core.params.wrap_policy import ROOT_UNIT, UnitMap, inspected_parameters
from lightning_zero.core.placement import split_of
from lightning_zero.core.quantized import quantized_layers
from lightning_zero.core.sharded_param import ShardedParameter, is_sharded, sharded_among


def hook_modules(model: nn.Module, units: UnitMap, access: ParamAccess) -> list[RemovableHandle]:
    """Hook each unit, and each module that has units inside it."""
    manager = access.manager
    indexes = {name: index for index, name in enumerate(units.names) if name}
    outer = {"", *(name.rsplit(".", up)[0] for name in indexes for up in range(1, name.count(".") + 1))}
    handles = [
        layer.register_forward_hook(_OutputHook(partial(release_weights_on_ctx, manager)))
        for layer, _ in quantized_layers(model)
    ]
    for name, module in model.named_modules():
        if (name in indexes or name in outer) and not isinstance(module, torch.jit.ScriptModule):
            inside = sorted({units.of_parameter.get(id(p), ROOT_UNIT) for p in module.parameters()})
            pins = [ROOT_UNIT] * (ROOT_UNIT in inside) + ([indexes[name]] if name in indexes else [])
            inspected = {units.of_parameter.get(id(p), ROOT_UNIT) for p in inspected_parameters(module)}
            call = ModuleCall(
                access,
                name,
                [manager.modules[index] for index in pins],
                [manager.modules[index] for index in inside] if name in outer else None,
                [manager.modules[index] for index in sorted(inspected - {*pins})],
            )
            handles.append(module.register_forward_pre_hook(_Hook(call.enter), prepend=True))
            handles.append(module.register_forward_hook(_Hook(call.leave), always_call=True))
    return handles


class ModuleCall:
    """The forward hooks of one module, which pin the parameters in `pins` while it runs.

    If the module has other units inside it, `inside` lists all of their modules, and an outermost call begins a phase.
    In evaluation mode it also pins `evaluation_pins`.
    """

    def __init__(
        self,
        access: ParamAccess,
        name: str,
        pins: list[UnitModule],
        inside: list[UnitModule] | None,
        evaluation_pins: list[UnitModule],
    ) -> None:
        self._access = access  # so that the model keeps its values alive
        self._name = name
        self._pins = pins
        self._evaluation_pins = evaluation_pins
        self._inside = inside
        self._calls: list[list[Callable[[], object]]] = []  # for each running call, what to do when it ends

    def enter(self, called: nn.Module) -> None:
        manager = self._access.manager
        at_exit: list[Callable[[], object]] = []
        self._calls.append(at_exit)
        recomputes = _private_torch.in_backward()
        trains = torch.is_grad_enabled()
        if (
            self._inside is not None
            and manager.prefetcher.phase is None
            and not (recomputes or manager.is_full(self._inside))
        ):
            self._begin_phase(self._inside)
            at_exit.append(partial(self._end_phase, manager.prefetcher.phase))
            manager.records_visits = trains
        autocasts = torch.is_autocast_enabled(manager.comm.device.type)
        pins = self._pins if called.training else self._pins + self._evaluation_pins
        for module in pins:
            if module.locations:
                unit = module.unit
                manager.unshard(unit)
                manager.stop_watching(module)
                if not (recomputes or unit.pins) and (manager.records_visits or trains):
                    manager.visit(unit)
                    at_exit.append(partial(manager.visit, unit))
                module.pin(guard_frozen=autocasts and trains)
                at_exit.append(module.unpin)
        if pins:
            saving = saving_weights(manager)
            saving.__enter__()
            at_exit.append(partial(saving.__exit__, None, None, None))
        if autocasts:
            at_exit.append(torch.clear_autocast_cache)  # the cache would otherwise keep a cast of every weight
            at_exit.append(_private_torch.recompute_casts())

    def leave(self, called: nn.Module) -> None:
        if self._calls:
            _run_in_reverse(self._calls.pop())

    def _begin_phase(self, inside: list[UnitModule]) -> None:
        manager = self._access.manager
        trains = torch.is_grad_enabled()
        guess = ExecutionOrder(tuple(dict.fromkeys(module.unit.number for module in inside if module.locations)))
        in_plain_loop = trains and manager.step_name is None
        limit = manager.timeouts.for_forward(in_plain_loop, waits_for_rank_0=in_plain_loop and manager.comm.rank > 0)
        what = f"A forward pass of {f'`{self._name}`' if self._name else 'the model'}"
        manager.begin_phase((self._name, trains), guess, what, limit, manager.precision.next_forward())

    def _end_phase(self, phase: object) -> None:
        manager = self._access.manager
        manager.records_visits = False
        if manager.prefetcher.phase is phase:
            manager.end_phase()


def _run_in_reverse(steps: list[Callable[[], object]]) -> None:
    """Run all steps even if one fails, as an `ExitStack` would at several times the cost."""
    try:
        while steps:
            steps.pop()()
    finally:
        if steps:
            _run_in_reverse(steps)


class _Hook:
    """A module hook that `torch.compile` does not trace, and that is disabled in a copy of the model."""

    def __init__(self, action: Any) -> None:
        self._action = action

    @torch.compiler.disable
    def __call__(self, module: nn.Module, *_: Any) -> None:
        self._action(module)

    def __reduce__(self) -> Any:
        return _Inert, ()  # a copy of the model is not sharded


class _OutputHook(_Hook):
    """A forward hook whose action takes the module's output."""

    @torch.compiler.disable
    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        self._action(output)


class _Inert:
    """The hook that does nothing, which replaces a `_Hook` in a copied or pickled model."""

    def __call__(self, *_: Any) -> None:
        pass


_CONVERSIONS = frozenset(getattr(Tensor, name) for name in ("to", "cpu", "cuda", "float", "double", "half", "bfloat16"))
_AUTOCAST = frozenset(
    [F.linear, F.conv1d, F.conv2d, F.conv3d, torch.addmm, torch.mm, torch.bmm, torch.matmul, Tensor.matmul]
)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class ParamAccess:
    """Runs the user's operations on the full values of sharded parameters. Writes go back to the bucket shards."""

    def __init__(self, manager: ParamManager) -> None:
        self.manager = manager
        self._defers_detach = False

    @contextmanager
    def deferring_detach(self) -> Iterator[None]:
        """Let `state_dict()` list sharded parameters as they are, so that they can be gathered one unit at a time."""
        self._defers_detach = True
        try:
            yield
        finally:
            self._defers_detach = False

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        manager = self.manager
        if function is Tensor.copy_:
            args = args[0], as_tensor(args[1]), *args[2:]
            if is_deferred(args[1]):
                args[1].become_plain()
        if args and manager.manages(args[0]) and (result := self._without_gather(function, args, kwargs)):
            return result[0]
        sharded = sharded_among((args, kwargs))
        locations = [manager.locations[id(each)] for each in sharded if manager.manages(each)]
        has_subclass = any(map(_is_users_subclass, args))
        may_be_rounded = function in _AUTOCAST and len(locations) == len(sharded) and not has_subclass
        if may_be_rounded and _need_only_casts(locations, kwargs):
            return self._run_on_rounded(function, args, kwargs, locations)
        if torch.is_grad_enabled() and not _private_torch.in_backward():
            for unit in manager.units_of(sharded):
                if not unit.pins:
                    manager.visit(unit)
        manager.prefetcher.has_loaded |= function is Tensor.copy_ and args[0] is sharded[0]
        outside = [location.parameter for location in locations if not location.module.pins]
        with manager.pinned(sharded), saving_weights(manager):
            if function in _AUTOCAST:
                args = [self._cast(argument) for argument in args]
            if any(is_sharded(each) and not manager.manages(each) for each in sharded):
                return function(*args, **kwargs)  # dispatches again, to unshard another model's parameters
            with _as_plain(sharded) if has_subclass else _private_torch.without_torch_function():
                return self._run_and_watch(function, args, kwargs, outside)

    def _run_on_rounded(
        self, function: Callable[..., Any], args: Any, kwargs: Any, guarded: list[ParamLocation]
    ) -> Any:
        """Show guarded weights to one operator, which reads only autocast's casts of them."""
        with _private_torch.without_torch_function():
            try:
                with _private_torch.hidden_from_transforms():
                    for location in guarded:
                        location.parameter.data = location.view
                with saving_weights(self.manager):
                    return function(*map(self._cast, args), **kwargs)
            finally:
                with _private_torch.hidden_from_transforms():
                    for location in guarded:
                        location.parameter.data = location.placeholder

    def _run_and_watch(self, function: Callable[..., Any], args: Any, kwargs: Any, outside: list[Tensor]) -> Any:
        """Run a function on pinned parameters, and note what it does to those that are `outside` their forward pass."""
        manager = self.manager
        versions = list(map(_private_torch.version, outside))
        result = slice_guard.run(function, args, kwargs)
        if function is Tensor.data_ptr:
            manager.addressed.append(args[0].data)
        if function is Tensor.copy_ and isinstance(args[1], LazyTensor):
            return result
        views = (each for each in _private_torch.flatten(result) if type(each) is Tensor and not each.requires_grad)
        viewed = {id(found[0].parameter) for each in views if (found := manager.locate(each))}
        for parameter, version in zip(outside, versions, strict=True):
            is_written = function == _SET_DATA or _private_torch.version(parameter) != version
            if is_written or id(parameter) in viewed:
                manager.watch_writes(parameter, is_written)
        return result

    def _without_gather(self, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any] | None:
        """Return the result in a 1-tuple if the operation needs no all-gather, and otherwise None."""
        parameter = args[0]
        location = self.manager.locations[id(args[0])]
        if function is Tensor.detach and self._defers_detach:
            return (parameter,)
        if function == _SET_DATA and args[1] is parameter:
            return (None,)
        if function in _CONVERSIONS and "memory_format" not in kwargs and not sharded_among(args[1:]):
            with _private_torch.hidden_from_transforms():
                probe = parameter.new_empty(0)
                return (parameter,) if function(probe, *args[1:], **kwargs) is probe else None
        is_load = function is Tensor.copy_ and type(args[1]) in (Tensor, torch.nn.Parameter, LazyTensor)
        is_at_rest = location.unit.copies is None and self.manager.prefetcher.phase is None
        if is_load and is_at_rest and args[1].shape == parameter.shape and not torch.is_grad_enabled():
            self.manager.prefetcher.has_loaded = True
            self.manager.drop_kept()
            self.manager.bucket_shard_of(parameter).write(location.position, args[1])
            if not (isinstance(args[1], LazyTensor) or split_of(parameter)):
                self.manager.writes.record(location.entry.key, args[1], parameter.dtype)
            drop_pages(args[1])
            increment_version(parameter)
            return (parameter,)
        return None

    def _cast(self, argument: Any) -> Any:
        """Do autocast's work for a frozen weight, so that the cast can be recognized when autograd saves it."""
        if type(argument) is not ShardedParameter or not self.manager.manages(argument):
            return argument
        device = argument.device.type
        if argument.requires_grad or argument.dtype != torch.float32 or not torch.is_autocast_enabled(device):
            return argument
        dtype = torch.get_autocast_dtype(device)
        cast = self.manager.full(argument, dtype).to(dtype)
        setattr(cast, CAST_OF, argument)
        return cast


def _need_only_casts(locations: list[ParamLocation], kwargs: Any) -> bool:
    """Whether these are all guarded weights in their own forward pass, which autocast would round as they are."""
    return "out" not in kwargs and all(
        each.module.pins
        and each.copy.is_guarded(each.position)
        and each.copy.rounded_to == autocast_dtype(each.placeholder.device.type)
        for each in locations
    )


def _is_users_subclass(argument: Any) -> bool:
    kind = type(argument)
    is_subclass = isinstance(argument, Tensor) and kind not in (Tensor, nn.Parameter)
    return is_subclass and not kind.__module__.startswith("lightning_zero.")


@contextmanager
def _as_plain(pinned: list[Tensor]) -> Iterator[None]:
    """Turn off only these parameters' `__torch_function__`, so that another argument's still runs."""
    guarded: list[Tensor] = [parameter for parameter in pinned if type(parameter) is ShardedParameter]
    for parameter in guarded:
        parameter.__class__ = nn.Parameter
    try:
        yield
    finally:
        for parameter in guarded:
            parameter.__class__ = ShardedParameter
