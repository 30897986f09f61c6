"""Averages the gradients of one bucket, and keeps the result: in full, sparse, sharded or hybrid-sharded."""

from __future__ import annotations

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.collectives import Collectives, as_real
from lightning_zero.comm.hybrid import HybridCollectives
from lightning_zero.comm.streams import Handle
from lightning_zero.comm.sync.consensus import AllReduceMax
from lightning_zero.core.compression import ErrorFeedback
from lightning_zero.core.flat_buffer import FlatBuffer, gather_full
from lightning_zero.core.grads.sharded_grad import Deferred, GradientShard, ShardedGrad, ShardStatus
from lightning_zero.core.layout import Bucket, ParamShard
from lightning_zero.core.offload import Offload

_OWN_REFERENCES = max(map(sys.getrefcount, [object()]))  # to an object that only a list holds


class MovedGradient(NamedTuple):
    """A sharded gradient that was all-gathered to move to another bucket when the layout changes."""

    key: int
    reduced: Tensor
    local: Tensor | None


class GradBucket(ABC):
    """The gradients of one bucket.

    In each backward pass, call `open`, `reduce` (again for a late gradient), wait for the handle, and call `close`.
    """

    def __init__(
        self, bucket: Bucket, parameters: list[Tensor], collectives: Collectives, comm_dtype: torch.dtype | None
    ) -> None:
        self.bucket = bucket
        self.parameters = parameters
        self.present = [False] * len(parameters)  # which gradients this rank had, in this pass
        self.unreduced = False  # a backward pass under `no_sync` has added to them
        self.bypassed = False  # a backward pass that is not part of training has added to them, perhaps on one rank
        self.reductions = 0
        self.accumulating = False
        self.collectives = collectives
        self._comm_dtype = comm_dtype if comm_dtype and bucket.dtype.is_floating_point else bucket.dtype
        assert bucket.entries[0].divisor is not None
        self._divisor = bucket.entries[0].divisor
        self.feedback = ErrorFeedback.of(bucket, collectives, self._divisor)

    def open(self) -> None:
        self.present = [False] * len(self.parameters)
        if self.feedback is not None:
            self.feedback.begin_pass(any(self.kept()), self.accumulating)

    def note_present(self) -> None:
        """Mark the gradients that came after `reduce` as present."""
        self.present = [was or p.grad is not None for was, p in zip(self.present, self.parameters, strict=True)]

    def read_ahead(self) -> None:  # noqa: B027
        """Hint that this bucket is the next one to be reduced."""

    @abstractmethod
    def reduce(self) -> Handle:
        """Take the gradients off the parameters, and start to average them."""

    @abstractmethod
    def close(self, used: Sequence[int], accumulating: bool) -> None:
        """Put the averages on the parameters, except on those that no rank has `used`."""

    def settle(self) -> None:  # noqa: B027
        """Before a step, finish any reduction that a pass under `no_sync` deferred. Every rank must call it."""

    def abandon(self) -> None:  # noqa: B027
        """Discard the partial results of a backward pass that failed."""

    def gradient_of(self, param_shard: ParamShard) -> Tensor | None:
        """Return this rank's shard of the current `p.grad`, even if the user has replaced it."""
        gradient = self.parameters[param_shard.position].grad
        return None if gradient is None else param_shard.of_full(gradient.detach().to_dense())

    def home_of(self, param_shard: ParamShard) -> tuple[Tensor | None, Sequence[Deferred]]:
        """As `gradient_of`, but an offloaded shard stays where it is, and comes with the operations that it lacks."""
        return self.gradient_of(param_shard), ()

    def kept(self) -> list[bool]:
        """Per entry, whether this rank still has its shard of an earlier average. Empty for full gradients."""
        return []

    def unshared(self) -> list[Tensor | None]:
        """Per entry, the term of its gradient that may differ between ranks."""
        return [parameter.grad for parameter in self.parameters]

    def has_bypassing_terms(self) -> bool:
        return self.bypassed and any(term is not None for term in self.unshared())

    def inherit(self, old: GradBucket) -> None:
        """Take over the history of a bucket that had some of these entries."""
        self.unreduced |= old.unreduced
        self.bypassed |= old.bypassed
        self.reductions = max(self.reductions, old.reductions)
        self.accumulating = old.accumulating

    def move_out(self) -> Iterator[MovedGradient]:
        """Yield the gradients that cannot stay on their parameters in a new layout. Every rank must call it."""
        return iter(())

    def move_in(self, position: int, gradient: MovedGradient) -> None:
        full = gradient.reduced.clone()
        self.parameters[position].grad = full if gradient.local is None else full.add_(gradient.local)

    def drop(self) -> None:  # noqa: B027
        """Remove any `ShardedGrad` from the parameters."""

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


class _UnshardedGradBucket(GradBucket):
    """A bucket that leaves every rank with the full averaged gradients as plain tensors, as under DDP."""

    _totals: list[Tensor] | None = None

    def _add_reduction(self, averages: list[Tensor]) -> None:
        earlier = self._totals
        self._totals = averages if earlier is None else [old + new for old, new in zip(earlier, averages, strict=True)]

    def close(self, used: Sequence[int], accumulating: bool) -> None:
        totals = self._totals
        self._totals = None
        if totals is not None:
            for parameter, total, is_used in zip(self.parameters, totals, used, strict=True):
                parameter.grad = total if is_used else None

    def abandon(self) -> None:
        self._totals = None


class FullGradBucket(_UnshardedGradBucket):
    """All-reduces dense gradients."""

    def __init__(
        self, bucket: Bucket, parameters: list[Tensor], collectives: Collectives, comm_dtype: torch.dtype | None
    ) -> None:
        super().__init__(bucket, parameters, collectives, comm_dtype)
        self._buffer = FlatBuffer(bucket, collectives, self._comm_dtype)

    def reduce(self) -> Handle:
        gradients = [self._conform(position, gradient) for position, gradient in enumerate(self._take_dense())]
        segments = self._buffer.pack(gradients)

        def finish() -> None:
            self._buffer.unpack(gradients, self._buffer.staged)
            self._add_reduction(gradients)

        return self.collectives.all_reduce(segments, self._divisor).then(finish)

    def _conform(self, position: int, gradient: Tensor | None) -> Tensor:
        """Return the gradient in its entry's layout, or zeros if there is none, to receive the average."""
        layout = self.bucket.entries[position].layout
        if gradient is None:
            return layout.view(torch.zeros(layout.numel, dtype=layout.dtype, device=self.collectives.device))
        return gradient if gradient.stride() == layout.stride else layout.view(layout.flatten(gradient))


class SparseGradBucket(_UnshardedGradBucket):
    """The sparse gradient of one embedding table. Ranks all-gather its rows, so the host waits for their counts."""

    def reduce(self) -> Handle:
        (gradient,) = self._take()
        (parameter,) = self.parameters
        collectives = self.collectives
        if gradient is None:
            rows = parameter.new_empty(0, dtype=torch.int64)
            values = parameter.new_empty(0, *parameter.shape[1:])
        else:
            gradient = (gradient if gradient.is_sparse else gradient.to_sparse(1)).coalesce()
            rows = gradient.indices()[0]
            values = gradient.values() / self._divisor
        own = [len(rows) * (rank == collectives.rank) for rank in range(collectives.size)]
        counts = AllReduceMax(own, collectives.device, collectives.group).read()
        total = torch.sparse_coo_tensor(
            self._join(rows, counts)[None], self._join(values, counts), parameter.shape, check_invariants=False
        )
        self._add_reduction([total.coalesce()])
        return Handle([], [], collectives.device)

    def _join(self, own: Tensor, counts: list[int]) -> Tensor:
        padded = own.new_zeros(len(counts), max(*counts, 1), *own.shape[1:])
        padded[self.collectives.rank, : len(own)] = own
        bounds = [rank * padded[0].numel() for rank in range(len(counts) + 1)]
        self.collectives.all_gather([padded.view(-1)], bounds).wait()
        return torch.cat([part[:count] for part, count in zip(padded, counts, strict=True)])


class ShardedGradBucket(GradBucket):
    """Reduce-scatters gradients. Each rank keeps its bucket shard of the averages, and `p.grad` is a `ShardedGrad`."""

    def __init__(
        self,
        bucket: Bucket,
        parameters: list[Tensor],
        collectives: Collectives,
        comm_dtype: torch.dtype | None,
        names: Sequence[str],
        status: ShardStatus,
        agree: Callable[[str], object],
        offload: Offload,
    ) -> None:
        super().__init__(bucket, parameters, collectives, comm_dtype)
        self._buffer = FlatBuffer(bucket, collectives, self._comm_dtype)
        self._bucket_shard = offload.optimizer.empty(bucket.shard_numel, bucket.dtype)
        self._offload = offload
        self._like = torch.empty(0, dtype=bucket.dtype, device=collectives.device)
        norm_dtype = torch.promote_types(bucket.dtype.to_real(), torch.float32)
        self._norms = self._like.new_zeros(len(parameters), dtype=norm_dtype)
        self._status = status
        self._agree = agree
        status.bucket = weakref.ref(self)
        self._averages = {
            param_shard.position: param_shard.of_bucket_shard(self._bucket_shard) for param_shard in bucket.param_shards
        }
        self._shards = [
            GradientShard(name, position, entry.layout, self._averages.get(position), norm, self._status)
            for position, (name, entry, norm) in enumerate(zip(names, bucket.entries, self._norms, strict=True))
        ]
        self._sharded_grads = [ShardedGrad(shard, self._like) for shard in self._shards]
        self._had_sharded_grad = [False] * len(parameters)  # which entries have an average from an earlier pass
        self._adds_to_shard = False

    def _has_sharded_grad(self) -> list[bool]:
        """Per entry, whether `p.grad` is still our `ShardedGrad`. Assigning to `p.grad` discards the shard."""
        return [p.grad is sharded_grad for p, sharded_grad in zip(self.parameters, self._sharded_grads, strict=True)]

    def open(self) -> None:
        super().open()
        self._had_sharded_grad = self._has_sharded_grad()
        self._adds_to_shard = any(self._had_sharded_grad)
        # This pass overwrites the bucket shard, so an old `p.grad` that the user has kept must not show it.
        for position, references in enumerate(map(sys.getrefcount, self._sharded_grads)):
            if references > _OWN_REFERENCES and not self._had_sharded_grad[position]:
                self._retire(position)
        self._prepare_shard()
        if not self._adds_to_shard:
            return
        for parameter, shard, had in zip(self.parameters, self._shards, self._had_sharded_grad, strict=True):
            # A hook would take this pass's gradient for the accumulated one. It gets the `ShardedGrad`, which raises.
            if had and (shard.zeroed or not _private_torch.has_accumulation_hooks(parameter)):
                parameter.grad = shard.local
                shard.local = None

    def _prepare_shard(self) -> None:
        """Make the bucket shard ready for this pass's reduction, which either overwrites it or adds to it."""
        if not self._adds_to_shard:
            if self._buffer.dtype == self._bucket_shard.dtype:
                self.collectives.expect(self._buffer.sizes, self.bucket.bounds, self._bucket_shard, self.bucket.key)
        elif stale := [average for position, average in self._averages.items() if not self._had_sharded_grad[position]]:
            _private_torch.foreach_zero_(stale)

    def _take(self) -> list[Tensor | None]:
        if self._adds_to_shard:
            for parameter, sharded_grad in zip(self.parameters, self._sharded_grads, strict=True):
                if parameter.grad is sharded_grad:
                    parameter.grad = sharded_grad.shard.local
        return super()._take()

    def reduce(self) -> Handle:
        segments = self._buffer.pack(self._take_dense())
        accumulates = self._adds_to_shard
        self._adds_to_shard = True
        in_place = not accumulates and self._buffer.dtype == self._bucket_shard.dtype
        total = self._bucket_shard if in_place else torch.empty_like(self._bucket_shard, dtype=self._buffer.dtype)

        def finish() -> None:
            self._buffer.release()
            if accumulates:
                self._bucket_shard.add_(total)
            elif not in_place:
                self._bucket_shard.copy_(total)

        return self.collectives.reduce_scatter(
            segments, self.bucket.bounds, total, self._divisor, self.bucket.key
        ).then(finish)

    def close(self, used: Sequence[int], accumulating: bool) -> None:
        self._status.accumulating = self.accumulating = accumulating
        self._status.passes += 1
        for parameter, sharded_grad, is_used, held in zip(
            self.parameters, self._sharded_grads, used, self._had_sharded_grad, strict=True
        ):
            shard = sharded_grad.shard
            shard.local = None
            shard.clamped = False
            shard.zeroed = False
            parameter.grad = sharded_grad if is_used or held else None

    def gradient_of(self, param_shard: ParamShard) -> Tensor | None:
        sharded_grad = self._sharded_grads[param_shard.position]
        if self.parameters[param_shard.position].grad is not sharded_grad:
            return super().gradient_of(param_shard)
        reduced = self._read(param_shard.position)
        local = sharded_grad.shard.local
        return reduced if local is None else reduced + param_shard.of_full(local)

    def _read(self, position: int) -> Tensor:
        """Return this rank's shard of an entry's average, on the device."""
        return self._averages[position]

    def _write(self, position: int, full: Tensor) -> None:
        self._averages[position].copy_(self._param_shard(position).of_full(full))

    def kept(self) -> list[bool]:
        return [
            is_sharded and not shard.zeroed
            for is_sharded, shard in zip(self._has_sharded_grad(), self._shards, strict=True)
        ]

    def unshared(self) -> list[Tensor | None]:
        return [
            gradient.shard.local if isinstance(gradient, ShardedGrad) else gradient for gradient in super().unshared()
        ]

    def move_out(self) -> Iterator[MovedGradient]:
        is_sharded = self._has_sharded_grad()
        self.drop()
        if any(is_sharded):
            full_tensors = gather_full(
                self.bucket, list(map(self._read, self._averages)), self.bucket.dtype, self.collectives
            )
            for entry, full, shard, held in zip(
                self.bucket.entries, full_tensors, self._shards, is_sharded, strict=True
            ):
                if held:
                    yield MovedGradient(entry.key, full, shard.local)

    def move_in(self, position: int, gradient: MovedGradient) -> None:
        shard = self._shards[position]
        if shard.average is not None:
            self._write(position, gradient.reduced)
        shard.local = gradient.local
        self._status.accumulating = self.accumulating
        self.parameters[position].grad = self._sharded_grads[position]

    def drop(self) -> None:
        for parameter in self.parameters:
            if isinstance(parameter.grad, ShardedGrad):
                parameter.grad = None

    # `FullGradients`, for the user's code

    @torch.no_grad()
    def all_gather(self, position: int) -> Tensor:
        shard = self._shards[position]
        self._agree(f"a read of the gradient of `{shard.name}`")
        flat = self._like.new_zeros(shard.layout.numel)
        if shard.average is not None:
            self._param_shard(position).of_full(shard.layout.view(flat)).copy_(self._read(position))
        # The shards are uneven, so each rank adds its own to zeros.
        dist.all_reduce(as_real(flat), group=self.collectives.group)
        full = shard.layout.view(flat)
        return full if shard.local is None else full.add_(shard.local)

    @torch.no_grad()
    def write(self, position: int, full: Tensor) -> None:
        shard = self._shards[position]
        if shard.average is not None:
            self._write(position, full)
        shard.norm.copy_(torch.linalg.vector_norm(full, dtype=self._norm_input_dtype))
        shard.clamped = shard.zeroed = False
        shard.writes += 1

    def replace(self, position: int, full: Tensor) -> None:
        if self.parameters[position].grad is self._sharded_grads[position]:
            self.parameters[position].grad = full
        self._retire(position).forward_to(full)

    def check_offloaded(self, positions: Sequence[int], found_inf: Tensor) -> None:
        raise NotImplementedError

    def _retire(self, position: int) -> GradientShard:
        """Detach an entry's `ShardedGrad` from the bucket, and make a new one for later passes."""
        old = self._shards[position]
        self._shards[position] = GradientShard(old.name, position, old.layout, old.average, old.norm, self._status)
        self._sharded_grads[position] = ShardedGrad(self._shards[position], self._like)
        self._shards[position].deferred = old.deferred
        old.average = old.deferred = None
        old.norm = old.norm.clone()
        old.status = ShardStatus(self._status.group)
        return old

    def _param_shard(self, position: int) -> ParamShard:
        return self.bucket.param_shards[position - self.bucket.param_shards[0].position]  # they are consecutive

    @property
    def _norm_input_dtype(self) -> torch.dtype:
        return torch.promote_types(self.bucket.dtype, torch.float32)

    def _own_norms(self) -> Tensor:
        return self._norms_of(list(self._averages.values()))

    def _norms_of(self, averages: list[Tensor]) -> Tensor:
        return torch.stack(_private_torch.foreach_norm(averages, 2, self._norm_input_dtype))

    def _write_shard_norms(self, norms: Tensor) -> None:
        if self._averages:
            first = self.bucket.param_shards[0].position  # a bucket shard's entries are consecutive
            norms[first : first + len(self._averages)] = self._own_norms()
            if self.collectives.replicate_size > 1:
                norms.div_(self.collectives.replicate_size**0.5)


def share_norms(buckets: Sequence[GradBucket], collectives: Collectives) -> None:
    """Give every rank the norm of each full gradient in one small all-reduce, so that later queries are local.

    For a split parameter, that is the norm over all its local slices.
    """
    sharded = [bucket for bucket in buckets if isinstance(bucket, ShardedGradBucket) and bucket._status.has_norms]
    if not sharded:
        return
    sizes = [len(bucket.parameters) for bucket in sharded]
    norms = torch.zeros(sum(sizes), dtype=torch.float64, device=collectives.device)
    parts = norms.split(sizes)
    for bucket, part in zip(sharded, parts, strict=True):
        bucket._write_shard_norms(part)
    dist.all_reduce(norms.square_(), group=collectives.group)
    norms.sqrt_()
    _private_torch.foreach_copy_([bucket._norms for bucket in sharded], list(parts))


class HybridGradBucket(ShardedGradBucket):
    """A bucket under hybrid sharding.

    Micro-batches accumulate within each host. The hosts all-reduce their bucket shards only when DDP would reduce.
    """

    collectives: HybridCollectives
    _copies_differ = False

    def reduce(self) -> Handle:
        self._copies_differ = self.accumulating
        if self.accumulating:
            return super().reduce()
        in_use = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        return self.collectives.comm_stream.run(super().reduce, self._average_copies, in_use, self.collectives.device)

    def settle(self) -> None:
        if self._copies_differ:
            self._copies_differ = False
            self._average_copies()

    def move_out(self) -> Iterator[MovedGradient]:
        self.settle()
        return super().move_out()

    def _average_copies(self) -> None:
        sent = self._bucket_shard.to(self._comm_dtype)
        self.collectives.average_copies(sent).wait()
        self._bucket_shard.copy_(sent)
