"""Divides the heads of an attention module among the tensor-parallel ranks.

The size must divide the query heads. If it does not divide the key-value heads, those are *shared*, as in vLLM: each
rank computes the ones that its queries attend to, and some ranks compute the same.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import nn

from lightning_zero.core.placement import Ranges
from lightning_zero.errors import SetupError

_PROJECTION = re.compile(r"(^|_)(w?[qkv]{1,3}|query|key|value|attn|attention|in_proj)($|_)", re.IGNORECASE)
_COUNT = re.compile(r"((n|num)_?)?((attention|query|q|key_value|kv)_)?heads|n_?head|n_kv_head")
_HEAD_WIDTH = re.compile(r"(attention_)?head_(dim|size|width)|d(im)?_(head|k)")
_GROUP_SIZE = re.compile(r"(n|num)_(key_value|kv)_groups|n_rep|num_queries_per_kv")
_TOTAL_WIDTH = re.compile(r"all_head_size|split_size|inner_dim")


class SharedHeads(NamedTuple):
    """The heads of grouped-query attention, if `size` does not divide its key-value heads."""

    queries: int
    key_values: int
    head_width: int
    size: int

    @property
    def group_size(self) -> int:
        """How many query heads attend to one key-value head."""
        return self.queries // self.key_values

    @property
    def local_group_size(self) -> int:
        """The same on one rank. If its queries use their key-value heads unequally, it computes some repeatedly."""
        return math.gcd(self.queries // self.size, self.group_size)

    @property
    def local_key_values(self) -> int:
        return self.queries // self.size // self.local_group_size

    def are_among(self, widths: Sequence[int]) -> bool:
        """Whether one of a layer's projections makes keys or values."""
        return self.key_values * self.head_width in widths

    def features_of(self, widths: Sequence[int], rank: int) -> Ranges:
        """Return the output features that `rank` computes, of a layer with projections of these widths."""
        own = self.queries // self.size
        heads = [query // self.group_size for query in range(rank * own, (rank + 1) * own, self.local_group_size)]
        features: list[tuple[int, int]] = []
        for start, stop in pairwise(accumulate(widths, initial=0)):
            is_shared = self.are_among([stop - start])
            length = self.head_width if is_shared else (stop - start) // self.size
            features += [(start + i * length, start + (i + 1) * length) for i in (heads if is_shared else [rank])]
        return tuple(features)

    def local_sizes(self, attention: nn.Module) -> dict[str, int]:
        """Return the attributes that do not follow from a division by `size`."""
        counts = [name for name, count in _integers(attention, _COUNT).items() if count == self.key_values]
        group_sizes = dict.fromkeys(_integers(attention, _GROUP_SIZE), self.local_group_size)
        return dict.fromkeys(counts, self.local_key_values) | group_sizes


def is_projection(name: str) -> bool:
    """Whether a layer of this name makes queries, keys or values."""
    return _PROJECTION.search(name.rpartition(".")[2]) is not None


def local_sizes(attention: nn.Module, size: int) -> dict[str, int]:
    """Return the module's head counts and total widths as they are on one rank, by attribute name."""
    totals = _integers(attention, _COUNT) | _integers(attention, _TOTAL_WIDTH)
    return {name: value // size for name, value in totals.items()}


def divide_heads(name: str, attention: nn.Module, widths: list[int], size: int) -> SharedHeads | None:
    """Return the heads if ranks must share some, and refuse a `size` that does not divide the query heads.

    `widths` are those of the queries, keys and values.
    """
    counts = set(_integers(attention, _COUNT).values())
    for head_width in _integers(attention, _HEAD_WIDTH).values():
        counts |= {width // head_width for width in widths if width % head_width == 0}
    if (shared := _shared_heads(attention, counts, widths, size)) or not any(count % size for count in counts):
        return shared
    heads = " and ".join(map(str, sorted(counts, reverse=True)))
    sizes = [
        str(each)
        for each in range(1, max(counts) + 1)
        if not any(count % each for count in counts) or _shared_heads(attention, counts, widths, each)
    ]
    raise SetupError(
        f"`{name or type(attention).__name__}` has {heads} heads, which `tensor_parallel_size={size}` does not "
        f"divide. These sizes would: {', '.join(sizes)}. Or leave attention out of a `tensor_parallel_plan`."
    )


def _shared_heads(attention: nn.Module, counts: set[int], widths: list[int], size: int) -> SharedHeads | None:
    """Return None unless the module certainly has grouped queries, and `size` divides all but its key-value heads."""
    stated = set(_integers(attention, _GROUP_SIZE).values())
    if len(counts) == len(widths) == 1:  # it takes the keys and values of an earlier layer
        counts = counts | {max(counts) // each for each in stated if max(counts) % each == 0}
    if len(counts) < 2:
        return None
    key_values, *others = sorted(counts)
    queries = key_values * min(stated) if stated else others[0]  # a gate can make the projection of queries wider
    head_width = min(_integers(attention, _HEAD_WIDTH).values(), default=max(widths) // queries)
    is_grouped = len(stated) <= 1 and queries % key_values == 0 and not any(count % queries for count in others)
    if not (is_grouped and head_width and key_values % size and queries % size == 0):
        return None
    shared = SharedHeads(queries, key_values, head_width, size)
    has_whole_heads = all(shared.are_among([width]) or width % (queries * head_width) == 0 for width in widths)
    return shared if has_whole_heads else None


def _integers(module: nn.Module, names: re.Pattern[str]) -> dict[str, int]:
    return {
        name: value for name, value in vars(module).items() if type(value) is int and value and names.fullmatch(name)
    }
