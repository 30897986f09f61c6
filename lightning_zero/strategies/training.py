"""The hooks that start an engine for a run, give it the optimizers and the backward passes, and end it."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_zero.core.engine import Engine, engines, places_model
from lightning_zero.core.grads.plan import GradientAccess
from lightning_zero.core.optim.kinds import classify
from lightning_zero.core.params.init import has_meta_tensors
from lightning_zero.core.replicas import check_replicas
from lightning_zero.core.settings import OptimizerKind, check_optimizer_kind
from lightning_zero.errors import SetupError
from lightning_zero.strategies import _private_lightning
from lightning_zero.strategies.gradient_access import find_gradient_reader
from lightning_zero.strategies.stage3 import Stage3Hooks
from lightning_zero.strategies.wrapper import ShardedModule

STILL_SHARDED = (
    "This module is still sharded from an earlier run with other arguments. Use the same ones, or pass "
    "`gather_after_run=True` to that run, or build the module anew from a checkpoint."
)


class TrainingHooks(Stage3Hooks):
    _gather_after_run: bool | None = None
    _loss_hook: RemovableHandle | None = None

    # Set-up

    def setup(self, trainer: Any) -> None:
        self._end_run()
        if trainer.state.fn == "fit":
            self._set_up_fit(trainer)
        elif self._evaluates_sharded:
            self._set_up_sharded_evaluation(trainer)
        else:
            super().setup(trainer)
        if self._settings.stage == 3:
            trainer.callbacks.insert(0, self._callback_class())

    def _set_up_fit(self, trainer: Any) -> None:
        self.optimizers = []  # those of an earlier fit must not be sharded again
        super().setup(trainer)

    @property
    def _evaluates_sharded(self) -> bool:
        return self._settings.stage == 3

    def _log(self, lines: Iterable[str]) -> None:
        for line in lines if self.is_global_zero else ():
            logging.getLogger(f"{self._trainer_package}.strategies").info(line)

    def _set_up_sharded_evaluation(self, trainer: Any) -> None:
        assert self.accelerator is not None
        assert self.model is not None
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        self._start_engine()
        self.setup_precision_plugin()

    def model_to_device(self) -> None:
        assert self.model is not None
        if places_model(self.model, self._settings):
            return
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
                let_go(engines[module])
                self.model_to_device()  # it has been gathered to the CPU
            self._engine = engines.get(module) or self._make_engine(module, weights)
        self._engine.listening = False
        return self._engine

    def _make_engine(self, module: torch.nn.Module, weights: Mapping[str, Any] | None) -> Engine:
        return Engine(module, self._settings, self.root_device, weights)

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
        assign = super(TrainingHooks, type(self)).optimizers.fset  # type: ignore[attr-defined]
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
        trainer, full = self._trainer, self._settings.full_gradients
        visible = find_gradient_reader(self.lightning_module, trainer) is not None
        clips = trainer is not None and bool(trainer.gradient_clip_val) and trainer.gradient_clip_algorithm != "value"
        return GradientAccess(self._settings.stage == 1 and visible if full is None else full, norms=visible or clips)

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
        if engine.parameters is not None and (
            self._interrupted or not self._gathers_after(engine.parameters.built_sharded)
        ):
            engine.release_optimizers()
            engines[module] = engine  # for `gathered()`, checkpoints and later runs
        else:
            engine.close()

    def _gathers_after(self, built_sharded: bool) -> bool:
        return not built_sharded if self._gather_after_run is None else self._gather_after_run


def let_go(engine: Engine) -> None:
    """Of a module that an earlier run has left sharded in another way."""
    if engine.parameters is not None and engine.parameters.built_sharded:
        raise SetupError(STILL_SHARDED)
    engine.close()
