"""Splits one layer."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any

from torch import nn

from lightning_zero.core.parts.splitting import Splitting
from lightning_zero.core.placement import Ranges, Split
from lightning_zero.errors import SetupError
from lightning_zero.tensor import layers
from lightning_zero.tensor.known_plans import hugging_face_classes
from lightning_zero.tensor.plans import Rule
from lightning_zero.tensor.styles import Kind

_FORWARDS = {
    Kind.COLWISE: layers.Colwise,
    Kind.ROWWISE: layers.Rowwise,
    Kind.GATHER_OUTPUT: layers.ColwiseGatherOutput,
    Kind.SPLIT_INPUT: layers.RowwiseSplitInput,
}


def split_layer(splitting: Splitting, rule: Rule, region: layers.Region) -> None:
    if rule.style.kind is Kind.SUMMED:
        for parameter in rule.target.parameters() if isinstance(rule.target, nn.Module) else [rule.target]:
            splitting.keep_whole(parameter, splitting.grid.data_size)
    elif rule.style.kind is Kind.VOCABULARY:
        _split_embedding(splitting, rule, region)
    else:
        _split_linear(splitting, rule, region)


def check_layer(rule: Rule) -> None:
    """Our `forward` takes the place of the layer's, so that one must do nothing more."""
    layer, kind = rule.target, rule.style.kind
    if kind is Kind.SUMMED:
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
    """Of the projections that a linear layer fuses, or of its one."""
    layer: Any = rule.target
    width, shares = layer.weight.shape[_split_dim(rule)], rule.style.shares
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


def _split_dim(rule: Rule) -> int:
    return int(rule.style.splits_outputs == _is_transposed(rule.target))


def _split_linear(splitting: Splitting, rule: Rule, region: layers.Region) -> None:
    layer: Any = rule.target
    kind, size, widths = rule.style.kind, region.team.size, section_widths(rule)
    if kind in (Kind.COLWISE, Kind.ROWWISE):
        _check_even(rule.name, widths, size)
        names = ("nx", "nf") if _is_transposed(layer) else ("in_features", "out_features")
        splitting.patch(layer, names[kind is Kind.COLWISE], sum(widths) // size)
    elif widths == [1]:  # such as a regression head: one rank would have all of it
        return
    split = _split(splitting, layer.weight, _split_dim(rule), widths)
    if rule.style.splits_outputs and layer.bias is not None:
        _split(splitting, layer.bias, 0, widths)
    splitting.patch(layer, "forward", _FORWARDS[kind](layer, rule.name, region, split, _is_transposed(layer)))


def _split_embedding(splitting: Splitting, rule: Rule, region: layers.Region) -> None:
    layer: Any = rule.target
    if layer.weight.shape[0] == 1:
        return
    split = _split(splitting, layer.weight, 0, [layer.weight.shape[0]])
    ((start, stop),), padding = split.parts[region.team.rank], layer.padding_idx
    splitting.patch(layer, "padding_idx", padding - start if padding is not None and start <= padding < stop else None)
    splitting.patch(layer, "forward", layers.Vocabulary(layer, rule.name, region, split, layer.forward))


def _check_even(name: str, widths: list[int], size: int) -> None:
    if any(width % size for width in widths):
        sizes = [str(each) for each in range(1, min(*widths, 16) + 1) if not any(width % each for width in widths)]
        raise SetupError(
            f"`{name}` has {' + '.join(map(str, widths))} features, which `tensor_parallel_size={size}` does not "
            f'divide. These sizes would: {", ".join(sizes)}. So would the styles "colwise_gather_output" and '
            '"rowwise_split_input".'
        )


def _split(splitting: Splitting, parameter: nn.Parameter, dim: int, widths: list[int]) -> Split:
    team = splitting.grid.tensor
    parts = tuple(ranges_of(widths, rank, team.size) for rank in range(team.size))
    splitting.split(parameter, dim, parts, team, splitting.grid.data_size)
    return Split(tuple(parameter.shape), dim, parts, team)


def ranges_of(widths: list[int], rank: int, size: int) -> Ranges:
    """A rank's share of each section."""
    return tuple(
        (start + (stop - start) * rank // size, start + (stop - start) * (rank + 1) // size)
        for start, stop in pairwise(accumulate(widths, initial=0))
    )
