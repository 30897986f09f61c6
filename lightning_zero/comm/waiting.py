"""Waits that end: for what can only be asked after, such as a key in the store or a collective on a device."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Pace(NamedTuple):
    """In seconds. After `spin`, naps grow with the wait, so that they add about a tenth to it."""

    shortest: float
    longest: float
    spin: float = 0.0


STORE = Pace(0.001, 0.2)
_DEVICE = Pace(0.001, 0.001, spin=0.1)  # until the host goes on, the device may be idle


def naps(pace: Pace = STORE) -> Iterator[float]:
    """The seconds waited so far, with a nap before the next. It never ends: the caller has the limit."""
    start = time.monotonic()
    while True:
        yield (waited := time.monotonic() - start)
        time.sleep(0 if waited < pace.spin else min(pace.shortest + waited / 10, pace.longest))


def poll(ask: Callable[[], T], seconds: float, pace: Pace = STORE) -> T:
    """The first answer that is true, or the one that was given once the time was up."""
    for waited in naps(pace):
        if (answer := ask()) or waited >= seconds:
            break
    return answer


def completes_on_device(work: Any, limit: timedelta) -> bool:
    """A stream that waits cannot time out, and NCCL's `wait(timeout)` would tear the communicator down."""
    return bool(poll(work.is_completed, limit.total_seconds(), _DEVICE))
