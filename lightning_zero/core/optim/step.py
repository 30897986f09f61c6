"""Runs an optimizer's step on this rank's parameter shards, and keeps its state in their layout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from lightning_zero import _private_torch
from lightning_zero.comm.context import CommContext
from lightning_zero.comm.mesh import Partition
from lightning_zero.comm.quantization import QuantizedCollectives
from lightning_zero.comm.sync.consensus import same_everywhere
from lightning_zero.core.grads import claims
from lightning_zero.core.grads.buckets import GradBucket
from lightning_zero.core.layout import SIXTEEN_BITS, Bucket, ParamShard, Sharding
from lightning_zero.core.lazy_tensor import unmapped
from lightning_zero.core.offload import Offload
from lightning_zero.core.offload.stores import DiskStore, evict
from lightning_zero.core.optim import state
from lightning_zero.core.optim.buckets import OptimBucket, QuantizedOptimBucket
from lightning_zero.core.optim.masters import EXTRAS, MASTER
from lightning_zero.core.optim.offloaded import OffloadedMastersBucket, StateHomes
from lightning_zero.core.optim.owners import Owners, apart
from lightning_zero.core.optim.state import ShardedState, StateEntry
from lightning_zero.core.optim.windows import MOST_DISK_WINDOW_BYTES, WindowedStep, listing, steps_on_host
from lightning_zero.core.params import overlap
from lightning_zero.core.params.base import Parameters
from lightning_zero.core.placement import Split, split_of
from lightning_zero.core.replicas import checksum
from lightning_zero.core.settings import Settings

T = TypeVar("T")

MODE = "train_mode"  # the key under which a schedule-free optimizer's groups say where the weights are
SWITCH_ON_EVERY_RANK = 'Call it on every rank, or keep the optimizer unsharded with `optimizer_kind="global"`.'


class EngineView(Protocol):
    """The engine, as its optimizers see it."""

    comm: CommContext
    settings: Settings
    offload: Offload
    parameters: Parameters
    readers: overlap.Readers | None
    refuses_step_after_no_sync: bool

    def refresh(self) -> None: ...

    def expect_masters(self, parameters: Iterable[Tensor]) -> None: ...

    def updating(self) -> AbstractContextManager[None]: ...


class EntryPart(NamedTuple):
    """Values of a state entry, and which part of the full tensor those with one value per element cover."""

    values: StateEntry
    param_shard: ParamShard
    split: Split | None


class OwnEntry(NamedTuple):
    """What this rank has of one parameter's state and extras."""

    parameter: Tensor
    bucket: Bucket
    parts: list[EntryPart]
    has_all_keys: bool


class OptimizerShards:
    """This rank's parameter shards of one optimizer, and their state.

    Parameters outside the sharded buckets are left alone: the optimizer updates them in full, on every rank.
    """

    def __init__(self, optimizer: Optimizer, kind: str, engine: EngineView) -> None:
        self.optimizer = optimizer
        self.kind = kind
        self.comm = engine.comm
        self.offload = engine.offload
        self._homes = StateHomes(engine.offload)
        self.engine: EngineView | None = engine  # None after `detach`
        self.is_half_stepped = False  # stays True if a step raises, when only some weights may be new
        self.buckets: list[OptimBucket] = []
        self.switched: set[int] = set()  # ids of parameters to which `switch_mode` gave a state entry, if an empty one
        self._names: dict[int, str] = {}  # of the sharded parameters, by id
        self._own: dict[int, tuple[ParamShard, Tensor]] = {}  # by the id of the parameter
        self._locations: dict[int, tuple[OptimBucket, int]] = {}  # likewise: its shard's bucket, and index there
        self._splits: dict[int, Split] = {}  # likewise; kept even after the model is no longer split
        self._group_shards: list[list[Tensor]] = []
        self._listings: dict[tuple[object, ...], list[list[Tensor]]] = {}  # the results of `_shards_by_group`

    # The layout

    def apply_layout(self, buckets: Sequence[GradBucket], names: Mapping[int, str]) -> None:
        """Switch to a new layout, and move the state to it bucket by bucket. Every rank calls it."""
        leaving = {
            (id(optim_bucket.gradients), id(optim_bucket.bucket_shard)): optim_bucket for optim_bucket in self.buckets
        }
        self.buckets = [self._take_or_build(gradients, leaving) for gradients in buckets]
        self._names = {id(p): names[id(p)] for optim_bucket in self.buckets for p in optim_bucket.parameters}
        self._splits = {
            id(p): split for optim_bucket in self.buckets for p in optim_bucket.parameters if (split := split_of(p))
        }
        self._choose_owners()
        self._own = {
            id(optim_bucket.parameters[param_shard.position]): (param_shard, tensor)
            for optim_bucket in self.buckets
            for param_shard, tensor in zip(optim_bucket.bucket.param_shards, optim_bucket.shard_tensors, strict=True)
        }
        self._locations = {
            id(optim_bucket.parameters[param_shard.position]): (optim_bucket, index)
            for optim_bucket in self.buckets
            for index, param_shard in enumerate(optim_bucket.bucket.param_shards)
        }
        owned = {id(p): self._splits[id(p)] for each in self.buckets if each.owners for p in each.parameters}
        self._unsplit_initial_state(owned)
        self.adopt_state()
        for optim_bucket in leaving.values():
            for parameter, entry in self._gather(optim_bucket, self.optimizer.state.pop, with_errors=False):
                if id(parameter) not in self._names:
                    entry = state.copy_to(apart(entry)[0], None)
                elif optim_bucket.owners is None:
                    entry = state.unsplit_entry(entry, owned.get(id(parameter)))
                self._store(parameter, entry)
        self._listings = {}
        self._group_shards = [self._param_shards_of(group["params"]) for group in self.optimizer.param_groups]

    def _take_or_build(self, gradients: GradBucket, existing: dict[tuple[int, int], OptimBucket]) -> OptimBucket:
        assert self.engine is not None
        bucket_shard = self.engine.parameters.local_shard(gradients.parameters[0])
        if (key := (id(gradients), id(bucket_shard))) in existing:
            return existing.pop(key)
        wants_masters = self.engine.settings.master_weights
        kind = OptimBucket
        if isinstance(gradients.collectives, QuantizedCollectives):
            kind = QuantizedOptimBucket
        elif self.offload.is_active and wants_masters and gradients.bucket.dtype in SIXTEEN_BITS:
            kind = OffloadedMastersBucket
        return kind(gradients, bucket_shard, wants_masters, self.comm, self.offload)

    def _choose_owners(self) -> None:
        """A bucket that stays keeps its owners, since its state does not move. New ones even out the loads."""
        loads: dict[Partition, list[int]] = {}
        for each in sorted(self.buckets, key=lambda each: each.owners is None):
            if each.bucket.sharding is Sharding.OWNED and id(each.parameters[0]) in self._splits:
                splits = [self._splits[id(parameter)] for parameter in each.parameters]
                load = loads.setdefault(splits[0].axis.partition, [0] * splits[0].axis.size)
                if each.owners is None:
                    each.owners = Owners(each.bucket, splits, load)
                else:
                    load[:] = map(sum, zip(load, each.owners.loads, strict=True))

    def _unsplit_initial_state(self, owned: Mapping[int, Split]) -> None:
        for parameter, entry in self.optimizer.state.items():
            if (split := owned.get(id(parameter))) and state.is_initial_for_slice(entry, split):
                entry.update(state.unsplit_entry(entry, split))

    def _param_shards_of(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        return [
            self._own[id(parameter)][1] if id(parameter) in self._own else parameter
            for parameter in parameters
            if id(parameter) in self._own or id(parameter) not in self._names
        ]

    def bind(self) -> None:
        for optim_bucket in self.buckets:
            optim_bucket.bind()

    def detach(self) -> None:
        """Drop the references to the engine and to the model's weights. The state can still be gathered."""
        self.engine = None
        for optim_bucket in self.buckets:
            optim_bucket.unbind()

    # The state

    def adopt_state(self) -> None:
        """Slice any full state entries that the optimizer has down to this rank's parameter shards."""
        previous = self.optimizer.state
        self.optimizer.state = ShardedState()
        self.optimizer.state.names = self._names
        for key in list(previous):
            self._store(key, dict.pop(previous, key))

    def _store(self, parameter: Any, entry: StateEntry) -> None:
        if id(parameter) in self._own:
            tensor = self._own[id(parameter)][1]
            own = self._slice(parameter, entry)
            overlap.wait_for_gathers()
            optim_bucket, index = self._locations[id(parameter)]
            optim_bucket.restore(index, {key: own.pop(key) for key in EXTRAS if key in own})
            if own and self.offload.is_active:
                self.optimizer.state[tensor] = self._homes.place(optim_bucket, index, own)
            elif own:
                owners = optim_bucket.owners
                stepped = self._own[id(parameter)][0] if owners is None else owners.full_shard(index)
                self.optimizer.state[tensor] = state.moved_to(own, tensor.device, stepped)
        elif id(parameter) not in self._names:
            self.optimizer.state[parameter] = entry

    def _slice(self, parameter: Tensor, entry: StateEntry) -> StateEntry:
        optim_bucket, index = self._locations[id(parameter)]
        if optim_bucket.owners is not None:
            return optim_bucket.owners.slice_entry(index, entry)
        return state.slice_entry(entry, self._own[id(parameter)][0], self._splits.get(id(parameter)))

    def has_shard_of(self, parameter: Tensor) -> bool:
        return id(parameter) in self._own

    def has_master(self, parameter: Tensor) -> bool:
        return id(parameter) in self._own and self._own[id(parameter)][1].dtype != parameter.dtype

    def set_master(self, parameter: Tensor, full: Tensor) -> None:
        if self.has_master(parameter):
            self._store(parameter, {MASTER: full})

    def uses_extra(self, parameter: Tensor, key: str) -> bool:
        return id(parameter) in self._locations and key in self._locations[id(parameter)][0].extra_keys

    def restore_extras(self, extras: Mapping[Tensor, StateEntry]) -> None:
        for optim_bucket in self.buckets:
            if optim_bucket.feedback is not None:
                optim_bucket.feedback.clear()
        for parameter, entry in extras.items():
            self._store(parameter, entry)

    def restore_precision(self, parameter: Tensor, entry: StateEntry) -> None:
        """Give a master its loaded state in float32, since torch has cast that to the parameter's 16-bit dtype."""
        if self.has_master(parameter):
            master = self._own[id(parameter)][1]
            for key, value in entry.items():
                if key != "step" and state.has_floats(value):
                    self.optimizer.state[master][key] = state.cast_like(value, master)

    def own_shard(self, parameter: Tensor, entry: StateEntry) -> StateEntry | None:
        if id(parameter) in self._own:
            optim_bucket, index = self._locations[id(parameter)]
            own = self._slice(parameter, entry)
            return own if own or optim_bucket.steps(index) else None
        return None if id(parameter) in self._names else unmapped(entry)

    def offloaded(self, parameter: Tensor, own: StateEntry, casts: bool) -> StateEntry:
        """Move a loaded entry's tensors to their homes, and return those values. With `casts`, do torch's casts."""
        tensor = self._own[id(parameter)][1]
        optim_bucket, index = self._locations[id(parameter)]
        large = {
            key: state.cast_floats(value, tensor.dtype) if casts else value
            for key, value in own.items()
            if any(self._homes.needs_home(optim_bucket, index, each) for each in _private_torch.plain_tensors(value))
        }
        return self._homes.place(optim_bucket, index, large)

    def add_offloaded(self, parameter: Tensor, entry: StateEntry) -> None:
        """Complete what torch has loaded with the values that it has not seen."""
        tensor = self._own[id(parameter)][1]
        self.optimizer.state[tensor] = entry | self.optimizer.state[tensor]

    def own_entries(self) -> Iterator[OwnEntry]:
        """Yield the state and extras of each parameter that this rank has a shard of.

        It may communicate, so every rank must exhaust the iterator.
        """
        self.offload.check()
        for optim_bucket in self.buckets:
            entries = self._entries(optim_bucket, self.optimizer.state.get, with_errors=True)
            for index, (param_shard, entry) in enumerate(zip(optim_bucket.bucket.param_shards, entries, strict=True)):
                parameter = optim_bucket.parameters[param_shard.position]
                parts = [EntryPart(entry, param_shard, self._splits.get(id(parameter)))]
                if optim_bucket.owners is not None:
                    plain, extras = apart(entry)
                    parts = [
                        EntryPart(plain, optim_bucket.owners.full_shard(index), None),
                        parts[0]._replace(values=extras),
                    ]
                yield OwnEntry(parameter, optim_bucket.bucket, parts, optim_bucket.steps(index))

    def unsharded_state(self) -> dict[Any, Any]:
        param_shards = {id(tensor) for _, tensor in self._own.values()}
        return {key: entry for key, entry in self.optimizer.state.items() if id(key) not in param_shards}

    def _entries(self, optim_bucket: OptimBucket, fetch: Callable[..., Any], with_errors: bool) -> list[StateEntry]:
        overlap.wait_for_gathers()
        evict()  # what was read for the bucket before
        extras = optim_bucket.extras(with_errors)
        return [
            (fetch(tensor, None) or {}) | extra
            for tensor, extra in zip(optim_bucket.shard_tensors, extras, strict=True)
        ]

    def _gather(
        self, optim_bucket: OptimBucket, fetch: Callable[..., Any], with_errors: bool
    ) -> Iterator[tuple[Tensor, StateEntry]]:
        """A split parameter's entry is that of this rank's local slice, unless the bucket has owners."""
        entries = self._entries(optim_bucket, fetch, with_errors)
        gather = (
            partial(state.gather, optim_bucket.bucket) if optim_bucket.owners is None else optim_bucket.owners.gather
        )
        for position, entry in gather(entries, optim_bucket.collectives):
            yield optim_bucket.parameters[position], entry

    @torch.inference_mode(False)
    @torch.no_grad()
    def full_state(self, keep: bool = True, copy: Callable[[Tensor], Tensor] | None = None) -> defaultdict[Any, Any]:
        """`optimizer.state` as DDP has it, plus extras. Every rank calls it; only those that `keep` it get it.

        `copy` makes each tensor of the result, by default on the parameter's device.
        """
        self.offload.begin_saving()
        found = self.unsharded_state() if keep else {}
        for optim_bucket in self.buckets:
            for parameter, entry in self._gather(optim_bucket, self.optimizer.state.get, with_errors=True):
                if optim_bucket.owners is None:
                    entry = state.unsplit_entry(entry, self._splits.get(id(parameter)))
                if keep and copy is not None:
                    found[parameter] = _private_torch.map_plain_tensors(copy, entry)
                elif keep:
                    # Lightning's teardown takes the model to the CPU, and DDP's state with it.
                    found[parameter] = state.copy_to(entry, parameter.device if parameter.is_cpu else None)
        self.offload.check()
        in_order = {p: found.pop(p) for group in self.optimizer.param_groups for p in group["params"] if p in found}
        return defaultdict(dict, in_order | found)

    # The step

    def step(self, optimizer_step: Callable[[], T], is_divisible: bool) -> T:
        """Run the optimizer's own `step` on this rank's shards, and send every rank the new weights.

        If it `is_divisible`, it may be called once for each of several sets of parameters. The first all-gathers then
        run while the other buckets are stepped.
        """
        if not isinstance(self.optimizer.state, ShardedState):
            self.adopt_state()
        self._check_ranks_agree()
        assert self.engine is not None
        in_forward_order = self.buckets[::-1]
        divides = is_divisible and not self.engine.parameters.is_sharded and self.comm.size > 1
        batches = growing_batches(in_forward_order) if divides else [in_forward_order]
        gathers = []
        for batch in batches:
            if self.offload.is_active:
                result = self._in_windows(batch, optimizer_step, batch is batches[-1], is_torchs=is_divisible)
            else:
                result = self.step_buckets(batch, optimizer_step, with_replicated=batch is batches[-1])
            gathers += self.gather_buckets(batch)
        overlap.leave_pending(gathers)
        self.comm.in_flight.forget(gather.handle for gather in gathers)
        self.offload.check()
        self.is_half_stepped = False
        return result

    def step_buckets(self, buckets: Sequence[OptimBucket], optimizer_step: Callable[[], T], with_replicated: bool) -> T:
        """Call `optimizer_step` while the optimizer's groups list only this rank's shards of these buckets.

        `with_replicated` adds the parameters that are in no sharded bucket. Those must be stepped exactly once.
        """
        with _private_torch.profiler_range("lightning_zero::step"):
            for bucket in buckets:
                bucket.before_step()
            self.is_half_stepped = True
            try:
                with self._listing(buckets, with_replicated):
                    return optimizer_step()
            finally:
                for bucket in buckets:
                    bucket.after_step()

    def _in_windows(
        self,
        buckets: Sequence[OptimBucket],
        method: Callable[[], T],
        with_replicated: bool,
        is_torchs: bool,
        steps: bool = True,
    ) -> T:
        """As `step_buckets`, under offload."""
        assert self.engine is not None
        on_host = is_torchs and self.offload.optimizer.is_offloaded and steps_on_host(self.optimizer, self.buckets)
        size = self.engine.settings.bucket_bytes or self.comm.collectives.bucket_bytes
        if isinstance(self.offload.optimizer, DiskStore):
            size = min(size, MOST_DISK_WINDOW_BYTES)
        windowed = WindowedStep(self.optimizer, self._group_shards, self.offload, self._homes, size, on_host)
        self.is_half_stepped = True
        with _private_torch.profiler_range("lightning_zero::step"):
            return windowed.run(buckets, method, self._shards_by_group([], with_replicated), steps)

    @contextmanager
    def _listing(self, buckets: Sequence[OptimBucket], with_replicated: bool) -> Iterator[None]:
        with ExitStack() as contexts:
            for bucket in buckets:
                if bucket.owners is not None:
                    contexts.enter_context(bucket.owners.unsplit(dict(enumerate(bucket.shard_tensors))))
            with listing(self.optimizer.param_groups, self._shards_by_group(buckets, with_replicated)):
                yield

    def _shards_by_group(self, buckets: Sequence[OptimBucket], with_replicated: bool) -> list[list[Tensor]]:
        if (key := (with_replicated, *buckets)) not in self._listings:
            chosen = set(buckets)
            sharded = {
                id(shard): bucket in chosen and bucket.steps(index)
                for bucket in self.buckets
                for index, shard in enumerate(bucket.shard_tensors)
            }
            self._listings[key] = [
                [each for each in group if sharded.get(id(each), with_replicated)] for group in self._group_shards
            ]
        return self._listings[key]

    @torch.no_grad()
    def gather_buckets(self, buckets: Sequence[OptimBucket]) -> list[overlap.Gather]:
        """Start to all-gather the stepped weights. They have arrived once `comm.in_flight` has been drained."""
        assert self.engine is not None
        active = [bucket for bucket in buckets if bucket.is_active()]
        skipped = self._was_skipped()
        readers = self.engine.readers if overlap.can_overlap() else None
        with _private_torch.profiler_range("lightning_zero::gather"):
            gathers = [gather for bucket in active if (gather := self._gather_weights(bucket, skipped, readers))]
        # torch's fused kernels leave the version counters alone, so DDP's would not change. At stage 3 they must,
        # since autograd keeps no copy of the old weights.
        is_fused = any(group.get("fused") for group in self.optimizer.param_groups)
        for bucket in active:
            if bucket.feedback is not None:
                bucket.feedback.note_step(skipped)
            if bucket.bucket_shard is not None or not is_fused:
                bucket.mark_changed()
        return gathers

    def _gather_weights(
        self, bucket: OptimBucket, skipped: Tensor | None = None, readers: overlap.Readers | None = None
    ) -> overlap.Gather | None:
        if (gather := bucket.gather(skipped, readers)) is not None:
            self.comm.in_flight.add(gather.handle, heavy=False)
        return gather

    def _was_skipped(self) -> Tensor | None:
        """`GradScaler` lets a fused optimizer skip an overflowing step by itself, so only the device knows."""
        found_inf = getattr(self.optimizer, "found_inf", None)
        if not isinstance(found_inf, Tensor):
            return None
        return found_inf.to(self.comm.device, non_blocking=True).bool().reshape(())

    def _check_ranks_agree(self) -> None:
        buckets = [optim_bucket.gradients for optim_bucket in self.buckets if optim_bucket.gradients]
        self.comm.desync_check.announce(
            claims.operation("an optimizer step"),
            claims.hyperparameters(self.optimizer),
            claims.gradients_kept(buckets),
            claims.gradients_bypassed(buckets),
        )
        self.comm.desync_check.verify_before_blocking()
        assert self.engine is not None
        if self.engine.refuses_step_after_no_sync and any(each.accumulating and any(each.kept()) for each in buckets):
            raise RuntimeError(
                "The last backward pass before this step ran under `no_backward_sync`, so DDP would step with "
                "gradients that differ between ranks, and its replicas would drift apart. Pass `enabled=False` for the "
                "last micro-batch, also where an epoch ends early."
            )
        self._check_gradients_agree()

    def _check_gradients_agree(self) -> None:
        """Gradients that did not just come from a reduction are the user's own, and must be equal on all ranks."""
        doubtful: dict[Partition | None, list[Tensor | None]] = {}  # by the ranks that must agree
        for optim_bucket in self.buckets:
            gradients = optim_bucket.gradients
            assert gradients is not None
            is_stale = gradients.reductions == optim_bucket.seen_reductions and optim_bucket.is_active()
            if gradients.unreduced or gradients.has_bypassing_terms() or is_stale:
                doubtful.setdefault(optim_bucket.bucket.entries[0].replicas, []).extend(gradients.unshared())
            optim_bucket.seen_reductions = gradients.reductions
        if doubtful:  # the comparison makes the host wait anyway, and would hang if other ranks had no doubts
            self.comm.desync_check.verify()
        agreed = [
            same_everywhere(_fingerprint(own), self.comm.device, self.comm.collectives_among(replicas).group)
            for replicas, own in doubtful.items()
        ]
        if not all(agreed):
            raise RuntimeError(
                "The optimizer was asked to step with gradients that differ between ranks. Under DDP the replicas "
                "would drift apart; a sharded optimizer cannot follow that. Run the last backward pass before a step "
                "outside `no_sync`, through `self.manual_backward(loss)` in a LightningModule, or average the "
                "gradients that you compute yourself. In Fabric, call the model that `fabric.setup` has returned "
                "before each backward pass, or add the losses up for a single one."
            )

    # Schedule-free optimizers

    @torch.inference_mode(False)
    @torch.no_grad()
    def switch_mode(self, call: str, switch: Callable[[], T]) -> T:
        """Run the optimizer's `train` or `eval` on this rank's shards, and give every rank the new weights.

        Unlike a step, it leaves the gradients alone, and moves frozen parameters too.
        """
        assert self.engine is not None
        modes = [(group, group[MODE]) for group in self.optimizer.param_groups if MODE in group]
        self.engine.parameters.barrier(call)  # other ranks may still need this rank's weights
        self.comm.barrier(call, SWITCH_ON_EVERY_RANK)
        with self.engine.updating():
            self._switch_shards(switch)
        # The rest need ordinary access, since stage 3 shards a frozen parameter even if the optimizer does not.
        for group, mode in modes:
            group[MODE] = mode
        with self._listing([], with_replicated=True):
            result = switch()
        self.is_half_stepped = False
        return result

    def _switch_shards(self, switch: Callable[[], object]) -> None:
        if not isinstance(self.optimizer.state, ShardedState):
            self.adopt_state()
        if self.offload.is_active:
            self._in_windows(self.buckets, switch, with_replicated=False, is_torchs=False, steps=False)
        else:
            for bucket in self.buckets:
                bucket.reconcile()
            self.is_half_stepped = True
            with self._listing(self.buckets, with_replicated=False):
                switch()
            for bucket in self.buckets:
                bucket.after_switch()
        for bucket in self.buckets:
            self._gather_weights(bucket)
            increment_version(list(bucket.parameters))
        self.comm.in_flight.drain()
        self.offload.check()
        self.switched = set(self._names)


def growing_batches(buckets: list[T]) -> list[list[T]]:
    """Cut the list into batches of 1, 2, 4 and so on. A step outruns its all-gather, so the link stays busy."""
    starts = [2**power - 1 for power in range(len(buckets).bit_length())]
    return [buckets[start : 2 * start + 1] for start in starts] or [[]]


def _fingerprint(gradients: Sequence[Tensor | None]) -> tuple[list[bool], int]:
    present = (gradient.detach().to_dense() for gradient in gradients if gradient is not None)
    return [gradient is None for gradient in gradients], checksum(present)
