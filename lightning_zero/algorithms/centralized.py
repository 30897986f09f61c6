"""The algorithms that give every rank the same gradients, so that replicas stay identical."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_zero.algorithms.base import Algorithm, check_flag
from lightning_zero.algorithms.peers import Peers, Pending
from lightning_zero.algorithms.qadam import QAdamOptimizer
from lightning_zero.comm.quantization import BLOCK
from lightning_zero.errors import SetupError


class GradientAllReduce(Algorithm):
    def __init__(self, hierarchical: bool = False, average: bool = True) -> None:
        self.hierarchical, self.average = check_flag("hierarchical", hierarchical), check_flag("average", average)


class ByteGrad(GradientAllReduce):
    _alignment = BLOCK  # a tensor that shared a scale with a larger one would be rounded to zeros

    def __init__(self, hierarchical: bool = True, average: bool = True) -> None:
        super().__init__(hierarchical, average)

    def exchange(self, values: Tensor, peers: Peers, step: int, state: dict[str, Any]) -> Pending:
        return peers.average(values, int8=True)


class QAdam(Algorithm):
    """Exact in the optimizer's warm-up. After it, Bagua averages the momenta `beta * m + (1 - beta) * gradient`.

    All ranks have the same `m`, so only the gradient needs to travel. That way `m` is never rounded, and gradients are
    unscaled and clipped before they join it.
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
