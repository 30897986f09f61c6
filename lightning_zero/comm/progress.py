"""How far a rank has come, in collectives. One that is ahead of another has passed the place where the other stands."""

from __future__ import annotations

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
