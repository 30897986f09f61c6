"""Activation checkpointing of an unchanged module.

As in torch's non-reentrant checkpoint, a block runs once with its usual graph, whose saved tensors are dropped. The
first of them that the backward pass asks for makes the block run again, which brings all of them back. Unlike there,
that second run leaves no trace (`snapshot.py`, `observers.py`), and the tensors are dropped only when the call has
ended, so a call that turns out not to be repeatable can keep them.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from lightning_zero import _private_torch
from lightning_zero.activations._private_torch import (
    POST_HOOKS,
    PRE_HOOKS,
    backward_retains_graph,
    hook_table,
    without_innermost_hooks,
)
from lightning_zero.activations.context import Modes, RandomState
from lightning_zero.activations.observers import HookWatch, is_ours
from lightning_zero.activations.saved import PLAIN, Hooks, enclosing_hooks, version_of
from lightning_zero.activations.snapshot import ChangedInPlaceError, Snapshot, Writes
from lightning_zero.core.heap import HeapTrimmer
from lightning_zero.core.params.saved_weights import changed_in_place, checkpoint_hook, is_checkpointing
from lightning_zero.core.params.wrap_policy import UnitChoice, find_blocks, find_named
from lightning_zero.core.patch import ForwardPatch, has_forward
from lightning_zero.errors import SetupError

_WAY_OUT = "Or name other modules in `activation_checkpointing`."


def plan_checkpointing(model: nn.Module, choice: UnitChoice | bool, device: torch.device) -> list[CheckpointedForward]:
    """Choose the modules to checkpoint, without changing them."""
    names = {module: name for name, module in model.named_modules()}
    found = find_blocks(model) if isinstance(choice, bool) else find_named(model, choice, "activation_checkpointing")
    blocks = dict.fromkeys(map(_private_torch.uncompiled, found))
    if isinstance(choice, bool):
        blocks = {block: None for block in blocks if _obstacle(block, model) is None}
    for block in blocks:
        if (obstacle := _obstacle(block, model)) is not None:
            raise SetupError(f"`activation_checkpointing` names `{names[block] or type(block).__name__}`, {obstacle}")
    if not blocks:
        warnings.warn(
            f"`activation_checkpointing=True` found no blocks in {type(model).__name__}, so nothing is recomputed. A "
            "block is a module of several layers in an `nn.ModuleList` or `nn.Sequential`. Name the modules instead, "
            "as in `activation_checkpointing=[MyBlock]`.",
            stacklevel=2,
        )
    loggers = [module for module in names if hasattr(type(module), "log") and hasattr(type(module), "log_dict")]
    heap = HeapTrimmer() if device.type == "cpu" else None
    return [CheckpointedForward(block, names[block], loggers, device, heap) for block in blocks]


def _obstacle(block: nn.Module, model: nn.Module) -> str | None:
    if block is model:
        return "which is the whole model. Recomputing all at once saves no memory. Name its blocks."
    if isinstance(block, torch.jit.ScriptModule):
        return "which is TorchScript. Name a Python module around it."
    return None if has_forward(block) else 'which has no `forward`. Name its members, as in "blocks.*".'


class CheckpointedForward(ForwardPatch):
    """The `forward` of a checkpointed block.

    Args:
        loggers: The LightningModules, whose `log` must not run twice.
        heap: On a CPU, it returns the memory of dropped activations, between which the graph's nodes stay behind.
    """

    def __init__(
        self, module: nn.Module, name: str, loggers: Sequence[nn.Module], device: torch.device, heap: HeapTrimmer | None
    ) -> None:
        super().__init__(module)
        self.name = name
        self.loggers = loggers
        self.device = device
        self.writes = Writes()
        self._heap = heap
        self._has_buffers = next(module.buffers(), None) is not None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        checkpoints_itself = module.training and getattr(module, "gradient_checkpointing", False) is True
        if checkpoints_itself or not (self.is_applied and torch.is_grad_enabled()):
            return self.call_original(args, kwargs)
        if torch.compiler.is_compiling() and not self._has_buffers:  # some backends would update those twice
            return checkpoint(self._in_graph, args, kwargs, use_reentrant=False)
        return self._outside_graph(args, kwargs)

    def _in_graph(self, args: Any, kwargs: Any) -> Any:
        """The compiler recomputes only what has no side effects. For any other block, it runs this uncompiled."""
        if torch.compiler.is_compiling():
            return self.call_original(args, kwargs)
        with without_innermost_hooks():  # those of torch's checkpoint, which is left with nothing to recompute
            return self._outside_graph(args, kwargs)

    @torch.compiler.disable
    def _outside_graph(self, args: Any, kwargs: Any) -> Any:
        is_recomputed_anyway = _private_torch.in_backward() or is_checkpointing()
        if is_recomputed_anyway or self.writes.parameters or not _private_torch.saved_tensor_hooks_allowed():
            return self.call_original(args, kwargs)
        result = _Call(self, args, kwargs).run(args, kwargs)
        self.trim_heap()
        if self.writes.parameters:
            warnings.warn(
                f"A {type(self.module).__name__} changes its own parameters in its forward pass, which therefore "
                "cannot be repeated. `activation_checkpointing` leaves it out.",
                stacklevel=1,
            )
        return result

    def trim_heap(self) -> None:
        if self._heap is not None:
            self._heap.trim_if_wasteful()


class _Slot:
    """What autograd holds in place of one saved tensor.

    Attributes:
        tensor: Its value, during the call and after a recomputation.
        kept: The enclosing hooks and what they have packed, if the tensor is not to be recomputed.
    """

    __slots__ = ("__weakref__", "call", "kept", "tensor", "version")

    def __init__(self, call: _Call, tensor: Tensor) -> None:
        self.call: _Call | None = call
        self.kept: tuple[Hooks, Any] | None = None
        self.fill(tensor)

    def fill(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor
        self.version = version_of(tensor)

    def keep(self, hooks: Hooks) -> None:
        assert self.tensor is not None
        if version_of(self.tensor) == self.version:
            self.kept = hooks, hooks.pack(self.tensor)
        else:  # so that the backward pass raises, if it needs the tensor
            self.kept = PLAIN, (self.tensor.detach(), self.version)
        self.tensor = self.call = None

    def take(self) -> Tensor:
        if self.kept is not None:
            hooks, packed = self.kept
            return hooks.unpack(packed)
        assert self.call is not None
        if self.tensor is None:
            self.call.recompute()
        tensor = self.tensor
        assert tensor is not None
        if version_of(tensor) != self.version:
            raise changed_in_place(tensor.shape, version_of(tensor), self.version)
        if self.call.has_ended and backward_retains_graph():  # otherwise the slot goes when its node has run
            self.tensor = None
        return tensor


class _Saved(NamedTuple):
    """One tensor that a call has saved. The slot is gone once no backward pass can need it."""

    slot: weakref.ref[_Slot]
    form: tuple[Any, ...]


class _RecomputationDone(Exception):
    """Ends a recomputation at its last saved tensor. The rest of the block, often a large product, is not needed."""


class _Call:
    """One call of a checkpointed block."""

    def __init__(self, block: CheckpointedForward, args: Any, kwargs: Any) -> None:
        self.has_ended = False
        self._block = block
        self._snapshot = Snapshot(block.module, args, kwargs, block.writes)
        self._random_state = RandomState(block.device)
        self._modes = Modes(block.device)
        self._saved: list[_Saved] = []

    def run(self, args: Any, kwargs: Any) -> Any:
        @checkpoint_hook
        def pack(tensor: Tensor) -> _Slot:
            slot = _Slot(self, tensor)
            self._saved.append(_Saved(weakref.ref(slot), _form_of(tensor)))
            return slot

        hooks = enclosing_hooks()
        watch = HookWatch(list(self._snapshot.attributes), self._saved, self._block.device)
        try:
            with saved_tensors_hooks(_weakly(pack), _Slot.take), watch.watching():
                result = self._block.call_original(args, kwargs)
            if self._saved and self._snapshot.seal(hooks):
                self._leave_out_observers(watch, hooks)
            else:
                self._keep(range(len(self._saved)), hooks)
            return result
        finally:
            self.has_ended = True
            for saved in self._saved:
                if (slot := saved.slot()) is not None:
                    slot.tensor = None

    def _leave_out_observers(self, watch: HookWatch, hooks: Hooks) -> None:
        observers = watch.observers()
        for hook in observers:
            del self._snapshot.attributes[hook.module][hook.table][hook.key]
        if places := {place for hook in observers for place in hook.saved}:
            self._keep(sorted(places), hooks)
            self._saved = [saved for place, saved in enumerate(self._saved) if place not in places]

    def _keep(self, places: Sequence[int], hooks: Hooks) -> None:
        for place in places:
            if (slot := self._saved[place].slot()) is not None:
                slot.keep(hooks)

    @torch.compiler.disable
    def recompute(self) -> None:
        """Run the block again, and fill the slots that are still in use."""
        block = self._block
        block.trim_heap()
        pending = self._saved[::-1]

        @checkpoint_hook
        def pack(tensor: Tensor) -> Tensor:
            if pending:
                saved = pending.pop()
                if _form_of(tensor) != saved.form:
                    raise RuntimeError(self._differs(f"saved {_form_of(tensor)} in place of {saved.form}"))
                tensor = tensor.detach()
                if (slot := saved.slot()) is not None:
                    slot.fill(tensor)
            if not pending:
                raise _RecomputationDone
            return tensor

        try:
            with (
                self._modes.restored(),
                self._snapshot.restored() as (args, kwargs),
                self._random_state.restored(),
                _without_logging(block.loggers),
                _with_parameters(block.module),
                suppress(_RecomputationDone),
                saved_tensors_hooks(pack, lambda tensor: tensor),
            ):
                block.call_original(args, kwargs)
        except ChangedInPlaceError as error:
            raise RuntimeError(
                f"Activation checkpointing cannot recompute `{block.name}`: {error}. Make that change after the "
                f"backward pass, or to a copy. {_WAY_OUT}"
            ) from None
        except Exception as error:
            error.add_note(f"This happened while `activation_checkpointing` recomputed `{block.name}`.")
            raise
        if pending:
            raise RuntimeError(self._differs(f"saved {len(pending)} fewer tensors"))

    def _differs(self, how: str) -> str:
        return (
            f"`{self._block.name}` computed something else when it ran again for the backward pass: it {how}. It "
            f"depends on state outside its arguments and attributes, which has changed. Pass that state in. {_WAY_OUT}"
        )


def _form_of(tensor: Tensor) -> tuple[Any, ...]:
    with _private_torch.without_torch_function():
        return tensor.dtype, () if tensor.is_nested else tuple(tensor.shape)


def _weakly(pack: Any) -> Any:
    """Autograd keeps the pack hook with each saved tensor. One that is kept must not hold the snapshot that way."""
    proxy = weakref.proxy(pack)
    return checkpoint_hook(lambda tensor: proxy(tensor))


@contextmanager
def _with_parameters(block: nn.Module) -> Iterator[None]:
    """Run our own hooks of the block, which at stage 3 unshard its parameters."""
    with ExitStack() as afterwards:
        for hook in filter(is_ours, reversed(hook_table(block, POST_HOOKS).values())):
            afterwards.callback(hook, block, (), None)
        for hook in filter(is_ours, hook_table(block, PRE_HOOKS).values()):
            hook(block, ())
        yield


@contextmanager
def _without_logging(loggers: Sequence[nn.Module]) -> Iterator[None]:
    silenced = [vars(module) for module in loggers if "log" not in vars(module)]
    for attributes in silenced:
        attributes["log"] = lambda *_, **__: None
    try:
        yield
    finally:
        for attributes in silenced:
            del attributes["log"]
