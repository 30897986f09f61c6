"""Notices when ranks write different values to a sharded parameter.

Each rank keeps only its own shard of what it wrote, so the result would be a blend that no rank meant. Writes in a
unit's own forward pass are not checked, since that would cost a pass over the weights in every step.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_zero.core.lazy_tensor import is_mapped
from lightning_zero.core.replicas import bit_sums, digest

_SAMPLE = 256  # elements


class _Write(NamedTuple):
    """The sums of a parameter's bits. They stay on the device until the ranks compare them."""

    key: int
    before: Tensor | None  # if it is not known whether anything was written
    after: Tensor | None  # None if the values were not read in full
    sample: Tensor  # of the first elements


class WriteDigests(NamedTuple):
    """What a rank has written, as numbers for a round."""

    of_samples: int = 0
    of_values: int = 0
    is_incomplete: int = 0  # if this holds on any rank, only the samples can be compared


class WriteLog:
    """The parameters that this rank has changed since the ranks last compared, by a key that is the same on all."""

    def __init__(self) -> None:
        self._writes: list[_Write] = []
        self._watched: dict[int, tuple[Tensor, Tensor | None]] = {}  # each full value, and its sums before

    @property
    def is_watching(self) -> bool:
        return bool(self._watched)

    def record(self, key: int, values: Tensor, dtype: torch.dtype) -> None:
        """Note a load. Values that may be memory-mapped are only sampled, since a rank reads just its own shard."""
        after = None if is_mapped(values) else bit_sums(values.to(dtype))
        self._writes.append(_Write(key, None, after, bit_sums(_sample(values).to(dtype))))

    def watch(self, key: int, full: Tensor, is_written: bool) -> None:
        """Look at this full copy later: the user has written to it, or has a view through which they can."""
        if is_written:
            self._watched[key] = full, None
        elif key not in self._watched:
            self._watched[key] = full, bit_sums(full)

    def collect(self, keys: Iterable[int]) -> None:
        """Stop watching these parameters."""
        for key in keys if self._watched else ():
            if key in self._watched:
                full, before = self._watched.pop(key)
                self._writes.append(_Write(key, before, bit_sums(full), bit_sums(_sample(full))))

    def digests(self) -> WriteDigests:
        self.collect(list(self._watched))
        self._writes = [
            each._replace(before=None)
            for each in self._writes
            if each.before is None or each.after is None or not torch.equal(each.before, each.after)
        ]
        if not (latest := sorted({each.key: each for each in self._writes}.items())):
            return WriteDigests()
        return WriteDigests(
            digest([(key, each.sample.tolist()) for key, each in latest]),
            digest([each.after.tolist() for _, each in latest if each.after is not None]),
            any(each.after is None for _, each in latest),
        )

    def clear(self) -> None:
        self._writes = []


def _sample(values: Tensor) -> Tensor:
    while values.ndim > 1:
        values = values[0]
    return values.reshape(-1)[:_SAMPLE]
