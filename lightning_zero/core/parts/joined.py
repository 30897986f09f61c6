"""Whole tensors that stand in for a module's split parameters for a while."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_zero.comm.agreement import same_everywhere
from lightning_zero.core.checksum import DIFFERENT_WRITES, checksum
from lightning_zero.core.parts.splitting import split_parameters, splittings_of
from lightning_zero.core.parts.state_dict import call_roll
from lightning_zero.core.placement import Split
from lightning_zero.core.released import ReleasedParameter, providers

# They treat each index of the first dimension alike, and read nothing.
_FILLS = frozenset(
    [Tensor.normal_, Tensor.uniform_, Tensor.zero_, Tensor.fill_, nn.init.normal_, nn.init.uniform_, nn.init.constant_]
)


@contextmanager
def joined(module: nn.Module) -> Iterator[None]:
    """Inside, the module is plain. What all ranks write to it goes back to the parts."""
    parts = split_parameters(module)
    if not parts:
        yield
        return
    call_roll(parts[0][1], "`gathered()`")
    with torch.inference_mode(False):
        wholes = {id(part): nn.Parameter(split.join(part).to(part.device), part.requires_grad) for part, split in parts}
    for whole in wholes.values():
        if whole.requires_grad:
            whole.register_post_accumulate_grad_hook(_refuse_gradient)
    with _replaced(module, wholes):
        yield
    if not same_everywhere(checksum(wholes.values()), parts[0][1].team.device):
        raise RuntimeError(DIFFERENT_WRITES)
    for part, split in parts:
        part.data.copy_(split.cut(wholes[id(part)].data))


@contextmanager
def joined_on_use(module: nn.Module) -> Iterator[None]:
    """For initializers, which every rank runs alike: a parameter is joined only if one of them touches it."""
    stand_ins = {id(part): _JoinOnUse(part, split) for part, split in split_parameters(module)}
    with _replaced(module, {key: stand_in.whole for key, stand_in in stand_ins.items()}):
        yield
    for stand_in in stand_ins.values():
        stand_in.write_back()


@contextmanager
def _replaced(module: nn.Module, wholes: dict[int, nn.Parameter]) -> Iterator[None]:
    with ExitStack() as stack:
        for splitting in splittings_of(module.parameters()):
            stack.enter_context(splitting.suspended(module, wholes))
        yield


def _refuse_gradient(_: Tensor) -> NoReturn:
    raise RuntimeError("A split parameter cannot be trained inside `gathered()`. Run that forward pass outside it.")


class _JoinOnUse:
    def __init__(self, part: Tensor, split: Split) -> None:
        self._part, self._split = part, split
        self.whole = nn.Parameter(part.new_full((), torch.nan).expand(split.whole_shape), part.requires_grad)
        self.whole.__class__ = ReleasedParameter
        providers[id(self.whole)] = self

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if function in _FILLS and self._split.dim == 0 and self.whole.ndim > 2:
            self._fill_row_by_row(function, args[1:], {k: v for k, v in kwargs.items() if v is not self.whole})
            return self.whole
        self.whole.__class__ = nn.Parameter
        self.whole.data = self._split.join(self._part)
        return function(*args, **kwargs)

    def _fill_row_by_row(self, fill: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Every rank draws every row, so that the values do not depend on the split, and keeps only its own."""
        part = self._part.new_zeros(self._split.part_shape)
        rows = {start + i: offset + i for start, offset, length in self._split.stretches() for i in range(length)}
        discarded = torch.empty_like(part[0])
        for index in range(len(self.whole)):
            fill(part[rows[index]] if index in rows else discarded, *args, **kwargs)
        self._part.copy_(part)

    def write_back(self) -> None:
        if type(self.whole) is nn.Parameter:
            self._part.copy_(self._split.cut(self.whole.data))
