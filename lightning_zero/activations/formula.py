"""Describes logits by how they are computed, so that they can be computed a few tokens at a time.

A *formula* is a tree. Its leaves are `Projection`s onto the vocabulary: the head itself, and the second factor of a
LoRA adapter on it. Its other nodes are `Elementwise` operations, such as a scale or a soft cap.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F

from lightning_zero.activations.saved import PLAIN
from lightning_zero.core.placement import Split
from lightning_zero.parallel.tensor.layers import CopyToTP

# A chunk's logits take half the memory of the head's gradient, within these bounds. Fewer rows than that would leave
# the products bound by memory traffic, since each chunk reads the whole weight and updates its gradient.
MOST_ROWS = 1024
LEAST_ELEMENTS = 2**20


class Head(Protocol):
    """A linear layer onto the vocabulary.

    Attributes:
        split: That of its weight, if tensor parallelism has split the vocabulary.
    """

    module: nn.Module
    split: Split | None

    def logits(self, hidden: Tensor) -> Tensor: ...


@dataclass
class HeadCall:
    """One call of a head.

    Attributes:
        dtype: That of its result.
        views: Its weight and bias, until the model's forward pass ends. At stage 3 they keep the head unsharded.
        is_stale: Whether its input or its parameters have been changed since.
    """

    head: Head
    dtype: torch.dtype
    views: tuple[Tensor, Tensor | None] | None
    is_stale: Callable[[], bool]

    @property
    def parameters(self) -> tuple[Tensor, Tensor | None]:
        layer: Any = self.head.module
        return layer.weight, layer.bias


@dataclass(frozen=True, eq=False)
class Projection:
    """The result of a head's call, for some of its tokens."""

    call: HeadCall
    hidden: Tensor


@dataclass(frozen=True, eq=False)
class Elementwise:
    """A function of formulas, numbers, and constant tensors that are the same for every token."""

    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]


Formula = Projection | Elementwise


def projections_of(formula: Formula) -> list[Projection]:
    if isinstance(formula, Projection):
        return [formula]
    parts = (argument for argument in formula.arguments if isinstance(argument, Formula))
    return list(dict.fromkeys(projection for part in parts for projection in projections_of(part)))


def with_tokens(formula: Formula, select: Callable[[Tensor], Tensor]) -> Formula:
    """Slice or reshape a formula's tokens, by doing that to its hidden states."""
    if isinstance(formula, Projection):
        return Projection(formula.call, select(formula.hidden))
    arguments = (with_tokens(each, select) if isinstance(each, Formula) else each for each in formula.arguments)
    return Elementwise(formula.function, tuple(arguments))


def evaluate(formula: Any, values: dict[Projection, Tensor], columns: slice = slice(None)) -> Any:
    """Compute a formula from the values of its projections, which have these columns of the vocabulary."""
    if isinstance(formula, Projection):
        return values[formula]
    if isinstance(formula, Elementwise):
        return formula.function(*(evaluate(argument, values, columns) for argument in formula.arguments))
    return formula[..., columns] if isinstance(formula, Tensor) and formula.numel() > 1 else formula


class Operands(NamedTuple):
    """The inputs of one projection, or their gradients."""

    hidden: Any
    weight: Any
    bias: Any


def operands_of(formula: Formula, uses_views: bool) -> list[Tensor | None]:
    """List the `Operands` of all projections end to end, as the inputs of an autograd function."""
    operands: list[Tensor | None] = []
    for projection in projections_of(formula):
        call = projection.call
        hidden = projection.hidden.reshape(-1, projection.hidden.shape[-1])
        if call.head.split is not None:
            hidden = CopyToTP.apply(hidden, call.head.split.axis, True)
        operands += [hidden, *(call.views if uses_views and call.views else call.parameters)]
    return operands


def _in_threes(values: Sequence[Any]) -> list[Operands]:
    return [Operands(*values[start : start + 3]) for start in range(0, len(values), 3)]


class Layout(NamedTuple):
    """A formula without its tensors, which an autograd node can hold without keeping them alive.

    Attributes:
        formula: Its projections have empty hidden states.
        columns: This rank's part of the vocabulary.
    """

    formula: Formula
    split: Split | None
    columns: slice
    vocabulary: int

    @classmethod
    def of(cls, formula: Formula, vocabulary: int) -> Layout:
        split = projections_of(formula)[0].call.head.split
        ((start, stop),) = ((0, vocabulary),) if split is None else split.ranges_by_rank[split.axis.rank]
        emptied = {each: Projection(each.call, each.hidden.new_empty(0)) for each in projections_of(formula)}
        return cls(_replaced(formula, emptied), split, slice(start, stop), vocabulary)

    @property
    def has_float16(self) -> bool:
        return any(each.call.dtype == torch.float16 for each in projections_of(self.formula))


def _replaced(formula: Any, projections: dict[Projection, Projection]) -> Any:
    if isinstance(formula, Elementwise):
        return Elementwise(formula.function, tuple(_replaced(each, projections) for each in formula.arguments))
    return projections[formula] if isinstance(formula, Projection) else formula


class Chunks:
    """Computes a formula's logits a chunk of tokens at a time, and adds up the gradients that are `wanted`.

    The products and their gradients are computed by hand, so no parameter's hooks run, and the weight's gradient is
    accumulated in place. Autograd sees only the elementwise part.
    """

    def __init__(self, layout: Layout, operands: Sequence[Tensor | None], wanted: Sequence[bool]) -> None:
        self._layout = layout
        self._projections = projections_of(layout.formula)
        self._operands = _in_threes([None if each is None else each.detach() for each in operands])
        self._width = layout.columns.stop - layout.columns.start  # a local slice may be padded beyond it
        self._weights: list[list[Any]] = [
            [None if each is None else each[: self._width].to(projection.call.dtype) for each in (weight, bias)]
            for projection, (_, weight, bias) in zip(self._projections, self._operands, strict=True)
        ]
        flat = (each for three in self._operands for each in three)
        pairs = zip(flat, wanted, strict=True)
        self._gradients = _in_threes([_accumulator(each) if is_wanted else None for each, is_wanted in pairs])
        self._differentiates = any(wanted)

    def rows(self) -> Iterator[slice]:
        tokens = len(self._operands[0].hidden)
        features = max(each.hidden.shape[1] for each in self._operands)
        most = max(min(features // 2, MOST_ROWS), LEAST_ELEMENTS // self._layout.vocabulary, 1)
        count = -(-tokens // most)
        return (slice(tokens * number // count, tokens * (number + 1) // count) for number in range(count))

    def run(self, rows: slice, gradient_of: Callable[[Tensor], Tensor | None]) -> None:
        """Show these tokens' logits to `gradient_of`, which returns their gradient if any is wanted."""
        with torch.autocast(self._operands[0].hidden.device.type, enabled=False), saved_tensors_hooks(*PLAIN):
            inputs = [each.hidden[rows].to(w.dtype) for each, (w, _) in zip(self._operands, self._weights, strict=True)]
            products = [F.linear(x, weight, bias) for x, (weight, bias) in zip(inputs, self._weights, strict=True)]
            with torch.set_grad_enabled(self._differentiates):
                leaves = [product.requires_grad_(self._differentiates) for product in products]
                values = dict(zip(self._projections, leaves, strict=True))
                logits = evaluate(self._layout.formula, values, self._layout.columns)
            if (gradient := gradient_of(logits.detach())) is not None:
                gradient = gradient.to(logits.dtype)
                gradients = [gradient] if logits.is_leaf else torch.autograd.grad(logits, leaves, gradient)
                for number, each in enumerate(gradients):
                    self._accumulate(number, rows, inputs[number], each)

    def _accumulate(self, number: int, rows: slice, hidden: Tensor, gradient: Tensor) -> None:
        totals = self._gradients[number]
        if totals.hidden is not None:
            totals.hidden[rows] = gradient @ self._weights[number][0]
        if totals.weight is not None and totals.weight.dtype == gradient.dtype:
            totals.weight[: self._width].addmm_(gradient.T, hidden)
        elif totals.weight is not None:
            totals.weight[: self._width].add_(gradient.T @ hidden)
        if totals.bias is not None:
            totals.bias[: self._width].add_(gradient.sum(0, dtype=totals.bias.dtype))

    def gradients(self) -> list[Tensor | None]:
        """Return them in the order of the operands. Autograd casts each to its operand's dtype."""
        return [each for three in self._gradients for each in three]


def _accumulator(operand: Tensor) -> Tensor:
    return operand.new_zeros(operand.shape, dtype=torch.promote_types(operand.dtype, torch.float32))


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "`chunked_loss` has no second derivative, which `create_graph=True` asks for. Call the model without "
            "`labels` and compute this loss from its logits, or turn `chunked_loss` off."
        )
