"""Carries a plan over to the layers that it implies: LoRA's adapters, and layers with tied weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from lightning_zero.errors import SetupError
from lightning_zero.tensor.plans import Rule
from lightning_zero.tensor.styles import Kind, Style


def is_lora(module: object) -> bool:
    return isinstance(module, nn.Module) and {"base_layer", "lora_A", "lora_B"} <= dict(module.named_children()).keys()


def plain_rules(rule: Rule) -> Iterator[Rule]:
    """Of an adapter's two factors, the one on the split side is split as its base layer is."""
    layer: Any = rule.target
    if isinstance(layer, nn.Embedding) and rule.style.kind is Kind.ROWWISE:  # torch's word for it
        yield rule._replace(style=Style(Kind.VOCABULARY))
    elif not is_lora(layer) or rule.style.kind is Kind.SUMMED:
        yield rule
    elif getattr(layer, "lora_variant", None) or not layer.lora_A:
        raise SetupError(
            f"`{rule.name}` has an adapter that cannot be split. Plain LoRA on linear layers can. Use that, or leave "
            "this layer out of a `tensor_parallel_plan`."
        )
    else:
        yield rule._replace(name=f"{rule.name}.base_layer", target=layer.base_layer)
        factor = "lora_B" if rule.style.splits_outputs else "lora_A"
        for adapter, linear in getattr(layer, factor).items():
            yield rule._replace(name=f"{rule.name}.{factor}.{adapter}", target=linear)


def with_tied_layers(model: nn.Module, rules: list[Rule]) -> list[Rule]:
    """A head and an embedding that share a weight are both split by token. Nothing else may share a split one."""
    planned = {id(rule.target) for rule in rules}
    owners = {
        id(parameter): rule
        for rule in rules
        if isinstance(rule.target, nn.Module) and rule.style.kind is not Kind.SUMMED
        for parameter in rule.target.parameters()
    }
    tied = [
        _tied_rule(name, module, owners[id(weight)])
        for name, module in model.named_modules()
        if id(module) not in planned
        and id(weight := dict(module.named_parameters(recurse=False)).get("weight")) in owners
    ]
    return rules + tied


def _tied_rule(name: str, module: nn.Module, other: Rule) -> Rule:
    is_by_token = other.style.kind in (Kind.VOCABULARY, Kind.GATHER_OUTPUT)
    if is_by_token and isinstance(module, nn.Embedding | nn.Linear):
        kind = Kind.VOCABULARY if isinstance(module, nn.Embedding) else Kind.GATHER_OUTPUT
        return Rule(name, module, Style(kind), other.author)
    raise SetupError(
        f"`{name}` shares its weight with `{other.name}`, which is split. Name both in `tensor_parallel_plan`, or "
        "neither."
    )
