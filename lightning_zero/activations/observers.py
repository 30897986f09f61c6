"""Finds the forward hooks inside a block that only look on, so that a recomputation can leave them out.

Such a hook, an *observer*, usually collects outputs for a loss or a log, and would collect each of them twice. Any
other hook is part of the computation, and must run again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.activations._private_torch import POST_HOOKS, PRE_HOOKS, hook_table
from lightning_zero.activations.context import RandomState
from lightning_zero.activations.saved import version_of


@dataclass
class ForeignHook:
    """A hook of the user's, and what it did during one call of the block."""

    module: nn.Module
    table: str
    key: int
    function: Callable[..., Any]
    has_effect: bool = False
    has_result: bool = False
    saved: list[int] = field(default_factory=list)  # the places of the tensors that autograd saved for it


def is_ours(hook: object) -> bool:
    return type(hook).__module__.startswith("lightning_zero.")


class HookWatch:
    """Watches the hooks of the modules inside a block for one call. `saved` grows with each tensor that is saved."""

    def __init__(self, modules: list[nn.Module], saved: Sized, device: torch.device) -> None:
        self._modules = modules
        self._saved = saved
        self._device = device
        self._hooks = [
            ForeignHook(module, table, key, function)
            for module in modules[1:]  # the block's own hooks run outside its `forward`
            for table in (PRE_HOOKS, POST_HOOKS)
            for key, function in hook_table(module, table).items()
            if not is_ours(function)
        ]
        if self._hooks and any(map(_private_torch.compiled_attribute, modules[1:])):
            self._hooks = []  # a graph that holds hooks would be compiled anew without them

    @contextmanager
    def watching(self) -> Iterator[None]:
        for hook in self._hooks:
            hook_table(hook.module, hook.table)[hook.key] = partial(self._run, hook)
        try:
            yield
        finally:
            for hook in self._hooks:
                if hook.key in (table := hook_table(hook.module, hook.table)):
                    table[hook.key] = hook.function

    def observers(self) -> list[ForeignHook]:
        """There are none if any hook has returned a value, since it may have used what another one collected."""
        has_result = any(hook.has_result for hook in self._hooks)
        return [] if has_result else [hook for hook in self._hooks if not hook.has_effect]

    def _run(self, hook: ForeignHook, module: nn.Module, *values: Any) -> Any:
        first = len(self._saved)
        random_state = RandomState(self._device)
        before, alive = self._fingerprint(values)
        result = hook.function(module, *values)
        hook.saved += range(first, len(self._saved))
        hook.has_result |= result is not None
        hook.has_effect |= self._fingerprint(values)[0] != before or random_state.has_advanced()
        del alive
        return result

    def _fingerprint(self, values: Any) -> tuple[list[int], list[Any]]:
        """Describe what a hook could change. Also return those objects, whose ids are unique only while they live."""
        state = [value for each in self._modules for value in vars(each).values()]
        state += [item for value in state if type(value) is dict for item in value.values()]
        state += _private_torch.flatten(values)
        lengths = [len(value) for value in state if type(value) is list]
        versions = [version_of(value) for value in state if isinstance(value, Tensor)]
        return [*map(id, state), *lengths, *versions], state
