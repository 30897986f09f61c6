"""Undoes what a trial run of the user's code does to the user's objects, and to the random state.

A copy of those objects would not do, since hooks and closures still lead to the originals.
"""

from __future__ import annotations

import functools
import io
import logging
import operator
import random
import socket
import sys
import sysconfig
import threading
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import chain
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from lightning_zero.activations.context import RandomState
from lightning_zero.activations.saved import is_dense

_LONGEST_VISITED = 1000  # a longer container is data: its order is restored, but not what is inside its members
_MOST_COPIED_BYTES = 2**26  # of arrays and tensors, in all
_LIBRARIES = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_CONCURRENT = type(threading.Lock()), type(threading.RLock()), threading.Thread, threading.Condition, socket.socket


class UnrepeatableError(RuntimeError):
    """The trial needs something from an iterator that cannot be rewound."""


class _Unrepeatable:
    """Takes the place of such an iterator during the trial."""

    def __init__(self, iterator: object) -> None:
        self._name = type(iterator).__name__

    def __iter__(self) -> _Unrepeatable:
        return self

    def __next__(self) -> NoReturn:
        raise UnrepeatableError(f"it would use up an item of a {self._name}, which cannot be rewound")


class Rollback(ExitStack):
    """A context that restores all that can be reached from `roots`: attributes, containers, closures and generators.

    It also follows the global variables that the user's functions name. Objects that other threads work on are left
    alone, and so is anything outside the process.

    Args:
        shallow: Objects whose own attributes are restored, but not followed.
    """

    def __init__(self, device: torch.device, *roots: object, shallow: tuple[object, ...] = ()) -> None:
        super().__init__()
        self._seen = {id(each): each for each in shallow}
        self._pending = deque(roots)
        self._tables: list[Any] = []
        self._copied_bytes = 0
        self.enter_context(RandomState(device).restored())
        for each in shallow:
            self.callback(_refill, vars(each), _items(vars(each)))

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            on_failure.push(self)
            while self._pending:
                value = self._pending.popleft()
                if id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._save(value)
            on_failure.pop_all()
        return self

    def replace(self, replacements: Mapping[int, object]) -> None:
        """Until the exit, put these values in place of the objects with these ids, in all dicts and lists."""
        for table in self._tables:
            for key, value in _items(table):
                if id(value) in replacements:
                    table[key] = replacements[id(value)]

    def _save(self, value: Any) -> None:
        kind = type(value)  # a proxy may lie about its `__class__`
        if issubclass(kind, Tensor | np.ndarray):
            self._save_values(value)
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
            self._save_cell(value)
        elif kind is FunctionType:
            self._save_function(value)
        elif kind is MethodType:
            self._pending += value.__self__, value.__func__
        elif kind is functools.partial:
            self._pending += value.func, value.args, value.keywords
        elif issubclass(kind, type):
            self._save_class(value)
        elif _has_own_attributes(value):
            self._pending += vars(value), kind

    def _save_values(self, array: Any) -> None:
        """A sampler may shuffle its indices in place, and a data set may change the rows that it returns."""
        values: Any
        if type(array) is np.ndarray and array.flags.writeable:
            values = array
        elif type(array) is Tensor and array.is_cpu and not array.requires_grad and _has_memory(array):
            values = array.data
        else:
            return
        if self._copied_bytes + values.nbytes <= _MOST_COPIED_BYTES:
            self._copied_bytes += values.nbytes
            self.callback(_put_back, values, values.copy() if values is array else values.clone())

    def _save_container(self, container: Any) -> None:
        content = _items(container) if isinstance(container, dict) else list(container)
        self.callback(_refill, container, content)
        if isinstance(container, dict | list):
            self._tables.append(container)
            for key, value in _items(container) if len(content) <= _LONGEST_VISITED else ():
                self._follow(value, functools.partial(container.__setitem__, key))
        elif len(content) <= _LONGEST_VISITED:
            self._pending += content

    def _follow(self, value: object, assign: Any) -> None:
        if _is_unrepeatable(value):
            assign(_Unrepeatable(value))
        else:
            self._pending.append(value)

    def _save_cell(self, cell: CellType) -> None:
        with suppress(ValueError):  # it is empty
            assign = functools.partial(setattr, cell, "cell_contents")
            self.callback(assign, cell.cell_contents)
            self._follow(cell.cell_contents, assign)

    def _save_function(self, function: FunctionType) -> None:
        if _is_users(function.__code__.co_filename):
            self._pending += function.__closure__ or ()
            for name in function.__globals__.keys() & _names_in(function.__code__):
                assign = functools.partial(function.__globals__.__setitem__, name)
                self.callback(assign, function.__globals__[name])
                self._follow(function.__globals__[name], assign)
        self._pending.append(vars(function).get("__wrapped__"))

    def _save_class(self, cls: type) -> None:
        for base in cls.__mro__:
            functions = (each for each in vars(base).values() if type(each) is FunctionType)
            if any(_is_users(each.__code__.co_filename) for each in functions):
                for name, value in vars(base).items():
                    if not name.startswith("__") and type(value) in (int, float, bool, str, type(None)):
                        self.callback(setattr, base, name, value)
                self._pending += vars(base).values()


def _items(table: Any) -> list[tuple[Any, Any]]:
    """Read it as its built-in base does, since a subclass may compute or load its values."""
    if isinstance(table, dict):
        return list(OrderedDict.items(table) if isinstance(table, OrderedDict) else dict.items(table))
    return list(enumerate(list.__iter__(table)))


def _refill(container: Any, content: Any) -> None:
    """Leave an unchanged container alone, since some refuse to be changed."""
    if isinstance(container, dict):
        if not _are_same([*chain(*_items(container))], [*chain(*content)]):
            container.clear()
            for key, value in content:
                container[key] = value
    elif not _are_same(container, content):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(content)


def _are_same(now: Collection[object], before: Collection[object]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _has_memory(tensor: Tensor) -> bool:
    """A sharding library may have freed a tensor's storage, and reading it would then end the process."""
    return is_dense(tensor) and tensor.untyped_storage().nbytes() >= tensor.nbytes > 0


def _put_back(array: Any, values: Any) -> None:
    if array.shape == values.shape and not bool((array == values).all()):
        array[...] = values


def _position_in(file: Any) -> int | None:
    with suppress(OSError, ValueError):
        return file.tell() if not file.writable() and file.seekable() else None
    return None


def _is_unrepeatable(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, io.IOBase):
        return not value.closed and not value.writable() and _position_in(value) is None
    return issubclass(kind, Iterator) and not _has_own_attributes(value)


def _has_own_attributes(value: object) -> bool:
    """Whether it keeps its state in a `__dict__` that only the calling thread changes."""
    kind = type(value)
    if not kind.__dictoffset__ or issubclass(kind, (ModuleType, logging.Logger, *_CONCURRENT)):
        return False
    if issubclass(kind, nn.Module | Dataset | DataLoader):
        return True
    if kind.__module__.startswith(("lightning_zero.core.", "lightning_zero.comm.")) and not issubclass(kind, Optimizer):
        return False
    return not any(issubclass(type(each), _CONCURRENT) for each in list(vars(value).values()))


def _is_users(filename: str) -> bool:
    own_folder = sys.modules[__name__.partition(".")[0]].__path__[0]
    return not filename.startswith((*_LIBRARIES, own_folder, "<frozen"))


def _names_in(code: CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))
