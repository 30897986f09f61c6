"""Detects whether the user's code can see gradients, which decides what `p.grad` must support."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from lightning_zero import _private_torch
from lightning_zero.core.grads.plan import GradientAccess
from lightning_zero.core.settings import Settings
from lightning_zero.planning.rollback import names_in

_GRADIENT_HOOKS = frozenset(
    {
        "backward",
        "on_after_backward",
        "on_before_optimizer_step",
        "configure_gradient_clipping",
        "clip_gradients",
        "optimizer_step",
        "on_before_zero_grad",
        "optimizer_zero_grad",
    }
)
_GRADIENT_NAMES = frozenset({"grad", "grad_norm", "clip_grad_norm_", "get_total_norm"})
_LIGHTNING = frozenset({"pytorch_lightning", "lightning_fabric", "lightning"})


def gradient_access(module: Any, trainer: Any, settings: Settings) -> GradientAccess:
    is_visible = find_gradient_reader(module, trainer) is not None
    clips = trainer is not None and bool(trainer.gradient_clip_val) and trainer.gradient_clip_algorithm != "value"
    full = settings.stage == 1 and is_visible if settings.full_gradients is None else settings.full_gradients
    return GradientAccess(full, norms=is_visible or clips)


def find_gradient_reader(module: Any, trainer: Any) -> str | None:
    """Describe, for the log, the first place where user code can see gradients. Return None if there is none."""
    if not module.automatic_optimization:
        return "manual optimization"
    if any(map(_private_torch.has_accumulation_hooks, module.parameters())):
        return "a hook on accumulated gradients"
    owners = [module] if trainer is None else [module, *trainer.callbacks, trainer.precision_plugin, trainer.strategy]
    for owner in owners:
        for name, function in _user_methods(owner):
            if name in _GRADIENT_HOOKS or (name.startswith("on_") and _mentions_gradients(function)):
                return f"`{type(owner).__name__}.{name}`"
    return None


def _user_methods(owner: Any) -> Iterator[tuple[str, Any]]:
    for name in dir(type(owner)):
        if name in _GRADIENT_HOOKS or name.startswith("on_"):
            function = inspect.getattr_static(owner, name)
            package = str(getattr(function, "__module__", "")).partition(".")[0]
            if package not in _LIGHTNING and package != "lightning_zero":
                yield name, function


def _mentions_gradients(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return isinstance(code, CodeType) and not _GRADIENT_NAMES.isdisjoint(names_in(code))
