"""Keeps the ranks of one run in step through signals and failures.

A signal handler runs between any two bytecodes, with collectives in flight, and at a different place on each rank.
Lightning's handlers communicate from there, and Python's own for Ctrl-C raises from there. During `fit`, ours only
record the signal, and all ranks act on it together between two batches.
"""

from __future__ import annotations

import importlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_zero import _private_torch
from lightning_zero.checkpoint.resume import ResumePath
from lightning_zero.comm.sync.barrier import MonitoredBarrier
from lightning_zero.comm.sync.liveness import Progress
from lightning_zero.comm.sync.watchdog import Watchdog
from lightning_zero.strategies import _private_lightning
from lightning_zero.strategies.guarded_save import GuardedSave

_MOST_CHARACTERS = 2000  # how much of an exception's text is passed to the other ranks


class SignalState(NamedTuple):
    """A rank's signals and progress between two batches. The ranks all-reduce it to the maximum of each field."""

    sigterm: int = 0
    interrupt: int = 0
    requeues: int = 0  # how many times SLURM has asked to requeue the job
    has_finished: int = 0
    has_more_batches: int = 0


class RunGuard:
    """Owns the signal handlers, the watchdog and the guarded `save_checkpoint` for the duration of one run."""

    def __init__(self, trainer: Any) -> None:
        strategy = trainer.strategy
        world = dist.group.WORLD
        assert world is not None
        device = strategy.root_device
        timeout = _private_torch.group_timeout(world, strategy.root_device)
        barrier = MonitoredBarrier(world, device, timeout)
        barrier.rank_timeout = strategy._runtime.settings.rank_timeout
        progress = Progress(device)
        self._trainer = trainer
        self._undo = ExitStack()
        self.save = GuardedSave(trainer, barrier, progress)
        self._undo.callback(self.save.end_run)
        terminated = importlib.import_module(f"{strategy._trainer_package}.utilities.exceptions").SIGTERMException
        self.signals = Signals(trainer, terminated, self._stop_together)
        self._undo.enter_context(self.signals.installed())
        self._watchdog: Watchdog | None = None
        if barrier.has_others:
            self._undo.enter_context(_private_lightning.around_reading(trainer, self._read))
            self._watchdog = Watchdog(barrier.name, timeout.total_seconds(), progress, self)
            self._undo.callback(self._watchdog.stop)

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
        """Tell the other ranks of an exception. If another rank failed first, add that as a note to the exception."""
        if self._watchdog is not None and not self.save.is_agreed:
            own = f"{type(exception).__name__}: {str(exception)[:_MOST_CHARACTERS]}"
            if first := self._watchdog.report(own):
                exception.add_note(first)

    def close(self) -> None:
        self._undo.close()

    def _stop_together(self) -> None:
        self.save.is_agreed = True

    def _read(self, read: Callable[..., None], path: Any = None, *args: Any, **kwargs: Any) -> None:
        """Wrap the Trainer's reading of `ckpt_path`, so that hosts without the file get a copy."""
        trainer = self._trainer
        with trainer.strategy._setup_errors():
            resume = ResumePath(path, trainer.node_rank, trainer.strategy.root_device)
            with resume.local_copy(trainer.default_root_dir) as copy:
                read(copy or path or resume.source, *args, **kwargs)
            if copy:
                _private_lightning.set_checkpoint_path(trainer, resume.source)
            if resume.source:
                resume.require_same_step(_private_lightning.loaded_step(trainer))


class Signals:
    """Records SIGTERM, Ctrl-C and SLURM's requeue signal during one run, and acts on them between batches.

    Args:
        terminated: Lightning's `SIGTERMException`.
        on_stop: Called before all ranks raise.

    Attributes:
        in_training: Whether the ranks are sure to all-reduce their signals again.
    """

    def __init__(self, trainer: Any, terminated: type[BaseException], on_stop: Callable[[], None]) -> None:
        self.in_training = False
        self._trainer = trainer
        self._terminated = terminated
        self._on_stop = on_stop
        self._is_fit = trainer.state.fn == "fit"
        self._process = os.getpid()
        # The parent of spawned ranks waits for ever for the results of ranks that exit with 0, as Ctrl-C makes them.
        self._is_spawned = _private_lightning.is_spawned(trainer.strategy)
        self._has_sigterm = self._has_interrupt = False
        self._requeues_asked = self._requeues_done = 0  # counts, since one signal may reach the ranks steps apart

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer = self._trainer
        with (
            _private_lightning.signal_handlers(trainer, self._on_sigterm, self._on_requeue),
            _private_lightning.between_batches(trainer, self._before_batch, self._after_training),
        ):
            yield

    def defer_interrupts(self) -> None:
        """Defer Ctrl-C to the next batch. Call it after Lightning has saved the handlers that it will restore."""
        is_pythons = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if is_pythons and self._is_fit and _is_main_thread() and not self._is_spawned:
            signal.signal(signal.SIGINT, self._on_interrupt)

    # Handlers

    def _on_sigterm(self, number: int, frame: object) -> None:
        if not self._has_sigterm and (launcher := self._trainer.strategy.launcher) is not None:
            launcher.kill(number)
        self._has_sigterm = True
        if not self._is_fit:  # there is nothing to save, and ranks may have different numbers of batches
            _private_lightning.set_received_sigterm(self._trainer)
        elif hasattr(signal, "SIGCHLD"):  # the loader's workers may die of it too, and torch's handler would raise
            signal.signal(signal.SIGCHLD, _private_lightning.do_nothing)

    def _on_interrupt(self, number: int, frame: object) -> None:
        if self._has_interrupt:
            raise KeyboardInterrupt
        self._has_interrupt = True
        if self._trainer.is_global_zero and os.getpid() == self._process:  # forked loader workers come here too
            os.write(2, b"\nStopping before the next training batch. Press Ctrl-C again to stop at once.\n")

    def _on_requeue(self, number: int, frame: object) -> None:
        if self._is_fit:
            self._requeues_asked += 1
            return
        with _private_lightning.replaced(self._trainer, "save_checkpoint", _private_lightning.do_nothing):
            _private_lightning.save_and_requeue(self._trainer, number)

    # Between batches

    @property
    def has_signal(self) -> bool:
        return self._has_sigterm or self._has_interrupt or self._requeues_asked > self._requeues_done

    def act_at_once(self) -> None:
        """Act without waiting for gradient accumulation to end, for ranks that are at different batches."""
        self._act_together(is_last=False, at_once=True)

    def _before_batch(self) -> None:
        self._act_together(is_last=False)

    def _after_training(self) -> None:
        self._act_together(is_last=True)

    def _act_together(self, is_last: bool, at_once: bool = False) -> None:
        own = SignalState(self._has_sigterm, self._has_interrupt, self._requeues_asked, is_last, not is_last)
        sigterm, interrupt, requeues, some_end, some_go_on = self._trainer.strategy._share_signals(own)
        self.in_training = not is_last
        if some_end and some_go_on:
            raise RuntimeError(
                "Some ranks have finished training, and others have not. Give every rank the same number of "
                "batches, and set `trainer.should_stop` on all of them at once."
            )
        stops = at_once or is_last or sigterm or interrupt
        if requeues > self._requeues_done and (stops or not _private_lightning.is_accumulating(self._trainer)):
            self._requeues_done = requeues
            _private_lightning.save_and_requeue(
                self._trainer, self._trainer.strategy.cluster_environment.requeue_signal
            )
        if sigterm:
            _private_lightning.set_received_sigterm(self._trainer)
        if sigterm or interrupt:
            self._on_stop()
            code = [128 + signal.SIGTERM] if self._is_spawned else []
            raise self._terminated(*code) if sigterm else KeyboardInterrupt()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
