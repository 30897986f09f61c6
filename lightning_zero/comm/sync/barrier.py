"""A barrier in the store that checks that all ranks have arrived, before a collective that cannot be cancelled."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_zero.comm.sync import timeouts
from lightning_zero.comm.sync.consensus import fresh_name, is_fake_backend
from lightning_zero.comm.sync.liveness import VERDICT_KEY, LivenessProbe
from lightning_zero.comm.sync.store import StoreLostError, backoff_loop
from lightning_zero.comm.sync.waiting import SyncPoint, Wait, with_caller
from lightning_zero.errors import RanksAbsentError

_ALL_CAME = "all came"
_SLOW_SECONDS = 0.2


class MonitoredBarrier:
    """A barrier that raises if a rank is missing. All ranks of the group must construct it together.

    Attributes:
        rank_timeout: The user's limit. Only the first rank applies it, since `if rank == 0:` is the usual mistake, and
            the others may be waiting for that rank to save or log.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout: timedelta) -> None:
        self.rank_timeout: timedelta | None = None
        self.ranks = dist.get_process_group_ranks(group)
        self.has_others = group.size() > 1 and not is_fake_backend()
        self.name = fresh_name(device, group)
        self._point = SyncPoint(self.name, self.ranks, timeout)
        self._is_first = group.rank() == 0
        self._next_rank = self.ranks[(group.rank() + 1) % group.size()]

    def sync_point(self, purpose: str) -> SyncPoint:
        """Make a `SyncPoint` for a series of collectives among the same ranks."""
        return SyncPoint(f"{self.name}/{purpose}", self.ranks, self._point.timeout)

    def __call__(self, call: str, reason: str, way_out: str, patient: bool = False) -> None:
        """Return once every rank has arrived, or raise `RanksAbsentError`.

        The message names the `call`, the `reason` that it needs every rank, and a `way_out`. A `patient` call is one to
        which all ranks are known to come, so `rank_timeout` does not apply.
        """
        if not self.has_others:
            return
        limit = self.rank_timeout if self._is_first and not patient else None
        try:
            while (wait := self._next_wait(call, limit)).store().read(VERDICT_KEY):
                pass  # that call has failed without this rank
            absence = self._attend(wait)
        except StoreLostError as error:
            absence = str(error)
        if absence:
            raise RanksAbsentError(with_caller(f"{call} needs every rank, since {reason}, but {absence}. {way_out}"))

    def after_failure(self, state: Mapping[str, int]) -> str | None:
        """Wait briefly for the other ranks after an exception.

        Return None if all arrive with the same `state`, and otherwise a clause that says what is wrong.
        """
        if not self.has_others:
            return None
        wait = self._next_wait("A save after an exception", timedelta(seconds=timeouts.AFTER_FAILURE_SECONDS))
        try:
            store = wait.store()
            for name, value in state.items():
                if store.setdefault(f"at/{name}", str(value)) != str(value):
                    store.setdefault(VERDICT_KEY, "the ranks stopped at different places")
            return self._attend(wait)
        except StoreLostError as error:
            return str(error)

    def _next_wait(self, call: str, limit: timedelta | None) -> Wait:
        self._point.enter()
        return Wait(self._point, call, limit, asks_after=_SLOW_SECONDS)

    def _attend(self, wait: Wait) -> str | None:
        store = wait.store()
        if store.add("count", 1) == len(self.ranks):
            store.setdefault(VERDICT_KEY, _ALL_CAME)
        probe = LivenessProbe(self._next_rank)
        for waited in backoff_loop():
            if verdict := store.read(VERDICT_KEY) or (wait.check() if waited > _SLOW_SECONDS else ""):
                break
            if failure := probe.failure():
                store.setdefault(VERDICT_KEY, f"{failure}, after {waited:.1f} s")
        return None if verdict == _ALL_CAME else verdict
