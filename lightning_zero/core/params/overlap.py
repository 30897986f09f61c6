"""Stages 1 and 2: lets the all-gather of the stepped weights run on behind the next forward pass.

This is Megatron's `overlap_param_gather`. Until its bucket has arrived a parameter is *pending*, and whatever reads it
waits first. Three things see to that:

- A forward pre-hook waits for a block's buckets before the block runs. In a usual step nothing else is needed.
- The class `PendingParameter` catches any other use from Python, as by a callback or a save.
- A dispatch key on its data catches the uses that bypass the class, as by TorchScript.

None of them would see a view that was taken earlier, so a bucket that has such views is waited for at once. Waiting is
not a collective: every rank has started all the gathers, and each may wait whenever it likes.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.util
import os
import sys
import threading
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from lightning_zero import _private_torch
from lightning_zero.comm.streams import Handle, on_comm_thread
from lightning_zero.core import slice_guard
from lightning_zero.core.params.wrap_policy import find_units, inspected_parameters
from lightning_zero.core.sharded_param import NEEDS_NO_VALUES, guarded_alias

Readers = Mapping[int, Sequence[int]]  # from the id of a parameter to the ids of the modules that wait for it


def find_readers(model: nn.Module) -> Readers:
    """A block waits for all of its parameters. Outside the blocks, each layer waits for its own.

    A module that contains blocks waits for nothing, since it may use its own parameters only at the very end. The
    parameters of TorchScript modules are left out, since their fused kernels read memory directly.
    """
    names = {name for name in find_units(model).names if name}
    outer = {"", *(name.rsplit(".", up)[0] for name in names for up in range(1, name.count(".") + 1))}
    readers: dict[int, list[int]] = {id(parameter): [] for parameter in model.parameters()}
    for name, module in model.named_modules():
        own = module.parameters(recurse=name in names) if name not in outer or not names else ()
        for parameter in (*own, *inspected_parameters(module)):
            readers[id(parameter)].append(id(module))
    scripted = (module for module in model.modules() if isinstance(module, torch.jit.ScriptModule))
    for parameter in (parameter for module in scripted for parameter in module.parameters()):
        readers.pop(id(parameter), None)
    return readers


class PendingParameter(nn.Parameter):
    """A parameter whose new values are still on their way."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # copies are made with `type(parameter)(data)`

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NEEDS_NO_VALUES:
            with _private_torch.without_torch_function():
                return func(*args, **(kwargs or {}))
        for each in _private_torch.flatten((args, kwargs)):
            if type(each) is PendingParameter:
                _queue.wait_for(each)
        return func(*args, **(kwargs or {}))

    def detach(self) -> Tensor:
        _queue.wait_for(self)
        # `nn.Parameter(p)` has taken this for a tensor subclass, and demands that `detach` keeps the type.
        wraps = sys._getframe(1).f_code is nn.Parameter.__new__.__code__
        return nn.Parameter(self) if wraps else self.detach()


class BucketGuard:
    """Makes the parameters of one bucket pending, and plain again.

    Args:
        data: Their `.data`.
        own_views: For each parameter, how many more views of it the caller has.
    """

    def __init__(self, parameters: list[Tensor], data: list[Tensor], own_views: list[int], readers: Readers) -> None:
        self._parameters = parameters
        self._data = data
        self._storages = [each.untyped_storage() for each in data]
        self._guarded = [guarded_alias(each, wait_for_gathers) for each in data]
        self._own_users = [4 + views for views in own_views]  # the parameter, and the three lists above
        self._has_readers = all(id(parameter) in readers for parameter in parameters)
        self.ids = {*map(id, parameters), *(reader for each in parameters for reader in readers.get(id(each), ()))}

    def sees_every_read(self) -> bool:
        """Ask before the gather starts, since that has views of its own."""
        are_plain = self._has_readers and set(map(type, self._parameters)) == {nn.Parameter}
        return are_plain and _private_torch.users_of_storages(self._storages) == self._own_users

    def engage(self) -> None:
        for parameter, guarded in zip(self._parameters, self._guarded, strict=True):
            parameter.data = guarded
            parameter.__class__ = PendingParameter

    def release(self) -> None:
        with _private_torch.hidden_from_transforms():
            for parameter, data in zip(self._parameters, self._data, strict=True):
                parameter.__class__ = nn.Parameter
                parameter.data = data
        slice_guard.resume(self._parameters)


class Gather(NamedTuple):
    """The all-gather of one bucket. Without a guard it cannot be left pending."""

    handle: Handle
    guard: BucketGuard | None


class _PendingGathers:
    """The pending gathers of all models, in the order in which they were started, and so will arrive."""

    def __init__(self) -> None:
        self._gathers: deque[tuple[Handle, BucketGuard]] = deque()
        self._last_needed: dict[int, BucketGuard] = {}  # by the id of a parameter or a module
        self._pending: set[BucketGuard] = set()
        self._hook: RemovableHandle | None = None
        self._lock = threading.RLock()

    def add(self, handle: Handle, guard: BucketGuard) -> None:
        with self._lock:
            guard.engage()
            self._gathers.append((handle, guard))
            self._pending.add(guard)
            self._last_needed.update(dict.fromkeys(guard.ids, guard))
            # A global hook leaves nothing in the model, where a copy or a pickle would keep it.
            self._hook = self._hook or register_module_forward_pre_hook(self.wait_for)

    def wait_for(self, reader: object, *_: object) -> None:
        if (guard := self._last_needed.get(id(reader))) in self._pending:
            with self._lock:
                while guard in self._pending:
                    self._gathers[0][0].wait()
                    self._release_first()

    def wait_for_all(self, errors: tuple[type[Exception], ...] = ()) -> None:
        """A gather that fails leaves its parameters pending, so that they raise again, unless it is among `errors`."""
        with self._lock:
            while self._gathers:
                with contextlib.suppress(*errors):
                    self._gathers[0][0].wait()
                self._release_first()

    def _release_first(self) -> None:
        if self._gathers:  # a finalizer may have run during the wait
            _, guard = self._gathers.popleft()
            guard.release()
            self._pending.remove(guard)
        if not self._gathers and self._hook is not None:
            self._hook.remove()
            self._hook = None
            self._last_needed = {}


_queue = _PendingGathers()


def can_overlap() -> bool:
    """Compiled code takes all its weights when it starts, and would be compiled again for a `PendingParameter`."""
    return not _private_torch.has_compiled()


def leave_pending(gathers: Iterable[Gather]) -> None:
    """Wait for the gathers that have no guard, and leave the others to whoever reads their parameters."""
    _wait_before_fork_and_exit(os.getpid())
    _private_torch.before_each_compilation(wait_for_gathers)
    for handle, guard in gathers:
        if guard is None:
            handle.wait()
        else:
            _queue.add(handle, guard)


def wait_for_gathers(*_: object) -> None:
    _queue.wait_for_all()


def finish_gathers() -> None:
    """Wait, and ignore a rank that has gone. It is for the end of a run, whose own exception must not be hidden."""
    if not on_comm_thread():  # the garbage collector may call it there
        _queue.wait_for_all(errors=(RuntimeError,))


@functools.cache
def _wait_before_fork_and_exit(process: int) -> None:
    """A forked child has no thread to finish a gather, and other ranks may still need what this one is sending."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=finish_gathers)
    multiprocessing.util.Finalize(None, finish_gathers, exitpriority=0)  # `atexit` does not run in forked ranks
