"""The order in which units are expected to be needed.

Note [Scripts]: a *phase* is one forward or backward pass. All ranks follow one *script* through it, whatever each of
them needs, so their collectives always pair up. A script changes only by what all ranks know, so it stays common.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

_REMEMBERED = 64


class Script(NamedTuple):
    gathers: tuple[int, ...]  # unit numbers
    due: tuple[tuple[int, int], ...] = ()  # (gathers that come before a bucket is complete, its first key), in order


class Forward(NamedTuple):
    """What forward passes have left for backward."""

    visits: Sequence[int]  # a unit's number where it was entered, and again where it was left
    gathered: Sequence[int]  # the units that are whole still


class ScriptLibrary:
    """Starts from a guess, and takes what really happened once all ranks have done that twice in a row."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Script | None, Script | None]] = OrderedDict()

    def get(self, key: Hashable) -> Script | None:
        return self._entries.get(key, (None, None))[0]

    def observe(self, key: Hashable, agreed: Script | None) -> None:
        script, previous = self._entries.pop(key, (None, None))
        self._entries[key] = (agreed if agreed is not None and agreed == previous else script), agreed
        if len(self._entries) > _REMEMBERED:
            self._entries.popitem(last=False)

    def clear(self) -> None:
        self._entries.clear()


def guess_backward(forward: Forward, buckets: Mapping[int, Sequence[int]]) -> Script:
    """Forward in reverse."""
    gathers: list[int] = []
    complete: dict[int, int] = {}
    for unit in reversed(forward.visits):
        if gathers[-1:] != [unit] and (gathers or unit not in forward.gathered):
            gathers.append(unit)
        complete[unit] = len(gathers)
    due = sorted((count, key) for unit, count in complete.items() for key in buckets.get(unit, ()))
    return Script(tuple(gathers), tuple(due))
