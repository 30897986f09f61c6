"""Attention is split between heads. The module that holds the projections is told how many it has left."""

from __future__ import annotations

import re

from torch import nn

from lightning_zero.errors import SetupError

_PROJECTION = re.compile(r"(^|_)(w?[qkv]{1,3}|query|key|value|attn|attention|in_proj)($|_)", re.IGNORECASE)
_COUNT = re.compile(r"((n|num)_?)?((attention|query|q|key_value|kv)_)?heads|n_?head|n_kv_head")
_HEAD_WIDTH = re.compile(r"(attention_)?head_(dim|size|width)|d(im)?_(head|k)")
_TOTAL_WIDTHS = ("all_head_size", "split_size")


def is_projection(name: str) -> bool:
    """Whether a layer of this name makes queries, keys or values."""
    return _PROJECTION.search(name.rpartition(".")[2]) is not None


def local_sizes(attention: nn.Module, size: int) -> dict[str, int]:
    """The attributes that differ in a rank's part of the module."""
    totals = {name: value for name in _TOTAL_WIDTHS if type(value := vars(attention).get(name)) is int}
    return {name: value // size for name, value in (_integers(attention, _COUNT) | totals).items()}


def check_heads(name: str, attention: nn.Module, widths: list[int], size: int) -> None:
    """`widths` are those of its queries, keys and values."""
    counts = set(_integers(attention, _COUNT).values())
    for head_width in _integers(attention, _HEAD_WIDTH).values():
        counts |= {width // head_width for width in widths if width % head_width == 0}
    if any(count % size for count in counts):
        heads = " and ".join(map(str, sorted(counts, reverse=True)))
        sizes = [str(each) for each in range(1, min(counts) + 1) if not any(count % each for count in counts)]
        raise SetupError(
            f"`{name or type(attention).__name__}` has {heads} heads, which `tensor_parallel_size={size}` does not "
            f"divide. These sizes would: {', '.join(sizes)}. Or leave attention out of a `tensor_parallel_plan`."
        )


def _integers(module: nn.Module, names: re.Pattern[str]) -> dict[str, int]:
    return {
        name: value for name, value in vars(module).items() if type(value) is int and value and names.fullmatch(name)
    }
