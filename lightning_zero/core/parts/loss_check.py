"""Notices a loss that is computed from a part as if it were the whole tensor."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from lightning_zero.core.placement import split_of


def check_loss(loss: Tensor, model: nn.Module) -> None:
    """A split layer's result reaches the loss through a collective, which is a custom autograd function."""
    pending: list[Any] = [loss.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or isinstance(node, BackwardCFunction):
            continue
        seen.add(node)
        if split_of(part := getattr(node, "variable", None)):
            name = next((name for name, parameter in model.named_parameters() if parameter is part), "A parameter")
            raise RuntimeError(
                f"`{name}` is split over ranks, and the loss uses it, or an activation inside its layer, directly. "
                "Each rank would count only its own part. Use the optimizer's `weight_decay` in place of a penalty, "
                "skip parameters whose `placement(p).split_dim` is set, or leave that layer whole."
            )
        pending += (child for child, _ in node.next_functions)
