"""Strategy names."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

from lightning_zero.strategies import _private_lightning

_START_METHODS = {"_spawn": "spawn", "_fork": "fork", "_notebook": "fork"}


def register_with_aliases(registry: Any, name: str, cls: type[Any], description: str, **arguments: Any) -> None:
    name = name.lower()  # as the Trainer does before it looks
    registry.register(name, cls, description=description, override=True, **arguments)
    factory = cls if "start_method" in inspect.signature(cls).parameters else partial(_build, cls)
    for suffix, start_method in _START_METHODS.items():
        text = f"{description}, started by {start_method}"
        registry.register(name + suffix, factory, text, override=True, start_method=start_method, **arguments)


def require_own_name(cls: type[Any], hooks: type[Any]) -> None:
    """A user's subclass that kept our name would take it over. Ours are those that list `hooks` as a base."""
    if cls.strategy_name == hooks.strategy_name and hooks not in cls.__bases__:
        raise cls._misconfiguration(f'Set `strategy_name = "..."` on {cls.__name__} before you register it.')


def _build(cls: type[Any], start_method: str, **arguments: Any) -> Any:
    """For a subclass whose constructor may not pass `start_method` on."""
    strategy = cls(**arguments)
    _private_lightning.set_start_method(strategy, start_method)
    return strategy
