"""The backward pass at stage 3, in which all-gathers of parameters alternate with reductions of gradients."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import AbstractContextManager

from typing_extensions import override

from lightning_zero import _private_torch
from lightning_zero.core.grads.buckets import GradBucket
from lightning_zero.core.grads.hooks import BackwardPass, running_passes
from lightning_zero.core.grads.reducer import Reducer, Report, Schedule
from lightning_zero.core.param_info import NEVER
from lightning_zero.core.params.buffers import UnshardedBucket
from lightning_zero.core.params.manager import ParamManager
from lightning_zero.core.params.prefetch import ExecutionOrder, ForwardRecord, guess_backward
from lightning_zero.core.params.wrap_policy import ROOT_UNIT
from lightning_zero.core.replicas import digest


class UnshardSchedule(Schedule):
    """Reduces each bucket at a fixed place between the all-gathers, so that all ranks keep one order of collectives.

    The prefetcher walks through the execution order, and calls `reduce_due` and `allow` as it goes.
    """

    is_fixed = True

    def __init__(self, manager: ParamManager) -> None:
        self._manager = manager
        self._prefetcher = manager.prefetcher
        self._forward, self._kept = _agree_on_forward(manager)

    @override
    def sort(self, buckets: Sequence[GradBucket]) -> Sequence[GradBucket]:
        by_unit: dict[int, list[int]] = {}
        for grad_bucket in buckets:
            if (unit := grad_bucket.bucket.unit) is not None:
                by_unit.setdefault(unit, []).append(grad_bucket.bucket.key)
        self._key = "backward", digest((self._forward, by_unit))
        self._order = self._prefetcher.orders.get(self._key) or guess_backward(self._forward, by_unit)
        places = {bucket: count for count, bucket in self._order.due}
        is_unordered = self._manager.has_backward_collectives and not self._order.gathers
        end = NEVER if is_unordered else len(self._order.gathers) + 1
        ordered = sorted(buckets, key=lambda grad_bucket: places.get(grad_bucket.bucket.key, end))
        self._places = [places.get(each.bucket.key, end) for each in ordered]  # how many all-gathers before each
        return ordered

    @override
    def raw_access(self) -> AbstractContextManager[object]:
        return _private_torch.without_torch_function()  # on a `ShardedParameter`, even `.grad` goes through Python

    @override
    def start(self, reducer: Reducer) -> None:
        self._reducer = reducer
        self._frees_early = reducer.comm.collectives.blocks_host and not running_passes()
        self._last_arrival = [NEVER] * len(reducer.buckets)  # by bucket: how many unshards before its last gradient
        self._phase = self._prefetcher.begin_backward(self._key, self._order, self, self._forward.dtype, self._kept)

    @override
    def on_gradient(self, reducer: Reducer, position: int) -> None:
        self._last_arrival[position] = len(self._phase.needed)
        if self._frees_early:
            reducer.comm.in_flight.drain()  # frees the previous unit's gradients before this unit's pile up

    @override
    def before_flush(self, reducer: Reducer) -> None:
        self._phase.run_to_end()
        if reducer.has_unreduced_buckets():  # there is no execution order, so other ranks may still ask for units
            self._prefetcher.wait_for_all("the end of a backward pass")

    @override
    def agree(self, reducer: Reducer, own: Report) -> Report:
        self._manager.end_phase()
        maxima = self._prefetcher.timed_all_reduce.largest(own.flatten(), "The end of a backward pass")
        reducer.comm.in_flight.drain()
        return own.with_values(maxima)

    @override
    def abort(self) -> None:
        self._prefetcher.abandon()

    # `BucketReductions`, which the prefetcher calls

    def reduce_due(self, gather_count: int) -> None:
        self._reducer.reduce_first(bisect_right(self._places, gather_count))

    def allow(self, gather_count: int) -> None:
        count = bisect_right(self._places, gather_count)
        self._reducer.rewind(count)
        # A bucket that was reduced early could come before an expert layer's exchange on some ranks only.
        self._reducer.allowed = 0 if self._manager.has_backward_collectives else count

    def observed(self) -> tuple[tuple[int, int], ...]:
        seen = zip(self._last_arrival, self._reducer.buckets, strict=True)
        return tuple(sorted((count, grad_bucket.bucket.key) for count, grad_bucket in seen if count != NEVER))


def _agree_on_forward(manager: ParamManager) -> tuple[ForwardRecord, dict[int, list[UnshardedBucket]]]:
    """Return what the forward pass did and the full copies that it kept, if those are the same on every rank.

    Otherwise, assume that it used every unit and kept none.
    """
    forward = manager.forward_record()
    is_common = manager.prefetcher.barrier("a backward pass", digest(forward)).unanimous
    kept = manager.clear_visits()
    if is_common and forward.visits:
        return forward, kept
    if manager.has_backward_collectives and not is_common:
        return ForwardRecord([], []), {}
    numbers = [unit.number for unit in manager.units if unit.bucket_shards]
    return ForwardRecord(numbers + [ROOT_UNIT] * (ROOT_UNIT in numbers), []), {}


class LocalBackward(BackwardPass):
    """A pass that reduces nothing, such as `torch.autograd.grad`. It still has to all-gather parameters."""

    def __init__(self, manager: ParamManager) -> None:
        self._manager = manager
        prefetcher = manager.prefetcher
        self._has_phase = prefetcher.phase is None and not manager.is_full()
        if self._has_phase:
            forward = manager.forward_record()
            guess = ExecutionOrder(()) if manager.has_backward_collectives else guess_backward(forward, {})
            prefetcher.begin(("gradients", digest(forward)), guess, "A backward pass", prefetcher.limit, forward.dtype)

    @override
    def finish(self) -> None:
        if self._has_phase:
            self._manager.end_phase()

    @override
    def abort(self) -> None:
        if self._has_phase:
            self._manager.prefetcher.abandon()
