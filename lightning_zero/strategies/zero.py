"""`ZeroStrategy`, without its base class."""

import logging
from contextlib import nullcontext
from datetime import timedelta
from typing import Any, ClassVar, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_zero.core.engine import Engine, engines
from lightning_zero.core.masters import hint_at_masters
from lightning_zero.core.optimizer_kinds import classify
from lightning_zero.core.plan import GradientAccess
from lightning_zero.core.replicas import check_replicas
from lightning_zero.core.settings import RANK_TIMEOUT, STAGES, OptimizerKind, Settings, check_optimizer_kind
from lightning_zero.core.units.initialize import has_meta_tensors
from lightning_zero.errors import SetupError
from lightning_zero.strategies import _private_lightning
from lightning_zero.strategies.arguments import explains_unknown_arguments
from lightning_zero.strategies.gradient_access import find_gradient_reader
from lightning_zero.strategies.registry import register_with_aliases
from lightning_zero.strategies.report import Memory, describe, memory_of
from lightning_zero.strategies.stage3 import Stage3Hooks
from lightning_zero.strategies.wrapper import ShardedModule

StartMethod = Literal["popen", "spawn", "fork", "forkserver"]


class ZeroHooks(Stage3Hooks):
    strategy_name: ClassVar[str] = "zero"
    memory: Memory | None = None  # bytes per rank, beside DDP's, from the start of `fit` on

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
        master_weights: bool = False,
        units: list[str | type[torch.nn.Module]] | None = None,
        rank_timeout: timedelta = RANK_TIMEOUT,
        gather_after_run: bool | None = None,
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
                3 also shards the parameters, and gathers them block by block.
            full_gradients: Whether `p.grad` is the whole averaged tensor, or a stand-in that gives its norm and can
                be clipped. By default it is whole at stage 1 if your code can see it.
            optimizer_kind: How an unknown optimizer can be sharded. "global" leaves every optimizer unsharded.
            bucket_size_mb: How many MiB of gradients travel together. The default depends on the backend.
            reduce_dtype: The dtype in which gradients travel, if not their own. It changes the result.
            broadcast_buffers: Whether rank 0's buffers go to all ranks before a forward pass, as under DDP.
            master_weights: Whether 16-bit parameters are updated through float32 copies in the shards.
            units: At stage 3, the modules that are gathered as one: classes, class names or paths like "blocks.*".
            rank_timeout: At stage 3, how long a rank waits for others that may never come to gather with it.
            gather_after_run: At stage 3, whether the module ends whole, on each rank's CPU. By default it does,
                unless it was built on the meta device.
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
                stage,
                full_gradients,
                optimizer_kind,
                bucket_size_mb,
                reduce_dtype,
                broadcast_buffers,
                master_weights,
                units,
                rank_timeout,
            )
            _check_own_arguments(timeout, start_method, gather_after_run)
        self._gather_after_run = gather_after_run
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
        self._end_run()
        if trainer.state.fn == "fit":
            self._set_up_fit(trainer)
        elif self.stage == 3:
            self._set_up_sharded_evaluation(trainer)
        else:
            super().setup(trainer)
        if self.stage == 3:
            trainer.callbacks.insert(0, self._callback_class())

    def _set_up_fit(self, trainer: Any) -> None:
        self.optimizers = []  # those of an earlier fit must not be sharded again
        uncast = self._float32_weights() if self._settings.master_weights else {}
        super().setup(trainer)
        assert self._engine is not None
        self._engine.set_masters(uncast)
        self.memory = memory_of(self._engine, trainer.accumulate_grad_batches)
        hint_at_masters(self.optimizers, self._settings)
        if self.is_global_zero:
            reader = find_gradient_reader(self.lightning_module, trainer)
            for line in describe(self._engine, reader, trainer.accumulate_grad_batches):
                logging.getLogger(f"{self._trainer_package}.strategies").info(line)

    def _float32_weights(self) -> dict[int, Tensor]:
        """Before the precision plugin rounds them."""
        assert self.lightning_module is not None
        if self.precision_plugin.precision not in ("bf16-true", "16-true"):
            return {}
        plain = (p for p in self.lightning_module.parameters() if type(p) is torch.nn.Parameter and not p.is_meta)
        return {id(p): p.data for p in plain if p.dtype == torch.float32}

    def _set_up_sharded_evaluation(self, trainer: Any) -> None:
        assert self.accelerator is not None
        assert self.model is not None
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        self._start_engine()
        self.setup_precision_plugin()

    def model_to_device(self) -> None:
        if self.stage == 3:  # it goes there one unit at a time, as it is sharded
            return
        assert self.model is not None
        with self._setup_errors():
            if has_meta_tensors(self.model):
                raise SetupError('The model is on the meta device. Give it real values first, or use "zero3".')
            super().model_to_device()
            if self._trainer is not None and self._trainer.state.fn != "fit":  # Lightning broadcasts without looking
                check_replicas(self.model, self.root_device)

    def configure_ddp(self) -> None:
        """Start from rank 0's weights, and average gradients from now on."""
        assert self.lightning_module is not None
        self.model = ShardedModule(self.lightning_module, self._start_engine())
        self.optimizers = self.optimizers  # shards those that came first

    def _start_engine(self) -> Engine:
        module = self.lightning_module
        assert module is not None
        self._end_run()
        weights, self._weights_to_load = self._weights_to_load, None
        with self._setup_errors():
            if not dist.is_initialized():
                raise SetupError("There is no process group yet. In a unit test, use `testing.mock_backend()`.")
            if module in engines and engines[module].settings != self._settings:
                _let_go(engines[module])
            self._engine = engines.get(module) or Engine(module, self._settings, self.root_device, weights)
        self._engine.listening = False
        return self._engine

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
        evaluates = self._trainer is not None and self._trainer.state.fn not in ("fit", None)
        if engine is None or evaluates or optimizers == list(engine.optimizers):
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
        self._end_run()
        module = self.lightning_module
        if self._trainer is not None:
            self._trainer.callbacks = [c for c in self._trainer.callbacks if not isinstance(c, self._callback_class)]
        stays = module is not None and (module in engines or has_meta_tensors(module))
        with _private_lightning.staying_on_its_device(module) if stays else nullcontext():
            super().teardown()

    def _end_run(self) -> None:
        self._stop_listening()
        engine, module, self._engine = self._engine, self.lightning_module, None
        if engine is None or module is None:
            return
        self.model = module
        if engine.parameters is not None and (self._interrupted or not self._gathers_after(engine)):
            engine.release_optimizers()
            engines[module] = engine  # for `gathered()`, checkpoints and later runs
        else:
            engine.close()

    def _gathers_after(self, engine: Engine) -> bool:
        assert engine.parameters is not None
        return not engine.parameters.built_sharded if self._gather_after_run is None else self._gather_after_run


def _let_go(engine: Engine) -> None:
    """Of a module that an earlier run has left sharded in another way."""
    if engine.parameters is not None and engine.parameters.built_sharded:
        raise SetupError(
            "This module is still sharded from an earlier run with other arguments. Use the same ones, or pass "
            "`gather_after_run=True` to that run, or build the module anew from a checkpoint."
        )
    engine.close()


def _check_own_arguments(timeout: object, start_method: object, gather_after_run: object) -> None:
    if not isinstance(gather_after_run, bool | None):
        raise SetupError(f"`gather_after_run` must be True, False or None, not {gather_after_run!r}.")
    if timeout is not None and not isinstance(timeout, timedelta):
        raise SetupError(f"`timeout` must be a `datetime.timedelta`, not {timeout!r}.")
    if start_method not in get_args(StartMethod):
        raise SetupError(f"`start_method` must be one of {', '.join(get_args(StartMethod))}, not {start_method!r}.")
