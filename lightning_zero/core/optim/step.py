"""What lives behind a sharded optimizer: its pieces of the parameters, and their state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_zero.comm.context import CommContext
from lightning_zero.comm.mesh import Partition
from lightning_zero.comm.sync.consensus import same_everywhere
from lightning_zero.core.grads import reducer
from lightning_zero.core.grads.buckets import GradBucket
from lightning_zero.core.layout import Bucket, ParamShard
from lightning_zero.core.lazy_tensor import unmapped
from lightning_zero.core.optim import state
from lightning_zero.core.optim.buckets import OptimBucket, update_for
from lightning_zero.core.optim.masters import EXTRAS, MASTER
from lightning_zero.core.optim.state import Entry, ShardedState
from lightning_zero.core.placement import Split, split_of
from lightning_zero.core.replicas import checksum
from lightning_zero.core.settings import Settings


class EngineView(Protocol):
    """The engine, as its optimizers see it."""

    comm: CommContext
    settings: Settings

    def refresh(self) -> None: ...

    def updating(self) -> AbstractContextManager[None]: ...

    def bucket_shard_of(self, parameter: Tensor) -> Tensor | None: ...


class OptimizerShards:
    """Parameters outside the sharded buckets pass through: the optimizer gets them whole, on every rank."""

    def __init__(self, optimizer: Optimizer, kind: str, host: EngineView) -> None:
        self.optimizer, self.kind, self.comm = optimizer, kind, host.comm
        self.host: EngineView | None = host  # None once training has let go of this optimizer
        self.is_half_stepped = False  # an exception has cut a step short, so some weights may be new and others old
        self._updates: list[OptimBucket] = []
        self._names: dict[int, str] = {}  # of the sharded parameters, by id
        self._own: dict[int, tuple[ParamShard, Tensor]] = {}  # by the id of the parameter
        self._locations: dict[int, tuple[OptimBucket, int]] = {}  # likewise: where that piece is
        self._splits: dict[int, Split] = {}  # likewise; they outlast the model's own
        self._group_shards: list[list[Tensor]] = []

    # The layout

    def follow(self, buckets: Sequence[GradBucket], names: Mapping[int, str]) -> None:
        """Take on a new layout, and move the state to it bucket by bucket. Every rank calls it."""
        leaving = {(id(update.gradients), id(update.bucket_shard)): update for update in self._updates}
        self._updates = [self._update_for(gradients, leaving) for gradients in buckets]
        self._names = {id(p): names[id(p)] for update in self._updates for p in update.parameters}
        self._splits = {id(p): split for update in self._updates for p in update.parameters if (split := split_of(p))}
        self._own = {
            id(update.parameters[param_shard.position]): (param_shard, tensor)
            for update in self._updates
            for param_shard, tensor in zip(update.bucket.param_shards, update.param_shards, strict=True)
        }
        self._locations = {
            id(update.parameters[param_shard.position]): (update, index)
            for update in self._updates
            for index, param_shard in enumerate(update.bucket.param_shards)
        }
        self.adopt_state()
        for update in leaving.values():
            for parameter, entry in self._gather(update, self.optimizer.state.pop, with_errors=False):
                if id(parameter) not in self._names:
                    entry = state.copy_to({key: entry[key] for key in entry if key not in EXTRAS}, None)
                self._store(parameter, entry)
        self._group_shards = [self._param_shards_of(group["params"]) for group in self.optimizer.param_groups]

    def _update_for(self, gradients: GradBucket, existing: dict[tuple[int, int], OptimBucket]) -> OptimBucket:
        assert self.host is not None
        bucket_shard = self.host.bucket_shard_of(gradients.parameters[0])
        if (key := (id(gradients), id(bucket_shard))) in existing:
            return existing.pop(key)
        return update_for(gradients, bucket_shard, self.host.settings.master_weights)

    def _param_shards_of(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        return [
            self._own[id(parameter)][1] if id(parameter) in self._own else parameter
            for parameter in parameters
            if id(parameter) in self._own or id(parameter) not in self._names
        ]

    def bind(self) -> None:
        for update in self._updates:
            update.bind()

    def detach(self) -> None:
        """Stop following the model. The state can still be gathered."""
        self.host = None
        for update in self._updates:
            update.unbind()

    # The state

    def adopt_state(self) -> None:
        """Cut whatever whole state the optimizer has."""
        previous, self.optimizer.state = self.optimizer.state, ShardedState()
        self.optimizer.state.names = self._names
        for key in list(previous):
            self._store(key, dict.pop(previous, key))

    def _store(self, parameter: Any, entry: Entry) -> None:
        if id(parameter) in self._own:
            tensor, own = self._own[id(parameter)][1], self._cut(parameter, entry)
            update, index = self._locations[id(parameter)]
            update.restore(index, {key: own.pop(key) for key in EXTRAS if key in own})
            if own:
                self.optimizer.state[tensor] = state.moved_to(own, tensor.device, self._own[id(parameter)][0])
        elif id(parameter) not in self._names:
            self.optimizer.state[parameter] = entry

    def _cut(self, parameter: Tensor, entry: Entry) -> Entry:
        return state.cut(entry, self._own[id(parameter)][0], self._splits.get(id(parameter)))

    def has_master(self, parameter: Tensor) -> bool:
        return id(parameter) in self._own and self._own[id(parameter)][1].dtype != parameter.dtype

    def set_master(self, parameter: Tensor, full: Tensor) -> None:
        if self.has_master(parameter):
            self._store(parameter, {MASTER: full})

    def uses_extra(self, parameter: Tensor, key: str) -> bool:
        return id(parameter) in self._locations and key in self._locations[id(parameter)][0].extra_keys

    def restore_extras(self, extras: Mapping[Tensor, Entry]) -> None:
        for update in self._updates:
            if update.feedback is not None:
                update.feedback.clear()
        for parameter, entry in extras.items():
            self._store(parameter, entry)

    def restore_precision(self, parameter: Tensor, entry: Entry) -> None:
        """torch casts a loaded entry to its parameter's dtype, and a master's must be float32."""
        if self.has_master(parameter):
            master = self._own[id(parameter)][1]
            for key, value in entry.items():
                if isinstance(value, Tensor) and value.is_floating_point() and key != "step":
                    self.optimizer.state[master][key] = value.to(master.device, master.dtype)

    def own_part(self, parameter: Tensor, entry: Entry) -> Entry | None:
        if id(parameter) in self._own:
            return self._cut(parameter, entry)
        return None if id(parameter) in self._names else unmapped(entry)

    def own_entries(self) -> Iterator[tuple[Tensor, Bucket, ParamShard, Split | None, Entry]]:
        """Of each parameter that this rank has a piece of: where that lies, and its state and extras.

        Every rank runs it to its end.
        """
        for update in self._updates:
            entries = self._entries(update, self.optimizer.state.get, with_errors=True)
            for param_shard, entry in zip(update.bucket.param_shards, entries, strict=True):
                parameter = update.parameters[param_shard.position]
                yield parameter, update.bucket, param_shard, self._splits.get(id(parameter)), entry

    def unsharded_state(self) -> dict[Any, Any]:
        param_shards = {id(tensor) for _, tensor in self._own.values()}
        return {key: entry for key, entry in self.optimizer.state.items() if id(key) not in param_shards}

    def _entries(self, update: OptimBucket, fetch: Callable[..., Any], with_errors: bool) -> list[Entry]:
        extras = update.extras(with_errors)
        return [(fetch(tensor, None) or {}) | extra for tensor, extra in zip(update.param_shards, extras, strict=True)]

    def _gather(
        self, update: OptimBucket, fetch: Callable[..., Any], with_errors: bool
    ) -> Iterator[tuple[Tensor, Entry]]:
        entries = self._entries(update, fetch, with_errors)
        for position, entry in state.gather(update.bucket, entries, update.collectives):
            yield update.parameters[position], entry

    @torch.inference_mode(False)
    @torch.no_grad()
    def full_state(self, keep: bool = True, device: torch.device | None = None) -> defaultdict[Any, Any]:
        """`optimizer.state` as DDP has it, plus extras. Every rank calls it; only those that `keep` it get it."""
        found = self.unsharded_state() if keep else {}
        for update in self._updates:
            for parameter, entry in self._gather(update, self.optimizer.state.get, with_errors=True):
                entry = state.join(entry, self._splits.get(id(parameter)))
                if keep:
                    # Lightning's teardown takes the model to the CPU, and DDP's state with it.
                    found[parameter] = state.copy_to(entry, parameter.device if parameter.is_cpu else device)
        in_order = {p: found.pop(p) for group in self.optimizer.param_groups for p in group["params"] if p in found}
        return defaultdict(dict, in_order | found)

    # The step

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Inside, the optimizer's groups list this rank's pieces. On leaving, every rank gets the new values."""
        if not isinstance(self.optimizer.state, ShardedState):
            self.adopt_state()
        self._check_ranks_agree()
        groups = list(self.optimizer.param_groups)
        parameters = [group["params"] for group in groups]
        for update in self._updates:
            update.lend_gradients()
        for group, param_shards in zip(groups, self._group_shards, strict=True):
            group["params"] = param_shards
        self.is_half_stepped = True
        try:
            yield
        finally:
            for group, real in zip(groups, parameters, strict=True):
                group["params"] = real
            for update in self._updates:
                update.take_back()
        self._share()
        self.is_half_stepped = False

    @torch.no_grad()
    def _share(self) -> None:
        active = [update for update in self._updates if update.is_active()]
        found_inf = getattr(self.optimizer, "found_inf", None)  # `GradScaler` leaves the skipping to a fused optimizer
        skipped = (
            found_inf.to(self.comm.device, non_blocking=True).bool().reshape(())
            if isinstance(found_inf, Tensor)
            else None
        )
        for update in active:
            update.share(self.comm.in_flight, skipped)
            if update.feedback is not None:
                update.feedback.note_step(skipped)
        is_fused = any(group.get("fused") for group in self.optimizer.param_groups)
        for update in active:
            if (
                update.bucket_shard is not None or not is_fused
            ):  # torch's fused kernels don't, but a unit saves no old cast
                update.mark_changed()
        self.comm.in_flight.drain()

    def _check_ranks_agree(self) -> None:
        self.comm.desync_check.announce(
            reducer.operation("an optimizer step"),
            reducer.hyperparameters(self.optimizer),
            reducer.gradients_kept(update.gradients for update in self._updates if update.gradients),
        )
        self.comm.desync_check.verify_before_blocking()
        self._check_gradients_agree()

    def _check_gradients_agree(self) -> None:
        """Gradients that did not just come from a reduction are the user's own, and must be equal on all ranks."""
        doubtful: dict[Partition | None, list[Tensor | None]] = {}  # by the ranks that must agree
        for update in self._updates:
            gradients = update.gradients
            assert gradients is not None
            if gradients.unreduced or (gradients.reductions == update.seen_reductions and update.is_active()):
                doubtful.setdefault(update.bucket.entries[0].replicas, []).extend(gradients.unshared())
            update.seen_reductions = gradients.reductions
        agreed = [
            same_everywhere(_fingerprint(own), self.comm.device, self.comm.collectives_among(replicas).group)
            for replicas, own in doubtful.items()
        ]
        if not all(agreed):
            raise RuntimeError(
                "The optimizer was asked to step with gradients that differ between ranks. Under DDP the replicas "
                "would drift apart; a sharded optimizer cannot follow that. Run the last backward pass before a step "
                "outside `no_sync`, through `self.manual_backward(loss)` in a LightningModule, or average the "
                "gradients that you compute yourself."
            )


def _fingerprint(gradients: Sequence[Tensor | None]) -> tuple[list[bool], int]:
    present = (gradient.detach().to_dense() for gradient in gradients if gradient is not None)
    return [gradient is None for gradient in gradients], checksum(present)
