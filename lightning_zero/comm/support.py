"""Checks that this build of torch, the device and the backend can run a distributed job."""

from __future__ import annotations

import torch.distributed as dist

from lightning_zero import _private_torch
from lightning_zero.compatibility import check_torch_version
from lightning_zero.errors import SetupError


def check_distributed() -> None:
    if not dist.is_available():
        raise SetupError("This build of torch has no `torch.distributed`. Install one that has, from pytorch.org.")
    check_torch_version()
    _private_torch.TRAINING.check()


def check_device(device_type: str) -> None:
    if device_type == "mps":
        raise SetupError('`torch.distributed` does not work on MPS. Use the CPU (`accelerator="cpu"`) or CUDA GPUs.')


def check_backend(backend: str) -> None:
    """`backend` is a name, or one per device type, as in "cpu:gloo,cuda:nccl"."""
    for name in (entry.rpartition(":")[2] for entry in backend.split(",")):
        if not dist.is_backend_available(name):
            raise SetupError(
                f"This build of torch has no distributed backend {name!r}. Install a build that has it (nccl comes "
                'with the CUDA builds for Linux), or pass another `process_group_backend`, such as "gloo".'
            )
