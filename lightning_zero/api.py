"""The same core in a plain torch loop, with no Trainer."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_zero import _private_torch
from lightning_zero.comm.support import check_device, check_distributed
from lightning_zero.core.buffer_hook import BufferHook
from lightning_zero.core.engine import Engine
from lightning_zero.core.optimizer_kinds import classify
from lightning_zero.core.plan import GradientAccess
from lightning_zero.core.settings import OptimizerKind, Settings
from lightning_zero.core.slots import synchronized_parameters
from lightning_zero.errors import SetupError

Model = TypeVar("Model", bound=nn.Module)
Optimizers = TypeVar("Optimizers", bound=Optimizer | Sequence[Optimizer])

_engines: weakref.WeakKeyDictionary[nn.Module, Engine] = weakref.WeakKeyDictionary()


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
) -> tuple[Model, Optimizers]:
    """Shard a model's training over all ranks, in place, and return the same two objects. Every rank calls it.

    It takes the place of `DistributedDataParallel`: rank 0's weights go to all ranks, and each backward pass averages
    the gradients. `optimizer` may be a list of them. The other arguments are those of `ZeroStrategy`.
    """
    settings = Settings(stage, full_gradients, optimizer_kind, bucket_size_mb, reduce_dtype, broadcast_buffers)
    optimizers: list[Any] = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    module = _checked(model, optimizers)
    engine = Engine(module, settings, _device_of(module))
    access = GradientAccess(whole=stage == 1 if full_gradients is None else full_gradients, norms=True)
    try:
        engine.set_optimizers({each: classify(each, optimizer_kind) for each in optimizers}, access)
    except BaseException:
        engine.close()
        raise
    if engine.has_buffers:
        module.register_forward_pre_hook(BufferHook(engine))
    _engines[module] = engine
    return model, optimizer


def no_sync(model: nn.Module) -> AbstractContextManager[None]:
    """At stage 1, backward passes in this context accumulate on their rank, as under DDP. Stage 2 still reduces."""
    engine = _engines.get(_private_torch.uncompiled(model))
    if engine is None:
        raise SetupError("no_sync() takes a model that was passed to shard(). A Trainer accumulates by itself.")
    return engine.no_sync()


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Copies of the model's whole tensors, on the CPU, under their original names. Every rank calls it."""
    state = _private_torch.uncompiled(model).state_dict(keep_vars=True)
    tensors = {id(value): value for value in state.values() if isinstance(value, Tensor)}  # tied ones stay tied
    copies = {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}
    state.update({name: copies[id(value)] for name, value in state.items() if id(value) in copies})
    return state


def _checked(model: nn.Module, optimizers: list[Any]) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise SetupError(f"shard() takes a torch.nn.Module first, not a {type(model).__name__}.")
    module = _private_torch.uncompiled(model)
    if isinstance(module, nn.parallel.DistributedDataParallel):
        raise SetupError("shard() takes the place of DistributedDataParallel. Pass it the model without that wrapper.")
    if module in _engines:
        raise SetupError("This model is sharded already. For several optimizers, call shard() once, with a list.")
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise SetupError("shard() takes an optimizer, or a list of them, after the model: build it first.")
    parameters = set(module.parameters())
    for each in optimizers:
        if any(each in engine.optimizers for engine in _engines.values()):
            raise SetupError("This optimizer serves another sharded model. Shard both at once, in an `nn.ModuleList`.")
        if not any(parameter in parameters for group in each.param_groups for parameter in group["params"]):
            raise SetupError(f"This {type(each).__name__} holds none of the model's parameters. Build it from them.")
    check_distributed()
    if not dist.is_initialized():
        raise SetupError(
            "shard() needs a process group. Start the program with torchrun, and call "
            "`torch.distributed.init_process_group()` first."
        )
    return module


def _device_of(module: nn.Module) -> torch.device:
    device = next(iter(synchronized_parameters(module).values()), torch.empty(0)).device
    check_device(device.type)
    return device
