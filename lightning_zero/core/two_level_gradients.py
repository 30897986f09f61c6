"""Sharded gradients of which every host has a copy."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_zero.comm.transfer import Transfer
from lightning_zero.comm.two_level import TwoLevelCollectives
from lightning_zero.core.gradients import MovedGradient, ShardedGradients


class TwoLevelGradients(ShardedGradients):
    """Micro-batches add up on each host, and the sum crosses the link once, when DDP would reduce."""

    collectives: TwoLevelCollectives
    _copies_differ = False

    def send(self) -> Transfer:
        self._copies_differ = self.mid_window
        if self.mid_window:
            return super().send()
        held = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        return self.collectives.lane.run(super().send, self._average_copies, held, self.collectives.device)

    def settle(self) -> None:
        if self._copies_differ:
            self._copies_differ = False
            self._average_copies()

    def move_out(self) -> Iterator[MovedGradient]:
        self.settle()
        return super().move_out()

    def _average_copies(self) -> None:
        travelling = self._chunk.to(self._wire_dtype)
        self.collectives.average_copies(travelling).wait()
        self._chunk.copy_(travelling)
