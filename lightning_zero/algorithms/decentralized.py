"""The algorithms in which ranks step on their own gradients, and mix their weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_zero.algorithms.base import Algorithm, Cargo, check_choice, check_count, check_flag
from lightning_zero.algorithms.peers import Peers, Pending
from lightning_zero.comm.quantization import BLOCK, decode, encode
from lightning_zero.errors import SetupError


class Decentralized(Algorithm):
    def __init__(
        self, hierarchical: bool = True, peer_selection_mode: str = "all", communication_interval: int = 1
    ) -> None:
        self.hierarchical = check_flag("hierarchical", hierarchical)
        self.peer_selection_mode = check_choice("peer_selection_mode", peer_selection_mode, ("all", "shift_one"))
        self.communication_interval = check_count("communication_interval", communication_interval, least=1)

    def prepare(self, optimizers: Sequence[Optimizer], peers: Peers) -> None:
        if self.peer_selection_mode == "shift_one" and peers.size % 2:
            raise SetupError(
                '`peer_selection_mode="shift_one"` forms pairs, so it needs an even number of ranks (of hosts, if it '
                f'is `hierarchical` on several), and {peers.size} is odd. Use `peer_selection_mode="all"`.'
            )

    def what_travels(self, step: int) -> Cargo | None:
        return None if step % self.communication_interval else "weights"

    def exchange(self, values: Tensor, peers: Peers, step: int, state: dict[str, Any]) -> Pending:
        if self.peer_selection_mode == "all":
            return peers.average(values)
        half, shift = peers.size // 2, step // self.communication_interval
        partner = half + (peers.rank + shift) % half if peers.rank < half else (peers.rank - shift) % half
        theirs, transfer = peers.swap(values, [partner])
        return transfer.then(lambda: values.mul_(0.5).add_(theirs[0], alpha=0.5))


class LowPrecisionDecentralized(Algorithm):
    """Peers form a ring, and tell their two neighbours in int8 how their weights have changed.

    A rank's *published* weights are the sum of all that it has told them. In each exchange it moves by a third of its
    *pull*: the neighbours' published weights, less twice its own. The weights themselves are never rounded, so what one
    message leaves out joins the next. A message is needed only in the next exchange, and has until then to arrive.
    """

    _alignment = BLOCK

    def __init__(self, hierarchical: bool = True, communication_interval: int = 1) -> None:
        self.hierarchical = check_flag("hierarchical", hierarchical)
        self.communication_interval = check_count("communication_interval", communication_interval, least=1)

    def what_travels(self, step: int) -> Cargo | None:
        return None if step % self.communication_interval else "updated_weights"

    def new_state(self, values: Tensor) -> dict[str, Any]:
        published = values.to(torch.promote_types(values.dtype, torch.float32), copy=True)
        return {"published": published, "pull": torch.zeros_like(published)}

    def exchange(self, values: Tensor, peers: Peers, step: int, state: dict[str, Any]) -> None:
        published, pull = state["published"], state["pull"]
        if "arriving" in state:
            state["arriving"].wait()
        change = values.add_(pull, alpha=1 / 3) - published
        message = encode(change)
        neighbours = {(peers.rank - 1) % peers.size, (peers.rank + 1) % peers.size}  # in a ring of two, the same
        theirs, transfer = peers.swap(message, list(neighbours))
        published.add_(decode(message, change))
        pull.sub_(change, alpha=2)
        state["arriving"] = transfer.then(
            lambda: pull.add_(decode(theirs, torch.empty_like(pull)), alpha=2 / len(neighbours))
        )
