"""What lives behind a sharded optimizer: its pieces of the parameters, and their state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_zero.comm.agreement import same_everywhere
from lightning_zero.comm.channel import Channel
from lightning_zero.comm.partition import Partition
from lightning_zero.core import claims, state
from lightning_zero.core.checksum import checksum
from lightning_zero.core.gradients import BucketGradients
from lightning_zero.core.layout import Bucket, Piece
from lightning_zero.core.mapped import unmapped
from lightning_zero.core.masters import EXTRAS, MASTER
from lightning_zero.core.placement import Split, split_of
from lightning_zero.core.quantized_update import update_for
from lightning_zero.core.settings import Settings
from lightning_zero.core.state import Entry, ShardedState
from lightning_zero.core.update import BucketUpdate


class Host(Protocol):
    """The engine, as its optimizers see it."""

    channel: Channel
    settings: Settings

    def refresh(self) -> None: ...

    def updating(self) -> AbstractContextManager[None]: ...

    def chunk_of(self, parameter: Tensor) -> Tensor | None: ...


class OptimizerShards:
    """Parameters outside the sharded buckets pass through: the optimizer gets them whole, on every rank."""

    def __init__(self, optimizer: Optimizer, kind: str, host: Host) -> None:
        self.optimizer, self.kind, self.channel = optimizer, kind, host.channel
        self.host: Host | None = host  # None once training has let go of this optimizer
        self.is_half_stepped = False  # an exception has cut a step short, so some weights may be new and others old
        self._updates: list[BucketUpdate] = []
        self._names: dict[int, str] = {}  # of the sharded parameters, by id
        self._own: dict[int, tuple[Piece, Tensor]] = {}  # by the id of the parameter
        self._homes: dict[int, tuple[BucketUpdate, int]] = {}  # likewise: where that piece is
        self._splits: dict[int, Split] = {}  # likewise; they outlast the model's own
        self._group_pieces: list[list[Tensor]] = []

    # The layout

    def follow(self, buckets: Sequence[BucketGradients], names: Mapping[int, str]) -> None:
        """Take on a new layout, and move the state to it bucket by bucket. Every rank calls it."""
        leaving = {(id(update.gradients), id(update.chunk)): update for update in self._updates}
        self._updates = [self._update_for(gradients, leaving) for gradients in buckets]
        self._names = {id(p): names[id(p)] for update in self._updates for p in update.parameters}
        self._splits = {id(p): split for update in self._updates for p in update.parameters if (split := split_of(p))}
        self._own = {
            id(update.parameters[piece.position]): (piece, tensor)
            for update in self._updates
            for piece, tensor in zip(update.bucket.pieces, update.pieces, strict=True)
        }
        self._homes = {
            id(update.parameters[piece.position]): (update, index)
            for update in self._updates
            for index, piece in enumerate(update.bucket.pieces)
        }
        self.adopt_state()
        for update in leaving.values():
            for parameter, entry in self._gather(update, self.optimizer.state.pop, with_errors=False):
                if id(parameter) not in self._names:
                    entry = state.copy_to({key: entry[key] for key in entry if key not in EXTRAS}, None)
                self._store(parameter, entry)
        self._group_pieces = [self._pieces_of(group["params"]) for group in self.optimizer.param_groups]

    def _update_for(self, gradients: BucketGradients, existing: dict[tuple[int, int], BucketUpdate]) -> BucketUpdate:
        assert self.host is not None
        chunk = self.host.chunk_of(gradients.parameters[0])
        if (key := (id(gradients), id(chunk))) in existing:
            return existing.pop(key)
        return update_for(gradients, chunk, self.host.settings.master_weights)

    def _pieces_of(self, parameters: Sequence[Tensor]) -> list[Tensor]:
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
            update, index = self._homes[id(parameter)]
            update.restore(index, {key: own.pop(key) for key in EXTRAS if key in own})
            if own:
                self.optimizer.state[tensor] = state.moved_to(own, tensor.device, self._own[id(parameter)][0])
        elif id(parameter) not in self._names:
            self.optimizer.state[parameter] = entry

    def _cut(self, parameter: Tensor, entry: Entry) -> Entry:
        return state.cut(entry, self._own[id(parameter)][0], self._splits.get(id(parameter)))

    def has_master(self, parameter: Tensor) -> bool:
        return id(parameter) in self._own and self._own[id(parameter)][1].dtype != parameter.dtype

    def set_master(self, parameter: Tensor, whole: Tensor) -> None:
        if self.has_master(parameter):
            self._store(parameter, {MASTER: whole})

    def uses_extra(self, parameter: Tensor, key: str) -> bool:
        return id(parameter) in self._homes and key in self._homes[id(parameter)][0].extra_keys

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

    def own_entries(self) -> Iterator[tuple[Tensor, Bucket, Piece, Split | None, Entry]]:
        """Of each parameter that this rank has a piece of: where that lies, and its state and extras.

        Every rank runs it to its end.
        """
        for update in self._updates:
            entries = self._entries(update, self.optimizer.state.get, with_errors=True)
            for piece, entry in zip(update.bucket.pieces, entries, strict=True):
                parameter = update.parameters[piece.position]
                yield parameter, update.bucket, piece, self._splits.get(id(parameter)), entry

    def unsharded_state(self) -> dict[Any, Any]:
        pieces = {id(tensor) for _, tensor in self._own.values()}
        return {key: entry for key, entry in self.optimizer.state.items() if id(key) not in pieces}

    def _entries(self, update: BucketUpdate, fetch: Callable[..., Any], with_errors: bool) -> list[Entry]:
        extras = update.extras(with_errors)
        return [(fetch(tensor, None) or {}) | extra for tensor, extra in zip(update.pieces, extras, strict=True)]

    def _gather(
        self, update: BucketUpdate, fetch: Callable[..., Any], with_errors: bool
    ) -> Iterator[tuple[Tensor, Entry]]:
        entries = self._entries(update, fetch, with_errors)
        for position, entry in state.gather(update.bucket, entries, update.collectives):
            yield update.parameters[position], entry

    @torch.inference_mode(False)
    @torch.no_grad()
    def whole_state(self, keep: bool = True, device: torch.device | None = None) -> defaultdict[Any, Any]:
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
        for group, pieces in zip(groups, self._group_pieces, strict=True):
            group["params"] = pieces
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
            found_inf.to(self.channel.device, non_blocking=True).bool().reshape(())
            if isinstance(found_inf, Tensor)
            else None
        )
        for update in active:
            update.share(self.channel.window, skipped)
            if update.feedback is not None:
                update.feedback.note_step(skipped)
        is_fused = any(group.get("fused") for group in self.optimizer.param_groups)
        for update in active:
            if update.chunk is not None or not is_fused:  # torch's fused kernels don't, but a unit saves no old cast
                update.mark_changed()
        self.channel.window.drain()

    def _check_ranks_agree(self) -> None:
        self.channel.lockstep.announce(
            claims.operation("an optimizer step"),
            claims.hyperparameters(self.optimizer),
            claims.gradients_kept(update.gradients for update in self._updates if update.gradients),
        )
        self.channel.lockstep.verify_before_blocking()
        self._check_gradients_agree()

    def _check_gradients_agree(self) -> None:
        """Gradients that did not just come from a reduction are the user's own, and must be equal on all ranks."""
        doubtful: dict[Partition | None, list[Tensor | None]] = {}  # by the ranks that must agree
        for update in self._updates:
            gradients = update.gradients
            assert gradients is not None
            if gradients.unreduced or (gradients.reductions == update.seen_reductions and update.is_active()):
                doubtful.setdefault(update.bucket.members[0].replicas, []).extend(gradients.unshared())
            update.seen_reductions = gradients.reductions
        agreed = [
            same_everywhere(_fingerprint(own), self.channel.device, self.channel.collectives_among(replicas).group)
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
