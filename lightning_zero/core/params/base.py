"""The interface to a model's parameters, and its implementation for stages 1 and 2."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from lightning_zero.core.grads.hooks import BackwardPass
from lightning_zero.core.grads.reducer import ExchangeSchedule, Schedule
from lightning_zero.core.layout import Bucket


class Parameters:
    """Where a model's parameters live. The engine, checkpoints, experts and strategies reach them only through this.

    This base class is for *replicated* parameters: every rank always has them in full, so there is nothing to do.
    `ShardedParameters` is the implementation for stage 3.

    Attributes:
        has_backward_collectives: The model's own layers communicate in the backward pass, as parallel experts do.
        built_sharded: The model came from the meta device, so no rank has ever held it in full.
    """

    is_sharded = False
    built_sharded = False

    def __init__(self, has_backward_collectives: bool) -> None:
        self.has_backward_collectives = has_backward_collectives

    def local_shard(self, parameter: Tensor) -> Tensor | None:
        """This rank's flat shard of the parameter's bucket, or None if the parameter is replicated."""
        return None

    def apply_layout(self, layout: Sequence[Bucket]) -> None:
        """Move the values into these buckets. Every rank calls it."""

    def pinned(self, parameters: Iterable[Tensor]) -> AbstractContextManager[None]:
        """A context in which these parameters are full."""
        return nullcontext()

    def reshard(self) -> None:
        """Free the full copies that nobody uses. It does not communicate."""

    def barrier(self, what: str) -> None:
        """Call it before a collective that is not ours, which would block ranks that still need an all-gather."""

    def in_step(self, name: str) -> AbstractContextManager[None]:
        """A context for one training or evaluation step, which all ranks are known to enter."""
        return nullcontext()

    def updating(self) -> AbstractContextManager[None]:
        """A context for an optimizer's step. After it, every view of a parameter shows the new values."""
        return nullcontext()

    def raw_access(self) -> AbstractContextManager[object]:
        """A context in which accessing a parameter does not unshard it."""
        return nullcontext()

    def reduce_schedule(self) -> Schedule:
        """Return the schedule for a backward pass that is starting, and that reduces gradients."""
        return ExchangeSchedule() if self.has_backward_collectives else Schedule()

    def local_backward(self) -> BackwardPass:
        """Return the state of a backward pass that is starting, and whose gradients stay on this rank."""
        return BackwardPass()

    def close(self) -> None:
        """Turn sharded parameters back into plain, full ones. Every rank calls it."""
