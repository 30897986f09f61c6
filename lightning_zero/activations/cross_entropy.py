"""The cross-entropy of logits that exist only a chunk of tokens at a time, and only for this rank's vocabulary."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_zero.activations._private_torch import backward_retains_graph
from lightning_zero.activations.formula import Chunks, Formula, Layout, operands_of, refuse_double_backward
from lightning_zero.comm.mesh import MeshAxis, all_reduce_activation


class Options(NamedTuple):
    """Those of `F.cross_entropy`."""

    ignore_index: int
    reduction: str
    label_smoothing: float


def cross_entropy(formula: Formula, vocabulary: int, target: Tensor, options: Options) -> Tensor:
    """As `F.cross_entropy`, for logits of the shape (tokens, vocabulary). The result has at least 32 bits."""
    layout = Layout.of(formula, vocabulary)
    # Gradients that are computed beside the loss spare a second product. That needs them to be known up to one factor,
    # and not to depend on it: in float16 they would underflow without the loss scale.
    is_early = torch.is_grad_enabled() and options.reduction != "none" and not layout.has_float16
    return _CrossEntropy.apply(layout, options, is_early, target, *operands_of(formula, uses_views=True))


_FIRST_OPERAND = 4


class _CrossEntropy(torch.autograd.Function):
    """Computes the gradients in the forward pass if `is_early`, and otherwise the logits again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, layout: Layout, options: Options, is_early: bool, target: Tensor, *operands: Any) -> Tensor:
        wanted = [is_early and needs for needs in ctx.needs_input_grad[_FIRST_OPERAND:]]
        counts = target != options.ignore_index
        losses, gradients = _run(layout, options, target, operands, wanted, counts if any(wanted) else None)
        if layout.split is not None:
            losses = all_reduce_activation(losses, layout.split.axis, overwrite=True)
        ctx.job = layout, options
        ctx.count = counts.sum()
        ctx.is_early = is_early
        if is_early:
            ctx.gradients = gradients
        else:
            ctx.save_for_backward(target, *operands)
        if options.reduction == "none":
            return losses
        return losses.sum() / ctx.count if options.reduction == "mean" else losses.sum()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> Any:
        refuse_double_backward()
        layout, options = ctx.job
        factor = outer / ctx.count if options.reduction == "mean" else outer
        if ctx.is_early:
            gradients = _scaled(ctx, torch.where(ctx.count > 0, factor, 0))  # without labels the factor is not finite
        else:
            target, *operands = ctx.saved_tensors
            factors = torch.where(target != options.ignore_index, factor, 0)
            _, gradients = _run(layout, options, target, operands, ctx.needs_input_grad[_FIRST_OPERAND:], factors)
        return *[None] * _FIRST_OPERAND, *gradients


def _scaled(ctx: Any, factor: Tensor) -> list[Tensor | None]:
    if (gradients := ctx.gradients) is None:
        raise RuntimeError(
            "Trying to backward through the graph a second time. Pass `retain_graph=True` the first time."
        )
    if backward_retains_graph():
        return [None if each is None else each * factor for each in gradients]
    ctx.gradients = None
    return [None if each is None else each.mul_(factor) for each in gradients]


def _run(
    layout: Layout,
    options: Options,
    target: Tensor,
    operands: Sequence[Tensor | None],
    wanted: Sequence[bool],
    factors: Tensor | None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Return this rank's terms of the tokens' losses, and the gradients of their sum, weighted by `factors`."""
    chunks = Chunks(layout, operands, wanted)
    counts = target != options.ignore_index
    is_own = counts & (target >= layout.columns.start) & (target < layout.columns.stop)
    # Another rank's label reads column 0. An invalid label stays out of range, so that every rank raises.
    outside = torch.where(counts, target // layout.vocabulary * layout.vocabulary, 0)
    columns = torch.where(is_own, target - layout.columns.start, outside).unsqueeze(1)
    confidence = 1 - options.label_smoothing
    spread = options.label_smoothing / layout.vocabulary
    losses = [target.new_empty(0, dtype=torch.float32)]

    def gradient_of(rows: slice, logits: Tensor) -> Tensor | None:
        logs = _log_softmax(logits, None if layout.split is None else layout.split.axis)
        loss = torch.where(is_own[rows], logs.gather(1, columns[rows]).squeeze(1) * -confidence, 0)
        losses.append(loss - torch.where(counts[rows], logs.sum(1) * spread, 0) if spread else loss)
        if factors is None:
            return None
        gradient = logs.exp_().scatter_add_(1, columns[rows], is_own[rows, None].to(logs.dtype) * -confidence)
        return (gradient.sub_(spread) if spread else gradient).mul_(factors[rows, None])

    for rows in chunks.rows():
        chunks.run(rows, partial(gradient_of, rows))
    return torch.cat(losses), chunks.gradients()


def _log_softmax(logits: Tensor, axis: MeshAxis | None) -> Tensor:
    """Normalize over the vocabulary of all ranks of the axis, which exchange one number a token."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if axis is None:
        return logits.log_softmax(1)
    normalizers = logits.new_zeros(axis.size, len(logits))
    normalizers[axis.rank] = logits.logsumexp(1)
    return logits - all_reduce_activation(normalizers, axis, overwrite=True).logsumexp(0).unsqueeze(1)
