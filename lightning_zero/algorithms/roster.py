"""How ranks that run at their own pace come to decisions, without waiting for each other."""

from __future__ import annotations

import torch.distributed as dist

from lightning_zero import _private_torch
from lightning_zero.comm.agreement import fresh_name, is_fake
from lightning_zero.comm.channel import Channel

LEAVING = "!"


class Roster:
    """A sheet per round, in the store, that each rank signs with one letter.

    All ranks read the letters in the same order, so the first `size` of them are a decision that they share. Unlike a
    collective, a signature holds no GPU and leaves nothing behind if the others never come.
    """

    def __init__(self, channel: Channel) -> None:
        self._size, self._rank, self._round = channel.size, channel.rank, 0
        self._store = dist.PrefixStore(fresh_name(channel.device, channel.group), _private_torch.default_store())
        self.has_signed = False  # in this round

    def sign(self, letter: str) -> None:
        # With the rank, since a store in a file takes another rank's equal entry for this one.
        entry = f"{letter}{self._rank} " * (self._size if is_fake() else 1)
        self._store.append(str(self._round), entry)  # type: ignore[attr-defined]
        self.has_signed = True

    def decision(self) -> str:
        """After signing: the letters once all have signed, which ends the round, or once a rank has left. Else ""."""
        entries = self._store.get(str(self._round)).decode().split()
        letters = "".join(entry[0] for entry in entries[: self._size])
        if LEAVING in letters:
            return letters
        if len(letters) < self._size:
            return ""
        if self._rank == 0 and self._round:  # all have read the last sheet
            self._store.delete_key(str(self._round - 1))
        self._round, self.has_signed = self._round + 1, False
        return letters

    def give_reason(self, reason: str) -> None:
        """Before signing as leaving."""
        self._store.compare_set("reason", "", reason)

    def reason(self) -> str:
        """Why the first rank to leave has left."""
        return self._store.get("reason").decode()
