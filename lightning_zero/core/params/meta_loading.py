"""Keeps the weights that are loaded into a model on the meta device, on every rank or on rank 0 alone.

torch's `load_state_dict` copies into a meta tensor, which does nothing. That happens before any strategy sees the
model, as in `load_from_checkpoint`, so importing this package makes every module remember such values.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.comm.mesh import Mesh
from lightning_zero.comm.sync.consensus import gather_objects, is_fake_backend, on_any_rank
from lightning_zero.core.deferred import defer_copy, forget_source, is_in_file
from lightning_zero.core.lazy_tensor import as_tensor, is_mapped
from lightning_zero.core.placement import split_of
from lightning_zero.errors import SetupError

_LOADED = "_loaded_into_meta"  # a plain dict on the module, so that copies and pickles of it keep the values


def remember_loads_into_meta() -> None:
    _private_torch.after_each_module_loads(_remember)


def remember_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Load a state dict into a meta model, without torch's warning that this has no effect."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*to a meta parameter")
        model.load_state_dict(weights, strict=False)


def _remember(module: nn.Module, state: Mapping[str, Any], prefix: str) -> None:
    for name, tensor in _own_tensors(module):
        value = as_tensor(state.get(prefix + name)) if tensor.is_meta else state.get(prefix + name)
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(tensor):
            continue
        if tensor.is_meta and not value.is_meta and value.shape == tensor.shape:
            # A copy, since its source may change. A file may be too large for that.
            vars(module).setdefault(_LOADED, {})[name] = (
                value if is_mapped(value) else value.detach().to("cpu", copy=True)
            )
        else:
            vars(module).get(_LOADED, {}).pop(name, None)


def _take_remembered(model: nn.Module) -> dict[int, Tensor]:
    """Return the values for tensors that are still meta, by their ids."""
    return {
        id(tensor): values[name]
        for module in model.modules()
        if (values := vars(module).pop(_LOADED, None))
        for name, tensor in _own_tensors(module)
        if name in values and tensor.is_meta
    }


def load_remembered(model: nn.Module) -> None:
    """Make real, on the CPU, the meta tensors that were loaded into. It does not communicate."""
    if loaded := _take_remembered(model):
        for tensor in [each for each in (*model.parameters(), *model.buffers()) if id(each) in loaded]:
            replace_tensor(tensor, torch.empty_like(tensor, device="cpu").copy_(loaded.pop(id(tensor)).detach()))


def take_rank_0s_values(model: nn.Module, mesh: Mesh, device: torch.device) -> bool:
    """Make real the meta tensors that rank 0 has values for. Every rank calls it.

    Under DDP rank 0's weights are the ones that count. Other ranks get uninitialized CPU memory for its broadcast,
    which costs nothing until it is written. A tensor that rank 0 has no values for is meta on all ranks
    afterwards. Return whether some rank had a parameter on the meta device.
    """
    loaded = _take_remembered(model)
    tensors: dict[str, Tensor] = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    has_meta = any(tensor.is_meta for tensor in tensors.values())
    has_others = mesh.world_size > 1 and not is_fake_backend()
    if not (on_any_rank(has_meta, device) if has_others else has_meta):
        return False
    unset = {name for name, tensor in tensors.items() if tensor.is_meta and id(tensor) not in loaded}
    unset_by_rank = gather_objects(unset, device) if has_others else [unset]
    had_meta = any(parameter.is_meta for parameter in model.parameters())
    own_values = _private_torch.names_ddp_ignores(model)
    for name, tensor in tensors.items():
        if name in unset_by_rank[0]:
            if not tensor.is_meta:
                replace_tensor(tensor, torch.empty_like(tensor, device="meta"))
            continue
        is_broadcast_later = isinstance(tensor, nn.Parameter) and name not in own_values and not split_of(tensor)
        if tensor.is_meta:
            values = loaded.pop(id(tensor), None)
            if is_broadcast_later and values is not None and is_in_file(values) and tensor.is_contiguous():
                replace_tensor(tensor, torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape))
                defer_copy(tensor, values)
                continue
            replace_tensor(tensor, torch.empty_like(tensor, device="cpu"))
            if values is not None and not (is_broadcast_later and has_others and mesh.rank > 0):
                tensor.detach().copy_(values)
        if not is_broadcast_later and any(name in each for each in unset_by_rank):
            _fill_from_rank_0(name, tensor, device, is_unset=name in unset)
    return on_any_rank(had_meta, device) if has_others else had_meta


def _fill_from_rank_0(name: str, tensor: Tensor, device: torch.device, is_unset: bool) -> None:
    if split_of(tensor):
        raise SetupError(f"`{name}` is split, and only some ranks have loaded it. Load it before `parallelize`.")
    values = tensor.detach().to(device, copy=True).contiguous()
    dist.broadcast(values, 0)
    if is_unset:
        tensor.detach().copy_(values)


def replace_tensor(tensor: Tensor, data: Tensor) -> None:
    """Give a tensor data on another device, in place, so that tied weights stay tied and optimizers keep theirs."""
    forget_source(tensor)
    if isinstance(tensor, nn.Parameter):
        data = nn.Parameter(data, tensor.requires_grad)
    vars(data).update(vars(tensor))
    torch.utils.swap_tensors(tensor, data)
    _private_torch.reattach_gradient_hooks(tensor)


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)
