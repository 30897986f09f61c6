"""A process group of our own, so that our collectives never mix with the user's or with another model's."""

from __future__ import annotations

import secrets
import time
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_zero import _private_torch
from lightning_zero.comm.agreement import Tally, is_fake
from lightning_zero.comm.collectives import collectives_for
from lightning_zero.comm.lockstep import Lockstep
from lightning_zero.comm.rounds import Rounds
from lightning_zero.comm.transfer import Window
from lightning_zero.errors import RanksAbsentError

ALONE_SECONDS = 20.0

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
        # The store outlives a restarted job, so its keys need a name that is new each time.
        self._name = f"lightning_zero/{Tally([secrets.randbits(62)], device, self.group).read()[0]}"
        self._roll_calls = 0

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
            self._rounds = Rounds(self._name, self.device, self.timeout)
        return self._rounds

    def release(self) -> None:
        self._holder = None

    def _is_free(self, device: torch.device) -> bool:
        # Transfers that an exception left behind would pair up with the next holder's.
        in_flight = self.window or self.collectives.expected or self.lockstep.is_waiting
        is_idle = not (in_flight or (self._rounds and self._rounds.failure))
        return self.device == device and is_idle and (self._holder is None or self._holder() is None)

    def roll_call(self, call: str, way_out: str, patient: bool = False) -> None:
        """Return once every rank has come, or raise: a collective that others never join cannot be taken back.

        Unless it is `patient`, rank 0 soon gives up when it is alone, since `if rank == 0: save()` is the usual cause.
        """
        if self.size == 1 or is_fake():
            return
        store, key, start = _private_torch.default_store(), f"{self._name}/{self._roll_calls}", time.monotonic()
        present = store.add(key, 1)
        while present < self.size:
            waited, hasty = time.monotonic() - start, not patient and self.rank == 0 and present == 1
            if waited > (ALONE_SECONDS if hasty else self.timeout.total_seconds()):
                if store.add(key, -1) + 1 < self.size:
                    raise RanksAbsentError(
                        f"{call} needs every rank, since each holds a part of the optimizer state, but only "
                        f"{present} of {self.size} came within {waited:.0f} s. {way_out}"
                    )
                present = store.add(key, 1)  # the last rank came just in time
            else:
                time.sleep(min(0.001 + waited / 10, 0.2))
                present = store.add(key, 0)
        self._roll_calls += 1
        self.lockstep.verify()
