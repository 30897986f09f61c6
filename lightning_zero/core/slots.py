"""The parameters that ranks keep in step."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.core.layout import Geometry, Member, Sharding, is_dense
from lightning_zero.core.placement import placement

NEVER = sys.maxsize


@dataclass(eq=False)
class Slot:
    """One parameter. Its key is its place in the list of slots, which is the same on every rank."""

    key: int
    name: str
    parameter: Tensor
    is_sparse: bool
    stays_whole: bool  # something besides the optimizer writes to it, and may do so differently on each rank
    planned: bool = False  # it has needed gradients at some time, so it has a bucket
    arrivals: int = 0  # gradients per backward pass, once one has been observed
    exchanges: int = NEVER  # those of the model's own layers that come before its gradient
    unit: int | None = None  # at stage 3, if its values can be sharded
    kept_geometry: Geometry | None = None  # while they are
    is_empty: bool = False  # it came from the meta device

    @property
    def geometry(self) -> Geometry:
        return self.kept_geometry or Geometry.of(self.parameter)

    @property
    def finest_sharding(self) -> Sharding:
        if self.is_sparse:
            return Sharding.SPARSE
        if self.kept_geometry is not None:
            return Sharding.SLICED
        is_plain = not self.stays_whole and type(self.parameter.data) is Tensor and is_dense(self.parameter)
        return Sharding.SLICED if is_plain else Sharding.REPLICATED

    def member(self, sharding: Sharding, family: tuple[int, ...], trains: bool) -> Member:
        where, unit = placement(self.parameter), self.unit if sharding < Sharding.REPLICATED else None
        return Member(self.key, self.geometry, sharding, family, unit, trains, where._replicas, where._divisor)


def synchronized_parameters(module: nn.Module) -> dict[str, Tensor]:
    ignored = _private_torch.names_ddp_ignores(module)
    return {name: parameter for name, parameter in module.named_parameters() if name not in ignored}


def find_new_slots(module: nn.Module, known: list[Slot]) -> list[Slot]:
    """Slots for the module's parameters that can have a gradient and have no slot yet."""
    seen = {id(slot.parameter) for slot in known}
    tables = [part for part in module.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
    sparse = {id(table.weight) for table in tables if table.sparse}
    renormalized = {id(table.weight) for table in tables if table.max_norm is not None}
    found = [
        (name, parameter)
        for name, parameter in synchronized_parameters(module).items()
        if id(parameter) not in seen and parameter.numel() and (parameter.is_floating_point() or parameter.is_complex())
    ]
    return [
        Slot(key, name, parameter, id(parameter) in sparse, id(parameter) in renormalized)
        for key, (name, parameter) in enumerate(found, len(known))
    ]


def mark_shared_memory(slots: list[Slot]) -> None:
    """Parameters that are views of the same elements each update them, so neither can be cut."""
    reach, reacher = 0, None
    for slot in sorted(
        (slot for slot in slots if slot.kept_geometry is None), key=lambda slot: slot.parameter.data_ptr()
    ):
        start = slot.parameter.data_ptr()
        if start and start < reach and reacher is not None:
            slot.stays_whole = reacher.stays_whole = True
        if start and start + slot.parameter.nbytes > reach:
            reach, reacher = start + slot.parameter.nbytes, slot
