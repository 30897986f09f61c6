"""The hooks that sharded parameters need. Below stage 3 they are DDP's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from lightning_zero import _private_torch
from lightning_zero.core.params.manager import ParamManager
from lightning_zero.strategies import _private_lightning
from lightning_zero.strategies.checkpoints import CheckpointHooks


class MeetAfterEvaluation:
    """A callback, since the strategy's own hooks come too late: ranks with fewer batches serve the others' gathers."""

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        trainer.strategy._synchronize("the end of evaluation")

    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end


class Stage3Hooks(CheckpointHooks):
    @property
    def _manager(self) -> ParamManager | None:
        parameters = self._engine and self._engine.parameters
        return parameters.manager if parameters else None

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """The whole model must never be on the GPU."""
        if self._settings.stage < 3 and not self._may_split():
            with super().tensor_init_context(empty_init):
                yield
        else:
            with torch.device("meta") if empty_init else nullcontext(), self.precision_plugin.tensor_init_context():
                yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step("training_step", args):
            return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step("validation_step", args):
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step("test_step", args):
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step("predict_step", args):
            return super().predict_step(*args, **kwargs)

    def _step(self, name: str, args: tuple[Any, ...]) -> AbstractContextManager[None]:
        """Around each of Lightning's four steps."""
        return nullcontext() if self._manager is None else self._manager.in_step(name)

    # A rank that waits in one of these could not serve a rank that still needs parameters.

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if args != (_private_lightning.SAVE_BARRIER,):  # the ranks have just met, and rank 0 may have failed
            self._synchronize("a barrier")
        super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self._synchronize("a broadcast")
        return super().broadcast(obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if group is None and isinstance(tensor, torch.Tensor):
            self._synchronize("a reduction")
        return super().reduce(tensor, group, reduce_op)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        if group is None or group is torch.distributed.group.WORLD:
            self._synchronize("an all-gather")
        return super().all_gather(tensor, group, sync_grads)

    def _synchronize(self, what: str) -> None:
        if (manager := self._manager) is not None and not (self._interrupted or _private_torch.in_backward()):
            manager.barrier(what)
