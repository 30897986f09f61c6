"""What keeps the ranks of one run together through signals and failures."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from lightning_zero import _private_torch
from lightning_zero.comm.lookout import Lookout
from lightning_zero.comm.progress import Progress
from lightning_zero.comm.roll_call import RollCall
from lightning_zero.strategies import _private_trainer
from lightning_zero.strategies.handover import read_together
from lightning_zero.strategies.saving import GuardedSave
from lightning_zero.strategies.signals import Signals

_MOST_CHARACTERS = 2000  # of an exception's text, as other ranks repeat it


class Run:
    """From the process group's start to the teardown of one `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Any) -> None:
        strategy, world = trainer.strategy, dist.group.WORLD
        assert world is not None
        device, timeout = strategy.root_device, _private_torch.group_timeout(world, strategy.root_device)
        roll_call, progress = RollCall(world, device, timeout), Progress(device)
        self._trainer, self._undo = trainer, ExitStack()
        self.save = GuardedSave(trainer, roll_call, progress)
        self._undo.callback(self.save.end_run)
        terminated = importlib.import_module(f"{strategy._trainer_package}.utilities.exceptions").SIGTERMException
        self.signals = Signals(trainer, terminated, self._stop_together)
        self._undo.enter_context(self.signals.installed())
        self._lookout: Lookout | None = None
        if roll_call.has_others:
            self._undo.enter_context(_private_trainer.around_reading(trainer, self._read))
            self._lookout = Lookout(roll_call.name, timeout.total_seconds(), progress, self)
            self._undo.callback(self._lookout.stop)

    @property
    def is_running(self) -> bool:
        return not self._trainer.interrupted

    @property
    def needs_all(self) -> bool:
        return self.signals.in_training

    def begin_loops(self) -> None:
        self.save.has_state = True
        self.signals.defer_interrupts()

    def report(self, exception: BaseException) -> None:
        """Tell the other ranks of an exception. If it only follows from theirs, say so under its traceback."""
        if self._lookout is not None and not self.save.is_agreed:
            own = f"{type(exception).__name__}: {str(exception)[:_MOST_CHARACTERS]}"
            if first := self._lookout.report(own):
                exception.add_note(first)

    def close(self) -> None:
        self._undo.close()

    def _stop_together(self) -> None:
        self.save.is_agreed = True

    def _read(self, read: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self._trainer.strategy._setup_errors():
            read_together(self._trainer, read, *args, **kwargs)
