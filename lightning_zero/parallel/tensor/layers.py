"""The `forward` of each kind of split layer, and the four autograd functions that enter and leave a region.

The functions come in pairs, as in Megatron: the backward pass of each is the forward pass of the other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_zero import _private_torch
from lightning_zero.comm.mesh import MeshAxis, all_reduce_activation
from lightning_zero.core import slice_guard
from lightning_zero.core.placement import Split
from lightning_zero.parallel.tensor import traced
from lightning_zero.parallel.tensor.checks import FirstCalls
from lightning_zero.parallel.tensor.rng import Level, end_fork, fork, generator_of


class CopyToTP(torch.autograd.Function):
    """Passes a replicated activation to split layers, and all-reduces its gradient in backward."""

    @staticmethod
    def forward(ctx: Any, full: Tensor, axis: MeshAxis, is_own: bool) -> Tensor:
        """`is_own` says that nothing else uses the gradient, so it may be reduced in place."""
        ctx.axis = axis
        ctx.is_own = is_own
        ctx.opens_region = True
        return full

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled():
            return ReduceFromTP.apply(gradient, ctx.axis, False), None, None
        return all_reduce_activation(gradient, ctx.axis, overwrite=ctx.is_own), None, None


class ReduceFromTP(torch.autograd.Function):
    """All-reduces the peers' partial sums into a replicated activation."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, axis: MeshAxis, is_own: bool) -> Tensor:
        """`is_own` says that nothing else uses `term`, so it may be reduced in place."""
        ctx.axis = axis
        ctx.closes_region = True
        total = all_reduce_activation(term, axis, overwrite=is_own)
        if total is term:
            ctx.mark_dirty(term)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return CopyToTP.apply(gradient, ctx.axis, False) if torch.is_grad_enabled() else gradient, None, None


class GatherFromTP(torch.autograd.Function):
    """All-gathers a split activation, whose features are split in the same way as the weight's."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, weight_split: Split) -> Tensor:
        ctx.weight_split = weight_split
        ctx.closes_region = True
        return _for_features(weight_split, part).all_gather(part)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ScatterToTP.apply(gradient, ctx.weight_split), None


class ScatterToTP(torch.autograd.Function):
    """Slices this rank's features out of a replicated activation."""

    @staticmethod
    def forward(ctx: Any, full: Tensor, weight_split: Split) -> Tensor:
        ctx.weight_split = weight_split
        ctx.opens_region = True
        return _for_features(weight_split, full).slice(full)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return GatherFromTP.apply(gradient, ctx.weight_split), None


def _for_features(split: Split, activation: Tensor) -> Split:
    return replace(split, full_shape=(*activation.shape[:-1], split.full_shape[split.dim]), dim=activation.ndim - 1)


@dataclass
class Probe:
    """Collects the inputs of the rowwise layers during a trial (`trial.py`).

    With `keeps_replicated`, regions work on replicated activations, which gives the reference result.
    """

    keeps_replicated: bool
    inputs: list[Tensor] = field(default_factory=list)


probe: ContextVar[Probe | None] = ContextVar("probe", default=None)


class _LatestCopy(NamedTuple):
    """The latest result of `CopyToTP`, with the input and the version of it that it came from."""

    source: Tensor
    version: int
    copy: Tensor


class Mode(Enum):
    """How split layers run. `compiled.py` sets it around the call of a compiled block."""

    EAGER = auto()  # outside any graph
    OBSERVED = auto()  # likewise, in the block's uncompiled pass
    TRACED = auto()  # inside the graph, if they ran in that pass


class Region:
    """The state that a model's split layers share.

    Layers with the same input, such as query and key, share one `CopyToTP`, so its gradient is all-reduced only once.
    """

    def __init__(self, axis: MeshAxis, first_calls: FirstCalls) -> None:
        self.axis = axis
        self.first_calls = first_calls
        self.mode = Mode.EAGER
        self.group_name = ""  # a string is a constant to the compiler
        self._latest: _LatestCopy | None = None

    @contextmanager
    def running(self, mode: Mode) -> Iterator[None]:
        previous = self.mode
        self.mode = mode
        self.group_name = self.axis.group.group_name
        try:
            yield
        finally:
            self.mode = previous

    def __deepcopy__(self, memo: Any) -> Region:
        return Region(self.axis, FirstCalls(self.axis, None))

    def copy(self, full: Tensor) -> Tensor:
        if not (full.requires_grad and torch.is_grad_enabled()):
            return full
        latest = self._latest
        version = _private_torch.version(full)
        if latest is None or latest.source is not full or latest.version != version:
            latest = self._latest = _LatestCopy(full, version, CopyToTP.apply(full, self.axis, True))
        return latest.copy

    def open(self, layer: nn.Module) -> None:
        if layer.training:
            fork(generator_of(self.axis.device), Level.REGION, self.axis.rank)

    def close(self) -> None:
        self._latest = None
        end_fork(generator_of(self.axis.device), Level.REGION)


class SplitForward:
    """The base of the classes that replace a layer's `forward`. Only `_eager` checks anything, or forks.

    A layer gets the bound method `run`. The compiler would tie its graph to the identity of a callable object, and so
    compile every block anew.
    """

    layer: Any
    region: Region
    is_observed = False

    def run(self, input: Tensor) -> Tensor:
        if self.region.mode is Mode.TRACED and self.is_observed:
            return self._traced(input, self.region.group_name)
        return self._outside_graph(input)

    @torch.compiler.disable
    def _outside_graph(self, input: Tensor) -> Tensor:
        slice_guard.stop()
        self.is_observed |= self.region.mode is Mode.OBSERVED
        return self._eager(input)

    def _eager(self, input: Tensor) -> Tensor:
        raise NotImplementedError

    def _traced(self, input: Tensor, group_name: str) -> Tensor:
        raise NotImplementedError


@dataclass(eq=False, repr=False)
class _Linear(SplitForward):
    """The base of the linear styles."""

    layer: Any
    name: str
    region: Region
    split: Split  # of the weight
    is_transposed: bool

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.layer.weight.t() if self.is_transposed else self.layer.weight, bias)

    def check_replicated(self, x: Tensor) -> None:
        self.region.first_calls.check_replicated(self.name, self.layer.training, x)

    def _rows(self, part: Tensor) -> Tensor:
        total = ReduceFromTP.apply(self._multiply(part, None), self.region.axis, True)
        bias = self.layer.bias
        return total if bias is None else total.add_(bias)

    def _traced_rows(self, part: Tensor, group_name: str) -> Tensor:
        total = traced.reduce(self._multiply(part, None), group_name)
        bias = self.layer.bias
        return total if bias is None else (total + bias).to(total.dtype)


class Colwise(_Linear):
    """Takes a replicated input, and returns this rank's output features. It opens a region."""

    def _eager(self, input: Tensor) -> Tensor:
        self.check_replicated(input)
        part = self._multiply(self.region.copy(input), self.layer.bias)
        self.region.open(self.layer)
        return GatherFromTP.apply(part, self.split) if (found := probe.get()) and found.keeps_replicated else part

    def _traced(self, input: Tensor, group_name: str) -> Tensor:
        return self._multiply(traced.copy(input, group_name), self.layer.bias)


class SharedColwise(Colwise):
    """A colwise layer for shared key-value heads (`heads.py`). Its weight is whole, and `split` says what ranks use."""

    def _eager(self, input: Tensor) -> Tensor:
        if (found := probe.get()) and found.keeps_replicated:
            return super()._multiply(input, self.layer.bias)
        return super()._eager(input)

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = self.layer.weight.t() if self.is_transposed else self.layer.weight
        return F.linear(x, self._own_rows(weight), None if bias is None else self._own_rows(bias))

    def _own_rows(self, full: Tensor) -> Tensor:
        rows = [full[start:stop] for start, stop in self.split.ranges_by_rank[self.region.axis.rank]]
        return rows[0] if len(rows) == 1 else torch.cat(rows)


class Rowwise(_Linear):
    """Takes this rank's input features, and all-reduces the output. It closes a region."""

    def _eager(self, input: Tensor) -> Tensor:
        self.region.close()
        if (found := probe.get()) is not None:
            input = ScatterToTP.apply(input, self.split) if found.keeps_replicated else input
            found.inputs.append(input.clone())
        self.region.first_calls.check_split(self.name, input, self.split)
        return self._rows(input)

    def _traced(self, input: Tensor, group_name: str) -> Tensor:
        return self._traced_rows(input, group_name)


class ColwiseGatherOutput(_Linear):
    """A colwise layer that all-gathers its output, so that both input and output are replicated."""

    def _eager(self, input: Tensor) -> Tensor:
        self.check_replicated(input)
        part = self._multiply(CopyToTP.apply(input, self.region.axis, True), self.layer.bias)
        return GatherFromTP.apply(part, self.split)

    def _traced(self, input: Tensor, group_name: str) -> Tensor:
        return traced.gather(self._multiply(traced.copy(input, group_name), self.layer.bias), self.split, group_name)


class RowwiseSplitInput(_Linear):
    """A rowwise layer that slices its input itself, so that both input and output are replicated."""

    def _eager(self, input: Tensor) -> Tensor:
        self.check_replicated(input)
        return self._rows(ScatterToTP.apply(input, self.split))

    def _traced(self, input: Tensor, group_name: str) -> Tensor:
        return self._traced_rows(traced.scatter(input, self.split, group_name), group_name)


@dataclass(eq=False, repr=False)
class Vocabulary(SplitForward):
    """An embedding split by token. Each rank looks up its own tokens, gives zeros for the rest, and all-reduces."""

    layer: nn.Module
    name: str
    region: Region
    split: Split
    look_up: Callable[[Tensor], Tensor]

    def _eager(self, input: Tensor) -> Tensor:
        self.region.first_calls.check_replicated(self.name, self.layer.training, input)
        return ReduceFromTP.apply(self._own_rows(input), self.region.axis, True)

    def _traced(self, input: Tensor, group_name: str) -> Tensor:
        return traced.reduce(self._own_rows(input), group_name)

    def _own_rows(self, input: Tensor) -> Tensor:
        size = self.split.full_shape[0]
        ((start, stop),) = self.split.ranges_by_rank[self.region.axis.rank]
        elsewhere = (input < start) | (input >= stop)
        # Another rank's token looks up row 0. An invalid token stays out of range, so that every rank raises.
        rows = torch.where(elsewhere, input // size * size, input - start)
        return self.look_up(rows).masked_fill(elsewhere.unsqueeze(-1), 0)


@dataclass(eq=False, repr=False)
class AdapterDropout(SplitForward):
    """Gives LoRA's dropout the random numbers that suit its input: per rank if it is split, and shared if not.

    The dropout takes its base layer's input, but runs after that layer has already opened or closed the region.
    """

    layer: nn.Module
    region: Region
    is_split: bool
    drop: Callable[[Tensor], Tensor]

    def _eager(self, input: Tensor) -> Tensor:
        if self.is_split:
            self.region.open(self.layer)
        else:
            self.region.close()
        return self.drop(input)

    def _traced(self, input: Tensor, group_name: str) -> Tensor:
        return self.drop(input)
