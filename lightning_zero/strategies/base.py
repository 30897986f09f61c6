"""Lightning's strategy hooks, each defined once. They delegate to a `Runtime`, a `Saver`, a `Loader` and a `RunGuard`.

A `fit` calls them in about the order of this file.
"""

from __future__ import annotations

import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import ProcessException
from torch.optim import Optimizer
from typing_extensions import override

from lightning_zero.checkpoint import user_state
from lightning_zero.checkpoint.load import Loader
from lightning_zero.checkpoint.save import RunState, Saver
from lightning_zero.comm.mesh import Mesh, Topology
from lightning_zero.comm.support import check_backend, check_device, check_distributed
from lightning_zero.comm.sync import liveness
from lightning_zero.comm.sync.consensus import AllReduceMax
from lightning_zero.comm.sync.store import fresh_store, store_outlives_ranks
from lightning_zero.core import deferred
from lightning_zero.core.engine import Engine, engines, places_model
from lightning_zero.core.model_parallel import model_parallels_of
from lightning_zero.core.optim.optimizer import ShardedOptimizer
from lightning_zero.core.params.init import has_meta_tensors
from lightning_zero.core.params.sharded import sharded_parameters_of
from lightning_zero.core.replicas import check_replicas
from lightning_zero.core.settings import OptimizerKind
from lightning_zero.errors import SetupError
from lightning_zero.runtime import Runtime
from lightning_zero.strategies import _private_lightning
from lightning_zero.strategies.gradient_access import gradient_access
from lightning_zero.strategies.resilience import RunGuard, SignalState
from lightning_zero.strategies.shared_batches import SharedBatches
from lightning_zero.strategies.wrapper import ShardedModule

if TYPE_CHECKING:
    from pytorch_lightning.strategies import DDPStrategy
else:
    DDPStrategy = object  # each namespace's subclass adds its own `DDPStrategy` as a later base


class StrategyBase(DDPStrategy):
    """What `ZeroStrategy`, `MoEStrategy` and `BaguaStrategy` share.

    Args:
        topology: It says which ranks get the same batch.
        may_split: Whether the model's layers or experts may be split over ranks. It is known before the model is.
    """

    # Set by each namespace's subclass.
    _misconfiguration: ClassVar[type[Exception]]
    _trainer_package: ClassVar[str]
    _callback_class: ClassVar[type[Any]]

    def __init__(
        self, runtime: Runtime, saver: Saver, topology: Topology, may_split: bool, **ddp_arguments: Any
    ) -> None:
        self._runtime = runtime
        self._saver = saver
        self._shards_model = may_split or runtime.settings.stage == 3
        self._loader = Loader(self._shards_model)
        self._shared_batches = SharedBatches(topology, self._trainer_package)
        self._guard: RunGuard | None = None
        self._patches: ExitStack | None = None
        super().__init__(**ddp_arguments)

    def __repr__(self) -> str:
        # Lightning prints this when it refuses a strategy that was made for its other namespace.
        other = "lightning_zero.pytorch" if self._trainer_package == "pytorch_lightning" else "lightning_zero"
        return (
            f"<{type(self).__name__} for {self._trainer_package}.Trainer; for the other Trainer, import from {other}, "
            "and for Fabric from lightning_zero.fabric>"
        )

    # The process group

    @override
    def set_world_ranks(self) -> None:
        """The Trainer's constructor calls this once it has chosen the devices, so a refusal comes early."""
        with self._setup_errors():
            check_distributed()
            for device in self.parallel_devices or ():
                check_device(getattr(device, "type", ""))
        super().set_world_ranks()

    @override
    def setup_environment(self) -> None:
        if self._saver.format == "sharded" and not self._has_lightnings_io:
            raise self._misconfiguration(
                f'`checkpoint_format="sharded"` writes its own files, and would bypass the plugin '
                f'{type(self._innermost_io).__name__}. Remove that, or use `checkpoint_format="full"`.'
            )
        self._close_guard()
        with self._setup_errors():
            self._saver.check_torch()
            _private_lightning.check_lightning(self)
        super().setup_environment()
        if self._trainer is not None and dist.is_initialized():
            self._guard = RunGuard(self._trainer)

    @override
    def setup_distributed(self) -> None:
        with self._setup_errors():
            check_distributed()
            check_backend(_private_lightning.backend_of(self))
        if store_outlives_ranks() and not dist.is_initialized():
            self.set_world_ranks()
            store = fresh_store(self.global_rank, self.world_size, _private_lightning.timeout_of(self))
            _private_lightning.start_process_group(self, store)
        super().setup_distributed()

    # The model

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """A model that will be sharded or split is built on the CPU or the meta device, since it may not fit a GPU."""
        if self._shards_model:
            with (
                torch.device("meta") if empty_init else deferred.deferring_copies(),
                self.precision_plugin.tensor_init_context(),
            ):
                yield
        else:
            with super().tensor_init_context(empty_init):
                yield

    @override
    def setup(self, trainer: Any) -> None:
        self._end_run()
        self._materialize()
        converting = deferred.deferring_copies_in(self.precision_plugin, "convert_module")
        with converting if self._shards_model else nullcontext():
            if trainer.state.fn == "fit":
                self._set_up_fit(trainer)
            elif self._shards_model:
                self._set_up_sharded_evaluation(trainer)
            else:
                super().setup(trainer)
                with self._setup_errors():
                    self._runtime.begin_evaluation(self._module, self.root_device)
        if self._needs_callback(trainer):
            trainer.callbacks.insert(0, self._callback_class())
        with self._setup_errors():
            self._shared_batches.start(trainer, self._runtime, self.root_device)
            if self._shards_model:
                before = partial(self._before_collective, "a metric's all-gather")
                self._patches = ExitStack()
                self._patches.enter_context(_private_lightning.around_metric_gathers(before, self._shared_batches.size))

    def _set_up_fit(self, trainer: Any) -> None:
        self.optimizers = []  # those of an earlier fit must not be sharded again
        if self._saver.is_sharded and self.num_nodes > 1:
            folders = [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks]
            with self._setup_errors():
                self._saver.require_shared([os.fspath(folder) for folder in folders if folder], self._run_state)
        super().setup(trainer)  # it calls `model_to_device`, `configure_ddp` and `setup_optimizers`

    def _materialize(self) -> None:
        with self._setup_errors():
            self._runtime.materialize(self._module, self.root_device)

    def _set_up_sharded_evaluation(self, trainer: Any) -> None:
        """Do the work of `DDPStrategy.setup`, which outside `fit` would broadcast the full model."""
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self._module)
        self.model_to_device()
        self._shard_model()
        self.setup_precision_plugin()

    def _needs_callback(self, trainer: Any) -> bool:
        """Whether this run needs `_callback_class`, for hooks that must come before the user's."""
        raise NotImplementedError

    def _parallelize(self) -> None:
        """Split the module's layers and experts, if the strategy does that. It is called more than once."""

    def _unparallelize(self) -> None:
        """Undo `_parallelize` at the end of a run."""

    @override
    def model_to_device(self) -> None:
        assert self.model is not None
        self._parallelize()
        if places_model(self.model, self._runtime.settings):
            return
        with self._setup_errors():
            if has_meta_tensors(self.model):
                raise SetupError('The model is on the meta device. Give it real values first, or use "zero3".')
            deferred.make_plain(self.model)
            super().model_to_device()
            if self._trainer is not None and self._trainer.state.fn != "fit":  # Lightning broadcasts without a check
                check_replicas(self.model, Mesh.of(Topology()), self.root_device)

    @override
    def configure_ddp(self) -> None:
        """Broadcast rank 0's weights, and begin to average gradients."""
        self.model = ShardedModule(self._module, self._shard_model())
        self.optimizers = self.optimizers  # the setter shards any optimizers that already exist

    def _shard_model(self) -> Engine:
        self._parallelize()
        self._end_run()
        weights = self._loader.take_weights()
        with self._setup_errors():
            if self._runtime.unshard_if_stale(self._module):
                self.model_to_device()
            engine = self._runtime.shard(self._module, self.root_device, weights)
        self._runtime.end_backward()
        return engine

    # The optimizers

    @override
    def setup_optimizers(self, trainer: Any) -> None:
        """Build the module's optimizers, and shard them. It may come before or after `configure_ddp`."""
        if self._trainer is None:
            self._module.trainer = trainer
        super().setup_optimizers(trainer)

    @property
    @override
    def optimizers(self) -> list[Optimizer]:
        return super().optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        """Shard every optimizer that the Trainer gets, including those that a callback assigns later."""
        assign = super(StrategyBase, type(self)).optimizers.fset  # type: ignore[attr-defined]
        assign(self, optimizers)
        real = map(_private_lightning.real_optimizer, self.optimizers)
        wanted = [optimizer for optimizer in real if not _private_lightning.is_placeholder(optimizer)]
        engine = self._runtime.engine
        evaluates = self._trainer is not None and self._trainer.state.fn not in ("fit", None)
        if engine is None or evaluates or wanted == list(engine.optimizers):
            return
        access = gradient_access(self._module, self._trainer, self._runtime.settings)
        with self._setup_errors():
            self._runtime.attach_optimizers(wanted, self.classify_optimizer, access)
        assign(self, optimizers)  # Lightning's proxies copy the optimizer's class, which has just changed

    def classify_optimizer(self, optimizer: Optimizer) -> OptimizerKind:
        """Return how finely this optimizer's work may be sharded: "elementwise", "tensorwise" or "global"."""
        return self._runtime.classify(optimizer)

    # The data

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        with self._setup_errors():
            return self._shared_batches.sampler_arguments(**super().distributed_sampler_kwargs)

    @override
    def process_dataloader(self, dataloader: object) -> object:
        self._shared_batches.seed_workers(dataloader, self.global_rank)
        return super().process_dataloader(dataloader)

    # Steps

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step("training_step", args):
            return super().training_step(*args, **kwargs)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step("validation_step", args):
            return super().validation_step(*args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step("test_step", args):
            return super().test_step(*args, **kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step("predict_step", args):
            return super().predict_step(*args, **kwargs)

    @contextmanager
    def _step(self, name: str, args: tuple[Any, ...]) -> Iterator[None]:
        """Lightning's `args` are the batch, its index, and the index of its loader if there are several."""
        epoch = 0 if self._trainer is None else self._trainer.current_epoch
        with (
            self._setup_errors() if self._shared_batches.size > 1 else nullcontext(),  # a plan is checked on real input
            self._runtime.step(name, args[:1], name == "training_step", epoch, args[2:]),
        ):
            yield

    @override
    def pre_backward(self, closure_loss: Tensor) -> None:
        self._runtime.begin_backward(closure_loss)

    @override
    def post_backward(self, closure_loss: Tensor) -> None:
        self._runtime.end_backward()

    # Lightning's own collectives. `liveness` counts each, so a rank that saves alone can learn that others are past it.

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._release_checkpoint()
        if args != (_private_lightning.SAVE_BARRIER,):
            self._before_collective("a barrier")
        elif self._run_state.can_communicate:
            with self._setup_errors():
                self._saver.confirm(self._run_state)
            return
        if args == (_private_lightning.RUN_BARRIER,) and self._guard is not None:
            self._guard.begin_loops()
        liveness.count()
        super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self._before_collective("a broadcast")
        liveness.count()
        return super().broadcast(obj, src)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if isinstance(tensor, Tensor):
            if is_world(group):
                self._shared_batches.count_once(tensor, reduce_op, self.global_rank)
            if group is None:
                self._before_collective("a reduction")
            liveness.count(group)
        return super().reduce(tensor, group, reduce_op)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Use a minimum or maximum under tensor parallelism, where Lightning's sum would count one vote per group."""
        if self._shared_batches.size == 1:
            return super().reduce_boolean_decision(decision, all)
        vote = torch.tensor(int(decision), device=self.root_device)
        return bool(self.reduce(vote, reduce_op=dist.ReduceOp.MIN if all else dist.ReduceOp.MAX))

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if is_world(group):
            self._before_collective("an all-gather")
            group = self._shared_batches.data_parallel_group(self.root_device) or group
        liveness.count(group)
        return super().all_gather(tensor, group, sync_grads)

    def _before_collective(self, what: str) -> None:
        if not self._interrupted:
            trainer = self._trainer
            evaluates = self._running and (trainer.evaluating or trainer.sanity_checking or trainer.predicting)
            self._runtime.barrier(what, evaluates)

    def _share_signals(self, own: SignalState) -> SignalState:
        """All-reduce the signals that the ranks have received, before each training batch and after the last.

        The host waits for the device here, exactly as it does for the broadcast of Lightning's that this replaces.
        """
        if dist.get_world_size() == 1:
            return own
        liveness.count()
        return SignalState(*AllReduceMax(own, self.root_device).read())

    # Saving

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._saver.begin(self._run_state)
        return self._saver.model_state(self._module, self._run_state, is_synchronized=self._runtime.engine is not None)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        optimizer = _private_lightning.real_optimizer(optimizer)
        if isinstance(optimizer, ShardedOptimizer):
            return self._saver.optimizer_state(optimizer, self._run_state)
        return super().optimizer_state(optimizer)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        if self._has_lost_spawned_ranks():  # a resumed run would take this for the newest checkpoint
            logging.getLogger(__name__).error(f"{filepath} was not saved: the state has gone with the spawned ranks.")
            return
        run = self._run_state
        with self._setup_errors():
            if self._shards_model and run.can_communicate:
                checkpoint = self._with_full_user_state(checkpoint)
            if self._saver.is_sharded:
                if storage_options is not None:
                    raise TypeError("A sharded checkpoint takes no `storage_options`. Configure fsspec instead.")
                self._saver.save_sharded(checkpoint, filepath, run, self._may_save_in_background())
                return
            with self._saver.reporting_failure(filepath, run):
                if storage_options is None and self._has_lightnings_io:
                    self._saver.save_full(checkpoint, filepath, run, self._may_save_in_background())
                else:
                    super().save_checkpoint(checkpoint, filepath, storage_options)

    def _with_full_user_state(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        checkpoint = user_state.with_full_modules(checkpoint)
        for owner in sharded_parameters_of(self._module.parameters()):
            owner.barrier("saving a checkpoint")  # one rank alone may have had a module to gather
        user_state.refuse_local_slices(checkpoint, self._module, self.root_device)
        return checkpoint

    @override
    def remove_checkpoint(self, filepath: str | Path) -> None:
        if self.is_global_zero and self._has_lightnings_io:
            self._saver.remove(filepath)
        else:
            super().remove_checkpoint(filepath)

    def _may_save_in_background(self) -> bool:
        """Whether the user has asked for background saves, with Lightning's `AsyncCheckpointIO`, and they can work."""
        if self._innermost_io is self.checkpoint_io or not self._running or self._runtime.engine is None:
            return False
        if any(getattr(callback, "save_last", None) == "link" for callback in self._trainer.checkpoint_callbacks):
            warnings.warn(
                '`save_last="link"` would point at a checkpoint before it exists, so saves do not go to the '
                "background. Use `save_last=True`.",
                stacklevel=1,
            )
            return False
        return True

    def _has_lost_spawned_ranks(self) -> bool:
        """Whether this is the parent of spawned ranks that have failed.

        Lightning runs the exception hooks there too, but the parent has only the model as it was before the run.
        """
        failed = isinstance(sys.exception(), ProcessException | KeyboardInterrupt)
        return failed and _private_lightning.is_spawned(self) and not dist.is_initialized()

    # Loading

    @override
    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        self._loader.is_restoring = self._running and self._trainer.ckpt_path == checkpoint_path
        read = partial(super().load_checkpoint, checkpoint_path, weights_only)
        with self._setup_errors():
            if self._loader.is_restoring:
                self._saver.finish(self._run_state)  # the checkpoint may still be on its way to the disk
            return self._loader.read(checkpoint_path, weights_only, self._run_state, self._has_lightnings_io, read)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._loader.is_restoring:
            self._materialize()  # so that all ranks load in the same way
        load = partial(super().load_model_state_dict, checkpoint, strict)
        with self._setup_errors():
            self._loader.load_model(self._module, checkpoint, strict, self._run_state, load)
        if not (self._loader.is_restoring and self._trainer.state.fn == "fit"):  # no optimizer state will follow
            self._loader.end()

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        with self._setup_errors():
            self._loader.load_optimizers(self.optimizers, checkpoint, self._run_state, self._load_optimizers)
        self._loader.end()

    def _load_optimizers(self, checkpoint: Mapping[str, Any]) -> None:
        if self._runtime.settings.offload_optimizer is None:
            super().load_optimizer_state_dict(checkpoint)
            return
        # Lightning's own method would go on to move all state to the device.
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    def _release_checkpoint(self) -> None:
        """Lightning has no hook for the end of a load, but it drops the checkpoint's dict and then calls `barrier`."""
        if self._running and _private_lightning.loaded_step(self._trainer) is None:
            with self._setup_errors():
                self._loader.release()

    # The end of a run

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._loader.undo()
        super().on_exception(exception)
        if self._guard is not None:
            self._guard.report(exception)

    @override
    def teardown(self) -> None:
        """End the run. After an exception, this does not communicate."""
        self._end_run()
        module = self.lightning_module
        if module is not None and not self._interrupted:
            self._unparallelize()
        if self._trainer is not None:
            self._trainer.callbacks = [c for c in self._trainer.callbacks if not isinstance(c, self._callback_class)]
        with ExitStack() as afterwards:
            if module is not None and _stays_distributed(module):
                afterwards.enter_context(_private_lightning.staying_on_its_device(module))
            afterwards.callback(super().teardown)
            afterwards.callback(self._close_guard)
            with self._setup_errors():
                self._saver.finish(self._run_state)

    def _end_run(self) -> None:
        if self._patches is not None:
            self._patches.close()
            self._patches = None
        if self._runtime.engine is not None:
            self.model = self.lightning_module
        self._runtime.close(self._interrupted)

    def _close_guard(self) -> None:
        guard = self._guard
        self._guard = None
        if guard is not None:
            guard.close()

    # Helpers

    @property
    def _module(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _trainer(self) -> Any:
        return _private_lightning.trainer_of(self.lightning_module)

    @property
    def _running(self) -> bool:
        return self._trainer is not None and self._trainer.state.status == "running"

    @property
    def _interrupted(self) -> bool:
        """Whether an exception may have left the ranks at different places. It is False in a save that all reached."""
        trainer = self._trainer
        return trainer is not None and trainer.interrupted and not getattr(trainer.save_checkpoint, "all_came", False)

    @property
    def _run_state(self) -> RunState:
        mesh = Mesh.of(Topology()) if dist.is_initialized() else Mesh(Topology(), self.world_size, self.global_rank)
        return RunState(mesh, self.root_device, self._running, self._interrupted)

    @property
    def _innermost_io(self) -> Any:
        plugin: Any = self.checkpoint_io
        return plugin.checkpoint_io if is_lightnings(plugin, "AsyncCheckpointIO") else plugin

    @property
    def _has_lightnings_io(self) -> bool:
        return is_lightnings(self._innermost_io, "TorchCheckpointIO")

    @contextmanager
    def _setup_errors(self) -> Iterator[None]:
        """Raise our `SetupError` as the `MisconfigurationException` that Lightning's users expect."""
        try:
            yield
        except SetupError as error:
            raise self._misconfiguration(str(error)) from error.__cause__ or error

    def _log(self, lines: Iterable[str]) -> None:
        for line in lines if self.is_global_zero else ():
            logging.getLogger(f"{self._trainer_package}.strategies").info(line)


def is_world(group: Any) -> bool:
    return group is None or group is dist.group.WORLD


def _stays_distributed(module: Any) -> bool:
    """Whether the module must not go to the CPU after a run, since its next use needs the device's collectives."""
    return module in engines or has_meta_tensors(module) or bool(model_parallels_of(module.parameters()))


def is_lightnings(plugin: object, name: str) -> bool:
    """Whether the plugin is exactly Lightning's class `name`. A subclass may write files in a way of its own."""
    package = type(plugin).__module__.partition(".")[0]
    return type(plugin).__name__ == name and package in ("lightning", "lightning_fabric", "pytorch_lightning")
