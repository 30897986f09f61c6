"""The `forward` of each kind of split layer."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_zero import _private_torch
from lightning_zero.comm.topology import Team
from lightning_zero.core.placement import Split
from lightning_zero.tensor.checks import FirstCalls
from lightning_zero.tensor.functions import Copy, Cut, Join, Sum
from lightning_zero.tensor.randomness import Level, end_fork, fork, generator_of


@dataclass
class Probe:
    """Collects what the rowwise layers get. With `keeps_whole`, regions work on whole activations."""

    keeps_whole: bool
    inputs: list[Tensor] = field(default_factory=list)


probe: ContextVar[Probe | None] = ContextVar("probe", default=None)


class _LatestCopy(NamedTuple):
    source: Tensor
    version: int
    copy: Tensor


class Region:
    """What a model's split layers share. Layers with one input, such as query and key, sum its gradient only once."""

    def __init__(self, team: Team, first_calls: FirstCalls) -> None:
        self.team, self.first_calls = team, first_calls
        self._latest: _LatestCopy | None = None

    def __deepcopy__(self, memo: Any) -> Region:
        return Region(self.team, FirstCalls(self.team, None))

    def copy(self, whole: Tensor) -> Tensor:
        if not (whole.requires_grad and torch.is_grad_enabled()):
            return whole
        latest, version = self._latest, _private_torch.version(whole)
        if latest is None or latest.source is not whole or latest.version != version:
            latest = self._latest = _LatestCopy(whole, version, Copy.apply(whole, self.team, True))
        return latest.copy

    def open(self, layer: nn.Module) -> None:
        if layer.training:
            fork(generator_of(self.team.device), Level.REGION, self.team.rank)

    def close(self) -> None:
        self._latest = None
        end_fork(generator_of(self.team.device), Level.REGION)


@dataclass(eq=False, repr=False)
class _Linear:
    layer: Any
    name: str
    region: Region
    split: Split  # of the weight
    is_transposed: bool

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.layer.weight.t() if self.is_transposed else self.layer.weight, bias)

    def _check_whole(self, x: Tensor) -> None:
        self.region.first_calls.check_whole(self.name, self.layer.training, x)

    def _rows(self, part: Tensor) -> Tensor:
        total, bias = Sum.apply(self._multiply(part, None), self.region.team, True), self.layer.bias
        return total if bias is None else total.add_(bias)


class Colwise(_Linear):
    @torch.compiler.disable
    def __call__(self, input: Tensor) -> Tensor:
        self._check_whole(input)
        part = self._multiply(self.region.copy(input), self.layer.bias)
        self.region.open(self.layer)
        return Join.apply(part, self.split) if (found := probe.get()) and found.keeps_whole else part


class Rowwise(_Linear):
    @torch.compiler.disable
    def __call__(self, input: Tensor) -> Tensor:
        self.region.close()
        if (found := probe.get()) is not None:
            input = Cut.apply(input, self.split) if found.keeps_whole else input
            found.inputs.append(input.clone())
        self.region.first_calls.check_split(self.name, input, self.split)
        return self._rows(input)


class ColwiseGatherOutput(_Linear):
    @torch.compiler.disable
    def __call__(self, input: Tensor) -> Tensor:
        self._check_whole(input)
        part = self._multiply(Copy.apply(input, self.region.team, True), self.layer.bias)
        return Join.apply(part, self.split)


class RowwiseSplitInput(_Linear):
    @torch.compiler.disable
    def __call__(self, input: Tensor) -> Tensor:
        self._check_whole(input)
        return self._rows(Cut.apply(input, self.split))


@dataclass(eq=False, repr=False)
class Vocabulary:
    """Each rank looks up the tokens that it has, and gives zeros for the others."""

    layer: nn.Module
    name: str
    region: Region
    split: Split
    look_up: Callable[[Tensor], Tensor]

    @torch.compiler.disable
    def __call__(self, input: Tensor) -> Tensor:
        team, size = self.region.team, self.split.whole_shape[0]
        self.region.first_calls.check_whole(self.name, self.layer.training, input)
        ((start, stop),) = self.split.parts[team.rank]
        elsewhere = (input < start) | (input >= stop)
        # Row 0 stands in for another rank's token. An invalid one stays invalid, so that every rank raises.
        rows = torch.where(elsewhere, input // size * size, input - start)
        return Sum.apply(self.look_up(rows).masked_fill(elsewhere.unsqueeze(-1), 0), team, True)


@dataclass(eq=False, repr=False)
class AdapterDropout:
    """LoRA's dropout runs after its base layer, but on that layer's input, which is on the region's other side."""

    layer: nn.Module
    region: Region
    is_split: bool
    drop: Callable[[Tensor], Tensor]

    @torch.compiler.disable
    def __call__(self, input: Tensor) -> Tensor:
        if self.is_split:
            self.region.open(self.layer)
        else:
            self.region.close()
        return self.drop(input)
