"""A process group of our own, so that our collectives never mix with the user's or with another model's."""

from __future__ import annotations

import weakref
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_zero import _private_torch
from lightning_zero.comm.agreement import Tally
from lightning_zero.comm.collectives import Collectives, SoloCollectives, collectives_for
from lightning_zero.comm.lockstep import Lockstep
from lightning_zero.comm.partition import Partition
from lightning_zero.comm.roll_call import RollCall
from lightning_zero.comm.rounds import Rounds
from lightning_zero.comm.transfer import Window

_pools: weakref.WeakKeyDictionary[dist.ProcessGroup, list[Channel]] = weakref.WeakKeyDictionary()


class Channel:
    """All ranks, on a group that one sharded model uses at a time."""

    def __init__(self, world: dist.ProcessGroup, device: torch.device) -> None:
        self.device = device
        self.timeout: timedelta = _private_torch.group_timeout(world, device)
        self.group: dist.ProcessGroup = dist.new_group(timeout=self.timeout)
        self.collectives = collectives_for(self.group, device)
        self.rank, self.size = self.collectives.rank, self.collectives.size
        self.window = Window(self.collectives.window_size)
        self.lockstep = Lockstep(self.group, device)
        self._rounds: Rounds | None = None
        self._holder: weakref.ref[object] | None = None
        self._roll_call = RollCall(self.group, device, self.timeout)
        self._subgroups: dict[Partition, Collectives] = {}

    @classmethod
    def lease(cls, holder: object, device: torch.device) -> Channel:
        """A channel that is free on every rank, held until `release()` or until `holder` is collected."""
        world = dist.group.WORLD
        assert world is not None
        pool = _pools.setdefault(world, [])
        taken = Tally([not channel._is_free(device) for channel in pool], device).read() if pool else []
        if all(taken):
            pool.append(cls(world, device))
        channel = pool[[*taken, 0].index(0)]
        channel._holder = weakref.ref(holder)
        return channel

    def rounds(self) -> Rounds:
        """Every rank makes the first call together."""
        if self._rounds is None:
            self._rounds = Rounds(self._roll_call.name, self.device, self.timeout)
        return self._rounds

    def collectives_among(self, partition: Partition | None) -> Collectives:
        """On this rank's group, or on all ranks for None. Every rank makes the first call for a partition together."""
        if partition is None or partition.size == self.size:
            return self.collectives
        if partition not in self._subgroups:
            make = SoloCollectives if partition.size == 1 else collectives_for
            self._subgroups[partition] = make(partition.new_group(self.timeout), self.device)
        return self._subgroups[partition]

    def release(self) -> None:
        self._holder = None

    def _is_free(self, device: torch.device) -> bool:
        # Transfers that an exception left behind would pair up with the next holder's.
        expects = any(collectives.expected for collectives in (self.collectives, *self._subgroups.values()))
        in_flight = self.window or expects or self.lockstep.is_waiting
        is_idle = not (in_flight or (self._rounds and self._rounds.failure))
        return self.device == device and is_idle and (self._holder is None or self._holder() is None)

    def roll_call(self, call: str, way_out: str, patient: bool = False) -> None:
        """Return once every rank has come, or raise."""
        self._roll_call(call, "each holds a part of the optimizer state", way_out, patient)
        self.lockstep.verify()
