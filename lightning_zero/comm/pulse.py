"""For ranks that wait in the store, where a killed rank looks like a slow one."""

from __future__ import annotations

import time

import torch
import torch.distributed as dist

from lightning_zero import _private_torch

_TAG = 2**31 - 2  # that nobody sends under
_INTERVAL_SECONDS = 1.0


class Pulse:
    """Of the next rank in a ring, so that each has one rank that asks after it. Only gloo can tell."""

    def __init__(self, rank: int) -> None:
        self._rank, self._felt_at = rank, time.monotonic()

    def loss(self) -> str | None:
        """Words for it, if that rank has ended. Call it as often as you like: it looks once a second."""
        world = dist.group.WORLD
        if world is None or time.monotonic() < self._felt_at + _INTERVAL_SECONDS:
            return None
        self._felt_at = time.monotonic()
        if _private_torch.backend_name(world, torch.device("cpu")) != "gloo":
            return None
        try:
            world.recv([torch.empty(1, device="cpu")], self._rank, _TAG)  # refused at once if the connection has closed
        except RuntimeError:
            return f"rank {self._rank} has ended"
        return None
