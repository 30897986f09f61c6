"""Saves in either format, which succeed on every rank or fail on every rank."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from lightning_zero import _private_torch
from lightning_zero.checkpoint import storage, writer
from lightning_zero.checkpoint.background import BackgroundSaver, in_words, snapshot
from lightning_zero.checkpoint.shards import LocalShards
from lightning_zero.checkpoint.storage import StoragePath
from lightning_zero.checkpoint.writer import Coordinator, SavePlan, Writer
from lightning_zero.comm.sync.consensus import first_failure, is_fake_backend
from lightning_zero.core.optim.optimizer import ShardedOptimizer, gather_state_dict
from lightning_zero.core.params import full_params
from lightning_zero.errors import SetupError
from lightning_zero.strategies import _private_lightning
from lightning_zero.strategies.base import StrategyBase

_ON_EVERY_RANK = "Call it on every rank, as DDP needs too: only rank 0 writes."
_UNCHANGED = "An earlier checkpoint of that name is unchanged."


class SaveHooks(StrategyBase):
    _checkpoint_format = "full"
    _param_shards: LocalShards | None = None  # from the start of a sharded save
    _background: BackgroundSaver | None = None  # on every rank or on none

    def setup_environment(self) -> None:
        if self._checkpoint_format == "sharded" and not self._has_lightnings_io:
            raise self._misconfiguration(
                f'`checkpoint_format="sharded"` writes its own files, and would bypass the plugin '
                f'{type(self._innermost_io).__name__}. Remove that, or use `checkpoint_format="full"`.'
            )
        if self._checkpoint_format == "sharded":  # the first save may be hours away
            with self._setup_errors():
                writer.check_torch()
        super().setup_environment()

    def setup(self, trainer: Any) -> None:
        if self._saves_sharded and self.num_nodes > 1 and trainer.state.fn == "fit":
            folders = [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks]
            for folder in self._from_rank_0([os.fspath(folder) for folder in folders if folder]):
                self._require_shared(folder)
        super().setup(trainer)

    def _require_shared(self, folder: str) -> None:
        """The first save may be hours away."""
        stamp, problem = self._from_rank_0(writer.new_stamp()), f"Checkpoints cannot be saved in {folder}"
        try:
            with self._together(problem):
                if self.is_global_zero:
                    writer.write_marker(StoragePath(folder), stamp)
            with self._together(problem):
                writer.require_marker(StoragePath(folder), stamp)
        finally:
            if self.is_global_zero:
                writer.remove_marker(StoragePath(folder), stamp)

    # The checkpoint's dict

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        if not self._saves_sharded:
            return full_params.gather_state_dict(self.lightning_module, keep=self.is_global_zero, patient=self._running)
        self._param_shards = LocalShards()
        return self._param_shards.state_dict(self.lightning_module, is_synchronized=self._engine is not None)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        optimizer = _private_lightning.real_optimizer(optimizer)
        if not isinstance(optimizer, ShardedOptimizer):
            return super().optimizer_state(optimizer)
        optimizer._shards.comm.barrier("`trainer.save_checkpoint()`", _ON_EVERY_RANK, patient=self._running)
        if self._param_shards is not None:
            return self._param_shards.optimizer_state(optimizer)
        return gather_state_dict(optimizer, keep=self.is_global_zero)

    # Writing

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        param_shards, self._param_shards = self._param_shards, None
        if self._is_left_by_spawned_ranks():  # a resumed run would take this for the newest checkpoint
            logging.getLogger(__name__).error(f"{filepath} was not saved: the state has gone with the spawned ranks.")
            return
        if self._saves_sharded:
            if storage_options is not None:
                raise TypeError("A sharded checkpoint takes no `storage_options`. Configure fsspec instead.")
            self._save_sharded(checkpoint, param_shards or LocalShards(), filepath)
            return
        try:
            self._save_full(checkpoint, filepath, storage_options)
        except Exception as error:
            failure = f"{filepath} could not be saved: {in_words(error)}"
            if self._can_agree:  # the others are at the barrier
                first_failure(failure, self.root_device)
            if isinstance(error, SetupError):
                raise self._misconfiguration(f"{failure}.") from error
            raise

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if args != (_private_lightning.SAVE_BARRIER,) or not self._can_agree:
            super().barrier(*args, **kwargs)
        elif failure := first_failure(None, self.root_device):
            raise self._misconfiguration(f"{failure}. {_UNCHANGED}")

    def _save_full(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any) -> None:
        if storage_options is not None or not self._has_lightnings_io:
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        background = self._background_for(filepath)
        if not self.is_global_zero:
            return
        self._make_room(background, target := StoragePath(filepath))
        # Lightning writes a local file in the temporary folder and moves it, which may be a copy that fails midway.
        write, path = (storage.save_file, target) if target.is_local else (self._innermost_io.save_checkpoint, filepath)
        if background is None:
            write(checkpoint, path)  # type: ignore[arg-type]
        else:
            background.submit(target.url, partial(write, snapshot(checkpoint), path), is_save=True)  # type: ignore[arg-type]

    def _save_sharded(self, checkpoint: dict[str, Any], param_shards: LocalShards, filepath: str | Path) -> None:
        coordinator: Coordinator | None = None
        path = self._from_rank_0(os.fspath(filepath))  # a name with a metric in it may differ between ranks
        background = self._background_for(path)
        try:
            with self._saving_together(path):
                self._make_room(background, target := StoragePath(path))
                coordinator = Coordinator(checkpoint, param_shards, target) if self.is_global_zero else None
            order: SavePlan = self._from_rank_0(coordinator and coordinator.order)
            with self._saving_together(path):
                outline = None if coordinator is None else coordinator.outline
                writer = Writer(order, param_shards, self.global_rank, outline, copies=background is not None)
            if background is not None:
                self._write_in_background(background, target, order, writer, coordinator)
                return
            with self._saving_together(path):
                writer.write()
            with self._saving_together(path):
                if coordinator is not None:
                    coordinator.commit(dist.get_world_size())
        except Exception:
            if coordinator is not None:
                coordinator.abandon()
            raise

    def _saving_together(self, path: str) -> AbstractContextManager[None]:
        return self._together(f"{path} could not be saved", f" {_UNCHANGED}")

    @contextmanager
    def _together(self, problem: str, comfort: str = "") -> Iterator[None]:
        cause: Exception | None = None
        try:
            yield
        except Exception as error:
            cause = error
        if failure := first_failure(None if cause is None else f"{problem}: {in_words(cause)}", self.root_device):
            raise self._misconfiguration(f"{failure}.{comfort}") from cause

    def _from_rank_0(self, value: Any) -> Any:
        values = [value]
        dist.broadcast_object_list(values, 0, device=self.root_device)
        return values[0]

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if not (self.is_global_zero and self._has_lightnings_io):
            super().remove_checkpoint(filepath)
        elif self._background is None:
            storage.remove(StoragePath(filepath))
        else:  # not before what replaces it is whole
            self._background.submit((place := StoragePath(filepath)).url, partial(storage.remove, place), is_save=False)

    # In the background

    def _background_for(self, filepath: str | Path) -> BackgroundSaver | None:
        """None if the save must be whole when the call returns."""
        is_asked_for = self._innermost_io is not self.checkpoint_io
        is_requeue = Path(filepath).name.startswith("hpc_ckpt_")  # SLURM ends the job next
        if not (is_asked_for and self._running and self._engine is not None) or is_requeue:
            return None
        if any(getattr(callback, "save_last", None) == "link" for callback in self._trainer.checkpoint_callbacks):
            warnings.warn(
                '`save_last="link"` would point at a checkpoint before it exists, so saves do not go to the '
                "background. Use `save_last=True`.",
                stacklevel=1,
            )
            return None
        self._background = self._background or BackgroundSaver()
        return self._background

    def _make_room(self, background: BackgroundSaver | None, target: StoragePath) -> None:
        """Wait for the earlier saves that this one must follow, and raise if one has failed."""
        if background is not None:
            background.make_room(target.url)
        if self._background is None or (background is not None and background.failure is None):
            return
        if failure := self._background.finish():
            if self._running:
                raise SetupError(f"before it, {failure}")
            logging.getLogger(__name__).error(failure)  # after an exception, this save is the last chance

    def _write_in_background(
        self,
        background: BackgroundSaver,
        target: StoragePath,
        order: SavePlan,
        writer: Writer,
        coordinator: Coordinator | None,
    ) -> None:
        assert dist.group.WORLD is not None
        seconds = _private_torch.group_timeout(dist.group.WORLD, self.root_device).total_seconds()
        work = partial(background.write_and_commit, writer, coordinator, order.stamp, dist.get_world_size(), seconds)
        background.submit(target.url, work, is_save=True)

    def _finish_saves(self) -> None:
        """Every rank calls it. After an exception it does not communicate, and does not raise."""
        background, self._background = self._background, None
        if background is None:
            return
        failure = background.finish(run_has_failed=self._interrupted)
        if not self._can_agree:
            if failure:
                logging.getLogger(__name__).error(failure)
        elif failure := first_failure(failure, self.root_device):
            raise self._misconfiguration(f"{failure}. {_UNCHANGED}")

    def teardown(self) -> None:
        self._param_shards = None
        try:
            self._finish_saves()
        finally:
            super().teardown()

    @property
    def _saves_sharded(self) -> bool:
        """A spawning launcher's own process has a whole module and no ranks."""
        return self._checkpoint_format == "sharded" and dist.is_initialized() and not is_fake_backend()

    @property
    def _innermost_io(self) -> Any:
        plugin: Any = self.checkpoint_io
        return plugin.checkpoint_io if _is_lightnings(plugin, "AsyncCheckpointIO") else plugin

    @property
    def _has_lightnings_io(self) -> bool:
        return _is_lightnings(self._innermost_io, "TorchCheckpointIO")

    @property
    def _can_agree(self) -> bool:
        """After an exception the other ranks may be anywhere."""
        return dist.is_initialized() and not self._interrupted


def _is_lightnings(plugin: object, name: str) -> bool:
    """In either namespace, and not a subclass, which has ways of its own."""
    package = type(plugin).__module__.partition(".")[0]
    return type(plugin).__name__ == name and package in ("lightning", "lightning_fabric", "pytorch_lightning")
