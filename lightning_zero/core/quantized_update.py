"""A step whose result reaches the other ranks as a quantized change."""

from __future__ import annotations

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.quantization import BLOCK, ROW_BYTES, blocks_in, decode, encode, new_message
from lightning_zero.comm.quantized import QuantizedCollectives
from lightning_zero.comm.transfer import Window
from lightning_zero.core.gradients import BucketGradients
from lightning_zero.core.masters import MASTER, WEIGHT_ERROR, weight_error
from lightning_zero.core.update import BucketUpdate


class QuantizedUpdate(BucketUpdate):
    """The optimizer steps an exact copy of this rank's chunk, and the weights follow it.

    The owner sends the difference between the two, and every rank, the owner too, adds what that decodes to. So the
    replicas stay identical, and whatever rounding leaves out is part of the next difference.
    """

    @property
    def has_copies(self) -> bool:
        return True

    def _new_pieces(self) -> list[Tensor]:
        bucket = self.bucket
        # The weights as we left them, which tell where something else has written to them since.
        self._seen = torch.zeros(bucket.chunk_size, dtype=bucket.dtype, device=self.collectives.device)
        self._seen_pieces = [piece.of_chunk(self._seen) for piece in bucket.pieces]
        self._see_weights()
        self._exact = self._seen.to(torch.float32 if self.has_masters else bucket.dtype, copy=True)
        self._exact_pieces = [piece.of_chunk(self._exact) for piece in bucket.pieces]
        self._idle: list[int] = []
        return [piece.data for piece in self._exact_pieces]

    def _see_weights(self) -> None:
        if self._weights:
            _private_torch.foreach_copy_(self._seen_pieces, self._weights)

    def unbind(self) -> None:
        super().unbind()
        self._seen = self._exact = torch.empty(0)
        self._seen_pieces, self._exact_pieces = [seen.cpu() for seen in self._seen_pieces], []

    @torch.no_grad()
    def reconcile(self) -> None:
        if self.gradients is None:
            return
        for exact, seen, weight in zip(self._exact_pieces, self._seen_pieces, self._weights, strict=True):
            untouched = seen == weight
            if self.has_masters:  # the weights may have been loaded after their masters
                untouched |= exact.to(weight.dtype) == weight
            torch.where(untouched, exact, weight, out=exact)
        self._see_weights()

    def extras(self, with_errors: bool) -> list[dict[str, Tensor]]:
        extras = super().extras(with_errors)
        for extra, exact, seen in zip(extras, self.pieces, self._seen_pieces, strict=True):
            extra[WEIGHT_ERROR] = weight_error(exact.detach(), seen)
        return extras

    def restore(self, index: int, extras: dict[str, Tensor]) -> None:
        super().restore(index, {key: value for key, value in extras.items() if key != WEIGHT_ERROR})
        if self.gradients is None or WEIGHT_ERROR not in extras:
            return
        exact, seen, weight = self._exact_pieces[index], self._seen_pieces[index], self._weights[index]
        error = extras[WEIGHT_ERROR].to(exact.device)
        if not self.has_masters:
            exact.copy_(seen.copy_(weight) + error)
        elif MASTER in extras:
            seen.copy_(exact - error)

    @torch.no_grad()
    def take_back(self) -> None:
        self._idle = [index for index, tensor in enumerate(self.pieces) if tensor.grad is None]
        self._take_back_into(self._exact_pieces)

    def share(self, window: Window, skipped: Tensor | None) -> None:
        sizes = [stop - start for start, stop in pairwise(self.bucket.bounds)]
        rows = list(accumulate(map(blocks_in, sizes), initial=0))
        message, rank = new_message(rows[-1], self.collectives.device), self.bucket.rank
        encode(self._change(skipped), out=message[rows[rank] : rows[rank + 1]])

        def apply() -> None:
            assert self._wire is not None
            (flat,) = self._wire.pack(self._data)
            changes = decode(message, flat.new_empty(rows[-1] * BLOCK, dtype=torch.float32))
            for chunk, row in zip(flat.split(sizes), rows, strict=False):
                chunk += changes[row * BLOCK : row * BLOCK + len(chunk)]
            self._wire.unpack(self._data, self._wire.staged)
            self._see_weights()

        window.add(self.collectives.all_gather([message.view(-1)], [row * ROW_BYTES for row in rows]).then(apply))

    def _change(self, skipped: Tensor | None) -> Tensor:
        """A weight that the optimizer has not stepped stays as it is."""
        change = weight_error(self._exact, self._seen)
        if self._idle:
            _private_torch.foreach_zero_([self.bucket.pieces[index].of_chunk(change) for index in self._idle])
        return change if skipped is None else change.masked_fill_(skipped, 0)


def update_for(gradients: BucketGradients, chunk: Tensor | None, wants_masters: bool) -> BucketUpdate:
    is_quantized = isinstance(gradients.collectives, QuantizedCollectives)
    return (QuantizedUpdate if is_quantized else BucketUpdate)(gradients, chunk, wants_masters)
