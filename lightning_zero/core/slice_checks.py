"""Refuses a loss or a checkpoint in which this rank's local slice of a split parameter stands for the full tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from lightning_zero.comm.mesh import MeshAxis
from lightning_zero.comm.sync.consensus import gather_objects, is_fake_backend
from lightning_zero.core.model_parallel import split_parameters
from lightning_zero.core.placement import is_known_to_user, split_of
from lightning_zero.core.replicas import checksum
from lightning_zero.errors import SetupError

_KERNEL_NOISE = 1e-3  # as a fraction of the loss: some GPU kernels add in no fixed order


def check_loss(loss: Tensor, model: nn.Module) -> None:
    """Raise if the loss depends directly on a local slice.

    A split layer's output reaches the loss through a collective, which is a custom autograd function. So the search
    stops at those, and any split parameter that it still reaches was used directly.
    """
    pending: list[Any] = [loss.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or isinstance(node, BackwardCFunction):
            continue
        seen.add(node)
        if split_of(local := getattr(node, "variable", None)):
            name = next((name for name, parameter in model.named_parameters() if parameter is local), "A parameter")
            raise RuntimeError(
                f"`{name}` is split over ranks, and the loss uses it, or an activation inside its layer, directly. "
                "Each rank would count only its own part. Use the optimizer's `weight_decay` in place of a penalty, "
                "skip parameters whose `placement(p).split_dim` is set, or leave that layer whole."
            )
        pending += (child for child, _ in node.next_functions)


@torch.no_grad()
def check_same_loss(loss: Tensor, model: nn.Module, axis: MeshAxis) -> None:
    """Raise unless the ranks that share a batch have the same loss. Each of them calls it.

    This finds what `check_loss` cannot see: a slice that is frozen, or is passed to a kernel with its own backward.
    """
    if axis.size == 1 or is_fake_backend():
        return
    own = loss.to(axis.device).float().mean()
    extremes = torch.stack([own, -own])
    dist.all_reduce(extremes, dist.ReduceOp.MAX, axis.group)
    largest, smallest = extremes[0].item(), -extremes[1].item()
    tolerance = max(_KERNEL_NOISE, 2 * torch.finfo(loss.dtype).eps) * max(abs(largest), abs(smallest))
    if largest - smallest > tolerance and not split_parameters(model):
        raise RuntimeError(
            f"Ranks that share a batch have different losses, from {smallest:.6g} to {largest:.6g}. Under context "
            "parallelism, the loss must not depend on the rank, or on values that a block has stored, which cover "
            "only this rank's tokens. Return those from the block instead."
        )
    if largest - smallest > tolerance and not all(is_known_to_user(p) for p, _ in split_parameters(model)):
        raise RuntimeError(
            f"Ranks that share a batch have different losses, from {smallest:.6g} to {largest:.6g}. The loss takes "
            "this rank's slice of a split weight for the whole, as a fused loss does that is given `lm_head.weight`. "
            "Call that layer instead, or leave it out of the tensor-parallel plan."
        )


def check_saved_tensors(tensors: Mapping[str, Tensor], model: nn.Module) -> None:
    """Raise if these tensors of a checkpoint include copies of local slices. Every rank calls it.

    Only rank 0's would be saved, and every rank would resume with those. A copy is told by its shape, and by differing
    between ranks. One such tensor may be chance, so there must be one for each trained matrix of that shape.
    """
    slices = split_parameters(model)
    matrices = Counter(p.shape for p, _ in slices if p.ndim > 1 and p.requires_grad and not is_known_to_user(p))
    own = {key: (each.shape, checksum([each])) for key, each in tensors.items() if each.shape in matrices}
    for axis in dict.fromkeys(split.axis for _, split in slices):
        everyones = gather_objects(own, axis.device, axis.group)
        differing = {key: own[key][0] for theirs in everyones for key in own if own[key] != theirs.get(key)}
        counts = Counter(differing.values())
        if copies := [key for key, shape in differing.items() if counts[shape] >= matrices[shape]]:
            raise SetupError(
                f"`{copies[0]}` is a copy of this rank's slice of a split parameter, as in a moving average, and a "
                "checkpoint keeps only rank 0's. Average `lightning_zero.full_state_dict(model)`, or keep the average "
                "in a `copy.deepcopy` of the model that is a submodule."
            )
