"""How far a rank has come, in collectives. One that is ahead of another has passed the place where the other stands.

For ranks that wait in the store, where a killed rank looks like a slow one.
"""

from __future__ import annotations

import time
import weakref

import torch
import torch.distributed as dist

from lightning_zero import _private_torch

Position = dict[str, int]  # collectives started, by the name of their group

_counts: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()
_ignored: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def count(group: dist.ProcessGroup | None = None) -> None:
    """Note a collective that this rank is about to start. NCCL keeps count itself; gloo's includes lone sends."""
    if isinstance(group := group or dist.group.WORLD, dist.ProcessGroup):
        _counts[group] = _counts.get(group, 0) + 1


def ignore(group: dist.ProcessGroup) -> None:
    """For a group whose collectives run in the background, and so say nothing of where a rank's program is."""
    _ignored.add(group)


class Progress:
    """Counts from its creation, since an earlier failure may have left the ranks' totals apart. For any thread."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._totals()

    def position(self) -> Position:
        return {name: total - self._start.get(name, 0) for name, total in self._totals().items()}

    def is_past(self, other: Position) -> bool:
        return any(own > other.get(name, own) for name, own in self.position().items())

    def _totals(self) -> Position:
        return {
            group.group_name: _private_torch.nccl_collectives(group, self._device) or _counts.get(group, 0)
            for group in _private_torch.process_groups()
            if group not in _ignored
        }


_TAG = 2**31 - 2  # that nobody sends under
_INTERVAL_SECONDS = 1.0


class LivenessProbe:
    """Of the next rank in a ring, so that each has one rank that asks after it. Only gloo can tell."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._probed_at = time.monotonic()

    def loss(self) -> str | None:
        """Words for it, if that rank has ended. Call it as often as you like: it looks once a second."""
        world = dist.group.WORLD
        if world is None or time.monotonic() < self._probed_at + _INTERVAL_SECONDS:
            return None
        self._probed_at = time.monotonic()
        if _private_torch.backend_name(world, torch.device("cpu")) != "gloo":
            return None
        try:
            world.recv([torch.empty(1, device="cpu")], self._rank, _TAG)  # refused at once if the connection has closed
        except RuntimeError:
            return f"rank {self._rank} has ended"
        return None
