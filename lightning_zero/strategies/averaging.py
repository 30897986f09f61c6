"""Splits the copies of the module that Lightning's SWA and `WeightAveraging` callbacks keep, as the module is split.

The callbacks then average and swap local slices, without communication, and a copy's `state_dict()` is DDP's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero.comm.mesh import Topology
from lightning_zero.comm.sync.consensus import same_everywhere
from lightning_zero.core.model_parallel import model_parallels_of, split_parameters
from lightning_zero.core.params.init import has_meta_tensors
from lightning_zero.core.placement import full_shape_of
from lightning_zero.errors import SetupError
from lightning_zero.runtime import topology_of
from lightning_zero.strategies._private_lightning import averaged_copies

_WAY_OUT = "Or leave the callback out, and average saved checkpoints."


def split_copies(trainer: Any, module: nn.Module, split: Callable[[nn.Module], object], device: torch.device) -> None:
    """Call `split` on each copy that is not yet split like the module. Every rank calls it."""
    if (topology := topology_of(module)) == Topology():
        return
    copies = averaged_copies(trainer)
    if not same_everywhere(len(copies), device):
        raise SetupError(
            "Only some ranks have a callback that averages weights, and each has only a part of the model. Give every "
            "rank the same callbacks."
        )
    local_shapes = [parameter.shape for parameter in module.parameters()]
    for name, copy in copies:
        if has_meta_tensors(copy):
            raise SetupError(f"{name} has copied a model on the meta device. Give it real values first. {_WAY_OUT}")
        if topology_of(copy) == topology or [parameter.shape for parameter in copy.parameters()] == local_shapes:
            continue  # a copy of a module that was split already has its slices and its hooks
        if list(map(full_shape_of, copy.parameters())) != list(map(full_shape_of, module.parameters())):
            raise SetupError(
                f"{name} has copied the module before it had its present parameters, so its copy cannot be split in "
                f"the same way. Build all layers in `__init__`, and pass a module that is not split yet. {_WAY_OUT}"
            )
        split(copy)


def unsplit_copies(trainer: Any, module: nn.Module) -> None:
    """Once the module is plain again, gather the copies to the CPU too. Every rank calls it."""
    if topology_of(module) == Topology():
        for _, copy in averaged_copies(trainer):
            for model_parallel in model_parallels_of(copy.parameters()):
                model_parallel.undo()
                copy.cpu()


def split_parameters_of_copies(trainer: Any) -> list[Tensor]:
    return [parameter for _, copy in averaged_copies(trainer) for parameter, _ in split_parameters(copy)]
