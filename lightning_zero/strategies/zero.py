"""The arguments and set-up of `ZeroStrategy`, for both of Lightning's namespaces."""

from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from typing_extensions import override

from lightning_zero.checkpoint.save import CheckpointFormat, Saver
from lightning_zero.comm.mesh import Topology
from lightning_zero.core.optim.masters import float32_weights, hint_at_masters
from lightning_zero.core.replicas import digest
from lightning_zero.core.settings import Compression, OptimizerKind, Settings
from lightning_zero.parallel.tensor.plans import check_plan
from lightning_zero.runtime import Runtime, topology_of
from lightning_zero.strategies import _private_lightning, averaging
from lightning_zero.strategies.arguments import (
    StartMethod,
    check_launch_arguments,
    explains_unknown_arguments,
    register_stages,
)
from lightning_zero.strategies.base import StrategyBase
from lightning_zero.strategies.gradient_access import find_gradient_reader
from lightning_zero.strategies.report import Memory, describe, memory_of
from lightning_zero.strategies.resilience import SignalState


class BarrierAfterEvaluation:
    """Keeps a rank that has run out of evaluation batches serving its shards and experts to the others.

    It is a callback because the strategy's own hooks come too late, after the user's.
    """

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        trainer.strategy._before_collective("the end of evaluation")

    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end


class ZeroBase(StrategyBase):
    """`ZeroStrategy` without the `DDPStrategy` base that each namespace adds."""

    strategy_name: ClassVar[str] = "zero"
    _spreads_experts: ClassVar[bool] = False
    memory: Memory | None = None  # bytes per rank, compared with DDP's; set at the start of `fit`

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
        units: list[str | type[torch.nn.Module]] | str | type[torch.nn.Module] | None = None,
        overlap_param_gather: bool = True,
        reshard_after_forward: bool = True,
        gather_dtype: str | torch.dtype | None = None,
        offload_optimizer: bool | str | Path | None = None,
        offload_parameters: bool | str | Path | None = None,
        activation_checkpointing: bool | list[str | type[torch.nn.Module]] | str | type[torch.nn.Module] = False,
        offload_activations: bool = False,
        chunked_loss: bool = False,
        rank_timeout: timedelta | None = None,
        gather_after_run: bool | None = None,
        find_unused_parameters: bool = True,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        accelerator: Any = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
        precision_plugin: Any = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = timedelta(minutes=30),
        start_method: StartMethod = "popen",
    ) -> None:
        """Train to DDP's weights, with optimizer state and gradients sharded over the ranks.

        Args:
            stage: 1 reduces gradients once per optimizer step. 2 reduces and frees them in every backward pass.
                3 also shards the parameters, and all-gathers them one unit at a time.
            tensor_parallel_size: How many consecutive ranks split each layer, and share a batch.
            tensor_parallel_plan: How to split them, such as {"blocks.*.up": "colwise"}, if the model doesn't say.
            context_parallel_size: How many ranks, or tensor-parallel groups, share a batch and divide its tokens.
            shard_size: Shard within this many consecutive ranks, such as one host's, and replicate beyond them.
            compression: "int8" quantizes gradients and weight updates for sending. It changes the result.
            checkpoint_format: "full" is DDP's file. "sharded" is a directory, in which each rank writes its own shards.
            full_gradients: Whether `p.grad` is the full averaged tensor, or a `ShardedGrad` that gives its norm and
                can be clipped. By default it is full at stage 1 if your code can see it.
            optimizer_kind: How an unknown optimizer can be sharded. "global" leaves every optimizer unsharded.
            bucket_size_mb: How many MiB of gradients are reduced together. The default depends on the backend.
            reduce_dtype: The dtype in which gradients are reduced, if not their own. It changes the result.
            broadcast_buffers: Whether rank 0's buffers are broadcast before a forward pass, as under DDP.
            master_weights: Whether 16-bit parameters are updated through float32 copies in the shards.
            units: At stage 3, the modules that are gathered as one: classes, class names or paths like "blocks.*".
            overlap_param_gather: At stages 1 and 2, whether the new weights arrive during the next forward pass.
                Whatever reads one waits for it. Turn it off for code that keeps their addresses, as a CUDA graph does.
            reshard_after_forward: At stage 3, False keeps the units gathered from the forward to the backward pass.
            gather_dtype: At stage 3, a 16-bit dtype in which the passes gather float32 weights. It changes the result.
                By default only those that autocast would round anyway travel so, and with float32 none do.
            offload_optimizer: Where the optimizer's state, the masters and the gradient shards live: True or "cpu" for
                the host's memory, or a folder on a local disk. By default they stay on the device.
            offload_parameters: At stage 3, likewise for the parameter shards.
            activation_checkpointing: Recompute activations in the backward pass: True for every block, or modules
                named as for `units`.
            offload_activations: Whether the activations that are kept for the backward pass wait in the host's memory.
            chunked_loss: Whether a Hugging Face language model computes its loss without ever holding all logits.
            rank_timeout: Raise once a forward pass or a gather has waited this long for ranks that may never come. By
                default it waits for `timeout`, as under DDP.
            gather_after_run: Whether a sharded or split module is gathered to each rank's CPU after a run. By default
                it is, unless it was built on the meta device.
            find_unused_parameters: Accepted as in DDP. It has no effect, since unused parameters always work.
            gradient_as_bucket_view: Accepted as in DDP. It has no effect.
            static_graph: Accepted as in DDP. It has no effect.
            accelerator: As for `DDPStrategy`.
            parallel_devices: As for `DDPStrategy`.
            cluster_environment: As for `DDPStrategy`.
            checkpoint_io: As for `DDPStrategy`.
            precision_plugin: As for `DDPStrategy`.
            process_group_backend: As for `DDPStrategy`.
            timeout: As for `DDPStrategy`.
            start_method: As for `DDPStrategy`.
        """
        with self._setup_errors():
            settings = Settings(
                stage,
                full_gradients=full_gradients,
                optimizer_kind=optimizer_kind,
                bucket_size_mb=bucket_size_mb,
                reduce_dtype=reduce_dtype,
                broadcast_buffers=broadcast_buffers,
                master_weights=master_weights,
                units=[units] if isinstance(units, type) else units,
                rank_timeout=rank_timeout,
                shard_size=shard_size,
                compression=compression,
                overlap_param_gather=overlap_param_gather,
                reshard_after_forward=reshard_after_forward,
                gather_dtype=gather_dtype,
                offload_optimizer=offload_optimizer,
                offload_parameters=offload_parameters,
                activation_checkpointing=activation_checkpointing,
                offload_activations=offload_activations,
                chunked_loss=chunked_loss,
            )
            self._topology = Topology(tensor_parallel_size, context_parallel_size=context_parallel_size)
            tensor_parallel_plan = check_plan(tensor_parallel_plan)
            runtime = Runtime(settings, gather_after_run)
            check_launch_arguments(timeout, start_method)
            saver = Saver(checkpoint_format)
        self._tensor_plan = tensor_parallel_plan
        super().__init__(
            runtime,
            saver,
            self._topology,
            may_split=self._topology != Topology() or self._spreads_experts,
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=start_method,
        )

    @property
    def stage(self) -> int:
        return self._runtime.settings.stage

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        register_stages(strategy_registry, cls, ZeroBase)

    def _topology_for(self, module: torch.nn.Module) -> Topology:
        return self._topology

    @override
    def _parallelize(self) -> None:
        with self._setup_errors():
            topology = self._topology_for(self._module)
            split = partial(
                self._runtime.parallelize, topology=topology, tensor_plan=self._tensor_plan, device=self.root_device
            )
            if topology != topology_of(self._module):
                self._log(split(self._module))
            averaging.split_copies(self._trainer, self._module, split, self.root_device)

    @override
    def _unparallelize(self) -> None:
        self._runtime.unparallelize(self._module)
        averaging.unsplit_copies(self._trainer, self._module)

    @override
    def _needs_callback(self, trainer: Any) -> bool:
        return self.stage == 3 or self._spreads_experts

    @override
    def optimizer_step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with self._runtime.optimizer_step(_private_lightning.real_optimizer(optimizer)):
            return super().optimizer_step(optimizer, *args, **kwargs)

    @override
    def _share_signals(self, own: SignalState) -> SignalState:
        """Compare the signals in the engine's own collective, which a rank that is still in its batch runs too."""
        engine = self._runtime.engine
        if engine is not None and engine.comm.size > 1 and engine.agree("the next training batch", digest(own)):
            return own
        return super()._share_signals(own)

    @override
    def _set_up_fit(self, trainer: Any) -> None:
        settings = self._runtime.settings
        uncast = float32_weights(self._module, self.precision_plugin.precision) if settings.master_weights else {}
        super()._set_up_fit(trainer)
        engine = self._runtime.engine
        assert engine is not None
        engine.set_masters(uncast)
        engine.guard_copies(averaging.split_parameters_of_copies(trainer))
        self.memory = memory_of(engine, trainer.accumulate_grad_batches)
        hint_at_masters(self.optimizers, settings)
        if self.is_global_zero:
            self._log(describe(engine, find_gradient_reader(self._module, trainer), trainer.accumulate_grad_batches))
            self._log(self._runtime.activations.notes if self._runtime.activations else ())
