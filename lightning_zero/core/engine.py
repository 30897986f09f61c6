"""Ties one model to its optimizers, and keeps the two consistent while users change either.

The model has no wrapper, so `BufferHook` takes over DDP's broadcast of buffers.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_zero import _private_torch
from lightning_zero.comm.context import CommContext
from lightning_zero.comm.mesh import Mesh
from lightning_zero.comm.sync.consensus import AllReduceMax
from lightning_zero.core import deferred, replicas, slice_guard
from lightning_zero.core.grads import claims
from lightning_zero.core.grads.buckets import FullGradBucket, GradBucket, ShardedGradBucket
from lightning_zero.core.grads.hooks import BackwardPass, BackwardWatcher
from lightning_zero.core.grads.plan import BucketPlan, GradBucketFactory, GradientAccess
from lightning_zero.core.grads.reducer import Bypass, Observation, Reducer
from lightning_zero.core.grads.users_collectives import UsersCollectives
from lightning_zero.core.offload import Offload
from lightning_zero.core.optim.kinds import check_streamable
from lightning_zero.core.optim.masters import check_masters
from lightning_zero.core.optim.optimizer import shard_optimizer, unshard_optimizer
from lightning_zero.core.optim.step import OptimizerShards
from lightning_zero.core.param_info import (
    ParamInfo,
    find_new_params,
    mark_shared_memory,
    synchronized_parameters,
)
from lightning_zero.core.params import overlap
from lightning_zero.core.params.base import Parameters
from lightning_zero.core.params.init import has_meta_tensors, initialize, leave_meta_device
from lightning_zero.core.params.sharded import ShardedParameters
from lightning_zero.core.placement import placement_of, split_of
from lightning_zero.core.quantized import quantize_pending
from lightning_zero.core.settings import OptimizerKind, Settings
from lightning_zero.errors import SetupError

# The engines that outlive a Trainer run, or that `shard()` made.
engines: weakref.WeakKeyDictionary[nn.Module, Engine] = weakref.WeakKeyDictionary()


def places_model(module: nn.Module, settings: Settings) -> bool:
    """Whether the engine itself moves the model to its device, so that the full model is never there."""
    return settings.stage == 3 or (any(map(split_of, module.parameters())) and has_meta_tensors(module))


class Engine:
    """Owns the gradient buckets, optimizer shards and parameter storage of one model.

    Every rank builds one, and must make the same calls on it.

    Attributes:
        listening: Whether backward passes are part of training. If not, their gradients are not reduced.
        syncing: False inside `no_sync`.
        forward_syncs: What a wrapper has decided in the forward pass, as DDP does. It overrides `syncing`.
        refuses_step_after_no_sync: Also at stages 2 and 3, which have averaged what DDP would still have on each rank.
        readers: Who waits for each parameter's all-gather after a step, or None if the step itself does.
        after_reduction: Runs at the end of each backward pass in which DDP would reduce.
    """

    def __init__(
        self,
        module: nn.Module,
        settings: Settings,
        mesh: Mesh,
        device: torch.device,
        weights: Mapping[str, Any] | None = None,
        make_grad_bucket: GradBucketFactory = FullGradBucket,
    ) -> None:
        """`make_grad_bucket` builds the `GradBucket` of each bucket whose dense gradients are not sharded."""
        if settings.stage == 3:
            _private_torch.STAGE_3.check()
        overlap.wait_for_gathers()
        places = places_model(module, settings)
        deferred.make_plain(module, keep_parameters=settings.stage == 3)
        if places:
            quantize_pending(module, device)
        replicas.check_replicas(module, mesh, device, settings.broadcast_buffers, anywhere=places)
        self.settings = settings
        self.comm = CommContext.lease(self, mesh, device, settings.rank_timeout)
        self.offload = Offload(settings, self.comm)
        self.plan = BucketPlan(settings, self.comm, self.offload, make_grad_bucket, self.agree)
        self.optimizers: dict[Optimizer, OptimizerKind] = {}
        self.listening = self.syncing = True
        self.forward_syncs: bool | None = None
        self.refuses_step_after_no_sync = False
        self.after_reduction: Callable[[], None] = lambda: None
        self.module = weakref.ref(module)  # weak, or the entry in `engines` would keep its own key alive
        self.has_buffers = settings.broadcast_buffers and bool(replicas.synchronized_buffers(module))
        self._access = GradientAccess(full=True, norms=False)
        self._shards: dict[Optimizer, OptimizerShards] = {}
        self._infos: list[ParamInfo] = []
        self._dormant: list[ParamInfo] = []  # parameters that have been frozen from the start
        self._addresses: list[tuple[int, tuple[int, ...]]] = []
        self._grouping: list[list[int]] | None = None
        self._watcher = BackwardWatcher(self._begin_backward)
        self._users_collectives = UsersCollectives(module, self.comm, self._watcher.reached)
        self._infos += find_new_params(module, [], with_quantized=settings.stage == 3)
        self._split_parameters = [info.parameter for info in self._infos if split_of(info.parameter)]
        self._split_copies: list[Tensor] = []
        self.parameters = self._make_parameters(module)
        overlaps = settings.overlap_param_gather and settings.stage < 3
        self.readers = overlap.find_readers(module) if overlaps else None
        weakref.finalize(self, overlap.finish_gathers)
        if places:
            self._place(module, weights)
        full = (p for p in synchronized_parameters(module).values() if self.parameters.local_shard(p) is None)
        replicas.broadcast_parameters(((parameter, parameter) for parameter in full), self.comm)
        self.broadcast_buffers()
        self._watch(self._infos)

    def _make_parameters(self, module: nn.Module) -> Parameters:
        communicates = any(placement_of(info.parameter)._has_backward_collectives for info in self._infos)
        if self.settings.stage < 3:
            return Parameters(communicates)
        mark_shared_memory(self._infos)
        return ShardedParameters(
            module,
            self._infos,
            self.settings,
            self.comm,
            self.plan.routes,
            self.offload,
            communicates,
            self._watcher.enter,
        )

    def _place(self, module: nn.Module, weights: Mapping[str, Any] | None) -> None:
        """Bring the model to the device. At stage 3 each unit is sharded before the next one goes there."""
        unset = leave_meta_device(module, self._infos, self.comm.device)
        if self.parameters.is_sharded:
            self.parameters.apply_layout(self.plan.lay_out(self.plan.entries(self._infos, {})))
            self.offload.check()
        deferred.make_plain(module)
        module.to(self.comm.device)
        if unset:
            try:
                initialize(module, unset, self.comm, self.parameters, weights)
            except SetupError:
                self.offload.check()  # values that a disk has lost look as if nothing had set them
                raise

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Wrap an optimizer step: catch up with the user's changes, and give the step raw parameter access."""
        overlap.wait_for_gathers()
        slice_guard.stop()
        self._watcher.settle()
        with self.parameters.updating():
            self.refresh()
            self.offload.check()
            with self.parameters.raw_access():
                yield
        self.guard_slices()

    def guard_slices(self) -> None:
        """Check the user's updates of split parameters, until the next pass."""
        slice_guard.stop()
        slice_guard.start([*self._split_parameters, *self._split_copies])

    def guard_copies(self, parameters: list[Tensor]) -> None:
        """Check the updates of these split parameters of another model too, such as an average of this one."""
        self._split_copies = parameters
        self.guard_slices()

    @slice_guard.suspended()
    def set_masters(self, originals: Mapping[int, Tensor]) -> None:
        """Start the masters from rank 0's float32 weights, by the id of the parameter that was cast from them."""
        for info in self._infos:
            if info.planned and id(info.parameter) in originals:
                full = deferred.broadcast_buffer(originals[id(info.parameter)], self.comm.device, is_sender=True)
                has_local_shape = full.shape == info.parameter.shape  # False if it was split after the cast
                among = placement_of(info.parameter)._replicas if has_local_shape else None
                replicas.broadcast_from_rank_0([full], self.comm, among)
                for shards in self._shards.values():
                    shards.set_master(info.parameter, full)

    def expect_masters(self, parameters: Iterable[Tensor]) -> None:
        """Give masters to those of these parameters that are frozen now, before their saved state is loaded."""
        wanted = set(map(id, parameters)) if self.settings.master_weights else set()
        for info in self._dormant:
            if id(info.parameter) in wanted:
                info.has_saved_master = True
                self._grouping = None

    def set_optimizers(self, optimizers: Mapping[Optimizer, OptimizerKind], access: GradientAccess) -> None:
        """Shard these optimizers, and detach from any that were set earlier and are not among them."""
        overlap.wait_for_gathers()
        if self.offload.optimizer.is_offloaded:
            for optimizer, kind in optimizers.items():
                check_streamable(optimizer, kind)
        for optimizer in [optimizer for optimizer in self._shards if optimizer not in optimizers]:
            self._shards.pop(optimizer).detach()
        needs_shards = self.comm.size > 1 or self.parameters.is_sharded or self.settings.master_weights
        needs_shards |= self.offload.is_active
        for optimizer, kind in optimizers.items():
            if optimizer not in self.optimizers:
                unshard_optimizer(optimizer)
                if kind != "global" and needs_shards:
                    self._shards[optimizer] = OptimizerShards(optimizer, kind, self)
                    shard_optimizer(self._shards[optimizer])
        self.optimizers = dict(optimizers)
        self._grouping = None
        shards_gradients = self.comm.size > 1 or self.offload.optimizer.is_offloaded
        self._access = self._agree_on(access) if shards_gradients else access._replace(full=True)
        self.refresh()
        self.offload.check()
        self.guard_slices()

    def _agree_on(self, access: GradientAccess) -> GradientAccess:
        """A callback may exist on one rank only, and all ranks must choose the same collectives."""
        return GradientAccess(*map(bool, AllReduceMax(access, self.comm.device, self.comm.mesh.group).read()))

    @property
    def reduces_every_backward(self) -> bool:
        return self.settings.stage > 1 and any(isinstance(bucket, ShardedGradBucket) for bucket in self.plan.buckets)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        previous = self.syncing
        self.syncing = False
        try:
            yield
        finally:
            self.syncing = previous

    def enter_backward(self) -> None:
        """From within backward: take part in this pass even if it reaches no parameter on this rank."""
        self._watcher.enter()

    def agree(self, what: str, value: int = 0) -> bool:
        """Wait until every rank has come to `what`, and return whether all have passed the same value.

        It pairs with the first collective of a backward pass or a step, so a rank that is there instead gets an error.
        """
        if isinstance(self.parameters, ShardedParameters):
            return self.parameters.manager.barrier(what, value).unanimous
        check = self.comm.desync_check
        check.announce(claims.operation(what), claims.may_differ(value))
        check.wait_for_all(what[0].upper() + what[1:], partial(_explain_absence, what))
        return check.is_unanimous

    def end_unsharded_step(self) -> None:
        """An unsharded optimizer may call its closure more often on some ranks, which would hang them. Raise then."""
        if self.parameters.is_sharded:
            self.parameters.barrier("the end of an optimizer step")
        else:
            self.comm.desync_check.announce(claims.operation("the end of an optimizer step"))
            self.comm.desync_check.verify_before_blocking()

    def broadcast_buffers(self) -> None:
        if self.has_buffers and (module := self.module()) is not None:
            replicas.broadcast_from_rank_0(replicas.synchronized_buffers(module).values(), self.comm)

    def release_optimizers(self) -> None:
        """Drop the optimizers and buckets. This must not communicate: it also runs after one rank's exception."""
        overlap.finish_gathers()
        slice_guard.stop()
        self.parameters.reshard()
        for grad_bucket in self.plan.buckets:
            grad_bucket.drop()
        for shards in self._shards.values():
            shards.detach()
        self.plan.buckets = []
        self._shards = {}
        self._split_copies = []
        self.optimizers = {}
        self.offload.transfers.release()

    def close(self) -> None:
        """Turn the model back into a plain module. At stage 3 every rank must call it."""
        self.release_optimizers()
        self._watcher.close()
        self.parameters.close()
        if (module := self.module()) is not None:
            engines.pop(module, None)
        self.comm.release()

    # Following the user's changes

    def refresh(self) -> None:
        """Catch up with unfrozen parameters, new groups and replaced data. It is cheap while nothing has changed."""
        overlap.wait_for_gathers()
        self._watcher.settle()
        grouping = [list(map(id, group["params"])) for optimizer in self.optimizers for group in optimizer.param_groups]
        regrouped = grouping != self._grouping or any(info.parameter.requires_grad for info in self._dormant)
        moved = self._find_addresses() != self._addresses
        if regrouped or moved:
            with torch.inference_mode(False), torch.no_grad(), slice_guard.suspended():
                self._catch_up(regrouped, moved)
            self._grouping = grouping

    def _catch_up(self, regrouped: bool, moved: bool) -> None:
        entries = (entry for grad_bucket in self.plan.buckets for entry in grad_bucket.bucket.entries)
        if reshaped := [
            self._infos[entry.key] for entry in entries if moved and self._infos[entry.key].layout != entry.layout
        ]:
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

    def _find_addresses(self) -> list[tuple[int, tuple[int, ...]]]:
        """With the strides, since `p.data = p.data.t()` keeps the address."""
        unsharded = (info.parameter for info in self._infos if info.sharded_layout is None)
        return [(parameter.data_ptr(), parameter.stride()) for parameter in unsharded]

    def _add_late_parameters(self) -> None:
        if (module := self.module()) is not None and (infos := find_new_params(module, self._infos)):
            replicas.check_replicas(module, self.comm.mesh, self.comm.device, with_buffers=False)
            replicas.broadcast_from_rank_0([info.parameter for info in infos], self.comm)
            self._add_params(infos)

    def _add_params(self, infos: list[ParamInfo]) -> None:
        self._infos += infos
        self._watch(infos)

    def _watch(self, infos: list[ParamInfo]) -> None:
        for info in infos:
            if info.can_be_watched:
                self._watcher.watch(info.key, info.parameter)

    def _replan(self) -> None:
        mark_shared_memory(self._infos)
        entries = self.plan.entries(self._infos, self.optimizers)
        replicas.require_same(
            [
                (
                    self._infos[entry.key].name,
                    f"(number {entry.key}) in optimizers {list(entry.optimizer_ids)}, {entry.sharding.name.lower()}",
                )
                for entry in entries
            ],
            self.comm.mesh,
            self.comm.device,
            "The ranks train different parameters",
            "Freeze the same parameters and build the same optimizers on every rank.",
        )
        check_masters(entries, self._infos, self.settings)
        self.plan.rebuild(entries, self._infos, self._access)
        self.parameters.apply_layout(self.plan.layout)
        self._dormant = [info for info in self._infos if not info.planned]
        names = {id(info.parameter): info.name for info in self._infos}
        for number, optimizer in enumerate(self.optimizers):
            if optimizer in self._shards:
                own = [
                    g for g in self.plan.buckets if g.bucket.is_sharded and number in g.bucket.entries[0].optimizer_ids
                ]
                self._shards[optimizer].apply_layout(own, names)

    # The backward pass

    def _begin_backward(self) -> BackwardPass:
        """Choose how to handle a backward pass. The autograd hooks call this when the pass begins."""
        if not self.listening:
            return Bypass(self.parameters.local_backward(), self.plan.buckets)
        if not (self._backward_syncs or self.reduces_every_backward):  # stage 1 accumulates on each rank, as DDP does
            for grad_bucket in self._active_buckets():
                grad_bucket.unreduced = True
            return self.parameters.local_backward()
        schedule = self.parameters.reduce_schedule()
        self.refresh()
        buckets = self._active_buckets()
        accumulates = not self._backward_syncs
        return Reducer(
            buckets, self._infos, self.comm, schedule, self._users_collectives, accumulates, self._end_backward
        )

    @property
    def _backward_syncs(self) -> bool:
        return self.syncing if self.forward_syncs is None else self.forward_syncs

    def _active_buckets(self) -> list[GradBucket]:
        return [
            grad_bucket
            for grad_bucket in self.plan.buckets
            if grad_bucket.unreduced or any(parameter.requires_grad for parameter in grad_bucket.parameters)
        ]

    def _end_backward(self, observations: dict[int, Observation], is_derivative: bool) -> None:
        if observations:
            self.plan.learn(self._infos, observations)
            self._replan()
        if self._backward_syncs and not is_derivative:
            self.after_reduction()


def _explain_absence(what: str, absence: str) -> str:
    return f"Every rank must come to {what}, but {absence}. Run the same code on every rank."


class BufferHook:
    """A forward pre-hook that broadcasts rank 0's buffers before a training forward pass, when DDP would.

    Any other forward pass may run on one rank alone, or be compiled, and must not communicate. It still sees rank 0's
    buffers, since they are also broadcast when a backward pass ends.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = weakref.ref(engine)
        self._due = False
        engine.after_reduction = self._after_reduction

    def __call__(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or not (module.training and torch.is_grad_enabled()):
            return
        if (engine := self._engine()) is not None:
            if self._due:
                engine.broadcast_buffers()
            self._due &= engine.syncing

    def _after_reduction(self) -> None:
        if (engine := self._engine()) is not None:
            engine.broadcast_buffers()
            self._due = True

    def __reduce__(self) -> Any:
        """Give a copied or pickled model a no-op hook, which can be loaded without importing this package."""
        return getattr, ({}, "get")
