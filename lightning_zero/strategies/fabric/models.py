"""The models and optimizers that one Fabric has set up.

Each model has a `Runtime` of its own. Models and optimizers may come in any order, and are matched by their parameters.
"""

from __future__ import annotations

import gc
import logging
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_zero.api import forget_meta_state
from lightning_zero.comm.mesh import Mesh, Topology
from lightning_zero.comm.sync.barrier import MonitoredBarrier
from lightning_zero.comm.sync.consensus import same_everywhere
from lightning_zero.core import deferred
from lightning_zero.core.engine import Engine, engines, places_model
from lightning_zero.core.grads.plan import GradientAccess
from lightning_zero.core.optim.masters import hint_at_masters
from lightning_zero.core.optim.optimizer import ShardedOptimizer
from lightning_zero.core.params.init import has_meta_tensors
from lightning_zero.core.placement import split_of
from lightning_zero.core.settings import OptimizerKind, Settings
from lightning_zero.errors import SetupError
from lightning_zero.runtime import Runtime, topology_of
from lightning_zero.strategies.fabric import empty_init
from lightning_zero.strategies.fabric.wrapper import ShardedModule
from lightning_zero.strategies.report import describe

_SAMPLER_HINT = "Use `fabric.setup_dataloaders`, or give a sampler `**fabric.strategy.distributed_sampler_kwargs`."
_ONE_MODULE = "Set them up as one module, whose `forward` calls both"

# By the id of the module, which the wrapper keeps alive. It spans all Fabrics, since a model may go on to another.
_wrappers: weakref.WeakValueDictionary[int, ShardedModule] = weakref.WeakValueDictionary()


@dataclass
class _Pending:
    """What is still to be done for a model that has been set up."""

    notes: list[str] | None  # for the start-up report, until that has been logged
    float32_weights: dict[int, Tensor] = field(default_factory=dict)  # the masters of optimizers that are yet to come


class Models:
    """Sets models and optimizers up, and knows which of them other ranks may be waiting for.

    Args:
        topology: It says which ranks share a batch.
        topology_for: Returns the topology by which to split a model.
        classify: Returns an optimizer's kind.

    Attributes:
        batches_differ: False if there is one rank, or if all ranks share each batch.
    """

    def __init__(
        self,
        settings: Settings,
        topology: Topology,
        tensor_plan: Mapping[str, str] | None,
        topology_for: Callable[[nn.Module], Topology],
        classify: Callable[[Optimizer], OptimizerKind],
        device: torch.device,
        barrier: MonitoredBarrier,
        logger: logging.Logger,
    ) -> None:
        self.batches_differ = dist.get_world_size() > topology.tensor_parallel_size * topology.context_parallel_size
        self._settings = settings
        self._topology = topology
        self._tensor_plan = tensor_plan
        self._topology_for = topology_for
        self._classify = classify
        self._device = device
        self._barrier = barrier
        self._logger = logger
        self._world = weakref.ref(dist.group.WORLD)
        self._count = 0
        self._has_split = False
        self._models: weakref.WeakKeyDictionary[ShardedModule, _Pending] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, _Match] = weakref.WeakKeyDictionary()
        # These two choose collectives, so they are strong: ranks collect their garbage at different times.
        self._latest: Runtime | None = None
        self._unchecked: dict[Runtime, None] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Models:
        """A copy of a model stays in its job. A pickled one may be loaded anywhere."""
        return self

    def __reduce__(self) -> Any:
        return type(None), ()

    # Models

    def add_model(self, module: nn.Module, float32_weights: dict[int, Tensor]) -> ShardedModule:
        self.release()
        self._count += 1
        _refuse_shared_parameters(module)
        runtime = Runtime(self._settings)
        self._end_earlier_setup(module, runtime)
        notes = self._place(module, runtime)
        weights = self._agree_on(float32_weights, module)
        is_new = has_meta_tensors(module)
        with empty_init.own_random_numbers(self._device, self._count) if is_new else nullcontext():
            engine = engines[module] = runtime.shard(module, self._device)
        engine.plan.expects_optimizers = True
        engine.refuses_step_after_no_sync = self.batches_differ
        assert runtime.activations is not None
        runtime.activations.offload_in_calls_of(module)
        if self._topology != Topology():
            runtime.share_batches(Mesh.of(self._topology), self._device, _SAMPLER_HINT, None)
        wrapper = _wrappers[id(module)] = ShardedModule(module, runtime, self)
        self._models[wrapper] = _Pending(notes + runtime.activations.notes, weights)
        self._note_use(wrapper)
        # Those of an earlier set-up wait for their next step, since the user may have dropped them.
        for optimizer, match in list(self._optimizers.items()):
            if _numel_in(optimizer, module) and match.models() is not None:
                self.add_optimizer(optimizer)
        return wrapper

    def _end_earlier_setup(self, module: nn.Module, runtime: Runtime) -> None:
        """A model may be set up again, as for a second phase of training."""
        if (earlier := _wrappers.pop(id(module), None)) is not None and earlier.runtime is not None:
            earlier.runtime.close(interrupted=True)  # which leaves a stage-3 model sharded
            earlier.runtime = None
        if (engine := engines.get(module)) is not None and not engine.parameters.is_sharded:
            engine.close()  # a new one broadcasts rank 0's weights, as a new DDP would
        runtime.unshard_if_stale(module)

    def _place(self, module: nn.Module, runtime: Runtime) -> list[str]:
        """Split the model, and move it to the device unless the engine will. Return lines for the report."""
        topology = topology_of(module)
        with self._unless_another_is_split(module):
            topology = self._topology_for(module)
        splits_parameters = topology.tensor_parallel_size > 1 or topology.expert_parallel_size > 1
        if self._settings.stage == 3 or splits_parameters:
            empty_init.move_unset_to_meta(module)
        runtime.materialize(module, self._device)
        notes = []
        if topology != topology_of(module):
            with self._unless_another_is_split(module):
                notes = runtime.parallelize(module, topology, self._tensor_plan, self._device)
        self._has_split |= topology_of(module) != Topology()
        if not places_model(module, self._settings):
            deferred.make_plain(module)
            if not has_meta_tensors(module):  # the engine refuses that, on all ranks together
                module.to(self._device)
        return notes

    @contextmanager
    def _unless_another_is_split(self, module: nn.Module) -> Iterator[None]:
        """Refuse a first model that cannot be split. A later one, such as a small critic, may stay whole."""
        try:
            yield
        except SetupError as error:
            if not self._has_split:
                error.add_note("Of several models, only the first that you set up must be one that can be split.")
                raise
            _warn(f"This {type(module).__name__} is not split like the model before it. {error}")

    def _agree_on(self, float32_weights: dict[int, Tensor], module: nn.Module) -> dict[int, Tensor]:
        """Keep the weights that can be masters. Those are broadcast, so all ranks must have the same ones."""
        if not self._settings.master_weights:
            return {}
        kept = {name: id(p) for name, p in module.named_parameters() if id(p) in float32_weights and not p.is_meta}
        return {key: float32_weights[key] for key in kept.values()} if same_everywhere([*kept], self._device) else {}

    # Optimizers

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Shard it with the model of which it holds the most. Any other model keeps its parameters in full."""
        forget_meta_state(optimizer)
        current = (wrapper for wrapper in self._models if wrapper.runtime is not None)
        sizes = {wrapper: size for wrapper in current if (size := _numel_in(optimizer, wrapper.module))}
        self._optimizers[optimizer] = _Match(_group_sizes(optimizer), list(map(weakref.ref, sizes)))
        if not sizes:
            return
        largest, *others = sorted(sizes, key=lambda each: (not _is_split(each.module), -sizes[each]))
        if others:
            self._check_spanning(optimizer, largest, others)
            for wrapper in sizes:  # the state is gathered once, and then sharded by the largest alone
                self._attach(wrapper, optimizer, None)
            for wrapper in others:
                self._attach(wrapper, optimizer, lambda _: "global")
        self._attach(largest, optimizer, self._classify)
        hint_at_masters([optimizer], self._settings)
        weights = self._models[largest].float32_weights
        _engine_of(largest).set_masters({id(p): weights.pop(id(p)) for p in _held(optimizer) if id(p) in weights})

    def _check_spanning(self, optimizer: Optimizer, largest: ShardedModule, others: list[ShardedModule]) -> None:
        problem = (
            f"This {type(optimizer).__name__} holds parameters of {len(others) + 1} models that were set up "
            f"separately. It is sharded with the {type(largest.module).__name__} alone"
        )
        way_out = f"{_ONE_MODULE}, or give each an optimizer of its own."
        if self._settings.offload_optimizer is not None or self._settings.master_weights:
            raise SetupError(f"{problem}, which does not do for offload or `master_weights`. {way_out}")
        _warn(f"{problem}, and the rest takes DDP's memory. {way_out}")

    def _attach(
        self, wrapper: ShardedModule, optimizer: Optimizer, kind_of: Callable[[Optimizer], OptimizerKind] | None
    ) -> None:
        """Add the optimizer to the model's earlier ones, or without `kind_of` take it from them."""
        assert wrapper.runtime is not None
        earlier = list(_engine_of(wrapper).optimizers)
        wanted = list(dict.fromkeys([*earlier, optimizer]))
        if kind_of is None:
            wanted.remove(optimizer)
        if wanted != earlier:
            settings = self._settings
            full = settings.stage == 1 if settings.full_gradients is None else settings.full_gradients
            # Nothing announces `clip_gradients`, so the norms must always be there.
            wrapper.runtime.attach_optimizers(wanted, kind_of or self._classify, GradientAccess(full, norms=True))

    # The loop

    def begin_forward(self, wrapper: ShardedModule) -> None:
        """Call it before each forward pass that other ranks may have to serve."""
        assert wrapper.runtime is not None
        self._note_use(wrapper)
        if torch.is_grad_enabled():
            if self._topology != Topology() or wrapper.runtime.experts is not None:
                self._unchecked[wrapper.runtime] = None
            if (pending := self._models[wrapper]).notes is not None:  # only now are its optimizers known
                notes = pending.notes
                pending.notes = None
                self.log(lambda: [*describe(_engine_of(wrapper), "your loop", 1), *notes])

    def check_loss(self, loss: Tensor) -> None:
        """Check it for each split model that has run since the last backward pass."""
        runtimes = self._unchecked
        self._unchecked = {}
        for runtime in runtimes:
            runtime.check_loss(loss)

    @contextmanager
    def stepping(self, optimizer: Optimizer, has_closure: bool) -> Iterator[None]:
        match = self._optimizers.get(optimizer)
        if match is not None and (match.group_sizes != _group_sizes(optimizer) or match.models() is None):
            self.add_optimizer(optimizer)  # a new group may be another model's
            match = self._optimizers[optimizer]
        yield
        self._unchecked = {}
        for wrapper in (match and match.models()) or ():
            if has_closure and not isinstance(optimizer, ShardedOptimizer):
                _engine_of(wrapper).end_unsharded_step()
            wrapper.passes.end_step()
            self._note_use(wrapper)
        for pending in self._models.values() if self._settings.master_weights else ():
            pending.float32_weights = {}

    def _note_use(self, wrapper: ShardedModule) -> None:
        if wrapper.runtime is not None and (self._settings.stage == 3 or wrapper.runtime.experts is not None):
            self._latest = wrapper.runtime

    def serve_until(self, what: str) -> None:
        """Call it before a collective that is not ours, since other ranks may still need this rank's shards or experts.

        A rank can wait in only one model. That is the one that ran last, which is the same on every rank.
        """
        if self._latest is not None and self.is_running:
            self._latest.barrier(what, evaluates=True)

    def wait_for_all(self, what: str, reason: str, way_out: str) -> None:
        """Call it before collectives that users tend to start on one rank. It raises where those would hang."""
        if self.is_running:
            self.serve_until(what)
            self._barrier(what, reason, way_out)

    @property
    def is_running(self) -> bool:
        return dist.is_initialized() and self._world() is dist.group.WORLD

    def release(self) -> None:
        """Let go of the models that the user has dropped. Every rank calls it."""
        self._latest = None
        self._unchecked = {}

    def log(self, lines: Callable[[], list[str]]) -> None:
        """Log on rank 0, which alone computes the lines."""
        for line in lines() if dist.get_rank() == 0 else ():
            self._logger.info(line)


@dataclass
class _Match:
    """The models whose parameters an optimizer held when its groups had these sizes."""

    group_sizes: list[int]
    wrappers: list[weakref.ref[ShardedModule]]

    def models(self) -> list[ShardedModule] | None:
        """Return them, or None if one has since been dropped or set up again."""
        current = [each for reference in self.wrappers if (each := reference()) and each.runtime is not None]
        return current if len(current) == len(self.wrappers) else None


def _refuse_shared_parameters(module: nn.Module) -> None:
    def find() -> str | None:
        taken = {id(p) for other in list(engines) if other is not module for p in other.parameters()}
        return next((name for name, p in module.named_parameters() if id(p) in taken), None)

    if find():
        gc.collect()  # the other model may have been dropped
    if name := find():
        raise SetupError(
            f"`{name}` also belongs to a model that has been set up, and a parameter can be sharded only once. "
            f"{_ONE_MODULE}. To reuse a part of an earlier model, take a `copy.deepcopy` of it on every rank."
        )


def _engine_of(wrapper: ShardedModule) -> Engine:
    return wrapper.passes.engine


def _held(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _group_sizes(optimizer: Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def _numel_in(optimizer: Optimizer, module: nn.Module) -> int:
    own = set(map(id, module.parameters()))
    return sum(parameter.numel() for parameter in _held(optimizer) if id(parameter) in own)


def _is_split(module: nn.Module) -> bool:
    return any(map(split_of, module.parameters()))


def _warn(message: str) -> None:
    if dist.get_rank() == 0:
        warnings.warn(message, stacklevel=1)
