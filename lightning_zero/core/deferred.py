"""Leaves weights in their memory-mapped file until they are sharded, even if they are cast or loaded into before that.

`from_pretrained` maps a safetensors file, so its model costs a rank no memory of its own. A cast or a load would copy
all of it. Under `deferring_copies` each gives a `DeferredTensor` instead, which notes where its values come from.
Sharding reads those one unit at a time. Any other use computes them first, so the tensor behaves like a plain one.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.overrides import TorchFunctionMode

from lightning_zero import _private_torch
from lightning_zero.core.lazy_tensor import LazyTensor, drop_pages, is_mapped
from lightning_zero.core.sharded_param import NEEDS_NO_VALUES, placeholder

_LEAST_BYTES = 4096  # a smaller tensor takes less than the page that maps it
_CHUNK = 2**20  # elements; a cast on the way may be wider than the result
_CASTS = frozenset(getattr(Tensor, name) for name in ("to", "cpu", "float", "double", "half", "bfloat16"))
_ALIASES = frozenset([Tensor.detach, Tensor.data.__get__])  # type: ignore[attr-defined]
_LAYOUT_QUERIES = frozenset([Tensor.stride, Tensor.is_contiguous])
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class _Copy:
    """A copy of `source` that has not been made yet, through each of `dtypes` in turn. Aliases share one."""

    def __init__(self, source: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
        self.source: Tensor | None = source
        self.dtypes = dtypes
        self._values: Tensor | None = None

    @torch.inference_mode(False)
    @torch.no_grad()
    def read(self) -> Tensor:
        """Return the values in new memory, and keep nothing."""
        assert self.source is not None
        source = self.source.read() if isinstance(self.source, LazyTensor) else self.source
        values = torch.empty(source.shape, dtype=self.dtypes[-1], device="cpu")
        for target, chunk in zip(values.view(-1).split(_CHUNK), source.reshape(-1).split(_CHUNK), strict=True):
            target.copy_(reduce(Tensor.to, self.dtypes[:-1], chunk))
        drop_pages(self.source)
        return values

    def make(self) -> Tensor:
        if self._values is None:
            self._values = self.read()
            self.source = None
        return self._values


class DeferredTensor(Tensor):
    """A contiguous CPU tensor or parameter whose values are still in a file. It becomes plain when they are used."""

    is_deferred_copy = True
    _copy: _Copy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in NEEDS_NO_VALUES and func not in _LIKES:
            with _private_torch.without_torch_function():
                return func(*args, **kwargs)
        if args and type(tensor := args[0]) is cls:
            if func in _LAYOUT_QUERIES:
                return func(torch.empty(tensor.shape, device="meta"), *args[1:], **kwargs)
            if func is Tensor.detach and sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
                return data_of(tensor)  # the constructor demands a result of the same type
            if func in _CASTS and _dtype_after(func, args, kwargs) == tensor.dtype:
                return tensor
            if func == _SET_DATA and type(args[1]) is cls:
                return _assign(tensor, args[1])
            if func == _SET_DATA:
                _drop_copy(tensor)
        for each in _private_torch.flatten((args, kwargs)):
            if type(each) is cls:
                each.become_plain()
        return func(*args, **kwargs)

    def become_plain(self) -> None:
        values = self._copy.make()
        _drop_copy(self)
        self.data = values

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self.become_plain()
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.become_plain()
        return self.__reduce_ex__(protocol)


# These would take the placeholder's strides.
_LIKES = frozenset(getattr(torch, f"{name}_like") for name in ("empty", "zeros", "ones", "full", "rand", "randn"))


def is_deferred(tensor: object) -> bool:
    return type(tensor) is DeferredTensor


def is_in_file(tensor: Tensor) -> bool:
    """Whether this is a plain tensor that is privately mapped from a file, and worth leaving there."""
    if sys.platform != "linux" or type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_floating_point():
        return False
    if not is_mapped(tensor) or tensor.nbytes < _LEAST_BYTES or not tensor.is_contiguous():
        return False
    # `is_mapped` also holds for the memory of a numpy array, which could change without torch's knowledge.
    address = tensor.data_ptr()
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, inode = line.split(maxsplit=5)[:5]
        start, stop = (int(each, 16) for each in span.split(b"-"))
        if start <= address < stop:
            return permissions.endswith(b"p") and inode != b"0"
    return False


@torch.inference_mode(False)
def data_of(tensor: Tensor) -> Tensor:
    """`tensor.data`, which leaves a deferred tensor deferred."""
    if not is_deferred(tensor):
        return tensor.data
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    _assign(alias, tensor)
    return alias


def defer_copy(parameter: Tensor, source: Tensor) -> None:
    """Give a CPU parameter the values of `source`, which is in a file, without reading them."""
    _assign(parameter, _deferred(_Copy(source.data, (parameter.dtype,))))


def stays_in_file(tensor: Tensor) -> bool:
    """Whether it is deferred, or a parameter that could be, since it is in a file and has no views."""
    is_lone_parameter = type(tensor) is nn.Parameter and is_in_file(tensor) and _users(tensor) == 1
    return is_lone_parameter or _pending(tensor) is not None


def deferred_backup(tensor: Tensor) -> Tensor:
    """Return a copy of a tensor that `stays_in_file`, which later writes to that tensor do not reach."""
    if not is_deferred(tensor):
        defer_copy(tensor, tensor)
    return _deferred(_Copy(*_origin(tensor, tensor.dtype)))


def broadcast_buffer(tensor: Tensor, device: torch.device, is_sender: bool) -> Tensor:
    """Return the tensor on `device`, in memory that a broadcast may overwrite. Only a sender's file is read.

    A broadcast writes on every rank, and each mapped page that it wrote to would become private until the whole file
    is unmapped.
    """
    copy = _pending(tensor)
    if copy is None and not is_mapped(values := _plain(tensor).data):
        return values.to(device)
    if not is_sender:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    if copy is not None:
        return copy.read().to(device)
    buffer = values.to(device, copy=True)
    drop_pages(values)
    return buffer


def make_plain(model: nn.Module, keep_parameters: bool = False) -> None:
    """Compute a model's deferred tensors. `keep_parameters` spares the parameters that nothing else aliases."""
    for parameter in model.parameters():
        if is_deferred(parameter) and not (keep_parameters and _pending(parameter) and _users(parameter) == 1):
            _plain(parameter)
    for buffer in model.buffers():
        _plain(buffer)


def forget_source(parameter: Tensor) -> None:
    """Let go of the file of a parameter whose data is about to be replaced."""
    if is_deferred(parameter):
        _drop_copy(parameter)


@contextmanager
def deferring_copies(sources_may_change: bool = True) -> Iterator[None]:
    """A context in which casts of tensors that are in a file, and loads from a file into those, are deferred.

    With `sources_may_change`, the exit makes each copy whose source someone could still write to.
    """
    mode = _DeferCopies()
    # transformers would otherwise cast in worker threads, where the mode does not apply.
    with _environment("HF_DEACTIVATE_ASYNC_LOAD", "1"), _private_torch.before_making_subclasses(_plain), mode:
        yield
    if sources_may_change:
        mode.make_exposed_copies()


@contextmanager
def deferring_copies_in(owner: object, method: str) -> Iterator[None]:
    """A context in which calls of one method defer their copies."""
    original = getattr(owner, method)

    def deferring(*args: Any, **kwargs: Any) -> Any:
        with deferring_copies(sources_may_change=False):
            return original(*args, **kwargs)

    with mock.patch.object(owner, method, deferring):
        yield


class _DeferCopies(TorchFunctionMode):
    """Defers copies, and makes each before its source is used in any other way, since that use may write to it."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, weakref.WeakSet[_Copy]] = {}  # by the id of the source's storage

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in NEEDS_NO_VALUES:
            return func(*args, **kwargs)
        if func in _CASTS and (cast := self._cast(func, args, kwargs)) is not None:
            return cast
        if func is Tensor.copy_ and len(args) == 2 and self._load(*args):
            return args[0]
        if func in _ALIASES and is_deferred(args[0]):
            return data_of(args[0])
        if func == _SET_DATA and is_deferred(args[1]):
            if type(args[0]) in (nn.Parameter, DeferredTensor) and args[0].is_cpu:
                return _assign(*args)
            _plain(args[1])
        for each in _private_torch.flatten((args, kwargs)) if self._copies else ():
            if type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided and each.is_cpu:
                for copy in list(self._copies.pop(_private_torch.storage_id_of(each), ())):
                    copy.make()
        return func(*args, **kwargs)

    def _cast(self, func: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor | None:
        tensor = args[0]
        if not _can_wait(tensor) or (tensor.requires_grad and torch.is_grad_enabled()):
            return None
        dtype = _dtype_after(func, args, kwargs)
        if dtype is None or not dtype.is_floating_point:
            return None
        return tensor if dtype == tensor.dtype else _deferred(self._note(_Copy(*_origin(tensor, dtype))))

    def _load(self, target: Tensor, source: object) -> bool:
        copy = _pending(target)
        if copy is None or torch.is_grad_enabled() or not isinstance(source, Tensor) or source.shape != target.shape:
            return False
        if isinstance(source, LazyTensor):
            source.read()  # a damaged file must fail the load, where all ranks learn of it
            copy.source = source
            copy.dtypes = (target.dtype,)
        elif _can_wait(source):
            copy.source, copy.dtypes = _origin(source, target.dtype)
            self._note(copy)
        else:
            return False
        increment_version(target)
        return True

    def _note(self, copy: _Copy) -> _Copy:
        if type(copy.source) is Tensor:
            self._copies.setdefault(_private_torch.storage_id_of(copy.source), weakref.WeakSet()).add(copy)
        return copy

    def make_exposed_copies(self) -> None:
        copies = [copy for group in self._copies.values() for copy in group if type(copy.source) is Tensor]
        sources = {id(copy.source): copy.source for copy in copies if copy.source is not None}
        own = Counter(map(_private_torch.storage_id_of, sources.values()))
        exposed = {key for key, each in sources.items() if _users(each) > own[_private_torch.storage_id_of(each)]}
        for copy in copies:
            if id(copy.source) in exposed:
                copy.make()


def _pending(tensor: object) -> _Copy | None:
    return tensor._copy if isinstance(tensor, DeferredTensor) and tensor._copy.source is not None else None


def _plain(tensor: Tensor) -> Tensor:
    if type(tensor) is DeferredTensor:
        tensor.become_plain()
    return tensor


def _can_wait(tensor: Tensor) -> bool:
    return _pending(tensor) is not None or is_in_file(tensor)


def _origin(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, tuple[torch.dtype, ...]]:
    """The source and the dtypes of a cast of this tensor."""
    if (copy := _pending(tensor)) is not None and copy.source is not None:
        return copy.source, (*copy.dtypes, dtype)
    return tensor.data, (dtype,)


def _dtype_after(func: Callable[..., Tensor], args: Any, kwargs: Any) -> torch.dtype | None:
    """The dtype that a conversion gives, or None if it also moves, rearranges or copies the tensor."""
    if kwargs.get("memory_format") or any(isinstance(each, Tensor) for each in (*args[1:], *kwargs.values())):
        return None
    probe = torch.empty(0, dtype=args[0].dtype, device="cpu")
    result = func(probe, *args[1:], **kwargs)
    return result.dtype if result is probe or (result.is_cpu and result.dtype != probe.dtype) else None


@torch.inference_mode(False)
def _deferred(copy: _Copy) -> Tensor:
    assert copy.source is not None
    tensor = placeholder(torch.full((), torch.nan, dtype=copy.dtypes[-1], device="cpu"), copy.source.shape)
    vars(tensor)["_copy"] = copy
    tensor.__class__ = DeferredTensor
    return tensor


def _assign(tensor: Tensor, data: Tensor) -> None:
    """`tensor.data = data`, for deferred data."""
    if isinstance(tensor, nn.Parameter):
        _private_torch.mark_as_parameter(tensor)
    with _private_torch.without_torch_function():
        tensor.data = data
    vars(tensor)["_copy"] = vars(data)["_copy"]
    tensor.__class__ = DeferredTensor


def _drop_copy(tensor: Tensor) -> None:
    del vars(tensor)["_copy"]
    tensor.__class__ = nn.Parameter if _private_torch.unmark_as_parameter(tensor) else Tensor


def _users(tensor: Tensor) -> int:
    """How many tensors share this one's storage, itself included."""
    with _private_torch.without_torch_function():
        return _private_torch.storage_users(tensor.untyped_storage()) - 1


@contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    is_new = name not in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if is_new:
            os.environ.pop(name, None)
