"""`MoEStrategy`, without its base class."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar

from torch import nn

from lightning_zero import _private_torch
from lightning_zero.comm.mesh import Mesh, Topology
from lightning_zero.core.engine import Engine
from lightning_zero.parallel.expert.dispatch import (
    check_expert_parallel_size,
    default_expert_parallel_size,
    schedule_of,
)
from lightning_zero.parallel.expert.schedule import ExpertSchedule
from lightning_zero.strategies.arguments import register_with_aliases, require_own_name
from lightning_zero.strategies.zero import ZeroHooks


class MoEHooks(ZeroHooks):
    strategy_name: ClassVar[str] = "moe_ep"
    _turns: ExpertSchedule | None = None

    def __init__(self, stage: int = 2, *, expert_parallel_size: int | None = None, **kwargs: Any) -> None:
        """Spread a model's experts over the ranks, and shard the rest of its training as `ZeroStrategy` does.

        Args:
            stage: As for `ZeroStrategy`.
            expert_parallel_size: How many ranks share out the experts. By default it is the largest number within one
                host that divides both the number of data-parallel ranks and that of the experts.
            **kwargs: Those of `ZeroStrategy`.
        """
        super().__init__(stage, **kwargs)
        if expert_parallel_size is not None:
            with self._setup_errors():
                Topology(expert_parallel_size=expert_parallel_size)
        self._expert_parallel_size = expert_parallel_size

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        require_own_name(cls, MoEHooks)
        register_with_aliases(strategy_registry, cls.strategy_name, cls, "Expert parallelism with ZeRO")

    def _may_split(self) -> bool:
        return True

    def _topology_for(self, module: nn.Module) -> Topology:
        data_size, size = Mesh.of(self._topology).data_size, self._expert_parallel_size
        if size is None:
            per_host = self.num_processes // self._topology.tensor_parallel_size
            size = default_expert_parallel_size(module, data_size, per_host)
        check_expert_parallel_size(module, size, data_size)
        return replace(self._topology, expert_parallel_size=size)

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        if not any(isinstance(callback, self._callback_class) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, self._callback_class())
        if self._turns is None and self._expert_parallel_size is None and self.world_size > 1:
            self._log(["Experts: whole on every rank, since no larger `expert_parallel_size` fits within a host."])

    def _start_engine(self) -> Engine:
        engine = super()._start_engine()
        assert self.lightning_module is not None
        self._turns = schedule_of(self.lightning_module)
        return engine

    def _end_run(self) -> None:
        self._turns = None
        super()._end_run()

    @contextmanager
    def _step(self, name: str, args: tuple[Any, ...]) -> Iterator[None]:
        trains = name == "training_step"
        with super()._step(name, args), nullcontext() if self._turns is None else self._turns.in_step(trains):
            yield

    def _synchronize(self, what: str) -> None:
        """In evaluation, other ranks may have more batches or tokens to run. See Note [Turns]."""
        trainer, elsewhere = self._trainer, self._interrupted or _private_torch.in_backward()
        evaluates = trainer is not None and (trainer.evaluating or trainer.sanity_checking or trainer.predicting)
        if self._turns is not None and evaluates and self._running and not elsewhere:
            self._turns.rest()
        super()._synchronize(what)
