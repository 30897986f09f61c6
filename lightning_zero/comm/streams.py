"""What differs on a device that queues its work: the host goes on, and waits only for what it reads."""

from __future__ import annotations

import torch
from torch import Tensor


def has_streams(device: torch.device) -> bool:
    return device.type == "cuda"


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """A plain `to` would wait for all that the current stream has queued."""
    if device.type != "cuda":
        return values.to(device)
    with torch.cuda.device(device):  # or pinning would open a context on the current one
        return values.pin_memory().to(device, non_blocking=True)


def to_host(values: Tensor) -> tuple[Tensor, torch.cuda.Event]:
    """Queue a copy into pinned memory. It is there once the event has passed."""
    copy = values.to("cpu", non_blocking=True)
    return copy, torch.cuda.current_stream(values.device).record_event()
