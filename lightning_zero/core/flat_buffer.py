"""Packs a bucket's tensors into the 1-D segments that the collectives take."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.collectives import Collectives
from lightning_zero.core.layout import LARGE_BYTES, Bucket


class FlatBuffer:
    """Turns one tensor per bucket entry into segments, and back.

    A *direct* entry is sent from its own memory. The others are *staged*: copied through a buffer that has memory only
    between `pack` and `release`. The views into it are made once, since making them costs more than the copies.
    """

    def __init__(self, bucket: Bucket, collectives: Collectives, dtype: torch.dtype | None = None) -> None:
        self.dtype = dtype or bucket.dtype
        self._layouts = [entry.layout for entry in bucket.entries]
        self._padding = bucket.size - bucket.offsets[-1]
        self._direct = self._choose_direct(bucket, collectives)
        self.staged = [position for position in range(len(bucket.entries)) if position not in self._direct]
        size = sum(self._layouts[position].numel for position in self.staged) + self._padding
        self._staging = torch.empty(size, dtype=self.dtype, device=collectives.device)
        self._views: dict[int, Tensor] = {}
        self._segments: list[int | Tensor] = []
        self._lay_out()
        self.sizes = [self._layouts[s].numel if isinstance(s, int) else s.numel() for s in self._segments]
        self.release()

    def _choose_direct(self, bucket: Bucket, collectives: Collectives) -> set[int]:
        if self.dtype != bucket.dtype:
            return set()
        if len(bucket.entries) == 1 and not self._padding:
            return {0}
        large = {position for position, layout in enumerate(self._layouts) if layout.nbytes >= LARGE_BYTES}
        return large if collectives.takes_segments else set()

    def _lay_out(self) -> None:
        offset = 0
        padding_position = len(self._layouts)
        for direct, positions in groupby(range(padding_position + 1), key=self._direct.__contains__):
            if direct:
                self._segments += positions
                continue
            start = offset
            for position in positions:
                if position == padding_position:
                    offset += self._padding
                else:
                    self._views[position] = self._layouts[position].view(self._staging, offset)
                    offset += self._layouts[position].numel
            if offset > start:
                self._segments.append(self._staging[start:offset])

    def pack(self, tensors: Sequence[Tensor | None], positions: Iterable[int] | None = None) -> list[Tensor]:
        """Return the segments for `tensors`, with zeros for each None.

        If `positions` is given, only those staged entries are copied, and the rest of the buffer is uninitialized.
        """
        self._staging.untyped_storage().resize_(self._staging.nbytes)
        if positions is None:
            positions = [position for position in self.staged if tensors[position] is not None]
            if len(positions) < len(self.staged):
                self._staging.zero_()
            elif self._padding:
                self._staging[-self._padding :].zero_()
        if positions := list(positions):
            sources = [tensor for position in positions if (tensor := tensors[position]) is not None]
            _private_torch.foreach_copy_([self._views[position] for position in positions], sources)
        return [self._flatten(part, tensors[part]) if isinstance(part, int) else part for part in self._segments]

    def _flatten(self, position: int, tensor: Tensor | None) -> Tensor:
        layout = self._layouts[position]
        return self._staging.new_zeros(layout.numel) if tensor is None else layout.flatten(tensor.to(self.dtype))

    def unpack(self, tensors: Sequence[Tensor], positions: Sequence[int]) -> None:
        """Copy the staged entries at `positions` back into `tensors`, and free the staging buffer."""
        if positions:
            views = [self._views[position] for position in positions]
            _private_torch.foreach_copy_([tensors[position] for position in positions], views)
        self.release()

    def release(self) -> None:
        self._staging.untyped_storage().resize_(0)


def gather_full(
    bucket: Bucket, param_shards: Sequence[Tensor | None], dtype: torch.dtype, collectives: Collectives
) -> list[Tensor]:
    """All-gather the parameter shards into one full tensor per entry. The results are views of one new buffer."""
    flat = torch.zeros(bucket.size, dtype=dtype, device=collectives.device)
    bucket_shard = flat[bucket.bounds[bucket.rank] :]
    for param_shard, tensor in zip(bucket.param_shards, param_shards, strict=True):
        if tensor is not None:
            param_shard.of_bucket_shard(bucket_shard).copy_(tensor)
    collectives.all_gather([flat], bucket.bounds).wait()
    return [entry.layout.view(flat, bucket.offsets[position]) for position, entry in enumerate(bucket.entries)]
