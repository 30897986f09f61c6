"""The gradients of one bucket: how they are averaged, and where the average is kept."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.agreement import Tally
from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.transfer import Transfer
from lightning_zero.core.feedback import ErrorFeedback
from lightning_zero.core.layout import Bucket, Piece
from lightning_zero.core.stand_in import GradientShard, ShardStatus, StandIn
from lightning_zero.core.wire import Wire, gather_whole


class MovedGradient(NamedTuple):
    """A sharded gradient on its way to another bucket."""

    key: int
    reduced: Tensor
    local: Tensor | None


class BucketGradients(ABC):
    """In each backward pass: `open`, `send` (again, if a gradient comes late), wait for the transfer, `close`."""

    def __init__(
        self, bucket: Bucket, parameters: list[Tensor], collectives: Collectives, wire_dtype: torch.dtype | None
    ) -> None:
        self.bucket, self.parameters = bucket, parameters
        self.present = [False] * len(parameters)  # which gradients this rank had, in this pass
        self.unreduced = False  # a backward pass under `no_sync` has added to them
        self.reductions = 0
        self.mid_window = False
        self.collectives = collectives
        self._wire_dtype = wire_dtype if wire_dtype and bucket.dtype.is_floating_point else bucket.dtype
        self._divisor = bucket.members[0].divisor or dist.get_world_size()
        self.feedback = ErrorFeedback.of(bucket, collectives, self._divisor)

    def open(self) -> None:
        self.present = [False] * len(self.parameters)
        if self.feedback is not None:
            self.feedback.begin_pass(any(self.kept()), self.mid_window)

    def note_present(self) -> None:
        """Count the gradients that came after `send`."""
        self.present = [was or p.grad is not None for was, p in zip(self.present, self.parameters, strict=True)]

    @abstractmethod
    def send(self) -> Transfer:
        """Take the gradients off the parameters, and start to average them."""

    @abstractmethod
    def close(self, used: Sequence[int], mid_window: bool) -> None:
        """Put the averages on the parameters, except on those that no rank has `used`."""

    def settle(self) -> None:  # noqa: B027
        """Before a step, finish what a pass under `no_sync` has put off. Every rank calls it."""

    def abandon(self) -> None:  # noqa: B027
        """Forget what was sent in a pass that failed."""

    def piece(self, piece: Piece) -> Tensor | None:
        """This rank's piece of whatever `p.grad` is now."""
        gradient = self.parameters[piece.position].grad
        return None if gradient is None else piece.of_whole(gradient.detach().to_dense())

    def kept(self) -> list[bool]:
        """Per member, whether this rank still has its piece of an earlier average."""
        return []

    def unshared(self) -> list[Tensor | None]:
        """Per member, the part of its gradient that may differ between ranks."""
        return [parameter.grad for parameter in self.parameters]

    def inherit(self, old: BucketGradients) -> None:
        """Take over the history of a bucket that had some of these members."""
        self.unreduced |= old.unreduced
        self.reductions = max(self.reductions, old.reductions)
        self.mid_window = old.mid_window

    def move_out(self) -> Iterator[MovedGradient]:
        """Give up the gradients that cannot just stay on their parameters. Every rank calls it."""
        return iter(())

    def move_in(self, position: int, gradient: MovedGradient) -> None:
        whole = gradient.reduced.clone()
        self.parameters[position].grad = whole if gradient.local is None else whole.add_(gradient.local)

    def drop(self) -> None:  # noqa: B027
        """Leave nothing of ours on the parameters."""

    def _take(self) -> list[Tensor | None]:
        gradients = [parameter.grad for parameter in self.parameters]
        for position, gradient in enumerate(gradients):
            if gradient is not None:
                self.parameters[position].grad = None
                self.present[position] = True
        return gradients

    def _take_dense(self) -> list[Tensor | None]:
        return [
            gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient
            for gradient in self._take()
        ]


class _KeptWhole(BucketGradients):
    """Every rank ends with real, whole averages, as under DDP."""

    _totals: list[Tensor] | None = None

    def _add_round(self, averages: list[Tensor]) -> None:
        earlier = self._totals
        self._totals = averages if earlier is None else [old + new for old, new in zip(earlier, averages, strict=True)]

    def close(self, used: Sequence[int], mid_window: bool) -> None:
        totals, self._totals = self._totals, None
        if totals is not None:
            for parameter, total, is_used in zip(self.parameters, totals, used, strict=True):
                parameter.grad = total if is_used else None

    def abandon(self) -> None:
        self._totals = None


class WholeGradients(_KeptWhole):
    def __init__(
        self, bucket: Bucket, parameters: list[Tensor], collectives: Collectives, wire_dtype: torch.dtype | None
    ) -> None:
        super().__init__(bucket, parameters, collectives, wire_dtype)
        self._wire = Wire(bucket, collectives, self._wire_dtype)

    def send(self) -> Transfer:
        gradients = [self._conform(position, gradient) for position, gradient in enumerate(self._take_dense())]
        segments = self._wire.pack(gradients)

        def finish() -> None:
            self._wire.unpack(gradients, self._wire.staged)
            self._add_round(gradients)

        return self.collectives.all_reduce(segments, self._divisor).then(finish)

    def _conform(self, position: int, gradient: Tensor | None) -> Tensor:
        """A tensor that the average can be written into."""
        geometry = self.bucket.members[position].geometry
        if gradient is None:
            return geometry.view(torch.zeros(geometry.numel, dtype=geometry.dtype, device=self.collectives.device))
        return gradient if gradient.stride() == geometry.stride else geometry.view(geometry.flatten(gradient))


class SparseGradients(_KeptWhole):
    """One embedding table. Ranks exchange their rows, so the host must wait to learn how many there are."""

    def send(self) -> Transfer:
        (gradient,), (parameter,), collectives = self._take(), self.parameters, self.collectives
        if gradient is None:
            rows, values = parameter.new_empty(0, dtype=torch.int64), parameter.new_empty(0, *parameter.shape[1:])
        else:
            gradient = (gradient if gradient.is_sparse else gradient.to_sparse(1)).coalesce()
            rows, values = gradient.indices()[0], gradient.values() / self._divisor
        own = [len(rows) * (rank == collectives.rank) for rank in range(collectives.size)]
        counts = Tally(own, collectives.device, collectives.group).read()
        total = torch.sparse_coo_tensor(
            self._join(rows, counts)[None], self._join(values, counts), parameter.shape, check_invariants=False
        )
        self._add_round([total.coalesce()])
        return Transfer([], [], collectives.device)

    def _join(self, own: Tensor, counts: list[int]) -> Tensor:
        padded = own.new_zeros(len(counts), max(*counts, 1), *own.shape[1:])
        padded[self.collectives.rank, : len(own)] = own
        bounds = [rank * padded[0].numel() for rank in range(len(counts) + 1)]
        self.collectives.all_gather([padded.view(-1)], bounds).wait()
        return torch.cat([part[:count] for part, count in zip(padded, counts, strict=True)])


class ShardedGradients(BucketGradients):
    """Each rank keeps its chunk of the averages, and `p.grad` is a stand-in."""

    def __init__(
        self,
        bucket: Bucket,
        parameters: list[Tensor],
        collectives: Collectives,
        wire_dtype: torch.dtype | None,
        names: Sequence[str],
        status: ShardStatus,
    ) -> None:
        super().__init__(bucket, parameters, collectives, wire_dtype)
        self._wire = Wire(bucket, collectives, self._wire_dtype)
        self._chunk = torch.empty(bucket.chunk_size, dtype=bucket.dtype, device=collectives.device)
        norm_dtype = torch.promote_types(bucket.dtype.to_real(), torch.float32)
        self._norms = self._chunk.new_zeros(len(parameters), dtype=norm_dtype)
        self._status = status
        self._pieces = {piece.position: piece.of_chunk(self._chunk) for piece in bucket.pieces}
        self._shards = [
            GradientShard(name, member.geometry, self._pieces.get(position), norm, self._status)
            for position, (name, member, norm) in enumerate(zip(names, bucket.members, self._norms, strict=True))
        ]
        self._stand_ins = [StandIn(shard, self._chunk) for shard in self._shards]
        self._held = [False] * len(parameters)  # which members have an average from an earlier pass
        self._accumulates = False

    def _standing(self) -> list[bool]:
        """Which stand-ins are still in place; setting `p.grad` clears the shard."""
        return [p.grad is stand_in for p, stand_in in zip(self.parameters, self._stand_ins, strict=True)]

    def open(self) -> None:
        super().open()
        self._held = self._standing()
        self._accumulates = any(self._held)
        if not self._accumulates:
            if self._wire.dtype == self._chunk.dtype:
                self.collectives.expect(self._wire.sizes, self.bucket.bounds, self._chunk, self.bucket.key)
            return
        for parameter, shard, held in zip(self.parameters, self._shards, self._held, strict=True):
            if held:
                parameter.grad, shard.local = shard.local, None
        if stale := [piece for position, piece in self._pieces.items() if not self._held[position]]:
            _private_torch.foreach_zero_(stale)

    def send(self) -> Transfer:
        segments = self._wire.pack(self._take_dense())
        accumulates, self._accumulates = self._accumulates, True
        in_place = not accumulates and self._wire.dtype == self._chunk.dtype
        total = self._chunk if in_place else torch.empty_like(self._chunk, dtype=self._wire.dtype)

        def finish() -> None:
            self._wire.release()
            if accumulates:
                self._chunk.add_(total)
            elif not in_place:
                self._chunk.copy_(total)

        return self.collectives.reduce_scatter(
            segments, self.bucket.bounds, total, self._divisor, self.bucket.key
        ).then(finish)

    def close(self, used: Sequence[int], mid_window: bool) -> None:
        self._status.mid_window = self.mid_window = mid_window
        for parameter, stand_in, is_used, held in zip(self.parameters, self._stand_ins, used, self._held, strict=True):
            shard = stand_in.shard
            shard.local, shard.clamped, shard.zeroed = None, False, False
            parameter.grad = stand_in if is_used or held else None

    def piece(self, piece: Piece) -> Tensor | None:
        stand_in = self._stand_ins[piece.position]
        if self.parameters[piece.position].grad is not stand_in:
            return super().piece(piece)
        reduced, local = self._pieces[piece.position], stand_in.shard.local
        return reduced if local is None else reduced + piece.of_whole(local)

    def kept(self) -> list[bool]:
        return [standing and not shard.zeroed for standing, shard in zip(self._standing(), self._shards, strict=True)]

    def unshared(self) -> list[Tensor | None]:
        return [gradient.shard.local if isinstance(gradient, StandIn) else gradient for gradient in super().unshared()]

    def move_out(self) -> Iterator[MovedGradient]:
        standing = self._standing()
        self.drop()
        if any(standing):
            wholes = gather_whole(self.bucket, list(self._pieces.values()), self.bucket.dtype, self.collectives)
            for member, whole, shard, held in zip(self.bucket.members, wholes, self._shards, standing, strict=True):
                if held:
                    yield MovedGradient(member.key, whole, shard.local)

    def move_in(self, position: int, gradient: MovedGradient) -> None:
        shard = self._shards[position]
        if shard.piece is not None:
            piece = self.bucket.pieces[position - self.bucket.pieces[0].position]
            shard.piece.copy_(piece.of_whole(gradient.reduced))
        shard.local, self._status.mid_window = gradient.local, self.mid_window
        self.parameters[position].grad = self._stand_ins[position]

    def drop(self) -> None:
        for parameter in self.parameters:
            if isinstance(parameter.grad, StandIn):
                parameter.grad = None

    @property
    def _norm_input_dtype(self) -> torch.dtype:
        return torch.promote_types(self.bucket.dtype, torch.float32)

    def _write_piece_norms(self, norms: Tensor) -> None:
        if self._pieces:
            first = self.bucket.pieces[0].position  # a chunk's members are neighbours
            own = _private_torch.foreach_norm(list(self._pieces.values()), 2, self._norm_input_dtype)
            norms[first : first + len(own)] = torch.stack(own)
            if self.collectives.copies > 1:
                norms.div_(self.collectives.copies**0.5)


def share_norms(buckets: Sequence[BucketGradients], collectives: Collectives) -> None:
    """Give every rank the norm of each whole gradient, in one small collective, so that asking later needs none.

    For a split parameter that is the norm of all its parts together.
    """
    sharded = [bucket for bucket in buckets if isinstance(bucket, ShardedGradients) and bucket._status.has_norms]
    if not sharded:
        return
    sizes = [len(bucket.parameters) for bucket in sharded]
    norms = torch.zeros(sum(sizes), dtype=torch.float64, device=collectives.device)
    parts = norms.split(sizes)
    for bucket, part in zip(sharded, parts, strict=True):
        bucket._write_piece_norms(part)
    dist.all_reduce(norms.square_(), group=collectives.group)
    norms.sqrt_()
    _private_torch.foreach_copy_([bucket._norms for bucket in sharded], list(parts))
