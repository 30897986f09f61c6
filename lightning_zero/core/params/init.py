"""Gives values to a model that was built on the meta device, without ever holding it in full."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.comm.context import CommContext
from lightning_zero.comm.sync.consensus import first_failure, is_fake_backend
from lightning_zero.core import replicas
from lightning_zero.core.model_parallel import gathered_on_use
from lightning_zero.core.param_info import ParamInfo
from lightning_zero.core.params.base import Parameters
from lightning_zero.core.params.manager import ParamManager
from lightning_zero.core.params.meta_loading import replace_tensor
from lightning_zero.core.params.sharded import ShardedParameters
from lightning_zero.core.placement import full_shape_of
from lightning_zero.errors import SetupError


def check_weights(model: nn.Module, weights: Mapping[str, Any], strict: bool = False) -> None:
    """Refuse a state dict that a meta model cannot be loaded from, before anything has changed."""
    if not has_meta_tensors(model):
        raise SetupError("`weights` is for a model on the meta device. Use `load_state_dict` for any other.")
    own = model.state_dict(keep_vars=True)
    if unexpected := [name for name in weights if name not in own and (strict or not own.keys() & weights.keys())]:
        raise SetupError(f"The model has no `{unexpected[0]}`.")
    for name, tensor in own.items():
        if name not in weights:
            if strict:
                raise SetupError(f"The weights have no `{name}`.")
        elif isinstance(tensor, Tensor):
            shape = full_shape_of(tensor)
            if weights[name].shape != shape:
                raise SetupError(f"`{name}` has shape {shape}, and {tuple(weights[name].shape)} was saved.")


def has_meta_tensors(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def leave_meta_device(model: nn.Module, infos: Sequence[ParamInfo], device: torch.device) -> set[int]:
    """Replace each meta tensor by a real one that is marked as unset, and return their ids.

    The swap is in place, so tied weights stay tied. Parameters that will be sharded get no memory.
    """
    to_shard = {id(info.parameter): info for info in infos if info.unit is not None}
    unset = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_meta}
    for key, tensor in unset.items():
        if (info := to_shard.get(key)) is not None:
            info.sharded_layout = info.layout
            info.is_empty = True
            real = torch.full((), torch.nan, dtype=tensor.dtype, device=device).expand(tensor.shape)
        else:
            real = torch.full_like(tensor, _unset_value(tensor), device=device)
        vars(tensor).pop("_is_hf_initialized", None)  # or else transformers would skip its initialization
        replace_tensor(tensor, real)
    return set(unset)


@torch.no_grad()
def initialize(
    model: nn.Module,
    unset: set[int],
    comm: CommContext,
    parameters: Parameters,
    weights: Mapping[str, Any] | None,
) -> None:
    """Load `weights`, and initialize the tensors that they lack. Every rank draws rank 0's random numbers."""
    if is_fake_backend():
        return
    names = model.state_dict(keep_vars=True)
    missing = unset - {id(tensor) for name, tensor in names.items() if name in (weights or ())}
    if missing:
        with _random_numbers_of_rank_0(comm):
            _initialize(model, missing, None)
    unreadable = None
    try:
        if weights is not None:
            model.load_state_dict(weights, strict=False)
    except RuntimeError as error:  # each rank reads other blocks of a sharded checkpoint
        unreadable = f"The weights could not be loaded: {error}"
    parameters.barrier("the end of initialization")
    manager = parameters.manager if isinstance(parameters, ShardedParameters) else None
    if failure := first_failure(unreadable or _complaint(model, missing, manager), comm.device):
        raise SetupError(failure)


def _initialize(module: nn.Module, missing: set[int], inherited: Callable[[nn.Module], None] | None) -> None:
    """Initialize children first, as constructors do, so that a parent can overwrite their values."""
    inherited = getattr(module, "_init_weights", None) or inherited  # Hugging Face applies it to submodules too
    tensors = [*module.parameters(), *module.buffers()]
    own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    for child in module.children():
        _initialize(child, missing, inherited)
    adapters = getattr(module, "lora_B", None)  # peft's B matrices must start at zero. Others have a parameter there.
    for adapter, layer in adapters.items() if isinstance(adapters, nn.ModuleDict) else ():
        if id(layer.weight) in missing:
            with gathered_on_use(module):
                module.reset_lora_parameters(adapter, True)  # type: ignore[operator]
    is_new = bool(tensors) and all(id(parameter) in missing for parameter in module.parameters())
    if (is_new and any(id(tensor) in missing for tensor in tensors)) or any(id(tensor) in missing for tensor in own):
        with _preserved([tensor for tensor in tensors if id(tensor) not in missing]), gathered_on_use(module):
            reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
            if reset is not None:
                reset()
            is_chosen = "reset_parameters" in vars(module)  # the user has given this very layer an initializer
            if inherited is not None and not (is_chosen or hasattr(module, "lora_B")):
                inherited(module)


@contextmanager
def _preserved(tensors: list[Tensor]) -> Iterator[None]:
    values = [tensor.clone() for tensor in tensors]
    yield
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


@contextmanager
def _random_numbers_of_rank_0(comm: CommContext) -> Iterator[None]:
    """A context in which every rank's generators start from rank 0's state.

    A rank that was seeded differently gets its own state back afterwards, so that its dropout still differs.
    """
    device = comm.device
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    own = [generator.get_state() for generator in generators]
    common = [state.to(device, copy=True) for state in own]
    replicas.broadcast_from_rank_0(common, comm)
    for generator, state in zip(generators, common, strict=True):
        generator.set_state(state.cpu())
    yield
    for generator, state, rank_0s in zip(generators, own, common, strict=True):
        if not torch.equal(state, rank_0s.cpu()):
            generator.set_state(state)


def _unset_value(tensor: Tensor) -> float:
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.nan
    return 0 if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max


def _complaint(model: nn.Module, missing: set[int], manager: ParamManager | None) -> str | None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if id(tensor) in missing and _looks_unset(tensor, manager):
            owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
            return (
                f"`{name}` was built on the meta device, and nothing gives it a value. Set it in a "
                f"`reset_parameters()` method of {owner}, create it on the CPU, or load it from a checkpoint."
            )
    return None


def _looks_unset(tensor: Tensor, manager: ParamManager | None) -> bool:
    if manager is not None and manager.manages(tensor):
        param_shard = manager.bucket_shard_of(tensor).read(manager.locations[id(tensor)].position)
        return param_shard is not None and bool(param_shard.isnan().any())
    if tensor.dtype == torch.bool:
        return not _private_torch.version(tensor)
    return bool((tensor.isnan() | (tensor == _unset_value(tensor))).any())
