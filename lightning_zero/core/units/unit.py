"""One unit's parameters: released, gathered, or attached to their whole values."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.comm.transfer import Transfer
from lightning_zero.core.released import ReleasedParameter
from lightning_zero.core.units.chunk import Chunk, Scratch, WholeCopy
from lightning_zero.errors import SetupError


class Fetch(NamedTuple):
    """A gather in flight."""

    copies: list[WholeCopy]
    transfers: list[Transfer]

    def wait(self) -> list[WholeCopy]:
        for transfer in self.transfers:
            transfer.wait()
        return self.copies


class Unit:
    """While `copies` exist they are the truth. The parameters point at them while the unit is *pinned*."""

    def __init__(self, number: int, name: str, scratch: Scratch) -> None:
        self.number, self._scratch = number, scratch
        self.name = f"`{name}`" if name else "the model's parameters outside its blocks"
        self.chunks: list[Chunk] = []
        self.copies: list[WholeCopy] | None = None
        self.pins = 0
        self._exposed = False  # user code may have written to the copies
        self._placeholders: dict[int, Tensor] = {}

    def hold(self, chunks: list[Chunk]) -> None:
        """From now on these chunks have the values."""
        self.chunks, self.copies, self._exposed = chunks, None, False
        self._placeholders = {}
        for chunk in chunks:
            nan = chunk.flat.new_full((), torch.nan)
            for parameter, member in zip(chunk.parameters, chunk.bucket.members, strict=True):
                self._placeholders[id(parameter)] = nan.expand(member.geometry.shape)
                self._release(parameter)

    @torch.inference_mode(False)
    @torch.no_grad()
    def fetch(self) -> Fetch:
        """Start a gather. Every rank must."""
        self.write_back()
        copies = [WholeCopy(chunk, self._scratch) for chunk in self.chunks]
        return Fetch(copies, [copy.gather() for copy in copies])

    def pin(self, guard_frozen: bool = False) -> None:
        assert self.copies is not None
        self.pins, self._exposed = self.pins + 1, True
        if self.pins == 1:
            with _private_torch.without_torch_function():
                for copy in self.copies:
                    for parameter, view in zip(copy.chunk.parameters, copy.views, strict=True):
                        parameter.data = view
                        if parameter.requires_grad or not guard_frozen:
                            parameter.__class__ = nn.Parameter

    def unpin(self) -> None:
        if self.pins > 1:
            self.pins -= 1
            return
        try:
            self.follow_assignments()
        finally:
            self.pins = 0
            for chunk in self.chunks:
                for parameter in chunk.parameters:
                    self._release(parameter)

    def write_back(self) -> None:
        if self.copies is not None and self._exposed:
            for copy in self.copies:
                copy.write_back()

    def evict(self) -> bool:
        """Drop the copies unless they are in use, and return whether they are gone."""
        self.write_back()
        if self.pins or any(copy.is_borrowed() for copy in self.copies or ()):
            return False
        for copy in self.copies or ():
            self._scratch.give_back(copy.memory)
        self.copies, self._exposed = None, False
        return True

    def follow_assignments(self) -> None:
        """After `p.data = ...`, the values are no longer where we would look for them."""
        with _private_torch.without_torch_function():
            for copy in self.copies if self.pins and self.copies else ():
                pairs = zip(copy.chunk.parameters, copy.views, strict=True)
                attached = [parameter.is_set_to(view) for parameter, view in pairs]
                for position in (position for position, is_attached in enumerate(attached) if not is_attached):
                    self._take_assigned(copy, position, attached)
                    attached[position] = True

    def _take_assigned(self, copy: WholeCopy, position: int, attached: list[bool]) -> None:
        parameter, view = copy.chunk.parameters[position], copy.views[position]
        assigned = parameter.data.clone()
        parameter.data = view
        if (assigned.shape, assigned.dtype, assigned.device) != (view.shape, view.dtype, view.device):
            raise SetupError(
                f"A sharded parameter of {self.name} cannot change its shape, dtype or device, not even in "
                "`gathered()`. Do that before sharding, or to a `copy.deepcopy` of the model."
            )
        if copy.is_borrowed_at(position, [*attached[:position], True, *attached[position + 1 :]]):
            raise RuntimeError(
                f"Assigning to `.data` of a sharded parameter of {self.name} would overwrite a view of its old value "
                "that is still in use. Keep a `.clone()` instead, or swap and swap back inside one `gathered()`."
            )
        view.copy_(assigned)

    def _release(self, parameter: Tensor) -> None:
        with _private_torch.without_torch_function():
            parameter.data = self._placeholders[id(parameter)]
        parameter.__class__ = ReleasedParameter
