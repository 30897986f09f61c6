"""The autograd hooks that tell when a backward pass begins, when each gradient is ready, and when the pass ends."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lightning_zero import _private_torch


class BackwardPass:
    """Receives the events of one backward pass through one model. This base class reduces nothing."""

    def mark_ready(self, key: int) -> None:
        """A gradient has been added to this parameter's `grad`."""

    def before_exchange(self) -> None:
        """A layer is about to wait for other ranks."""

    def has_unreduced_buckets(self) -> bool:
        """Whether other ranks may be waiting for a reduction that this rank has not started."""
        return False

    def flush(self) -> None:
        """No more gradients will come."""

    def finish(self) -> None:
        """The outermost pass has ended."""

    def abort(self) -> None:
        """An exception ended the pass."""


_watchers: weakref.WeakKeyDictionary[BackwardWatcher, None] = weakref.WeakKeyDictionary()  # oldest first


def running_passes() -> list[BackwardPass]:
    """Return the running pass of each model. One `backward()` may run through several sharded models."""
    return [watcher._pass for watcher in _watchers if watcher._pass is not None and watcher._ending() is not None]


def notify_of_exchange(parameter: Tensor) -> None:
    """Tell the running backward pass of this parameter's model that its layer is about to start a collective."""
    if _private_torch.in_backward():
        for watcher in [watcher for watcher in _watchers if id(parameter) in watcher._watched]:
            watcher.enter().before_exchange()


class BackwardWatcher:
    """Hooks one model's parameters, and creates a `BackwardPass` with `begin` for each pass that reaches them."""

    def __init__(self, begin: Callable[[], BackwardPass]) -> None:
        self._begin = begin
        self._pass: BackwardPass | None = None
        self._ending: Callable[[], object] = lambda: None  # weak: autograd drops its callbacks when a pass fails
        self._hooks: dict[int, tuple[Any, Any]] = {}
        self._watched: set[int] = set()
        _watchers[self] = None

    def watch(self, key: int, parameter: Tensor) -> None:
        """Hook the node that accumulates this gradient, as DDP does, so that users' own hooks run before ours.

        Holding the node also keeps every accumulation on one CUDA stream, and spares each forward pass a new one.
        """
        with _private_torch.without_torch_function(), _private_torch.without_interception():
            wanted = parameter.requires_grad
            node = get_gradient_edge(parameter.requires_grad_()).node
            parameter.requires_grad_(wanted)
        self._watched.add(id(parameter))
        if key in self._hooks:
            self._hooks[key][1].remove()
        this = weakref.ref(self)  # the garbage collector cannot see a cycle through an autograd node

        def hook(*_: object) -> None:
            if (watcher := this()) is not None:
                watcher.enter().mark_ready(key)

        self._hooks[key] = node, node.register_hook(hook)

    def enter(self) -> BackwardPass:
        """Return the running pass, and begin one if there is none. Call it only from within backward."""
        if self._pass is None or self._ending() is None:
            self.settle()
            self._pass = self._begin()
            self._await_end()
        return self._pass

    def reached(self) -> list[int]:
        """Return the keys of the parameters that the innermost running backward pass leads to."""
        return [key for key, (node, _) in self._hooks.items() if _private_torch.will_execute(node)]

    def settle(self) -> None:
        """Clean up after a pass that an exception ended."""
        if self._pass is not None and self._ending() is None:
            failed = self._pass
            self._pass = None
            failed.abort()

    def close(self) -> None:
        for _, handle in self._hooks.values():
            handle.remove()
        self._hooks = {}
        self._watched = set()
        self._pass = None

    def _await_end(self) -> None:
        ending = self._end  # a new object, which only autograd holds
        self._ending = weakref.ref(ending)
        _private_torch.call_after_backward(ending)

    def _end(self) -> None:
        outer = _private_torch.running_node()
        if outer is None:
            finished = self._pass
            self._pass = None
            if finished is not None:
                finished.finish()
            return

        # Reentrant checkpointing runs a backward pass inside a node of another: wait for that one.
        def resume(*_: object) -> None:
            handle.remove()
            self._await_end()

        self._ending = weakref.ref(resume)
        handle = outer.register_hook(resume)
