"""Checkpoints that are DDP's, and that fail on every rank or on none."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_zero.comm.agreement import first_failure
from lightning_zero.core.optimizer import ShardedOptimizer, restored_on_error, whole_state_dict
from lightning_zero.errors import RanksAbsentError, SetupError
from lightning_zero.strategies import _private_lightning
from lightning_zero.strategies.base import StrategyBase

_ON_EVERY_RANK = "Call it on every rank, as DDP needs too: only rank 0 writes."


class CheckpointHooks(StrategyBase):
    _restoring = False  # the Trainer is loading, so every rank is
    _weights_before_load: list[tuple[Tensor, Tensor]] | None = None

    # Saving

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        optimizer = _private_lightning.real_optimizer(optimizer)
        if not isinstance(optimizer, ShardedOptimizer):
            return super().optimizer_state(optimizer)
        running = self._trainer is not None and self._trainer.state.status == "running"
        try:
            optimizer._shards.channel.roll_call("`trainer.save_checkpoint()`", _ON_EVERY_RANK, patient=running)
        except RanksAbsentError:
            if not self._interrupted:
                raise
            warnings.warn("Only some ranks raised, so this checkpoint has no optimizer state.", stacklevel=1)
            return {}
        return whole_state_dict(optimizer, keep=self.is_global_zero)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        try:
            with self._replaced_when_whole(filepath) as path:
                super().save_checkpoint(checkpoint, path, storage_options)
        except Exception as error:
            if self._can_agree:  # the others are at the barrier
                first_failure(f"{filepath} could not be saved: {error!r}", self.root_device)
            raise

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if args != (_private_lightning.SAVE_BARRIER,) or not self._can_agree:
            super().barrier(*args, **kwargs)
        elif failure := first_failure(None, self.root_device):
            raise self._misconfiguration(f"{failure}. An earlier file of that name is unchanged.")

    @contextmanager
    def _replaced_when_whole(self, filepath: str | Path) -> Iterator[str | Path]:
        """Lightning writes a local file in the temporary folder and moves it, which may be a copy that fails midway."""
        is_stock = type(self.checkpoint_io).__name__ == "TorchCheckpointIO"
        if not (self.is_global_zero and is_stock) or "://" in str(filepath):
            yield filepath
            return
        target = Path(filepath).expanduser()
        partial = target.with_name(f".{target.name}.{os.getpid()}.part")
        try:
            yield partial
            partial.replace(target)
        finally:
            if partial.exists():
                partial.unlink()

    # Loading

    def load_checkpoint(self, checkpoint_path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._restoring = self._trainer is not None and self._trainer.ckpt_path == checkpoint_path
        with self._failing_together(f"{checkpoint_path} could not be read", "Give every rank a whole checkpoint."):
            checkpoint = super().load_checkpoint(checkpoint_path, *args, **kwargs)
            if self._restoring and not (isinstance(checkpoint, Mapping) and "state_dict" in checkpoint):
                raise SetupError("it is not a Lightning checkpoint, since it has no `state_dict`.")
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module = self.lightning_module
        assert module is not None
        # torch copies what fits before it reports what doesn't, and the optimizer's turn comes later still.
        tensors = [tensor for tensor in (*module.parameters(), *module.buffers()) if _has_values(tensor)]
        self._weights_before_load = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
        way_out = "Build the model that saved it, or set `strict_loading = False` to allow missing keys."
        with self._failing_together("The checkpoint does not fit the model", way_out):
            super().load_model_state_dict(checkpoint, strict)
        if not (self._restoring and self._trainer.state.fn == "fit"):
            self._end_load()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        way_out = "To start from its weights alone, use `load_from_checkpoint` instead of `ckpt_path`."
        with ExitStack() as undo, self._failing_together("The checkpoint does not fit the optimizers", way_out):
            for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
                if not state and isinstance(optimizer, ShardedOptimizer):
                    raise SetupError("it has no optimizer state.")
                undo.enter_context(restored_on_error(optimizer))
            super().load_optimizer_state_dict(checkpoint)
        self._end_load()

    def on_exception(self, exception: BaseException) -> None:
        self._undo_load()
        super().on_exception(exception)

    @contextmanager
    def _failing_together(self, problem: str, way_out: str) -> Iterator[None]:
        cause: Exception | None = None
        try:
            yield
        except Exception as error:
            cause = error
        detail = str(cause) if isinstance(cause, SetupError) else f"{type(cause).__name__}: {cause}"
        failure = None if cause is None else f"{problem}: {detail}\n{way_out}"
        if self._restoring and self._can_agree:
            failure = first_failure(failure, self.root_device)
        if failure:
            self._undo_load()
            raise cause if isinstance(cause, FileNotFoundError) else self._misconfiguration(failure) from cause

    def _undo_load(self) -> None:
        for tensor, before in self._weights_before_load or ():
            if tensor.shape == before.shape:
                tensor.data.copy_(before)
        self._end_load()

    def _end_load(self) -> None:
        self._restoring, self._weights_before_load = False, None

    @property
    def _interrupted(self) -> bool:
        return self._trainer is not None and self._trainer.interrupted

    @property
    def _can_agree(self) -> bool:
        """After an exception the other ranks may be anywhere."""
        return dist.is_initialized() and not self._interrupted


def _has_values(tensor: Tensor) -> bool:
    return not (is_lazy(tensor) or tensor.is_meta)
