"""The module wrapper that is `trainer.model` during `fit`."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from lightning_zero import _private_torch
from lightning_zero.core.engine import Engine


class ShardedModule(nn.Module):
    """Takes the place of DDP's wrapper: it has `module` and `no_sync`, and broadcasts buffers when DDP would."""

    def __init__(self, module: nn.Module, engine: Engine) -> None:
        super().__init__()
        self.module = module
        self.bucket_bytes_cap = max(engine.plan.bucket_bytes, 2**20)  # the least that the compiler accepts
        self.buffers_due = True
        self._engine = engine

    def no_sync(self) -> AbstractContextManager[None]:
        return self._engine.no_sync()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.buffers_due and self._engine.has_buffers:
            self._engine.parameters.barrier("the broadcast of buffers")
            self._engine.broadcast_buffers()
        with _private_torch.split_compiled_graphs(self):
            output = self.module(*args, **kwargs)
        # Broadcast only after a step that all ranks take, so that validation may be uneven. In manual optimization
        # Lightning hides such steps from DDP, which then leaves the buffers alone.
        automatic = bool(self.module.automatic_optimization)
        self.buffers_due = automatic and self._engine.syncing and torch.is_grad_enabled()
        return output
