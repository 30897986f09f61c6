"""Stage 3's bucket shards, when they live in the host's memory or on a disk."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from typing_extensions import override

from lightning_zero.comm import streams
from lightning_zero.core.layout import ParamShard
from lightning_zero.core.offload.transfers import Fetched
from lightning_zero.core.params.buffers import BucketShard, copy_all


class OffloadedBucketShard(BucketShard):
    """A bucket shard that comes to the device for each all-gather, and goes back only if the user has written to it."""

    _ahead: tuple[Fetched, int] | None = None  # with the number of drains when it was started

    @override
    def can_alias(self, start: int, stop: int) -> bool:
        return False

    @override
    def read_ahead(self) -> None:
        transfers = self.offload.transfers
        if self._ahead is None or self._ahead[1] != transfers.drains:
            self._forget_read_ahead()
            self._ahead = transfers.fetch([self.flat]), transfers.drains

    def _forget_read_ahead(self) -> None:
        ahead = self._ahead
        self._ahead = None
        if ahead is not None:
            ahead[0].wait()  # its memory is in use until then

    @override
    def on_device(self) -> Tensor:
        self.offload.trim_heap()
        self.offload.transfers.decide(self.flat)
        self.read_ahead()
        assert self._ahead is not None
        fetched, _ = self._ahead
        self._ahead = None
        return fetched.wait()[0]

    @override
    def update(self, own: Tensor, ranges: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        """A write through `.data` leaves no trace but the values, so they are compared."""

        def store() -> None:
            self._forget_read_ahead()
            self.offload.transfers.store([(self.flat, own)])

        pairs = list(map(_as_integers, ranges, values))
        if streams.has_streams(own.device) and pairs:
            has_changed = torch.stack([old.ne(new).any() for old, new in pairs]).any()
            copy_all(ranges, values)
            self.offload.transfers.store_if(has_changed, self.flat, store)
        elif not all(torch.equal(old, new) for old, new in pairs):
            copy_all(ranges, values)
            store()

    @override
    def _write(self, param_shard: ParamShard, values: Tensor) -> None:
        self.offload.transfers.decide(self.flat)
        self.offload.transfers.write(param_shard.of_bucket_shard(self.flat), values)

    @override
    def read(self, position: int) -> Tensor | None:
        self.offload.transfers.drain()
        home = super().read(position)
        return None if home is None else self.offload.transfers.read(home, to_host=True)


def _as_integers(old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """View both as the widest integers that fit. Those compare faster, and a NaN equals itself."""
    sizes = math.gcd(len(old), int(old.storage_offset()), int(new.storage_offset())) * old.itemsize
    dtype = next(each for each in (torch.int64, torch.int32, torch.int16, torch.uint8) if sizes % each.itemsize == 0)
    return old.view(dtype), new.view(dtype)
