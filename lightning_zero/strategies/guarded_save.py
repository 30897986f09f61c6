"""Keeps `trainer.save_checkpoint` from hanging when only some ranks call it, by mistake or after an exception."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from lightning_utilities.core import rank_zero

from lightning_zero.checkpoint.storage import StoragePath, save_file
from lightning_zero.comm.sync.barrier import MonitoredBarrier
from lightning_zero.comm.sync.liveness import Progress
from lightning_zero.comm.sync.store import BRIEF_SECONDS, Store
from lightning_zero.core.optim.optimizer import ShardedOptimizer
from lightning_zero.core.params.sharded import sharded_parameters_of
from lightning_zero.core.placement import placement_of
from lightning_zero.errors import RanksAbsentError
from lightning_zero.strategies import _private_lightning

WEIGHTS_SUFFIX = ".weights"  # not ".ckpt", so that `ckpt_path="last"` never picks a file that cannot resume


class GuardedSave:
    """Replaces one Trainer's `save_checkpoint` from the start of a run, since Lightning has no hook before a save.

    Attributes:
        in_run: The run has not been torn down. After an exception, a failed save is then noted on that exception.
        has_state: The run has restored whatever it was to resume from.
        is_agreed: The exception is one that all ranks raised together.
        all_came: A save after an exception is under way, and all ranks have passed its barrier.
    """

    def __init__(self, trainer: Any, barrier: MonitoredBarrier, progress: Progress) -> None:
        self.in_run = True
        self.has_state = False
        self.is_agreed = False
        self.all_came = False
        self._trainer = trainer
        self._barrier = barrier
        self._progress = progress
        self._obstacle: str | None = None
        self._weights_note: str | None = None
        self._undo = contextlib.ExitStack()
        own = _private_lightning.replace_save_checkpoint(trainer, self)
        self._users_own: Callable[..., None] | None = own._users_own if isinstance(own, GuardedSave) else own

    def __call__(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        if not dist.is_initialized():
            self._save(filepath, *args, **kwargs)
        elif self._trainer.interrupted:
            self._save_after_exception(filepath, *args, **kwargs)
        else:
            # At stage 3 a rank that has yet to come may first need this rank's shards, as for an export of its own.
            self._trainer.strategy._runtime.barrier("`trainer.save_checkpoint()`", evaluates=False)
            self._require_all()
            self._save(filepath, *args, **kwargs)

    def end_run(self) -> None:
        self.in_run = False
        self.has_state = True
        self._obstacle = None
        self._weights_note = None
        self._undo.close()

    def _save(self, *args: Any, **kwargs: Any) -> None:
        save = self._users_own or type(self._trainer).save_checkpoint.__get__(self._trainer)
        save(*args, **kwargs)

    def _require_all(self) -> None:
        way_out = "Call it on every rank, as DDP needs too."
        self._barrier("`trainer.save_checkpoint()`", "they save together", way_out, self.in_run)

    def _save_after_exception(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        self._obstacle = self._obstacle or self._find_obstacle()
        if self._obstacle:
            self._weights_note = self._weights_note or self._save_weights(f"{filepath}{WEIGHTS_SUFFIX}")
            self._fail(RanksAbsentError(f"{filepath} was not saved: {self._obstacle}. {self._weights_note}"))
            return
        try:
            with _private_lightning.replaced(self, "all_came", True):
                self._save(filepath, *args, **kwargs)
        except Exception as error:
            if not self.in_run:
                raise
            self._obstacle = f"{type(error).__name__}: {error}"
            self._weights_note = "Nothing else was tried."
            self._fail(RuntimeError(f"{filepath} was not saved: {self._obstacle}"))

    def _find_obstacle(self) -> str | None:
        if self.is_agreed:
            try:
                self._require_all()
            except RanksAbsentError:
                return "a rank was lost on the way"
            return None
        if _is_lost_peer(sys.exception()):
            return "another rank, or the link to it, was lost"
        state = {"step": self._trainer.global_step, "half": self._is_half_stepped(), "began": self.has_state}
        if obstacle := self._barrier.after_failure(self._progress.own_position() | state):
            return f"that needs every rank, but {obstacle}"
        if not self.has_state:
            return "the run had not begun"
        return "an optimizer step was cut short" if self._is_half_stepped() else None

    def _is_half_stepped(self) -> bool:
        optimizers = map(_private_lightning.real_optimizer, self._trainer.optimizers)
        return any(isinstance(each, ShardedOptimizer) and each._shards.is_half_stepped for each in optimizers)

    def _save_weights(self, path: str) -> str:
        """Try to save just the weights, with no collective. Return a sentence that tells the user the outcome."""
        parameters = list(self._trainer.lightning_module.parameters())
        if not self.has_state or self._is_half_stepped():
            return "There were no sound weights to save either."
        if sharded_parameters_of(parameters) or any(placement_of(parameter).split_size > 1 for parameter in parameters):
            return "No rank has the whole weights, so those were not saved either."
        try:
            writer = Store(self._barrier.name, BRIEF_SECONDS).setdefault("weights", f"{dist.get_rank()} {path}")
            if writer != f"{dist.get_rank()} {path}":
                return "Rank {} saves the weights alone to {}.".format(*writer.split(" ", 1))
            save_file(_weights_checkpoint(self._trainer), StoragePath(path))
        except Exception as error:
            return f"The weights were not saved either: {error}."
        return f"The weights, without the optimizer state, are in {path}."

    def _fail(self, error: Exception) -> None:
        """Raise the error, or attach it to the exception that the run is handling.

        Raising in Lightning's exception hooks would hide the user's own exception, and skip the teardown.
        """
        if not self.in_run or (exception := sys.exception()) is None:
            raise error
        logging.getLogger(__name__).error(error)  # Ctrl-C and SIGTERM end without a traceback
        exception.add_note(str(error))
        self._stop_model_checkpoints()

    def _stop_model_checkpoints(self) -> None:
        """Keep `ModelCheckpoint` from running a collective, pointing `last.ckpt` at no file, and logging a save."""
        for callback in self._trainer.checkpoint_callbacks:
            self._undo.enter_context(_private_lightning.replaced(callback, "save_last", False))
        log = rank_zero.log
        log.addFilter(_is_no_report_of_a_save)
        self._undo.callback(log.removeFilter, _is_no_report_of_a_save)


def _is_no_report_of_a_save(record: logging.LogRecord) -> bool:
    return "saved checkpoint to" not in record.getMessage()


def _is_lost_peer(exception: BaseException | None) -> bool:
    """Gloo raises a plain RuntimeError, which names the source file of its transport."""
    if isinstance(exception, RanksAbsentError):
        exception = exception.__cause__
    return isinstance(exception, dist.DistError) or "gloo/transport" in str(exception)


def _weights_checkpoint(trainer: Any) -> dict[str, Any]:
    """Build just what `load_from_checkpoint` needs, without the hooks of a real save, which may communicate."""
    module = trainer.lightning_module
    package = sys.modules[trainer.strategy._trainer_package]
    return {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": package.__version__,
        "state_dict": module.state_dict(),
        **_private_lightning.hyperparameters_of(module),
    }
