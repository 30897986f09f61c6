"""Finds out whether the user's own layers run collectives in the backward pass, as `SyncBatchNorm` does.

A rank normally waits for a bucket once a few are in flight, which bounds the memory of gradients. With such layers that
can deadlock: a rank that lacks a gradient holds its bucket back and waits in the layer's collective, which the others
never reach. So these models, like DDP, wait for no bucket before the end of the pass.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from lightning_zero import _private_torch
from lightning_zero.comm.context import CommContext
from lightning_zero.comm.sync.consensus import is_fake_backend
from lightning_zero.core.model_parallel import model_parallels_of


class UsersCollectives:
    """Watches the backward passes of one model for collectives on the default process group.

    Attributes:
        exist: The model has such a layer. It may become True in any pass, and stays so.
        reached: Returns the keys of the parameters that the running backward pass will reach.
    """

    def __init__(self, module: nn.Module, comm: CommContext, reached: Callable[[], list[int]]) -> None:
        self.exist = any(isinstance(part, nn.SyncBatchNorm) for part in module.modules())
        self.exist |= any(each.peers_may_differ for each in model_parallels_of(module.parameters()))
        self.reached = reached
        self._device = comm.device
        self._mesh = comm.mesh  # not its group, whose connections must close when the user destroys it
        self._backend = _private_torch.backend_name(comm.mesh.group, comm.device)
        self._before = 0

    def begin_pass(self) -> None:
        self._before = self._count()

    def end_pass(self) -> None:
        self.exist |= self._count() != self._before

    def _count(self) -> int:
        if self._backend not in ("gloo", "nccl") or is_fake_backend():
            return 0
        return _private_torch.collectives_started(self._mesh.group, self._device, self._backend)
