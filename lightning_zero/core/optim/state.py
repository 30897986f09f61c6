"""Converts optimizer state between the full entries of a checkpoint and the entries of each rank's parameter shards."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.sync.consensus import gather_objects, is_fake_backend
from lightning_zero.core.flat_buffer import gather_full
from lightning_zero.core.layout import Bucket, ParamShard
from lightning_zero.core.lazy_tensor import LazyTensor, drop_pages, unmapped
from lightning_zero.core.placement import Split

StateEntry = dict[str, Any]  # what `optimizer.state` has for one parameter


class ShardedState(defaultdict[Any, Any]):
    """An `optimizer.state` that is keyed by this rank's parameter shards, and raises for a sharded parameter as key."""

    def __init__(self) -> None:
        super().__init__(dict)
        self.names: dict[int, str] = {}  # of the sharded parameters, by id

    def _check(self, key: object) -> None:
        if id(key) in self.names:
            raise RuntimeError(
                f"The optimizer state of `{self.names[id(key)]}` is sharded over the ranks, so `optimizer.state` "
                "cannot be indexed by the parameter. Call `optimizer.state_dict()` on every rank to read it and "
                '`load_state_dict()` to change it, or keep it whole with `optimizer_kind="global"`.'
            )

    def __setitem__(self, key: Any, value: Any) -> None:  # a missing key comes here too
        self._check(key)
        super().__setitem__(key, value)

    def __delitem__(self, key: Any) -> None:
        self._check(key)
        super().__delitem__(key)

    def __contains__(self, key: object) -> bool:
        self._check(key)
        return super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        self._check(key)
        return super().get(key, default)

    def pop(self, key: Any, *default: Any) -> Any:
        self._check(key)
        return super().pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        self._check(key)
        return super().setdefault(key, default)

    def __reduce__(self) -> Any:
        raise RuntimeError("`optimizer.state` holds only this rank's pieces. Copy `optimizer.state_dict()` instead.")


class _PerElement(NamedTuple):
    """Describes a state tensor with one value per element of its parameter."""

    dtype: torch.dtype


class _Other(NamedTuple):
    """Describes any other state value, such as a step count, by a copy whose tensors are on the CPU."""

    value: Any
    was_on_cpu: bool


def slice_entry(entry: Mapping[str, Any], param_shard: ParamShard, split: Split | None = None) -> StateEntry:
    """Slice a full entry down to one parameter shard, in memory of its own. Slicing twice changes nothing."""
    own = {}
    for key, value in entry.items():
        if isinstance(value, LazyTensor) and value.shape == (split.full_shape if split else param_shard.layout.shape):
            own[key] = value.read_shard(param_shard, split)
        elif split is not None and _has_shape(value, split.full_shape):
            own[key] = param_shard.of_full(split.slice(value)).clone()
            drop_pages(value)
        elif _has_shape(value, param_shard.layout.shape):
            own[key] = param_shard.of_full(value).clone()
            drop_pages(value)
        else:
            own[key] = unmapped(value)
    return own


def gather(
    bucket: Bucket, entries: Sequence[StateEntry | None], collectives: Collectives
) -> Iterator[tuple[int, StateEntry]]:
    """All-gather the state of a bucket's parameter shards, and yield each parameter's position and full entry.

    The tensors may be views of a shared buffer.
    """
    own = {
        param_shard.position: {key: _describe(value, param_shard) for key, value in entry.items()}
        for param_shard, entry in zip(bucket.param_shards, entries, strict=True)
        if entry
    }
    described: dict[int, StateEntry] = {}
    for theirs in reversed(gather_objects(own, collectives.device, collectives.group)):
        described |= theirs
    kinds = {(key, kind) for entry in described.values() for key, kind in entry.items() if type(kind) is _PerElement}
    full_tensors = {}
    for key, kind in sorted(kinds, key=str):
        param_shards = [
            entry[key] if entry and _matches(own[param_shard.position].get(key), kind) else None
            for param_shard, entry in zip(bucket.param_shards, entries, strict=True)
        ]
        full_tensors[key, kind] = gather_full(bucket, param_shards, kind.dtype, collectives)
    for position, entry in sorted(described.items()):
        yield (
            position,
            {
                key: full_tensors[key, kind][position]
                if type(kind) is _PerElement
                else _restore(kind, collectives.device)
                for key, kind in entry.items()
            },
        )


def broadcast(entry: StateEntry, source: int, group: dist.ProcessGroup, device: torch.device) -> StateEntry:
    """Give all ranks of the group the entry of its rank `source`."""
    if group.size() == 1 or is_fake_backend():
        return entry
    message = [{key: _copied(value) for key, value in entry.items()} if group.rank() == source else {}]
    dist.broadcast_object_list(message, group=group, device=device, group_src=source)
    return {key: _restore(other, device) for key, other in message[0].items()}


def is_initial_for_slice(entry: StateEntry, split: Split) -> bool:
    """Whether an optimizer's constructor has made this entry for a local slice, as Adagrad's does."""
    has_full, has_local = (
        any(_has_shape(value, shape) for value in entry.values()) for shape in (split.full_shape, split.local_shape)
    )
    return has_local and not has_full and not entry.get("step")


def unsplit_entry(entry: StateEntry, split: Split | None) -> StateEntry:
    """All-gather the entries of a split parameter's local slices into the entry of the full tensor."""
    if split is None:
        return entry
    return {
        key: split.all_gather(value) if _has_shape(value, split.local_shape) else value for key, value in entry.items()
    }


def copy_to(entry: StateEntry, device: torch.device | None) -> StateEntry:
    return _private_torch.map_plain_tensors(lambda tensor: tensor.to(device or tensor.device, copy=True), entry)


def moved_to(entry: StateEntry, device: torch.device, param_shard: ParamShard) -> StateEntry:
    """Move the per-element state to `device`, since it may predate the model's move. Counters stay where they are."""
    return {key: value.to(device) if is_per_element(value, param_shard) else value for key, value in entry.items()}


def has_floats(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in _private_torch.flatten(value))


def cast_like(value: Any, like: Tensor) -> Any:
    """Cast the floats of a state value, which may be nested, as a list of preconditioners is."""
    return _private_torch.map_tensors(
        lambda tensor: tensor.to(like.device, like.dtype if tensor.is_floating_point() else tensor.dtype), value
    )


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return _private_torch.map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)


def _has_shape(value: Any, shape: Sequence[int]) -> bool:
    """A quantized tensor has its shape only by name, and cannot be cut."""
    is_plain = isinstance(value, Tensor) and not _private_torch.is_composite(value)
    return is_plain and value.layout == torch.strided and value.shape == shape


def _matches(description: Any, kind: _PerElement) -> bool:
    return type(description) is _PerElement and description == kind


def is_per_element(value: Any, param_shard: ParamShard) -> bool:
    shape = param_shard.layout.shape if param_shard.is_full else (param_shard.stop - param_shard.start,)
    return bool(shape) and _has_shape(value, shape)  # for a 0-d parameter, a step count has its shape too


def _describe(value: Any, param_shard: ParamShard) -> _PerElement | _Other:
    return _PerElement(value.dtype) if is_per_element(value, param_shard) else _copied(value)


def _copied(value: Any) -> _Other:
    on_cpu = all(leaf.is_cpu for leaf in _private_torch.plain_tensors(value))
    return _Other(_private_torch.map_plain_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), value), on_cpu)


def _restore(other: _Other, device: torch.device) -> Any:
    if other.was_on_cpu:
        return other.value
    return _private_torch.map_plain_tensors(lambda tensor: tensor.to(device), other.value)
