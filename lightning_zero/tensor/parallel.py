"""Splits a model's layers over the ranks that share a batch."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from lightning_zero.core.parts.splitting import Splitting
from lightning_zero.errors import SetupError
from lightning_zero.tensor import heads
from lightning_zero.tensor.checks import FirstCalls
from lightning_zero.tensor.implied import is_lora, plain_rules, with_tied_layers
from lightning_zero.tensor.known_plans import hugging_face_classes
from lightning_zero.tensor.layers import AdapterDropout, Region
from lightning_zero.tensor.meeting import Meeting, MeetingForward
from lightning_zero.tensor.plans import Author, Rule, find_rules, generic
from lightning_zero.tensor.split_layer import check_layer, section_widths, split_layer
from lightning_zero.tensor.styles import Kind
from lightning_zero.tensor.trial import TrialForward, WholeSizes

_SAMPLER_HINT = "Give your sampler `num_replicas=topology.data_parallel_size, rank=topology.data_parallel_rank`."


def split_layers(splitting: Splitting, plan: Mapping[str, str] | None) -> None:
    """It only collects the changes, and does not communicate."""
    model, team = splitting.model, splitting.grid.tensor
    rules = [rule for rule in find_rules(model, plan) if not any(map(splitting.is_placed, _parameters(rule)))]
    layers = with_tied_layers(model, [layer for rule in rules for layer in plain_rules(rule)])
    for layer in layers:
        check_layer(layer)
    blocks = _find_blocks(model, rules)
    whole_sizes = _split_heads(splitting, rules)
    whole_parameters: dict[int, str] = {}
    region = Region(team, FirstCalls(team, whole_parameters))
    for layer in layers:
        split_layer(splitting, layer, region)
    whole_parameters.update({id(p): name for name, p in model.named_parameters() if not splitting.is_placed(p)})
    _patch_adapters(splitting, rules, region)
    _avoid_fused_encoders(splitting, layers)
    trials = {block: TrialForward(block, name, team, whole_sizes) for name, block in blocks.items()}
    _patch_callers(splitting, layers, trials)
    splitting.notes += _describe(model, layers, team.size)


def _parameters(rule: Rule) -> list[nn.Parameter]:
    return list(rule.target.parameters()) if isinstance(rule.target, nn.Module) else [rule.target]


def _ancestors(name: str) -> Iterator[str]:
    """Innermost first. The model's own name is empty."""
    while name:
        yield (name := name.rpartition(".")[0])


def _find_blocks(model: nn.Module, rules: list[Rule]) -> dict[str, nn.Module]:
    """Refuse a region without a start or an end. Return one block of each kind that the user has planned."""
    around = {
        kind: {ancestor for rule in rules if rule.style.kind is kind for ancestor in _ancestors(rule.name)}
        for kind in (Kind.COLWISE, Kind.ROWWISE)
    }
    blocks: dict[tuple[type, str], str] = {}
    for rule in rules:
        if rule.style.kind in (Kind.COLWISE, Kind.ROWWISE, Kind.SUMMED):
            partner = Kind.ROWWISE if rule.style.kind is Kind.COLWISE else Kind.COLWISE
            if not around[partner]:
                raise SetupError(
                    f'`{rule.name}` is "{rule.style.kind}", which needs a "{partner}" layer, and the plan has none. A '
                    'layer on its own can be "colwise_gather_output" or "rowwise_split_input".'
                )
            names = (name for name in _ancestors(rule.name) if name in around[partner])
            name = next((name for name in names if _has_forward(model.get_submodule(name))), None)
            if name is not None and rule.author is Author.USER:
                blocks.setdefault((type(model.get_submodule(name)), generic(rule.name)), name)
    return {name: model.get_submodule(name) for name in blocks.values()}


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _split_heads(splitting: Splitting, rules: list[Rule]) -> WholeSizes:
    projections, size = defaultdict(list), splitting.grid.tensor.size
    for rule in rules:
        if rule.style.kind is Kind.COLWISE and heads.is_projection(rule.name):
            projections[rule.name.rpartition(".")[0]].append(next(plain_rules(rule)))
    whole_sizes: WholeSizes = defaultdict(dict)
    for name, layers in projections.items():
        attention = splitting.model.get_submodule(name)
        heads.check_heads(name, attention, [width for layer in layers for width in section_widths(layer)], size)
        if layers[0].author is not Author.HUGGING_FACE:  # whose models are written to need none
            for attribute, value in heads.local_sizes(attention, size).items():
                whole_sizes[attention][attribute] = getattr(attention, attribute)
                splitting.patch(attention, attribute, value)
    return whole_sizes


def _patch_adapters(splitting: Splitting, rules: list[Rule], region: Region) -> None:
    for rule in rules:
        layer: Any = rule.target
        if is_lora(layer) and rule.style.kind in (Kind.COLWISE, Kind.ROWWISE):
            for dropout in layer.lora_dropout.values():
                is_split = rule.style.kind is Kind.ROWWISE
                splitting.patch(dropout, "forward", AdapterDropout(dropout, region, is_split, dropout.forward))


def _avoid_fused_encoders(splitting: Splitting, layers: list[Rule]) -> None:
    """In evaluation, torch's encoder would hand its layers' weights to one kernel, as if they were whole."""
    for module in _containers(splitting.model, layers):
        if isinstance(module, nn.TransformerEncoderLayer):
            splitting.patch(module, "activation_relu_or_gelu", 0)
        elif isinstance(module, nn.TransformerEncoder):
            splitting.patch(module, "use_nested_tensor", False)


def _containers(model: nn.Module, layers: list[Rule]) -> list[nn.Module]:
    return list(map(model.get_submodule, dict.fromkeys(name for layer in layers for name in _ancestors(layer.name))))


def _patch_callers(splitting: Splitting, layers: list[Rule], trials: dict[nn.Module, TrialForward]) -> None:
    model, grid = splitting.model, splitting.grid
    meeting = Meeting(grid, _SAMPLER_HINT)
    limit = splitting.rank_timeout if grid.tensor.rank == 0 else None  # the others may wait while it saves or logs
    for module in _containers(model, layers):
        forward: Any = trials.get(module)
        if (module is model and _has_forward(module)) or "PreTrainedModel" in hugging_face_classes(module):
            forward = MeetingForward(module, forward or module.forward, meeting, limit)
        if forward is not None:
            splitting.patch(module, "forward", forward)


def _describe(model: nn.Module, layers: list[Rule], size: int) -> list[str]:
    split = {id(p): p for layer in layers if layer.style.kind is not Kind.SUMMED for p in _parameters(layer)}
    share = sum(p.numel() for p in split.values()) / sum(p.numel() for p in model.parameters())
    counts = Counter((generic(layer.name), layer.style) for layer in layers)
    return [
        f"Tensor parallelism splits layers with {share:.0%} of the parameters over {size} ranks:",
        *(f"  {name}: {style}{f' ({count} layers)' * (count > 1)}" for (name, style), count in counts.items()),
    ]
