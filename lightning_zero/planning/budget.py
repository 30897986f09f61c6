"""How much memory a rank has, and how much of it a peak needs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import torch

from lightning_zero.errors import SetupError

MARGIN = 0.1  # of the peak: for the estimate's error, kernels' workspaces, and the allocator's fragments
GPU_RESERVE = 1_500_000_000  # for the CUDA context and NCCL's buffers; at most a tenth of the memory

_CONTROL_GROUPS = "/sys/fs/cgroup"
_SIZE_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SIZE_SUFFIXES = {"": 10**9} | {unit + end: size for unit, size in _SIZE_UNITS.items() for end in ("", "b")}
_QUANTITY = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?) *([a-z]*)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")  # any other comma may be a decimal one
_LARGEST_BARE_SIZE = 2000  # in GB; a larger number is surely MiB, as nvidia-smi prints them, or bytes
_LARGEST_QUANTITY = 10**14  # above this, byte counts are no longer exact


def needed_bytes(peak: int, memory: int, device_type: str) -> int:
    """The memory that a device must have for this peak."""
    return round(peak * (1 + MARGIN)) + (0 if device_type == "cpu" else min(GPU_RESERVE, memory // 10))


def memory_of_device(device: torch.device, ranks_on_host: int) -> int:
    """On a GPU, that is what other processes have left, this one's context included."""
    if device.type == "cpu":
        return memory_of_host() // ranks_on_host
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def memory_of_host() -> int:
    """The physical memory, or the limit of this process's control group, which is a job's under SLURM or Kubernetes."""
    limits = [_LARGEST_QUANTITY]
    with suppress(AttributeError, ValueError):  # Windows has no `sysconf`
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    group = Path()
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().strip().rpartition("::")[2].lstrip("/"))
    for name in ("memory/memory.limit_in_bytes", *(f"{folder}/memory.max" for folder in (group, *group.parents))):
        with suppress(OSError, ValueError):  # there is no such file, or the limit is "max"
            limits.append(int(Path(_CONTROL_GROUPS, name).read_text()))
    return min(limits)


def as_bytes(memory: object) -> int:
    """Read `AutoStrategy`'s `memory`. A small number is in GB, as on the command line, and a large one in bytes."""
    if isinstance(memory, int | float) and _LARGEST_BARE_SIZE < memory <= _LARGEST_QUANTITY:
        return int(memory)
    try:
        return parse_size(str(memory))
    except SetupError as error:
        raise SetupError(f"`memory` must be None, a size or a number of bytes: {error}.") from None


def parse_size(text: str) -> int:
    """Return the bytes of a size such as "80GB" or "24GiB". A bare number is in GB."""
    if (bare := parse_quantity(text, {"": 1})) is not None and bare > _LARGEST_BARE_SIZE:
        raise SetupError(f"{text!r} needs a unit, as in 81920MiB or 80GB: a bare number is in GB")
    if (size := parse_quantity(text, _SIZE_SUFFIXES)) is None:
        raise SetupError(f"expected a size up to 100TB, such as 80GB or 24GiB, but got {text!r}")
    return size


def parse_quantity(text: str, suffixes: Mapping[str, int]) -> int | None:
    text = text.strip().lower().replace("_", "")
    match = _QUANTITY.fullmatch(text.replace(",", "") if _THOUSANDS.match(text) else text)
    if match is None or match[2] not in suffixes:
        return None
    amount = Decimal(match[1]) * suffixes[match[2]]
    is_whole_enough = amount == int(amount) or amount > 10**6  # refuses a bare "7.5", but allows "79.6GiB"
    return int(amount) if is_whole_enough and 1 <= amount <= _LARGEST_QUANTITY else None
