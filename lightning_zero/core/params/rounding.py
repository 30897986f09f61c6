"""All-gathers float32 weights in 16 bits, which halves their bytes, like FSDP2's `param_dtype`.

By default only the weights of linear and convolution layers are rounded, and only under autocast, which would round
them in the same way. Such a weight is *guarded*: it stays a `ShardedParameter` in its own forward pass, so that any
other use of it is seen. That use makes the unit *exact* first, by a second all-gather. With `gather_dtype`, the passes
compute with rounded values of all float32 parameters, and nothing is guarded.

The bucket shards stay in float32, and so do the full copies: rounding changes only what travels.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.comm.collectives import Collectives, equal_bounds
from lightning_zero.comm.streams import Handle
from lightning_zero.core.layout import LARGE_BYTES, SIXTEEN_BITS, Bucket
from lightning_zero.core.params.wrap_policy import ROOT_UNIT
from lightning_zero.core.placement import split_of
from lightning_zero.core.quantized import is_quantized

_AUTOCAST_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_HF_LINEAR = "transformers.pytorch_utils", "Conv1D"
_MOST_EXACT = 1 / 4  # the share of a bucket that may be sent in float32 as well


class GatherPrecision:
    """Decides which parameters are gathered in 16 bits, and in which passes."""

    def __init__(self, model: nn.Module, gather_dtype: object, device: torch.device) -> None:
        self._forced = gather_dtype if isinstance(gather_dtype, torch.dtype) and gather_dtype in SIXTEEN_BITS else None
        self._cast_by_autocast = _cast_by_autocast(model) if gather_dtype is None else set()
        self._device_type = device.type
        self._has_run = False

    def next_forward(self) -> torch.dtype | None:
        """Return the dtype of the all-gathers in the forward pass that is beginning, or None if they are exact."""
        # A guarded weight would break a compiled graph, and the first pass shows whether anything is compiled.
        may_guard = self._has_run and self._cast_by_autocast and not _private_torch.has_compiled()
        self._has_run = True
        return autocast_dtype(self._device_type) if may_guard else self._forced

    def for_bucket(self, bucket: Bucket, parameters: Sequence[Tensor]) -> RoundedGather | None:
        group_size = len(bucket.bounds) - 1
        # Quantized codes may be stored as float32, and rounding would destroy them.
        if bucket.dtype != torch.float32 or group_size == 1 or any(map(is_quantized, parameters)):
            return None
        if self._forced is not None:
            return RoundedGather(bucket, [True] * len(parameters), guards=False)
        rounded = [id(parameter) in self._cast_by_autocast for parameter in parameters]
        if bucket.unit == ROOT_UNIT or bucket.size * bucket.dtype.itemsize < LARGE_BYTES or not any(rounded):
            return None
        gather = RoundedGather(bucket, rounded, guards=True)
        return gather if gather.exact_numel * group_size <= bucket.size * _MOST_EXACT else None


def autocast_dtype(device_type: str) -> torch.dtype | None:
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    return dtype if dtype in SIXTEEN_BITS else None


def _cast_by_autocast(model: nn.Module) -> set[int]:
    """Return the ids of the weights that are expected to be read only through autocast's cast."""
    modules = list(model.modules())
    # A rank cannot ask for exact values while the others wait in a layer's own collective.
    if any(map(split_of, model.parameters())) or any(isinstance(module, nn.SyncBatchNorm) for module in modules):
        return set()
    holders = Counter(id(parameter) for module in modules for parameter in module.parameters(recurse=False))
    return {
        id(parameter)
        for module in modules
        if type(module) in _AUTOCAST_LAYERS or (type(module).__module__, type(module).__name__) == _HF_LINEAR
        for name, parameter in module.named_parameters(recurse=False)
        if name in ("weight", "bias") and holders[id(parameter)] == 1
    }


class _ExactRange(NamedTuple):
    """Elements of one bucket shard that are sent in float32."""

    rank: int
    start: int  # in the bucket
    stop: int
    offset: int  # in that rank's part of the float32 message


class RoundedGather:
    """The all-gather of one bucket in 16 bits. Entries that are not `rounded` follow in a small float32 message."""

    def __init__(self, bucket: Bucket, rounded: list[bool], guards: bool) -> None:
        self.rounded = rounded
        self.guards = guards
        self._bucket = bucket
        self._exact: list[_ExactRange] = []
        filled: Counter[int] = Counter()
        for position in (position for position, is_rounded in enumerate(rounded) if not is_rounded):
            start, end = bucket.offsets[position : position + 2]
            while start < end:
                rank = bisect_right(bucket.bounds, start) - 1
                stop = min(end, bucket.bounds[rank + 1])
                self._exact.append(_ExactRange(rank, start, stop, filled[rank]))
                filled[rank] += stop - start
                start = stop
        self.exact_numel = max(filled.values(), default=0)  # of each rank's part

    def start(
        self, own: Tensor, segments: Sequence[Tensor], starts: Sequence[int], dtype: torch.dtype, via: Collectives
    ) -> Handle:
        """Gather into `segments`, which begin at `starts`. With guards, this rank's own shard is left as it is."""
        bucket = self._bucket
        low, high = bucket.bounds[bucket.rank : bucket.rank + 2]
        message = own.new_empty(bucket.size, dtype=dtype)
        message[low:high] = own
        pending = [via.all_gather([message], bucket.bounds)]
        wanted = [(0, low), (high, bucket.size)] if self.guards else [(0, bucket.size)]
        received = [(start, message[start:stop]) for start, stop in wanted]
        if self._exact:
            exact = own.new_zeros(via.size, self.exact_numel)
            for rank, start, stop, offset in self._exact:
                part = exact[rank, offset : offset + stop - start]
                if rank == bucket.rank:
                    part.copy_(own[start - low : stop - low])
                else:
                    received.append((start, part))
            pending.append(via.all_gather([exact.view(-1)], equal_bounds(self.exact_numel, via.size)))

        @torch.no_grad()
        def unpack() -> None:
            for start, values in received:
                for origin, segment in zip(starts, segments, strict=True):
                    first = max(start, origin)
                    last = min(start + len(values), origin + len(segment))
                    if first < last:
                        segment[first - origin : last - origin] = values[first - start : last - start]

        return Handle(pending, [], via.device).then(unpack)
