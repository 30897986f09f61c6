"""The runtime for Bagua's algorithms, which train full replicas and choose what is sent in each step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

from lightning_zero import _private_torch
from lightning_zero.algorithms.asynchronous import AsyncModelAverage, AsyncReplica
from lightning_zero.algorithms.base import Algorithm
from lightning_zero.algorithms.catalog import GradientAllReduce
from lightning_zero.algorithms.replica import Replica
from lightning_zero.comm.mesh import Mesh
from lightning_zero.core.engine import Engine
from lightning_zero.core.grads.plan import GradientAccess
from lightning_zero.core.settings import OptimizerKind, Settings
from lightning_zero.runtime import Runtime


class BaguaRuntime(Runtime):
    """A `Runtime` whose engine belongs to a `Replica`, which runs the algorithm.

    Attributes:
        host_size: The number of ranks on each host, for hierarchical algorithms. Set it before `shard`.
        replica: This rank's replica, from `shard` until `close`.
    """

    def __init__(self, settings: Settings, algorithm: Algorithm) -> None:
        super().__init__(settings)
        self.algorithm = algorithm
        self.host_size = 1
        self.replica: Replica | None = None
        self._step_hooks: list[RemovableHandle] = []
        self._sum_hook: RemovableHandle | None = None

    @override
    def _build_engine(
        self, module: nn.Module, mesh: Mesh, device: torch.device, weights: Mapping[str, Any] | None
    ) -> Engine:
        is_asynchronous = isinstance(self.algorithm, AsyncModelAverage) and mesh.world_size > 1
        replica_class = AsyncReplica if is_asynchronous else Replica
        self.replica = replica_class(module, self.settings, mesh, device, self.algorithm, self.host_size)
        return self.replica.engine

    @override
    def attach_optimizers(
        self, optimizers: Sequence[Optimizer], kind_of: Callable[[Optimizer], OptimizerKind], access: GradientAccess
    ) -> None:
        super().attach_optimizers(optimizers, kind_of, access)
        self.prepare(list(optimizers))

    def prepare(self, optimizers: list[Optimizer]) -> None:
        """Let the algorithm check the optimizers, and follow their steps."""
        assert self.replica is not None
        self.algorithm.prepare(optimizers, self.replica.network.peers)
        self.replica.refresh()
        self._watch_steps(optimizers)

    def _watch_steps(self, optimizers: list[Optimizer]) -> None:
        """Hook each optimizer's own `step`, since user code may call it directly and bypass Lightning's proxy."""
        while self._step_hooks:
            self._step_hooks.pop().remove()
        for optimizer in optimizers:
            with suppress(AttributeError):  # a wrapper that never called `Optimizer.__init__` takes no hooks
                self._step_hooks.append(optimizer.register_step_pre_hook(self._before_step))

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.replica is not None:
            self.replica.stepped = True
            if not any(map(callable, (*args[1:], *kwargs.values()))):  # a closure has yet to compute the gradients
                self.replica.before_update(optimizer)

    @override
    def begin_backward(self, loss: Tensor) -> None:
        if self.replica is None:
            return
        if not self.replica.is_alone:
            super().begin_backward(loss)
        if isinstance(self.algorithm, GradientAllReduce) and not self.algorithm.average and loss.requires_grad:
            # To get a sum, scale the loss. After the reduction, a gradient may also hold the sums of earlier passes.
            size = self.replica.engine.comm.size
            self._sum_hook = loss.register_hook(lambda gradient: gradient * size)

    @override
    def end_backward(self) -> None:
        if self._sum_hook is not None:
            self._sum_hook.remove()
            self._sum_hook = None
        super().end_backward()

    @override
    def barrier(self, what: str, evaluates: bool) -> None:
        if self.replica is not None and not _private_torch.in_backward():
            self.replica.barrier()

    @override
    def close(self, interrupted: bool) -> None:
        self._watch_steps([])
        self.replica = None
        super().close(interrupted)
