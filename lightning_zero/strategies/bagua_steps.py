"""The hooks that tell a `Replica` where Lightning's loops are."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_zero import _private_torch
from lightning_zero.algorithms.asynchronous import AsyncReplica
from lightning_zero.algorithms.base import Algorithm
from lightning_zero.algorithms.catalog import GradientAllReduce
from lightning_zero.algorithms.replica import Replica
from lightning_zero.strategies import _private_lightning
from lightning_zero.strategies.training import TrainingHooks
from lightning_zero.strategies.wrapper import ShardedModule


class AverageFirst:
    """A callback, since the strategy's own hooks come after those of the user, who should see equal replicas."""

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        trainer.strategy._average()

    on_train_end = on_validation_start


class BaguaStepHooks(TrainingHooks):
    algorithm: Algorithm
    _replica: Replica | None = None
    _step_hooks: tuple[RemovableHandle, ...] = ()
    _sum_hook: RemovableHandle | None = None
    _acts_on_signal = False

    # Steps

    def on_train_start(self) -> None:
        """The step follows from the Trainer's count, so a checkpoint needs nothing of ours."""
        super().on_train_start()
        if self._replica is not None:
            self._replica.start_at(self._trainer.global_step // max(len(self.optimizers), 1))

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        replica, module = self._replica, self.lightning_module
        if replica is None or module is None:
            return super().training_step(*args, **kwargs)
        if replica.is_alone and isinstance(self.model, ShardedModule):
            self.model.buffers_due = False
        replica.begin_step()
        output = super().training_step(*args, **kwargs)
        if not module.automatic_optimization and (not replica.engine.optimizers or replica.any_stepped()):
            replica.end_step()
        return output

    def pre_backward(self, closure_loss: Tensor) -> None:
        if self._replica is None:
            return
        if not self._replica.is_alone:
            super().pre_backward(closure_loss)
        if isinstance(self.algorithm, GradientAllReduce) and not self.algorithm.average and closure_loss.requires_grad:
            # Not after the reduction, where a gradient may hold the sums of earlier passes.
            size = self._replica.engine.comm.size
            self._sum_hook = closure_loss.register_hook(lambda gradient: gradient * size)

    def _stop_listening(self) -> None:
        if self._sum_hook is not None:
            self._sum_hook.remove()
            self._sum_hook = None
        super()._stop_listening()

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        """Every rank comes here, also one whose loss scaler skips the optimizer's own `step`."""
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
        module = self.lightning_module
        if self._replica is not None and self._replica.stepped and module and module.automatic_optimization:
            self._replica.end_step()

    def _watch_steps(self, optimizers: list[Optimizer]) -> None:
        """For steps that go past Lightning's proxy. An optimizer that wraps another may have no hooks."""
        for hook in self._step_hooks:
            hook.remove()
        self._step_hooks = ()
        for optimizer in optimizers:
            with suppress(AttributeError):  # it has never called `Optimizer.__init__`
                self._step_hooks += (optimizer.register_step_pre_hook(self._before_step),)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._replica is not None:
            self._replica.stepped = True
            if not any(map(callable, (*args[1:], *kwargs.values()))):  # a closure has yet to compute the gradients
                self._replica.before_update(optimizer)

    # Signals

    def _share_signals(self, news: list[int], is_last: bool) -> list[int]:
        """Ranks that run at their own pace must not wait here, so their rounds carry the news."""
        if self._acts_on_signal:
            return super()._share_signals([*news[:3], 0, 0], is_last)
        self._end_automatic_step()  # one that went past Lightning's proxy
        replica = self._replica
        if not isinstance(replica, AsyncReplica) or replica.keeps_step:
            return super()._share_signals(news, is_last)
        replica.has_signal, replica.on_signal = self._has_signal, self._act_on_signal
        if is_last:
            replica.finish()
            return super()._share_signals(news, is_last)
        replica.advance()
        return [0] * len(news)

    def _has_signal(self) -> bool:
        if self._run is None or self._acts_on_signal or self._trainer.interrupted:
            return False
        return self._run.signals.in_training and self._run.signals.has_news

    def _act_on_signal(self) -> None:
        assert self._run is not None
        with _private_lightning.replaced(self, "_acts_on_signal", True):
            self._run.signals.act_at_once()

    # Coming together

    def _synchronize(self, what: str) -> None:
        if self._replica is not None and not (self._interrupted or _private_torch.in_backward()):
            self._replica.barrier()

    def _average(self, again: bool = False) -> None:
        if self._replica is not None and not self._interrupted:
            self._replica.average(again)

    def on_validation_start(self) -> None:
        self._average()  # the Tuner takes callbacks away
        super().on_validation_start()

    def on_train_end(self) -> None:
        self._average(again=True)  # callbacks such as EMA have put each rank's own weights in
        super().on_train_end()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._average()
        return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._replica is not None and not self._interrupted:
            self._replica.average_state(_private_lightning.real_optimizer(optimizer))
        return super().optimizer_state(optimizer)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if self._replica is not None:
            self._replica.abandon(exception)

    def _end_run(self) -> None:
        self._watch_steps([])
        self._replica = None
        super()._end_run()
