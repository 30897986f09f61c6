"""The private torch APIs that only this package needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_zero._private_torch import innermost_saved_tensor_hooks
from lightning_zero.compatibility import Feature

ACTIVATIONS = Feature("Activation checkpointing, activation offload or the chunked loss")

ACTIVATIONS.needs("torch:_C._autograd._saved_tensors_hooks_is_enabled")
ACTIVATIONS.needs("torch:_C._autograd._top_saved_tensors_default_hooks")
_push_hooks = ACTIVATIONS.needs("torch:_C._autograd._push_saved_tensors_default_hooks")
_pop_hooks = ACTIVATIONS.needs("torch:_C._autograd._pop_saved_tensors_default_hooks")
backward_retains_graph = ACTIVATIONS.needs("torch:_C._autograd._get_current_graph_task_keep_graph")
_storage_from_weak = ACTIVATIONS.needs("torch:UntypedStorage._new_with_weak_ptr")

_TABLE_NAMES = "_parameters", "_buffers", "_forward_pre_hooks", "_forward_hooks"
PARAMETERS, BUFFERS, PRE_HOOKS, POST_HOOKS = _TABLE_NAMES
MODULE_INTERNALS = frozenset(vars(nn.Module()))
# The tables of a module that decide what its forward pass computes, apart from its buffers.
FORWARD_TABLES = (PARAMETERS, *(name for name in MODULE_INTERNALS if "forward" in name))


def check(module: nn.Module) -> None:
    ACTIVATIONS.check()
    for name in _TABLE_NAMES:
        ACTIVATIONS.attribute(module, name, "torch")


def class_of(value: object) -> type:
    """A fake tensor counts as the ordinary one that it stands for, so that a traced step takes the real one's paths."""
    if type(value).__name__ != "FakeTensor":
        return type(value)
    return nn.Parameter if isinstance(value, nn.Parameter) else torch.Tensor


def hook_table(module: nn.Module, name: str) -> dict[int, Callable[..., Any]]:
    return vars(module)[name]


@contextmanager
def without_innermost_hooks() -> Iterator[None]:
    """Hand saved tensors to the hooks that enclose the innermost ones."""
    hooks = innermost_saved_tensor_hooks()
    if hooks is not None:
        _pop_hooks()
    try:
        yield
    finally:
        if hooks is not None:
            _push_hooks(*hooks)


class WeakStorage:
    """A weak reference to a storage. No other storage gets the same `storage_id` while it exists."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.reference = StorageWeakRef(storage)

    def get(self) -> torch.UntypedStorage | None:
        return _storage_from_weak(self.reference.cdata)
