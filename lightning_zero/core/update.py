"""The parameters of one bucket, as an optimizer's step sees them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from lightning_zero.comm.transfer import Window
from lightning_zero.core import masters
from lightning_zero.core.gradients import BucketGradients
from lightning_zero.core.wire import Wire


class BucketUpdate:
    """Lends the optimizer this rank's pieces, and then shares them with the other ranks.

    The pieces are views of the weights, so whatever a callback writes to those counts; or they are their masters.

    Args:
        chunk: At stage 3, where this rank's weights lie. There is then nothing to share.
    """

    def __init__(self, gradients: BucketGradients, chunk: Tensor | None, wants_masters: bool) -> None:
        self.bucket, self.parameters, self.chunk = gradients.bucket, gradients.parameters, chunk
        self.gradients: BucketGradients | None = gradients
        self.has_masters = wants_masters and self.bucket.dtype in masters.SIXTEEN_BITS
        self.seen_reductions = 0
        # By piece, how far a compressed run's checkpoint left the weights behind their masters, until they next step.
        self._weight_errors: dict[int, Tensor] = {}
        self.collectives, self.feedback = gradients.collectives, gradients.feedback
        self._wire = Wire(self.bucket, self.collectives) if chunk is None and self.collectives.size > 1 else None
        own = {piece.position: piece.is_whole for piece in self.bucket.pieces}
        staged = self._wire.staged if self._wire else []
        self._outgoing = [position for position in staged if position in own]
        self._incoming = [position for position in staged if not own.get(position)]
        self._find_weights()
        self.pieces = self._new_pieces()
        for tensor, piece in zip(self.pieces, self.bucket.pieces, strict=True):
            vars(tensor.requires_grad_()).update(vars(self.parameters[piece.position]))  # some optimizers read marks

    @property
    def has_copies(self) -> bool:
        """Whether the pieces have memory of their own."""
        return self.has_masters

    @property
    def extra_keys(self) -> list[str]:
        keys = [masters.MASTER] * self.has_masters + [masters.WEIGHT_ERROR] * self.has_copies
        return keys if self.feedback is None else [*keys, masters.GRADIENT_ERROR]

    def _new_pieces(self) -> list[Tensor]:
        return [weight.float() if self.has_masters else weight.data for weight in self._weights]

    def _find_weights(self) -> None:
        if self.chunk is None:
            self._data = [parameter.data for parameter in self.parameters]
            self._weights = [piece.of_whole(self._data[piece.position]) for piece in self.bucket.pieces]
        else:
            self._weights = [piece.of_chunk(self.chunk) for piece in self.bucket.pieces]

    def bind(self) -> None:
        """Follow the parameters to wherever their data now lies."""
        self._find_weights()
        if not self.has_copies:
            for tensor, weight in zip(self.pieces, self._weights, strict=True):
                tensor.data = weight

    def unbind(self) -> None:
        """Keep only the layout and the extras, so that the module's memory can be freed."""
        self.reconcile()
        self.gradients, self.chunk, self._data, self._weights = None, None, [], []
        for tensor in self.pieces:
            tensor.grad, tensor.data = None, tensor.data.cpu() if self.has_copies else tensor.new_empty(0)
        self._weight_errors = {index: error.cpu() for index, error in self._weight_errors.items()}
        if self.feedback is not None:
            self.feedback.move_to_cpu()

    def reconcile(self) -> None:
        if self.has_masters and self.gradients is not None:
            for index, (master, weight) in enumerate(zip(self.pieces, self._weights, strict=True)):
                masters.reconcile(master, weight, self._weight_errors.get(index))

    def extras(self, with_errors: bool) -> list[dict[str, Tensor]]:
        """Per piece, our state besides the optimizer's. `with_errors` it communicates."""
        self.reconcile()
        extras = [{masters.MASTER: piece.detach()} if self.has_masters else {} for piece in self.pieces]
        for index, error in self._weight_errors.items():
            extras[index][masters.WEIGHT_ERROR] = error
        if with_errors and self.feedback is not None:
            unsent = self.feedback.unsent()
            for extra, piece in zip(extras, self.bucket.pieces, strict=True):
                extra[masters.GRADIENT_ERROR] = piece.of_chunk(unsent)
        return extras

    def restore(self, index: int, extras: dict[str, Tensor]) -> None:
        """Take those extras of a piece that have a use here."""
        if self.has_masters and masters.MASTER in extras:
            master = self.pieces[index].data.copy_(extras[masters.MASTER])
            self._weight_errors.pop(index, None)
            if masters.WEIGHT_ERROR in extras:
                self._weight_errors[index] = extras[masters.WEIGHT_ERROR].to(master.device)
        if self.feedback is not None and masters.GRADIENT_ERROR in extras:
            self.feedback.restore(self.bucket.pieces[index], extras[masters.GRADIENT_ERROR])

    def is_active(self) -> bool:
        return any(parameter.requires_grad or parameter.grad is not None for parameter in self.parameters)

    def lend_gradients(self) -> None:
        assert self.gradients is not None
        self.gradients.settle()
        self.reconcile()
        for tensor, piece in zip(self.pieces, self.bucket.pieces, strict=True):
            gradient = self.gradients.piece(piece)
            tensor.grad = gradient.float() if self.has_masters and gradient is not None else gradient

    @torch.no_grad()
    def take_back(self) -> None:
        if not self.has_masters:
            self._take_back_into(self._weights)
            return
        # A weight that has not been stepped stays as it is, since a frozen bucket is not sent to the other ranks.
        self._weight_errors = {i: error for i, error in self._weight_errors.items() if self.pieces[i].grad is None}
        self._take_back_into(self.pieces)
        current = [index for index in range(len(self.pieces)) if index not in self._weight_errors]
        masters.publish([self.pieces[index] for index in current], [self._weights[index] for index in current])

    def _take_back_into(self, homes: list[Tensor]) -> None:
        for tensor, home in zip(self.pieces, homes, strict=True):
            tensor.grad = None
            if tensor.data_ptr() != home.data_ptr():  # the optimizer assigned to `.data`
                tensor.data = home.copy_(tensor)

    def share(self, window: Window, skipped: Tensor | None) -> None:
        """`skipped` says, on the device, whether a fused optimizer found an overflow and changed nothing."""
        if (wire := self._wire) is not None:
            transfer = self.collectives.all_gather(wire.pack(self._data, self._outgoing), self.bucket.bounds)
            window.add(transfer.then(lambda: wire.unpack(self._data, self._incoming)), wire.is_heavy)

    def mark_changed(self) -> None:
        """Let autograd refuse a graph that saved the old values, as it does after a plain step."""
        changed: list[Tensor] = [parameter for parameter in self.parameters if parameter.grad is not None]
        increment_version(changed)
