"""The world's ranks, cut into equal groups."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import torch.distributed as dist


@dataclass(frozen=True)
class Partition:
    """All but `new_group` is arithmetic, and needs no other rank."""

    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def by(cls, world_size: int, key: Callable[[int], Hashable]) -> Partition:
        """Ranks with the same key form a group."""
        groups: dict[Hashable, list[int]] = {}
        for rank in range(world_size):
            groups.setdefault(key(rank), []).append(rank)
        return cls(tuple(map(tuple, groups.values())))

    @property
    def size(self) -> int:
        """Of one group."""
        return len(self.groups[0])

    @property
    def is_even(self) -> bool:
        return all(len(group) == self.size for group in self.groups)

    def group_of(self, rank: int) -> tuple[int, ...]:
        return self.groups[self._seats[rank][0]]

    def position_of(self, rank: int) -> int:
        return self._seats[rank][1]

    @cached_property
    def across(self) -> Partition:
        """Groups of the ranks that have the same position in theirs."""
        return Partition(tuple(zip(*self.groups, strict=True)))

    def cut_by(self, key: Callable[[int], Hashable]) -> Partition:
        """Each group, cut further."""
        return Partition.by(len(self._seats), lambda rank: (self._seats[rank][0], key(rank)))

    def new_group(self, timeout: timedelta) -> dist.ProcessGroup:
        """This rank's. Every rank calls it."""
        return dist.new_subgroups_by_enumeration([list(group) for group in self.groups], timeout)[0]

    @cached_property
    def _seats(self) -> dict[int, tuple[int, int]]:
        return {rank: (number, i) for number, group in enumerate(self.groups) for i, rank in enumerate(group)}
