"""Launches a Fabric on ranks that exist already, and has the loop that most of the tests train with."""

import copy
import warnings
from contextlib import contextmanager

import lightning_fabric
import torch
import torch.distributed as dist
from lightning_fabric.plugins import MixedPrecision
from lightning_fabric.strategies import DDPStrategy
from torch.nn import functional as F

from lightning_zero.fabric import ZeroStrategy
from tests.models import TINY_BUCKET_MB, batches, rank_device

STAGES = (1, 2, 3)


def zero(stage, **arguments):
    return ZeroStrategy(stage, **{"bucket_size_mb": TINY_BUCKET_MB} | arguments)


def ddp():
    return DDPStrategy(find_unused_parameters=True)


def scaled_precision():
    """What `precision="16-mixed"` is on a GPU, with a scale at which the first steps overflow."""
    device = rank_device().type
    return MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=2.0**17, growth_interval=3))


@contextmanager
def launched(strategy, package=lightning_fabric, **arguments):
    """Each rank has a seed of its own, so a missing broadcast shows."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*rounds small updates away")
        fabric = package.Fabric(
            accelerator=rank_device().type, devices=dist.get_world_size(), strategy=strategy, **arguments
        )
        fabric.launch()
        torch.manual_seed(fabric.global_rank)
        try:
            yield fabric
        finally:
            fabric.strategy.teardown()


def loss_of(fabric, model, batch):
    x, y = fabric.to_device(batch)
    return F.mse_loss(model(x), y)


def train(fabric, model, *optimizers, steps=range(3), accumulation=2, max_norm=0.3, data=batches, loss=loss_of):
    """Return the gradient norms before clipping."""
    norms = []
    for step in steps:
        for index, batch in enumerate(data(accumulation, seed=step), 1):
            with fabric.no_backward_sync(model, enabled=index < accumulation):
                fabric.backward(loss(fabric, model, batch) / accumulation)
        for optimizer in optimizers:
            norms.append(fabric.clip_gradients(model, optimizer, max_norm=max_norm, error_if_nonfinite=False))
            optimizer.step()
            optimizer.zero_grad()
    return norms


def saved(fabric, folder, state, **arguments):
    """Return what `fabric.save` writes."""
    fabric.save(folder / "saved.ckpt", state, **arguments)
    # In Lightning 2.6.0, `fabric.load` has no `weights_only`.
    return copy.deepcopy(fabric.strategy.load_checkpoint(folder / "saved.ckpt", weights_only=False))
