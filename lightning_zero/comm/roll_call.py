"""Finds out whether all ranks have come, since a collective that others never join cannot be taken back."""

from __future__ import annotations

import secrets
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_zero import _private_torch
from lightning_zero.comm.agreement import Tally, is_fake
from lightning_zero.errors import RanksAbsentError

ALONE_SECONDS = 20.0


class RollCall:
    """Every rank of the group builds one together."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout: timedelta) -> None:
        self._rank, self._size, self._timeout = group.rank(), group.size(), timeout
        # The store outlives a restarted job, so its keys need a name that is new each time.
        self.name = f"lightning_zero/{Tally([secrets.randbits(62)], device, group).read()[0]}"
        self._count = 0

    def __call__(self, call: str, reason: str, way_out: str, patient: bool = False) -> None:
        """Return once every rank has come, or raise.

        Unless it is `patient`, the first rank soon gives up when alone, since `if rank == 0:` is the usual cause.
        """
        if self._size == 1 or is_fake():
            return
        store, key, start = _private_torch.default_store(), f"{self.name}/{self._count}", time.monotonic()
        present = store.add(key, 1)
        while present < self._size:
            waited, hasty = time.monotonic() - start, not patient and self._rank == 0 and present == 1
            if waited > (ALONE_SECONDS if hasty else self._timeout.total_seconds()):
                if store.add(key, -1) + 1 < self._size:
                    raise RanksAbsentError(
                        f"{call} needs every rank, since {reason}, but only {present} of {self._size} came within "
                        f"{waited:.0f} s. {way_out}"
                    )
                present = store.add(key, 1)  # the last rank came just in time
            else:
                time.sleep(min(0.001 + waited / 10, 0.2))
                present = store.add(key, 0)
        self._count += 1
