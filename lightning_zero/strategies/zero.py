"""`ZeroStrategy`, without its base class."""

import logging
from datetime import timedelta
from typing import Any, ClassVar, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_zero.core.engine import Engine
from lightning_zero.core.optimizer_kinds import classify
from lightning_zero.core.plan import GradientAccess
from lightning_zero.core.replicas import check_replicas
from lightning_zero.core.settings import STAGES, OptimizerKind, Settings, check_optimizer_kind
from lightning_zero.errors import SetupError
from lightning_zero.strategies import _private_lightning
from lightning_zero.strategies.arguments import explains_unknown_arguments
from lightning_zero.strategies.checkpoints import CheckpointHooks
from lightning_zero.strategies.gradient_access import find_gradient_reader
from lightning_zero.strategies.registry import register_with_aliases
from lightning_zero.strategies.report import describe
from lightning_zero.strategies.wrapper import ShardedModule

StartMethod = Literal["popen", "spawn", "fork", "forkserver"]


class ZeroHooks(CheckpointHooks):
    strategy_name: ClassVar[str] = "zero"

    @explains_unknown_arguments
    def __init__(
        self,
        stage: int = 2,
        *,
        full_gradients: bool | None = None,
        optimizer_kind: OptimizerKind | None = None,
        bucket_size_mb: float | None = None,
        reduce_dtype: str | torch.dtype | None = None,
        broadcast_buffers: bool = True,
        find_unused_parameters: bool = True,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        accelerator: Any = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
        precision_plugin: Any = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = timedelta(minutes=30),
        start_method: StartMethod = "popen",
    ) -> None:
        """Train to DDP's weights, with optimizer state and gradients sharded over the ranks.

        Args:
            stage: 1 reduces gradients once per optimizer step. 2 reduces and frees them in every backward pass.
            full_gradients: Whether `p.grad` is the whole averaged tensor, or a stand-in that gives its norm and can
                be clipped. By default it is whole at stage 1 if your code can see it.
            optimizer_kind: How an unknown optimizer can be sharded. "global" leaves every optimizer unsharded.
            bucket_size_mb: How many MiB of gradients travel together. The default depends on the backend.
            reduce_dtype: The dtype in which gradients travel, if not their own. It changes the result.
            broadcast_buffers: Whether rank 0's buffers go to all ranks before a forward pass, as under DDP.
            find_unused_parameters: DDP's; it has no effect, since unused parameters always work.
            gradient_as_bucket_view: DDP's; it has no effect.
            static_graph: DDP's; it has no effect.
            accelerator: As for `DDPStrategy`.
            parallel_devices: As for `DDPStrategy`.
            cluster_environment: As for `DDPStrategy`.
            checkpoint_io: As for `DDPStrategy`.
            precision_plugin: As for `DDPStrategy`.
            process_group_backend: As for `DDPStrategy`.
            timeout: As for `DDPStrategy`.
            start_method: As for `DDPStrategy`.
        """
        with self._setup_errors():
            self._settings = Settings(
                stage, full_gradients, optimizer_kind, bucket_size_mb, reduce_dtype, broadcast_buffers
            )
            _check_launch_arguments(timeout, start_method)
        self._engine: Engine | None = None
        self._loss_hook: RemovableHandle | None = None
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

    @property
    def stage(self) -> int:
        return self._settings.stage

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        if cls.strategy_name != ZeroHooks.strategy_name:
            register_with_aliases(strategy_registry, cls.strategy_name, cls, cls.__name__)
        elif ZeroHooks in cls.__bases__:
            for stage in STAGES:
                register_with_aliases(strategy_registry, f"zero{stage}", cls, f"ZeRO stage {stage}", stage=stage)
        else:
            raise cls._misconfiguration(f'Set `strategy_name = "..."` on {cls.__name__} before you register it.')

    # Set-up

    def setup(self, trainer: Any) -> None:
        self._close_engine()
        if trainer.state.fn == "fit":
            self.optimizers = []  # those of an earlier fit must not be sharded again
        super().setup(trainer)
        if self._engine is not None and self.is_global_zero:
            reader = find_gradient_reader(self.lightning_module, trainer)
            for line in describe(self._engine, reader, trainer.accumulate_grad_batches):
                logging.getLogger(f"{self._trainer_package}.strategies").info(line)

    def model_to_device(self) -> None:
        super().model_to_device()
        if self._trainer is not None and self._trainer.state.fn != "fit":  # Lightning broadcasts without looking
            assert self.model is not None
            with self._setup_errors():
                check_replicas(self.model, self.root_device)

    def configure_ddp(self) -> None:
        """Start from rank 0's weights, and average gradients from now on."""
        module = self.lightning_module
        assert module is not None
        self._close_engine()
        with self._setup_errors():
            if not dist.is_initialized():
                raise SetupError("There is no process group yet. In a unit test, use `testing.mock_backend()`.")
            self._engine = Engine(module, self._settings, self.root_device)
        self._engine.listening = False
        self.model = ShardedModule(module, self._engine)
        self.optimizers = self.optimizers  # shards those that came first

    def setup_optimizers(self, trainer: Any) -> None:
        """Build the module's optimizers, and shard them. It may come before or after `configure_ddp`."""
        assert self.lightning_module is not None
        if self._trainer is None:
            self.lightning_module.trainer = trainer
        super().setup_optimizers(trainer)

    @property
    def optimizers(self) -> list[Optimizer]:
        return super().optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        """Whatever optimizers the Trainer gets are sharded, also those that a callback puts in later."""
        assign = super(ZeroHooks, type(self)).optimizers.fset  # type: ignore[attr-defined]
        assign(self, optimizers)
        if self._shard_optimizers():
            assign(self, optimizers)  # Lightning's proxies copy the class, which has changed

    def classify_optimizer(self, optimizer: Optimizer) -> OptimizerKind:
        """How finely this optimizer's work may be cut: "elementwise", "tensorwise" or "global"."""
        return classify(optimizer, self._settings.optimizer_kind)

    def _shard_optimizers(self) -> bool:
        engine, real = self._engine, map(_private_lightning.real_optimizer, self.optimizers)
        optimizers = [optimizer for optimizer in real if not _private_lightning.is_placeholder(optimizer)]
        if engine is None or optimizers == list(engine.optimizers):
            return False
        with self._setup_errors():
            kinds = {each: engine.optimizers.get(each) or self.classify_optimizer(each) for each in optimizers}
            for kind in kinds.values():
                check_optimizer_kind(kind)
            engine.set_optimizers(kinds, self._gradient_access())
        return True

    def _gradient_access(self) -> GradientAccess:
        trainer, whole = self._trainer, self._settings.full_gradients
        visible = find_gradient_reader(self.lightning_module, trainer) is not None
        clips = trainer is not None and bool(trainer.gradient_clip_val) and trainer.gradient_clip_algorithm != "value"
        return GradientAccess(self.stage == 1 and visible if whole is None else whole, norms=visible or clips)

    # Training

    def pre_backward(self, closure_loss: Tensor) -> None:
        if (engine := self._engine) is not None:
            self._stop_listening()
            engine.listening = True
            if closure_loss.requires_grad:
                self._loss_hook = closure_loss.register_hook(lambda _: engine.enter_backward())

    def post_backward(self, closure_loss: Tensor) -> None:
        self._stop_listening()

    def _stop_listening(self) -> None:
        """As under DDP, any backward pass but Lightning's own stays on its rank."""
        if self._loss_hook is not None:
            self._loss_hook.remove()
            self._loss_hook = None
        if self._engine is not None:
            self._engine.listening = False

    def teardown(self) -> None:
        self._close_engine()
        super().teardown()

    def _close_engine(self) -> None:
        self._stop_listening()
        if self._engine is not None:
            self._engine.close()
            self._engine, self.model = None, self.lightning_module


def _check_launch_arguments(timeout: object, start_method: object) -> None:
    if timeout is not None and not isinstance(timeout, timedelta):
        raise SetupError(f"`timeout` must be a `datetime.timedelta`, not {timeout!r}.")
    if start_method not in get_args(StartMethod):
        raise SetupError(f"`start_method` must be one of {', '.join(get_args(StartMethod))}, not {start_method!r}.")
