"""One bucket in an optimizer's step: the parameter shards that it updates, and the all-gather of the new weights."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from lightning_zero import _private_torch
from lightning_zero.comm.collectives import equal_bounds, owners_in
from lightning_zero.comm.context import CommContext
from lightning_zero.comm.quantization import (
    BLOCK,
    ROW_BYTES,
    blocks_in,
    decode,
    encode,
)
from lightning_zero.comm.streams import Handle
from lightning_zero.core.flat_buffer import FlatBuffer
from lightning_zero.core.grads.buckets import GradBucket
from lightning_zero.core.layout import Sharding
from lightning_zero.core.offload import Offload
from lightning_zero.core.optim import masters
from lightning_zero.core.optim.masters import MASTER, WEIGHT_ERROR, weight_error
from lightning_zero.core.optim.owners import Owners
from lightning_zero.core.params.overlap import BucketGuard, Gather, Readers

PARAMETER_ID = "_lightning_zero_parameter_id"  # the attribute by which a shard names its parameter

_ALIGNED_BYTES = 16


class OptimBucket:
    """Gives the optimizer this rank's parameter shards of one bucket, and all-gathers them after the step.

    The shards are either views of the weights, so that whatever a callback writes to those counts, or their masters.

    Args:
        bucket_shard: At stage 3, the flat tensor that holds this rank's weights. No all-gather follows the step then.
        comm: The context whose `weight_collectives` run the all-gather.
    """

    def __init__(
        self,
        gradients: GradBucket,
        bucket_shard: Tensor | None,
        wants_masters: bool,
        comm: CommContext,
        offload: Offload,
    ) -> None:
        self.offload = offload
        self.bucket = gradients.bucket
        self.parameters = gradients.parameters
        self.bucket_shard = bucket_shard
        self.gradients: GradBucket | None = gradients
        self.has_masters = wants_masters and self.bucket.dtype in masters.SIXTEEN_BITS
        self.seen_reductions = 0
        self.owners: Owners | None = None  # if its parameters are split, and must be stepped in full
        # By parameter shard: master minus weight, as loaded from a compressed run's checkpoint, until its next step.
        self.weight_errors: dict[int, Tensor] = {}
        self.collectives = gradients.collectives
        self.feedback = gradients.feedback
        self._buffer = (
            FlatBuffer(self.bucket, self.collectives) if bucket_shard is None and self.collectives.size > 1 else None
        )
        self._gathering = self.collectives if self._buffer is None else comm.weight_collectives(self.collectives)
        self._guard: BucketGuard | None = None
        own = {param_shard.position: param_shard.is_full for param_shard in self.bucket.param_shards}
        staged = self._buffer.staged if self._buffer else []
        self._outgoing = [position for position in staged if position in own]
        self._incoming = [position for position in staged if not own.get(position)]
        self._find_weights()
        self.shard_tensors = self._new_shard_tensors()
        for tensor, param_shard in zip(self.shard_tensors, self.bucket.param_shards, strict=True):
            # Some optimizers read attributes that users have set on a parameter.
            parameter = self.parameters[param_shard.position]
            vars(tensor.requires_grad_()).update(vars(parameter), **{PARAMETER_ID: id(parameter)})

    @property
    def has_own_memory(self) -> bool:
        """Whether the optimizer's parameter shards have memory of their own, rather than viewing the weights."""
        return self.has_masters

    @property
    def extra_keys(self) -> list[str]:
        keys = [masters.MASTER] * self.has_masters + [masters.WEIGHT_ERROR] * self.has_own_memory
        return keys if self.feedback is None else [*keys, masters.GRADIENT_ERROR]

    def steps(self, index: int) -> bool:
        """Whether this rank's optimizer gets that parameter shard."""
        return self.owners is None or self.owners.is_mine(index)

    def _new_shard_tensors(self) -> list[Tensor]:
        if not self.has_masters:
            return [weight.data for weight in self.weights]
        self._flat_masters, self._masters = self._packed(self.weights, torch.float32)
        return [master.data for master in self._masters]

    def _packed(self, tensors: Sequence[Tensor | None], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        """Copy a tensor for each parameter shard into a new bucket shard, in one kernel. Return it, and its views."""
        flat = torch.empty(self.bucket.shard_numel, dtype=dtype, device=self.collectives.device)
        views = [param_shard.of_bucket_shard(flat) for param_shard in self.bucket.param_shards]
        if (used := sum(map(torch.numel, views))) < len(flat):
            flat[used:].zero_()
        if sources := [tensor for tensor in tensors if tensor is not None]:
            targets = [view for view, tensor in zip(views, tensors, strict=True) if tensor is not None]
            _private_torch.foreach_copy_(targets, sources)
        return flat, views

    def _flat_weights(self) -> Tensor:
        return self._packed(self.weights, self.bucket.dtype)[0] if self.bucket_shard is None else self.bucket_shard

    def _find_weights(self) -> None:
        if self.bucket_shard is None:
            self._data = [parameter.data for parameter in self.parameters]
            self.weights = [
                param_shard.of_full(self._data[param_shard.position]) for param_shard in self.bucket.param_shards
            ]
        else:
            self.weights = [param_shard.of_bucket_shard(self.bucket_shard) for param_shard in self.bucket.param_shards]

    def bind(self) -> None:
        """Find the weights again, after the parameters' data may have moved."""
        self._guard = None
        self._find_weights()
        if not self.has_own_memory:
            for tensor, weight in zip(self.shard_tensors, self.weights, strict=True):
                tensor.data = weight

    def unbind(self) -> None:
        """Keep only the layout and the extras, so that the module's memory can be freed."""
        self.reconcile()
        self.gradients = None
        self.bucket_shard = None
        self._guard = None
        self._data = []
        self.weights = []
        self._masters = []
        self._flat_masters = torch.empty(0)
        for tensor in self.shard_tensors:
            tensor.grad = None
            tensor.data = tensor.data.cpu() if self.has_own_memory else tensor.new_empty(0)
        self.weight_errors = {index: error.cpu() for index, error in self.weight_errors.items()}
        if self.feedback is not None:
            self.feedback.move_to_cpu()

    def reconcile(self) -> None:
        if not self.has_masters or self.gradients is None:
            return
        if not self.weight_errors:
            masters.reconcile(self._flat_masters, self._flat_weights(), None)
            return
        for index, (master, weight) in enumerate(zip(self._masters, self.weights, strict=True)):
            masters.reconcile(master, weight, self.weight_errors.get(index))

    def extras(self, with_errors: bool) -> list[dict[str, Tensor]]:
        """Return the extras of each parameter shard. With `with_errors` it may communicate, for the gradient errors."""
        self.reconcile()
        extras = [
            {masters.MASTER: param_shard.detach()} if self.has_masters else {} for param_shard in self.shard_tensors
        ]
        for index, error in self.weight_errors.items():
            extras[index][masters.WEIGHT_ERROR] = error
        if with_errors and self.feedback is not None:
            unsent = self.feedback.unsent()
            for extra, param_shard in zip(extras, self.bucket.param_shards, strict=True):
                extra[masters.GRADIENT_ERROR] = param_shard.of_bucket_shard(unsent)
        return extras

    def restore(self, index: int, extras: dict[str, Tensor]) -> None:
        """Load those extras of a parameter shard that this bucket uses, and ignore the others."""
        if self.has_masters and masters.MASTER in extras:
            self._set_master(index, extras[masters.MASTER])
            self.weight_errors.pop(index, None)
            if masters.WEIGHT_ERROR in extras:
                self.weight_errors[index] = extras[masters.WEIGHT_ERROR].to(self.shard_tensors[index].device)
        if self.feedback is not None and masters.GRADIENT_ERROR in extras:
            self.feedback.restore(self.bucket.param_shards[index], extras[masters.GRADIENT_ERROR])

    def _set_master(self, index: int, values: Tensor) -> None:
        self.shard_tensors[index].data.copy_(values)

    def is_active(self) -> bool:
        return any(parameter.requires_grad or parameter.grad is not None for parameter in self.parameters)

    def before_step(self) -> None:
        assert self.gradients is not None
        self.gradients.settle()
        self.reconcile()
        gradients = list(map(self.gradients.gradient_of, self.bucket.param_shards))
        given = self._packed(gradients, torch.float32)[1] if self.has_masters else gradients
        for tensor, gradient, own in zip(self.shard_tensors, gradients, given, strict=True):
            tensor.grad = None if gradient is None else own
        if self.bucket.sharding is Sharding.OWNED:
            for tensor in self.shard_tensors:
                align(tensor)

    def note_stepped(self, indexes: Collection[int]) -> None:
        """A weight that has not been stepped stays as it is, since a frozen bucket is not sent to the other ranks."""
        self.weight_errors = {index: error for index, error in self.weight_errors.items() if index not in indexes}

    def _stepped(self) -> set[int]:
        return {index for index, tensor in enumerate(self.shard_tensors) if tensor.grad is not None}

    @torch.no_grad()
    def after_step(self) -> None:
        if not self.has_masters:
            self._take_back_into(self.weights)
            return
        self.note_stepped(self._stepped())
        self._take_back_into(self._masters)
        current = [index for index in range(len(self.shard_tensors)) if index not in self.weight_errors]
        masters.copy_to_weights(
            [self.shard_tensors[index] for index in current], [self.weights[index] for index in current]
        )

    def after_switch(self) -> None:
        """As `after_step`, when every shard has changed, whether or not it has a gradient."""
        self.weight_errors = {}
        self.after_step()

    def _take_back_into(self, targets: list[Tensor]) -> None:
        for tensor, target in zip(self.shard_tensors, targets, strict=True):
            tensor.grad = None
            if tensor.data_ptr() != target.data_ptr():  # the optimizer assigned to `.data`
                tensor.data = target.copy_(tensor)

    def gather(self, skipped: Tensor | None, readers: Readers | None) -> Gather | None:
        """Start to all-gather the new weights into the parameters. Return None if there is nothing to send.

        Args:
            skipped: Says, on the device, whether a fused optimizer found an overflow and changed nothing.
            readers: Who must wait for the gather if it is left pending, or None if it must not be.
        """
        if self._buffer is None:
            return None
        guard = None if readers is None else self._guard_for(readers)
        # The stream also unpacks, so that a bucket's staging buffer is freed long before anyone waits for it.
        start = partial(self._all_gather, self._buffer, skipped)
        in_use = [] if skipped is None else [skipped]
        return Gather(self._gathering.comm_stream.run(start, lambda: None, in_use, self.collectives.device), guard)

    def _guard_for(self, readers: Readers) -> BucketGuard | None:
        if self._guard is None:
            views = [0] * len(self.parameters)
            for param_shard in self.bucket.param_shards:
                views[param_shard.position] = 1 if self.has_own_memory else 2  # in `weights` and `shard_tensors`
            self._guard = BucketGuard(self.parameters, self._data, views, readers)
        return self._guard if self._guard.sees_every_read() else None

    def _all_gather(self, buffer: FlatBuffer, skipped: Tensor | None) -> Handle:
        handle = self._gathering.all_gather(buffer.pack(self._data, self._outgoing), self.bucket.bounds)
        return handle.then(lambda: buffer.unpack(self._data, self._incoming))

    def mark_changed(self) -> None:
        """Let autograd refuse a graph that saved the old values, as it does after a plain step."""
        changed: list[Tensor] = [parameter for parameter in self.parameters if parameter.grad is not None]
        increment_version(changed)


class QuantizedOptimBucket(OptimBucket):
    """A bucket whose updates are all-gathered as quantized differences.

    The optimizer steps an exact copy of this rank's bucket shard. The rank sends the difference between that copy and
    the weights, and every rank, the sender too, adds the decoded difference to its weights. So the replicas stay
    identical, and the rounding error becomes part of the next difference.
    """

    @property
    def has_own_memory(self) -> bool:
        return True

    def _new_shard_tensors(self) -> list[Tensor]:
        bucket = self.bucket
        # A copy of the weights as we left them, to detect what something else has written to them since.
        self._seen = torch.zeros(bucket.shard_numel, dtype=bucket.dtype, device=self.collectives.device)
        self._seen_shards = [param_shard.of_bucket_shard(self._seen) for param_shard in bucket.param_shards]
        self._see_weights()
        self._exact = self._seen.to(torch.float32 if self.has_masters else bucket.dtype, copy=True)
        self._exact_shards = [param_shard.of_bucket_shard(self._exact) for param_shard in bucket.param_shards]
        self._idle: list[int] = []
        return [param_shard.data for param_shard in self._exact_shards]

    def _see_weights(self) -> None:
        if self.weights:
            _private_torch.foreach_copy_(self._seen_shards, self.weights)

    def unbind(self) -> None:
        super().unbind()
        self._seen = self._exact = torch.empty(0)
        self._seen_shards = [seen.cpu() for seen in self._seen_shards]
        self._exact_shards = []

    @torch.no_grad()
    def reconcile(self) -> None:
        if self.gradients is None:
            return
        weights = self._flat_weights()
        untouched = self._seen == weights
        if self.has_masters:  # the weights may have been loaded after their masters
            untouched |= self._exact.to(weights.dtype) == weights
        torch.where(untouched, self._exact, weights, out=self._exact)
        self._seen.copy_(weights)

    def extras(self, with_errors: bool) -> list[dict[str, Tensor]]:
        extras = super().extras(with_errors)
        for extra, exact, seen in zip(extras, self.shard_tensors, self._seen_shards, strict=True):
            extra[WEIGHT_ERROR] = weight_error(exact.detach(), seen)
        return extras

    def restore(self, index: int, extras: dict[str, Tensor]) -> None:
        super().restore(index, {key: value for key, value in extras.items() if key != WEIGHT_ERROR})
        if self.gradients is None or WEIGHT_ERROR not in extras:
            return
        exact = self._exact_shards[index]
        seen = self._seen_shards[index]
        weight = self.weights[index]
        error = extras[WEIGHT_ERROR].to(exact.device)
        if not self.has_masters:
            exact.copy_(seen.copy_(weight) + error)
        elif MASTER in extras:
            seen.copy_(exact - error)

    def note_stepped(self, indexes: Collection[int]) -> None:
        self._idle = [index for index in range(len(self.shard_tensors)) if index not in indexes]

    @torch.no_grad()
    def after_step(self) -> None:
        self.note_stepped(self._stepped())
        self._take_back_into(self._exact_shards)

    def after_switch(self) -> None:
        self.after_step()
        self._idle = []

    def _all_gather(self, buffer: FlatBuffer, skipped: Tensor | None) -> Handle:
        """Each rank's difference begins a new row of the message."""
        bounds = self.bucket.bounds
        rank = self.bucket.rank
        starts = self._row_starts
        message = torch.empty(starts[-1], dtype=torch.int8, device=self.collectives.device)
        encode(self._change(skipped), out=message[starts[rank] : starts[rank + 1]].view(-1, ROW_BYTES))

        def apply() -> None:
            (flat,) = buffer.pack(self._data)
            rows = message.view(-1, ROW_BYTES)
            changes = decode(rows, flat.new_empty(len(rows) * BLOCK, dtype=torch.float32))
            if isinstance(bounds, range):
                flat.view(-1, bounds.step).add_(changes.view(len(bounds) - 1, -1)[:, : bounds.step])
            else:
                for owner, start, stop in owners_in(tuple(bounds)):
                    flat[start:stop] += changes[starts[owner] // ROW_BYTES * BLOCK :][: stop - start]
            buffer.unpack(self._data, buffer.staged)
            self._see_weights()

        return self._gathering.all_gather([message], starts).then(apply)

    def _change(self, skipped: Tensor | None) -> Tensor:
        """The difference to send. It is zero for weights that the optimizer has not stepped."""
        change = weight_error(self._exact, self._seen)
        if self._idle:
            _private_torch.foreach_zero_(
                [self.bucket.param_shards[index].of_bucket_shard(change) for index in self._idle]
            )
        return change if skipped is None else change.masked_fill_(skipped, 0)

    @cached_property
    def _row_starts(self) -> Sequence[int]:
        """The bounds, in bytes, of a message in which each bucket shard has rows of its own."""
        bounds = self.bucket.bounds
        if isinstance(bounds, range):
            return equal_bounds(blocks_in(bounds.step) * ROW_BYTES, len(bounds) - 1)
        return tuple(accumulate((blocks_in(stop - start) * ROW_BYTES for start, stop in pairwise(bounds)), initial=0))


def align(tensor: Tensor) -> None:
    """Matrix products round differently at unaligned addresses, and a preconditioner can amplify that."""
    if tensor.grad is not None and tensor.grad.data_ptr() % _ALIGNED_BYTES:
        tensor.grad = tensor.grad.clone()
    if tensor.data_ptr() % _ALIGNED_BYTES:
        tensor.data = tensor.data.clone()  # it is copied back after the step
