"""The parameters of one bucket, as an optimizer's step sees them."""

from __future__ import annotations

from torch import Tensor
from torch.autograd.graph import increment_version

from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.transfer import Window
from lightning_zero.core.gradients import BucketGradients
from lightning_zero.core.wire import Wire


class BucketUpdate:
    """Lends the optimizer this rank's pieces, and then shares them with the other ranks.

    The pieces are views of the parameters, which stay the only copy: whatever a callback writes to them counts.
    """

    def __init__(self, gradients: BucketGradients, collectives: Collectives) -> None:
        self.bucket, self.parameters = gradients.bucket, gradients.parameters
        self.gradients: BucketGradients | None = gradients
        self.seen_reductions = 0
        self._collectives = collectives
        self._wire = Wire(self.bucket, collectives)
        own = {piece.position: piece for piece in self.bucket.pieces}
        self._outgoing = [position for position in self._wire.staged if position in own]
        self._incoming = [
            position for position in self._wire.staged if not (position in own and own[position].is_whole)
        ]
        self.pieces = [self.parameters[piece.position].new_empty(0) for piece in self.bucket.pieces]
        self.bind()

    def bind(self) -> None:
        """Follow the parameters to wherever their data now lies."""
        self._data = [parameter.data for parameter in self.parameters]
        for tensor, piece in zip(self.pieces, self.bucket.pieces, strict=True):
            tensor.data = piece.of_whole(self._data[piece.position])
            vars(tensor).update(vars(self.parameters[piece.position]))  # some optimizers read marks on parameters
            tensor.requires_grad_()
        self._addresses = [tensor.data_ptr() for tensor in self.pieces]

    def unbind(self) -> None:
        """Keep only the layout, so that the module's memory can be freed."""
        self.gradients, self._data = None, []
        for tensor in self.pieces:
            tensor.grad, tensor.data = None, tensor.new_empty(0)

    def is_active(self) -> bool:
        return any(parameter.requires_grad or parameter.grad is not None for parameter in self.parameters)

    def lend_gradients(self) -> None:
        assert self.gradients is not None
        for tensor, piece in zip(self.pieces, self.bucket.pieces, strict=True):
            tensor.grad = self.gradients.piece(piece)

    def take_back(self) -> None:
        for tensor, address, piece in zip(self.pieces, self._addresses, self.bucket.pieces, strict=True):
            tensor.grad = None
            if tensor.data_ptr() != address:  # the optimizer assigned to `.data`
                tensor.data = piece.of_whole(self._data[piece.position]).copy_(tensor.data)

    def share(self, window: Window) -> None:
        segments = self._wire.pack(self._data, self._outgoing)
        transfer = self._collectives.all_gather(segments, self.bucket.bounds)
        window.add(transfer.then(lambda: self._wire.unpack(self._data, self._incoming)), self._wire.is_heavy)

    def mark_changed(self) -> None:
        """Let autograd refuse a graph that saved the old values, as it does after a plain step."""
        changed: list[Tensor] = [parameter for parameter in self.parameters if parameter.grad is not None]
        increment_version(changed)
