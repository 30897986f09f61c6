"""The four ways into and out of a region. Each one's backward pass is its partner's forward pass."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_zero.comm.team_sum import team_sum
from lightning_zero.comm.topology import Team
from lightning_zero.core.placement import Split


class Copy(torch.autograd.Function):
    """Hands a whole activation to split layers, each of which returns a term of its gradient."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, team: Team, is_own: bool) -> Tensor:
        """`is_own`: nothing else can see the gradient."""
        ctx.team, ctx.is_own, ctx.opens_region = team, is_own, True
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled():
            return Sum.apply(gradient, ctx.team, False), None, None
        return team_sum(gradient, ctx.team, overwrite=ctx.is_own), None, None


class Sum(torch.autograd.Function):
    """Adds up the peers' terms of a whole activation."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, team: Team, is_own: bool) -> Tensor:
        """`is_own`: nothing else can see the term."""
        ctx.team, ctx.closes_region = team, True
        total = team_sum(term, team, overwrite=is_own)
        if total is term:
            ctx.mark_dirty(term)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return Copy.apply(gradient, ctx.team, False) if torch.is_grad_enabled() else gradient, None, None


class Join(torch.autograd.Function):
    """Makes a split activation whole. Its features are cut as the weight's are."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, weight_split: Split) -> Tensor:
        ctx.weight_split, ctx.closes_region = weight_split, True
        return _for_features(weight_split, part).join(part)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return Cut.apply(gradient, ctx.weight_split), None


class Cut(torch.autograd.Function):
    """Takes this rank's features of a whole activation."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, weight_split: Split) -> Tensor:
        ctx.weight_split, ctx.opens_region = weight_split, True
        return _for_features(weight_split, whole).cut(whole)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return Join.apply(gradient, ctx.weight_split), None


def _for_features(split: Split, activation: Tensor) -> Split:
    return replace(split, whole_shape=(*activation.shape[:-1], split.whole_shape[split.dim]), dim=activation.ndim - 1)
