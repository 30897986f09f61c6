"""The algorithms by Bagua's names, and what each costs a rank."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lightning_zero.algorithms.asynchronous import AsyncModelAverage
from lightning_zero.algorithms.base import Algorithm
from lightning_zero.algorithms.centralized import ByteGrad, GradientAllReduce, QAdam
from lightning_zero.algorithms.decentralized import Decentralized, LowPrecisionDecentralized
from lightning_zero.comm.quantization import ROW_BYTES, blocks_in
from lightning_zero.errors import SetupError

ALGORITHMS: dict[str, type[Algorithm]] = {
    "gradient_allreduce": GradientAllReduce,
    "bytegrad": ByteGrad,
    "qadam": QAdam,
    "decentralized": Decentralized,
    "low_precision_decentralized": LowPrecisionDecentralized,
    "async": AsyncModelAverage,
}


def build_algorithm(algorithm: object, arguments: Mapping[str, Any], others: Sequence[str] = ()) -> Algorithm:
    """From a name or a subclass with its arguments, or from an instance. `others` are the caller's own arguments."""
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
    """Bytes per rank.

    Attributes:
        extra_memory: The most that it holds for weights in transit, beyond parameters, gradients and optimizer state.
        traffic: What it sends per optimizer step, after any warm-up. For "async", per average instead.
    """

    extra_memory: int
    traffic: int


def cost_of(algorithm: Algorithm, numel: int, itemsize: int, world_size: int) -> Cost:
    """For one of `ALGORITHMS` and `numel` trained elements, with every rank as a host of its own.

    It leaves out that int8 starts a new block for each tensor.
    """
    if world_size == 1:
        return Cost(0, 0)
    exact, int8 = numel * itemsize, blocks_in(numel) * ROW_BYTES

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
