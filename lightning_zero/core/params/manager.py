"""Tracks a model's sharded parameters, and unshards and reshards their units on demand."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from itertools import groupby

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.context import CommContext
from lightning_zero.comm.sync.timeouts import Timeouts
from lightning_zero.core.params.buffers import BucketShard, BufferPool, UnshardedBucket
from lightning_zero.core.params.prefetch import BarrierResult, ExecutionOrder, ForwardRecord, Prefetcher
from lightning_zero.core.params.rounding import GatherPrecision
from lightning_zero.core.params.unit import ParamLocation, Unit, UnitModule
from lightning_zero.core.params.wrap_policy import UnitMap
from lightning_zero.core.params.writes import WriteLog
from lightning_zero.core.placement import split_of
from lightning_zero.core.routes import Routes
from lightning_zero.core.settings import Settings

_MOST_VISITS = 100_000  # a bound, since forward passes may never be followed by a backward pass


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
        units: UnitMap,
        precision: GatherPrecision,
        comm: CommContext,
        routes: Routes,
        settings: Settings,
        has_backward_collectives: bool,
        enter_backward: Callable[[], object],
    ) -> None:
        pool = BufferPool(comm.device)
        by_unit = groupby(zip(units.numbers, units.names, strict=True), key=lambda pair: pair[0])
        self.units = [Unit(number, [name for _, name in pairs], pool) for number, pairs in by_unit]
        self.modules = [module for unit in self.units for module in unit.modules]  # in the order of `units.names`
        self.precision = precision
        self.timeouts = Timeouts(settings.rank_timeout)
        self.locations: dict[int, ParamLocation] = {}  # by the id of the parameter
        self.writes = WriteLog()
        self.prefetcher = Prefetcher(self.units, comm, self.timeouts.rank_timeout, self.writes)
        self.comm = comm
        self.routes = routes
        self.has_backward_collectives = has_backward_collectives
        self.visits: list[int] = []
        self.records_visits = False  # if set, visits count even without gradients, as in reentrant checkpointing
        self.step_name: str | None = None
        self.enter_backward = enter_backward
        self.addressed: list[Tensor] = []
        self._reshards_after_forward = settings.reshard_after_forward
        self._live: list[Unit] = []
        self._storages: dict[int, Tensor] = {}  # from the id of a full copy's storage to its parameter
        self._kept: dict[int, list[UnshardedBucket] | None] = {}  # by unit; None for one that is to be kept
        self._forward_dtypes: set[torch.dtype | None] = set()  # of the passes that made the visits

    # Finding parameters

    def manages(self, parameter: Tensor) -> bool:
        return id(parameter) in self.locations

    def bucket_shard_of(self, parameter: Tensor) -> BucketShard:
        location = self.locations[id(parameter)]
        return location.unit.bucket_shards[location.bucket_index]

    def units_of(self, parameters: Iterable[Tensor]) -> list[Unit]:
        numbers = {self.locations[id(parameter)].unit.number for parameter in parameters if self.manages(parameter)}
        return [self.units[number] for number in sorted(numbers)]

    def modules_of(self, parameters: Iterable[Tensor]) -> list[UnitModule]:
        modules = dict.fromkeys(self.locations[id(p)].module for p in parameters if self.manages(p))
        return sorted(modules, key=lambda module: module.unit.number)

    def is_full(self, modules: Iterable[UnitModule] | None = None) -> bool:
        return all(module.pins for module in (self.modules if modules is None else modules) if module.locations)

    def locate(self, tensor: Tensor) -> tuple[ParamLocation, int] | None:
        """If the tensor is a sharded parameter or views its full copy, return where that is, and the offset in it."""
        if type(tensor) is not Tensor:
            return None if (location := self.locations.get(id(tensor))) is None else (location, 0)
        if tensor.layout is not torch.strided:
            return None
        parameter = self._storages.get(_private_torch.storage_id_of(tensor))
        if parameter is None or tensor.is_nested:
            return None
        location = self.locations[id(parameter)]
        if tensor.dtype != location.entry.layout.dtype or not tensor.numel() or tensor.is_conj():
            return None
        return location, int(tensor.storage_offset())

    def full(self, parameter: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return a parameter's values. If the caller will cast them to `dtype`, they may be rounded to that already."""
        if (location := self.locations.get(id(parameter))) is not None:
            if location.unit.copies is None:
                self.unshard(location.unit)
                return self.full(parameter, dtype)
            copy = location.unit.copies[location.bucket_index]
            is_guarded = copy.rounded_to is not None and copy.is_guarded(location.position)
            if is_guarded and copy.rounded_to != dtype:
                self.unshard(location.unit, exact=True)
                return self.full(parameter, dtype)
            if is_guarded or not location.module.pins:
                return copy.views[location.position]
        with _private_torch.without_torch_function():
            return parameter.data

    def watch_writes(self, parameter: Tensor, is_written: bool) -> None:
        """See `WriteLog.watch`. The local slices of a split parameter are meant to differ."""
        location = self.locations[id(parameter)]
        if location.unit.copies is not None and not split_of(parameter):
            with _private_torch.hidden_from_transforms():
                self.writes.watch(location.entry.key, location.view, is_written)

    def stop_watching(self, module: UnitModule) -> None:
        """Call it before the module's own forward pass, whose writes must not count for an earlier view."""
        if self.writes.is_watching:
            with _private_torch.hidden_from_transforms():
                self.writes.collect(location.entry.key for location in module.locations)

    # Unsharding and resharding

    def unshard(self, unit: Unit, exact: bool = False) -> None:
        """Give the unit its full copies. Unless `exact`, they may be rounded."""
        if unit.copies is not None and not (exact and unit.is_rounded):
            return
        if _private_torch.in_backward():
            self.enter_backward()  # this may change the layout of the units' buckets
        elif self.prefetcher.phase is None and self.step_name is not None:
            guess = ExecutionOrder(tuple(each.number for each in self.units[unit.number :] if each.bucket_shards))
            self.begin_phase((self.step_name, unit.number), guess, f"A use of {unit.name}", self.prefetcher.limit)
        with _private_torch.hidden_from_transforms():
            if unit.copies is None:
                self.reshard()
                self.install(unit, self.prefetcher.get(unit))
            if exact and unit.is_rounded:
                unit.refresh(self.prefetcher.get_exact(unit), only_rounded=True)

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
            if self.prefetcher.phase is not None:
                self._forward_dtypes.add(self.prefetcher.phase.dtype)
            if not self._reshards_after_forward:
                self._kept.setdefault(unit.number)

    def forward_record(self) -> ForwardRecord:
        kept = sorted(number for number, copies in self._kept.items() if copies is not None)
        dtype = next(iter(self._forward_dtypes)) if len(self._forward_dtypes) == 1 else None
        return ForwardRecord(self.visits, [unit.number for unit in self._live], kept, dtype)

    def clear_visits(self) -> dict[int, list[UnshardedBucket]]:
        """Forget the forward passes so far, and hand over the full copies that were kept for their backward pass."""
        kept = {number: copies for number, copies in self._kept.items() if copies is not None}
        self.visits = []
        self._kept = {}
        self._forward_dtypes = set()
        return kept

    def drop_kept(self) -> None:
        """Call it before writing to bucket shards directly, which kept copies would not show."""
        self._kept = dict.fromkeys(self._kept)

    def install(self, unit: Unit, copies: list[UnshardedBucket]) -> None:
        unit.copies = copies
        self._live.append(unit)
        if unit.number in self._kept:
            self._kept[unit.number] = None
        for copy in copies:
            self._storages.update(zip(copy.storage_ids, copy.bucket_shard.parameters, strict=True))

    def reshard(self) -> None:
        """Copy any writes back to the bucket shards, and free the full copies that nobody uses."""
        for unit in list(self._live):
            copies = unit.copies or []
            keep = unit.number in self._kept
            if unit.reshard(keep):
                self.forget(unit, copies)
                if keep:
                    self._kept[unit.number] = copies

    def forget(self, unit: Unit, copies: list[UnshardedBucket]) -> None:
        self._live.remove(unit)
        for copy in copies:
            self.writes.collect(entry.key for entry in copy.bucket_shard.bucket.entries)
            for storage_id in copy.storage_ids:
                del self._storages[storage_id]

    @contextmanager
    def pinned(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        """A context in which these parameters point at values that are right for any use."""
        parameters = [parameter for parameter in parameters if self.manages(parameter)]
        with ExitStack() as pins:
            for module in self.modules_of(parameters):
                unit = module.unit
                self.unshard(unit)
                if unit.is_rounded:
                    own = (each for p in parameters if (each := self.locations[id(p)]).module is module)
                    self.unshard(unit, exact=any(each.lacks_exact_values for each in own))
                module.pin()
                pins.callback(module.unpin)
            yield

    # Phases and barriers

    def begin_phase(
        self, key: object, guess: ExecutionOrder, what: str, limit: timedelta | None, dtype: torch.dtype | None = None
    ) -> None:
        with _private_torch.hidden_from_transforms():
            self.reshard()
            self.prefetcher.begin(
                key, ExecutionOrder(()) if self.has_backward_collectives else guess, what, limit, dtype
            )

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
        for module in (module for unit in self._live for module in unit.modules):
            module.follow_assignments()
        self.addressed = []
        self._kept = {}
        self.reshard()
        any_in_use = self.prefetcher.barrier(what, bool(self._live)).largest
        self.clear_visits()
        yield
        if any_in_use:
            self._renew_copies()

    def _renew_copies(self) -> None:
        for unit in self._live:
            for copy in unit.copies or ():
                copy.reload_own()
        self.prefetcher.barrier("the end of an update")
        for unit in self._live:
            unit.refresh(self.prefetcher.get(unit), only_rounded=False)
        self.prefetcher.barrier("the end of an update")
