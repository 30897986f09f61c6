"""Shards the user's optimizer in place, and converts its state dict from and to DDP's.

The optimizer stays the same object with the same class name, and outside a step its groups list the real parameters.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_zero import _private_torch
from lightning_zero.core.offload import in_memory
from lightning_zero.core.optim.buckets import PARAMETER_ID
from lightning_zero.core.optim.guards import replayed_closure, stepping_alone
from lightning_zero.core.optim.masters import EXTRA_KEY, EXTRA_VERSION, EXTRAS, MASTER
from lightning_zero.core.optim.state import StateEntry, cast_like
from lightning_zero.core.optim.step import MODE, SWITCH_ON_EVERY_RANK, OptimizerShards
from lightning_zero.core.placement import full_shape_of
from lightning_zero.errors import SetupError

BITSANDBYTES = "bitsandbytes", "Optimizer8bit"  # the package and the name of the base of its optimizers

_ON_EVERY_RANK = "Call it on every rank, and then save the result on rank 0."


_LoadHook = Callable[[Optimizer, dict[str, Any]], dict[str, Any]]


class ShardedOptimizer(Optimizer):
    """A mixin that precedes the optimizer's own class in a subclass made for it.

    Lightning calls these methods on a proxy, so they reach the real object through `_shards.optimizer`.
    """

    _shards: OptimizerShards
    _plain_class: type[Optimizer]

    def __init_subclass__(cls) -> None:
        """Keep our subclass from the optimizer's own hook, which may want arguments or keep a registry by name."""

    @_private_torch.with_step_hooks
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        # Not decorated itself, since older versions of `torch.compile` unwrap a disabled method and lose its `self`.
        return ShardedOptimizer._step_eagerly(self, closure, *args, **kwargs)

    @torch.compiler.disable
    def _step_eagerly(self, closure: Callable[[], Any] | None, *args: Any, **kwargs: Any) -> Any:
        shards = self._shards
        plain_step = _private_torch.without_step_hooks(self._plain_class.step)
        _private_torch.tell_schedulers_of_step(shards.optimizer)
        if shards.engine is None:
            unshard_optimizer(shards.optimizer)
            return plain_step(shards.optimizer, closure, *args, **kwargs)
        with torch.enable_grad():  # run it first, while the groups still list the real parameters
            loss = None if closure is None else closure()

        # Other optimizers may count their calls, or keep statistics for a whole group.
        is_torchs = self._plain_class.__module__.startswith("torch.optim.") and not (args or kwargs)

        def step_shards() -> Any:
            if is_torchs:
                plain_step(shards.optimizer)
                return loss
            if closure is None and not args:
                return plain_step(shards.optimizer, **kwargs)
            replay = None if closure is None else replayed_closure(shards, loss)
            return plain_step(shards.optimizer, replay, *args, **kwargs)

        with shards.engine.updating(), stepping_alone(shards.optimizer), self._around_step():
            return shards.step(step_shards, is_divisible=is_torchs)

    def _around_step(self) -> AbstractContextManager[None]:
        """A context that is entered while the groups still list the real parameters."""
        return nullcontext()

    def zero_grad(self, *args: Any, **kwargs: Any) -> Any:
        """On a sharded or pending parameter, even `.grad` would go through `__torch_function__`."""
        if self._plain_class.zero_grad is not Optimizer.zero_grad:
            return self._plain_class.zero_grad(self._shards.optimizer, *args, **kwargs)
        with _private_torch.without_torch_function():
            return Optimizer.zero_grad(self._shards.optimizer, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """Return the full state, on the CPU, in torch's layout. Every rank must call it."""
        self._shards.comm.barrier("`optimizer.state_dict()`", _ON_EVERY_RANK)
        return gather_optimizer_state(self._shards.optimizer, True, in_memory)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep this rank's shards of a full state. If that fails, nothing has changed."""
        shards = self._shards
        if shards.engine is not None:
            saved = state_dict.get(EXTRA_KEY, {}).get(EXTRAS[MASTER], {}).keys() | state_dict.get("state", {}).keys()
            held = (parameter for group in shards.optimizer.param_groups for parameter in group["params"])
            shards.engine.expect_masters(parameter for index, parameter in enumerate(held) if index in saved)
            shards.engine.refresh()
        loading = StateLoader(shards)
        entries = dict(state_dict["state"]) if "state" in state_dict else {}
        state_dict = {**state_dict, "state": entries} if entries else state_dict

        def keep_own_shard(_: Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
            own = loading.without_offloaded(loading.own_shard(loaded))
            # An override may read its argument again after torch's load, to undo torch's casts.
            entries.clear()
            entries.update(own["state"])
            return own

        with restored_on_error(shards.optimizer):
            self._load_own_shard(state_dict, keep_own_shard)
            shards.adopt_state()
            loading.add_offloaded()
        loading.restore_extras()

    def _load_own_shard(self, state_dict: dict[str, Any], keep_own_shard: _LoadHook) -> None:
        # Slice in the last pre-hook: after the user's hooks have seen full tensors, before torch moves them to the GPU.
        with self._shards.optimizer.register_load_state_dict_pre_hook(keep_own_shard):
            self._plain_class.load_state_dict(self._shards.optimizer, state_dict)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is a plain optimizer with the full state, so every rank must make it."""
        shards = self._shards
        shards.comm.barrier("Copying or pickling the optimizer", _ON_EVERY_RANK)
        attributes = dict(
            self._plain_class.__getstate__(shards.optimizer), state=_without_extras(shards.full_state())[0]
        )
        attributes.pop("_shards", None)
        return object.__new__, (self._plain_class,), attributes


class _ShardedBitsandbytes(ShardedOptimizer):
    """The mixin for bitsandbytes' optimizers, which find a parameter's settings by its identity and its position."""

    @contextmanager
    def _around_step(self) -> Iterator[None]:
        optimizer: Any = self._shards.optimizer
        if not optimizer.initialized:
            optimizer.check_overrides()
            optimizer.initialized = True
        configs = {
            id(parameter): optimizer.get_config(number, position, group)
            for number, group in enumerate(optimizer.param_groups)
            for position, parameter in enumerate(group["params"])
        }

        def get_config(number: int, position: int, group: dict[str, Any]) -> dict[str, Any]:
            tensor = group["params"][position]
            return configs[getattr(tensor, PARAMETER_ID, id(tensor))]

        optimizer.get_config = get_config
        try:
            yield
        finally:
            del optimizer.get_config

    def _load_own_shard(self, state_dict: dict[str, Any], keep_own_shard: _LoadHook) -> None:
        """Their method runs no hooks, and begins with a deep copy. Their `state_dict` nests an entry's tensors."""
        optimizer = self._shards.optimizer
        entries = {index: _unnested(entry) for index, entry in state_dict["state"].items()}
        own = keep_own_shard(optimizer, {**state_dict, "state": entries})
        self._plain_class.load_state_dict(optimizer, {key: own[key] for key in ("state", "param_groups")})


def _unnested(entry: StateEntry) -> StateEntry:
    parts = (value if key.startswith("__bnb") else {key: value} for key, value in entry.items())
    return {key: value for part in parts for key, value in part.items()}


class _ShardedScheduleFree(ShardedOptimizer):
    """The mixin for an optimizer whose `train` and `eval` move the weights between two points, using its state."""

    def train(self, *args: Any, **kwargs: Any) -> Any:
        return _switch_mode(self._shards, "train", *args, **kwargs)

    def eval(self, *args: Any, **kwargs: Any) -> Any:
        return _switch_mode(self._shards, "eval", *args, **kwargs)


@torch.compiler.disable
def _switch_mode(shards: OptimizerShards, name: str, /, *args: Any, **kwargs: Any) -> Any:
    optimizer = shards.optimizer
    switch = functools.partial(getattr(plain_class(optimizer), name), optimizer, *args, **kwargs)
    # Some loops call `train()` before every step, which must not communicate.
    if not (args or kwargs) and all(group.get(MODE) in (None, name == "train") for group in optimizer.param_groups):
        return switch()
    if shards.engine is not None:
        return shards.switch_mode(f"`optimizer.{name}()`", switch)
    # After the run there are no shards of the weights, so the real parameters move, by a gathered copy of the state.
    shards.comm.barrier(f"`optimizer.{name}()`", SWITCH_ON_EVERY_RANK)
    full = _without_extras(shards.full_state())[0]
    for parameter in (p for bucket in shards.buckets if bucket.has_masters for p in bucket.parameters if p in full):
        full[parameter] = cast_like(full[parameter], parameter)
    with _with_state(optimizer, full):
        return switch()


@functools.cache
def _sharded_class(cls: type[Optimizer]) -> type[Optimizer]:
    has_modes = all(callable(getattr(cls, name, None)) for name in ("train", "eval"))
    bases: tuple[type, ...] = (_ShardedScheduleFree if has_modes else ShardedOptimizer, cls)
    if any((base.__module__.partition(".")[0], base.__name__) == BITSANDBYTES for base in cls.__mro__):
        bases = _ShardedBitsandbytes, cls
    if not _has_layout_of_optimizer(cls):
        # Python assigns `__class__` only within one memory layout, which a class takes from its first base.
        bases = (_subclass(f"_{cls.__name__}Layout", (cls,)), *bases)
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    return _subclass(cls.__name__, bases, **names, _plain_class=cls)


def _has_layout_of_optimizer(cls: type | None) -> bool:
    return cls is not None and (cls is Optimizer or _has_layout_of_optimizer(cls.__base__))


def _subclass(name: str, bases: tuple[type, ...], **attributes: Any) -> Any:
    return types.new_class(name, bases, exec_body=lambda namespace: namespace.update(attributes))


def plain_class(optimizer: Optimizer) -> type[Optimizer]:
    return optimizer._plain_class if isinstance(optimizer, ShardedOptimizer) else type(optimizer)


def shard_optimizer(shards: OptimizerShards) -> None:
    optimizer = shards.optimizer
    optimizer.__class__ = _sharded_class(type(optimizer))  # type: ignore[arg-type]
    vars(optimizer).pop("step", None)  # a scheduler's wrapper, which is tied to the plain class
    vars(optimizer)["_shards"] = shards


def unshard_optimizer(optimizer: Optimizer) -> None:
    """Make an optimizer plain again, with the full state. Every rank calls it."""
    if isinstance(optimizer, ShardedOptimizer):
        shards = optimizer._shards
        shards.comm.barrier("Using the optimizer after its training run", "Do so on every rank, or make a new one.")
        optimizer.state = _without_extras(shards.full_state())[0]
        optimizer.__class__ = optimizer._plain_class  # type: ignore[assignment]
        del vars(optimizer)["_shards"]


def gather_optimizer_state(optimizer: Optimizer, keep: bool, copy: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """DDP's `state_dict()`. Every rank calls it; those that don't `keep` it get the groups without the state."""
    assert isinstance(optimizer, ShardedOptimizer)
    return state_dict_with(optimizer, optimizer._shards.full_state(keep, copy))


def state_dict_with(optimizer: ShardedOptimizer, state: Any) -> dict[str, Any]:
    """The optimizer's own `state_dict()`, as if it had this state, which is keyed by the real parameters."""
    full, extras = _without_extras(state)
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if id(parameter) in optimizer._shards.switched:
            full.setdefault(parameter, {})
    with _with_state(optimizer, full):
        state_dict = optimizer._plain_class.state_dict(optimizer)
    for index, parameter in parameters_by_index(optimizer, state_dict).items() if extras else ():
        for key, value in extras.get(parameter, {}).items():
            state_dict.setdefault(EXTRA_KEY, {"version": EXTRA_VERSION}).setdefault(EXTRAS[key], {})[index] = value
    return state_dict


@contextmanager
def _with_state(optimizer: Optimizer, state: Any) -> Iterator[None]:
    sharded_state = optimizer.state
    optimizer.state = state
    try:
        yield
    finally:
        optimizer.state = sharded_state


def _without_extras(state: Any) -> tuple[Any, dict[Tensor, dict[str, Tensor]]]:
    extras = {
        parameter: {key: entry.pop(key) for key in EXTRAS if key in entry}
        for parameter, entry in state.items()
        if isinstance(entry, dict) and EXTRAS.keys() & entry
    }
    for parameter in extras:
        if not state[parameter]:
            del state[parameter]
    return state, extras


class StateLoader:
    """Slices a full optimizer state dict down to this rank's shards, and refuses one that does not fit."""

    def __init__(self, shards: OptimizerShards) -> None:
        self._shards = shards
        self._entries: list[tuple[Tensor, StateEntry]] = []
        self._extras: dict[Tensor, StateEntry] = {}
        self._offloaded: dict[int, tuple[Tensor, StateEntry, StateEntry]] = {}  # by index: the entry, and its homes

    def own_shard(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        parameters = parameters_by_index(self._shards.optimizer, state_dict)
        entries = dict(state_dict["state"])
        check_version(state_dict)
        for key, name in EXTRAS.items():
            for index, value in state_dict.get(EXTRA_KEY, {}).get(name, {}).items():
                _check_shapes(index, {name: value}, parameters[index])
                if self._shards.uses_extra(parameters[index], key):  # read here: setting them cannot be undone
                    own = self._shards.own_shard(parameters[index], {key: value}) or {}
                    own = _private_torch.map_tensors(self._shards.offload.set_aside, own)
                    self._extras.setdefault(parameters[index], {}).update(own)
        for index in entries.keys() & parameters.keys():
            if self._shards.kind == "elementwise":
                _check_shapes(index, entries[index], parameters[index])
            entries[index] = self._shards.own_shard(parameters[index], entries[index])
            homes = self._offload(index, parameters[index], entries[index])
            if entries[index] is not None and self._shards.has_master(parameters[index]):
                self._entries.append((parameters[index], _without(entries[index], homes)))
        return {**state_dict, "state": {index: entry for index, entry in entries.items() if entry is not None}}

    def _offload(self, index: int, parameter: Tensor, entry: StateEntry | None) -> StateEntry:
        shards = self._shards
        if not (entry and shards.offload.is_active and shards.has_shard_of(parameter)):
            return {}
        casts = plain_class(shards.optimizer).load_state_dict is Optimizer.load_state_dict
        homes = shards.offloaded(parameter, entry, casts)
        entry.update(homes)
        self._offloaded[index] = parameter, entry, homes
        return homes

    def without_offloaded(self, own: dict[str, Any]) -> dict[str, Any]:
        """Hide the offloaded tensors from torch, which would move them all to the device."""
        hidden = {index: _without(entry, homes) for index, (_, entry, homes) in self._offloaded.items()}
        return {**own, "state": own["state"] | hidden}

    def add_offloaded(self) -> None:
        if failure := self._shards.offload.failure:
            raise SetupError(failure)
        for parameter, entry, _ in self._offloaded.values():
            self._shards.add_offloaded(parameter, entry)

    def restore_extras(self) -> None:
        for parameter, entry in self._entries:
            self._shards.restore_precision(parameter, entry)
        self._shards.restore_extras(self._extras)


def _without(entry: StateEntry, keys: Container[str]) -> StateEntry:
    return {key: value for key, value in entry.items() if key not in keys}


def parameters_by_index(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> dict[int, Tensor]:
    saved = [group["params"] for group in state_dict["param_groups"]]
    live = [group["params"] for group in optimizer.param_groups]
    if [len(group) for group in saved] != [len(group) for group in live]:
        raise SetupError(
            f"The saved optimizer state has groups of {[len(group) for group in saved]} parameters, and this "
            f"optimizer has {[len(group) for group in live]}. Build it with the groups that it was saved with."
        )
    return {index: p for pair in zip(saved, live, strict=True) for index, p in zip(*pair, strict=True)}


@contextmanager
def restored_on_error(optimizer: Optimizer) -> Iterator[None]:
    """A context that undoes a failed load of the optimizer's state.

    It also refuses the state of another type of optimizer, which torch would accept until the next step.
    """
    own = {name: value for name, value in vars(optimizer).items() if name in ("state", "param_groups")}
    groups = optimizer.param_groups
    try:
        yield
        for before, after in zip(groups, optimizer.param_groups, strict=False):
            if missing := sorted((before.keys() & getattr(optimizer, "defaults", {}).keys()) - after.keys()):
                raise SetupError(
                    f"The saved state lacks {', '.join(missing)}, so it is not that of a {type(optimizer).__name__}. "
                    "Use the optimizer that saved it."
                )
    except BaseException:
        vars(optimizer).update(own)  # a wrapper may have properties instead, which cannot be set
        raise


def check_version(saved: Mapping[str, Any]) -> None:
    """Refuse a checkpoint or an optimizer's state dict if what we added to it has a newer format."""
    if EXTRA_KEY in saved and (version := saved[EXTRA_KEY]["version"]) > EXTRA_VERSION:
        raise SetupError(f"The saved state has format {version} of a newer lightning_zero. Upgrade it.")


def _check_shapes(index: int, entry: Mapping[str, Any], parameter: Tensor) -> None:
    shape = full_shape_of(parameter)
    for key, value in entry.items():
        is_scalar = isinstance(value, Tensor) and value.shape in ((), (1,)) and "step" in key
        if isinstance(value, Tensor) and value.ndim and not is_scalar and value.shape != shape:
            raise SetupError(
                f"The saved `{key}` of the optimizer's parameter {index} has shape {tuple(value.shape)}, and the "
                f"parameter has {shape}. Give the optimizer the same parameters, in the same order."
            )
