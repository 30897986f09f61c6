"""Notices when ranks are about to do different things, which would otherwise hang or blend their results."""

from __future__ import annotations

import zlib
from typing import NamedTuple

import torch
import torch.distributed as dist

from lightning_zero.comm import progress, streams
from lightning_zero.comm.agreement import Tally


class Claim(NamedTuple):
    """Something that must be the same on every rank."""

    value: bytes
    complaint: str


class Lockstep:
    """Before each backward pass and each step, every rank announces a few claims in one small all-reduce.

    Announcements all have one size, so they pair up even when the collectives that follow them would not.
    """

    SIZE = 3

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, self._device = group, device
        self._pending: tuple[Tally, tuple[Claim, ...]] | None = None
        self._is_aborted = False

    @property
    def is_waiting(self) -> bool:
        """Whether an announcement may still be unanswered. On a GPU the last step's is never read."""
        return self._is_aborted or (self._pending is not None and not self._pending[0].is_done())

    def announce(self, *claims: Claim) -> None:
        """The first claim tells which collectives follow."""
        self.verify()
        digests = [zlib.crc32(claim.value) for claim in claims] + [0] * (self.SIZE - len(claims))
        progress.count(self._group)
        tally = Tally([*digests, *(-digest for digest in digests)], self._device, self._group)
        tally.prefetch()
        self._pending = tally, claims

    def verify_before_blocking(self) -> None:
        """Waiting for a CPU collective blocks the host, and there would be no later chance. On a GPU there is."""
        if not streams.has_streams(self._device):
            self.verify()

    def verify(self) -> None:
        """On a GPU this waits for the work that came before the announcement, not for what was queued since."""
        if self._pending is not None:
            (tally, claims), self._pending = self._pending, None
            extremes = tally.read()
            for index, claim in enumerate(claims):
                if extremes[index] != -extremes[index + self.SIZE]:
                    if index == 0 and streams.has_streams(self._device):
                        self._is_aborted = True
                        self._group.abort()  # they are queued already, and would hold up the device for ever
                    raise RuntimeError(claim.complaint)
