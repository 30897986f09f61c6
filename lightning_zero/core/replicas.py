"""Keeps replicas identical: checks that ranks built the same model, broadcasts its values, and checksums them."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

import torch
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.comm.context import CommContext
from lightning_zero.comm.mesh import Mesh, Partition
from lightning_zero.comm.sync.consensus import first_failure, gather_objects, same_everywhere
from lightning_zero.core.deferred import broadcast_buffer
from lightning_zero.core.layout import TensorLayout
from lightning_zero.core.param_info import synchronized_parameters
from lightning_zero.core.placement import placement_of
from lightning_zero.core.sharded_param import is_sharded
from lightning_zero.errors import SetupError


def synchronized_buffers(module: nn.Module) -> dict[str, Tensor]:
    ignored = _private_torch.names_ddp_ignores(module)
    return {name: buffer for name, buffer in module.named_buffers() if name not in ignored}


def check_replicas(
    module: nn.Module, mesh: Mesh, device: torch.device, with_buffers: bool = True, anywhere: bool = False
) -> None:
    """Raise on every rank unless all models match in shapes and dtypes and, unless `anywhere`, are on `device`."""
    parameters = synchronized_parameters(module)
    tensors = parameters | (synchronized_buffers(module) if with_buffers else {})
    if failure := first_failure(_unready(tensors, {} if anywhere else parameters, device), device, mesh.group):
        raise SetupError(failure)
    require_same(
        [(name, _describe(tensor, name in parameters)) for name, tensor in tensors.items()],
        mesh,
        device,
        "The ranks' models differ",
        "Build the same model on every rank.",
    )


def require_same(entries: list[tuple[str, str]], mesh: Mesh, device: torch.device, problem: str, way_out: str) -> None:
    """Compare (name, description) pairs across ranks by their descriptions, and name the first difference."""
    if same_everywhere([description for _, description in entries], device, mesh.group):
        return
    first, *others = gather_objects(entries, device, mesh.group)
    for rank, other in enumerate(others, 1):
        for ours, theirs in zip_longest(first, other, fillvalue=("nothing", "")):
            if ours[1] != theirs[1]:
                raise SetupError(
                    f"{problem}: rank 0 has {' '.join(ours).strip()} where rank {rank} has "
                    f"{' '.join(theirs).strip()}. {way_out}"
                )


def broadcast_from_rank_0(tensors: Iterable[Tensor], comm: CommContext, among: Partition | None = None) -> None:
    collectives = comm.collectives_among(among)
    # Writing through `.data` keeps an autograd graph valid if it has saved one of these tensors.
    if collectives.size > 1 and (data := [each.data for tensor in tensors for each in _plain_tensors(tensor)]):
        data = [torch.view_as_real(each) if each.is_complex() else each for each in data]  # old gloo has no complex
        # torch's own flattening rejects a lone tensor with an unusual stride in a dimension of size 1.
        data = [each.view(-1) if each.is_contiguous() else each for each in data]
        _private_torch.broadcast_coalesced(collectives.group, data, collectives.bucket_bytes)


def _plain_tensors(tensor: Tensor) -> list[Tensor]:
    """The tensors inside a subclass such as torchao's, which may lack the operators that a broadcast needs."""
    if not hasattr(type(tensor), "__tensor_flatten__") or type(tensor).__name__ == "DTensor":
        return [tensor]
    names, _ = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
    return [each for name in names for each in _plain_tensors(getattr(tensor, name))]


def broadcast_parameters(values: Iterable[tuple[Tensor, Tensor]], comm: CommContext) -> None:
    """For each (parameter, value) pair, broadcast the value from the first of that parameter's replicas."""
    by_replicas: dict[Partition | None, list[Tensor]] = {}
    for parameter, value in values:
        by_replicas.setdefault(placement_of(parameter)._replicas, []).append(value)
    for among, tensors in by_replicas.items():
        broadcast_from_rank_0(tensors, comm, among)


def rank_0s_values(parameters: Sequence[Tensor], comm: CommContext) -> list[Tensor]:
    """Return each parameter's values on the first of its replicas, on the device. It writes to no mapped page."""
    values = [
        broadcast_buffer(each, comm.device, is_sender=comm.rank == 0 or placement_of(each)._replicas is not None)
        for each in parameters
    ]
    broadcast_parameters(zip(parameters, values, strict=True), comm)
    return values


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
    strides = "" if is_sharded(tensor) or tensor.is_contiguous() else f", strides {TensorLayout.of(tensor).stride}"
    return description + strides + ("" if tensor.requires_grad else ", frozen")


DIFFERENT_WRITES = (
    "The ranks wrote different values in `gathered()`. Each keeps only its own piece, so all must make the same "
    "change: seed them alike, or broadcast the new values inside the block."
)


def digest(value: object) -> int:
    """Return a 32-bit hash of `repr(value)`. Unlike `hash`, it is the same in every process."""
    return zlib.crc32(repr(value).encode())


def checksum(tensors: Iterable[Tensor]) -> int:
    sums = [bit_sums(tensor) for tensor in tensors]
    return digest(torch.cat(sums).tolist() if sums else [])


@torch.no_grad()
def bit_sums(tensor: Tensor) -> Tensor:
    """Sum a tensor's bits, on its device, since a sum of floats would miss a small change.

    A second sum, over every third word, helps to notice values that have changed places.
    """
    words = _as_words(tensor.detach())
    return torch.stack([words.sum(dtype=words.dtype), words[::3].sum(dtype=words.dtype)]).long()


def _as_words(tensor: Tensor) -> Tensor:
    """Reinterpret the tensor as int32, or as bytes if its size is not a multiple of four.

    A view into a bucket may be misaligned for int32, and is then copied first.
    """
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,) or flat.data_ptr() % 4 or flat.storage_offset() * flat.itemsize % 4:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8) if flat.nbytes % 4 else flat.view(torch.uint8).view(torch.int32)
