"""Backward passes in which the model's own layers exchange data between ranks that have different batches."""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate

from lightning_zero.core.reduction import Reduction, Task
from lightning_zero.core.slots import NEVER


class GatedReduction(Reduction):
    """Each bucket goes between the same two exchanges on every rank, ready or not.

    Otherwise a rank with an unused parameter would hold a bucket back, and wait in an exchange for a rank that waits
    for that bucket. Until their places have been observed, buckets go at the end.
    """

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        places = [0] * len(task.buckets)
        for slot in self._expected:
            position = self._position[slot.key]
            places[position] = max(places[position], slot.exchanges)
        self._places = list(accumulate(places, max))
        self._moments: list[int] = []  # of the exchanges
        self._allowed, self._allows_late = bisect_right(self._places, 0), True

    def arrive(self, key: int) -> None:
        if self._countdown[key] < NEVER // 2:
            self._late[self._position[key]] = True  # until it is sent
        super().arrive(key)

    def before_exchange(self) -> None:
        while self._sent < self._allowed:
            self._send_next()
        self._moments.append(len(self._arrived))
        self._allowed = bisect_right(self._places, len(self._moments))

    def _exchanges_before(self, moment: int) -> int:
        return NEVER if moment == NEVER else bisect_right(self._moments, moment)
