"""The lifecycle of one model's distributed training: parallelize, shard, attach optimizers, run steps, and close.

It knows nothing of Lightning. The strategies, for the Trainer and for Fabric, and `api.py` drive it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_zero import _private_torch
from lightning_zero.activations.options import ActivationOptions
from lightning_zero.comm.mesh import Mesh, Topology
from lightning_zero.comm.sync.timeouts import Timeouts
from lightning_zero.core import slice_guard
from lightning_zero.core.engine import Engine, engines
from lightning_zero.core.grads.plan import GradientAccess
from lightning_zero.core.model_parallel import model_parallels_of
from lightning_zero.core.optim.kinds import check_shardable, classify, warn_of_no_effect
from lightning_zero.core.optim.optimizer import ShardedOptimizer
from lightning_zero.core.params.meta_loading import take_rank_0s_values
from lightning_zero.core.settings import OptimizerKind, Settings, check_optimizer_kind
from lightning_zero.core.slice_checks import check_loss, check_same_loss
from lightning_zero.errors import SetupError
from lightning_zero.parallel import plan_model_parallel
from lightning_zero.parallel.context.blocks import ContextParallel
from lightning_zero.parallel.context.graph_checks import check_no_local_tokens
from lightning_zero.parallel.expert.dispatch import schedule_of
from lightning_zero.parallel.expert.schedule import ExpertSchedule
from lightning_zero.parallel.tensor.input_sync import InputSync, copy_first_ranks_randomness

_STILL_SHARDED = (
    "This module is still sharded from an earlier run with other arguments. Use the same ones, or pass "
    "`gather_after_run=True` to that run, or build the module anew from a checkpoint."
)


class Runtime:
    """Drives one model through one run after another. Every rank has one, and makes the same calls on it.

    Args:
        gather_after_run: Whether `close` and `unparallelize` leave a plain model. By default they do, unless it was
            built on the meta device, since such a model may not fit on one rank.

    Attributes:
        engine: The model's `Engine`, from `shard` until `close`.
        experts: The `ExpertSchedule` during that same time, if the model's experts are spread over the ranks.
        activations: The model's `ActivationOptions`, from `shard` or `begin_evaluation` until `close`.
    """

    def __init__(self, settings: Settings, gather_after_run: bool | None = None) -> None:
        if not isinstance(gather_after_run, bool | None):
            raise SetupError(f"`gather_after_run` must be True, False or None, not {gather_after_run!r}.")
        self.settings = settings
        self.engine: Engine | None = None
        self.experts: ExpertSchedule | None = None
        self.activations: ActivationOptions | None = None
        self._gather_after_run = gather_after_run
        self._context_parallel: list[ContextParallel] = []
        self._input_sync: InputSync | None = None
        self._loss_hook: RemovableHandle | None = None
        self._backward_passes = 0
        self._is_parallel = False
        self._was_meta = False

    # Set-up

    def materialize(self, module: nn.Module, device: torch.device) -> None:
        """Give a meta model the values that were loaded into it, or that rank 0 has. Call it before all else."""
        self._was_meta |= take_rank_0s_values(module, Mesh.of(Topology()), device)

    def parallelize(
        self, module: nn.Module, topology: Topology, tensor_plan: Mapping[str, str] | None, device: torch.device
    ) -> list[str]:
        """Split the module's layers and experts, in place of any earlier split. Return lines for the start-up log."""
        earlier = model_parallels_of(module.parameters())
        if any(each.built_sharded for each in earlier):
            raise SetupError(_STILL_SHARDED)
        _close_earlier_engine(module)
        for each in earlier:
            each.undo()
        model_parallel = plan_model_parallel(module, Mesh.of(topology), tensor_plan, self.settings.rank_timeout)
        model_parallel.built_sharded |= self._was_meta
        model_parallel.apply(device)
        return model_parallel.notes

    def unshard_if_stale(self, module: nn.Module) -> bool:
        """Gather a module to the CPU if an earlier run left it sharded with other settings. Return whether it did."""
        is_stale = module in engines and engines[module].settings != self.settings
        if is_stale:
            _close_earlier_engine(module)
        return is_stale

    def shard(self, module: nn.Module, device: torch.device, weights: Mapping[str, Any] | None = None) -> Engine:
        """Broadcast rank 0's weights and begin to average gradients. `weights` has the values for a meta model."""
        if not dist.is_initialized():
            raise SetupError("There is no process group yet. In a unit test, use `testing.mock_backend()`.")
        topology = topology_of(module)
        mesh = Mesh.of(topology, self.settings.shard_size)
        self.remove_patches()
        activations = ActivationOptions(module, self.settings, device)
        self.engine = engines.get(module) or self._build_engine(module, mesh, device, weights)
        self.engine.parameters.built_sharded |= self._was_meta and self.engine.parameters.is_sharded
        self.engine.forward_syncs = None  # an earlier run may have set these two
        self.engine.refuses_step_after_no_sync = False
        self._was_meta = False
        self.experts = schedule_of(module)
        self._is_parallel = topology != Topology()
        self._backward_passes = 0
        self.activations = activations
        activations.apply()
        if topology.context_parallel_size > 1:
            self._context_parallel = [ContextParallel(each) for each in model_parallels_of(module.parameters())]
        return self.engine

    def begin_evaluation(self, module: nn.Module, device: torch.device) -> None:
        """Set up a run that needs no engine. The chunked loss saves memory in evaluation too."""
        if self.settings.chunked_loss:
            self.activations = ActivationOptions(module, self.settings, device)
            self.activations.apply()

    def _build_engine(
        self, module: nn.Module, mesh: Mesh, device: torch.device, weights: Mapping[str, Any] | None
    ) -> Engine:
        return Engine(module, self.settings, mesh, device, weights)

    def classify(self, optimizer: Optimizer) -> OptimizerKind:
        return classify(optimizer, self.settings.optimizer_kind)

    def attach_optimizers(
        self, optimizers: Sequence[Optimizer], kind_of: Callable[[Optimizer], OptimizerKind], access: GradientAccess
    ) -> None:
        """Shard these optimizers, and detach any others."""
        assert self.engine is not None
        kinds = {each: self.engine.optimizers.get(each) or kind_of(each) for each in optimizers}
        for optimizer, kind in kinds.items():
            check_optimizer_kind(kind)
            check_shardable(optimizer, kind)
        self.engine.set_optimizers(kinds, access)
        warn_of_no_effect(kinds, self.settings.optimizer_kind, self.engine.plan.layout, self.engine.comm.size)

    def share_batches(self, mesh: Mesh, device: torch.device, sampler_hint: str, example: Any) -> Any:
        """Give the ranks that share a batch one random state, and begin to check that they do get the same batches.

        Return the `example` input of the first of them.
        """
        self._input_sync = InputSync(mesh, sampler_hint)
        mesh.batch.connect(device).connect_on_cpu()
        return copy_first_ranks_randomness(mesh.batch, example)

    # Steps

    @contextmanager
    def step(self, name: str, batch: Any, trains: bool, epoch: int, loader: Hashable) -> Iterator[None]:
        """Wrap one training or evaluation step. `loader` tells a step's data loader from the others."""
        slice_guard.stop()
        with ExitStack() as contexts:
            if self._input_sync is not None:
                self._input_sync.begin_epoch(epoch)
                contexts.enter_context(self._input_sync.around(f"`{name}`", batch, trains, (name, loader)))
            if self.activations is not None:
                contexts.enter_context(self.activations.in_step())
            if self.engine is not None:
                contexts.enter_context(self.engine.parameters.in_step(name))
            if self.experts is not None:
                contexts.enter_context(self.experts.in_step(trains))
            yield
        if self.engine is not None and not trains:
            self.engine.guard_slices()

    @contextmanager
    def forward_pass(self, module: nn.Module, batch: Any) -> Iterator[None]:
        """Wrap a call of the model in the user's own loop. Unlike a `step`, it may come from some ranks alone."""
        slice_guard.stop()
        if (sync := self._input_sync) is None:
            yield
            return
        what = f"A forward pass of {type(module).__name__}"
        limit = Timeouts(self.settings.rank_timeout).for_forward(torch.is_grad_enabled(), sync.mesh.batch.rank > 0)
        with sync.around(what, batch, module.training, (what, module.training), limit):
            yield

    def check_loss(self, loss: Tensor) -> None:
        """Count a backward pass, and refuse a loss that takes this rank's slices or tokens for the whole."""
        if (engine := self.engine) is None:
            return
        self._backward_passes += 1
        # The check walks the entire graph, so it runs only in passes 1, 2, 4, 8 and so on.
        if self._is_parallel and self._backward_passes.bit_count() == 1 and (module := engine.module()) is not None:
            check_loss(loss, module)
            if self._context_parallel:
                check_no_local_tokens(loss)
            for model_parallel in model_parallels_of(module.parameters()):
                check_same_loss(loss, module, model_parallel.mesh.batch)

    def begin_backward(self, loss: Tensor) -> None:
        """Mark the coming backward pass of `loss` as part of training, so that its gradients are reduced."""
        if (engine := self.engine) is None:
            return
        self.check_loss(loss)
        self.end_backward()
        engine.listening = True
        if loss.requires_grad:
            self._loss_hook = loss.register_hook(lambda _: engine.enter_backward())

    def end_backward(self) -> None:
        """Keep gradients local until the next `begin_backward`, as DDP does outside its own backward passes."""
        if self._loss_hook is not None:
            self._loss_hook.remove()
            self._loss_hook = None
        if self.engine is not None:
            self.engine.listening = False

    @contextmanager
    def optimizer_step(self, optimizer: Optimizer) -> Iterator[None]:
        """Wrap a step that may run a closure."""
        before = self._backward_passes
        yield
        if self.engine is not None and self._backward_passes > before and not isinstance(optimizer, ShardedOptimizer):
            self.engine.end_unsharded_step()

    def barrier(self, what: str, evaluates: bool) -> None:
        """Call this before a collective that is not ours, since other ranks may still need this rank's shards.

        With `evaluates`, other ranks may have more batches or tokens, and this rank's experts serve them first.
        """
        if self.engine is None or _private_torch.in_backward():
            return
        if self.experts is not None and evaluates:
            self.experts.serve_until_all_finish()
        self.engine.parameters.barrier(what)

    # Teardown

    def close(self, interrupted: bool) -> None:
        """End the run. If it was `interrupted`, this does not communicate, and a stage-3 model stays sharded."""
        self.end_backward()
        self.remove_patches()
        engine = self.engine
        self.engine = self.experts = self._input_sync = None
        if engine is None:
            return
        stays = engine.parameters.is_sharded and (interrupted or not self._gathers(engine.parameters.built_sharded))
        if stays and (module := engine.module()) is not None:
            engine.release_optimizers()
            engines[module] = engine  # for `gathered()`, checkpoints and later runs
        else:
            engine.close()

    def remove_patches(self) -> None:
        """Give the modules their own `forward` back, in place of those of context parallelism and `activations`."""
        while self._context_parallel:
            self._context_parallel.pop().remove()
        if self.activations is not None:
            self.activations.remove()
            self.activations = None

    def unparallelize(self, module: nn.Module) -> None:
        """After `close`, gather the split layers and experts too, unless the model is to stay distributed."""
        if module not in engines:
            for each in model_parallels_of(module.parameters()):
                if self._gathers(each.built_sharded):
                    each.undo()

    def _gathers(self, built_sharded: bool) -> bool:
        return not built_sharded if self._gather_after_run is None else self._gather_after_run


def topology_of(module: nn.Module) -> Topology:
    """Return the topology by which the module is currently split."""
    return next((each.mesh.topology for each in model_parallels_of(module.parameters())), Topology())


def _close_earlier_engine(module: nn.Module) -> None:
    if (engine := engines.get(module)) is not None:
        if engine.parameters.built_sharded:
            raise SetupError(_STILL_SHARDED)
        engine.close()
