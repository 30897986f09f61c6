"""One rank's time, memory and traffic. A figure that the platform cannot give is ``None``."""

import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch

WARM_UP_STEPS = 3


class Costs(NamedTuple):
    step_seconds: float
    peak_bytes: float | None
    sent_bytes_per_step: float | None


class Meter:
    """Create it after the imports and before the model, and call :meth:`mark` at every boundary between steps."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._imports_bytes = peak_resident_bytes()
        self._times: list[float] = []
        self._written: list[int | None] = []

    def mark(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._times.append(time.perf_counter())
        # Gloo sends with `writev`, which Linux counts for each process, so other programs' traffic stays out.
        self._written.append(_process_counter("io", "wchar"))

    def costs(self) -> Costs:
        durations = [end - start for start, end in pairwise(self._times[WARM_UP_STEPS:])]
        step_seconds = statistics.median(durations)
        if self._device.type == "cuda":
            return Costs(step_seconds, torch.cuda.max_memory_allocated(self._device), None)
        peak = _growth(self._imports_bytes, peak_resident_bytes())
        sent = _growth(self._written[WARM_UP_STEPS], self._written[-1])
        return Costs(step_seconds, peak, None if sent is None else sent / len(durations))


def peak_resident_bytes() -> int | None:
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's `ru_maxrss` would start at the launcher's size, because it survives `exec`.
    kibibytes = _process_counter("status", "VmHWM")
    return None if kibibytes is None else kibibytes * 1024


def _process_counter(file: str, name: str) -> int | None:
    try:
        lines = Path("/proc/self", file).read_text().splitlines()
    except OSError:
        return None
    return next((int(line.split()[1]) for line in lines if line.startswith(f"{name}:")), None)


def _growth(before: int | None, after: int | None) -> int | None:
    return None if before is None or after is None else after - before
