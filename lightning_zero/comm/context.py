"""The communication context of one model, and the pool from which models lease theirs."""

from __future__ import annotations

import weakref
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_zero import _private_torch
from lightning_zero.comm.collectives import Collectives, SoloCollectives
from lightning_zero.comm.gloo import GlooCollectives
from lightning_zero.comm.mesh import Mesh, Partition, new_group_of_all
from lightning_zero.comm.streams import InFlightQueue
from lightning_zero.comm.sync.barrier import MonitoredBarrier
from lightning_zero.comm.sync.consensus import AllReduceMax, DesyncCheck, TimedAllReduce, fresh_name
from lightning_zero.comm.sync.waiting import SyncPoint
from lightning_zero.comm.sync.watchdog import watch_plain_loop


class CommContext:
    """A process group over all ranks of the mesh, with its subgroups, which one sharded model uses at a time.

    Having its own group keeps a model's collectives from mixing with the user's or with another model's.
    """

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self.mesh = mesh
        self.device = device
        self.timeout: timedelta = _private_torch.group_timeout(mesh.group, device)
        self.group: dist.ProcessGroup = new_group_of_all(self.timeout)
        self.collectives = collectives_for(self.group, device)
        self.rank = self.collectives.rank
        self.size = self.collectives.size
        self.in_flight = InFlightQueue(self.collectives.max_in_flight)
        self._timed_all_reduce: TimedAllReduce | None = None
        self._holder: weakref.ref[object] | None = None
        self._barrier = MonitoredBarrier(self.group, device, self.timeout)
        self.desync_check = DesyncCheck(self.group, device, self._barrier.sync_point("announcements"))
        self._subgroups: dict[Partition, Collectives] = {}
        self._weight_collectives: Collectives | None = None

    @classmethod
    def lease(
        cls, holder: object, mesh: Mesh, device: torch.device, rank_timeout: timedelta | None = None
    ) -> CommContext:
        """Return a context that is free on every rank. It is held until `release()` or until `holder` is collected."""
        pool: list[CommContext] = mesh.group_cache.contexts
        taken = AllReduceMax([not comm._is_free(device) for comm in pool], device, mesh.group).read() if pool else []
        if all(taken):
            pool.append(cls(mesh, device))
        comm = pool[[*taken, 0].index(0)]
        comm.mesh = mesh
        comm._barrier.rank_timeout = rank_timeout
        comm._holder = weakref.ref(holder)
        return comm

    def timed_all_reduce(self) -> TimedAllReduce:
        """The first call creates a process group, so all ranks must make it together."""
        if self._timed_all_reduce is None:
            group = new_group_of_all(self.timeout, urgent_on=self.device)
            self._timed_all_reduce = TimedAllReduce(self._barrier.sync_point("rounds"), group, self.device)
        return self._timed_all_reduce

    def collectives_among(self, partition: Partition | None) -> Collectives:
        """Return the collectives of this rank's group in `partition`, or those of all ranks for None.

        The first call for a partition may create process groups, so all ranks must make it together.
        """
        if partition is None or partition.size == self.size:
            return self.collectives
        if partition not in self._subgroups:
            self._subgroups[partition] = collectives_for(partition.new_group(self.timeout), self.device)
        return self._subgroups[partition]

    def weight_collectives(self, collectives: Collectives) -> Collectives:
        """Return the collectives that all-gather the stepped weights of a bucket that is reduced by `collectives`.

        The next step begins with small collectives on this context's group, which must not queue behind the weights.
        On NCCL the weights take the job's own group, since another communicator would cost device memory, and since
        all ranks come to a step at the same place among their other collectives. Gloo's groups are cheap.
        """
        if collectives.group is not self.group:
            return collectives
        if self._weight_collectives is None:
            group = new_group_of_all(self.timeout) if self.collectives.blocks_host else self.mesh.group
            self._weight_collectives = collectives_for(group, self.device)
        return self._weight_collectives

    def release(self) -> None:
        self._holder = None

    def new_sync_point(self) -> SyncPoint:
        """Every rank calls it."""
        return self._barrier.sync_point(fresh_name(self.device, self.group))

    def start_watchdog(self) -> None:
        """For a plain loop, which has no Trainer run to start one. Every rank calls it."""
        if self._barrier.has_others:
            watch_plain_loop(fresh_name(self.device, self.group), self.timeout.total_seconds(), self.device)

    def _is_free(self, device: torch.device) -> bool:
        # Collectives that an exception left in flight would be matched with those of the next holder.
        expects = any(collectives.expected for collectives in (self.collectives, *self._subgroups.values()))
        in_flight = self.in_flight or expects or self.desync_check.is_waiting
        is_idle = not (in_flight or (self._timed_all_reduce and self._timed_all_reduce.failure))
        return self.device == device and is_idle and (self._holder is None or self._holder() is None)

    def barrier(self, call: str, way_out: str, patient: bool = False) -> None:
        """Return once every rank has arrived, or raise. The arguments are those of `MonitoredBarrier.__call__`."""
        self._barrier(call, "each holds a part of the optimizer state", way_out, patient)
        self.desync_check.verify()


def collectives_for(group: dist.ProcessGroup, device: torch.device) -> Collectives:
    if group.size() == 1:
        return SoloCollectives(group, device)
    # Gloo's sends take CPU tensors only.
    sends = device.type == "cpu" and _private_torch.backend_name(group, device) == "gloo"
    return GlooCollectives(group, device) if sends else Collectives(group, device)
