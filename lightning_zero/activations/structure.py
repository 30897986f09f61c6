"""Copies the containers and plain objects around tensors, so that later changes to them do not show in the copy."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import cache
from types import NoneType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

ATOMS = frozenset([NoneType, bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size])
_DEEPEST = 12


class Placeholder:
    """The base of the objects that stand in a copied structure for its tensors."""


class _Kind(Enum):
    """How the instances of a class are copied."""

    SHARED = auto()
    LEAF = auto()
    TUPLE = auto()
    SEQUENCE = auto()
    SET = auto()
    MAPPING = auto()
    GENERATOR = auto()
    RECORD = auto()  # an object that exists to hold data
    OBJECT = auto()  # any other object whose whole state is its `__dict__`


class StructureCopy:
    """One copy, in which `leaf` replaces each tensor and each placeholder. What was shared stays shared.

    Other objects than containers, dataclasses and caches are copied only if they hold a tensor or a list themselves,
    and are not inside another such object. That leaves out the likes of a Trainer's loops. Nor are those in `shared`.

    Attributes:
        records: Each copied object, with its copy.
    """

    def __init__(self, leaf: Callable[[Any], Any], shared: Iterable[Any] = ()) -> None:
        self.records: list[tuple[Any, Any]] = []
        self._leaf = leaf
        self._copies: dict[int, Any] = {id(each): each for each in shared}
        self._originals: list[Any] = []  # keeps the keys of `_copies` unique
        self._is_inside_object = False

    def of(self, value: Any, depth: int = 0) -> Any:
        if type(value) in ATOMS or (kind := _kind_of(type(value))) is _Kind.SHARED:  # type: ignore[arg-type]
            return value
        if id(value) not in self._copies:
            if depth > _DEEPEST and kind is not _Kind.LEAF:
                return value
            self._originals.append(value)
            self._copies[id(value)] = self._copy(value, kind, depth + 1)
        return self._copies[id(value)]

    def _copy(self, value: Any, kind: _Kind, depth: int) -> Any:
        match kind:
            case _Kind.LEAF:
                return self._leaf(value)
            case _Kind.GENERATOR:
                return torch.Generator(value.device).set_state(value.get_state())
            case _Kind.SET:
                return set(value)
            case _Kind.TUPLE:
                return tuple.__new__(type(value), [self.of(item, depth) for item in value])
            case _Kind.SEQUENCE | _Kind.MAPPING:
                result = self._copies[id(value)] = copy.copy(value)
                for key, item in value.items() if kind is _Kind.MAPPING else enumerate(value):
                    if (new := self.of(item, depth)) is not item:
                        result[key] = new
                return result
            case _Kind.OBJECT if self._is_inside_object or not any(map(_is_state, vars(value).values())):
                return value
        return self._copy_object(value, kind, depth)

    def _copy_object(self, value: Any, kind: _Kind, depth: int) -> Any:
        result = self._copies[id(value)] = (
            SimpleNamespace() if type(value) is SimpleNamespace else object.__new__(type(value))
        )
        was_inside = self._is_inside_object
        self._is_inside_object |= kind is _Kind.OBJECT
        vars(result).update({name: self.of(item, depth) for name, item in vars(value).items()})
        self._is_inside_object = was_inside
        self.records.append((value, result))
        return result


def _is_state(value: object) -> bool:
    return isinstance(value, Tensor | Placeholder | list | dict)


@cache
def _kind_of(cls: type) -> _Kind:
    if issubclass(cls, Tensor | Placeholder):
        return _Kind.LEAF
    if cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return _Kind.TUPLE
    for bases, kind in ((list | deque, _Kind.SEQUENCE), (dict, _Kind.MAPPING), (torch.Generator, _Kind.GENERATOR)):
        if issubclass(cls, bases):
            return kind
    if cls in (set, SimpleNamespace):
        return _Kind.SET if cls is set else _Kind.RECORD
    names = [base.__name__ for base in cls.__mro__]
    is_plain = cls.__new__ is object.__new__ and cls.__dictoffset__ and not hasattr(cls, "__del__")
    has_more = any(vars(base).get("__slots__") or "__call__" in vars(base) for base in cls.__mro__)
    # Configurations are large and constant, and our own objects know when a call is a recomputation.
    if not is_plain or has_more or names[0].endswith("Config") or cls.__module__.startswith("lightning_zero."):
        return _Kind.SHARED
    return _Kind.RECORD if dataclasses.is_dataclass(cls) or any("Cache" in name for name in names) else _Kind.OBJECT
