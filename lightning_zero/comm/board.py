"""Notes that ranks leave for each other in the job's store. Unlike a collective, a note cannot pair up wrongly."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch.distributed as dist

from lightning_zero import _private_torch

T = TypeVar("T")

BRIEF_SECONDS = 2.0  # for a rank that is on its way out


class StoreLostError(RuntimeError):
    """The store has gone with the process that served it, or the link to it is down."""


class Board:
    """The keys under one name. Each call gives up after `seconds`: over a dead link the store's own never do."""

    def __init__(self, name: str, seconds: float) -> None:
        self._store, self._seconds = dist.PrefixStore(name, _private_torch.default_store()), seconds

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
