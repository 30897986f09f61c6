"""The world's ranks, cut into equal groups.

Which ranks work on one batch together, and which share out the experts.

Small messages between the hosts of a team. They pass no device, so they never wait for its queue.

The sum of an activation over a team, which the next layer is waiting for.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.sync.barrier import MonitoredBarrier
from lightning_zero.comm.sync.consensus import is_fake_backend
from lightning_zero.errors import SetupError


@dataclass(frozen=True)
class Partition:
    """All but `new_group` is arithmetic, and needs no other rank."""

    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def by(cls, world_size: int, key: Callable[[int], Hashable]) -> Partition:
        """Ranks with the same key form a group."""
        groups: dict[Hashable, list[int]] = {}
        for rank in range(world_size):
            groups.setdefault(key(rank), []).append(rank)
        return cls(tuple(map(tuple, groups.values())))

    @property
    def size(self) -> int:
        """Of one group."""
        return len(self.groups[0])

    @property
    def is_even(self) -> bool:
        return all(len(group) == self.size for group in self.groups)

    def group_of(self, rank: int) -> tuple[int, ...]:
        return self.groups[self._seats[rank][0]]

    def position_of(self, rank: int) -> int:
        return self._seats[rank][1]

    @cached_property
    def across(self) -> Partition:
        """Groups of the ranks that have the same position in theirs."""
        return Partition(tuple(zip(*self.groups, strict=True)))

    def cut_by(self, key: Callable[[int], Hashable]) -> Partition:
        """Each group, cut further."""
        return Partition.by(len(self._seats), lambda rank: (self._seats[rank][0], key(rank)))

    def new_group(self, timeout: timedelta) -> dist.ProcessGroup:
        """This rank's. Every rank calls it."""
        return dist.new_subgroups_by_enumeration([list(group) for group in self.groups], timeout)[0]

    @cached_property
    def _seats(self) -> dict[int, tuple[int, int]]:
        return {rank: (number, i) for number, group in enumerate(self.groups) for i, rank in enumerate(group)}


_connections: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, tuple[dist.ProcessGroup, MonitoredBarrier]]]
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
        return Mesh.of(self).data_size

    @property
    def data_parallel_rank(self) -> int:
        """Which of them this rank has: a `DistributedSampler`'s `rank`."""
        return Mesh.of(self).data_rank


class MeshAxis:
    """This rank's group in a partition, for the collectives inside a model. Gradient buckets never use it."""

    group: dist.ProcessGroup
    barrier: MonitoredBarrier
    device: torch.device

    def __init__(self, partition: Partition, rank: int) -> None:
        self.partition, self.size, self.rank = partition, partition.size, partition.position_of(rank)

    def connect(self, device: torch.device) -> MeshAxis:
        """Every rank calls it. Models with the same partition share the group."""
        world = dist.group.WORLD
        assert world is not None
        known, key = _connections.setdefault(world, {}), (self.partition, device)
        if key not in known:
            timeout = _private_torch.group_timeout(world, device)
            group = self.partition.new_group(timeout)
            known[key] = group, MonitoredBarrier(group, device, timeout)
        (self.group, self.barrier), self.device = known[key], device
        return self

    def __deepcopy__(self, memo: Any) -> MeshAxis:
        return self

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(
            "A model that is split over ranks cannot be pickled. Save `lightning_zero.full_state_dict(model)`, or "
            "pickle it inside `lightning_zero.gathered(model)`."
        )


@dataclass(frozen=True)
class Mesh:
    """A topology, laid over a world and seen from one rank. It is arithmetic until a team is connected."""

    topology: Topology
    world_size: int
    rank: int

    @classmethod
    def of(cls, topology: Topology) -> Mesh:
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
    def tensor(self) -> MeshAxis:
        size = self.topology.tensor_parallel_size
        return MeshAxis(Partition.by(self.world_size, lambda rank: rank // size), self.rank)

    @cached_property
    def expert(self) -> MeshAxis:
        """Neighbours among the ranks that have the same part of each layer."""
        tensor, size = self.topology.tensor_parallel_size, self.topology.expert_parallel_size
        require_divisor("expert_parallel_size", size, self.data_size, "data-parallel ranks")
        return MeshAxis(Partition.by(self.world_size, lambda rank: (rank % tensor, rank // (tensor * size))), self.rank)


def require_divisor(name: str, size: int, total: int, what: str) -> None:
    if total % size:
        sizes = ", ".join(str(size) for size in range(1, total + 1) if total % size == 0)
        raise SetupError(f"`{name}={size}` does not divide the number of {what}, {total}. These would: {sizes}.")


_links: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()  # gloo groups, by the team's


def exchange_between_hosts(message: Tensor, axis: MeshAxis, limit: timedelta | None) -> list[Tensor]:
    """Every rank's message, all CPU tensors of one size. It raises RuntimeError once `limit` has passed."""
    if is_fake_backend():
        return [message] * axis.size
    limit = limit or _private_torch.group_timeout(axis.group, axis.device)
    if axis.group not in _links:
        store = dist.PrefixStore(f"{axis.barrier.name}/hosts", _private_torch.default_store())
        _links[axis.group] = dist.ProcessGroupGloo(store, axis.rank, axis.size, limit)
    link, peers = _links[axis.group], [rank for rank in range(axis.size) if rank != axis.rank]
    messages = [message if rank == axis.rank else torch.empty_like(message) for rank in range(axis.size)]
    receives = [link.recv([messages[peer]], peer, 0) for peer in peers]
    for work in receives + [link.send([message], peer, 0) for peer in peers]:
        work.wait(limit)
    return messages


def all_reduce_activation(term: Tensor, axis: MeshAxis, overwrite: bool) -> Tensor:
    """Every rank gets the same bits. With `overwrite`, the result may be `term` itself."""
    if axis.size == 2 and term.is_cpu and _private_torch.backend_name(axis.group, term.device) == "gloo":
        return _swap_and_add(term.contiguous(), axis)
    total = term if overwrite and term.is_contiguous() else term.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=axis.group)  # on NCCL it joins the current stream, and the host goes on
    return total


def _swap_and_add(term: Tensor, axis: MeshAxis) -> Tensor:
    """One message each way. Gloo's all-reduce takes several in turn, on another thread."""
    total, peer = torch.empty_like(term), 1 - axis.rank
    for work in (axis.group.recv([total], peer, 0), axis.group.send([term], peer, 0)):
        work.wait()
    return total.add_(term)
