"""Where a parameter lives."""

from __future__ import annotations

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Placement:
    """Which part of a whole tensor a rank's parameter is, and which ranks hold the same part.

    ZeRO shards a parameter's gradient and optimizer state among those replicas; that does not show here.

    Attributes:
        split_dim: The dimension along which the whole tensor is split, or None if the parameter is whole.
        split_size: The number of parts.
        replica_group: The ranks that hold this same part; None outside a distributed run.
        replica_size: How many they are.
    """

    split_dim: int | None
    split_size: int
    replica_group: dist.ProcessGroup | None
    replica_size: int

    @property
    def _gradient_divisor(self) -> int:
        """What the sum of the replicas' gradients is divided by."""
        return self.replica_size


def placement(parameter: Tensor) -> Placement:
    """Where `parameter` lives. Under ZeRO 1 and 2 it is whole, on every rank."""
    if not isinstance(parameter, Tensor):
        raise TypeError(f"placement() takes a parameter, such as `layer.weight`, not a {type(parameter).__name__}.")
    if not (dist.is_available() and dist.is_initialized()):
        return Placement(None, 1, None, 1)
    return Placement(None, 1, dist.group.WORLD, dist.get_world_size())
