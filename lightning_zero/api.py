"""The functions for a plain torch training loop, which drive the same `Runtime` as the Lightning strategies."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from lightning_zero import _private_torch
from lightning_zero.comm.mesh import Topology
from lightning_zero.comm.support import check_device, check_distributed
from lightning_zero.comm.sync.consensus import on_any_rank
from lightning_zero.core import slice_guard
from lightning_zero.core.engine import BufferHook, engines
from lightning_zero.core.grads.plan import GradientAccess
from lightning_zero.core.model_parallel import model_parallels_of, unsplit
from lightning_zero.core.optim.masters import hint_at_masters
from lightning_zero.core.param_info import synchronized_parameters
from lightning_zero.core.params.full_params import gather_state_dict, summon_full_params
from lightning_zero.core.params.init import check_weights
from lightning_zero.core.params.meta_loading import remember_weights
from lightning_zero.core.params.overlap import wait_for_gathers
from lightning_zero.core.params.sharded import sharded_parameters_of
from lightning_zero.core.settings import Compression, Offload, OptimizerKind, Settings
from lightning_zero.errors import SetupError
from lightning_zero.runtime import Runtime

Model = TypeVar("Model", bound=nn.Module)
Optimizers = TypeVar("Optimizers", bound=Optimizer | Sequence[Optimizer])

is_in_gathered = ContextVar("is_in_gathered", default=False)  # where ranks may run different code


def parallelize(
    model: Model,
    topology: Topology,
    *,
    tensor_parallel_plan: Mapping[str, str] | None = None,
    rank_timeout: timedelta | None = None,
) -> Model:
    """Split a model's layers and experts over the ranks, in place, and return it. Every rank calls it.

    Each rank gets its local slice of rank 0's weights. Build the optimizer afterwards, and pass both to `shard`.
    """
    if not isinstance(model, nn.Module) or not isinstance(topology, Topology):
        raise SetupError("parallelize() takes a torch.nn.Module and a Topology, such as `Topology(2)`.")
    module = _private_torch.uncompiled(model)
    if module in engines or model_parallels_of(module.parameters()):
        raise SetupError("This model is split or sharded already. Call parallelize() once, before shard().")
    _require_process_group("parallelize")
    runtime = Runtime(Settings(rank_timeout=rank_timeout))
    device = _device_of(module, None)
    runtime.materialize(module, device)
    notes = runtime.parallelize(module, topology, tensor_parallel_plan, device)
    if dist.get_rank() == 0:
        for line in notes:
            logging.getLogger("lightning_zero").info(line)
    return model


def shard(
    model: Model,
    optimizer: Optimizers,
    stage: int = 2,
    *,
    full_gradients: bool | None = None,
    optimizer_kind: OptimizerKind | None = None,
    bucket_size_mb: float | None = None,
    reduce_dtype: torch.dtype | str | None = None,
    broadcast_buffers: bool = True,
    master_weights: bool = False,
    units: Sequence[str | type[nn.Module]] | type[nn.Module] | None = None,
    rank_timeout: timedelta | None = None,
    device: torch.device | str | None = None,
    weights: Mapping[str, Any] | None = None,
    topology: Topology | None = None,
    shard_size: int | None = None,
    compression: Compression | None = None,
    overlap_param_gather: bool = True,
    reshard_after_forward: bool = True,
    gather_dtype: str | torch.dtype | None = None,
    offload_optimizer: Offload = None,
    offload_parameters: Offload = None,
    activation_checkpointing: bool | Sequence[str | type[nn.Module]] | type[nn.Module] = False,
    offload_activations: bool = False,
    chunked_loss: bool = False,
) -> tuple[Model, Optimizers]:
    """Shard a model's training over all ranks, in place, and return the same two objects. Every rank calls it.

    It takes the place of `DistributedDataParallel`: rank 0's weights are broadcast, and each backward pass averages the
    gradients. `optimizer` may be a list of optimizers. At stage 3 the model may be on the CPU or the meta device, and
    is moved to `device` one unit at a time. A meta model takes its values from the state dict `weights`, where that has
    them. `topology` is the one that was passed to `parallelize`. The other arguments are those of `ZeroStrategy`.
    """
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
    optimizers: list[Any] = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    module = _checked(model, optimizers)
    _check_topology(module, topology)
    if weights is not None:
        check_weights(module, weights)
    for each in optimizers:
        forget_meta_state(each)
    device = _device_of(module, device)
    if on_any_rank(weights is None, device) and weights is not None:  # not every rank can read its own shards
        remember_weights(module, weights)
        weights = None
    runtime = Runtime(settings)
    runtime.materialize(module, device)
    engine = runtime.shard(module, device, weights)
    assert runtime.activations is not None
    access = GradientAccess(full=stage == 1 if full_gradients is None else full_gradients, norms=True)
    try:
        runtime.attach_optimizers(optimizers, runtime.classify, access)
    except SetupError:
        runtime.remove_patches()
        engine.close()
        raise
    runtime.activations.offload_in_calls_of(module)
    hint_at_masters(optimizers, settings)
    if engine.has_buffers:
        module.register_forward_pre_hook(BufferHook(engine))
    engine.comm.start_watchdog()
    engines[module] = engine
    return model, optimizer


def no_sync(model: nn.Module) -> AbstractContextManager[None]:
    """At stage 1, backward passes in this context accumulate gradients locally, as under DDP. Stage 2 still reduces."""
    engine = engines.get(unwrapped(model))
    if engine is None:
        raise SetupError("no_sync() takes a model that was passed to shard(). A Trainer accumulates by itself.")
    return engine.no_sync()


def full_state_dict(model: nn.Module, *, rank_zero_only: bool = False) -> dict[str, Any]:
    """Return CPU copies of the model's full tensors, under their original names. Every rank calls it.

    With `rank_zero_only`, the other ranks get an empty dict, and never hold the model.
    """
    module = unwrapped(model)
    keep = not (rank_zero_only and dist.is_initialized() and dist.get_rank() > 0)
    state = gather_state_dict(module, keep=keep, patient=False, copy=keep, call="`full_state_dict()`")
    return state if keep else {}


@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Make the module's parameters full and writable inside this context. Every rank enters it.

    Ranks may then run different code, but must all make the same changes to the parameters.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"gathered() takes a torch.nn.Module, not a {type(module).__name__}.")
    wait_for_gathers()
    parameters = list(module.parameters())
    with slice_guard.suspended(), ExitStack() as blocks:
        for owner in sharded_parameters_of(parameters):
            blocks.enter_context(summon_full_params(owner, parameters))
        blocks.enter_context(unsplit(module))
        blocks.callback(is_in_gathered.reset, is_in_gathered.set(True))
        yield


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the user's own module from inside the wrappers of `torch.compile`, Fabric and our strategies."""
    module: Any = _private_torch.uncompiled(model)
    is_lightnings = type(module).__module__.partition(".")[0] in ("lightning", "lightning_fabric", "lightning_zero")
    is_wrapper = is_lightnings and type(module).__name__ in ("_FabricModule", "ShardedModule")
    return unwrapped(module.module) if is_wrapper else module


def _checked(model: nn.Module, optimizers: list[Any]) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise SetupError(f"shard() takes a torch.nn.Module first, not a {type(model).__name__}.")
    module = unwrapped(model)
    if isinstance(module, nn.parallel.DistributedDataParallel):
        raise SetupError("shard() takes the place of DistributedDataParallel. Pass it the model without that wrapper.")
    if module in engines:
        raise SetupError("This model is sharded already. For several optimizers, call shard() once, with a list.")
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise SetupError("shard() takes an optimizer, or a list of them, after the model: build it first.")
    parameters = set(module.parameters())
    for each in optimizers:
        if any(each in engine.optimizers for engine in engines.values()):
            raise SetupError("This optimizer serves another sharded model. Shard both at once, in an `nn.ModuleList`.")
        if not any(parameter in parameters for group in each.param_groups for parameter in group["params"]):
            raise SetupError(f"This {type(each).__name__} holds none of the model's parameters. Build it from them.")
    _require_process_group("shard")
    return module


def forget_meta_state(optimizer: Optimizer) -> None:
    """Drop optimizer state that was made on the meta device, or refuse an optimizer that cannot rebuild it.

    torch's Adagrad makes its state in its constructor. Newer versions make it again in a step that finds none.
    """
    for parameter, entry in list(getattr(optimizer, "state", {}).items()):  # a wrapper may have none
        if any(isinstance(value, torch.Tensor) and value.is_meta for value in _private_torch.flatten(entry)):
            if not isinstance(optimizer, torch.optim.Adagrad):
                raise SetupError(
                    f"This {type(optimizer).__name__} has made its state on the meta device, where it has no values. "
                    "Build the model on the CPU, or use an optimizer that makes its state in its first step."
                )
            if not _adagrad_makes_missing_state():
                raise SetupError(
                    f"In torch {torch.__version__}, Adagrad makes its state only when it is built, here on the meta "
                    "device. Build the model on the CPU, or upgrade torch."
                )
            del optimizer.state[parameter]


@cache
def _adagrad_makes_missing_state() -> bool:
    parameter = torch.zeros(1, device="cpu", requires_grad=True)
    parameter.grad = torch.zeros_like(parameter)
    optimizer = torch.optim.Adagrad([parameter])
    optimizer.state.clear()
    with suppress(KeyError):
        optimizer.step()
    return bool(optimizer.state[parameter])


def _require_process_group(function: str) -> None:
    check_distributed()
    if not dist.is_initialized():
        raise SetupError(
            f"{function}() needs a process group. Start the program with torchrun, and call "
            "`torch.distributed.init_process_group()` first."
        )


def _check_topology(module: nn.Module, topology: Topology | None) -> None:
    applied = [each.mesh.topology for each in model_parallels_of(module.parameters())]
    if topology is not None and topology not in (applied or [Topology()]):
        raise SetupError(f"The model is not split by {topology}. Call `parallelize(model, topology)` first.")


def _device_of(module: nn.Module, wanted: torch.device | str | None) -> torch.device:
    device = next(iter(synchronized_parameters(module).values()), torch.empty(0)).device
    if wanted is not None:
        device = torch.device(wanted)
    elif device.type == "meta" or (device.type == "cpu" and "cpu:" not in dist.get_backend_config()):
        device = torch.device("cuda" if "nccl" in dist.get_backend_config() else "cpu")
    check_device(device.type)
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device
