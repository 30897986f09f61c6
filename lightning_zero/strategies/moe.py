"""The arguments and set-up of `MoEStrategy`, for both of Lightning's namespaces."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import nn
from typing_extensions import override

from lightning_zero.comm.mesh import Mesh, Topology
from lightning_zero.core.engine import Engine
from lightning_zero.parallel.expert.dispatch import (
    check_expert_parallel_size,
    default_expert_parallel_size,
)
from lightning_zero.strategies.arguments import register_with_aliases, require_own_name
from lightning_zero.strategies.zero import ZeroBase

EXPERTS_STAY_WHOLE = "Experts: whole on every rank, since no larger `expert_parallel_size` fits within a host."


def with_experts(topology: Topology, module: nn.Module, size: int | None, ranks_per_host: int) -> Topology:
    """Add the expert-parallel size: the given one if it suits the module, and for None the default."""
    data_size = Mesh.of(topology).replica_size
    if size is None:
        size = default_expert_parallel_size(module, data_size, ranks_per_host // topology.tensor_parallel_size)
    check_expert_parallel_size(module, size, data_size)
    return replace(topology, expert_parallel_size=size)


class MoEBase(ZeroBase):
    """What `MoEStrategy` adds to `ZeroStrategy`: the choice of the expert-parallel size."""

    strategy_name: ClassVar[str] = "moe_ep"
    _spreads_experts = True

    def __init__(self, stage: int = 2, *, expert_parallel_size: int | None = None, **kwargs: Any) -> None:
        """Spread a model's experts over the ranks, and shard the rest of its training as `ZeroStrategy` does.

        Args:
            stage: As for `ZeroStrategy`.
            expert_parallel_size: How many ranks divide the experts among them. By default it is the largest number
                within one host that divides both the number of data-parallel ranks and that of the experts.
            **kwargs: Those of `ZeroStrategy`.
        """
        super().__init__(stage, **kwargs)
        if expert_parallel_size is not None:
            with self._setup_errors():
                Topology(expert_parallel_size=expert_parallel_size)
        self._expert_parallel_size = expert_parallel_size

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        require_own_name(cls, MoEBase)
        register_with_aliases(strategy_registry, cls.strategy_name, cls, "Expert parallelism with ZeRO")

    @override
    def _topology_for(self, module: nn.Module) -> Topology:
        return with_experts(self._topology, module, self._expert_parallel_size, self.num_processes)

    @override
    def _shard_model(self) -> Engine:
        engine = super()._shard_model()
        if self._runtime.experts is None and self._expert_parallel_size is None and self.world_size > 1:
            self._log([EXPERTS_STAY_WHOLE])
        return engine
