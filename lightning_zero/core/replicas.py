"""Makes sure that every rank starts from the same model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import zip_longest

import torch
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.comm.agreement import first_failure, gather_objects, same_everywhere
from lightning_zero.comm.channel import Channel
from lightning_zero.comm.partition import Partition
from lightning_zero.core.layout import Geometry
from lightning_zero.core.placement import placement
from lightning_zero.core.released import ReleasedParameter
from lightning_zero.core.slots import synchronized_parameters
from lightning_zero.errors import SetupError


def synchronized_buffers(module: nn.Module) -> dict[str, Tensor]:
    ignored = _private_torch.names_ddp_ignores(module)
    return {name: buffer for name, buffer in module.named_buffers() if name not in ignored}


def check_replicas(module: nn.Module, device: torch.device, with_buffers: bool = True, anywhere: bool = False) -> None:
    """Raise on every rank unless all have a model of the same shapes, on `device` unless they may be `anywhere`."""
    parameters = synchronized_parameters(module)
    tensors = parameters | (synchronized_buffers(module) if with_buffers else {})
    if failure := first_failure(_unready(tensors, {} if anywhere else parameters, device), device):
        raise SetupError(failure)
    require_same(
        [(name, _describe(tensor, name in parameters)) for name, tensor in tensors.items()],
        device,
        "The ranks' models differ",
        "Build the same model on every rank.",
    )


def require_same(entries: list[tuple[str, str]], device: torch.device, problem: str, way_out: str) -> None:
    """Compare (name, description) pairs across ranks by their descriptions, and name the first difference."""
    if same_everywhere([description for _, description in entries], device):
        return
    first, *others = gather_objects(entries, device)
    for rank, other in enumerate(others, 1):
        for ours, theirs in zip_longest(first, other, fillvalue=("nothing", "")):
            if ours[1] != theirs[1]:
                raise SetupError(
                    f"{problem}: rank 0 has {' '.join(ours).strip()} where rank {rank} has "
                    f"{' '.join(theirs).strip()}. {way_out}"
                )


def broadcast_from_rank_0(tensors: Iterable[Tensor], channel: Channel, among: Partition | None = None) -> None:
    collectives = channel.collectives_among(among)
    # Through `.data`, so that a graph that has saved a buffer stays valid.
    if collectives.size > 1 and (data := [tensor.data for tensor in tensors]):
        _private_torch.broadcast_coalesced(collectives.group, data, collectives.bucket_bytes)


def broadcast_parameters(values: Iterable[tuple[Tensor, Tensor]], channel: Channel) -> None:
    """For each (parameter, value), from the first of that parameter's replicas."""
    by_replicas: dict[Partition | None, list[Tensor]] = {}
    for parameter, value in values:
        by_replicas.setdefault(placement(parameter)._replicas, []).append(value)
    for among, tensors in by_replicas.items():
        broadcast_from_rank_0(tensors, channel, among)


def _unready(tensors: Mapping[str, Tensor], parameters: Mapping[str, Tensor], device: torch.device) -> str | None:
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            return f"`{name}` belongs to a lazy module and has no shape yet. Run one forward pass before training."
        if name in parameters and tensor.is_meta:
            return f"`{name}` is on the meta device. Give it real values first, or use stage 3, which does so."
        if name in parameters and tensor.device != device:
            return f"`{name}` is on {tensor.device}, and this rank works on {device}. Move the whole model there."
    return None


def _describe(tensor: Tensor, is_parameter: bool) -> str:
    description = f"of shape {tuple(tensor.shape)}, {tensor.dtype}"
    if not is_parameter:
        return description
    strides = (
        "" if type(tensor) is ReleasedParameter or tensor.is_contiguous() else f", strides {Geometry.of(tensor).stride}"
    )
    return description + strides + ("" if tensor.requires_grad else ", frozen")
