"""Refuses uses of the autograd graph in which this rank's tokens would stand for all of them."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from lightning_zero import _private_torch

# Going backward, these nodes lead into the part of the graph that has local tokens, and out of it again.
_ENTRIES = "ToFullBackward", "SumOverPeersBackward"
_EXITS = "ToLocalBackward", "SharedBackward"
_ONLY_INSIDE = "ToLocalBackward", "HeadsToTokensBackward"


def check_no_local_tokens(loss: Tensor) -> None:
    """Raise if the loss reaches the inside of a block by another way than through what the block returns."""
    pending: list[tuple[Any, bool]] = [(loss.grad_fn, False)]
    seen = set()
    while pending:
        node, is_inside = visit = pending.pop()
        if node is None or visit in seen:
            continue
        seen.add(visit)
        name = node.name()
        if name in _ONLY_INSIDE and not is_inside:
            raise RuntimeError(
                "The loss uses a value that a block has stored, as in an attribute or a global list. Under context "
                "parallelism that covers only this rank's tokens. Return a value for each token from the block, or "
                "take it by a forward hook, and reduce it outside."
            )
        is_inside = name in _ENTRIES or (is_inside and name not in _EXITS)
        pending += ((child, is_inside) for child, _ in node.next_functions)


def check_no_weights_are_asked_for(block_name: str) -> None:
    """At the output of a block in a backward pass, raise if `torch.autograd.grad` wants one of its parameters.

    Only the reduction of `p.grad` adds up the peers' terms.
    """
    if _private_torch.computes_all_gradients():
        return
    pending = [_private_torch.running_node()]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or node.name() in _EXITS:
            continue
        seen.add(node)
        if isinstance(getattr(node, "variable", None), nn.Parameter) and _private_torch.is_asked_for(node):
            raise RuntimeError(
                f"Under context parallelism, `torch.autograd.grad` for a parameter of `{block_name}` would cover only "
                "this rank's tokens. Ask for the gradient of an activation, or of a parameter outside the blocks."
            )
        pending += (child for child, _ in node.next_functions)
