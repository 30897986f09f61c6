"""Reads only the needed regions of a checkpoint's tensors, so that no rank has to load them in full.

A parameter shard is one stretch of memory, in a local slice or a full tensor. By index it is a few boxes of the full
tensor, and each box with its values is a `Block`. A `LazyTensor` reads blocks of a sharded checkpoint on demand. The
functions at the end handle tensors that are memory-mapped from a checkpoint file.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from operator import add, ge, sub
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.core.heap import libc
from lightning_zero.core.layout import ParamShard, TensorLayout
from lightning_zero.core.placement import Split
from lightning_zero.core.sharded_param import intercept_operators

Index = tuple[int, ...]


class Block(NamedTuple):
    """A box of a full tensor, with its values."""

    offsets: Index  # in the full tensor
    values: Tensor  # a view

    @classmethod
    def full(cls, tensor: Tensor) -> Block:
        return cls((0,) * tensor.ndim, tensor)

    def within(self, offsets: Sequence[int], sizes: Sequence[int]) -> Block | None:
        """Return the intersection with the given box of the full tensor, or None if it is empty."""
        starts = tuple(map(max, self.offsets, offsets))
        stops = tuple(map(min, map(add, self.offsets, self.values.shape), map(add, offsets, sizes)))
        if any(map(ge, starts, stops)):
            return None
        cuts = map(slice, map(sub, starts, self.offsets), map(sub, stops, self.offsets))
        return Block(starts, self.values[tuple(cuts)])

    def no_larger_than(self, nbytes: int) -> Iterator[Block]:
        """Split into blocks of at most `nbytes`, outermost dimension first, so that dense blocks stay dense."""
        values = self.values
        if values.nbytes <= nbytes or values.numel() == 1:
            yield self
            return
        dim = _memory_order(values.shape, values.stride())[0]
        length = max(nbytes * values.shape[dim] // values.nbytes, 1)
        for number, rows in enumerate(values.split(length, dim)):
            yield from Block(_moved(self.offsets, dim, number * length), rows).no_larger_than(nbytes)


def blocks_of_shard(values: Tensor, param_shard: ParamShard) -> list[Block]:
    """Describe a parameter shard as blocks of its parameter. `values` is what `ParamShard.of_full` returns."""
    if param_shard.is_full:
        return [Block.full(values)]
    shape = param_shard.layout.shape
    stride = param_shard.layout.stride
    flat = values.contiguous()
    order = _memory_order(shape, stride)
    blocks = []
    for spans in _boxes([shape[dim] for dim in order], param_shard.start, param_shard.stop):
        by_dim = dict(zip(order, spans, strict=True))
        offsets, sizes = zip(*(by_dim.get(dim, (0, 1)) for dim in range(len(shape))), strict=True)
        first = sum(offset * step for offset, step in zip(offsets, stride, strict=True)) - param_shard.start
        blocks.append(Block(offsets, flat.as_strided(sizes, stride, flat.storage_offset() + first)))
    return blocks


def in_full_tensor(blocks: Iterable[Block], split: Split | None, once: bool = False) -> list[Block]:
    """Convert blocks of this rank's local slice to blocks of the full tensor, leaving out the padding.

    With `once`, also leave out the ranges that an earlier rank's local slice has too.
    """
    if split is None:
        return list(blocks)
    taken = {span for ranges in split.ranges_by_rank[: split.axis.rank] for span in ranges} if once else set()
    spans = [span for span in split.spans() if (span[0], span[0] + span[2]) not in taken]
    origin = (0,) * len(split.full_shape)
    shape = split.local_shape
    dim = split.dim
    found = []
    for block in blocks:
        for start, offset, length in spans:
            if inside := block.within(_moved(origin, dim, offset), _moved(shape, dim, length - shape[dim])):
                found.append(Block(_moved(inside.offsets, dim, start - offset), inside.values))
    return found


def _boxes(sizes: Sequence[int], start: int, stop: int) -> Iterator[tuple[tuple[int, int], ...]]:
    """The elements `start:stop` of a row-major tensor, as boxes: an offset and a length per dimension."""
    if start >= stop:
        return
    if not sizes:
        yield ()
        return
    row = math.prod(sizes[1:])
    # Rows `first:end` lie entirely inside the range.
    first = -(-start // row)
    end = stop // row
    ends = [(end, start, stop)] if first > end else [(first - 1, start, first * row), (end, end * row, stop)]
    if first < end:
        yield (first, end - first), *((0, size) for size in sizes[1:])
    for index, low, high in ends:
        for inner in _boxes(sizes[1:], low - index * row, high - index * row):
            yield (index, 1), *inner


def _memory_order(shape: Sequence[int], stride: Sequence[int]) -> list[int]:
    """Return the dimensions, outermost first. Those of size 1 are left out, since their strides mean nothing."""
    return sorted((dim for dim, size in enumerate(shape) if size > 1), key=lambda dim: -stride[dim])


def _moved(index: Sequence[int], dim: int, by: int) -> Index:
    return (*index[:dim], index[dim] + by, *index[dim + 1 :])


Fill = Callable[[Sequence[Block]], None]  # fills these blocks with the saved tensor's values
LazyTensors = MutableMapping[int, "LazyTensor"]  # weak references, by id

_PROPERTIES = "shape dtype device layout ndim nbytes itemsize requires_grad is_cpu is_cuda is_meta is_sparse"
_METHODS = "size stride dim numel element_size is_floating_point is_complex __len__ __hash__"
NEEDS_NO_VALUES = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
        *(getattr(Tensor, name) for name in _METHODS.split()),
    ]
)


class LazyTensor(Tensor):
    """A tensor of a sharded checkpoint that has not been read yet.

    Loading it reads only what this rank keeps. Any other use, such as by a hook, reads it in full and keeps the values.

    Args:
        registry: Where the tensor is listed for as long as it may depend on the file.
    """

    reads_itself = True
    _fill: Fill
    _registry: LazyTensors
    _kept_values: Tensor | None  # once set, these override the file: a hook may have written to them

    def __new__(cls, layout: TensorLayout, fill: Fill, registry: LazyTensors) -> LazyTensor:
        like = torch.empty(0, dtype=layout.dtype, device="cpu")
        # After `p.data = lazy_tensor`, `p` has no memory. With interception its use raises, and does not crash.
        intercept_operators()
        stored = _private_torch.make_wrapper(cls, layout.shape, layout.stride, like, intercept=True)
        stored._fill = fill
        stored._kept_values = None
        stored._registry = registry
        registry[id(stored)] = stored
        return stored

    def __init__(self, layout: TensorLayout, fill: Fill, registry: LazyTensors) -> None:
        pass

    def read(self) -> Tensor:
        if self._kept_values is not None:
            return self._kept_values
        return self.read_into(torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="cpu"))

    def read_into(self, full: Tensor) -> Tensor:
        """Read the saved values into `full`, ignoring anything that was written to this tensor since."""
        self._fill([Block.full(full)])
        return full

    def read_shard(self, param_shard: ParamShard, split: Split | None = None) -> Tensor:
        """Read one parameter shard into new memory. With `split`, it is a shard of this rank's local slice."""
        if self._kept_values is not None:
            return param_shard.of_full(self._kept_values if split is None else split.slice(self._kept_values)).clone()
        flat = torch.zeros(param_shard.stop - param_shard.start, dtype=self.dtype, device="cpu")
        values = param_shard.layout.view(flat) if param_shard.is_full else flat
        self._fill(in_full_tensor(blocks_of_shard(values, param_shard), split))
        return values

    def read_local_slice(self, split: Split) -> Tensor:
        if self._kept_values is not None:
            return split.slice(self._kept_values)
        part = torch.zeros(split.local_shape, dtype=self.dtype, device="cpu")
        self._fill(in_full_tensor([Block.full(part)], split))
        return part

    def become_plain(self) -> None:
        """Read the values, and turn this very object into an ordinary tensor."""
        values = self._kept()
        self._registry.pop(id(self), None)
        # torch refuses if another weak reference exists. The tensor then stays a wrapper of its values.
        with contextlib.suppress(RuntimeError), _private_torch.without_torch_function(), torch.inference_mode(False):
            torch.utils.swap_tensors(self, values.detach().requires_grad_(values.requires_grad))

    def _kept(self) -> Tensor:
        self._kept_values = self.read()
        return self._kept_values

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NEEDS_NO_VALUES and args[0]._kept_values is None:
            with _private_torch.without_torch_function():
                return func(*args, **(kwargs or {}))
        if func is Tensor.detach:  # `nn.Parameter`, and so a load with `assign`, demands a result of the same type
            args[0].become_plain()
        if func is Tensor.copy_ and len(args) == 2 and not isinstance(args[0], LazyTensor):
            return func(args[0], args[1].read(), **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = _private_torch.map_tensors(_with_values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.read().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<tensor of a sharded checkpoint, shape {tuple(self.shape)}, {self.dtype}>"


def as_tensor(value: Any) -> Any:
    """Read an object that only acts as a tensor, as those of Lightning's lazy load do. Any other value is returned."""
    if isinstance(value, Tensor) or not torch.overrides.is_tensor_like(value):
        return value
    return torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value)


def shard_of(full: Tensor, param_shard: ParamShard) -> Tensor:
    return full.read_shard(param_shard) if isinstance(full, LazyTensor) else param_shard.of_full(full)


def local_slice_of(full: Tensor, split: Split) -> Tensor:
    return full.read_local_slice(split) if isinstance(full, LazyTensor) else split.slice(full)


def _with_values(tensor: Tensor) -> Tensor:
    return tensor._kept() if isinstance(tensor, LazyTensor) else tensor


_MADV_PAGEOUT = 21  # Linux: reclaim these pages now. Their contents stay valid.


def is_mapped(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.untyped_storage().resizable()


def unmapped(value: Any) -> Any:
    """Copy lazy and mapped tensors into memory. Whatever outlives the load needs this: the file may be overwritten."""
    return _private_torch.map_plain_tensors(_in_memory, value)


def _in_memory(tensor: Tensor) -> Tensor:
    if isinstance(tensor, LazyTensor):
        return tensor.read()
    return tensor.clone() if is_mapped(tensor) else tensor


def drop_pages(tensor: Tensor) -> None:
    """Page out a mapped tensor that has been copied, so that it stops counting as this process's memory."""
    if sys.platform == "linux" and type(tensor) is Tensor and is_mapped(tensor):
        storage = tensor.untyped_storage()
        start = storage.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        size = storage.data_ptr() + storage.nbytes() - start
        libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_PAGEOUT)
