"""Tries a user's plan on real input: a block must compute the same on split activations as on replicated ones."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.comm.sync.consensus import is_fake_backend, on_any_rank
from lightning_zero.errors import SetupError
from lightning_zero.parallel.tensor.layers import Mode, Probe, Region, probe
from lightning_zero.parallel.tensor.rng import generator_of

FullSizes = dict[nn.Module, dict[str, int]]  # the attributes that were divided, as they were before

_ATTEMPTS = 3  # a model summary's hooks may prevent a trial on the first call
_TOLERANCE = 0.05  # relative to the norm: above the rounding of 16 bits, and far below the error of a wrong split


class TrialForward:
    """Wraps a block's `forward`, and on its first suitable call compares a replicated run with a split one.

    Both extra runs are in evaluation mode, and the block's state and the random state are restored after them.
    """

    def __init__(self, block: nn.Module, name: str, region: Region, full_sizes: FullSizes) -> None:
        self._block = block
        self._name = name
        self._region = region
        self._axis = region.axis
        self._full_sizes = full_sizes
        self._attempts = _ATTEMPTS
        self._is_observed = False
        self.__wrapped__: Callable[..., Any] = block.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._attempts and not (self._region.mode is Mode.TRACED and self._is_observed):
            self._outside_graph(args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    @torch.compiler.disable
    def _outside_graph(self, args: Any, kwargs: Any) -> None:
        self._is_observed |= self._region.mode is Mode.OBSERVED
        with self._region.running(Mode.EAGER):  # a traced layer ignores the probe
            self._attempt(args, kwargs)
        block = self._block
        wraps_own = getattr(self.__wrapped__, "__func__", None) is type(block).forward
        if self._is_observed and not self._attempts and wraps_own and vars(block).get("forward") is self:
            del vars(block)["forward"]  # so that a compiled block shares its graph with the others of its kind

    def _attempt(self, args: Any, kwargs: Any) -> None:
        if probe.get() is not None or _private_torch.in_backward() or is_fake_backend():
            return
        self._attempts -= 1
        if self._on_any_peer(not _is_repeatable(self._block, (args, kwargs))):
            return
        self._attempts = 0
        full, full_is_random = self._run(args, kwargs, keeps_replicated=True)
        try:
            split, split_is_random = self._run(args, kwargs, keeps_replicated=False)
        except RuntimeError as error:
            if isinstance(error, SetupError):
                raise
            raise SetupError(self._complaint(f"it fails on split activations ({error})")) from error
        is_same = len(full) == len(split) and all(map(_is_close, full, split))
        if self._on_any_peer(not (is_same or full_is_random or split_is_random)):
            raise SetupError(self._complaint("it computes something else on split activations than on whole ones"))

    @torch.no_grad()
    def _run(self, args: Any, kwargs: Any, keeps_replicated: bool) -> tuple[list[Tensor], bool]:
        """Return the inputs of the rowwise layers and the block's outputs, and whether they are random."""
        args, kwargs = _private_torch.map_tensors(Tensor.clone, (args, kwargs))
        generator = generator_of(self._axis.device)
        found = Probe(keeps_replicated)
        state = generator.get_state()
        token = probe.set(found)
        try:
            with restored(self._block):
                for module in self._block.modules():
                    vars(module).update(self._full_sizes.get(module, {}) if keeps_replicated else {}, training=False)
                outputs = _private_torch.flatten(self.__wrapped__(*args, **kwargs))
            is_random = not torch.equal(state, generator.get_state())
        finally:
            probe.reset(token)
            generator.set_state(state)
            torch.clear_autocast_cache()  # casts that were cached under `no_grad` would get no gradient
        return [*found.inputs, *(each for each in outputs if isinstance(each, Tensor))], is_random

    def _on_any_peer(self, condition: bool) -> bool:
        return on_any_rank(condition, self._axis.device, self._axis.group)

    def _complaint(self, problem: str) -> str:
        return (
            f"The tensor-parallel plan does not suit `{self._name or type(self._block).__name__}`: {problem}. From a "
            "colwise layer to its rowwise layer, each rank has only some features or heads. Mark fused projections, "
            'as in "packed_colwise:3"; reshape with -1 in place of the number of heads and of the whole width; and '
            'neither normalize over those features nor return them. The styles "colwise_gather_output" and '
            '"rowwise_split_input" keep activations whole, and suit any layer.'
        )


def _is_repeatable(block: nn.Module, inputs: Any) -> bool:
    """Return whether extra runs are harmless. They are not if they could fill a cache or call a foreign hook."""
    is_plain = all(isinstance(each, Tensor | int | float | str | None) for each in _private_torch.flatten(inputs))
    return is_plain and not any(count_foreign_hooks(module) for module in block.modules() if module is not block)


def count_foreign_hooks(module: nn.Module) -> int:
    return len(_private_torch.foreign_forward_hooks(module))


@contextmanager
def restored(block: nn.Module) -> Iterator[None]:
    """Undo what the enclosed code does to the attributes, hooks and buffers of the block's modules."""
    attributes = [vars(module) for module in block.modules()]
    containers = [value for each in attributes for value in each.values() if type(value) in (list, dict, OrderedDict)]
    contents = [(container, copy.copy(container)) for container in (*attributes, *containers)]
    buffers = [(buffer, buffer.clone()) for buffer in block.buffers()]
    try:
        yield
    finally:
        for container, content in contents:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for buffer, values in buffers:
            buffer.data.copy_(values)


def _is_close(full: Tensor, split: Tensor) -> bool:
    if full.shape != split.shape or not full.is_floating_point():
        return full.shape == split.shape
    full, split = (each.float().nan_to_num(0, 0, 0) for each in (full, split))
    return bool((full - split).norm() <= _TOLERANCE * full.norm())
