"""The arguments and hooks of Fabric's `ZeroStrategy` and `MoEStrategy`.

A program calls the hooks in about the order of this file.
"""

from __future__ import annotations

import logging
import pickle
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import fields
from datetime import timedelta
from functools import partial, wraps
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_zero import _private_torch
from lightning_zero.api import unwrapped
from lightning_zero.checkpoint.save import CheckpointFormat, RunState, Saver
from lightning_zero.comm.mesh import Mesh, Topology
from lightning_zero.comm.support import check_backend
from lightning_zero.comm.sync import liveness
from lightning_zero.comm.sync.barrier import MonitoredBarrier
from lightning_zero.comm.sync.store import fresh_store, store_outlives_ranks
from lightning_zero.comm.sync.watchdog import watch_plain_loop
from lightning_zero.core import deferred
from lightning_zero.core.optim.kinds import classify
from lightning_zero.core.optim.masters import float32_weights
from lightning_zero.core.settings import Compression, OptimizerKind, Settings
from lightning_zero.core.sharded_param import is_sharded
from lightning_zero.errors import SetupError
from lightning_zero.parallel.tensor.plans import check_plan
from lightning_zero.strategies import _private_lightning
from lightning_zero.strategies.arguments import (
    StartMethod,
    check_launch_arguments,
    explains_unknown_arguments,
    register_stages,
    register_with_aliases,
    require_own_name,
)
from lightning_zero.strategies.base import is_lightnings, is_world
from lightning_zero.strategies.fabric import checkpoints
from lightning_zero.strategies.fabric._private_fabric import EitherNamespace, ddp_strategy_of
from lightning_zero.strategies.fabric.empty_init import SkipInitializers
from lightning_zero.strategies.fabric.models import Models
from lightning_zero.strategies.fabric.wrapper import ShardedModule
from lightning_zero.strategies.moe import EXPERTS_STAY_WHOLE, with_experts
from lightning_zero.strategies.shared_batches import SharedBatches

_SAVE = "`fabric.save()`"

_metric_patch = ExitStack()  # of the latest launch in this process


class FabricZeroBase(EitherNamespace):
    """The implementation of `lightning_zero.fabric.ZeroStrategy`."""

    strategy_name: ClassVar[str] = "zero"
    _spreads_experts: ClassVar[bool] = False
    # Fabric has no exception class of its own, so `arguments.py` has nothing to convert ours to.
    _misconfiguration = SetupError
    _setup_errors = nullcontext

    @explains_unknown_arguments
    def __init__(
        self,
        stage: int = 2,
        *,
        tensor_parallel_size: int = 1,
        tensor_parallel_plan: dict[str, str] | None = None,
        context_parallel_size: int = 1,
        shard_size: int | None = None,
        compression: Compression | None = None,
        checkpoint_format: CheckpointFormat = "full",
        full_gradients: bool | None = None,
        optimizer_kind: OptimizerKind | None = None,
        bucket_size_mb: float | None = None,
        reduce_dtype: str | torch.dtype | None = None,
        broadcast_buffers: bool = True,
        master_weights: bool = False,
        units: list[str | type[nn.Module]] | str | type[nn.Module] | None = None,
        overlap_param_gather: bool = True,
        reshard_after_forward: bool = True,
        gather_dtype: str | torch.dtype | None = None,
        offload_optimizer: bool | str | Path | None = None,
        offload_parameters: bool | str | Path | None = None,
        activation_checkpointing: bool | list[str | type[nn.Module]] | str | type[nn.Module] = False,
        offload_activations: bool = False,
        chunked_loss: bool = False,
        rank_timeout: timedelta | None = None,
        find_unused_parameters: bool = True,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        accelerator: Any = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
        precision: Any = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = timedelta(minutes=30),
        start_method: StartMethod = "popen",
    ) -> None:
        """Train to DDP's weights, with optimizer state and gradients sharded over the ranks.

        The arguments are those of the Trainer's `ZeroStrategy`, except that `precision` is Fabric's name for
        `precision_plugin`, and that there is no `gather_after_run`.
        """
        given = locals()
        self._settings = Settings(**{each.name: given[each.name] for each in fields(Settings)})
        self._topology = Topology(tensor_parallel_size, context_parallel_size=context_parallel_size)
        self._tensor_plan = check_plan(tensor_parallel_plan)
        check_launch_arguments(timeout, start_method)
        self._saver = Saver(checkpoint_format, _SAVE)
        self._shards_model = stage == 3 or self._topology != Topology() or self._spreads_experts
        self._shared_batches = SharedBatches(self._topology, self._trainer_package)
        self._models: Models | None = None  # it exists once the ranks have been launched
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision=precision,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=start_method,
        )

    @property
    def stage(self) -> int:
        return self._settings.stage

    def __repr__(self) -> str:
        # A Trainer prints this when it refuses the strategy.
        return f"<{type(self).__name__} for Fabric; for a Trainer, import from lightning_zero[.pytorch]>"

    def __getstate__(self) -> dict[str, Any]:
        """Fabric's wrappers refer to the strategy, so it is copied and pickled with a model."""
        shared_batches = SharedBatches(self._topology, self._trainer_package)
        return vars(self) | {"_models": None, "_shared_batches": shared_batches}

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        register_stages(strategy_registry, cls, FabricZeroBase)

    # The process group

    @override
    def setup_environment(self) -> None:
        if self._saver.format == "sharded" and not self._has_lightnings_io:
            raise SetupError(
                f'`checkpoint_format="sharded"` writes its own files, and would bypass the plugin '
                f'{type(self.checkpoint_io).__name__}. Remove that, or use `checkpoint_format="full"`.'
            )
        self._saver.check_torch()
        check_backend(_private_lightning.backend_of(self))
        if store_outlives_ranks() and not dist.is_initialized():
            assert self.accelerator is not None
            self.accelerator.setup_device(self.root_device)
            store = fresh_store(self.global_rank, self.world_size, _private_lightning.timeout_of(self))
            _private_lightning.start_process_group(self, store)
        super().setup_environment()
        self._start()

    def _start(self) -> None:
        if self._models is None or not self._models.is_running:  # `launch` may be called again
            logger = logging.getLogger(ddp_strategy_of(self.accelerator).__module__)
            arguments = self._topology, self._tensor_plan, self._topology_for, self.classify_optimizer
            self._models = Models(self._settings, *arguments, self.root_device, self._new_barrier(), logger)
        if not isinstance(self.precision.convert_module, _Conversion):
            self.precision = self.precision  # without a plugin, Fabric makes a new one for each use
            vars(self.precision)["convert_module"] = _Conversion(self.precision)
        self._conversion.defers_copies = self._shards_model
        self._conversion.keeps_float32 = self._settings.master_weights
        _metric_patch.close()
        if self._shards_model:
            before = partial(self._models.serve_until, "a metric's all-gather")
            _metric_patch.enter_context(_private_lightning.around_metric_gathers(before, self._shared_batches.size))

    def _new_barrier(self) -> MonitoredBarrier:
        assert dist.group.WORLD is not None
        timeout = _private_torch.group_timeout(dist.group.WORLD, self.root_device)
        barrier = MonitoredBarrier(dist.group.WORLD, self.root_device, timeout)
        barrier.rank_timeout = self._settings.rank_timeout
        if barrier.has_others:
            watch_plain_loop(barrier.name, timeout.total_seconds(), self.root_device)
        return barrier

    @override
    def teardown(self) -> None:
        _metric_patch.close()
        if self._models is not None:
            self._models.release()
        super().teardown()

    # Models and optimizers

    @override
    @contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """A model that will be sharded or split is built on the CPU, since it may not fit a GPU."""
        if self._shards_model:
            skipping = SkipInitializers() if empty_init else nullcontext()
            with deferred.deferring_copies(), skipping, self.precision.module_init_context():
                yield
        else:
            with super().module_init_context(empty_init):
                yield

    @override
    def module_to_device(self, module: nn.Module) -> None:
        """Leave a model that is being set up to `setup_module`. Any other comes from `fabric.to_device`."""
        if self._models is None or not self._conversion.has_converted(module):
            super().module_to_device(module)

    @override
    def setup_module(self, module: nn.Module) -> ShardedModule:  # type: ignore[override]
        return self._launched.add_model(module, self._conversion.take_float32_weights(module))

    def _topology_for(self, module: nn.Module) -> Topology:
        return self._topology

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._launched.add_optimizer(optimizer)
        return optimizer

    def classify_optimizer(self, optimizer: Optimizer) -> OptimizerKind:
        """Return how finely this optimizer's work may be sharded: "elementwise", "tensorwise" or "global"."""
        return classify(optimizer, self._settings.optimizer_kind)

    # The data

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return self._shared_batches.sampler_arguments(**super().distributed_sampler_kwargs)

    @override
    def process_dataloader(self, dataloader: Any) -> Any:
        self._shared_batches.seed_workers(dataloader, self.global_rank)
        return super().process_dataloader(dataloader)

    # Steps. Fabric's own clipping works as it is, since a sharded gradient knows the norm of the full one.

    @property
    def backward(self) -> Callable[..., None]:
        """Fabric forbids `loss.backward()` if this method is overridden, unless the override wraps its own."""
        plain = ddp_strategy_of(self.accelerator).backward

        @wraps(plain, assigned=(), updated=())
        def backward(tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
            if self._models is not None:
                self._models.check_loss(tensor)
            plain(self, tensor, module, *args, **kwargs)

        return backward

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        with nullcontext() if self._models is None else self._models.stepping(optimizer, "closure" in kwargs):
            return super().optimizer_step(optimizer, **kwargs)

    # Fabric's own collectives. `liveness` counts each, so a rank that saves alone can learn that others are past it.

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._before_collective("a barrier")
        super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        # Pickling reads sharded parameters, and the other ranks serve those only until the broadcast begins.
        is_source = self.global_rank == src
        pickles_first = self.stage == 3
        sent = pickle.dumps(obj if is_source else None) if pickles_first else obj
        self._before_collective("a broadcast")
        received = super().broadcast(sent, src)
        if not pickles_first:
            return received
        return obj if is_source else pickle.loads(received)

    @override
    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if isinstance(tensor, Tensor):
            tensor = _with_values(tensor)
            if is_world(group):
                self._shared_batches.count_once(tensor, reduce_op, self.global_rank)
            self._before_collective("a reduction", group)
        return super().all_reduce(tensor, group, reduce_op)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Use a minimum or maximum, since under tensor parallelism a sum would count one vote per group."""
        vote = torch.tensor(int(decision), device=self.root_device)
        return bool(self.all_reduce(vote, reduce_op=dist.ReduceOp.MIN if all else dist.ReduceOp.MAX))

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        tensor = _with_values(tensor)
        if is_world(group):
            if self._models is not None:
                self._models.serve_until("an all-gather")
            group = self._shared_batches.data_parallel_group(self.root_device) or group
        liveness.count(group)
        return super().all_gather(tensor, group, sync_grads)

    def _before_collective(self, what: str, group: Any = None) -> None:
        if self._models is not None and is_world(group):
            self._models.serve_until(what)
        liveness.count(group)

    # Checkpoints

    @override
    def save_checkpoint(
        self,
        path: str | Path,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        if self._models is None or not self._models.is_running:  # the parent of spawned ranks has plain models
            super().save_checkpoint(path, state, storage_options, filter)
            return
        if self._saver.is_sharded and storage_options is not None:
            raise TypeError("A sharded checkpoint takes no `storage_options`. Configure fsspec instead.")
        self._models.wait_for_all(_SAVE, "they save together", "Call it on every rank, as DDP needs too.")
        run = self._run_state
        checkpoint = checkpoints.collect(state, filter or {}, self._saver, run, self.get_optimizer_state)
        if self._saver.is_sharded:
            self._saver.save_sharded(checkpoint, path, run, may_defer=False)
            return
        with self._saver.reporting_failure(path, run):
            if storage_options is None and self._has_lightnings_io:
                self._saver.save_full(checkpoint, path, run, may_defer=False)
            elif self.is_global_zero:
                self.checkpoint_io.save_checkpoint(checkpoint=checkpoint, path=path, storage_options=storage_options)
        self._saver.confirm(run)

    @override
    def load_checkpoint(
        self, path: str | Path, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if self._models is not None and not isinstance(state, nn.Module | Optimizer):
            self._models.serve_until("`fabric.load()`")
        read = partial(self.checkpoint_io.load_checkpoint, path, weights_only=weights_only)
        return checkpoints.load(path, state, strict, weights_only, self._run_state, self._has_lightnings_io, read)

    @override
    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return super().get_module_state_dict(unwrapped(module) if isinstance(module, ShardedModule) else module)

    @override
    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        module = unwrapped(module) if isinstance(module, ShardedModule) else module
        super().load_module_state_dict(module, state_dict, strict)

    # Helpers

    @property
    def _launched(self) -> Models:
        if self._models is None:
            raise SetupError("This strategy has no process group. Call `fabric.launch()` before you set anything up.")
        return self._models

    @property
    def _conversion(self) -> _Conversion:
        return vars(self.precision)["convert_module"]

    @property
    def _run_state(self) -> RunState:
        mesh = Mesh.of(Topology()) if dist.is_initialized() else Mesh(Topology(), 1, 0)
        return RunState(mesh, self.root_device, is_running=True, is_interrupted=False)

    @property
    def _has_lightnings_io(self) -> bool:
        return is_lightnings(self.checkpoint_io, "TorchCheckpointIO")


class FabricMoEBase(FabricZeroBase):
    """What Fabric's `MoEStrategy` adds to its `ZeroStrategy`: the choice of the expert-parallel size."""

    strategy_name: ClassVar[str] = "moe_ep"
    _spreads_experts = True

    def __init__(self, stage: int = 2, *, expert_parallel_size: int | None = None, **kwargs: Any) -> None:
        """Spread a model's experts over the ranks, and shard the rest of its training as `ZeroStrategy` does.

        Args:
            stage: As for `ZeroStrategy`.
            expert_parallel_size: As for the Trainer's `MoEStrategy`.
            **kwargs: Those of `ZeroStrategy`.
        """
        super().__init__(stage, **kwargs)
        if expert_parallel_size is not None:
            Topology(expert_parallel_size=expert_parallel_size)
        self._expert_parallel_size = expert_parallel_size

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        require_own_name(cls, FabricMoEBase)
        register_with_aliases(strategy_registry, cls.strategy_name, cls, "Expert parallelism with ZeRO")

    @override
    def _topology_for(self, module: nn.Module) -> Topology:
        topology = with_experts(self._topology, module, self._expert_parallel_size, self.num_processes)
        if topology.expert_parallel_size == 1 and self._expert_parallel_size is None and self.world_size > 1:
            self._launched.log(lambda: [EXPERTS_STAY_WHOLE])
        return topology


def _with_values(tensor: Tensor) -> Tensor:
    """A view keeps a sharded parameter full. Later, a rank that has it already would no longer serve the others."""
    return tensor.view_as(tensor) if is_sharded(tensor) else tensor


class _Conversion:
    """Wraps the precision plugin's `convert_module`, which is the first that a strategy can see of a model's set-up.

    Attributes:
        defers_copies: Weights that are mapped from a file stay there until they are sharded, even if they are cast.
        keeps_float32: The weights from before the cast are kept, for `master_weights`.
    """

    def __init__(self, precision: Any) -> None:
        self.defers_copies = False
        self.keeps_float32 = False
        self._precision = precision
        self._latest: Callable[[], nn.Module | None] = _private_lightning.do_nothing
        self._float32_weights: dict[int, Tensor] = {}

    def __call__(self, module: nn.Module) -> nn.Module:
        self._float32_weights = float32_weights(module, self._precision.precision) if self.keeps_float32 else {}
        copying: AbstractContextManager[None] = nullcontext()
        if self.defers_copies:
            copying = deferred.deferring_copies(sources_may_change=False)
        with copying:
            module = type(self._precision).convert_module(self._precision, module)
        self._latest = weakref.ref(module)
        return module

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": _private_lightning.do_nothing, "_float32_weights": {}}

    def has_converted(self, module: nn.Module) -> bool:
        return self._latest() is module

    def take_float32_weights(self, module: nn.Module) -> dict[int, Tensor]:
        weights = self._float32_weights if self.has_converted(module) else {}
        self._float32_weights = {}
        self._latest = _private_lightning.do_nothing
        return weights
