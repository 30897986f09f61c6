"""Which ranks work on one batch together, and which share out the experts."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from lightning_zero import _private_torch
from lightning_zero.comm.partition import Partition
from lightning_zero.comm.roll_call import RollCall
from lightning_zero.errors import SetupError

_connections: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, tuple[dist.ProcessGroup, RollCall]]]
_connections = weakref.WeakKeyDictionary()  # by the world that they belong to


@dataclass(frozen=True)
class Topology:
    """How a model is spread over the ranks.

    Args:
        tensor_parallel_size: This many consecutive ranks split each layer, and get the same batch.
        expert_parallel_size: This many ranks, each with a batch of its own, share out the experts.
    """

    tensor_parallel_size: int = 1
    expert_parallel_size: int = 1

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if type(size) is not int or size < 1:
                raise SetupError(f"`{name}` must be a positive integer, not {size!r}.")

    @property
    def data_parallel_size(self) -> int:
        """How many different batches the ranks have: a `DistributedSampler`'s `num_replicas`."""
        return Grid.of(self).data_size

    @property
    def data_parallel_rank(self) -> int:
        """Which of them this rank has: a `DistributedSampler`'s `rank`."""
        return Grid.of(self).data_rank


class Team:
    """This rank's group in a partition, for the collectives inside a model. Gradient buckets never use it."""

    group: dist.ProcessGroup
    roll_call: RollCall
    device: torch.device

    def __init__(self, partition: Partition, rank: int) -> None:
        self.partition, self.size, self.rank = partition, partition.size, partition.position_of(rank)

    def connect(self, device: torch.device) -> Team:
        """Every rank calls it. Models with the same partition share the group."""
        world = dist.group.WORLD
        assert world is not None
        known, key = _connections.setdefault(world, {}), (self.partition, device)
        if key not in known:
            timeout = _private_torch.group_timeout(world, device)
            group = self.partition.new_group(timeout)
            known[key] = group, RollCall(group, device, timeout)
        (self.group, self.roll_call), self.device = known[key], device
        return self

    def __deepcopy__(self, memo: Any) -> Team:
        return self

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(
            "A model that is split over ranks cannot be pickled. Save `lightning_zero.full_state_dict(model)`, or "
            "pickle it inside `lightning_zero.gathered(model)`."
        )


@dataclass(frozen=True)
class Grid:
    """A topology, laid over a world and seen from one rank. It is arithmetic until a team is connected."""

    topology: Topology
    world_size: int
    rank: int

    @classmethod
    def of(cls, topology: Topology) -> Grid:
        running = dist.is_available() and dist.is_initialized()
        return cls(topology, dist.get_world_size(), dist.get_rank()) if running else cls(topology, 1, 0)

    def __post_init__(self) -> None:
        require_divisor("tensor_parallel_size", self.topology.tensor_parallel_size, self.world_size, "ranks")

    @property
    def data_size(self) -> int:
        return self.world_size // self.topology.tensor_parallel_size

    @property
    def data_rank(self) -> int:
        return self.rank // self.topology.tensor_parallel_size

    @cached_property
    def tensor(self) -> Team:
        size = self.topology.tensor_parallel_size
        return Team(Partition.by(self.world_size, lambda rank: rank // size), self.rank)

    @cached_property
    def expert(self) -> Team:
        """Neighbours among the ranks that have the same part of each layer."""
        tensor, size = self.topology.tensor_parallel_size, self.topology.expert_parallel_size
        require_divisor("expert_parallel_size", size, self.data_size, "data-parallel ranks")
        return Team(Partition.by(self.world_size, lambda rank: (rank % tensor, rank // (tensor * size))), self.rank)


def require_divisor(name: str, size: int, total: int, what: str) -> None:
    if total % size:
        sizes = ", ".join(str(size) for size in range(1, total + 1) if total % size == 0)
        raise SetupError(f"`{name}={size}` does not divide the number of {what}, {total}. These would: {sizes}.")
