"""The weights of one bucket, as a flat copy that can travel while they are in use."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.core.gradients import BucketGradients


class BucketWeights:
    """Either `read`, change the copy and `write`; or `lend`, change the copy and `take_back`.

    Parameters are written through `.data`, so that a graph that has saved them stays valid.
    """

    def __init__(self, gradients: BucketGradients) -> None:
        self.bucket, self._parameters = gradients.bucket, gradients.parameters
        self.state: dict[str, Any] = {}  # the algorithm's
        self._when_lent: Tensor | None = None

    @cached_property
    def _flat(self) -> Tensor:
        return torch.empty(self.bucket.offsets[-1], dtype=self.bucket.dtype, device=self._parameters[0].device)

    @cached_property
    def _views(self) -> list[Tensor]:
        places = zip(self.bucket.members, self.bucket.offsets, strict=False)
        return [member.geometry.view(self._flat, offset) for member, offset in places]

    def _data(self) -> list[Tensor]:
        return [parameter.data for parameter in self._parameters]

    def read(self) -> Tensor:
        _private_torch.foreach_copy_(self._views, self._data())
        return self._flat

    def write(self) -> None:
        _private_torch.foreach_copy_(self._data(), self._views)

    def lend(self) -> Tensor:
        """The copy, with any change that has not been taken back yet."""
        earlier = None if self._when_lent is None else self._flat - self._when_lent
        self._when_lent = self.read().clone()
        return self._flat if earlier is None else self._flat.add_(earlier)

    def take_back(self) -> None:
        """Add the copy's change to the weights, which so keep what has happened to them meanwhile."""
        if self._when_lent is not None:
            self._flat.sub_(self._when_lent)
            _private_torch.foreach("add_")(self._data(), self._views)
            self._when_lent = None
