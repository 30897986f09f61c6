"""Saves and loads the user's dict of models, optimizers and other values. The checkpoint is that of Fabric's DDP."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_zero.api import unwrapped
from lightning_zero.checkpoint import user_state
from lightning_zero.checkpoint.format import KeyPath, rebuilt
from lightning_zero.checkpoint.load import Loader
from lightning_zero.checkpoint.reader import LazyKeys
from lightning_zero.checkpoint.save import RunState, Saver
from lightning_zero.comm.sync.consensus import fail_together
from lightning_zero.core import slice_guard
from lightning_zero.core.engine import engines
from lightning_zero.core.lazy_tensor import unmapped
from lightning_zero.core.model_parallel import full_copy, model_parallels_of, split_parameters
from lightning_zero.core.optim.optimizer import ShardedOptimizer
from lightning_zero.core.params.full_params import Selection
from lightning_zero.core.params.overlap import wait_for_gathers
from lightning_zero.core.params.sharded import sharded_parameters_of
from lightning_zero.core.replicas import require_same
from lightning_zero.core.sharded_param import is_sharded

State = dict[str, Any]
Read = Callable[[], State]


# Saving


def collect(
    state: State, filters: Mapping[str, Selection], saver: Saver, run: RunState, own_state: Callable[[Optimizer], State]
) -> State:
    """Return the checkpoint's dict, which is complete on rank 0. Every rank calls it.

    `own_state` returns the state dict of an optimizer that we have not sharded.
    """
    require_same(
        [(f"`{key}`", f"({key!r}, {type(value).__name__})") for key, value in state.items() if _is_distributed(value)],
        run.mesh,
        run.device,
        "The ranks pass different models or optimizers to `fabric.save()`",
        "Each holds a part of them, so give all ranks the same ones, in the same order.",
    )
    wait_for_gathers()
    saver.begin(run)
    checkpoint = {}
    others = {}
    for key, value in state.items():
        if isinstance(value, nn.Module):
            module = unwrapped(value) if unwrapped(value) in engines else _as_saved(value)
            checkpoint[key] = saver.model_state(module, run, module in engines, repr(key), filters.get(key))
        elif isinstance(value, ShardedOptimizer):
            checkpoint[key] = saver.optimizer_state(value, run)
        elif isinstance(value, Optimizer):
            checkpoint[key] = own_state(value)
        else:
            checkpoint[key] = others[key] = value.state_dict() if _is_stateful(value) else value
    checkpoint |= (others := _in_full(others))
    for model in (value for value in state.values() if isinstance(value, nn.Module) and split_parameters(value)):
        user_state.refuse_local_slices({"state": others}, model, run.device)
    with fail_together(lambda error: f"A filter of `fabric.save()` raised {error!r}.", run.device):
        return _filtered(checkpoint, filters) if run.mesh.rank == 0 else {}


def _is_distributed(value: object) -> bool:
    if isinstance(value, nn.Module):
        return bool(unwrapped(value) in engines or split_parameters(value) or sharded_parameters_of(value.parameters()))
    return isinstance(value, ShardedOptimizer)


def _as_saved(module: nn.Module) -> nn.Module:
    """A compiled module that was not set up keeps its prefix, as under DDP. A copy of our wrapper does not."""
    return module if type(module).__name__ == "OptimizedModule" else unwrapped(module)


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


@slice_guard.suspended()
def _in_full(values: State) -> State:
    """Gather what is sharded inside the user's own values, which rank 0 alone will pickle."""
    full: dict[int, Any] = {}

    def replace(node: Any, _: KeyPath) -> Any:
        if isinstance(node, ShardedOptimizer):
            return copy.deepcopy(node)
        if isinstance(node, nn.Parameter) and (is_sharded(node) or model_parallels_of([node])):
            return full[id(node)] if id(node) in full else full.setdefault(id(node), full_copy(node))
        return node

    return rebuilt(user_state.with_full_modules(values), replace)


def _filtered(checkpoint: State, filters: Mapping[str, Selection]) -> State:
    """As in Fabric, a key is left out if its filter keeps nothing."""
    result = {}
    for key, value in checkpoint.items():
        if key not in filters or not isinstance(value, dict):
            result[key] = value
        elif kept := {name: each for name, each in value.items() if filters[key](name, each)}:
            result[key] = kept
    return result


# Loading


def load(
    path: str | Path,
    state: State | nn.Module | Optimizer | None,
    strict: bool,
    weights_only: bool | None,
    run: RunState,
    is_torch_file: bool,
    read_otherwise: Read,
) -> State:
    """Restore `state` in place, and return the rest of the checkpoint. A rank reads only the shards that it keeps."""
    torch.cuda.empty_cache()
    is_raw = isinstance(state, nn.Module | Optimizer)
    targets: State = {"": state} if is_raw else state or {}  # type: ignore[assignment]
    # `load_raw` has no barrier, and programs call it on rank 0 alone before they set the model up.
    run = run._replace(is_collective=not is_raw)
    lazy: LazyKeys = is_raw or [key for key, value in targets.items() if isinstance(value, nn.Module | Optimizer)]
    loader = Loader(shards_model=False)
    loader.is_restoring = True
    checkpoint = loader.read(path, weights_only, run, is_torch_file, read_otherwise, lazy)
    if is_raw:
        checkpoint = {"": checkpoint}
    try:
        _restore(targets, checkpoint, strict, loader, run)
    finally:
        loader.end()
    loader.release()
    return checkpoint


def _restore(state: State, checkpoint: State, strict: bool, loader: Loader, run: RunState) -> None:
    """Take the entries for `state` out of the checkpoint."""
    missing = [key for key in state if strict and key not in checkpoint]
    found = {key: value for key, value in state.items() if key in checkpoint}
    modules = [value for value in found.values() if isinstance(value, nn.Module)]
    optimizers = [value for value in found.values() if isinstance(value, Optimizer)]
    values = {}
    try:
        with loader.restoring(modules, optimizers, run):
            if missing:
                raise _MissingKeyError(f"The requested state contains a key {missing[0]!r} that the checkpoint lacks.")
            # Models and optimizers go first, since only their loads can be undone.
            for key in sorted(found, key=lambda key: not isinstance(found[key], nn.Module | Optimizer)):
                if _is_stateful(found[key]):
                    _load_into(found[key], checkpoint.pop(key), strict)
                else:
                    values[key] = checkpoint.pop(key)
    except RuntimeError as error:
        if isinstance(error.__cause__, _MissingKeyError):  # as under DDP, where users catch it
            raise KeyError(f"{error.__cause__} To disable strict loading, set `strict=False`.") from None
        raise
    state.update(values)


class _MissingKeyError(LookupError):
    pass


def _load_into(target: Any, saved: Any, strict: bool) -> None:
    if isinstance(target, nn.Module):
        module = unwrapped(target) if unwrapped(target) in engines else _as_saved(target)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*to a meta parameter")  # it keeps them until it is set up
            module.load_state_dict(saved, strict=strict)
    elif isinstance(target, Optimizer) and not isinstance(target, ShardedOptimizer):
        target.load_state_dict(unmapped(saved))
    else:
        target.load_state_dict(saved)
