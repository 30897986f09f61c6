"""Ties one model to its optimizers, and keeps the two consistent while users change either."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_zero import _private_torch
from lightning_zero.comm.channel import Channel
from lightning_zero.core import replicas
from lightning_zero.core.backward import BackwardPass, BackwardWatcher
from lightning_zero.core.gates import GatedReduction
from lightning_zero.core.gradients import ShardedGradients, WholeGradients
from lightning_zero.core.masters import check_masters
from lightning_zero.core.optimizer import shard_optimizer, unshard
from lightning_zero.core.placement import placement, split_of
from lightning_zero.core.plan import GradientAccess, GradientsFor, Plan
from lightning_zero.core.reduction import Observation, Reduction, Task
from lightning_zero.core.settings import OptimizerKind, Settings
from lightning_zero.core.shards import OptimizerShards
from lightning_zero.core.slots import Slot, find_new_slots, mark_shared_memory, synchronized_parameters
from lightning_zero.core.units.initialize import has_meta_tensors, initialize, leave_meta_device
from lightning_zero.core.units.model import ShardedParameters
from lightning_zero.core.units.passes import GatheringPass, PacedReduction

engines: weakref.WeakKeyDictionary[nn.Module, Engine] = weakref.WeakKeyDictionary()  # those that outlive a Trainer


def places_model(module: nn.Module, settings: Settings) -> bool:
    """Whether the engine itself brings the model to its device, so that it is never whole there."""
    return settings.stage == 3 or (any(map(split_of, module.parameters())) and has_meta_tensors(module))


class Engine:
    """Every rank builds one, and makes the same calls on it.

    Attributes:
        listening: Whether a backward pass is part of training. Others stay on their rank.
        syncing: False inside `no_sync`.
        after_reduction: Runs at the end of each backward pass in which DDP would reduce.
    """

    def __init__(
        self,
        module: nn.Module,
        settings: Settings,
        device: torch.device,
        weights: Mapping[str, Any] | None = None,
        gradients_for: GradientsFor = WholeGradients,
    ) -> None:
        """`gradients_for` makes the buckets whose gradients stay whole."""
        if settings.stage == 3:
            _private_torch.STAGE_3.check()
        places = places_model(module, settings)
        replicas.check_replicas(module, device, settings.broadcast_buffers, anywhere=places)
        self.settings = settings
        self.channel = Channel.lease(self, device)
        self.plan = Plan(settings, self.channel, gradients_for)
        self.optimizers: dict[Optimizer, OptimizerKind] = {}
        self.listening = self.syncing = True
        self.after_reduction: Callable[[], None] = lambda: None
        self.module = weakref.ref(module)  # so that a table of engines by module can forget both
        self.has_buffers = settings.broadcast_buffers and bool(replicas.synchronized_buffers(module))
        self._access = GradientAccess(whole=True, norms=False)
        self._shards: dict[Optimizer, OptimizerShards] = {}
        self._slots: list[Slot] = []
        self._dormant: list[Slot] = []  # frozen so far
        self._addresses: list[int] = []
        self._grouping: list[list[int]] | None = None
        self._watcher = BackwardWatcher(self._begin)
        self.parameters: ShardedParameters | None = None
        self._slots += find_new_slots(module, [])
        self._gated = any(placement(slot.parameter)._gates_backward for slot in self._slots)
        if places:
            self._place(module, weights)
        whole = (p for p in synchronized_parameters(module).values() if self.chunk_of(p) is None)
        replicas.broadcast_parameters(((parameter, parameter) for parameter in whole), self.channel)
        self.broadcast_buffers()
        self._watch(self._slots)

    def _place(self, module: nn.Module, weights: Mapping[str, Any] | None) -> None:
        """At stage 3 each unit goes to the device, and is sharded, before the next."""
        if self.settings.stage == 3:
            mark_shared_memory(self._slots)
            self.parameters = ShardedParameters(module, self._slots, self.settings, self.channel, self.plan.routes)
            self.parameters.keeper.gated = self._gated
            self.parameters.keeper.enter_backward = self.enter_backward
        unset = leave_meta_device(module, self._slots, self.channel.device)
        if self.parameters is not None:
            self.parameters.follow(self.plan.lay_out(self.plan.members(self._slots, {})))
        module.to(self.channel.device)
        if unset:
            initialize(module, unset, self.channel, self.parameters.keeper if self.parameters else None, weights)

    def chunk_of(self, parameter: Tensor) -> Tensor | None:
        """At stage 3, the chunk that has this rank's piece of the parameter."""
        if self.parameters is None or not self.parameters.keeper.keeps(parameter):
            return None
        return self.parameters.keeper.chunk_of(parameter).flat

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Around an optimizer's step."""
        self._watcher.settle()
        with self.parameters.keeper.changing_chunks("an optimizer step") if self.parameters else nullcontext():
            self.refresh()
            with _private_torch.without_torch_function() if self.parameters else nullcontext():
                yield

    def set_masters(self, originals: Mapping[int, Tensor]) -> None:
        """Start the masters from rank 0's float32 weights, by the id of the parameter that was cast from them."""
        for slot in self._slots:
            if slot.planned and id(slot.parameter) in originals:
                whole = originals[id(slot.parameter)].to(self.channel.device)
                is_part = whole.shape == slot.parameter.shape  # if the model was split before the cast
                among = placement(slot.parameter)._replicas if is_part else None
                replicas.broadcast_from_rank_0([whole], self.channel, among)
                for shards in self._shards.values():
                    shards.set_master(slot.parameter, whole)

    def set_optimizers(self, optimizers: Mapping[Optimizer, OptimizerKind], access: GradientAccess) -> None:
        """Shard these, and let go of any others."""
        for optimizer in [optimizer for optimizer in self._shards if optimizer not in optimizers]:
            self._shards.pop(optimizer).detach()
        for optimizer, kind in optimizers.items():
            if optimizer not in self.optimizers:
                unshard(optimizer)
                if kind != "global" and (self.channel.size > 1 or self.parameters or self.settings.master_weights):
                    self._shards[optimizer] = OptimizerShards(optimizer, kind, self)
                    shard_optimizer(self._shards[optimizer])
        self.optimizers, self._grouping = dict(optimizers), None
        self._access = access if self.channel.size > 1 else access._replace(whole=True)
        self.refresh()

    @property
    def reduces_every_backward(self) -> bool:
        return self.settings.stage > 1 and any(isinstance(bucket, ShardedGradients) for bucket in self.plan.buckets)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        previous, self.syncing = self.syncing, False
        try:
            yield
        finally:
            self.syncing = previous

    def enter_backward(self) -> None:
        """From within backward: take part in this pass even if it reaches no parameter on this rank."""
        self._watcher.enter()

    def broadcast_buffers(self) -> None:
        if self.has_buffers and (module := self.module()) is not None:
            replicas.broadcast_from_rank_0(replicas.synchronized_buffers(module).values(), self.channel)

    def release_optimizers(self) -> None:
        """It does not communicate, since it also runs after one rank's exception."""
        if self.parameters is not None:
            self.parameters.keeper.sweep()
        for gradients in self.plan.buckets:
            gradients.drop()
        for shards in self._shards.values():
            shards.detach()
        self.plan.buckets, self._shards, self.optimizers = [], {}, {}

    def close(self) -> None:
        """Leave a plain module behind. At stage 3 every rank calls it."""
        self.release_optimizers()
        self._watcher.close()
        if self.parameters is not None:
            self.parameters.make_whole()
        if (module := self.module()) is not None:
            engines.pop(module, None)
        self.channel.release()

    # Following the user's changes

    def refresh(self) -> None:
        """Catch up with unfrozen parameters, new groups and replaced data. It is cheap while nothing has changed."""
        self._watcher.settle()
        grouping = [list(map(id, group["params"])) for optimizer in self.optimizers for group in optimizer.param_groups]
        regrouped = grouping != self._grouping or any(slot.parameter.requires_grad for slot in self._dormant)
        moved = self._find_addresses() != self._addresses
        if regrouped or moved:
            with torch.inference_mode(False), torch.no_grad():
                self._catch_up(regrouped, moved)
            self._grouping = grouping

    def _catch_up(self, regrouped: bool, moved: bool) -> None:
        members = (member for gradients in self.plan.buckets for member in gradients.bucket.members)
        if reshaped := [self._slots[m.key] for m in members if moved and self._slots[m.key].geometry != m.geometry]:
            self._watch(reshaped)  # a new dtype brings a new autograd node
        if regrouped:
            self._watch(self._dormant)
            self._add_late_parameters()
        if regrouped or reshaped:
            self._replan()
        if moved:
            for shards in self._shards.values():
                shards.bind()
        self._addresses = self._find_addresses()

    def _find_addresses(self) -> list[int]:
        return [slot.parameter.data_ptr() for slot in self._slots if slot.kept_geometry is None]

    def _add_late_parameters(self) -> None:
        if (module := self.module()) is not None and (slots := find_new_slots(module, self._slots)):
            replicas.check_replicas(module, self.channel.device, with_buffers=False)
            replicas.broadcast_from_rank_0([slot.parameter for slot in slots], self.channel)
            self._add_slots(slots)

    def _add_slots(self, slots: list[Slot]) -> None:
        self._slots += slots
        self._watch(slots)

    def _watch(self, slots: list[Slot]) -> None:
        for slot in slots:
            self._watcher.watch(slot.key, slot.parameter)

    def _replan(self) -> None:
        mark_shared_memory(self._slots)
        members = self.plan.members(self._slots, self.optimizers)
        replicas.require_same(
            [
                (self._slots[m.key].name, f"(number {m.key}) in optimizers {list(m.family)}, {m.sharding.name.lower()}")
                for m in members
            ],
            self.channel.device,
            "The ranks train different parameters",
            "Freeze the same parameters and build the same optimizers on every rank.",
        )
        check_masters(members, self._slots, self.settings)
        self.plan.rebuild(members, self._slots, self._access)
        if self.parameters is not None:
            self.parameters.follow(self.plan.layout)
        self._dormant = [slot for slot in self._slots if not slot.planned]
        names = {id(slot.parameter): slot.name for slot in self._slots}
        for number, optimizer in enumerate(self.optimizers):
            if optimizer in self._shards:
                own = [g for g in self.plan.buckets if g.bucket.is_sharded and number in g.bucket.members[0].family]
                self._shards[optimizer].follow(own, names)

    # The backward pass

    def _begin(self) -> BackwardPass:
        if not self.listening:
            return self._local_pass()
        if reduces := self.syncing or self.reduces_every_backward:
            forward = self.parameters.meet_for_backward() if self.parameters else None
            self.refresh()
        active = [
            gradients
            for gradients in self.plan.buckets
            if gradients.unreduced or any(parameter.requires_grad for parameter in gradients.parameters)
        ]
        if reduces:
            task = Task(active, self._slots, self.channel, mid_window=not self.syncing, on_finish=self._finish)
            if self.parameters is None or forward is None:
                return (GatedReduction if self._gated else Reduction)(task)
            return PacedReduction(task, self.parameters.keeper, forward)
        for gradients in active:
            gradients.unreduced = True
        return self._local_pass()

    def _local_pass(self) -> BackwardPass:
        return GatheringPass(self.parameters.keeper) if self.parameters else BackwardPass()

    def _finish(self, observations: dict[int, Observation]) -> None:
        if observations:
            self.plan.learn(self._slots, observations)
            self._replan()
        if self.syncing:
            self.after_reduction()
