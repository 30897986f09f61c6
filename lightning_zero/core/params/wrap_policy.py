"""Chooses the modules that become units, like FSDP's auto-wrap policy.

Unit 0 is the root unit. It has the parameters outside all other units, and those that several units share. Small
modules that run one after another are merged into one unit, since each unit costs three collectives per step.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor, nn

from lightning_zero.core.placement import split_of
from lightning_zero.errors import SetupError

UnitChoice = Sequence[str | type[nn.Module]]

ROOT_UNIT = 0
_CONTAINERS = (nn.ModuleList, nn.Sequential)
_LARGE_LEAF_BYTES = 2**20
_LEAST_UNITS = 8  # a merged unit has at most this share of the model, so that merging costs little memory


class UnitMap(NamedTuple):
    """The modules that make up a model's units."""

    names: list[str]  # each module's name; the first is the root's, which is empty
    of_parameter: dict[int, int]  # from the id of a parameter to the index of its module
    numbers: list[int]  # each module's unit

    def unit_of(self, parameter: Tensor) -> int:
        return self.numbers[self.of_parameter[id(parameter)]]


def find_units(model: nn.Module, choice: UnitChoice | None = None) -> UnitMap:
    chosen = _default_units(model) if choice is None else find_named(model, choice, "units")
    modules = {id(module) for module in chosen} - {id(model)}
    named = [(name, module) for name, module in model.named_modules() if id(module) in modules]
    numbers = {id(module): number for number, (_, module) in enumerate(named, 1)}
    of_parameter: dict[int, int] = {}

    def assign(module: nn.Module, number: int) -> None:
        number = numbers.get(id(module), number)
        for parameter in module.parameters(recurse=False):
            of_parameter[id(parameter)] = number if of_parameter.get(id(parameter), number) == number else ROOT_UNIT
        for child in module.children():
            assign(child, number)

    assign(model, ROOT_UNIT)
    return UnitMap(["", *(name for name, _ in named)], of_parameter, list(range(len(named) + 1)))


def inspected_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return the parameters inside a module that must be plain when it starts, or torch leaves its fused path.

    An encoder's two paths give different outputs at padded positions.
    """
    if isinstance(module, nn.TransformerEncoder):
        return list(module.layers[:1].parameters())
    return list(module.parameters()) if isinstance(module, nn.TransformerEncoderLayer | nn.MultiheadAttention) else []


def merge_units(model: nn.Module, units: UnitMap, bucket_bytes: int) -> UnitMap:
    """Give neighbours in one list of blocks the same unit, up to the size of a bucket."""
    sizes = [0] * len(units.names)
    for parameter in model.parameters():
        shape = split.full_shape if (split := split_of(parameter)) else parameter.shape  # the same on every rank
        sizes[units.of_parameter[id(parameter)]] += math.prod(shape) * parameter.element_size()
    limit = min(bucket_bytes, sum(sizes) // _LEAST_UNITS)
    sequences = _sequences(model, units.names)
    numbers = [ROOT_UNIT]
    filled = 0
    for (before, sequence), size in zip(pairwise(sequences), sizes[1:], strict=True):
        joins = sequence is not None and sequence == before and filled + size <= limit
        numbers.append(numbers[-1] + (not joins))
        filled = filled * joins + size
    return units._replace(numbers=numbers)


def _sequences(model: nn.Module, names: Sequence[str]) -> list[str | None]:
    """For each module, the name of the outermost container whose members can be expected to run in a row.

    Two lists side by side may be walked through in turns, as `zip(self.attentions, self.norms)` does.
    """
    modules = dict(model.named_modules())

    def outermost(name: str) -> str | None:
        path = name.split(".") if name else []
        ancestors = (".".join(path[:depth]) for depth in range(len(path)))
        return next((ancestor for ancestor in ancestors if isinstance(modules[ancestor], _CONTAINERS)), None)

    containers = [outermost(name) for name in names]
    lists = {name for name in containers if name is not None and isinstance(modules[name], nn.ModuleList)}
    parents = Counter(name.rpartition(".")[0] for name in lists)
    interleaved = {name for name in lists if parents[name.rpartition(".")[0]] > 1}
    return [None if name in interleaved else name for name in containers]


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the outermost repeated blocks. A single layer is none, since all that it saves is its input."""
    return [module for module in _default_units(model) if not _is_layer(module)]


def _is_layer(module: nn.Module) -> bool:
    if isinstance(module, nn.Embedding) or type(module).__name__.endswith("Embeddings"):
        return True
    is_leaf = next(module.children(), None) is None
    return is_leaf and sum(parameter.ndim > 1 for parameter in module.parameters()) < 2


def _default_units(model: nn.Module) -> Iterator[nn.Module]:
    return _blocks(model, _numel(model), _no_split_names(model))


def _blocks(module: nn.Module, total: int, no_split: set[str]) -> Iterator[nn.Module]:
    """The outermost repeated blocks, and large layers outside them, such as embeddings."""
    for child in module.children():
        is_leaf = next(child.children(), None) is None
        # As a unit, `SyncBatchNorm` makes a rank join the all-gathers that it has skipped, before its own collective.
        if (type(child).__name__ in no_split or isinstance(child, nn.SyncBatchNorm)) and _numel(child):
            yield child
        elif is_leaf and not isinstance(child, nn.ParameterList | nn.ParameterDict):
            in_sequence = isinstance(module, _CONTAINERS) and any(p.ndim > 1 for p in child.parameters())
            if in_sequence or sum(p.nbytes for p in child.parameters()) >= _LARGE_LEAF_BYTES:
                yield child
        elif isinstance(module, _CONTAINERS) and _is_block(child, total):
            yield child
        else:
            yield from _blocks(child, total, no_split)


def _is_block(module: nn.Module, total: int) -> bool:
    """Whether it is one block, rather than a large share of the model that is itself a sequence of layers or blocks."""
    size = _numel(module)
    if not size or isinstance(module, nn.ModuleList):
        return False
    if isinstance(module, nn.Sequential):
        return size <= total / 2 and all(next(child.children(), None) is None for child in module.children())
    lists = (part for part in module.modules() if isinstance(part, _CONTAINERS))
    return size <= total / 4 or not any(sum(_is_composite(child) for child in part) > 1 for part in lists)


def _is_composite(module: nn.Module) -> bool:
    return sum(_numel(child) > 0 for child in module.children()) > 1


def _numel(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _no_split_names(model: nn.Module) -> set[str]:
    """The class names that a Hugging Face model declares as its blocks."""
    return {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}


def find_named(model: nn.Module, choice: UnitChoice, argument: str) -> Iterator[nn.Module]:
    """Yield the modules that the user has named. `argument` is the one that the error mentions."""
    for wanted in choice:
        found = [module for name, module in model.named_modules() if _matches(wanted, name, module)]
        if not found:
            classes = sorted({type(module).__name__ for module in model.modules() if _numel(module)})
            raise SetupError(
                f"`{argument}` names {wanted!r}, which matches no module. Give a class, a class name "
                f'({", ".join(classes)}) or a path such as "blocks.*".'
            )
        yield from found


def _matches(wanted: str | type[nn.Module], name: str, module: nn.Module) -> bool:
    if not isinstance(wanted, str):
        return isinstance(module, wanted)
    return wanted == type(module).__name__ or (wanted.count(".") == name.count(".") and fnmatchcase(name, wanted))
