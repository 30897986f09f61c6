"""Loads of either format, which fail on every rank or on none. A failed load leaves the state as it was."""

from __future__ import annotations

import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_zero.checkpoint.borrowed import CAN_MAP, BorrowedTensors
from lightning_zero.checkpoint.reader import LazyKeys, ShardedCheckpoint
from lightning_zero.checkpoint.save import RunState
from lightning_zero.checkpoint.storage import StoragePath
from lightning_zero.comm.sync.consensus import fail_together
from lightning_zero.core import slice_guard
from lightning_zero.core.deferred import deferred_backup, deferring_copies, stays_in_file
from lightning_zero.core.lazy_tensor import unmapped
from lightning_zero.core.offload.stores import host_copy
from lightning_zero.core.optim.optimizer import ShardedOptimizer, check_version, restored_on_error
from lightning_zero.core.params.init import check_weights, has_meta_tensors
from lightning_zero.core.params.sharded import sharded_parameters_of
from lightning_zero.core.quantized import SkipEqualCodes, is_quantized
from lightning_zero.errors import SetupError

Checkpoint = Mapping[str, Any]

_WHOLE_CHECKPOINT = "Give every rank a whole checkpoint."


class Loader:
    """Loads a checkpoint in steps: `read`, `load_model`, `load_optimizers` if it resumes training, and `end`.

    For a dict with the user's own keys, as in Fabric, `restoring` takes the place of the two in the middle. `release`
    follows once the caller has dropped the checkpoint's dict.

    Args:
        shards_model: The model will be sharded or split, so a rank keeps only some of each weight.

    Attributes:
        is_restoring: The run itself is loading, so all ranks take part. A user's own call may come from one rank alone.
    """

    def __init__(self, shards_model: bool) -> None:
        self.is_restoring = False
        self._shards_model = shards_model
        self._backup: list[tuple[Tensor, Tensor]] = []  # each tensor of the model, and its values before the load
        self._deferred_weights: Checkpoint | None = None
        self._borrowed = BorrowedTensors()
        self._sharded: ShardedCheckpoint | None = None

    def read(
        self,
        path: str | Path,
        weights_only: bool | None,
        run: RunState,
        is_torch_file: bool,
        read_otherwise: Callable[[], dict[str, Any]],
        lazy: LazyKeys | None = None,
    ) -> dict[str, Any]:
        """Open a checkpoint. `is_torch_file` is False if the user's own plugin has written it.

        `lazy` has the keys of the models and optimizers to restore, unless the checkpoint is a Trainer's.
        """
        self._sharded = None
        with self._together(f"{path} could not be read", _WHOLE_CHECKPOINT, run):
            checkpoint = self._read_lazily(path, weights_only, lazy) if is_torch_file else None
            if checkpoint is None:
                checkpoint = read_otherwise()
            if self.is_restoring and lazy is None:
                _check_contents(checkpoint)
        return checkpoint

    def _read_lazily(self, path: str | Path, weights_only: bool | None, lazy: LazyKeys | None) -> dict[str, Any] | None:
        """While restoring, tensors stay on the disk until it is known which shards this rank keeps."""
        if str(path).startswith(("http://", "https://")):
            return None
        source = StoragePath(path)
        if not self.is_restoring:
            return ShardedCheckpoint(source).load(weights_only) if source.is_directory() else None
        if source.is_directory():
            if lazy is None:
                lazy = ["optimizer_states", "state_dict"] if self._shards_model else ["optimizer_states"]
            self._sharded = ShardedCheckpoint(source, self._borrowed.lazy)
            return self._sharded.load(weights_only, lazy)
        if CAN_MAP and lazy != [] and source.is_local and zipfile.is_zipfile(source.path):
            return self._borrowed.load_mapped(source.path, weights_only)
        return None

    @slice_guard.suspended()
    def load_model(
        self, module: nn.Module, checkpoint: Checkpoint, strict: bool, run: RunState, load: Callable[[], None]
    ) -> None:
        """Call `load`. A model on the meta device has no memory yet, so its weights wait for `take_weights`."""
        # Keep a backup: torch copies what fits before it reports what does not, and the optimizers may fail later.
        self._backup = [
            (tensor, deferred_backup(tensor) if self._may_defer and stays_in_file(tensor) else host_copy(tensor))
            for tensor in _local_tensors(module)
            if not (self._may_defer and is_quantized(tensor))  # `SkipEqualCodes` adds those that change
        ]
        way_out = "Build the model that saved it, or set `strict_loading = False` to allow missing keys."
        with self._together("The checkpoint does not fit the model", way_out, run):
            if self._shards_model and has_meta_tensors(module):
                check_weights(module, checkpoint["state_dict"], strict)
                self._deferred_weights = checkpoint["state_dict"]
            else:
                before = {id(parameter): parameter for parameter in module.parameters()}
                codes = SkipEqualCodes(lambda weight: self._backup.append((weight, host_copy(weight))))
                with self._copying(), codes if self._may_defer else nullcontext():
                    load()
                if self._shards_model:
                    _detach_from_checkpoint([each for each in module.parameters() if id(each) not in before])

    def take_weights(self) -> Checkpoint | None:
        weights = self._deferred_weights
        self._deferred_weights = None
        return weights

    def load_optimizers(
        self, optimizers: Sequence[Optimizer], checkpoint: Checkpoint, run: RunState, load: Callable[[Checkpoint], None]
    ) -> None:
        way_out = "To start from its weights alone, use `load_from_checkpoint` instead of `ckpt_path`."
        with ExitStack() as undo, self._together("The checkpoint does not fit the optimizers", way_out, run):
            states = []
            for optimizer, state in zip(optimizers, checkpoint["optimizer_states"], strict=False):
                is_sharded = isinstance(optimizer, ShardedOptimizer)
                if is_sharded and not state:
                    raise SetupError("it has no optimizer state.")
                undo.enter_context(restored_on_error(optimizer))
                states.append(state if is_sharded else unmapped(state))
            load({**checkpoint, "optimizer_states": states})

    @contextmanager
    def restoring(self, modules: Sequence[nn.Module], optimizers: Sequence[Optimizer], run: RunState) -> Iterator[None]:
        """A context in which the caller loads these objects. If that fails, they get their earlier state back."""
        way_out = "Build what saved it in the same way, or pass `strict=False` to allow missing keys."
        with slice_guard.suspended(), ExitStack() as undo:
            self._backup = [(tensor, host_copy(tensor)) for module in modules for tensor in _local_tensors(module)]
            with self._together("The checkpoint does not fit", way_out, run):
                for optimizer in optimizers:
                    undo.enter_context(restored_on_error(optimizer))
                yield

    def end(self) -> None:
        self.is_restoring = False
        self._backup = []
        self._sharded = None

    def release(self) -> None:
        """Make the tensors that the user's code has kept independent of the checkpoint's files."""
        self._borrowed.release()

    def undo(self) -> None:
        """Put back the weights from before an unfinished load."""
        with self._copying(), torch.no_grad():
            for tensor, before in self._backup:
                if tensor.shape == before.shape:
                    tensor.data.copy_(before)
        self._borrowed = BorrowedTensors()  # the traceback holds the entire checkpoint, which must not be read for that
        self.end()

    def _copying(self) -> AbstractContextManager[None]:
        """Parameters that are still in their own file take other values in the same way: once they are sharded."""
        return deferring_copies(sources_may_change=False) if self._may_defer else nullcontext()

    @property
    def _may_defer(self) -> bool:
        return self._shards_model and self.is_restoring

    @contextmanager
    def _together(self, problem: str, way_out: str, run: RunState) -> Iterator[None]:
        def describe(error: Exception) -> str:
            if self._sharded is not None and self._sharded.failure:
                return f"{self._sharded.failure}\n{_WHOLE_CHECKPOINT}"
            detail = str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
            return f"{problem}: {detail}\n{way_out}"

        try:
            with fail_together(describe, run.device if self.is_restoring and run.can_communicate else None):
                yield
        except SetupError as error:
            self.undo()
            if isinstance(error.__cause__, FileNotFoundError):  # as under DDP, where users catch it
                raise error.__cause__ from None
            raise


def _check_contents(checkpoint: object) -> None:
    if not (isinstance(checkpoint, Mapping) and "state_dict" in checkpoint):
        raise SetupError("it is not a Lightning checkpoint, since it has no `state_dict`.")
    for saved in (checkpoint, *checkpoint.get("optimizer_states", ())):
        check_version(saved)


def _local_tensors(module: nn.Module) -> Iterator[Tensor]:
    """The tensors in which this rank holds the module's values."""
    owners = sharded_parameters_of(module.parameters())
    for owner in owners:
        owner.reshard()
        yield from (shard.flat for shard in owner.bucket_shards())
    for tensor in (*module.parameters(), *module.buffers()):
        if not (is_lazy(tensor) or tensor.is_meta) and all(owner.local_shard(tensor) is None for owner in owners):
            yield tensor


def _detach_from_checkpoint(assigned: list[nn.Parameter]) -> None:
    """Give memory of their own to parameters that a load with `assign=True` made, or stage 3 would take them for views.

    Those that share memory with each other were tied, and go on sharing it.
    """
    plain = [parameter for parameter in assigned if type(parameter) in (Tensor, nn.Parameter)]
    sharers = Counter(parameter.untyped_storage().data_ptr() for parameter in plain)
    for parameter in plain:
        parameter.__class__ = nn.Parameter  # torch leaves a `LazyTensor` unwrapped
        if sharers[parameter.untyped_storage().data_ptr()] == 1:
            parameter.data = parameter.data.clone()
