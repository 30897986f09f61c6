"""Watching and evening out the load on a model's `MoE` layers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_zero.errors import SetupError
from lightning_zero.moe.layer import MoE


@contextmanager
def collect_losses(model: nn.Module) -> Iterator[list[Tensor]]:
    """Gives a list, to which each call of an `MoE` layer in the block adds its weighted auxiliary and z losses.

    Add `sum(losses)` to your own loss.
    """
    losses: list[Tensor] = []
    ledgers = [layer._ledger for layer in _layers_of(model, "collect_losses").values()]
    for ledger in ledgers:
        ledger.collectors.append(losses)
    try:
        yield losses
    finally:
        for ledger in ledgers:
            ledger.collectors.pop()


@torch.no_grad()
def update_biases(model: nn.Module, group: dist.ProcessGroup | None = None) -> None:
    """Move each router's bias toward the experts that were chosen least since the last call.

    Call it after each optimizer step, on every rank of `group`, which is all ranks by default. Their counts are added.
    """
    layers = _layers_of(model, "update_biases").values()
    biases = {layer: bias for layer in layers if (bias := layer.router.selection_bias) is not None}
    if not biases:
        raise SetupError("update_biases() found no MoE layer that was built with a `bias_update_rate`.")
    counts = torch.cat([layer._ledger.take_counts(bias) for layer, bias in biases.items()])
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(counts, group=group)
    for (layer, bias), load in zip(biases.items(), counts.split([len(b) for b in biases.values()]), strict=True):
        bias.add_((load.sum() - len(load) * load).sign(), alpha=layer.bias_update_rate)


def routing_metrics(model: nn.Module) -> dict[str, Tensor]:
    """Scalars for `log_dict`, from each `MoE` layer's latest call on this rank. They stay on the device.

    For a layer `x`: `x/max_load` and `x/min_load`, as multiples of an even load; `x/dropped`, the share of the choices
    that found their expert full; and the unweighted `x/aux_loss` and `x/z_loss`.
    """
    metrics: dict[str, Tensor] = {}
    for name, layer in _layers_of(model, "routing_metrics").items():
        if (latest := layer._ledger.latest) is not None:
            total, prefix = latest.load.sum().clamp(min=1).float(), f"{name}/" if name else ""
            least, most = (latest.load * layer.num_experts / total).aminmax()
            own = {"max_load": most, "min_load": least, "dropped": latest.dropped / total}
            own |= {"aux_loss": latest.aux_loss, "z_loss": latest.z_loss}
            metrics |= {prefix + key: value for key, value in own.items()}
    return metrics


def _layers_of(model: nn.Module, function: str) -> dict[str, MoE]:
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    if layers := {name: module for name, module in modules if isinstance(module, MoE)}:
        return layers
    raise SetupError(f"{function}() takes a module with `lightning_zero.moe.MoE` layers, and found none.")
