"""Loads of either format, which fail on every rank or on none, and then leave the state as it was."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_zero.checkpoint.reader import ShardedCheckpoint
from lightning_zero.checkpoint.storage import StoragePath
from lightning_zero.comm.sync.consensus import first_failure
from lightning_zero.core.lazy_tensor import unmapped
from lightning_zero.core.optim.optimizer import ShardedOptimizer, check_version, restored_on_error
from lightning_zero.core.params import full_params
from lightning_zero.core.params.init import check_weights, has_meta_tensors
from lightning_zero.errors import SetupError
from lightning_zero.strategies.checkpoint_saving import SaveHooks


class CheckpointHooks(SaveHooks):
    _restoring = False  # the Trainer is loading, so every rank is
    _weights_before_load: list[tuple[Tensor, Tensor]] | None = None

    _weights_to_load: Mapping[str, Any] | None = None

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        self._restoring = self._trainer is not None and self._trainer.ckpt_path == checkpoint_path
        if self._restoring:
            self._finish_saves()
        with self._failing_together(f"{checkpoint_path} could not be read", "Give every rank a whole checkpoint."):
            checkpoint = self._read(checkpoint_path, weights_only)
            if self._restoring:
                _check_contents(checkpoint)
        return checkpoint

    def _read(self, path: str | Path, weights_only: bool | None) -> dict[str, Any]:
        """For the Trainer, tensors stay on the disk until it is known which pieces this rank keeps."""
        if self._has_lightnings_io and not str(path).startswith(("http://", "https://")):
            place = StoragePath(path)
            if place.is_directory():
                keeps_all_weights = self._settings.stage < 3 and not self._may_split()
                lazy = ["optimizer_states"] if keeps_all_weights else ["optimizer_states", "state_dict"]
                return ShardedCheckpoint(place).load(weights_only, lazy if self._restoring else ())
            if self._restoring and place.is_local and zipfile.is_zipfile(place.path):
                return torch.load(place.path, "cpu", weights_only=weights_only, mmap=True)
        return super().load_checkpoint(path, weights_only)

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


def _check_contents(checkpoint: object) -> None:
    if not (isinstance(checkpoint, Mapping) and "state_dict" in checkpoint):
        raise SetupError("it is not a Lightning checkpoint, since it has no `state_dict`.")
    for saved in (checkpoint, *checkpoint.get("optimizer_states", ())):
        check_version(saved)


def _values_of(module: nn.Module) -> Iterator[Tensor]:
    """The tensors in which this rank holds the module's values."""
    managers = [access.manager for access in full_params.providers_of(module.parameters())]
    for manager in managers:
        manager.reshard()
        yield from (bucket_shard.flat for unit in manager.units for bucket_shard in unit.bucket_shards)
    for tensor in (*module.parameters(), *module.buffers()):
        if not (is_lazy(tensor) or tensor.is_meta or any(manager.manages(tensor) for manager in managers)):
            yield tensor
