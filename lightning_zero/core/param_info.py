"""Finds the parameters that ranks keep in sync, and records what the engine knows about each."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.core.deferred import is_deferred
from lightning_zero.core.layout import BucketEntry, Sharding, TensorLayout, is_dense
from lightning_zero.core.placement import placement_of
from lightning_zero.core.quantized import is_quantized

NEVER = sys.maxsize


@dataclass(eq=False)
class ParamInfo:
    """The engine's record of one parameter. `key` is its index in the engine's list, the same on every rank."""

    key: int
    name: str
    parameter: Tensor
    is_sparse: bool
    stays_replicated: bool  # something besides the optimizer writes to it, and may do so differently on each rank
    planned: bool = False  # it has needed gradients at some time, so it has a bucket
    has_saved_master: bool = False  # it has trained before a resume, so it needs a bucket even while frozen
    arrivals: int = 0  # gradients per backward pass, once one has been observed
    exchanges: int = NEVER  # how many exchanges come before its gradient in a backward pass
    unit: int | None = None  # at stage 3, if its values can be sharded
    sharded_layout: TensorLayout | None = None  # set while its values are sharded
    is_empty: bool = False  # it came from the meta device, and has no values yet

    @property
    def layout(self) -> TensorLayout:
        return self.sharded_layout or TensorLayout.of(self.parameter)

    @property
    def can_be_watched(self) -> bool:
        """Whether it has an autograd node to hook. A frozen subclass, such as torchao's, may be unable to make one."""
        is_wrapper = hasattr(type(self.parameter), "__tensor_flatten__")
        return self.parameter.requires_grad or (_can_have_gradient(self.parameter) and not is_wrapper)

    @property
    def finest_sharding(self) -> Sharding:
        if self.is_sparse:
            return Sharding.SPARSE
        if self.sharded_layout is not None:
            return Sharding.SLICED
        has_plain_data = is_deferred(self.parameter) or type(self.parameter.data) is Tensor
        is_plain = not self.stays_replicated and has_plain_data and is_dense(self.parameter)
        return Sharding.SLICED if is_plain else Sharding.REPLICATED

    def entry(self, sharding: Sharding, optimizer_ids: tuple[int, ...], trains: bool) -> BucketEntry:
        where = placement_of(self.parameter)
        unit = self.unit if sharding < Sharding.REPLICATED else None
        return BucketEntry(
            self.key, self.layout, sharding, optimizer_ids, unit, trains, where._replicas, where._divisor
        )


def synchronized_parameters(module: nn.Module) -> dict[str, Tensor]:
    ignored = _private_torch.names_ddp_ignores(module)
    return {name: parameter for name, parameter in module.named_parameters() if name not in ignored}


def find_new_params(module: nn.Module, known: list[ParamInfo], with_quantized: bool = False) -> list[ParamInfo]:
    """Create a `ParamInfo` for each parameter that can have a gradient and is not in `known`.

    `with_quantized` adds the frozen quantized weights that stage 3 can shard.
    """
    seen = {id(info.parameter) for info in known}
    tables = [part for part in module.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
    sparse = {id(table.weight) for table in tables if table.sparse}
    renormalized = {id(table.weight) for table in tables if table.max_norm is not None}
    found = [
        (name, parameter)
        for name, parameter in synchronized_parameters(module).items()
        if id(parameter) not in seen
        and parameter.numel()
        and (_can_have_gradient(parameter) or (with_quantized and is_quantized(parameter)))
    ]
    return [
        ParamInfo(key, name, parameter, id(parameter) in sparse, id(parameter) in renormalized)
        for key, (name, parameter) in enumerate(found, len(known))
    ]


def _can_have_gradient(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


def mark_shared_memory(infos: list[ParamInfo]) -> None:
    """Keep parameters replicated if their memory overlaps, since an update of one also changes the other."""
    reach = 0
    reacher = None
    plain = (info for info in infos if info.sharded_layout is None and not is_deferred(info.parameter))
    for info in sorted(plain, key=lambda info: info.parameter.data_ptr()):
        start = info.parameter.data_ptr()
        if start and start < reach and reacher is not None:
            info.stays_replicated = reacher.stays_replicated = True
        if start and (stop := start + _bytes_spanned(info.parameter)) > reach:
            reach = stop
            reacher = info


def _bytes_spanned(tensor: Tensor) -> int:
    """The distance from the first element to the end of the last, which includes any gaps."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
