"""Error feedback for int8 gradients: what quantization drops from one reduction is added to the next."""

from __future__ import annotations

import torch
from torch import Tensor

from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.hybrid import HybridCollectives
from lightning_zero.comm.quantization import QuantizedCollectives
from lightning_zero.core.layout import Bucket, ParamShard


class ErrorFeedback:
    """Tracks the quantization errors of one bucket.

    Each rank has errors of its own. A checkpoint stores their combined effect, which suits any number of ranks.
    """

    def __init__(self, bucket: Bucket, link: QuantizedCollectives, divisor: int | None) -> None:
        """With a `divisor`, the errors span the whole bucket.

        Without one (hybrid sharding), they span this rank's bucket shard, and are averaged across hosts.
        """
        assert link.errors is not None
        self._bucket = bucket
        self._link = link
        self._divisor = divisor
        self._errors = link.errors
        self._awaits_step = False

    @classmethod
    def of(cls, bucket: Bucket, collectives: Collectives, divisor: int) -> ErrorFeedback | None:
        link = collectives.across if isinstance(collectives, HybridCollectives) else collectives
        if not (bucket.is_sharded and isinstance(link, QuantizedCollectives) and link.errors is not None):
            return None
        return cls(bucket, link, divisor if link is collectives else None)

    def begin_pass(self, accumulates: bool, accumulating: bool) -> None:
        """Clear the errors if their gradients were discarded without a step, as after an overflow."""
        if self._awaits_step and not accumulates:
            self.clear()
        self._awaits_step = not accumulating

    def note_step(self, skipped: Tensor | None) -> None:
        self._awaits_step = False
        if skipped is not None:
            self._errors.masked_fill_(skipped, 0)

    def clear(self) -> None:
        self._errors.zero_()
        self._awaits_step = False

    def move_to_cpu(self) -> None:
        """Free the device memory once training is over. The errors can still be saved."""
        self._errors = self._errors.cpu()
        self._link.errors = None

    def unsent(self) -> Tensor:
        """Return this rank's bucket shard of the error in the averaged gradients. Every rank must call it."""
        exact = self._link.exact
        errors = self._errors.to(self._link.device, torch.float32)
        bucket_shard = errors if self._divisor is None else errors.new_empty(self._bucket.shard_numel)
        if self._divisor is not None:
            exact.reduce_scatter([errors], self._bucket.bounds, bucket_shard, self._divisor).wait()
        elif bucket_shard.numel():
            exact.all_reduce([bucket_shard], exact.size).wait()
        return bucket_shard.to(self._errors.dtype)

    def restore(self, param_shard: ParamShard, unsent: Tensor) -> None:
        bucket_shard = self._errors if self._divisor is None else self._errors[self._bucket.bounds[self._bucket.rank] :]
        param_shard.of_bucket_shard(bucket_shard).copy_(unsent).mul_(self._divisor or 1)
