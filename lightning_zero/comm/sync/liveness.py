"""Tells a slow rank from one that will never arrive, since in the store the two look alike.

`Progress` counts the collectives that a rank has started: a rank that is ahead of a waiting one has skipped the place
where that one waits. `LivenessProbe` finds out whether a rank's process has ended.
"""

from __future__ import annotations

import contextlib
import sys
import time
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_zero import _private_torch

VERDICT_KEY = "verdict"  # see `waiting.Wait`
sync_points: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # each `SyncPoint`, by its name

_ANY_ON_WORLD = "any on the world"  # gloo's own count, which has the user's collectives, and also sends and receives
_BLOCKING_CALLS = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")
_probes: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()

Position = dict[str, int]  # collectives started, by the name of their group

_counts: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()
_ignored: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def count(group: dist.ProcessGroup | None = None) -> None:
    """Count a collective that this rank is about to start.

    NCCL keeps such a count itself. Gloo's is of no use, since it includes point-to-point sends.
    """
    if isinstance(group := group or dist.group.WORLD, dist.ProcessGroup):
        _counts[group] = _counts.get(group, 0) + 1


def ignore(group: dist.ProcessGroup) -> None:
    """Leave out a group whose collectives run in the background, and so say nothing of where a rank's program is."""
    _ignored.add(group)


class Progress:
    """Counts the collectives that this rank has started on each group. Any thread may use it.

    It counts from its own creation, since an earlier failure may have left the ranks with different totals.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._totals()

    def position(self) -> Position:
        return {name: total - self._start.get(name, 0) for name, total in self._totals().items()}

    def own_position(self) -> Position:
        """The position without gloo's own count, which may differ between ranks that are at the same place."""
        return {name: total for name, total in self.position().items() if name != _ANY_ON_WORLD}

    def is_past(self, other: Position) -> bool:
        """Whether this rank has started a collective that the rank at `other` has not."""
        position = self.position() if _is_in_a_collective() else self.own_position()
        return any(own > other.get(name, own) for name, own in position.items())

    def _totals(self) -> Position:
        totals: Position = {
            group.group_name: _private_torch.collectives_started(group, self._device, "nccl") or _counts.get(group, 0)
            for group in _private_torch.process_groups()
            if group not in _ignored
        }
        if (world := dist.group.WORLD) is not None:
            totals[_ANY_ON_WORLD] = _private_torch.collectives_started(world, self._device, "gloo") - _probes.get(
                world, 0
            )
        return totals


def _is_in_a_collective() -> bool:
    """Whether some thread is blocked in one of the collectives of `torch.distributed`, on the default group."""
    return any(
        frame.f_globals.get("__name__") == dist.distributed_c10d.__name__
        and frame.f_code.co_name.startswith(_BLOCKING_CALLS)
        and frame.f_locals.get("group") in (None, dist.group.WORLD)
        for frame in sys._current_frames().values()
    )


_TAG = 2**31 - 2  # no rank sends under this tag
_INTERVAL_SECONDS = 1.0


class LivenessProbe:
    """Checks whether one other rank is alive, which works only with gloo. Each rank probes the next in a ring."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._probed_at = time.monotonic()

    def failure(self) -> str | None:
        """Return a message if that rank has ended. It probes at most once a second, however often it is called."""
        world = dist.group.WORLD
        if world is None or time.monotonic() < self._probed_at + _INTERVAL_SECONDS:
            return None
        self._probed_at = time.monotonic()
        if _private_torch.backend_name(world, torch.device("cpu")) != "gloo":
            return None
        _probes[world] = _probes.get(world, 0) + 1
        try:
            world.recv([torch.empty(1, device="cpu")], self._rank, _TAG)  # refused at once if the connection has closed
        except RuntimeError:
            return f"rank {self._rank} has ended"
        return None


def close_connections(group: Any) -> None:
    """Fail all pending work of a gloo group. Gloo has no abort, but closes its connections when a receive times out."""
    with contextlib.suppress(RuntimeError):
        peer = (group.rank() + 1) % group.size()
        group.recv([torch.empty(1, device="cpu")], peer, _TAG).wait(timedelta(milliseconds=1))
