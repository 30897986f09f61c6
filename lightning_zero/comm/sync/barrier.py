"""A barrier in the store that checks that all ranks have arrived, before a collective that cannot be cancelled."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_zero.comm.sync.consensus import fresh_name, is_fake_backend
from lightning_zero.comm.sync.liveness import LivenessProbe, Position
from lightning_zero.comm.sync.store import Store, StoreLostError, backoff_loop
from lightning_zero.comm.sync.timeouts import ALONE_SECONDS
from lightning_zero.errors import RanksAbsentError

WAITING_KEY = "waiting"

_ALL_CAME = "all came"
_POST_AFTER_SECONDS = 0.2


def verdict_key(number: int) -> str:
    return f"{number}/verdict"


class MonitoredBarrier:
    """A barrier that raises if a rank is missing. All ranks of the group must construct it together.

    Each call has one *verdict* in the store. The first rank that knows the outcome writes it, and all ranks follow it.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout: timedelta) -> None:
        self._rank = group.rank()
        self._size = group.size()
        self._seconds = timeout.total_seconds()
        self.has_others = self._size > 1 and not is_fake_backend()
        self.name = fresh_name(device, group)
        self._number = 0
        self._next_rank = dist.get_global_rank(group, (self._rank + 1) % self._size)

    def __call__(
        self, call: str, reason: str, way_out: str, patient: bool = False, position: Position | None = None
    ) -> None:
        """Return once every rank has arrived, or raise `RanksAbsentError`.

        The message names the `call`, the `reason` that it needs every rank, and a `way_out`. Unless it is `patient`,
        rank 0 gives up after `ALONE_SECONDS` if no other rank has arrived, since `if rank == 0:` is the usual cause.
        With a `position`, the `Watchdog` of a rank that is already past it can end the wait.
        """
        if not self.has_others:
            return
        store = Store(self.name, self._seconds)
        try:
            while store.read(verdict_key(self._number)):  # skip the calls that failed without this rank
                self._number += 1
            absence = self._attend(store, self._seconds, not patient and self._rank == 0, position)
        except StoreLostError as error:
            absence = str(error)
        if absence:
            raise RanksAbsentError(f"{call} needs every rank, since {reason}, but {absence}. {way_out}")

    def after_failure(self, position: Position, state: Mapping[str, int]) -> str | None:
        """Wait briefly for the other ranks after an exception.

        Return None if all arrive with the same `position` and `state`, and otherwise a clause that says what is wrong.
        """
        if not self.has_others:
            return None
        store = Store(self.name, seconds := min(ALONE_SECONDS, self._seconds))
        try:
            for name, value in {**position, **state}.items():
                if store.setdefault(f"{self._number}/at/{name}", str(value)) != str(value):
                    store.setdefault(verdict_key(self._number), "the ranks stopped at different places")
            return self._attend(store, seconds, False, position)
        except StoreLostError as error:
            return str(error)

    def _attend(self, store: Store, seconds: float, hasty: bool, position: Position | None) -> str | None:
        number = self._number
        self._number = self._number + 1
        key = verdict_key(number)
        count = f"{number}/present"
        verdict = store.setdefault(key, _ALL_CAME) if store.add(count, 1) == self._size else ""
        probe = LivenessProbe(self._next_rank)
        for waited in backoff_loop():
            if verdict := verdict or store.read(key):
                break
            if position is not None and waited > _POST_AFTER_SECONDS:
                store.write(WAITING_KEY, json.dumps([number, self._rank, position]))
                position = None
            if waited > seconds or (hasty and waited > ALONE_SECONDS and store.add(count, 0) == 1):
                store.setdefault(key, f"only {store.add(count, 0)} of {self._size} came within {waited:.0f} s")
            if failure := probe.failure():
                store.setdefault(key, failure)
        return None if verdict == _ALL_CAME else verdict
