"""Replaces a module's `forward` for the length of a run, without changing its class or its state dict."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch import nn


class ForwardPatch:
    """The base of the objects that take the place of a module's `forward`.

    Forward hooks would not do, since peft and others call `forward` directly.

    Attributes:
        is_applied: False after `remove`. The patch must then only pass calls on, since others may have wrapped it.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.is_applied = False
        self.__wrapped__: Callable[..., Any] = module.forward  # `generate` reads its signature
        self._is_own_attribute = False

    def apply(self) -> None:
        attributes = vars(self.module)
        self.__wrapped__ = self.module.forward
        self._is_own_attribute = "forward" in attributes
        attributes["forward"] = self
        self.is_applied = True

    def remove(self) -> None:
        attributes = vars(self.module)
        self.is_applied = False
        if attributes.get("forward") is self:
            del attributes["forward"]
            if self._is_own_attribute:
                attributes["forward"] = self.__wrapped__

    def call_original(self, args: Any, kwargs: Any) -> Any:
        """torch 2.8 would tie a graph to the identity of a bound method, and so compile every block anew."""
        if self._is_own_attribute:
            return self.__wrapped__(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def __reduce__(self) -> Any:
        """Give a copied or pickled model the original `forward`, so that it can be loaded without this package."""
        return operator.getitem, ((self.__wrapped__,), 0)


def has_forward(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not nn.Module.forward


def class_names(value: object) -> set[str]:
    """Name the value's class and its bases, to recognize another package's objects without importing it."""
    return {each.__name__ for each in type(value).__mro__}
