"""Finds the modules whose experts can be split over ranks.

Such a module has an integer `num_experts`, and all its parameters are stacked by expert along their first dimension. It
is called as `experts(hidden, index, weights)`, with shapes (tokens, width), (tokens, k) and (tokens, k). For each
token, it returns the sum of its k experts' outputs times their weights.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator

from torch import nn

from lightning_zero.core.placement import full_shape_of
from lightning_zero.errors import SetupError

_CONTRACT = (
    "Use `lightning_zero.moe.MoE`, a Hugging Face mixture of experts, or a module that has `num_experts`, stacks all "
    "its parameters by expert along dimension 0, and is called as `experts(hidden, index, weights)`. For a dense "
    'model, use "zero2".'
)


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    found = {name: module for name, module in _candidates(model) if _breach(module) is None}
    if not found:
        raise SetupError(" ".join(["The model has no experts that can be spread.", *near_misses(model)[:1], _CONTRACT]))
    return found


def near_misses(model: nn.Module) -> list[str]:
    """Return, for each class of module that looks like experts but cannot be split, the reason why."""
    reasons: dict[type, str] = {}
    for name, module in _candidates(model):
        if breach := _breach(module):
            reasons.setdefault(type(module), f"`{name}` ({type(module).__name__}) {breach}.")
    return list(reasons.values())


def expert_count(experts: nn.Module) -> int:
    """Return the module's number of experts on all ranks together, even after it has been split."""
    return full_shape_of(next(experts.parameters()))[0]


def sizes_that_work(model: nn.Module, data_size: int) -> list[int]:
    common = math.gcd(data_size, *map(expert_count, find_experts(model).values()))
    return [size for size in range(1, common + 1) if common % size == 0]


def _candidates(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that look like experts.

    That excludes a router, which has no stack of matrices, and the block around the experts, which has none of its own.
    """
    for name, module in model.named_modules():
        stacks = any(parameter.ndim >= 3 for parameter in module.parameters(recurse=False))
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict) and next(module.parameters(), None) is not None
        if (stacks and hasattr(module, "num_experts")) or (name.endswith("experts") and (stacks or is_list)):
            yield name, module


def _breach(module: nn.Module) -> str | None:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return "has a module for each expert, and no stacked parameters"
    count = getattr(module, "num_experts", None)
    if type(count) is not int:
        return "has no integer `num_experts`"
    for name, parameter in module.named_parameters():
        if parameter.shape[:1] != (count,):
            return f"has {count} experts, and `{name}` of shape {tuple(parameter.shape)} is not stacked by expert"
    for name, buffer in module.named_buffers():
        if count > 1 and buffer.shape[:1] == (count,):
            return f"has a buffer that is stacked by expert, `{name}`; make it a frozen parameter"
    arguments = list(inspect.signature(type(module).forward).parameters.values())[1:]
    named = [each.name for each in arguments if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return None if len(named) == 3 else f"takes ({', '.join(named)}), and not (hidden, index, weights)"
