"""Takes a rank's part of a whole optimizer state dict, and refuses one that does not fit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_zero.core.masters import EXTRA_KEY, EXTRA_VERSION, EXTRAS
from lightning_zero.core.placement import whole_shape_of
from lightning_zero.core.shards import OptimizerShards
from lightning_zero.core.state import Entry
from lightning_zero.errors import SetupError


class Loading:
    def __init__(self, shards: OptimizerShards) -> None:
        self._shards = shards
        self._entries: list[tuple[Tensor, Entry]] = []
        self._extras: dict[Tensor, Entry] = {}

    def own_part(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        parameters, entries = parameters_by_index(self._shards.optimizer, state_dict), dict(state_dict["state"])
        check_version(state_dict)
        for key, name in EXTRAS.items():
            for index, value in state_dict.get(EXTRA_KEY, {}).get(name, {}).items():
                _check_shapes(index, {name: value}, parameters[index])
                if self._shards.uses_extra(parameters[index], key):  # read now: once they are set, there is no way back
                    own = self._shards.own_part(parameters[index], {key: value}) or {}
                    self._extras.setdefault(parameters[index], {}).update(own)
        for index in entries.keys() & parameters.keys():
            if self._shards.kind == "elementwise":
                _check_shapes(index, entries[index], parameters[index])
            entries[index] = self._shards.own_part(parameters[index], entries[index])
            if self._shards.has_master(parameters[index]):
                self._entries.append((parameters[index], entries[index]))
        return {**state_dict, "state": {index: entry for index, entry in entries.items() if entry is not None}}

    def restore_extras(self) -> None:
        for parameter, entry in self._entries:
            self._shards.restore_precision(parameter, entry)
        self._shards.restore_extras(self._extras)


def parameters_by_index(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> dict[int, Tensor]:
    saved = [group["params"] for group in state_dict["param_groups"]]
    live = [group["params"] for group in optimizer.param_groups]
    if [len(group) for group in saved] != [len(group) for group in live]:
        raise SetupError(
            f"The saved optimizer state has groups of {[len(group) for group in saved]} parameters, and this "
            f"optimizer has {[len(group) for group in live]}. Build it with the groups that it was saved with."
        )
    return {index: p for pair in zip(saved, live, strict=True) for index, p in zip(*pair, strict=True)}


@contextmanager
def restored_on_error(optimizer: Optimizer) -> Iterator[None]:
    """Around a load. It also refuses another optimizer's state, which torch accepts until the next step."""
    state, groups = optimizer.state, optimizer.param_groups
    try:
        yield
        for before, after in zip(groups, optimizer.param_groups, strict=False):
            if missing := sorted((before.keys() & getattr(optimizer, "defaults", {}).keys()) - after.keys()):
                raise SetupError(
                    f"The saved state lacks {', '.join(missing)}, so it is not that of a {type(optimizer).__name__}. "
                    "Use the optimizer that saved it."
                )
    except BaseException:
        if optimizer.state is not state:
            optimizer.state, optimizer.param_groups = state, groups
        raise


def check_version(saved: Mapping[str, Any]) -> None:
    """Of what we have added to a checkpoint, or to an optimizer's state dict."""
    if EXTRA_KEY in saved and (version := saved[EXTRA_KEY]["version"]) > EXTRA_VERSION:
        raise SetupError(f"The saved state has format {version} of a newer lightning_zero. Upgrade it.")


def _check_shapes(index: int, entry: Mapping[str, Any], parameter: Tensor) -> None:
    shape = whole_shape_of(parameter)
    for key, value in entry.items():
        is_scalar = isinstance(value, Tensor) and value.shape in ((), (1,)) and "step" in key
        if isinstance(value, Tensor) and value.ndim and not is_scalar and value.shape != shape:
            raise SetupError(
                f"The saved `{key}` of the optimizer's parameter {index} has shape {tuple(value.shape)}, and the "
                f"parameter has {shape}. Give the optimizer the same parameters, in the same order."
            )
