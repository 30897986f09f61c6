"""Lets a compiled block of split layers be one graph.

A graph cannot hold the checks of a layer's first call (`checks.py`, `trial.py`), nor the forks of `rng.py`. So a
compiled block runs uncompiled for one *pass*, which is a step or an outermost forward pass. That runs the checks, and
shows whether the block draws random numbers. If it draws none, its layers use `traced.py` from then on. In any other
compiled code, split layers run outside the graph.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.comm.sync.consensus import is_fake_backend, same_everywhere
from lightning_zero.core import slice_guard
from lightning_zero.errors import SetupError
from lightning_zero.parallel.tensor import traced
from lightning_zero.parallel.tensor.layers import Mode, Region, SplitForward
from lightning_zero.parallel.tensor.rng import Level, generator_of, is_forked
from lightning_zero.parallel.tensor.trial import count_foreign_hooks


@dataclass
class _Pass:
    """The numbers of the autograd nodes that were created from the start of one pass to the start of the next."""

    start: int
    stop: float = math.inf

    def is_running(self) -> bool:
        """Whether this pass is under way, or activation checkpointing is repeating a part of it."""
        node = _private_torch.running_node()
        return self.stop == math.inf if node is None else self.start <= _private_torch.node_number(node) < self.stop


@dataclass
class _Verdict:
    """What a block's uncompiled pass has shown."""

    eager_pass: _Pass
    is_traceable: bool = True
    calls: int = 0  # with traced layers


class CompiledBlocks:
    """Finds a model's compiled blocks before each pass, since the user may compile them at any time.

    `containers` are the modules that hold split layers. `synced` are those that synchronize the peers when called,
    which no graph can hold.
    """

    def __init__(self, region: Region, containers: list[nn.Module], synced: list[nn.Module]) -> None:
        self.current = _Pass(0)
        self._region = weakref.ref(region)
        self._containers = weakref.WeakSet(containers)
        self._synced = weakref.WeakSet(synced)
        _models[region] = self

    def begin_pass(self) -> None:
        self.current.stop = number = _private_torch.node_number()
        self.current = _Pass(number)
        for container in self._containers:
            for module in (container, *container.children()):
                name = _private_torch.compiled_attribute(module)
                if name is not None and getattr(vars(module).get(name), "blocks", None) is not self:
                    self._wrap(module, name)

    def _wrap(self, module: nn.Module, name: str) -> None:
        block = _private_torch.uncompiled(module)
        region = self._region()
        layer = next((each for each in map(_split_forward, block.modules()) if each and each.region is region), None)
        if layer is not None and not any(each in self._synced for each in block.modules()):
            call = getattr(module, name)
            original = call.compiled if isinstance(call, _CompiledCall) else call  # from an earlier `fit`
            vars(module)[name] = _CompiledCall(self, block, layer, original)
            _private_torch.expect_compilation()


_models: weakref.WeakKeyDictionary[Region, CompiledBlocks] = weakref.WeakKeyDictionary()


@torch.compiler.disable
def begin_pass() -> None:
    if not _private_torch.in_backward():
        for blocks in list(_models.values()):
            blocks.begin_pass()


class _CompiledCall:
    """Replaces the compiled function of a block, and chooses how its split layers run. `layer` is any one of them."""

    def __init__(
        self, blocks: CompiledBlocks, block: nn.Module, layer: SplitForward, compiled: Callable[..., Any]
    ) -> None:
        self.blocks = blocks
        self.compiled = compiled
        self._block = block
        self._layer = layer
        self._region = layer.region
        self._switches = [(module, name) for module in block.modules() for name in _switches_of(module)]
        self._verdicts: dict[tuple[bool, ...], _Verdict] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._region.mode is not Mode.EAGER or not self._is_split():
            return self.compiled(*args, **kwargs)
        slice_guard.stop()
        key = (torch.is_grad_enabled(), *(bool(getattr(module, name)) for module, name in self._switches))
        is_new = key not in self._verdicts
        verdict = self._verdicts.setdefault(key, _Verdict(self.blocks.current))
        if is_new or verdict.eager_pass.is_running():
            return self._observe(verdict, args, kwargs)
        return self._trace(verdict, args, kwargs) if verdict.is_traceable else self.compiled(*args, **kwargs)

    def _is_split(self) -> bool:
        """It is not inside `gathered`, nor after `fit`."""
        return _split_forward(self._layer.layer) is self._layer

    def _observe(self, verdict: _Verdict, args: Any, kwargs: Any) -> Any:
        generator = generator_of(self._region.axis.device)
        state = generator.get_state()
        with self._region.running(Mode.OBSERVED), torch.compiler.set_stance("force_eager"):
            result = self.compiled(*args, **kwargs)
        is_fit = not (self._has_drawn(state) or is_forked(generator, Level.REGION))  # the region may reach beyond it
        hooks = list(map(count_foreign_hooks, self._block.modules()))  # one may break the graph on its rank alone
        verdict.is_traceable &= self._is_same_on_peers((is_fit, hooks)) and is_fit
        return result

    def _trace(self, verdict: _Verdict, args: Any, kwargs: Any) -> Any:
        state = generator_of(self._region.axis.device).get_state()
        first_node = _private_torch.node_number()
        try:
            with self._region.running(Mode.TRACED):
                result = self.compiled(*args, **kwargs)
        finally:
            traced.forget_copy()
        if self._has_drawn(state):
            raise RuntimeError(
                f"This compiled {type(self._block).__name__} drew random numbers, though it drew none in its first "
                "pass. It is one graph, in which tensor-parallel ranks cannot draw different ones. Keep the rate in "
                "an `nn.Dropout` or in an attribute with `drop` in its name, or leave the block uncompiled."
            )
        verdict.calls += 1
        # Layers share an all-reduce only within one graph, so peers with other graphs would mix up their gradients.
        # Comparing blocks the host, so it is done in calls 1, 2, 4, 8...
        if verdict.calls.bit_count() == 1 and not self._is_same_on_peers(_count_graphs(result, first_node)):
            raise SetupError(
                f"`torch.compile` has cut {type(self._block).__name__} into different graphs on the ranks that split "
                "its layers. Move code that only some ranks run, such as logging, out of the compiled block."
            )
        return result

    def _has_drawn(self, state: Tensor) -> bool:
        """Outside training nothing forks, so a graph draws the right numbers."""
        with _private_torch.hidden_from_transforms():
            is_same = torch.equal(state, generator_of(self._region.axis.device).get_state())
        return not is_same and any(module.training for module in self._block.modules())

    def _is_same_on_peers(self, value: object) -> bool:
        axis = self._region.axis
        with _private_torch.hidden_from_transforms():
            return is_fake_backend() or same_everywhere(value, axis.device, axis.group)


def _split_forward(module: nn.Module) -> SplitForward | None:
    owner = getattr(vars(module).get("forward"), "__self__", None)
    return owner if isinstance(owner, SplitForward) else None


def _switches_of(module: nn.Module) -> list[str]:
    """Name the attributes that may turn dropout on."""
    numbers = (name for name, value in vars(module).items() if isinstance(value, int | float))
    return [name for name in numbers if name in ("training", "p") or "drop" in name]


def _count_graphs(result: Any, first_node: int) -> int:
    """Count the compiled graphs and the copies that the backward pass of a block's result will run."""
    pending = [each.grad_fn for each in _private_torch.flatten(result) if isinstance(each, Tensor)]
    seen: set[Any] = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and _private_torch.node_number(node) >= first_node:
            seen.add(node)
            pending += (child for child, _ in node.next_functions)
    return sum(hasattr(node, "opens_region") or node.name().startswith("Compiled") for node in seen)
