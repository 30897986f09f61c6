"""Checkpoints that are DDP's, and that fail on every rank or on none."""

from __future__ import annotations

import os
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_zero.comm.agreement import first_failure
from lightning_zero.core.loading import restored_on_error
from lightning_zero.core.mapped import unmapped
from lightning_zero.core.optimizer import ShardedOptimizer, whole_state_dict
from lightning_zero.core.units import whole
from lightning_zero.core.units.initialize import check_weights, has_meta_tensors
from lightning_zero.errors import RanksAbsentError, SetupError
from lightning_zero.strategies import _private_lightning
from lightning_zero.strategies.base import StrategyBase

_ON_EVERY_RANK = "Call it on every rank, as DDP needs too: only rank 0 writes."


class CheckpointHooks(StrategyBase):
    _restoring = False  # the Trainer is loading, so every rank is
    _weights_before_load: list[tuple[Tensor, Tensor]] | None = None

    _weights_to_load: Mapping[str, Any] | None = None

    # Saving

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return whole.whole_state_dict(self.lightning_module, keep=self.is_global_zero, patient=self._running)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        optimizer = _private_lightning.real_optimizer(optimizer)
        if not isinstance(optimizer, ShardedOptimizer):
            return super().optimizer_state(optimizer)
        try:
            optimizer._shards.channel.roll_call("`trainer.save_checkpoint()`", _ON_EVERY_RANK, patient=self._running)
        except RanksAbsentError:
            if not self._interrupted:
                raise
            warnings.warn("Only some ranks raised, so this checkpoint has no optimizer state.", stacklevel=1)
            return {}
        return whole_state_dict(optimizer, keep=self.is_global_zero)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        try:
            with self._replaced_when_whole(filepath) as path:
                if path is not filepath and self._settings.stage == 3 and storage_options is None:
                    Path(path).parent.mkdir(parents=True, exist_ok=True)
                    torch.save(checkpoint, path)  # Lightning would first build the whole file in memory
                else:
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
        if not (self.is_global_zero and self._is_plain_file(filepath)):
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

    def _is_plain_file(self, path: str | Path) -> bool:
        return type(self.checkpoint_io).__name__ == "TorchCheckpointIO" and "://" not in str(path)

    # Loading

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        self._restoring = self._trainer is not None and self._trainer.ckpt_path == checkpoint_path
        with self._failing_together(f"{checkpoint_path} could not be read", "Give every rank a whole checkpoint."):
            if self._restoring and self._is_plain_file(checkpoint_path) and zipfile.is_zipfile(checkpoint_path):
                checkpoint = torch.load(checkpoint_path, "cpu", weights_only=weights_only, mmap=True)
            else:
                checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
            if self._restoring and not (isinstance(checkpoint, Mapping) and "state_dict" in checkpoint):
                raise SetupError("it is not a Lightning checkpoint, since it has no `state_dict`.")
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module = self.lightning_module
        assert module is not None
        # torch copies what fits before it reports what doesn't, and the optimizer's turn comes later still.
        self._weights_before_load = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in _values_of(module)]
        way_out = "Build the model that saved it, or set `strict_loading = False` to allow missing keys."
        with self._failing_together("The checkpoint does not fit the model", way_out):
            if (self._settings.stage == 3 or self._may_split()) and has_meta_tensors(module):
                check_weights(module, checkpoint["state_dict"], strict)
                self._weights_to_load = checkpoint["state_dict"]  # once there are shards to load them into
            else:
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
            states = zip(self.optimizers, checkpoint["optimizer_states"], strict=False)
            own = [state if isinstance(each, ShardedOptimizer) else unmapped(state) for each, state in states]
            super().load_optimizer_state_dict({**checkpoint, "optimizer_states": own})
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
    def _can_agree(self) -> bool:
        """After an exception the other ranks may be anywhere."""
        return dist.is_initialized() and not self._interrupted


def _values_of(module: nn.Module) -> Iterator[Tensor]:
    """The tensors in which this rank holds the module's values."""
    keepers = [access.keeper for access in whole.providers_of(module.parameters())]
    for keeper in keepers:
        keeper.sweep()
        yield from (chunk.flat for unit in keeper.units for chunk in unit.chunks)
    for tensor in (*module.parameters(), *module.buffers()):
        if not (is_lazy(tensor) or tensor.is_meta or any(keeper.keeps(tensor) for keeper in keepers)):
            yield tensor
