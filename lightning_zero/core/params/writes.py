"""Notices when ranks write different values to a sharded parameter.

Each rank keeps only its own shard of what it wrote, so the result would be a blend that no rank meant. Writes in a
unit's own forward pass are not checked, since that would cost a pass over the weights in every step.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from lightning_zero.core.replicas import checksum, digest


class WriteLog:
    """The checksums of the parameters that this rank has changed since the ranks last compared them.

    Parameters are known by a key that is the same on every rank.
    """

    def __init__(self) -> None:
        self._written: dict[int, int] = {}
        self._watched: dict[int, tuple[Tensor, int | None]] = {}  # each full value, and its checksum before

    def record(self, key: int, values: Tensor) -> None:
        self._written[key] = checksum([values])

    def watch(self, key: int, full: Tensor, is_written: bool) -> None:
        """Look at this full copy later: the user has written to it, or has a view through which they can."""
        if is_written:
            self._watched[key] = full, None
        elif key not in self._watched:
            self._watched[key] = full, checksum([full])

    def collect(self, keys: Iterable[int]) -> None:
        """Stop watching these parameters, and record those that have changed."""
        for key in keys if self._watched else ():
            if key in self._watched:
                full, before = self._watched.pop(key)
                if (now := checksum([full])) != before:
                    self._written[key] = now

    def digest(self) -> int:
        self.collect(list(self._watched))
        return digest(sorted(self._written.items())) if self._written else 0

    def clear(self) -> None:
        self._written = {}
