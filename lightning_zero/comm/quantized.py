"""Reductions that send a byte per element."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.lanes import Lane
from lightning_zero.comm.quantization import BLOCK, ROW_BYTES, blocks_in, decode, encode, new_message
from lightning_zero.comm.transfer import Transfer


class QuantizedCollectives(Collectives):
    """Each rank encodes its one segment, in blocks counted from its start, and owners add up in float32.

    `all_gather` stays exact. So does a complex segment, and a group of one rank.

    Args:
        exact: Carries the messages.
        errors: For error feedback, zeros of the segment's size. It holds what this rank has not yet got across, which
            joins the next reduction; so these collectives then serve one bucket only.
        lane: By default that of `exact`.
    """

    def __init__(self, exact: Collectives, errors: Tensor | None = None, lane: Lane | None = None) -> None:
        super().__init__(exact.group, exact.device)
        self.exact, self.errors, self.lane = exact, errors, lane or exact.lane
        self.blocks_host, self.window_size = exact.blocks_host, exact.window_size
        self.bucket_bytes = exact.bucket_bytes

    def reduce_scatter(
        self, segments: Sequence[Tensor], bounds: Sequence[int], output: Tensor, divisor: float, tag: int | None = None
    ) -> Transfer:
        (flat,) = segments
        if self._stays_exact(flat):
            return self.exact.reduce_scatter(segments, bounds, output, divisor, tag)
        message = encode(flat, self.errors)
        parts = [message[start // BLOCK : blocks_in(stop)] for start, stop in pairwise(bounds)]
        inbox = message.new_empty(self.size, *parts[self.rank].shape)
        skipped = bounds[self.rank] % BLOCK  # a block that spans two chunks goes to both owners

        def add_up() -> None:
            total = decode(inbox, output.new_empty(skipped + len(output)) if skipped else output, divisor)
            output.copy_(total[skipped:])

        return self.exact.all_to_all(parts, inbox).then(add_up)

    def all_gather(self, segments: Sequence[Tensor], bounds: Sequence[int]) -> Transfer:
        return self.exact.all_gather(segments, bounds)

    def all_reduce(self, segments: Sequence[Tensor], divisor: float) -> Transfer:
        """Owners encode their results again, and every rank takes what that decodes to, so all get the same bits."""
        (flat,) = segments
        if self._stays_exact(flat):
            return self.exact.all_reduce(segments, divisor)
        rows = -(-blocks_in(len(flat)) // self.size)  # per owner
        message, inbox = new_message(2 * self.size * rows, self.device).view(2, self.size, rows, ROW_BYTES)
        own = slice(self.rank * rows * BLOCK, (self.rank + 1) * rows * BLOCK)

        def scatter() -> Transfer:
            encode(flat, self.errors, out=message.flatten(0, 1))
            return self.exact.all_to_all(message.unbind(), inbox)

        def gather() -> None:
            result = decode(inbox, torch.empty_like(flat[own], dtype=torch.float32), divisor)
            lost = None if self.errors is None else torch.zeros_like(self.errors[own])
            encode(result, lost, out=message[self.rank])
            transfer = self.exact.all_gather([message.view(-1)], range(0, message.numel() + 1, rows * ROW_BYTES))
            if self.errors is not None and lost is not None:
                self.errors[own].add_(lost, alpha=divisor)
            transfer.wait()
            decode(message.flatten(0, 1), flat)

        return self.lane.run(scatter, gather, [flat, message], self.device)

    def _stays_exact(self, flat: Tensor) -> bool:
        return self.size == 1 or flat.is_complex() or not flat.numel()
