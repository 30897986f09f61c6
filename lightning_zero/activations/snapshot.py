"""Keeps a block's arguments and its modules' attributes as they were before a call.

A recomputation runs on copies of them. It therefore computes what the call did, and its own changes, such as those to
BatchNorm's statistics or to a key-value cache, are thrown away.

Containers are always copied. The values of a tensor are copied only if they may be overwritten: until a block's first
recomputation, for a small buffer, and where an earlier call has shown that they are.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.activations._private_torch import BUFFERS, FORWARD_TABLES, MODULE_INTERNALS, PARAMETERS, class_of
from lightning_zero.activations.saved import PLAIN, Hooks, VersionWatch, copy_with_strides, is_dense, version_of
from lightning_zero.activations.structure import ATOMS, Placeholder, StructureCopy
from lightning_zero.core.patch import class_names

_SMALL_BYTES = 2**18  # torch does not count every write: BatchNorm's kernels and writes to `.data` go unnoticed

Position = tuple[bool, int]  # whether a tensor is among the arguments, and its place in order


@dataclass
class Writes:
    """What the calls of one block have shown to be overwritten in place, during a call or before its backward pass."""

    has_run: bool = False
    has_recomputed: bool = False
    tensors: set[Position] = field(default_factory=set)
    parameters: bool = False


class ChangedInPlaceError(RuntimeError):
    """A recomputation lacks values that the call had."""


class _Before(NamedTuple):
    """A tensor just before the call."""

    position: Position
    version: int
    copy: Tensor | None


class _ParameterState(NamedTuple):
    """A parameter just before the call. It is copied only to see whether a block's first call writes to it."""

    parameter: Tensor
    version: int
    requires_grad: bool
    copy: Tensor | None


class _SavedTensor(Placeholder):
    """A tensor of the snapshot, or its copy, while it waits for the recomputation."""

    def __init__(self, tensor: Tensor, before: _Before, hooks: Hooks, writes: Writes) -> None:
        self._position = before.position
        self._is_copy = before.copy is not None
        self._requires_grad = tensor.requires_grad
        self._watch = VersionWatch(tensor)
        self._packed = hooks.pack(tensor if before.copy is None else before.copy)
        self._unpack = hooks.unpack
        self._writes = writes

    def restore(self) -> Tensor:
        if self._watch.has_changed:
            self._writes.tensors.add(self._position)
            if not self._is_copy:
                what = "an input" if self._position[0] else "a buffer"
                raise ChangedInPlaceError(f"{what} has been modified by an inplace operation since its forward pass")
        tensor = self._unpack(self._packed).detach().requires_grad_(self._requires_grad)
        return copy_with_strides(tensor) if self._is_copy else tensor


class Snapshot:
    """Take it just before a call, and `seal` it just after.

    Attributes:
        attributes: For each module of the block, a shallow copy of its `__dict__` and of torch's tables in it.
    """

    def __init__(self, block: nn.Module, args: Any, kwargs: Any, writes: Writes) -> None:
        self._writes = writes
        self._is_first = not writes.has_run
        self._before: dict[int, _Before] = {}
        self._tensors: list[Tensor] = []  # keeps the keys of `_before` unique
        self.attributes = {module: _attributes_of(module) for module in block.modules()}
        self._parameters = self._note_parameters()
        self._constant: list[Any] = []  # parts of the state that need no more copies
        self._in_arguments = True
        copier = StructureCopy(self._note_tensor)
        arguments = copier.of((args, kwargs))
        self._in_arguments = False
        self._first_attribute = len(self._before)
        self._state = arguments, copier.of([_mutable_among(each) for each in self.attributes.values()])
        self._records = copier.records

    def _note_tensor(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            is_argument = self._in_arguments
            position = is_argument, len(self._before) - (0 if is_argument else self._first_attribute)
            is_known = self._writes.has_recomputed and position not in self._writes.tensors
            copies = not is_known or (not is_argument and _is_small(tensor))
            copy = copy_with_strides(tensor.detach()) if copies else None
            self._before[id(tensor)] = _Before(position, version_of(tensor), copy)
            self._tensors.append(tensor)
        return tensor

    def _note_parameters(self) -> list[_ParameterState]:
        found = (p for each in self.attributes.values() for p in each[PARAMETERS].values() if p is not None)
        with _private_torch.without_torch_function():
            return [
                _ParameterState(p, version_of(p), p.requires_grad, p.data.clone() if copies else None)
                for p in found
                for copies in [self._is_first and is_dense(p)]
            ]

    def seal(self, hooks: Hooks) -> bool:
        """Hand the arguments to these hooks. Return False if the call has overwritten values that have no copy."""
        is_complete = self._find_writes()
        self._writes.has_run = True
        if is_complete:
            for original, copy in self._records:
                if "Cache" in class_names(original) and isinstance(vars(original).get("layers"), list):
                    self._drop_other_layers(original.layers, copy.layers)
            self._state = StructureCopy(lambda each: self._save(each, hooks), self._constant).of(self._state)
        self._parameters = (
            [each._replace(copy=None) for each in self._parameters] if self._is_first else self._parameters
        )
        self._before = {}
        self._tensors = []
        self._records = []
        return is_complete

    def _find_writes(self) -> bool:
        """Values are compared only on the first call, since that makes the host wait for the device."""
        is_complete = True
        for tensor in self._tensors:
            position, version, copy = self._before[id(tensor)]
            compares = self._is_first and not position[0]
            if version_of(tensor) != version or (compares and _differs(tensor, copy)):
                self._writes.tensors.add(position)
                is_complete &= copy is not None
        for parameter, version, _, copy in self._parameters:
            self._writes.parameters |= version_of(parameter) != version or _differs(parameter, copy)
        return is_complete and not self._writes.parameters

    def _drop_other_layers(self, layers: list[Any], copies: list[Any]) -> None:
        """A block that fills its layer of a Hugging Face cache need not keep the keys and values of the others.

        They become meta tensors, so that a block that does read them raises.
        """
        unchanged = [copy for layer, copy in zip(layers, copies, strict=False) if self._is_unchanged(layer, copy)]
        for copy in unchanged if len(unchanged) < len(layers) else ():
            state = vars(copy)
            dropped = {
                name: torch.empty_like(each, device="meta") for name, each in state.items() if _is_activation(each)
            }
            state.update(dropped)
            if all(name in dropped or type(each) in ATOMS for name, each in state.items()):
                self._constant.append(copy)

    def _is_unchanged(self, layer: Any, copy: Any) -> bool:
        return copy is not layer and all(
            version_of(each) == self._before[id(each)].version and vars(copy).get(name) is each
            if id(each) in self._before
            else not _is_activation(each)
            for name, each in vars(layer).items()
        )

    def _save(self, tensor: Any, hooks: Hooks) -> Any:
        if (before := self._before.get(id(tensor))) is None:
            return tensor
        is_argument, number = before.position
        # A mask that all blocks share would otherwise be kept once for each of them.
        is_constant = not (tensor.requires_grad or _is_small(tensor) or before.position in self._writes.tensors)
        if is_argument and number and is_constant:
            before = before._replace(copy=None)
        return _SavedTensor(tensor, before, hooks if is_argument else PLAIN, self._writes)

    @contextmanager
    def restored(self) -> Iterator[tuple[Any, Any]]:
        """Give the modules copies of their earlier attributes, and yield copies of the arguments."""
        with _private_torch.without_torch_function():
            if any(version_of(each.parameter) != each.version for each in self._parameters):
                raise ChangedInPlaceError(
                    "a parameter has been modified by an inplace operation since its forward pass"
                )
            toggled = [each for each in self._parameters if each.parameter.requires_grad != each.requires_grad]
        arguments, mutables = StructureCopy(_restore, self._constant).of(self._state)
        self._writes.has_recomputed = True
        current = [vars(module) for module in self.attributes]
        try:
            for each in toggled:
                each.parameter.requires_grad_(each.requires_grad)
            for (module, attributes), mutable in zip(self.attributes.items(), mutables, strict=True):
                object.__setattr__(module, "__dict__", attributes | mutable)
            yield arguments
        finally:
            for module, attributes in zip(self.attributes, current, strict=True):
                object.__setattr__(module, "__dict__", attributes)
            for each in toggled:
                each.parameter.requires_grad_(not each.requires_grad)


def _attributes_of(module: nn.Module) -> dict[str, Any]:
    attributes = vars(module).copy()
    if not isinstance(module, torch.jit.ScriptModule):  # its tables are views of a C++ object
        attributes.update({name: attributes[name].copy() for name in FORWARD_TABLES})
    return attributes


def _mutable_among(attributes: dict[str, Any]) -> dict[str, Any]:
    """Move the attributes that may hold tensors, or be changed in place, out of `attributes`."""
    names = [name for name in attributes.keys() - MODULE_INTERNALS if type(attributes[name]) not in ATOMS]
    return {name: attributes.pop(name) for name in (BUFFERS, *sorted(names))}


def _restore(leaf: Any) -> Tensor:
    return leaf if isinstance(leaf, Tensor) else leaf.restore()


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() <= _SMALL_BYTES


def _is_activation(value: Any) -> bool:
    return class_of(value) is Tensor and value.is_floating_point()


def _differs(tensor: Tensor, copy: Tensor | None) -> bool:
    if copy is None or not is_dense(tensor):
        return False
    old, new = (each.detach().contiguous().view(-1).view(torch.uint8) for each in (copy, tensor))  # NaN equals itself
    return not torch.equal(old, new)
