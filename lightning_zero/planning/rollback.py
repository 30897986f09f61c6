"""Undoes what a trial run of the user's code does to the user's objects, and to the random state.

A copy of those objects would not do, since hooks and closures still lead to the originals.
"""

from __future__ import annotations

import array
import functools
import io
import logging
import multiprocessing.queues
import operator
import os
import queue
import random
import socket
import sys
import sysconfig
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import chain, islice
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_zero._private_torch import DispatchMode, storage_id_of, without_dispatch_modes
from lightning_zero.activations.context import RandomState
from lightning_zero.activations.saved import is_dense
from lightning_zero.planning._private_torch import written_tensors
from lightning_zero.planning.stand_ins import Unrepeatable, WatchedDict, WatchedList

CACHED_FUNCTION: Any = type(functools.cache(len))

_LONGEST_VISITED = 1000  # a longer container is data, whose members are saved only when the trial takes them out
_MOST_COPIED_BYTES = 2**26  # of arrays and tensors, in all
_LIBRARIES = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_QUEUES = queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue
_CONCURRENT = type(threading.Lock()), type(threading.RLock()), threading.Thread, threading.Condition, socket.socket
_METHODS = MethodType, BuiltinMethodType, MethodWrapperType
_ATOMS = frozenset([int, float, bool, str, bytes, type(None)])
_ABSENT = object()


class Rollback(ExitStack):
    """A context that restores all that can be reached from `roots`: attributes, containers, closures and generators.

    It also follows the global variables that the user's functions name. What cannot be rewound, such as an iterator or
    a queue, raises an `UnrepeatableError` if it is used. A library's objects that other threads work on are left alone,
    and so is anything outside the process.

    Args:
        shallow: Objects whose own attributes are restored, but not followed.

    Attributes:
        tensors: Those that it has reached.
        uncopied: The addresses of the tensors and arrays whose values it has not saved.
    """

    def __init__(self, device: torch.device, *roots: object, shallow: tuple[object, ...] = ()) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.uncopied: list[range] = []
        self._seen = {id(each): each for each in shallow}
        self._pending = deque(roots)
        self._stand_ins: dict[int, object] = {}
        self._tables: list[Any] = []  # the dicts and lists that hold tensors
        self._copied_bytes = 0
        self.enter_context(RandomState(device).restored())
        for each in shallow:
            self.callback(_refill, vars(each), _content(vars(each)))

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            on_failure.push(self)
            self._save_pending()
            on_failure.pop_all()
        return self

    def replace(self, replacements: Mapping[int, object]) -> None:
        """Until the exit, put these values in place of the tensors with these ids, in all dicts and lists."""
        for table in self._tables:
            for key, value in _items(table):
                if id(value) in replacements:
                    table[key] = replacements[id(value)]

    def _save_pending(self) -> None:
        while self._pending:
            value = self._pending.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._save(value)

    def _save_late(self, member: Any) -> Any:
        taken = [member]
        with without_dispatch_modes():
            self._follow(member, functools.partial(taken.__setitem__, 0))
            self._save_pending()
        return taken[0]

    def _save(self, value: Any) -> None:
        kind = type(value)  # a proxy may lie about its `__class__`
        if kind in (WatchedList, WatchedDict):  # a variable that two functions name leads to one
            return
        if issubclass(kind, Tensor):
            self._save_tensor(value)
        elif issubclass(kind, np.ndarray):
            self._save_array(value)
        elif kind in (bytearray, array.array):
            self.callback(value.__setitem__, slice(None), value[:])
        elif issubclass(kind, dict | list | set | deque):
            self._save_container(value)
        elif issubclass(kind, tuple | frozenset):
            self._pending += value if len(value) <= _LONGEST_VISITED else ()
        elif kind is torch.Generator:
            self.callback(value.set_state, value.get_state())
        elif issubclass(kind, np.random.Generator):
            self.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif issubclass(kind, np.random.RandomState):
            self.callback(value.set_state, value.get_state())
        elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
            self.callback(value.setstate, value.getstate())
        elif issubclass(kind, io.IOBase):
            if (position := _position_in(value)) is not None:
                self.callback(value.seek, position)
        elif kind is CellType:
            with suppress(ValueError):  # it is empty
                self._save_variable(lambda: value.cell_contents, functools.partial(setattr, value, "cell_contents"))
        elif kind is FunctionType:
            self._save_function(value)
        elif kind is CACHED_FUNCTION:
            self._pending.append(value.__wrapped__)
            if not value.cache_info().currsize:  # the run's first call must draw its own random numbers
                self.callback(value.cache_clear)
        elif issubclass(kind, type):
            self._save_class(value)
        elif parts := _parts_of_callable(value):
            self._pending += parts
        elif _has_own_attributes(value):
            self._pending += vars(value), kind
        if _has_users_slots(kind):
            self._save_slots(value)

    def _follow(self, value: object, assign: Callable[[Any], object]) -> None:
        if _is_no_atom(value) and type(value) is not Unrepeatable:
            if id(value) not in self._stand_ins:
                self._stand_ins[id(value)] = self._stand_in(value)
            if (stand_in := self._stand_ins[id(value)]) is not value:
                assign(stand_in)

    def _stand_in(self, value: Any) -> Any:
        """Return what the trial gets in the place of this value. Mostly that is the value itself, which is saved."""
        if _is_unrepeatable(value):
            return Unrepeatable(value)
        if issubclass(type(value), np.ndarray):
            self._seen[id(value)] = value
            if not self._save_array(value):
                value = value.view()
                value.flags.writeable = False
            return value
        self._pending.append(value)
        if _is_long_data(value):
            value = WatchedList(value) if type(value) is list else WatchedDict(value)
            value.save = self._save_late
        return value

    def _save_tensor(self, tensor: Tensor) -> None:
        """Operators are not all that changes a tensor: so do assignments, and writes through numpy."""
        self.tensors.append(tensor)
        if not _is_plain(tensor) or not tensor.is_leaf:
            return
        self.callback(_reset_tensor, tensor, tensor.data, tensor.requires_grad, tensor.grad)
        is_data = type(tensor) is Tensor and tensor.is_cpu and not tensor.is_quantized and _has_memory(tensor)
        if is_data and self._may_copy(tensor.nbytes):
            self.callback(_put_back_tensor, tensor.data, tensor.data.clone())
        elif not tensor.is_meta:
            storage = tensor.untyped_storage()
            self.uncopied.append(range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()))

    def _save_array(self, values: np.ndarray[Any, Any]) -> bool:
        """A sampler may shuffle its indices in place. Return False if the array may change and is too large to copy."""
        if not values.flags.writeable:
            return True
        if is_copied := self._may_copy(values.nbytes):
            self.callback(_put_back_array, np.asarray(values), np.array(values))
        else:  # `torch.from_numpy` writes even to a read-only array
            extent = max(map(operator.mul, values.shape, values.strides), default=0)
            self.uncopied.append(range(values.ctypes.data, values.ctypes.data + extent))
        return is_copied

    def _may_copy(self, nbytes: int) -> bool:
        if fits := self._copied_bytes + nbytes <= _MOST_COPIED_BYTES:
            self._copied_bytes += nbytes
        return fits

    def _save_container(self, container: Any) -> None:
        self.callback(_refill, container, _content(container))
        self._pending.append(vars(container) if type(container).__dictoffset__ else None)
        members = dict.values(container) if isinstance(container, dict) else container
        kinds = set(map(type, islice(members, _LONGEST_VISITED))) - _ATOMS
        is_visited = kinds and len(members) <= _LONGEST_VISITED
        if isinstance(container, dict | list):
            if any(issubclass(kind, Tensor) for kind in kinds):
                self._tables.append(container)
            for key, value in _items(container) if is_visited else ():
                self._follow(value, functools.partial(container.__setitem__, key))
        elif is_visited:
            self._pending += container

    def _save_variable(self, read: Callable[[], Any], assign: Callable[[Any], object]) -> None:
        value = read()
        self.callback(lambda: read() is value or assign(value))
        self._follow(value, assign)

    def _save_slots(self, owner: object) -> None:
        for slot in (each for base in type(owner).__mro__ for each in vars(base).values()):
            if type(slot) is MemberDescriptorType:
                self._save_variable(functools.partial(_in_slot, slot, owner), functools.partial(_set_slot, slot, owner))

    def _save_function(self, function: FunctionType) -> None:
        if _is_users(function.__code__.co_filename):
            self._pending += *(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__
            self._pending.append(vars(function))
            self._save_globals(function.__globals__, names_in(function.__code__), set())
        self._pending.append(vars(function).get("__wrapped__"))

    def _save_globals(self, table: dict[str, Any], names: set[str], visited: set[int]) -> None:
        """The names of attributes are among `names`, which leads on to the variables of the user's other modules."""
        visited.add(id(table))
        self.callback(_drop_keys, table, names - table.keys())
        for name in names & table.keys():
            self._save_variable(functools.partial(table.get, name), functools.partial(table.__setitem__, name))
            if _is_users_module(value := table[name]) and id(vars(value)) not in visited:
                self._save_globals(vars(value), names, visited)

    def _save_class(self, cls: type) -> None:
        self._pending += cls.__bases__
        if _is_users_class(cls):
            self.callback(_reset_class, cls, dict(vars(cls)))
            for name, value in list(vars(cls).items()):
                if not name.startswith("__") or type(value) is FunctionType:
                    self._follow(value, functools.partial(type.__setattr__, cls, name))


class UndoneWrites(DispatchMode):
    """Undoes what operators write to the memory that a `Rollback` found too large to copy.

    A data set may normalize a row in place. Unlike a copy of the data, this costs only as much as is written.
    """

    def __init__(self, rollback: Rollback) -> None:
        super().__init__()
        self._spans = rollback.uncopied
        self._process = os.getpid()
        self._earlier: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_in_worker = os.getpid() != self._process
        if not is_in_worker and torch.Tag.inplace_view not in func.tags:
            for tensor in filter(_is_plain, written_tensors(func, args, kwargs)):
                if tensor.numel() and any(tensor.data_ptr() in span for span in self._spans):
                    self._earlier.append((tensor.data, tensor.data.clone()))
        return func(*args, **kwargs)

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        while self._earlier:
            _put_back_tensor(*self._earlier.pop())


def _items(table: Any) -> list[tuple[Any, Any]]:
    """Read it as its built-in base does, since a subclass may compute or load its values."""
    if isinstance(table, dict):
        return list(OrderedDict.items(table) if isinstance(table, OrderedDict) else dict.items(table))
    return list(enumerate(list.__iter__(table)))


def _content(container: Any) -> list[Any]:
    """Its members, or a dict's keys and values in turns."""
    if isinstance(container, dict):
        items = OrderedDict.items(container) if isinstance(container, OrderedDict) else dict.items(container)
        return list(chain.from_iterable(items))
    return list(container)


def _refill(container: Any, content: list[Any]) -> None:
    """Leave an unchanged container alone, since some refuse to be changed."""
    now = container if type(container) is list else _content(container)
    if len(now) == len(content) and all(map(operator.is_, now, content)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(content[::2], content[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(content)


def _has_memory(tensor: Tensor) -> bool:
    """A sharding library may have freed a tensor's storage, and reading it would then end the process."""
    return is_dense(tensor) and tensor.untyped_storage().nbytes() >= tensor.nbytes > 0


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


def _reset_tensor(tensor: Tensor, data: Tensor, requires_grad: bool, grad: Tensor | None) -> None:
    if len({(storage_id_of(each), each.storage_offset(), each.shape, each.stride()) for each in (tensor, data)}) > 1:
        tensor.data = data
    if tensor.is_leaf and (tensor.requires_grad != requires_grad or tensor.grad is not grad):
        tensor.requires_grad_(requires_grad)
        tensor.grad = grad


def _put_back_tensor(tensor: Tensor, values: Tensor) -> None:
    """Never write to an unchanged tensor, even one with NaNs, since it may be mapped from a read-only file."""
    if not bool(((tensor == values) | ((tensor != tensor) & (values != values))).all()):
        tensor.copy_(values)


def _put_back_array(target: np.ndarray[Any, Any], values: np.ndarray[Any, Any]) -> None:
    if target.shape == values.shape and target.tobytes() != values.tobytes():
        target[...] = values


def _in_slot(slot: MemberDescriptorType, owner: object) -> Any:
    with suppress(AttributeError):
        return slot.__get__(owner)
    return _ABSENT


def _set_slot(slot: MemberDescriptorType, owner: object, value: object) -> None:
    if value is _ABSENT:
        slot.__delete__(owner)
    else:
        slot.__set__(owner, value)


def _drop_keys(table: dict[str, Any], names: set[str]) -> None:
    for name in names & table.keys():
        if not issubclass(type(table[name]), ModuleType):  # an import would not bind a submodule again
            del table[name]


def _reset_class(cls: type, content: dict[str, Any]) -> None:
    for name in vars(cls).keys() - content.keys():
        type.__delattr__(cls, name)
    for name, value in content.items():
        if vars(cls).get(name, _ABSENT) is not value:
            type.__setattr__(cls, name, value)


def _parts_of_callable(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if kind in _METHODS:
        return value.__self__, getattr(value, "__func__", None)
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if kind is property:
        return value.fget, value.fset
    return (value.__func__,) if kind in (staticmethod, classmethod) else ()


def _is_long_data(value: Any) -> bool:
    if type(value) not in (list, dict) or len(value) <= _LONGEST_VISITED:
        return False
    first = type(next(iter(value.values() if type(value) is dict else value)))
    return first not in _ATOMS and not issubclass(first, nn.Parameter | nn.Module)


def _position_in(file: Any) -> int | None:
    with suppress(OSError, ValueError):
        return file.tell() if not file.writable() and file.seekable() else None
    return None


def _is_unrepeatable(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, _QUEUES):
        return True
    if issubclass(kind, io.IOBase):
        return not value.closed and not value.writable() and _position_in(value) is None
    if kind in (tuple, deque):  # nothing can take the place of one of their members
        return len(value) <= _LONGEST_VISITED and any(map(_is_unrepeatable, filter(_is_no_atom, tuple(value))))
    if kind in _METHODS or kind is functools.partial:
        return any(map(_is_unrepeatable, _parts_of_callable(value)))
    if _is_shared_with_threads(value):
        return issubclass(kind, Iterator | Sampler | Dataset | DataLoader) or _is_users_class(kind)
    return issubclass(kind, Iterator) and not (_has_own_attributes(value) or _has_users_slots(kind))


def _is_no_atom(value: object) -> bool:
    return type(value) not in _ATOMS


def _is_shared_with_threads(value: object) -> bool:
    kind = type(value)
    if not kind.__dictoffset__ or issubclass(kind, nn.Module | ModuleType | type):
        return False
    signs = threading.Thread if issubclass(kind, Dataset | DataLoader) else (*_CONCURRENT, *_QUEUES)
    return any(issubclass(type(each), signs) for each in (value, *vars(value).values()))


def _has_own_attributes(value: object) -> bool:
    """Whether it keeps its state in a `__dict__` that only the calling thread changes."""
    kind = type(value)
    if not kind.__dictoffset__ or issubclass(kind, ModuleType | logging.Logger | Unrepeatable):
        return False
    is_ours = kind.__module__.startswith(("lightning_zero.core.", "lightning_zero.comm."))
    return (not is_ours or issubclass(kind, nn.Module | Optimizer)) and not _is_shared_with_threads(value)


def _has_users_slots(kind: type) -> bool:
    return any(vars(base).get("__slots__") and _is_users_class(base) for base in kind.__mro__)


def _is_users_class(cls: type) -> bool:
    functions = (each for each in vars(cls).values() if type(each) is FunctionType)
    files = (each.__code__.co_filename for each in functions if each.__code__.co_filename != "<string>")
    return _is_users_module(sys.modules.get(cls.__module__)) or any(map(_is_users, files))


def _is_users_module(value: Any) -> bool:
    if type(value) is not ModuleType:
        return False
    return value.__name__ == "__main__" or _is_users(vars(value).get("__file__") or "<frozen>")


def _is_users(filename: str) -> bool:
    own_folder = sys.modules[__name__.partition(".")[0]].__path__[0]
    return not filename.startswith((*_LIBRARIES, own_folder + os.sep, "<frozen"))


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that this code names, with its nested functions."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(names_in, inner))
