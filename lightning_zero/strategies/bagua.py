"""`BaguaStrategy`, without its base class."""

import inspect
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer

from lightning_zero import _private_torch
from lightning_zero.algorithms.asynchronous import AsyncModelAverage, AsyncReplica
from lightning_zero.algorithms.base import Algorithm, check_flag
from lightning_zero.algorithms.catalog import build_algorithm, name_of
from lightning_zero.algorithms.replica import Replica
from lightning_zero.core.engine import Engine
from lightning_zero.core.settings import Settings
from lightning_zero.strategies import _private_lightning
from lightning_zero.strategies.arguments import (
    StartMethod,
    check_launch_arguments,
    register_with_aliases,
    require_own_name,
)
from lightning_zero.strategies.bagua_steps import BaguaStepHooks


class BaguaHooks(BaguaStepHooks):
    strategy_name: ClassVar[str] = "bagua"
    _optimizers_are_early = False  # `configure_ddp` has built them

    def __init__(
        self,
        algorithm: str | Algorithm = "gradient_allreduce",
        flatten: bool = True,
        accelerator: Any = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
        precision_plugin: Any = None,
        *,
        hierarchical: bool | None = None,
        average: bool | None = None,
        peer_selection_mode: str | None = None,
        communication_interval: int | None = None,
        sync_interval_ms: float | None = None,
        warmup_steps: int | None = None,
        bucket_size_mb: float | None = None,
        broadcast_buffers: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = timedelta(minutes=30),
        start_method: StartMethod = "popen",
        **algorithm_arguments: Any,
    ) -> None:
        """Train whole replicas with one of Bagua's algorithms for slow networks, or with your own.

        Args:
            algorithm: "gradient_allreduce", "bytegrad", "qadam", "decentralized", "low_precision_decentralized",
                "async", or a `lightning_zero.algorithms.Algorithm`. Its arguments that are None keep Bagua's defaults.
            flatten: Bagua's; it has no effect, since buckets always travel flat and tensors always keep their storage.
            accelerator: As for `DDPStrategy`.
            parallel_devices: As for `DDPStrategy`.
            cluster_environment: As for `DDPStrategy`.
            checkpoint_io: As for `DDPStrategy`.
            precision_plugin: As for `DDPStrategy`.
            hierarchical: Whether each host averages exactly, and the algorithm runs between hosts. Not for "async".
            average: For "gradient_allreduce" and "bytegrad", whether gradients are averaged or summed.
            peer_selection_mode: For "decentralized", "all" or "shift_one". For "async", "all".
            communication_interval: For the two decentralized algorithms, the optimizer steps per exchange.
            sync_interval_ms: For "async", the pause between two averages. With 0 there are none in the background.
            warmup_steps: For "async", the optimizer steps that first average gradients.
            bucket_size_mb: How many MiB travel together. The default depends on the backend.
            broadcast_buffers: Whether rank 0's buffers go to all ranks, as under DDP, whenever replicas are equal.
            process_group_backend: As for `DDPStrategy`.
            timeout: As for `DDPStrategy`.
            start_method: As for `DDPStrategy`.
            **algorithm_arguments: For a subclass of `Algorithm`.
        """
        named = {
            "hierarchical": hierarchical,
            "average": average,
            "peer_selection_mode": peer_selection_mode,
            "communication_interval": communication_interval,
            "sync_interval_ms": sync_interval_ms,
            "warmup_steps": warmup_steps,
        }
        given = {name: value for name, value in named.items() if value is not None} | algorithm_arguments
        with self._setup_errors():
            self.algorithm = build_algorithm(algorithm, given, _shared_arguments(named))
            self.flatten = check_flag("flatten", flatten)
            self._settings = Settings(
                stage=1, optimizer_kind="global", bucket_size_mb=bucket_size_mb, broadcast_buffers=broadcast_buffers
            )
            check_launch_arguments(timeout, start_method)
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=start_method,
        )

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        require_own_name(cls, BaguaHooks)
        register_with_aliases(strategy_registry, cls.strategy_name, cls, cls.__name__)

    def _set_up_fit(self, trainer: Any) -> None:
        super()._set_up_fit(trainer)
        assert self._replica is not None
        trainer.callbacks.insert(0, self._callback_class())
        network, name = self._replica.network, name_of(type(self.algorithm))
        between = "" if network.is_flat else f", between {network.peers.size} hosts"
        self._log([f"Bagua's {name} on {self.world_size} ranks{between}."])

    def _make_engine(self, module: torch.nn.Module, weights: Mapping[str, Any] | None) -> Engine:
        runs_free = isinstance(self.algorithm, AsyncModelAverage) and torch.distributed.get_world_size() > 1
        cls = AsyncReplica if runs_free else Replica
        self._replica = cls(module, self._settings, self.root_device, self.algorithm, self.num_processes)
        return self._replica.engine

    def configure_ddp(self) -> None:
        """Start from rank 0's weights, and run the algorithm from now on. It checks the optimizers here."""
        super().configure_ddp()
        if not self.optimizers and self._trainer is not None:
            super().setup_optimizers(self._trainer)
            self._optimizers_are_early = True
        if not self.optimizers:  # a unit test with no Trainer
            assert self.lightning_module is not None
            leaves = _private_torch.flatten(self.lightning_module.configure_optimizers())
            self._prepare([leaf for leaf in leaves if isinstance(leaf, Optimizer)])
        elif all(map(_private_lightning.is_placeholder, self.optimizers)):
            self._prepare([])

    def setup_optimizers(self, trainer: Any) -> None:
        """Build the module's optimizers, unless `configure_ddp` has just done so."""
        if not self._optimizers_are_early:
            super().setup_optimizers(trainer)
        self._optimizers_are_early = False

    def _shard_optimizers(self) -> bool:
        if changed := super()._shard_optimizers():
            assert self._engine is not None
            self._prepare(list(self._engine.optimizers))
        return changed

    def _prepare(self, optimizers: list[Optimizer]) -> None:
        assert self._replica is not None
        with self._setup_errors():
            self.algorithm.prepare(optimizers, self._replica.network.peers)
        self._replica.follow()
        self._watch_steps(optimizers)


def _shared_arguments(own: Mapping[str, object]) -> list[str]:
    """Those of the strategy that every algorithm takes."""
    names = list(inspect.signature(BaguaHooks.__init__).parameters)[1:-1]
    return [name for name in names if name not in own]
