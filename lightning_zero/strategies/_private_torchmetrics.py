"""The one private torchmetrics API that the strategies rely on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torchmetrics.metric
from torch import Tensor

from lightning_zero.compatibility import Feature

_METRICS = Feature("Tensor parallelism")


@contextmanager
def gathering_every(step: int) -> Iterator[None]:
    """A metric with no `process_group` or `dist_sync_fn` of its own sees the states of every `step`-th rank.

    Metrics are built at any time and kept anywhere, and some copy themselves, so setting theirs would miss some.
    """
    names = vars(torchmetrics.metric)
    original = _METRICS.resolve("torchmetrics.metric:gather_all_tensors")

    def gather(result: Tensor, group: Any = None) -> list[Tensor]:
        return original(result, group)[:: step if group is None else 1]

    names["gather_all_tensors"] = gather
    try:
        yield
    finally:
        names["gather_all_tensors"] = original
