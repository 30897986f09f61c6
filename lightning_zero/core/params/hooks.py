"""Intercepts the uses of sharded parameters, and unshards their units first.

Module hooks (`ModuleCall`) unshard a unit for its forward pass, and make a phase of each outermost call. `ParamAccess`
handles uses outside the unit's forward pass. Saved-tensor hooks (`SavedWeights`) keep autograd from holding full
weights between the forward and the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.nn import functional as F
from torch.utils.hooks import RemovableHandle

from lightning_zero import _private_torch
from lightning_zero.core import slice_guard
from lightning_zero.core.layout import SIXTEEN_BITS
from lightning_zero.core.lazy_tensor import LazyTensor, drop_pages
from lightning_zero.core.params.manager import ParamManager
from lightning_zero.core.params.prefetch import ExecutionOrder
from lightning_zero.core.params.wrap_policy import ROOT_UNIT, UnitMap
from lightning_zero.core.placement import split_of
from lightning_zero.core.sharded_param import ShardedParameter, sharded_among


def hook_modules(model: nn.Module, units: UnitMap, access: ParamAccess) -> list[RemovableHandle]:
    """Hook each unit, and each module that has units inside it."""
    numbers = {name: number for number, name in enumerate(units.names) if name}
    outer = {"", *(name.rsplit(".", up)[0] for name in numbers for up in range(1, name.count(".") + 1))}
    handles = []
    for name, module in model.named_modules():
        if (name in numbers or name in outer) and not isinstance(module, torch.jit.ScriptModule):
            inside = sorted({units.of_parameter.get(id(p), ROOT_UNIT) for p in module.parameters()})
            own = [numbers[name]] if name in numbers else []
            call = ModuleCall(
                access, name, [ROOT_UNIT] * (ROOT_UNIT in inside) + own, inside if name in outer else None
            )
            handles.append(module.register_forward_pre_hook(_Hook(call.enter), prepend=True))
            handles.append(module.register_forward_hook(_Hook(call.leave), always_call=True))
    return handles


class ModuleCall:
    """The forward hooks of one module, which pin the units in `pins` while it runs.

    If the module has other units inside it, `inside` lists all of its units, and an outermost call begins a phase.
    """

    def __init__(self, access: ParamAccess, name: str, pins: list[int], inside: list[int] | None) -> None:
        self._access = access  # so that the model keeps its values alive
        self._name = name
        self._pins = pins
        self._inside = inside
        self._calls: list[ExitStack] = []

    def enter(self) -> None:
        manager = self._access.manager
        call = ExitStack()
        self._calls.append(call)
        recomputes = _private_torch.in_backward()
        if (
            self._inside is not None
            and manager.prefetcher.phase is None
            and not (recomputes or manager.is_full(self._inside))
        ):
            self._begin_phase(self._inside)
            call.callback(self._end_phase, manager.prefetcher.phase)
            manager.records_visits = torch.is_grad_enabled()
        autocasts = torch.is_autocast_enabled(manager.comm.device.type)
        for unit in (manager.units[number] for number in self._pins if manager.units[number].bucket_shards):
            manager.unshard(unit)
            manager.stop_watching(unit)
            if not (recomputes or unit.pins) and (manager.records_visits or torch.is_grad_enabled()):
                manager.visit(unit)
                call.callback(manager.visit, unit)
            unit.pin(guard_frozen=autocasts and torch.is_grad_enabled())
            call.callback(unit.unpin)
        if self._pins:
            call.enter_context(saving_weights(manager))
        if autocasts:
            call.callback(torch.clear_autocast_cache)  # the cache would otherwise keep a cast of every weight

    def leave(self) -> None:
        if self._calls:
            self._calls.pop().close()

    def _begin_phase(self, inside: list[int]) -> None:
        manager = self._access.manager
        trains = torch.is_grad_enabled()
        guess = ExecutionOrder(tuple(number for number in inside if manager.units[number].bucket_shards))
        in_plain_loop = trains and manager.step_name is None
        limit = manager.timeouts.for_forward(in_plain_loop, waits_for_rank_0=in_plain_loop and manager.comm.rank > 0)
        what = f"A forward pass of {f'`{self._name}`' if self._name else 'the model'}"
        manager.begin_phase((self._name, trains), guess, what, limit)

    def _end_phase(self, phase: object) -> None:
        manager = self._access.manager
        manager.records_visits = False
        if manager.prefetcher.phase is phase:
            manager.end_phase()


class _Hook:
    """A module hook that `torch.compile` does not trace, and that is disabled in a copy of the model."""

    def __init__(self, action: Any) -> None:
        self._action = action

    @torch.compiler.disable
    def __call__(self, *_: Any) -> None:
        self._action()

    def __reduce__(self) -> Any:
        return _Inert, ()  # a copy of the model is not sharded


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
        if args and manager.manages(args[0]) and (result := self._without_gather(function, args, kwargs)):
            return result[0]
        sharded = sharded_among((args, kwargs))
        units = manager.units_of(sharded)
        if torch.is_grad_enabled() and not _private_torch.in_backward():
            for unit in units:
                if not unit.pins:
                    manager.visit(unit)
        manager.prefetcher.has_loaded |= function is Tensor.copy_ and args[0] is sharded[0]
        outside = [each for each in sharded if manager.manages(each) and not manager.locations[id(each)].unit.pins]
        with manager.pinned(units), saving_weights(manager):
            if function in _AUTOCAST:
                args = [self._cast(argument) for argument in args]
            if any(type(each) is ShardedParameter and not manager.manages(each) for each in sharded):
                return function(*args, **kwargs)  # dispatches again, to unshard another model's parameters
            with _private_torch.without_torch_function():
                return self._run_and_watch(function, args, kwargs, outside)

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
        viewed = {id(found[0]) for each in views if (found := manager.locate(each))}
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
            self.manager.bucket_shard_of(parameter).write(location.position, args[1])
            if not (isinstance(args[1], LazyTensor) or split_of(parameter)):
                self.manager.writes.record(self.manager.key_of(parameter), args[1], parameter.dtype)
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
        cast = self.manager.full(argument).to(torch.get_autocast_dtype(device))
        setattr(cast, CAST_OF, argument)
        return cast


def saving_weights(manager: ParamManager) -> Any:
    """A context in which autograd may record operations on the manager's parameters, without keeping them full."""
    if not torch.is_grad_enabled():
        return nullcontext()
    if _private_torch.saved_tensor_hooks_allowed():
        return SavedWeights(manager)
    if manager.is_full():
        return nullcontext()
    raise RuntimeError("`torch.func` cannot gather sharded parameters. Run it inside `lightning_zero.gathered(model)`.")


CAST_OF = "_lightning_zero_cast_of"  # marks the cast of a frozen parameter, which autograd does not record


class _SavedWeight(NamedTuple):
    """A saved reference, from which the backward pass rebuilds a view of a parameter or of its cast."""

    manager: ParamManager
    parameter: Tensor
    version: int
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    assignments: int | None  # None for the parameter itself, which follows `p.data = ...` under DDP too


class SavedWeights(torch.autograd.graph.saved_tensors_hooks):
    """Saves a reference in place of each weight, and passes other tensors on to the enclosing saved-tensor hooks."""

    def __init__(self, manager: ParamManager) -> None:
        outer_pack, outer_unpack = _private_torch.innermost_saved_tensor_hooks() or (_pack_plain, _unpack_plain)
        if isinstance(outer_pack, _ForCheckpoint) or _private_torch.is_checkpoint_hook(outer_pack):
            super().__init__(_ForCheckpoint(manager, outer_pack), outer_unpack)
        elif getattr(outer_pack, "manager", None) is manager:  # a unit inside another
            super().__init__(outer_pack, outer_unpack)
        else:
            super().__init__(_packer(manager, outer_pack), _unpacker(outer_unpack))


@dataclass(frozen=True)
class _ForCheckpoint:
    """The pack hook under non-reentrant activation checkpointing, which passes weights on as well.

    Checkpointing counts the saved tensors, so it must see them all. It keeps only those of the recomputation.
    """

    manager: ParamManager
    pack: Callable[[Tensor], Any]

    def __call__(self, tensor: Tensor) -> Any:
        if self.manager.manages(tensor):
            with _private_torch.hidden_from_transforms():
                tensor = self.manager.full(tensor).detach()
        return self.pack(tensor)


def _packer(manager: ParamManager, otherwise: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    def pack(tensor: Tensor) -> Any:
        if (found := manager.locate(tensor) or _locate_cast(manager, tensor)) is not None:
            with _private_torch.without_torch_function():
                parameter, offset = found
                stride = manager.stride(parameter) if tensor is parameter else tensor.stride()
                version = _private_torch.version(parameter)
                assignments = None if tensor is parameter else manager.assignments(parameter)
                return _SavedWeight(
                    manager, parameter, version, tensor.dtype, tensor.shape, stride, offset, assignments
                )
        return otherwise(tensor)

    vars(pack)["manager"] = manager
    return pack


def _unpacker(otherwise: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    def unpack(saved: Any) -> Tensor:
        if type(saved) is not _SavedWeight:
            return otherwise(saved)
        _check_unchanged(saved.parameter, saved.version)
        if saved.assignments is not None and saved.manager.assignments(saved.parameter) not in (
            saved.assignments,
            None,
        ):
            raise RuntimeError(
                "A sharded parameter's `.data` was assigned to between its use and the backward pass, which needs the "
                "old values. Stage 3 keeps only the new ones. Assign before the use, or after the backward pass."
            )
        full = saved.manager.full(saved.parameter).to(saved.dtype)
        return full.as_strided(saved.shape, saved.stride, full.storage_offset() + saved.offset)

    return unpack


def _locate_cast(manager: ParamManager, tensor: Tensor) -> tuple[Tensor, int] | None:
    if tensor.dtype not in SIXTEEN_BITS or tensor.layout != torch.strided:
        return None
    cast = _private_torch.base_of(tensor)
    source = getattr(cast, CAST_OF, None) if cast.grad_fn is None else _private_torch.cast_source(cast)
    if source is None or not manager.manages(source) or _private_torch.version(cast) or cast.device != source.device:
        return None
    return (source, int(tensor.storage_offset())) if cast.stride() == manager.stride(source) else None


def _pack_plain(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), _private_torch.version(tensor)  # autograd skips its own version check under hooks


def _unpack_plain(saved: tuple[Tensor, int]) -> Tensor:
    _check_unchanged(*saved)
    return saved[0]


def _check_unchanged(tensor: Tensor, version: int) -> None:
    if (now := _private_torch.version(tensor)) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a tensor of shape {tuple(tensor.shape)} is at version {now}; expected version {version} instead."
        )
