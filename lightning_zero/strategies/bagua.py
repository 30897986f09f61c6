"""The arguments and hooks of `BaguaStrategy`, for both of Lightning's namespaces."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer
from typing_extensions import override

from lightning_zero import _private_torch
from lightning_zero.algorithms.asynchronous import AsyncReplica
from lightning_zero.algorithms.base import Algorithm, check_flag
from lightning_zero.algorithms.catalog import build_algorithm, name_of
from lightning_zero.algorithms.replica import Replica
from lightning_zero.checkpoint.save import Saver
from lightning_zero.comm.mesh import Topology
from lightning_zero.core.settings import Settings
from lightning_zero.strategies import _private_lightning
from lightning_zero.strategies.arguments import (
    StartMethod,
    check_launch_arguments,
    refuse_foreign_arguments,
    register_with_aliases,
    require_own_name,
)
from lightning_zero.strategies.bagua_runtime import BaguaRuntime
from lightning_zero.strategies.base import StrategyBase
from lightning_zero.strategies.resilience import SignalState
from lightning_zero.strategies.wrapper import ShardedModule


class AverageFirst:
    """Averages the replicas before the user's hooks see them. The strategy's own hooks would come too late."""

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        trainer.strategy._average()

    on_train_end = on_validation_start


class BaguaBase(StrategyBase):
    """`BaguaStrategy` without the `DDPStrategy` base that each namespace adds."""

    strategy_name: ClassVar[str] = "bagua"
    _runtime: BaguaRuntime
    _acts_on_signal = False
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
        """Train full replicas with one of Bagua's algorithms for slow networks, or with your own.

        Args:
            algorithm: "gradient_allreduce", "bytegrad", "qadam", "decentralized", "low_precision_decentralized",
                "async", or a `lightning_zero.algorithms.Algorithm`. Its arguments that are None keep Bagua's defaults.
            flatten: Accepted as in Bagua. It has no effect, since buckets are always sent flat and tensors always keep
                their storage.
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
            bucket_size_mb: How many MiB are sent together. The default depends on the backend.
            broadcast_buffers: Whether rank 0's buffers are broadcast, as under DDP, whenever replicas are equal.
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
            refuse_foreign_arguments(self, _not_taken_by(algorithm, algorithm_arguments), shards=False)
            self.algorithm = build_algorithm(algorithm, given, _shared_arguments(named))
            self.flatten = check_flag("flatten", flatten)
            settings = Settings(
                stage=1, optimizer_kind="global", bucket_size_mb=bucket_size_mb, broadcast_buffers=broadcast_buffers
            )
            check_launch_arguments(timeout, start_method)
        super().__init__(
            BaguaRuntime(settings, self.algorithm),
            Saver(),
            topology=Topology(),
            may_split=False,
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
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        require_own_name(cls, BaguaBase)
        register_with_aliases(strategy_registry, cls.strategy_name, cls, cls.__name__)

    # Set-up

    @override
    def _needs_callback(self, trainer: Any) -> bool:
        return bool(trainer.state.fn == "fit")

    @override
    def _set_up_fit(self, trainer: Any) -> None:
        super()._set_up_fit(trainer)
        assert self._replica is not None
        network = self._replica.network
        between = "" if network.is_flat else f", between {network.peers.size} hosts"
        self._log([f"Bagua's {name_of(type(self.algorithm))} on {self.world_size} ranks{between}."])

    @override
    def configure_ddp(self) -> None:
        """Broadcast rank 0's weights and start the algorithm. The optimizers are built early, for it to check."""
        self._runtime.algorithm = self.algorithm
        self._runtime.host_size = self.num_processes
        super().configure_ddp()
        if not self.optimizers and self._trainer is not None:
            super().setup_optimizers(self._trainer)
            self._optimizers_are_early = True
        with self._setup_errors():
            if not self.optimizers:  # a unit test with no Trainer
                leaves = _private_torch.flatten(self._module.configure_optimizers())
                self._runtime.prepare([leaf for leaf in leaves if isinstance(leaf, Optimizer)])
            elif all(map(_private_lightning.is_placeholder, self.optimizers)):
                self._runtime.prepare([])

    @override
    def setup_optimizers(self, trainer: Any) -> None:
        """Build the module's optimizers, unless `configure_ddp` has just done so."""
        if not self._optimizers_are_early:
            super().setup_optimizers(trainer)
        self._optimizers_are_early = False

    @property
    def _replica(self) -> Replica | None:
        return self._runtime.replica

    # Steps

    @override
    def on_train_start(self) -> None:
        """Derive the algorithm's step count from the Trainer's, so that a checkpoint need not store it."""
        super().on_train_start()
        if self._replica is not None:
            self._replica.start_at(self._trainer.global_step // max(len(self.optimizers), 1))

    @override
    @contextmanager
    def _step(self, name: str, args: tuple[Any, ...]) -> Iterator[None]:
        replica = self._replica if name == "training_step" else None
        if replica is not None:
            if replica.is_alone and isinstance(self.model, ShardedModule):
                self.model.buffers_due = False
            replica.begin_step()
        with super()._step(name, args):
            yield
        is_manual = replica is not None and not self._module.automatic_optimization
        if replica is not None and is_manual and (not replica.engine.optimizers or replica.any_stepped()):
            replica.end_step()

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        """Drive the algorithm from this hook, which a rank reaches even if its loss scaler skips the `step`."""
        if (replica := self._replica) is None:
            return super().optimizer_step(optimizer, closure, model, **kwargs)

        def then_mix() -> Any:
            loss = closure()
            replica.before_update(_private_lightning.real_optimizer(optimizer))
            return loss

        output = super().optimizer_step(optimizer, then_mix, model, **kwargs)
        self._end_automatic_step()
        return output

    def _end_automatic_step(self) -> None:
        if self._replica is not None and self._replica.stepped and self._module.automatic_optimization:
            self._replica.end_step()

    # Signals

    @override
    def _share_signals(self, own: SignalState) -> SignalState:
        """Asynchronous ranks must not wait for each other here, so their averaging rounds carry the signals."""
        if self._acts_on_signal:  # the ranks are at different batches, so only the signals themselves count
            return super()._share_signals(own._replace(has_finished=0, has_more_batches=0))
        self._end_automatic_step()  # in case the user's code has stepped the optimizer without Lightning's proxy
        replica = self._replica
        if not isinstance(replica, AsyncReplica) or replica.keeps_step:
            return super()._share_signals(own)
        replica.has_signal = self._has_signal
        replica.on_signal = self._act_on_signal
        if own.has_finished:
            replica.finish()
            return super()._share_signals(own)
        replica.advance()
        return SignalState()

    def _has_signal(self) -> bool:
        if self._guard is None or self._acts_on_signal or self._trainer.interrupted:
            return False
        return self._guard.signals.in_training and self._guard.signals.has_signal

    def _act_on_signal(self) -> None:
        assert self._guard is not None
        with _private_lightning.replaced(self, "_acts_on_signal", True):
            self._guard.signals.act_at_once()

    # Replicas that have drifted apart are averaged before anyone evaluates or saves them

    def _average(self, again: bool = False) -> None:
        if self._replica is not None and not self._interrupted:
            self._replica.average(again)

    @override
    def on_validation_start(self) -> None:
        self._average()  # `AverageFirst` has done so, unless the Tuner has taken the callbacks away
        super().on_validation_start()

    @override
    def on_train_end(self) -> None:
        self._average(again=True)  # callbacks such as EMA have just put each rank's own weights in
        super().on_train_end()

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._average()
        return super().lightning_module_state_dict()

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._replica is not None and not self._interrupted:
            self._replica.average_state(_private_lightning.real_optimizer(optimizer))
        return super().optimizer_state(optimizer)

    @override
    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if self._replica is not None:
            self._replica.abandon(exception)


def _not_taken_by(algorithm: object, arguments: Mapping[str, object]) -> list[str]:
    """Return the arguments that are not the algorithm's. A user's class may have one that is named like DeepSpeed's."""
    if not isinstance(algorithm, type):
        return list(arguments)
    known = inspect.signature(algorithm).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    return [] if takes_any else [name for name in arguments if name not in known]


def _shared_arguments(own: Mapping[str, object]) -> list[str]:
    """Return the names of the strategy's arguments that apply to every algorithm."""
    names = list(inspect.signature(BaguaBase.__init__).parameters)[1:-1]
    return [name for name in names if name not in own]
