"""Finds out whether all ranks have come, since a collective that others never join cannot be taken back."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_zero.comm.agreement import fresh_name, is_fake
from lightning_zero.comm.board import Board, StoreLostError
from lightning_zero.comm.progress import Position
from lightning_zero.comm.pulse import Pulse
from lightning_zero.comm.waiting import naps
from lightning_zero.errors import RanksAbsentError

ALONE_SECONDS = 20.0
WAITING_KEY = "waiting"

_ALL_CAME = "all came"
_POST_AFTER_SECONDS = 0.2


def verdict_key(number: int) -> str:
    return f"{number}/verdict"


class RollCall:
    """Every rank of the group builds one together. The first that knows how a call ends decides that for all."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout: timedelta) -> None:
        self._rank, self._size, self._seconds = group.rank(), group.size(), timeout.total_seconds()
        self.has_others = self._size > 1 and not is_fake()
        self.name = fresh_name(device, group)
        self._number, self._neighbour = 0, dist.get_global_rank(group, (self._rank + 1) % self._size)

    def __call__(
        self, call: str, reason: str, way_out: str, patient: bool = False, position: Position | None = None
    ) -> None:
        """Return once every rank has come, or raise.

        Unless it is `patient`, the first rank soon gives up when alone, since `if rank == 0:` is the usual cause.
        A `position` lets the `Lookout` of a rank that is past it end the wait.
        """
        if not self.has_others:
            return
        board = Board(self.name, self._seconds)
        try:
            while board.read(verdict_key(self._number)):  # another rank was here alone
                self._number += 1
            absence = self._attend(board, self._seconds, not patient and self._rank == 0, position)
        except StoreLostError as error:
            absence = str(error)
        if absence:
            raise RanksAbsentError(f"{call} needs every rank, since {reason}, but {absence}. {way_out}")

    def after_failure(self, position: Position, state: Mapping[str, int]) -> str | None:
        """For ranks that an exception has stopped: None if all soon come, from one place, or else what is amiss."""
        if not self.has_others:
            return None
        board = Board(self.name, seconds := min(ALONE_SECONDS, self._seconds))
        try:
            for name, value in {**position, **state}.items():
                if board.claim(f"{self._number}/at/{name}", str(value)) != str(value):
                    board.claim(verdict_key(self._number), "the ranks stopped at different places")
            return self._attend(board, seconds, False, position)
        except StoreLostError as error:
            return str(error)

    def _attend(self, board: Board, seconds: float, hasty: bool, position: Position | None) -> str | None:
        number, self._number = self._number, self._number + 1
        key, count = verdict_key(number), f"{number}/present"
        verdict = board.claim(key, _ALL_CAME) if board.add(count, 1) == self._size else ""
        pulse = Pulse(self._neighbour)
        for waited in naps():
            if verdict := verdict or board.read(key):
                break
            if position is not None and waited > _POST_AFTER_SECONDS:
                board.write(WAITING_KEY, json.dumps([number, self._rank, position]))
                position = None
            if waited > seconds or (hasty and waited > ALONE_SECONDS and board.add(count, 0) == 1):
                board.claim(key, f"only {board.add(count, 0)} of {self._size} came within {waited:.0f} s")
            if loss := pulse.loss():
                board.claim(key, loss)
        return None if verdict == _ALL_CAME else verdict
