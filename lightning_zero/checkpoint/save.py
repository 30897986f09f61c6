"""Saves in either format, which succeed on every rank or fail on every rank.

A save has two halves. First the caller collects the checkpoint's dict, with `begin`, `model_state` and
`optimizer_state`. Then `save_full` writes it from rank 0, or `save_sharded` has every rank write its own shards.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import torch
import torch.distributed as dist
from torch import nn

from lightning_zero import _private_torch
from lightning_zero.checkpoint import storage, writer
from lightning_zero.checkpoint.background import BackgroundSaver, describe_error, snapshot
from lightning_zero.checkpoint.shards import LocalShards
from lightning_zero.checkpoint.storage import StoragePath
from lightning_zero.checkpoint.writer import Coordinator, SavePlan, Writer
from lightning_zero.comm.mesh import Mesh
from lightning_zero.comm.sync.consensus import fail_together, first_failure, is_fake_backend
from lightning_zero.core.optim.optimizer import ShardedOptimizer, gather_optimizer_state
from lightning_zero.core.params.full_params import Selection, gather_state_dict
from lightning_zero.errors import SetupError

CheckpointFormat = Literal["full", "sharded"]

_ON_EVERY_RANK = "Call it on every rank, as DDP needs too: only rank 0 writes."
_UNCHANGED = "An earlier checkpoint of that name is unchanged."


class RunState(NamedTuple):
    """What a save or a load needs to know about the run around it."""

    mesh: Mesh
    device: torch.device
    is_running: bool  # all ranks are known to come, however late
    is_interrupted: bool  # after an exception, the other ranks may be anywhere
    is_collective: bool = True  # False for a call that one rank may make alone

    @property
    def can_communicate(self) -> bool:
        return dist.is_initialized() and self.is_collective and not self.is_interrupted


class Saver:
    """Saves checkpoints in one format. Every rank has one, and makes the same calls on it.

    Args:
        call: The user's call that saves, for error messages.
    """

    def __init__(self, checkpoint_format: CheckpointFormat = "full", call: str = "`trainer.save_checkpoint()`") -> None:
        if checkpoint_format not in get_args(CheckpointFormat):
            raise SetupError(f'`checkpoint_format` must be "full" or "sharded", not {checkpoint_format!r}.')
        self.format = checkpoint_format
        self._call = call
        self._shards: LocalShards | None = None  # from `begin` until the sharded save that follows it
        self._background: BackgroundSaver | None = None  # exists on every rank or on none

    @property
    def is_sharded(self) -> bool:
        """The parent of spawned ranks has a full module and no process group, so it saves in the full format."""
        return self.format == "sharded" and dist.is_initialized() and not is_fake_backend()

    # Checks at set-up, since the first save may be hours away

    def check_torch(self) -> None:
        if self.format == "sharded":
            writer.check_torch()

    def require_shared(self, folders: Sequence[str], run: RunState) -> None:
        """Raise unless every rank sees what rank 0 writes in its `folders`."""
        for folder in _from_rank_0(folders, run):
            stamp = _from_rank_0(writer.new_stamp(), run)
            problem = f"Checkpoints cannot be saved in {folder}"
            try:
                with _together(problem, run):
                    if run.mesh.rank == 0:
                        writer.write_marker(StoragePath(folder), stamp)
                with _together(problem, run):
                    writer.require_marker(StoragePath(folder), stamp)
            finally:
                if run.mesh.rank == 0:
                    writer.remove_marker(StoragePath(folder), stamp)

    # The checkpoint's dict

    def begin(self, run: RunState) -> None:
        self._shards = LocalShards(run.mesh) if self.is_sharded else None

    def model_state(
        self, module: nn.Module, run: RunState, is_synchronized: bool, key: str = "", select: Selection | None = None
    ) -> dict[str, Any]:
        """Return the model's state dict: full tensors on rank 0, or for the sharded format placeholders on every rank.

        `is_synchronized` promises that replicated parameters are equal on all ranks, so any rank may write them.
        `key` tells the models of one checkpoint apart. Entries that `select` rejects may be left out.
        """
        if self._shards is None:
            return gather_state_dict(module, run.mesh.rank == 0, run.is_running, self._call, select=select)
        return self._shards.state_dict(module, is_synchronized, key)

    def optimizer_state(self, optimizer: ShardedOptimizer, run: RunState) -> dict[str, Any]:
        optimizer._shards.comm.barrier(self._call, _ON_EVERY_RANK, patient=run.is_running)
        if self._shards is not None:
            return self._shards.optimizer_state(optimizer)
        return gather_optimizer_state(optimizer, run.mesh.rank == 0, optimizer._shards.offload.copy_for_saving)

    # The full format

    def save_full(self, checkpoint: dict[str, Any], path: str | Path, run: RunState, may_defer: bool) -> None:
        """Rank 0 writes one file. With `may_defer`, it does so in the background."""
        background = self._background_for(path, may_defer)
        if run.mesh.rank > 0:
            return
        target = StoragePath(path)
        self._wait_for_earlier_saves(background, target, run)
        if background is None:
            storage.save_file(checkpoint, target)
        else:
            background.submit(target.url, partial(storage.save_file, snapshot(checkpoint), target), is_save=True)

    @contextmanager
    def reporting_failure(self, path: str | Path, run: RunState) -> Iterator[None]:
        """If a full save in this block fails, tell the other ranks, which are waiting in `confirm`."""
        try:
            yield
        except Exception as error:
            failure = f"{path} could not be saved: {describe_error(error)}"
            if run.can_communicate:
                first_failure(failure, run.device)
            if isinstance(error, SetupError):
                raise SetupError(f"{failure}.") from error
            raise

    def confirm(self, run: RunState, own_failure: str | None = None) -> None:
        """The barrier after a save. It raises on every rank if the save has failed on any."""
        if failure := first_failure(own_failure, run.device):
            raise SetupError(f"{failure}. {_UNCHANGED}")

    # The sharded format

    def save_sharded(self, checkpoint: dict[str, Any], filepath: str | Path, run: RunState, may_defer: bool) -> None:
        """Rank 0 plans, every rank writes, and rank 0 commits. With `may_defer`, the last two run in the background."""
        shards = self._shards or LocalShards(run.mesh)
        self._shards = None
        path = _from_rank_0(os.fspath(filepath), run)  # a name with a metric in it may differ between ranks
        background = self._background_for(path, may_defer)
        together = partial(_together, f"{path} could not be saved", run, f" {_UNCHANGED}")
        coordinator: Coordinator | None = None
        try:
            with together():
                target = StoragePath(path)
                self._wait_for_earlier_saves(background, target, run)
                coordinator = Coordinator(checkpoint, shards, target) if run.mesh.rank == 0 else None
            plan: SavePlan = _from_rank_0(coordinator and coordinator.plan, run)
            with together():
                outline = None if coordinator is None else coordinator.outline
                own = Writer(plan, shards, run.mesh.rank, outline, takes_snapshot=background is not None)
            if background is not None:
                seconds = _private_torch.group_timeout(run.mesh.group, run.device).total_seconds()
                work = partial(background.write_and_commit, own, coordinator, plan.stamp, run.mesh.world_size, seconds)
                background.submit(target.url, work, is_save=True)
                return
            with together():
                own.write()
            with together():
                if coordinator is not None:
                    coordinator.commit(run.mesh.world_size)
        except Exception:
            if coordinator is not None:
                coordinator.abandon()
            raise

    # Both formats

    def remove(self, path: str | Path) -> None:
        """Remove a checkpoint, on rank 0. It is queued behind background saves, one of which may be its replacement."""
        target = StoragePath(path)
        if self._background is None:
            storage.remove(target)
        else:
            self._background.submit(target.url, partial(storage.remove, target), is_save=False)

    def finish(self, run: RunState) -> None:
        """Wait for the background saves. After an exception it neither communicates nor raises."""
        self._shards = None
        background = self._background
        self._background = None
        if background is None:
            return
        failure = background.finish(run_has_failed=run.is_interrupted)
        if run.can_communicate:
            self.confirm(run, failure)
        elif failure:
            logging.getLogger(__name__).error(failure)

    def _background_for(self, path: str | Path, may_defer: bool) -> BackgroundSaver | None:
        """Return the background saver, or None if the checkpoint must be complete when the save returns."""
        is_requeue = Path(path).name.startswith("hpc_ckpt_")  # SLURM ends the job right after this save
        if is_requeue or not may_defer:
            return None
        self._background = self._background or BackgroundSaver()
        return self._background

    def _wait_for_earlier_saves(self, background: BackgroundSaver | None, target: StoragePath, run: RunState) -> None:
        """Wait for the background saves that this save must follow, and raise if one has failed."""
        if background is not None:
            background.make_room(target.url)
        if self._background is None or (background is not None and background.failure is None):
            return
        if failure := self._background.finish():
            if run.is_running:
                raise SetupError(f"before it, {failure}")
            logging.getLogger(__name__).error(failure)  # after an exception, this save is the last chance


def _together(problem: str, run: RunState, note: str = "") -> AbstractContextManager[None]:
    return fail_together(lambda error: f"{problem}: {describe_error(error)}.{note}", run.device)


def _from_rank_0(value: Any, run: RunState) -> Any:
    values = [value]
    dist.broadcast_object_list(values, 0, run.mesh.group, run.device)
    return values[0]
