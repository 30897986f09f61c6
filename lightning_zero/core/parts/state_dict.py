"""A split module's `state_dict()` and `load_state_dict()` speak of whole tensors, as under DDP."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_zero import _private_torch
from lightning_zero.core.mapped import drop_pages
from lightning_zero.core.placement import Split, split_of
from lightning_zero.core.stored import part_of

_deferring = ContextVar("deferring", default=False)


@contextmanager
def deferring_joins() -> Iterator[None]:
    """Let `state_dict()` list the split parameters themselves, and not communicate."""
    token = _deferring.set(True)
    try:
        yield
    finally:
        _deferring.reset(token)


def call_roll(split: Split, what: str, patient: bool = False) -> None:
    way_out = "Call it on every rank, and then use the result on one."
    split.team.roll_call(what, "each holds a part of some parameters", way_out, patient)


def hook_state_dict(model: nn.Module) -> list[RemovableHandle]:
    handles = []
    for module in model.modules():
        own = module.named_parameters(recurse=False, remove_duplicate=False)
        if splits := {name: split for name, parameter in own if (split := split_of(parameter))}:
            handles.append(_private_torch.hook_state_dict(module, _Join(splits)))
            handles.append(module.register_load_state_dict_pre_hook(_Cut(splits)))
    return handles


class _Hook:
    """It holds no parameter, so that it also serves a deep copy of the module."""

    def __init__(self, splits: dict[str, Split]) -> None:
        self._splits = splits

    def _parts(self, module: nn.Module, state: dict[str, Any], prefix: str) -> Iterator[tuple[str, Tensor, Split]]:
        for name, split in self._splits.items():
            parameter = getattr(module, name)
            if isinstance(state.get(prefix + name), Tensor) and parameter.shape != split.whole_shape:
                yield prefix + name, parameter, split

    def __deepcopy__(self, memo: Any) -> _Hook:
        return self

    def __reduce__(self) -> Any:
        return type(self), ({},)  # only a whole module can be pickled


class _Join(_Hook):
    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for key, parameter, split in self._parts(module, state, prefix):
            if state[key] is parameter or parameter.is_meta:  # `keep_vars`
                continue
            if _deferring.get() and split_of(parameter):
                state[key] = parameter
            else:
                call_roll(split, "`state_dict()`")
                state[key] = split.join(state[key]).to(parameter.device)


class _Cut(_Hook):
    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *reports: Any) -> None:
        for key, _, split in self._parts(module, state, prefix):
            if (whole := state[key]).shape == split.whole_shape:
                state[key] = part_of(whole, split)
                drop_pages(whole)
            else:
                del state[key]
                reports[-1].append(f"size mismatch for {key}: {tuple(whole.shape)} is not {split.whole_shape}.")
