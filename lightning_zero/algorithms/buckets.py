"""A bucket's gradients or weights as the one flat tensor that an algorithm exchanges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.transfer import Transfer
from lightning_zero.core.gradients import BucketGradients, WholeGradients


class FlatCopy:
    """Each member starts at a multiple of `alignment`, with zeros between. It has memory from `read` to `release`."""

    def __init__(self, gradients: BucketGradients, alignment: int) -> None:
        geometries = [member.geometry for member in gradients.bucket.members]
        starts = [0, *accumulate(-(-geometry.numel // alignment) * alignment for geometry in geometries)]
        ends = [start + geometry.numel for start, geometry in zip(starts, geometries, strict=False)]
        self.flat = torch.empty(ends[-1], dtype=gradients.bucket.dtype, device=gradients.collectives.device)
        self.views = [geometry.view(self.flat, start) for start, geometry in zip(starts, geometries, strict=False)]
        self._gaps = [self.flat[end:start] for end, start in zip(ends[:-1], starts[1:], strict=False) if end < start]
        self.release()

    def read(self, tensors: list[Tensor]) -> Tensor:
        if not (storage := self.flat.untyped_storage()).nbytes():
            storage.resize_(self.flat.nbytes)
        _private_torch.foreach_copy_(self.views, tensors)
        if self._gaps:
            _private_torch.foreach_zero_(self._gaps)
        return self.flat

    def write(self, tensors: list[Tensor]) -> None:
        _private_torch.foreach_copy_(tensors, self.views)

    def release(self) -> None:
        self.flat.untyped_storage().resize_(0)


class ExchangedGradients(WholeGradients):
    """Gradients for which `exchange(flat, state)` takes the place of the all-reduce."""

    def __init__(
        self, arguments: Sequence[Any], exchange: Callable[[Tensor, dict[str, Any]], Transfer], alignment: int
    ) -> None:
        super().__init__(*arguments)
        self._exchange = exchange
        self._state: dict[str, Any] = {}
        self._copy = FlatCopy(self, alignment) if len(self.parameters) > 1 else None

    def send(self) -> Transfer:
        gradients = [self._conform(position, gradient) for position, gradient in enumerate(self._take_dense())]
        if (copy := self._copy) is None:
            transfer = self._exchange(self.bucket.members[0].geometry.flatten(gradients[0]), self._state)
        else:
            transfer = self._exchange(copy.read(gradients), self._state)
            transfer.then(lambda: copy.write(gradients)).then(copy.release)
        return transfer.then(lambda: self._add_round(gradients))


class BucketWeights:
    """Either `read`, change the copy and `write`; or `lend`, change the copy while training goes on, and `take_back`.

    Parameters are written through `.data`, so that a graph that has saved them stays valid.
    """

    def __init__(self, gradients: BucketGradients, alignment: int) -> None:
        self.family = gradients.bucket.members[0].family
        self.state: dict[str, Any] = {}  # the algorithm's
        self._gradients, self._alignment = gradients, alignment
        self._when_lent: Tensor | None = None

    @cached_property
    def _copy(self) -> FlatCopy:
        return FlatCopy(self._gradients, self._alignment)

    def _data(self) -> list[Tensor]:
        return [parameter.data for parameter in self._gradients.parameters]

    def read(self) -> Tensor:
        return self._copy.read(self._data())

    def write(self) -> None:
        self._copy.write(self._data())

    def lend(self) -> Tensor:
        """The copy, with any change that has not been taken back yet."""
        earlier = None if self._when_lent is None else self._copy.flat - self._when_lent
        self._when_lent = self.read().clone()
        return self._copy.flat if earlier is None else self._copy.flat.add_(earlier)

    def take_back(self) -> None:
        """Add the copy's change to the weights, which so keep what has happened to them meanwhile."""
        if self._when_lent is not None:
            self._copy.flat.sub_(self._when_lent)
            _private_torch.foreach("add_")(self._data(), self._copy.views)
            self._when_lent = None
