"""Lets a Trainer or a Fabric have more CUDA ranks than there are GPUs, in ranks that the demo or a test has started."""

from __future__ import annotations

import sys
from typing import Any

import torch

from lightning_zero.comm.loopback import gpu_of, shares_gpus

_NAMESPACES = ("pytorch_lightning", "lightning.pytorch", "lightning_fabric", "lightning.fabric")


class _RepeatedDevices:
    """A mixin that overrides `CUDAAccelerator`'s refusal of more devices than there are GPUs."""

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        return list(range(int(devices))) if isinstance(devices, int | str) else list(devices)

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [gpu_of(rank) for rank in devices]


def let_trainers_share_gpus(world_size: int) -> None:
    """Make later calls of `Trainer(accelerator="cuda", devices=world_size)` assign GPUs to ranks round-robin."""
    if not shares_gpus(world_size):
        return
    for namespace in filter(sys.modules.__contains__, _NAMESPACES):
        accelerators = sys.modules[namespace].accelerators
        accelerator = type("SharedCUDAAccelerator", (_RepeatedDevices, accelerators.CUDAAccelerator), {})
        registry = accelerators.ACCELERATOR_REGISTRY if "fabric" in namespace else accelerators.AcceleratorRegistry
        registry.register("cuda", accelerator, override=True)
