"""Finds the plans that apply to a model, and the layers that they name."""

from __future__ import annotations

import difflib
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from lightning_zero.errors import SetupError
from lightning_zero.tensor.known_plans import hugging_face_classes, known_plan
from lightning_zero.tensor.styles import Style, check_plan, parse_style

Targets = Mapping[str, nn.Module | nn.Parameter]


class Author(Enum):
    USER = auto()
    LIGHTNING_ZERO = auto()
    HUGGING_FACE = auto()


class Rule(NamedTuple):
    name: str
    target: nn.Module | nn.Parameter
    style: Style
    author: Author


def find_rules(model: nn.Module, plan: Mapping[str, str] | None) -> list[Rule]:
    """The user's plan replaces that of any model that it reaches into. Other models keep their own."""
    check_plan(plan)
    targets = _targets(model, "")
    given = list(_user_rules(plan, targets, "`tensor_parallel_plan`", "")) if plan else []
    rules = {rule.name: rule for rule in given}
    replaced: list[str] = []
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        if (found := _own_plan(module)) is None or prefix.startswith(tuple(replaced)):
            continue
        if any(rule.name.startswith(prefix) for rule in given):
            replaced += [prefix] * (found[1] is not Author.USER)
        else:
            rules = {rule.name: rule for rule in _own_rules(module, prefix, *found)} | rules
    if not rules:
        raise SetupError(_no_plan(model))
    return [rules[name] for name in targets if name in rules]


def generic(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def _targets(module: nn.Module, prefix: str) -> dict[str, nn.Module | nn.Parameter]:
    named = (*module.named_modules(remove_duplicate=False), *module.named_parameters(remove_duplicate=False))
    return {prefix + name: target for name, target in named if name}


def _own_plan(module: nn.Module) -> tuple[Mapping[str, str], Author] | None:
    if known := known_plan(module):
        return known, Author.LIGHTNING_ZERO
    own = inspect.getattr_static(module, "_tp_plan", None)  # wrappers, such as peft's, pass on unknown attributes
    if "PreTrainedModel" not in hugging_face_classes(module):
        return (own, Author.USER) if own else None
    if module.base_model is module:
        own = {**(getattr(module.config, "base_model_tp_plan", None) or {}), **(own or {})}
    return (own, Author.HUGGING_FACE) if own else None


def _own_rules(module: nn.Module, prefix: str, plan: Mapping[str, str], author: Author) -> Iterator[Rule]:
    targets, source = _targets(module, prefix), f"the plan of {type(module).__name__}"
    if author is Author.USER:
        check_plan(plan, f"{type(module).__name__}._tp_plan")
        yield from _user_rules(plan, targets, source, prefix)
        return
    for pattern, style in plan.items():
        if "experts" not in pattern.split("."):  # those are expert parallelism's, or stay whole
            for name in _matches(pattern, targets, prefix, anywhere=False):  # some name optional layers
                yield Rule(name, targets[name], _supplied_style(style, f"`{name}` in {source}"), author)


def _supplied_style(text: str, where: str) -> Style:
    try:
        return parse_style(text, where)
    except SetupError:
        raise SetupError(
            f"{where} has the unknown style {text!r}. Replace that plan by a `tensor_parallel_plan` that leaves this "
            'block whole, such as {"mlp.gate_proj": "colwise", "mlp.up_proj": "colwise", "mlp.down_proj": "rowwise"} '
            "for the feed-forward layers alone."
        ) from None


def _user_rules(plan: Mapping[str, str], targets: Targets, source: str, prefix: str) -> Iterator[Rule]:
    patterns: dict[str, str] = {}
    for pattern, style in plan.items():
        names = _matches(pattern, targets, prefix, anywhere=False) or _matches(pattern, targets, prefix, anywhere=True)
        if not names:
            raise SetupError(f"`{pattern}` in {source} matches no module. {_layers_like(pattern, targets)}")
        for name in names:
            if plan[other := patterns.setdefault(name, pattern)] != style:
                raise SetupError(f"`{name}` matches both `{other}` and `{pattern}` in {source}. Give it one style.")
            yield Rule(name, targets[name], parse_style(style, pattern), Author.USER)


def _matches(pattern: str, names: Iterable[str], prefix: str, anywhere: bool) -> list[str]:
    """A `*` stays within one part of a name."""
    wanted = pattern.split(".")

    def fits(name: str) -> bool:
        parts = name.removeprefix(prefix).split(".")
        parts = parts[-len(wanted) :] if anywhere else parts
        return len(parts) == len(wanted) and all(map(fnmatchcase, parts[::-1], wanted[::-1]))

    return list(filter(fits, names))


def _layers_like(pattern: str, targets: Targets) -> str:
    layers = (name for name, target in targets.items() if isinstance(target, nn.Module) and _has_matrix(target))
    names = list(dict.fromkeys(map(generic, layers)))
    names = difflib.get_close_matches(pattern, names, n=12, cutoff=0) if pattern else names[:12]
    return f"The model has {', '.join(f'`{name}`' for name in names) or 'no linear layer or embedding'}."


def _has_matrix(module: nn.Module) -> bool:
    return any(name == "weight" and p.ndim == 2 for name, p in module.named_parameters(recurse=False))


def _no_plan(model: nn.Module) -> str:
    inner = next((part for part in model.modules() if "PreTrainedModel" in hugging_face_classes(part)), model)
    return (
        f"{type(inner).__name__} has no tensor-parallel plan. BERT, RoBERTa, GPT-2, ViT and models with a `_tp_plan` "
        'do. For any other, pass one, as in `tensor_parallel_plan={"blocks.*.up": "colwise", "blocks.*.down": '
        f'"rowwise"}}`. {_layers_like("", _targets(model, ""))}'
    )
