"""Splits the layers that a model's plans name over the tensor-parallel ranks.

Attention is split between heads, so the head counts of the module that holds the projections are divided too
(`heads.py`).
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any

from torch import nn

from lightning_zero.comm.sync.timeouts import Timeouts
from lightning_zero.core.model_parallel import ModelParallel
from lightning_zero.core.placement import Ranges, Split
from lightning_zero.errors import SetupError
from lightning_zero.parallel.tensor.checks import FirstCalls
from lightning_zero.parallel.tensor.compiled import CompiledBlocks
from lightning_zero.parallel.tensor.heads import SharedHeads, divide_heads, is_projection, local_sizes
from lightning_zero.parallel.tensor.input_sync import InputSync, InputSyncForward
from lightning_zero.parallel.tensor.layers import (
    AdapterDropout,
    Colwise,
    ColwiseGatherOutput,
    Region,
    Rowwise,
    RowwiseSplitInput,
    SharedColwise,
    Vocabulary,
)
from lightning_zero.parallel.tensor.plans import (
    Author,
    Kind,
    Rule,
    find_rules,
    generic,
    hugging_face_classes,
    is_lora,
    plain_rules,
    with_tied_layers,
)
from lightning_zero.parallel.tensor.trial import FullSizes, TrialForward


def split_layers(model_parallel: ModelParallel, plan: Mapping[str, str] | None) -> None:
    """Record the splits and patches in `model_parallel`, without changing the model or communicating."""
    model = model_parallel.model
    axis = model_parallel.mesh.tensor
    rules = [rule for rule in find_rules(model, plan) if not any(map(model_parallel.is_placed, _parameters(rule)))]
    layers = with_tied_layers(model, [layer for rule in rules for layer in plain_rules(rule)])
    for layer in layers:
        check_layer(layer)
    blocks = _find_blocks(model, rules)
    full_sizes, shared = _split_heads(model_parallel, rules)
    replicated_parameters: dict[int, str] = {}
    region = Region(axis, FirstCalls(axis, replicated_parameters, _after_zero_biases(model, rules)))
    for layer in layers:
        if layer.name in shared:
            _share_heads(model_parallel, layer, region, shared[layer.name])
        else:
            split_layer(model_parallel, layer, region)
    replicated_parameters.update(
        {id(p): name for name, p in model.named_parameters() if not model_parallel.is_placed(p)}
    )
    _patch_adapters(model_parallel, rules, region)
    _avoid_fused_encoders(model_parallel, layers)
    trials = {block: TrialForward(block, name, region, full_sizes) for name, block in blocks.items()}
    _patch_callers(model_parallel, layers, trials)
    containers = _containers(model, layers)
    CompiledBlocks(region, containers, [module for module in containers if _syncs_input(module, model)])
    model_parallel.notes += _describe(model, layers, shared, axis.size)


def _parameters(rule: Rule) -> list[nn.Parameter]:
    return list(rule.target.parameters()) if isinstance(rule.target, nn.Module) else [rule.target]


def _ancestors(name: str) -> Iterator[str]:
    """Yield the names of the enclosing modules, innermost first. The last is the model's own, which is empty."""
    while name:
        yield (name := name.rpartition(".")[0])


def _find_blocks(model: nn.Module, rules: list[Rule]) -> dict[str, nn.Module]:
    """Refuse a region without a start or an end. Return one block of each kind in the user's plan, for a trial."""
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


def _split_heads(model_parallel: ModelParallel, rules: list[Rule]) -> tuple[FullSizes, dict[str, SharedHeads]]:
    """Patch the head counts. Return them as they were, and by name the layers that make shared key-value heads."""
    projections = defaultdict(list)
    size = model_parallel.mesh.tensor.size
    for rule in rules:
        if rule.style.kind is Kind.COLWISE and is_projection(rule.name) and not _is_head_bias(rule):
            projections[rule.name.rpartition(".")[0]].append(rule)
    full_sizes: FullSizes = defaultdict(dict)
    shared: dict[str, SharedHeads] = {}
    for name, own in projections.items():
        attention = model_parallel.model.get_submodule(name)
        widths = [width for rule in own for width in section_widths(next(plain_rules(rule)))]
        # Hugging Face's models with plans of their own need no divided counts.
        sizes = {} if own[0].author is Author.HUGGING_FACE else local_sizes(attention, size)
        if heads := divide_heads(name, attention, widths, size):
            sizes |= heads.local_sizes(attention)
            layers = (layer for rule in own for layer in plain_rules(rule))
            shared |= {layer.name: heads for layer in layers if heads.are_among(section_widths(layer))}
        for attribute, value in sizes.items():
            full_sizes[attention][attribute] = getattr(attention, attribute)
            model_parallel.patch(attention, attribute, value)
    return full_sizes, shared


def _after_zero_biases(model: nn.Module, rules: list[Rule]) -> set[str]:
    """Name the rowwise layers of T5's attention. Under checkpointing it adds zeros that require a gradient."""
    return {
        layer.name
        for rule in rules
        if rule.style.kind is Kind.ROWWISE
        and hasattr(model.get_submodule(next(_ancestors(rule.name))), "has_relative_attention_bias")
        for layer in plain_rules(rule)
    }


def _patch_adapters(model_parallel: ModelParallel, rules: list[Rule], region: Region) -> None:
    for rule in rules:
        layer: Any = rule.target
        if is_lora(layer) and rule.style.kind in (Kind.COLWISE, Kind.ROWWISE):
            for dropout in layer.lora_dropout.values():
                is_split = rule.style.kind is Kind.ROWWISE
                model_parallel.patch(dropout, "forward", AdapterDropout(dropout, region, is_split, dropout.forward).run)


def _avoid_fused_encoders(model_parallel: ModelParallel, layers: list[Rule]) -> None:
    """Turn off the fast path of torch's encoder, which in evaluation would use local slices as full weights."""
    for module in _containers(model_parallel.model, layers):
        if isinstance(module, nn.TransformerEncoderLayer):
            model_parallel.patch(module, "activation_relu_or_gelu", 0)
        elif isinstance(module, nn.TransformerEncoder):
            model_parallel.patch(module, "use_nested_tensor", False)


def _containers(model: nn.Module, layers: list[Rule]) -> list[nn.Module]:
    return list(map(model.get_submodule, dict.fromkeys(name for layer in layers for name in _ancestors(layer.name))))


def _syncs_input(module: nn.Module, model: nn.Module) -> bool:
    return (module is model and _has_forward(module)) or "PreTrainedModel" in hugging_face_classes(module)


def _patch_callers(model_parallel: ModelParallel, layers: list[Rule], trials: dict[nn.Module, TrialForward]) -> None:
    model = model_parallel.model
    mesh = model_parallel.mesh
    input_sync = InputSync(mesh)
    timeouts = Timeouts(model_parallel.rank_timeout)
    for module in _containers(model, layers):
        forward: Any = trials.get(module)
        if _syncs_input(module, model):
            forward = InputSyncForward(module, forward or module.forward, input_sync, timeouts)
        if forward is not None:
            model_parallel.patch(module, "forward", forward)


def _describe(model: nn.Module, layers: list[Rule], shared: Container[str], size: int) -> list[str]:
    split_ones = (layer for layer in layers if layer.style.kind is not Kind.SUMMED and layer.name not in shared)
    split = {id(p): p for layer in split_ones for p in _parameters(layer)}
    share = sum(p.numel() for p in split.values()) / sum(p.numel() for p in model.parameters())
    counts = Counter(
        (generic(layer.name), "whole, since ranks share its heads" if layer.name in shared else layer.style)
        for layer in layers
    )
    return [
        f"Tensor parallelism splits layers with {share:.0%} of the parameters over {size} ranks:",
        *(f"  {name}: {style}{f' ({count} layers)' * (count > 1)}" for (name, style), count in counts.items()),
    ]


_FORWARDS = {
    Kind.COLWISE: Colwise,
    Kind.ROWWISE: Rowwise,
    Kind.GATHER_OUTPUT: ColwiseGatherOutput,
    Kind.SPLIT_INPUT: RowwiseSplitInput,
}


def split_layer(model_parallel: ModelParallel, rule: Rule, region: Region) -> None:
    if rule.style.kind is Kind.SUMMED:
        for parameter in rule.target.parameters() if isinstance(rule.target, nn.Module) else [rule.target]:
            model_parallel.keep_replicated(parameter, model_parallel.mesh.replica_size)
    elif rule.style.kind is Kind.VOCABULARY:
        _split_embedding(model_parallel, rule, region)
    elif _is_head_bias(rule):
        _split_head_bias(model_parallel, rule)
    else:
        _split_linear(model_parallel, rule, region)


def check_layer(rule: Rule) -> None:
    """Refuse a layer that cannot be split. Our `forward` replaces its own, so that must do nothing extra."""
    layer = rule.target
    kind = rule.style.kind
    if kind is Kind.SUMMED or _is_head_bias(rule):
        return
    if not isinstance(layer, nn.Module) or not (_is_embedding if kind is Kind.VOCABULARY else _is_linear)(layer):
        raise SetupError(
            f'`{rule.name}` is a {type(layer).__name__}, which cannot be "{kind}". The colwise and rowwise styles take '
            'an `nn.Linear` outside `nn.MultiheadAttention`, or GPT-2\'s `Conv1D`, and "embedding_rowwise" takes an '
            "`nn.Embedding`, each with its usual `forward`. Name those in `tensor_parallel_plan`."
        )
    if "weight" not in dict(layer.named_parameters(recurse=False)):
        raise SetupError(f"`{rule.name}` computes its weight from other tensors. Leave it out of the plan.")
    if kind is Kind.VOCABULARY and (layer.max_norm is not None or layer.scale_grad_by_freq):
        raise SetupError(f"`{rule.name}` cannot be split with `max_norm` or `scale_grad_by_freq`. Leave it whole.")


def section_widths(rule: Rule) -> list[int]:
    """Return the width of each projection that a linear layer fuses. An ordinary layer has just one."""
    layer: Any = rule.target
    width = layer.weight.shape[_split_dim(rule)]
    shares = rule.style.shares
    if width % sum(shares):
        raise SetupError(f"`{rule.name}` has {width} outputs, which cannot be projections of the widths {shares}.")
    return [width // sum(shares) * share for share in shares]


def _is_linear(layer: nn.Module) -> bool:
    is_read_directly = isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear)
    return (type(layer).forward is nn.Linear.forward and not is_read_directly) or _is_transposed(layer)


def _is_transposed(layer: object) -> bool:
    return isinstance(layer, nn.Module) and type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def _is_embedding(layer: nn.Module) -> bool:
    only_scales = any(name.endswith("ScaledWordEmbedding") for name in hugging_face_classes(layer))
    return type(layer).forward is nn.Embedding.forward or only_scales


def _is_head_bias(rule: Rule) -> bool:
    """Whether it is T5's table of relative positions, which has a column for each head."""
    return (
        type(rule.target) is nn.Embedding and rule.style.kind is Kind.COLWISE and rule.author is Author.LIGHTNING_ZERO
    )


def _split_dim(rule: Rule) -> int:
    return int(rule.style.splits_outputs == _is_transposed(rule.target))


def _split_linear(model_parallel: ModelParallel, rule: Rule, region: Region) -> None:
    layer: Any = rule.target
    kind = rule.style.kind
    size = region.axis.size
    widths = section_widths(rule)
    if kind in (Kind.COLWISE, Kind.ROWWISE):
        _check_even(rule.name, widths, size)
        names = ("nx", "nf") if _is_transposed(layer) else ("in_features", "out_features")
        model_parallel.patch(layer, names[kind is Kind.COLWISE], sum(widths) // size)
    elif widths == [1]:  # such as a regression head: one rank would have all of it
        return
    split = _split(model_parallel, layer.weight, _split_dim(rule), widths)
    if rule.style.splits_outputs and layer.bias is not None:
        _split(model_parallel, layer.bias, 0, widths)
    model_parallel.patch(layer, "forward", _FORWARDS[kind](layer, rule.name, region, split, _is_transposed(layer)).run)


def _share_heads(model_parallel: ModelParallel, rule: Rule, region: Region, heads: SharedHeads) -> None:
    """Leave a layer whole. Each rank uses some of its rows, so the sum of the ranks' gradients is the full one."""
    layer: Any = rule.target
    for parameter in layer.parameters():
        model_parallel.keep_replicated(parameter, model_parallel.mesh.replica_size)
    features = tuple(heads.features_of(section_widths(rule), rank) for rank in range(region.axis.size))
    used = Split(tuple(layer.weight.shape), _split_dim(rule), features, region.axis)
    model_parallel.patch(layer, "nf" if _is_transposed(layer) else "out_features", used.local_shape[used.dim])
    model_parallel.patch(layer, "forward", SharedColwise(layer, rule.name, region, used, _is_transposed(layer)).run)


def _split_head_bias(model_parallel: ModelParallel, rule: Rule) -> None:
    """The table's own `forward` serves, since its input has no gradient to sum."""
    layer: Any = rule.target
    split = _split(model_parallel, layer.weight, 1, [layer.embedding_dim])
    model_parallel.patch(layer, "embedding_dim", split.local_shape[1])


def _split_embedding(model_parallel: ModelParallel, rule: Rule, region: Region) -> None:
    layer: Any = rule.target
    if layer.weight.shape[0] == 1:
        return
    split = _split(model_parallel, layer.weight, 0, [layer.weight.shape[0]])
    ((start, stop),) = split.ranges_by_rank[region.axis.rank]
    padding = layer.padding_idx
    model_parallel.patch(
        layer, "padding_idx", padding - start if padding is not None and start <= padding < stop else None
    )
    model_parallel.patch(layer, "forward", Vocabulary(layer, rule.name, region, split, layer.forward).run)


def _check_even(name: str, widths: list[int], size: int) -> None:
    if any(width % size for width in widths):
        sizes = [str(each) for each in range(1, min(*widths, 16) + 1) if not any(width % each for width in widths)]
        raise SetupError(
            f"`{name}` has {' + '.join(map(str, widths))} features, which `tensor_parallel_size={size}` does not "
            f'divide. These sizes would: {", ".join(sizes)}. So would the styles "colwise_gather_output" and '
            '"rowwise_split_input".'
        )


def _split(model_parallel: ModelParallel, parameter: nn.Parameter, dim: int, widths: list[int]) -> Split:
    axis = model_parallel.mesh.tensor
    parts = tuple(ranges_of(widths, rank, axis.size) for rank in range(axis.size))
    model_parallel.split(parameter, dim, parts, axis, model_parallel.mesh.replica_size)
    return Split(tuple(parameter.shape), dim, parts, axis)


def ranges_of(widths: list[int], rank: int, size: int) -> Ranges:
    """Return the index range that `rank` keeps of each section."""
    return tuple(
        (start + (stop - start) * rank // size, start + (stop - start) * (rank + 1) // size)
        for start, stop in pairwise(accumulate(widths, initial=0))
    )
