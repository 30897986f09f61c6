"""A clean store for each start of a job.

torchrun keeps one store through all restarts. A restarted rank that is quicker than its peer reads the dead peer's
address there, and fails to connect. Hosts count restarts separately, so that count cannot tell the starts apart.
"""

from __future__ import annotations

import os
import secrets
from datetime import timedelta

import torch.distributed as dist

from lightning_zero.comm.waiting import naps

_GREETINGS = "lightning_zero/greetings"


def store_outlives_ranks() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def fresh_store(rank: int, size: int, timeout: timedelta | None) -> dist.Store:
    """torchrun's store, under a prefix that only the ranks of this start know. Every rank calls it."""
    timeout = timeout or dist.constants.default_pg_timeout
    store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
    return dist.PrefixStore(_hand_out_prefix(store, size, timeout) if rank == 0 else _ask_for_prefix(store), store)


def _ask_for_prefix(store: dist.Store) -> str:
    """The answer comes under a key that is new, so it cannot be an old one."""
    own_key = _new_key()
    store.append(_GREETINGS, f"{own_key} ")  # type: ignore[attr-defined]
    prefix = store.get(own_key).decode()
    store.add(prefix, 1)
    return prefix


def _hand_out_prefix(store: dist.Store, size: int, timeout: timedelta) -> str:
    prefix, answered = _new_key(), 0
    store.append(_GREETINGS, " ")  # type: ignore[attr-defined]
    for waited in naps():
        if (present := store.add(prefix, 0) + 1) >= size:
            break
        if waited > timeout.total_seconds():
            raise dist.DistStoreError(f"Only {present} of {size} ranks started within {waited:.0f} s.")
        keys = store.get(_GREETINGS).decode().split()
        for key in keys[answered:]:
            store.set(key, prefix)
        answered = len(keys)
    return prefix


def _new_key() -> str:
    return f"lightning_zero/{secrets.token_hex(8)}"
