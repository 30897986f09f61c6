"""Waits that end: for what can only be asked after, such as a key in the store or a collective on a device.

Notes that ranks leave for each other in the job's store. Unlike a collective, a note cannot pair up wrongly.

A clean store for each start of a job.

torchrun keeps one store through all restarts. A restarted rank that is quicker than its peer reads the dead peer's
address there, and fails to connect. Hosts count restarts separately, so that count cannot tell the starts apart.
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
    """In seconds. After `spin`, naps grow with the wait, so that they add about a tenth to it."""

    shortest: float
    longest: float
    spin: float = 0.0


STORE = Backoff(0.001, 0.2)
_DEVICE = Backoff(0.001, 0.001, spin=0.1)  # until the host goes on, the device may be idle


def backoff_loop(backoff: Backoff = STORE) -> Iterator[float]:
    """The seconds waited so far, with a nap before the next. It never ends: the caller has the limit."""
    start = time.monotonic()
    while True:
        yield (waited := time.monotonic() - start)
        time.sleep(0 if waited < backoff.spin else min(backoff.shortest + waited / 10, backoff.longest))


def poll(ask: Callable[[], T], seconds: float, backoff: Backoff = STORE) -> T:
    """The first answer that is true, or the one that was given once the time was up."""
    for waited in backoff_loop(backoff):
        if (answer := ask()) or waited >= seconds:
            break
    return answer


def completes_on_device(work: Any, limit: timedelta) -> bool:
    """A stream that waits cannot time out, and NCCL's `wait(timeout)` would tear the communicator down."""
    return bool(poll(work.is_completed, limit.total_seconds(), _DEVICE))


BRIEF_SECONDS = 2.0  # for a rank that is on its way out


class StoreLostError(RuntimeError):
    """The store has gone with the process that served it, or the link to it is down."""


class Store:
    """The keys under one name. Each call gives up after `seconds`: over a dead link the store's own never do."""

    def __init__(self, name: str, seconds: float) -> None:
        self._store = dist.PrefixStore(name, _private_torch.default_store())
        self._seconds = seconds

    def read(self, key: str) -> str:
        """The value, or "" if there is none."""
        return self._ask(lambda: self._store.get(key).decode() if self._store.check([key]) else "")

    def write(self, key: str, value: str) -> None:
        self._ask(lambda: self._store.set(key, value))

    def append(self, key: str, value: str) -> None:
        self._ask(lambda: self._store.append(key, value))  # type: ignore[attr-defined]

    def claim(self, key: str, value: str) -> str:
        """Write unless another rank has, and return what stands."""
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
