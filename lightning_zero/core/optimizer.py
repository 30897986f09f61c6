"""The user's optimizer, sharded in place: the same object, the same class name, real parameters in its groups."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_zero import _private_torch
from lightning_zero.core.loading import Loading, parameters_by_index, restored_on_error
from lightning_zero.core.masters import EXTRA_KEY, EXTRA_VERSION, EXTRAS
from lightning_zero.core.shards import OptimizerShards

_ON_EVERY_RANK = "Call it on every rank, after a barrier if some are slow, and then save the result on rank 0."


class ShardedOptimizer(Optimizer):
    """Comes before the optimizer's own class in a subclass made for it.

    Lightning calls these methods on a proxy, so they reach the real object through `_shards.optimizer`.
    """

    _shards: OptimizerShards
    _plain_class: type[Optimizer]

    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        shards, plain_step = self._shards, _private_torch.without_step_hooks(self._plain_class.step)
        _private_torch.tell_schedulers_of_step(shards.optimizer)
        if shards.host is None:
            unshard(shards.optimizer)
            return plain_step(shards.optimizer, closure, *args, **kwargs)
        if closure is not None:  # it must see the real parameters
            with torch.enable_grad():
                loss = closure()
            args = (lambda: loss, *args)
        with shards.host.updating(), shards.stepping():
            return plain_step(shards.optimizer, *args, **kwargs)

    step = _private_torch.with_step_hooks(torch.compiler.disable(step))

    def state_dict(self) -> dict[str, Any]:
        """The whole state, on the CPU, in torch's layout. Every rank must call it."""
        self._shards.channel.roll_call("`optimizer.state_dict()`", _ON_EVERY_RANK)
        return whole_state_dict(self._shards.optimizer, keep=True)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep this rank's part of a whole state. If that fails, nothing has changed."""
        shards = self._shards
        if shards.host is not None:
            shards.host.refresh()
        loading = Loading(shards)
        # As the last hook, so that the user's own see whole tensors, and before torch moves them to the device.
        hook = shards.optimizer.register_load_state_dict_pre_hook(lambda _, loaded: loading.own_part(loaded))
        with hook, restored_on_error(shards.optimizer):
            self._plain_class.load_state_dict(shards.optimizer, state_dict)
            shards.adopt_state()
        loading.restore_extras()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is a plain optimizer with the whole state."""
        shards = self._shards
        shards.channel.roll_call("Copying or pickling the optimizer", _ON_EVERY_RANK)
        attributes = dict(
            self._plain_class.__getstate__(shards.optimizer), state=_without_extras(shards.whole_state())[0]
        )
        attributes.pop("_shards", None)
        return object.__new__, (self._plain_class,), attributes


@functools.cache
def _sharded_class(cls: type[Optimizer]) -> type[Optimizer]:
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    return type(cls.__name__, (ShardedOptimizer, cls), {**names, "_plain_class": cls})


def plain_class(optimizer: Optimizer) -> type[Optimizer]:
    return optimizer._plain_class if isinstance(optimizer, ShardedOptimizer) else type(optimizer)


def shard_optimizer(shards: OptimizerShards) -> None:
    optimizer = shards.optimizer
    optimizer.__class__ = _sharded_class(type(optimizer))  # type: ignore[arg-type]
    vars(optimizer).pop("step", None)  # a scheduler's wrapper, which is tied to the plain class
    vars(optimizer)["_shards"] = shards


def unshard(optimizer: Optimizer) -> None:
    """Make an optimizer plain again, with the whole state. Every rank calls it."""
    if isinstance(optimizer, ShardedOptimizer):
        shards = optimizer._shards
        shards.channel.roll_call(
            "Using the optimizer after its training run", "Do so on every rank, or make a new one."
        )
        optimizer.state = _without_extras(shards.whole_state())[0]
        optimizer.__class__ = optimizer._plain_class  # type: ignore[assignment]
        del vars(optimizer)["_shards"]


def whole_state_dict(optimizer: Optimizer, keep: bool) -> dict[str, Any]:
    """DDP's `state_dict()`. Every rank calls it; those that don't `keep` it get the groups without the state."""
    assert isinstance(optimizer, ShardedOptimizer)
    return state_dict_with(optimizer, optimizer._shards.whole_state(keep, torch.device("cpu")))


def state_dict_with(optimizer: ShardedOptimizer, state: Any) -> dict[str, Any]:
    """The optimizer's own `state_dict()`, as if it had this state, which is keyed by the real parameters."""
    whole, extras = _without_extras(state)
    pieces, optimizer.state = optimizer.state, whole
    try:
        state_dict = optimizer._plain_class.state_dict(optimizer)
    finally:
        optimizer.state = pieces
    for index, parameter in parameters_by_index(optimizer, state_dict).items() if extras else ():
        for key, value in extras.get(parameter, {}).items():
            state_dict.setdefault(EXTRA_KEY, {"version": EXTRA_VERSION}).setdefault(EXTRAS[key], {})[index] = value
    return state_dict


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
