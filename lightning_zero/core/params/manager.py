"""Tracks a model's sharded parameters, and unshards and reshards their units on demand."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.context import CommContext
from lightning_zero.comm.sync.timeouts import Timeouts
from lightning_zero.core.params.prefetch import BarrierResult, ExecutionOrder, ForwardRecord, Prefetcher
from lightning_zero.core.params.unit import BucketShard, BufferPool, Unit, UnshardedBucket
from lightning_zero.core.params.writes import WriteLog
from lightning_zero.core.placement import split_of
from lightning_zero.core.routes import Routes

_MOST_VISITS = 100_000  # a bound, since forward passes may never be followed by a backward pass


class ParamLocation(NamedTuple):
    """Where a sharded parameter is stored."""

    unit: Unit
    bucket_index: int  # the index in `unit.bucket_shards`
    position: int  # the index among that bucket's entries


class ParamManager:
    """Decides when a model's units are unsharded and resharded.

    A unit stays unsharded until another one is needed, or longer while it is pinned or someone holds a view of it.

    Attributes:
        has_backward_collectives: Some layers run exchanges between ranks that have different batches.
        visits: The numbers of the units that forward passes have entered and left since the last reduction.
        step_name: The Lightning step that is running. If it uses a unit outside any phase, it begins a phase of its
            own.
        addressed: Views of the parameters whose address the user has taken. They keep it valid until the next barrier.
        enter_backward: Begins the phase of the running backward pass.
    """

    def __init__(
        self,
        names: Sequence[str],
        comm: CommContext,
        routes: Routes,
        timeouts: Timeouts,
        has_backward_collectives: bool,
        enter_backward: Callable[[], object],
    ) -> None:
        pool = BufferPool(comm.device)
        self.units = [Unit(number, name, pool) for number, name in enumerate(names)]
        self.locations: dict[int, ParamLocation] = {}  # by the id of the parameter
        self.writes = WriteLog()
        self.prefetcher = Prefetcher(self.units, comm, timeouts.rank_timeout, self.writes)
        self.timeouts = timeouts
        self.comm = comm
        self.routes = routes
        self.has_backward_collectives = has_backward_collectives
        self.visits: list[int] = []
        self.records_visits = False  # if set, visits count even without gradients, as in reentrant checkpointing
        self.step_name: str | None = None
        self.enter_backward = enter_backward
        self.addressed: list[Tensor] = []
        self._live: list[Unit] = []
        self._storages: dict[int, tuple[UnshardedBucket, int]] = {}

    # Finding parameters

    def manages(self, parameter: Tensor) -> bool:
        return id(parameter) in self.locations

    def bucket_shard_of(self, parameter: Tensor) -> BucketShard:
        location = self.locations[id(parameter)]
        return location.unit.bucket_shards[location.bucket_index]

    def stride(self, parameter: Tensor) -> tuple[int, ...]:
        return self.bucket_shard_of(parameter).bucket.entries[self.locations[id(parameter)].position].layout.stride

    def units_of(self, parameters: Iterable[Tensor]) -> list[Unit]:
        numbers = {self.locations[id(parameter)].unit.number for parameter in parameters if self.manages(parameter)}
        return [self.units[number] for number in sorted(numbers)]

    def is_full(self, numbers: Iterable[int] | None = None) -> bool:
        units = self.units if numbers is None else (self.units[number] for number in numbers)
        return all(unit.pins for unit in units if unit.bucket_shards)

    def locate(self, tensor: Tensor) -> tuple[Tensor, int] | None:
        """If the tensor is a sharded parameter or views its full copy, return it and the offset within it."""
        if self.manages(tensor):
            return tensor, 0
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
            return None
        copy, position = self._storages.get(_private_torch.storage_id(tensor.untyped_storage()), (None, 0))
        if copy is None or tensor.dtype != copy.bucket_shard.bucket.dtype or not tensor.numel() or tensor.is_conj():
            return None
        return copy.bucket_shard.parameters[position], int(tensor.storage_offset())

    def full(self, parameter: Tensor) -> Tensor:
        if (location := self.locations.get(id(parameter))) is None or location.unit.pins:
            with _private_torch.without_torch_function():
                return parameter.data
        return self.unshard(location.unit)[location.bucket_index].views[location.position]

    def key_of(self, parameter: Tensor) -> int:
        return self.bucket_shard_of(parameter).bucket.entries[self.locations[id(parameter)].position].key

    def assignments(self, parameter: Tensor) -> int | None:
        location = self.locations.get(id(parameter))
        return None if location is None else location.unit.assignments[id(parameter)]

    def watch_writes(self, parameter: Tensor, is_written: bool) -> None:
        """See `WriteLog.watch`. The local slices of a split parameter are meant to differ."""
        location = self.locations[id(parameter)]
        if location.unit.copies is not None and not split_of(parameter):
            full = location.unit.copies[location.bucket_index].views[location.position]
            with _private_torch.hidden_from_transforms():
                self.writes.watch(self.key_of(parameter), full, is_written)

    def stop_watching(self, unit: Unit) -> None:
        """Call it before the unit's own forward pass, whose writes must not count for an earlier view."""
        with _private_torch.hidden_from_transforms():
            self.writes.collect(entry.key for each in unit.bucket_shards for entry in each.bucket.entries)

    # Unsharding and resharding

    def unshard(self, unit: Unit) -> list[UnshardedBucket]:
        if unit.copies is None:
            if _private_torch.in_backward():
                self.enter_backward()  # this may change the layout of the units' buckets
            elif self.prefetcher.phase is None and self.step_name is not None:
                guess = ExecutionOrder(tuple(each.number for each in self.units[unit.number :] if each.bucket_shards))
                self.begin_phase((self.step_name, unit.number), guess, f"A use of {unit.name}", self.prefetcher.limit)
            with _private_torch.hidden_from_transforms():
                self.reshard()
                self.install(unit, self.prefetcher.get(unit))
        assert unit.copies is not None
        return unit.copies

    def before_exchange(self, parameter: Tensor) -> None:
        """Serve other ranks' all-gathers before this rank blocks in a layer's own collective.

        They may be waiting in one that this rank would skip, or asking for one. See Note [Exchanges] in `prefetch.py`.
        """
        for unit in self.units_of([parameter]):
            self.unshard(unit)
        if self.prefetcher.phase is not None and not self.prefetcher.phase.has_order:
            self.prefetcher.wait_for_all("a layer's exchange")

    def visit(self, unit: Unit) -> None:
        if self.visits[-1:] != [unit.number] and len(self.visits) < _MOST_VISITS:
            self.visits.append(unit.number)

    def forward_record(self) -> ForwardRecord:
        return ForwardRecord(self.visits, [unit.number for unit in self._live])

    def install(self, unit: Unit, copies: list[UnshardedBucket]) -> None:
        unit.copies = copies
        self._live.append(unit)
        for copy in copies:
            for position, storage in enumerate(copy.storages):
                self._storages[_private_torch.storage_id(storage)] = copy, position

    def reshard(self) -> None:
        """Copy any writes back to the bucket shards, and free the full copies that nobody uses."""
        for unit in list(self._live):
            copies = unit.copies or []
            if unit.reshard():
                self.forget(unit, copies)

    def forget(self, unit: Unit, copies: list[UnshardedBucket]) -> None:
        self._live.remove(unit)
        for copy in copies:
            self.writes.collect(entry.key for entry in copy.bucket_shard.bucket.entries)
            for storage in copy.storages:
                del self._storages[_private_torch.storage_id(storage)]

    @contextmanager
    def pinned(self, units: Iterable[Unit]) -> Iterator[None]:
        with ExitStack() as pins:
            for unit in units:
                self.unshard(unit)
                unit.pin()
                pins.callback(unit.unpin)
            yield

    # Phases and barriers

    def begin_phase(self, key: object, guess: ExecutionOrder, what: str, limit: timedelta | None) -> None:
        with _private_torch.hidden_from_transforms():
            self.reshard()
            self.prefetcher.begin(key, ExecutionOrder(()) if self.has_backward_collectives else guess, what, limit)

    def end_phase(self) -> None:
        with _private_torch.hidden_from_transforms():
            if not self.visits:  # otherwise backward will start with the units that forward ended with
                self.reshard()
            self.prefetcher.end()

    def barrier(self, what: str, value: int = 0, limit: timedelta | None = None) -> BarrierResult:
        self.addressed = []
        self.reshard()
        return self.prefetcher.barrier(what, value, limit)

    @contextmanager
    def in_step(self, name: str) -> Iterator[None]:
        # A rank may have waited long for its batch, so the step's first round gets the longer time limit.
        self.step_name = name
        self.prefetcher.patient_once = True
        try:
            yield
        finally:
            self.step_name = None
            self.prefetcher.patient_once = False
            self.end_phase()

    @contextmanager
    def updating_shards(self, what: str) -> Iterator[None]:
        """A context in which every rank changes its bucket shards.

        Full copies that are still in use show the new values afterwards, as views of a parameter would under DDP.
        """
        for unit in self._live:
            unit.follow_assignments()
        self.addressed = []
        self.reshard()
        any_in_use = self.prefetcher.barrier(what, bool(self._live)).largest
        self.visits = []
        yield
        if any_in_use:
            self._renew_copies()

    def _renew_copies(self) -> None:
        for unit in self._live:
            for copy in unit.copies or ():
                copy.reload_own()
        self.prefetcher.barrier("the end of an update")
        for unit in self._live:
            for stale, fresh in zip(unit.copies or (), self.prefetcher.get(unit), strict=True):
                _private_torch.foreach_copy_(stale.views, fresh.views)
        self.prefetcher.barrier("the end of an update")
