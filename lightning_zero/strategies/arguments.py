"""Checks the arguments that all strategies share, and registers the strategies' names with Lightning."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypeVar, cast, get_args

from lightning_zero.errors import SetupError
from lightning_zero.strategies import _private_lightning

StartMethod = Literal["popen", "spawn", "fork", "forkserver"]
Constructor = TypeVar("Constructor", bound=Callable[..., None])

_HINTS = {
    "bucket_cap_mb": "It is called `bucket_size_mb` here.",
    "ddp_comm_hook": "DDP's hooks do not apply; `reduce_dtype` sends gradients in 16 bits.",
}


def explains_unknown_arguments(constructor: Constructor) -> Constructor:
    """Make a constructor raise a helpful error for an unknown keyword argument.

    This keeps `**kwargs` out of its signature, which LightningCLI would fill with all of DDP's arguments.
    """
    known = list(inspect.signature(constructor).parameters)[1:]

    @functools.wraps(constructor)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        for name in kwargs:
            if name not in known:
                hint = _HINTS.get(name, f"Its arguments are {', '.join(known)}.")
                raise self._misconfiguration(f"{type(self).__name__} has no argument `{name}`. {hint}")
        constructor(self, *args, **kwargs)

    return cast(Constructor, checked)


def check_launch_arguments(timeout: object, start_method: object) -> None:
    if timeout is not None and not isinstance(timeout, timedelta):
        raise SetupError(f"`timeout` must be a `datetime.timedelta`, not {timeout!r}.")
    if start_method not in get_args(StartMethod):
        raise SetupError(f"`start_method` must be one of {', '.join(get_args(StartMethod))}, not {start_method!r}.")


_START_METHODS = {"_spawn": "spawn", "_fork": "fork", "_notebook": "fork"}


def register_with_aliases(registry: Any, name: str, cls: type[Any], description: str, **arguments: Any) -> None:
    name = name.lower()  # as the Trainer does before it looks
    registry.register(name, cls, description=description, override=True, **arguments)
    factory = cls if "start_method" in inspect.signature(cls).parameters else partial(_build, cls)
    for suffix, start_method in _START_METHODS.items():
        text = f"{description}, started by {start_method}"
        registry.register(name + suffix, factory, text, override=True, start_method=start_method, **arguments)


def require_own_name(cls: type[Any], base: type[Any]) -> None:
    """Refuse to register a user's subclass under our name. Our own classes have `base` as a direct base."""
    if cls.strategy_name == base.strategy_name and base not in cls.__bases__:
        raise cls._misconfiguration(f'Set `strategy_name = "..."` on {cls.__name__} before you register it.')


def _build(cls: type[Any], start_method: str, **arguments: Any) -> Any:
    """Build a subclass whose constructor takes no `start_method`, and set that afterwards."""
    strategy = cls(**arguments)
    _private_lightning.set_start_method(strategy, start_method)
    return strategy
