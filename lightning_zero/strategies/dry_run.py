"""Looks at a Trainer's first batch, optimizers and training step before the run, and leaves no trace of that.

Lightning has no way to call a module's hooks outside its loops, so this stands in for the loop.
"""

from __future__ import annotations

import importlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from itertools import repeat
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_zero._private_torch import flatten, map_tensors, plain_tensors
from lightning_zero.core.footprint import ADAM_MOMENTS, state_tensors_of
from lightning_zero.core.grads.plan import SHARDINGS
from lightning_zero.core.optim.kinds import check_streamable
from lightning_zero.core.optim.optimizer import ShardedOptimizer
from lightning_zero.core.settings import Settings
from lightning_zero.errors import SetupError
from lightning_zero.planning._private_torch import TRACING
from lightning_zero.planning.fake_tensors import FakeExecution, is_fake
from lightning_zero.planning.peak import WEIGHT_DTYPES, Update
from lightning_zero.planning.rollback import Rollback, UndoneWrites
from lightning_zero.planning.trace import Trace, faked, first_line, trace_step
from lightning_zero.strategies import _private_lightning
from lightning_zero.strategies._private_lightning import do_nothing, is_placeholder

_START_HOOKS = "on_fit_start", "on_train_start", "on_train_epoch_start"
_MOST_BATCHES_IN_A_STEP = 8  # that `dataloader_iter` gives
_MANY_BATCHES = 10**4  # for a scheduler that asks how long training will be


class DryRun:
    """One rank's look at a `fit` that is about to be set up.

    Attributes:
        failure: Why the step cannot be traced, once that has been tried.
        can_offload: Whether every optimizer can step on offloaded state, once `updates` has been read.
    """

    def __init__(self, trainer: Any, package: str) -> None:
        TRACING.check()
        _private_lightning.check_dry_run(trainer, package)
        self.failure: str | None = None
        self.can_offload = True
        self.dtype = WEIGHT_DTYPES.get(trainer.precision)
        self._trainer = trainer
        self._package = package
        self._module = trainer.lightning_module
        self._device = trainer.strategy.root_device
        self._shallow = trainer, trainer.fit_loop, trainer.strategy
        self._runs_start_hooks = False
        self._traces: dict[Settings, Trace | None] = {}

    # The optimizers

    @cached_property
    def updates(self) -> dict[str, Update]:
        """How each parameter is updated. If the optimizers cannot be built on fake tensors, Adam is assumed."""
        with suppress(Exception), self._standing_in():  # the real run reports what is an error there too
            self._trainer.strategy.setup_optimizers(self._trainer)
            names = {id(parameter): name for name, parameter in self._module.named_parameters()}
            optimizers = [each for each in self._trainer.optimizers if not is_placeholder(each)]
            return {
                names[key]: update
                for number, optimizer in enumerate(optimizers)
                for key, update in self._updates_of(number, optimizer)
                if key in names
            }
        return {name: Update() for name, _ in self._module.named_parameters()}

    def _updates_of(self, number: int, optimizer: Optimizer) -> Iterator[tuple[int, Update]]:
        kind = self._trainer.strategy.classify_optimizer(optimizer)
        try:
            check_streamable(optimizer, kind)
        except SetupError:
            self.can_offload = False
        sizes = state_tensors_of(optimizer) or _state_after_a_step(optimizer)
        for group in optimizer.param_groups:
            foreach = group.get("foreach", False)
            kernel: Any = "fused" if group.get("fused") else {True: "foreach", False: "loop", None: "default"}[foreach]
            for parameter in group["params"]:
                yield id(parameter), Update(number, SHARDINGS[kind], sizes.get(id(parameter), ADAM_MOMENTS), kernel)

    # The step

    def trace(self, settings: Settings) -> Trace | None:
        """Trace the first batch with these options for activations. Return None if that fails."""
        if settings not in self._traces:
            try:
                self._traces[settings] = self._trace(settings)
            except Exception as error:  # the user's code may raise anything
                self._traces[settings] = None
                if len(self._traces) == 1:
                    self.failure = first_line(error)
        return self._traces[settings]

    def _trace(self, settings: Settings) -> Trace:
        batch = self._first_batch
        try:
            return self._trace_on(batch, settings)
        except Exception:
            if self._traces or self._runs_start_hooks:
                raise
        # The step may need what these hooks set up. They run only then, since they often write files.
        self._runs_start_hooks = True
        return self._trace_on(batch, settings)

    def _trace_on(self, batch: Any, settings: Settings) -> Trace:
        module = self._module
        trainer = self._trainer
        with self._standing_in(batch) as execution:
            if self._runs_start_hooks or not module.automatic_optimization:
                trainer.strategy.setup_optimizers(trainer)
            for name in _START_HOOKS if self._runs_start_hooks else ():
                getattr(module, name)()
            batch = _private_lightning.transferred(trainer, batch)
            if self._runs_start_hooks:
                module.on_train_batch_start(batch, 0)
            return trace_step(execution, module, settings, self._device, batch, lambda: self._step(batch))

    def _step(self, batch: Any) -> None:
        loss = self._loss(batch)
        if self._module.automatic_optimization:
            self._module.backward(loss)

    def _loss(self, batch: Any) -> Any:
        names = list(inspect.signature(self._module.training_step).parameters)
        batches = repeat((batch, 0, 0), _MOST_BATCHES_IN_A_STEP)
        arguments = [batches] if "dataloader_iter" in names else [batch, 0][: 1 + (len(names) > 1)]
        with self._trainer.precision_plugin.train_step_context():
            output = self._module.training_step(*arguments)
        return output.get("loss") if isinstance(output, dict) else output

    @cached_property
    def _first_batch(self) -> Any:
        source = _private_lightning.training_source(self._trainer)
        rollback = Rollback(self._device, source, shallow=self._shallow)
        with warnings.catch_warnings(action="ignore"), rollback, UndoneWrites(rollback):
            loader = _private_lightning.new_training_loader(self._trainer, self._package)
            try:
                return map_tensors(Tensor.clone, next(iter(loader))[0])
            finally:
                loader.reset()

    @contextmanager
    def _standing_in(self, *others: object) -> Iterator[FakeExecution]:
        """A context in which the module is fake, and its calls of the Trainer log, save and send nothing."""
        trainer = self._trainer
        strategy = trainer.strategy
        others += trainer.datamodule, *trainer.callbacks, _private_lightning.metrics_holder(trainer)
        with faked(self._module, self._device, self.dtype, *others, shallow=self._shallow) as execution:
            for module in self._module.modules():
                if hasattr(type(module), "log_dict"):
                    vars(module).update(log=do_nothing, print=do_nothing, clip_gradients=do_nothing)
            dummy = importlib.import_module(f"{self._package}.loggers.logger").DummyLogger
            trainer.loggers = [dummy() for _ in trainer.loggers]
            vars(trainer)["save_checkpoint"] = do_nothing
            _private_lightning.pretend_to_have_batches(trainer, _MANY_BATCHES)
            strategy.model = SimpleNamespace(module=self._module, no_sync=nullcontext)  # in place of DDP's wrapper
            vars(strategy).update(
                barrier=do_nothing,
                broadcast=_unchanged,
                reduce=_unchanged,
                all_gather=lambda tensor, *_, **__: torch.stack([tensor] * strategy.world_size),
                backward=lambda loss, _, *args, **kwargs: loss.backward(*args, **kwargs),
                optimizer_step=_without_stepping,
            )
            yield execution


def _unchanged(value: Any, *_: object, **__: object) -> Any:
    return value


def _without_stepping(optimizer: Optimizer, closure: Callable[[], Any], **_: object) -> Any:
    return closure()


def _state_after_a_step(optimizer: Optimizer) -> dict[int, float]:
    """By the id of each parameter, the size of its state as a multiple of its own. It is empty if the step fails."""
    parameters = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
    if isinstance(optimizer, ShardedOptimizer) or not all(map(is_fake, parameters)):  # it is from an earlier run
        return {}
    with suppress(Exception):
        for parameter in parameters:
            parameter.grad = torch.empty_like(parameter)
        optimizer.step()
        states = (plain_tensors(flatten(optimizer.state[parameter])) for parameter in parameters)
        return {
            id(parameter): sum(each.nbytes for each in state) / max(parameter.nbytes, 1)
            for parameter, state in zip(parameters, states, strict=True)
        }
    return {}
