"""Bagua's algorithms by name, and what each costs a rank.

`GradientAllReduce`, `ByteGrad` and `QAdam` give every rank the same gradients, so replicas stay identical. In the
decentralized algorithms, ranks step on their own gradients and mix their weights.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_zero.algorithms.asynchronous import AsyncModelAverage
from lightning_zero.algorithms.base import Algorithm, Payload, check_choice, check_count, check_flag
from lightning_zero.algorithms.peers import Peers
from lightning_zero.algorithms.qadam import QAdamOptimizer
from lightning_zero.comm.quantization import BLOCK, ROW_BYTES, blocks_in, decode, encode
from lightning_zero.comm.streams import Pending
from lightning_zero.errors import SetupError


class GradientAllReduce(Algorithm):
    """All-reduces the gradients exactly, as DDP does."""

    def __init__(self, hierarchical: bool = False, average: bool = True) -> None:
        self.hierarchical = check_flag("hierarchical", hierarchical)
        self.average = check_flag("average", average)


class ByteGrad(GradientAllReduce):
    """All-reduces the gradients in int8."""

    _alignment = BLOCK  # a tensor that shared a scale with a larger one would be rounded to zeros

    def __init__(self, hierarchical: bool = True, average: bool = True) -> None:
        super().__init__(hierarchical, average)

    def exchange(self, values: Tensor, peers: Peers, step: int, state: dict[str, Any]) -> Pending:
        return peers.average(values, int8=True)


class QAdam(Algorithm):
    """All-reduces the gradients exactly during the warm-up of `QAdamOptimizer`, and in int8 after it.

    After the warm-up, Bagua averages the momenta `beta * m + (1 - beta) * gradient`. All ranks have the same `m`, so it
    is enough to send the gradient. That way `m` is never rounded, and gradients are unscaled and clipped before they
    are added to it.
    """

    _alignment = BLOCK

    def __init__(self, hierarchical: bool = True) -> None:
        self.hierarchical = check_flag("hierarchical", hierarchical)

    def prepare(self, optimizers: Sequence[Optimizer], peers: Peers) -> None:
        if len(optimizers) != 1 or not isinstance(optimizers[0], QAdamOptimizer):
            found = ", ".join(type(optimizer).__name__ for optimizer in optimizers) or "no optimizer"
            raise SetupError(
                f"Bagua QAdam can only accept one QAdamOptimizer, and `configure_optimizers` gave {found}. Return one "
                '`lightning_zero.QAdamOptimizer`, or use `algorithm="bytegrad"`, which takes any optimizers.'
            )
        self._optimizer = optimizers[0]

    def exchange(self, values: Tensor, peers: Peers, step: int, state: dict[str, Any]) -> Pending:
        return peers.average(values, int8=self._optimizer._is_warm())


class Decentralized(Algorithm):
    """Averages the weights over all peers, or with one partner that changes in each exchange ("shift_one")."""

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

    def what_travels(self, step: int) -> Payload | None:
        return None if step % self.communication_interval else "weights"

    def exchange(self, values: Tensor, peers: Peers, step: int, state: dict[str, Any]) -> Pending:
        if self.peer_selection_mode == "all":
            return peers.average(values)
        half = peers.size // 2
        shift = step // self.communication_interval
        partner = half + (peers.rank + shift) % half if peers.rank < half else (peers.rank - shift) % half
        theirs, handle = peers.swap(values, [partner])
        return handle.then(lambda: values.mul_(0.5).add_(theirs[0], alpha=0.5))


class LowPrecisionDecentralized(Algorithm):
    """Peers form a ring, and send the change of their weights to their two neighbours in int8.

    A rank's *published* weights are what its neighbours can reconstruct from its messages. In each exchange, it moves
    by a third of its *pull*: the sum of the neighbours' published weights, less twice its own. The weights themselves
    are never rounded, so one message's rounding error is sent with the next. A message is not needed until the next
    exchange, and has until then to arrive.
    """

    _alignment = BLOCK

    def __init__(self, hierarchical: bool = True, communication_interval: int = 1) -> None:
        self.hierarchical = check_flag("hierarchical", hierarchical)
        self.communication_interval = check_count("communication_interval", communication_interval, least=1)

    def what_travels(self, step: int) -> Payload | None:
        return None if step % self.communication_interval else "updated_weights"

    def new_state(self, values: Tensor) -> dict[str, Any]:
        published = values.to(torch.promote_types(values.dtype, torch.float32), copy=True)
        return {"published": published, "pull": torch.zeros_like(published)}

    def exchange(self, values: Tensor, peers: Peers, step: int, state: dict[str, Any]) -> None:
        published = state["published"]
        pull = state["pull"]
        if "arriving" in state:
            state["arriving"].wait()
        change = values.add_(pull, alpha=1 / 3) - published
        message = encode(change)
        neighbours = {(peers.rank - 1) % peers.size, (peers.rank + 1) % peers.size}  # in a ring of two, the same
        theirs, handle = peers.swap(message, list(neighbours))
        published.add_(decode(message, change))
        pull.sub_(change, alpha=2)
        state["arriving"] = handle.then(
            lambda: pull.add_(decode(theirs, torch.empty_like(pull)), alpha=2 / len(neighbours))
        )


ALGORITHMS: dict[str, type[Algorithm]] = {
    "gradient_allreduce": GradientAllReduce,
    "bytegrad": ByteGrad,
    "qadam": QAdam,
    "decentralized": Decentralized,
    "low_precision_decentralized": LowPrecisionDecentralized,
    "async": AsyncModelAverage,
}


def build_algorithm(algorithm: object, arguments: Mapping[str, Any], others: Sequence[str] = ()) -> Algorithm:
    """Return the algorithm for a name or a subclass with its `arguments`, or for an instance.

    `others` names the caller's own arguments, which the error for an unknown argument lists too.
    """
    if isinstance(algorithm, Algorithm):
        if arguments:
            raise SetupError(f"The algorithm is built already. Pass {', '.join(arguments)} to its own constructor.")
        return algorithm
    cls = ALGORITHMS.get(algorithm) if isinstance(algorithm, str) else algorithm
    if not (isinstance(cls, type) and issubclass(cls, Algorithm)):
        raise SetupError(
            f"There is no Bagua algorithm {algorithm!r}. Choose among {', '.join(ALGORITHMS)}, or pass an instance "
            "of your own subclass of `lightning_zero.algorithms.Algorithm`."
        )
    known = inspect.signature(cls).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    if unknown := [name for name in arguments if name not in known and not takes_any]:
        raise SetupError(
            f"The algorithm {name_of(cls)} has no argument `{unknown[0]}`. It takes {', '.join(known) or 'none'}"
            + (f", beside the strategy's {', '.join(others)}." if others else ".")
        )
    return cls(**arguments)


def name_of(cls: type[Algorithm]) -> str:
    return next((name for name, known in ALGORITHMS.items() if known is cls), cls.__name__)


class Cost(NamedTuple):
    """What an algorithm costs one rank, in bytes.

    Attributes:
        extra_memory: The peak memory for weights in flight, beyond parameters, gradients and optimizer state.
        traffic: What it sends per optimizer step, after any warm-up. For "async", it is per average instead.
    """

    extra_memory: int
    traffic: int


def cost_of(algorithm: Algorithm, numel: int, itemsize: int, world_size: int) -> Cost:
    """Estimate the cost of one of `ALGORITHMS` for `numel` trained elements, as if each rank had its own host.

    It ignores the padding with which int8 starts a new block for each tensor.
    """
    if world_size == 1:
        return Cost(0, 0)
    exact = numel * itemsize
    int8 = blocks_in(numel) * ROW_BYTES

    def all_reduce(size: int) -> int:
        return 2 * size * (world_size - 1) // world_size

    if isinstance(algorithm, ByteGrad | QAdam):
        return Cost(0, all_reduce(int8))
    if isinstance(algorithm, AsyncModelAverage):
        return Cost(2 * exact, all_reduce(exact))
    if isinstance(algorithm, Decentralized):
        pairs = algorithm.peer_selection_mode == "shift_one"
        sent = exact if pairs else all_reduce(exact)
        return Cost((3 if pairs else 2) * exact, sent // algorithm.communication_interval)
    if isinstance(algorithm, LowPrecisionDecentralized):
        sent = min(world_size - 1, 2) * int8
        return Cost(exact + 2 * numel * max(itemsize, 4) + 2 * sent, sent // algorithm.communication_interval)
    return Cost(0, all_reduce(exact))
