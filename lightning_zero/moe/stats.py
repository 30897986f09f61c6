"""The router statistics that one `MoE` layer keeps for its losses, its bias updates and the logs."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_zero._private_torch import in_backward
from lightning_zero.moe._private_torch import in_reentrant_checkpoint

_CALLS_BEFORE_WARNING = 1000  # more than any step accumulates


def is_training_pass() -> bool:
    """Whether a backward pass may follow."""
    return torch.is_grad_enabled() or in_reentrant_checkpoint()


class Statistics(NamedTuple):
    """What the router did in one call. The losses are detached and unweighted."""

    load: Tensor
    dropped: Tensor
    aux_loss: Tensor
    z_loss: Tensor


class RouterStats:
    """Records a layer's calls, except recomputations by activation checkpointing. A copy of it starts empty.

    Attributes:
        collectors: The lists of the open `collect_losses` blocks.
    """

    def __init__(self) -> None:
        self.latest: Statistics | None = None
        self.collectors: list[list[Tensor]] = []
        self._counts: Tensor | None = None  # not a buffer, since DDP would overwrite that with rank 0's
        self._counted_calls = self._checkpointed_calls = 0
        self._loss_gradients: dict[int, Tensor] = {}  # by the number of the checkpointed call

    def __reduce__(self) -> Any:
        return RouterStats, ()

    @torch.compiler.disable
    def note(self, statistics: Statistics, counts_toward_bias: bool) -> None:
        if in_backward():
            return
        self.latest = statistics
        if counts_toward_bias and is_training_pass():
            self._counts = self._counts_like(statistics.load) + statistics.load
            self._counted_calls += 1
            if self._counted_calls == _CALLS_BEFORE_WARNING:
                warnings.warn(
                    "This MoE layer has a `bias_update_rate`, and its bias is not being updated. Call "
                    "`lightning_zero.moe.update_biases(model)` after each optimizer step.",
                    stacklevel=2,
                )

    def take_counts(self, like: Tensor) -> Tensor:
        counts = self._counts_like(like)
        self._counts = None
        self._counted_calls = 0
        return counts

    def _counts_like(self, like: Tensor) -> Tensor:
        return torch.zeros_like(like, dtype=torch.int64) if self._counts is None else self._counts.to(like.device)

    @torch.compiler.disable
    def record_loss(self, loss: Tensor, weights: Tensor, training: bool) -> Tensor:
        """Append the loss to the collectors, and return the routing weights that the layer must use from here on.

        The first pass of a reentrant checkpoint has no graph, so the collectors get a leaf. The recomputed loss later
        gets the gradient that reached that leaf, including the loss scale and the accumulation factor.
        """
        if in_backward():
            return _WithLoss.apply(weights, loss, self._loss_gradients)
        if in_reentrant_checkpoint():
            self._checkpointed_calls += 1
            loss = loss.detach().requires_grad_()
            loss.register_hook(partial(self._loss_gradients.__setitem__, self._checkpointed_calls))
        if training and loss.requires_grad and not self.collectors:
            warnings.warn(
                "This MoE layer's auxiliary and z losses are not being trained. Run the model inside `with "
                "lightning_zero.moe.collect_losses(model) as losses:`, and add `sum(losses)` to your loss.",
                stacklevel=2,
            )
        for collector in self.collectors:
            collector.append(loss)
        return weights


class _WithLoss(torch.autograd.Function):
    """Passes the routing weights through, and in backward gives the recomputed loss its saved gradient.

    Backward visits a layer's calls from last to first, so the latest remaining gradient belongs to this call.
    """

    @staticmethod
    def forward(ctx: Any, weights: Tensor, loss: Tensor, gradients: dict[int, Tensor]) -> Tensor:
        ctx.gradients = gradients
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        return gradient, ctx.gradients.pop(max(ctx.gradients)) if ctx.gradients else None, None
