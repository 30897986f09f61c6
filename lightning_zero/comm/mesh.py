"""The mesh: how the ranks are grouped for data, tensor, context and expert parallelism and for sharding.

A `Topology` gives the sizes, a `Mesh` lays them over the ranks, and a `MeshAxis` is this rank's group along one axis.
The collectives that a model's layers run along an axis are here too.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.loopback import LOOPBACK, network_identity
from lightning_zero.comm.sync.barrier import MonitoredBarrier
from lightning_zero.comm.sync.consensus import fail_together, is_fake_backend, same_everywhere
from lightning_zero.comm.sync.waiting import SyncPoint
from lightning_zero.errors import SetupError


@dataclass(frozen=True)
class Partition:
    """A division of all ranks into disjoint groups. Only `new_group` communicates."""

    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def by(cls, world_size: int, key: Callable[[int], Hashable]) -> Partition:
        """Group the ranks that have the same key."""
        groups: dict[Hashable, list[int]] = {}
        for rank in range(world_size):
            groups.setdefault(key(rank), []).append(rank)
        return cls(tuple(map(tuple, groups.values())))

    @property
    def size(self) -> int:
        """The number of ranks in one group."""
        return len(self.groups[0])

    @property
    def is_even(self) -> bool:
        return all(len(group) == self.size for group in self.groups)

    def group_of(self, rank: int) -> tuple[int, ...]:
        return self.groups[self._positions[rank][0]]

    def position_of(self, rank: int) -> int:
        return self._positions[rank][1]

    @cached_property
    def across(self) -> Partition:
        """The transposed partition, which groups the ranks that have the same position in their groups."""
        return Partition(tuple(zip(*self.groups, strict=True)))

    def cut_by(self, key: Callable[[int], Hashable]) -> Partition:
        """Subdivide each group by `key`."""
        return Partition.by(len(self._positions), lambda rank: (self._positions[rank][0], key(rank)))

    def new_group(self, timeout: timedelta, lazy: bool = False) -> dist.ProcessGroup:
        """Create a process group for each group, and return this rank's. Every rank calls it.

        A `lazy` group gets its NCCL communicator only if it is ever used. A group of one rank is always lazy.
        """
        world = _job_group()
        bound = world.bound_device_id
        # With a bound device, torch at once splits the world's communicator, by a method that only NCCL has.
        if bound is not None and (lazy or self.size == 1 or _private_torch.backend_name(world, bound) == "gloo"):
            world.bound_device_id = None
        try:
            return _private_torch.new_disjoint_group(self.groups, self._positions[dist.get_rank()][0], timeout)
        finally:
            world.bound_device_id = bound

    @cached_property
    def _positions(self) -> dict[int, tuple[int, int]]:
        return {rank: (number, i) for number, group in enumerate(self.groups) for i, rank in enumerate(group)}


@dataclass
class AxisGroups:
    """The process groups and the barrier that the ranks along one axis have created together."""

    group: dist.ProcessGroup
    barrier: MonitoredBarrier
    sync_point: SyncPoint
    cpu_group: Any = None  # a gloo group of the same ranks, if `connect_on_cpu` has made one


@dataclass
class GroupCache:
    """Every process group that we have made. Groups cost time and device memory, so later models reuse them."""

    axes: dict[tuple[Partition, torch.device], AxisGroups] = field(default_factory=dict)
    for_users: dict[Partition, dist.ProcessGroup] = field(default_factory=dict)
    contexts: list[Any] = field(default_factory=list)  # see `CommContext.lease`


_caches: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupCache] = weakref.WeakKeyDictionary()


def _job_group() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _group_cache() -> GroupCache:
    return _caches.setdefault(_job_group(), GroupCache())


def new_group_of_all(timeout: timedelta, urgent_on: torch.device | None = None) -> dist.ProcessGroup:
    """Create a group whose collectives cannot mix with any others. A rank that is alone needs none.

    With `urgent_on`, NCCL's kernels on that device start ahead of those that are waiting on other streams.
    """
    world = _job_group()
    if world.size() == 1:
        return world
    is_urgent = urgent_on is not None and urgent_on.type == "cuda" and dist.get_backend() == "nccl"
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True) if is_urgent else None
    return dist.new_group(timeout=timeout, pg_options=options)


def group_for_users(partition: Partition, device: torch.device) -> dist.ProcessGroup:
    """Return this rank's group for the collectives of the user's own code, if it has any. Every rank calls it."""
    known = _group_cache().for_users
    if partition not in known:
        known[partition] = partition.new_group(_private_torch.group_timeout(_job_group(), device), lazy=True)
    return known[partition]


@dataclass(frozen=True)
class Topology:
    """How a model is spread over the ranks.

    Args:
        tensor_parallel_size: This many consecutive ranks split each layer, and get the same batch.
        expert_parallel_size: This many ranks, each with tokens of its own, divide the experts among them.
        context_parallel_size: This many ranks, or tensor-parallel groups, get the same batch and divide its tokens.
    """

    tensor_parallel_size: int = 1
    expert_parallel_size: int = 1
    context_parallel_size: int = 1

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
        """Which of those batches this rank has: a `DistributedSampler`'s `rank`."""
        return Mesh.of(self).data_rank


class MeshAxis:
    """This rank's group along one axis, for the collectives inside a model. Gradient buckets never use it."""

    group: dist.ProcessGroup
    barrier: MonitoredBarrier
    sync_point: SyncPoint
    device: torch.device

    def __init__(self, partition: Partition, rank: int) -> None:
        self.partition = partition
        self.size = partition.size
        self.rank = partition.position_of(rank)

    def connect(self, device: torch.device) -> MeshAxis:
        """Create the process group, or reuse that of an earlier model. Every rank of the mesh calls it."""
        known = _group_cache().axes
        if (self.partition, device) not in known:
            timeout = _private_torch.group_timeout(_job_group(), device)
            group = self.partition.new_group(timeout)
            barrier = MonitoredBarrier(group, device, timeout)
            known[self.partition, device] = AxisGroups(group, barrier, barrier.sync_point("layers"))
        self._groups = known[self.partition, device]
        self.group = self._groups.group
        self.barrier = self._groups.barrier
        self.sync_point = self._groups.sync_point
        self.device = device
        return self

    def connect_on_cpu(self) -> None:
        """Create the gloo group for `all_gather_on_cpu`, unless it exists. Every rank of the mesh calls it."""
        if self._groups.cpu_group is not None or is_fake_backend():
            return
        # Gloo picks an interface by the host's name, which may not resolve in a job that otherwise uses only NCCL.
        is_local = same_everywhere(network_identity(), self.device, self.group)
        address = LOOPBACK if is_local and "GLOO_SOCKET_IFNAME" not in os.environ else None
        store = dist.PrefixStore(f"{self.barrier.name}/hosts", _private_torch.default_store())
        with fail_together(_no_gloo, self.device):
            group = _private_torch.new_gloo_group(store, self.rank, self.size, self.sync_point.timeout, address)
        self._groups.cpu_group = group

    def all_gather_on_cpu(
        self, message: Tensor, what: str, limit: timedelta | None, explain: Callable[[str], str]
    ) -> list[Tensor]:
        """All-gather small CPU tensors of one size. The other arguments are those of `SyncPoint.wait_for`.

        They go over a gloo group, so they never wait for the work that is queued on the device.
        """
        if is_fake_backend():
            return [message] * self.size
        group = self._groups.cpu_group
        messages = [torch.empty_like(message) for _ in range(self.size)]
        self.sync_point.enter(self.group)
        self.sync_point.wait_for(group.allgather([messages], [message]), group, None, what, limit, explain)
        return messages

    def __deepcopy__(self, memo: Any) -> MeshAxis:
        return self

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(
            "A model that is split over ranks cannot be pickled. Save `lightning_zero.full_state_dict(model)`, or "
            "pickle it inside `lightning_zero.gathered(model)`."
        )


def _no_gloo(error: Exception) -> str:
    return (
        f"Ranks that share a batch compare it over gloo, beside NCCL too, and gloo could not connect: {error}\n"
        "Set `GLOO_SOCKET_IFNAME` to a network interface on which the hosts reach each other."
    )


@dataclass(frozen=True)
class Mesh:
    """A topology laid over the ranks, as one rank sees it. Nothing communicates until an axis is connected."""

    topology: Topology
    world_size: int
    rank: int
    shard_size: int | None = None

    @classmethod
    def of(cls, topology: Topology, shard_size: int | None = None) -> Mesh:
        """Return the mesh over all ranks of the running job, or over one rank if there is no process group."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls(topology, 1, 0, shard_size)
        return cls(topology, dist.get_world_size(), dist.get_rank(), shard_size)

    def __post_init__(self) -> None:
        require_divisor("tensor_parallel_size", self.topology.tensor_parallel_size, self.world_size, "ranks")
        groups = "ranks" if self.topology.tensor_parallel_size == 1 else "tensor-parallel groups"
        require_divisor("context_parallel_size", self.topology.context_parallel_size, self.replica_size, groups)
        require_divisor("shard_size", self.shard_size or 1, self.world_size, "ranks")

    @property
    def group(self) -> dist.ProcessGroup:
        """The process group of all the mesh's ranks."""
        return _job_group()

    @property
    def group_cache(self) -> GroupCache:
        return _group_cache()

    @property
    def replica_size(self) -> int:
        """How many ranks hold the same slice of a layer. Inside the blocks, each of them has other tokens."""
        return self.world_size // self.topology.tensor_parallel_size

    @property
    def data_size(self) -> int:
        return self.replica_size // self.topology.context_parallel_size

    @property
    def data_rank(self) -> int:
        return self.rank // (self.world_size // self.data_size)

    @cached_property
    def tensor(self) -> MeshAxis:
        size = self.topology.tensor_parallel_size
        return MeshAxis(Partition.by(self.world_size, lambda rank: rank // size), self.rank)

    @cached_property
    def context(self) -> MeshAxis:
        """The ranks that hold the same slice of each layer, and divide the tokens of one batch."""
        return self._neighbouring_replicas(self.topology.context_parallel_size)

    @cached_property
    def batch(self) -> MeshAxis:
        """The consecutive ranks that get the same batch: the tensor and context axes together."""
        if self.context.size == 1 or self.tensor.size == 1:
            return self.tensor if self.context.size == 1 else self.context
        size = self.tensor.size * self.context.size
        return MeshAxis(Partition.by(self.world_size, lambda rank: rank // size), self.rank)

    @cached_property
    def data(self) -> MeshAxis:
        """One rank for each different batch."""
        return MeshAxis(self.batch.partition.across, self.rank)

    @cached_property
    def expert(self) -> MeshAxis:
        """The ranks that divide the experts among them."""
        size = self.topology.expert_parallel_size
        require_divisor("expert_parallel_size", size, self.replica_size, "data-parallel ranks")
        return self._neighbouring_replicas(size)

    def _neighbouring_replicas(self, size: int) -> MeshAxis:
        tensor = self.topology.tensor_parallel_size
        return MeshAxis(Partition.by(self.world_size, lambda rank: (rank % tensor, rank // (tensor * size))), self.rank)

    def shard_groups(self, replicas: Partition | None) -> Partition | None:
        """Return the shard axis for parameters that have these replicas. In both, None stands for all ranks."""
        return shard_groups(replicas, self.world_size, self.shard_size)

    def replicate_groups(self, replicas: Partition | None) -> Partition | None:
        """Return the replicate axis of hybrid sharding: the ranks that hold the same shard. None if no two do."""
        within = self.shard_groups(replicas)
        if within is None or within.size == (replicas.size if replicas else self.world_size):
            return None
        return _holders_of_same_shard(replicas, within)


@lru_cache(maxsize=64)
def _holders_of_same_shard(replicas: Partition | None, within: Partition) -> Partition:
    return within.across if replicas is None else replicas.cut_by(within.position_of)


@lru_cache(maxsize=64)
def shard_groups(replicas: Partition | None, world_size: int, shard_size: int | None) -> Partition | None:
    """Group the ranks that shard a bucket: its replicas within one block of `shard_size` ranks. None means all."""
    if shard_size is None or shard_size == world_size:
        return replicas
    groups = (replicas or Partition((tuple(range(world_size)),))).cut_by(lambda rank: rank // shard_size)
    if not groups.is_even:
        raise SetupError(
            f"`shard_size={shard_size}` would cut some parameters into more pieces than others. It must divide the "
            f"{world_size} ranks, and be a multiple of the number of ranks that split a layer."
        )
    return groups


def require_divisor(name: str, size: int, total: int, what: str) -> None:
    if total % size:
        sizes = ", ".join(str(size) for size in range(1, total + 1) if total % size == 0)
        raise SetupError(f"`{name}={size}` does not divide the number of {what}, {total}. These would: {sizes}.")


def all_reduce_activation(term: Tensor, axis: MeshAxis, overwrite: bool) -> Tensor:
    """Sum an activation over an axis, to the same bits on every rank. With `overwrite`, `term` may hold the result."""
    if axis.size == 2 and term.is_cpu and _private_torch.backend_name(axis.group, term.device) == "gloo":
        return _swap_and_add(term.contiguous(), axis)
    total = term if overwrite and term.is_contiguous() else term.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=axis.group)  # on NCCL it joins the current stream, and the host goes on
    return total


def _swap_and_add(term: Tensor, axis: MeshAxis) -> Tensor:
    """Sum over two ranks with one message each way. Gloo's all-reduce sends several in sequence, on another thread."""
    total = torch.empty_like(term)
    peer = 1 - axis.rank
    for work in (axis.group.recv([total], peer, 0), axis.group.send([term], peer, 0)):
        work.wait()
    return total.add_(term)
