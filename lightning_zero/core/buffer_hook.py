"""DDP's broadcast of buffers, for a model that has no wrapper."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn

from lightning_zero.core.engine import Engine


class BufferHook:
    """Broadcasts before a training forward pass, when DDP would.

    Any other forward pass may run on one rank alone, or compiled, and must not communicate. It finds rank 0's buffers
    in place all the same, since they are also sent when a backward pass ends.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = weakref.ref(engine)
        self._due = False
        engine.after_reduction = self._after_reduction

    def __call__(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or not (module.training and torch.is_grad_enabled()):
            return
        if (engine := self._engine()) is not None:
            if self._due:
                engine.broadcast_buffers()
            self._due &= engine.syncing

    def _after_reduction(self) -> None:
        if (engine := self._engine()) is not None:
            engine.broadcast_buffers()
            self._due = True

    def __reduce__(self) -> Any:
        """A copy of the model is a plain one: it gets a hook that hands back its arguments, and needs no import."""
        return getattr, ({}, "get")
