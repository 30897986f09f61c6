"""Access to the job's key-value store, and polling, both with time limits.

Ranks leave messages for each other in the store because a key, unlike a collective, cannot be matched with the wrong
call. `fresh_store` gives each restart of a job its own keys.
"""

from __future__ import annotations

import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from lightning_zero import _private_torch

T = TypeVar("T")


class Backoff(NamedTuple):
    """How long to sleep between polls, in seconds. After `spin`, each sleep is about a tenth of the wait so far."""

    shortest: float
    longest: float
    spin: float = 0.0


STORE = Backoff(0.001, 0.2)
_DEVICE = Backoff(0.001, 0.001, spin=0.1)  # poll often, since the device may be idle until the host goes on


def backoff_loop(backoff: Backoff = STORE) -> Iterator[float]:
    """Yield the seconds waited so far, and sleep in between. It never ends, so the caller must enforce a limit."""
    start = time.monotonic()
    while True:
        yield (waited := time.monotonic() - start)
        time.sleep(0 if waited < backoff.spin else min(backoff.shortest + waited / 10, backoff.longest))


def poll(ask: Callable[[], T], seconds: float, backoff: Backoff = STORE) -> T:
    """Call `ask` until it returns something true or the time is up, and return its last answer."""
    for waited in backoff_loop(backoff):
        if (answer := ask()) or waited >= seconds:
            break
    return answer


def completes_on_device(work: Any, limit: timedelta) -> bool:
    """Poll `work` for up to `limit`. A stream's wait cannot time out, and NCCL's `wait(timeout)` aborts the group."""
    return bool(poll(work.is_completed, limit.total_seconds(), _DEVICE))


BRIEF_SECONDS = 2.0  # the limit on a store call by a rank that is failing or exiting


class StoreLostError(RuntimeError):
    """The process that served the store has ended, or the connection to it is down."""


class Store:
    """The store's keys under one prefix. Each call gives up after `seconds`, as torch's never do on a dead link."""

    def __init__(self, name: str, seconds: float, own_connection: bool = False) -> None:
        """A connection serves one call at a time, so a thread that must not be held up asks for its own."""
        store = _private_torch.default_store()
        self._store = dist.PrefixStore(name, store.clone() if own_connection else store)
        self._seconds = seconds

    def read(self, key: str) -> str:
        """Return the value, or "" if there is none."""
        return self._ask(lambda: self._store.get(key).decode() if self._store.check([key]) else "")

    def write(self, key: str, value: str) -> None:
        self._ask(lambda: self._store.set(key, value))

    def append(self, key: str, value: str) -> None:
        self._ask(lambda: self._store.append(key, value))  # type: ignore[attr-defined]

    def setdefault(self, key: str, value: str) -> str:
        """Write the value unless the key already has one, and return the value that it ends up with."""
        return self._ask(lambda: self._store.compare_set(key, "", value).decode())

    def add(self, key: str, amount: int) -> int:
        return self._ask(lambda: self._store.add(key, amount))

    def _ask(self, call: Callable[[], T]) -> T:
        answer: Future[T] = Future()

        def ask() -> None:
            try:
                answer.set_result(call())
            except Exception as error:
                answer.set_exception(error)

        thread = threading.Thread(target=ask, name="lightning_zero-store", daemon=True)
        thread.start()
        thread.join(self._seconds)
        if not answer.done():
            raise StoreLostError(f"the job's store did not answer within {self._seconds:g} s")
        if isinstance(error := answer.exception(), dist.DistNetworkError):
            raise StoreLostError("the process that served the job's store has ended") from error
        return answer.result()


_GREETINGS = "lightning_zero/greetings"


def store_outlives_ranks() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def fresh_store(rank: int, size: int, timeout: timedelta | None) -> dist.Store:
    """Return torchrun's store under a prefix that is new for this start of the job. Every rank calls it.

    torchrun keeps one store through all restarts. A restarted rank that is quicker than its peer would read the dead
    peer's address there, and fail to connect. Hosts count restarts separately, so that count cannot be the prefix.
    """
    timeout = timeout or dist.constants.default_pg_timeout
    store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
    return dist.PrefixStore(_hand_out_prefix(store, size, timeout) if rank == 0 else _ask_for_prefix(store), store)


def _ask_for_prefix(store: dist.Store) -> str:
    """Ask rank 0 for the prefix. It answers under a new random key, so the answer cannot be from an earlier start."""
    own_key = _new_key()
    store.append(_GREETINGS, f"{own_key} ")  # type: ignore[attr-defined]
    prefix = store.get(own_key).decode()
    store.add(prefix, 1)
    return prefix


def _hand_out_prefix(store: dist.Store, size: int, timeout: timedelta) -> str:
    prefix = _new_key()
    answered = 0
    store.append(_GREETINGS, " ")  # type: ignore[attr-defined]
    for waited in backoff_loop():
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
