"""The `MoE` layer, and the functions that monitor and balance the load on a model's `MoE` layers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_zero.errors import SetupError
from lightning_zero.moe._private_torch import MOE_LAYER
from lightning_zero.moe.experts import Activation, Experts, SharedExperts, autocast_dtype
from lightning_zero.moe.router import Choice, Router, Scoring, capacity_for, within_capacity
from lightning_zero.moe.stats import RouterStats, Statistics


class MoE(nn.Module):
    """A feed-forward layer that sends each token through `top_k` of its `num_experts` networks.

    It is a plain module. `"moe_ep"` and `parallelize` spread its `experts` over the ranks.

    Args:
        hidden_size: The width of its input and output.
        expert_size: The inner width of one expert.
        num_experts: How many experts the router chooses among.
        top_k: How many it chooses for a token. By default two, if there are that many.
        gated: Whether an expert is `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))`.
        activation: A function, or a module without parameters.
        shared_experts: How many more experts see every token.
        scoring: What turns the router's logits into scores.
        normalize: Whether a token's weights are scaled to add up to one. By default they are, unless `top_k` is 1,
            where the router would get no gradient.
        capacity_factor: In training an expert takes at most this multiple of an even share of a call's tokens.
            With None, no token is dropped.
        min_capacity: The least capacity of an expert, however few tokens a call has.
        aux_loss_weight: The weight of the load-balancing loss; see `collect_losses`.
        z_loss_weight: The weight of the loss that keeps the router's logits small.
        bias_update_rate: The step size of loss-free balancing; see `update_biases`.
        device: As for `nn.Linear`.
        dtype: As for `nn.Linear`.
    """

    def __init__(
        self,
        hidden_size: int,
        expert_size: int,
        num_experts: int,
        top_k: int | None = None,
        *,
        gated: bool = True,
        activation: Activation = F.silu,
        shared_experts: int = 0,
        scoring: Scoring = "softmax",
        normalize: bool | None = None,
        capacity_factor: float | None = None,
        min_capacity: int = 4,
        aux_loss_weight: float = 0.0,
        z_loss_weight: float = 0.0,
        bias_update_rate: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        MOE_LAYER.check()
        _require_integers(1, hidden_size=hidden_size, expert_size=expert_size, num_experts=num_experts)
        _require_integers(0, shared_experts=shared_experts, min_capacity=min_capacity)
        _require_rates(aux_loss_weight=aux_loss_weight, z_loss_weight=z_loss_weight, bias_update_rate=bias_update_rate)
        top_k = min(2, num_experts) if top_k is None else top_k
        _require("top_k", top_k, type(top_k) is int and 1 <= top_k <= num_experts, f"from 1 to {num_experts}")
        _require("gated", gated, isinstance(gated, bool), "True or False")
        _require("normalize", normalize, isinstance(normalize, bool | None), "True, False or None")
        _require("scoring", scoring, scoring in get_args(Scoring), '"softmax" or "sigmoid"')
        _require("activation", activation, _is_activation(activation), "a function without parameters, like `F.gelu`")
        limits = capacity_factor is None or (_is_rate(capacity_factor) and capacity_factor > 0)
        _require("capacity_factor", capacity_factor, limits, "a positive number, or None")

        self.hidden_size = hidden_size
        self.num_experts = num_experts
        self.capacity_factor = capacity_factor
        self.min_capacity = min_capacity
        self.aux_loss_weight = aux_loss_weight
        self.z_loss_weight = z_loss_weight
        self.bias_update_rate = bias_update_rate
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        normalize = top_k > 1 if normalize is None else normalize
        self.router = Router(hidden_size, num_experts, top_k, scoring, normalize, bias_update_rate > 0, **factory)
        self.experts: nn.Module = Experts(hidden_size, expert_size, num_experts, gated, activation, **factory)
        shared_size = shared_experts * expert_size
        self.shared = SharedExperts(hidden_size, shared_size, gated, activation, **factory) if shared_size else None
        self._stats = RouterStats()

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_ledger" in state:  # pickles from release 0.1 use this name
            state["_stats"] = state.pop("_ledger")
        super().__setstate__(state)

    @property
    def load(self) -> Tensor | None:
        """How many of this rank's tokens chose each expert in the latest call, dropped ones included."""
        return self._stats.latest and self._stats.latest.load

    @property
    def dropped(self) -> Tensor | None:
        """How many of the choices in `load` were dropped because their expert was at capacity."""
        return self._stats.latest and self._stats.latest.dropped

    def forward(self, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map (..., hidden_size) to the same shape. The output is zero wherever `mask`, of shape (...), is zero."""
        self._check_shapes(hidden, mask)
        tokens = hidden.reshape(-1, self.hidden_size)
        is_padding = None if mask is None else mask.reshape(-1, 1) == 0
        if is_padding is not None:
            tokens = tokens.masked_fill(is_padding, 0)  # padding may hold NaN
        index, weights = self._route(self.router(tokens, is_padding))
        tokens = tokens.to(autocast_dtype(tokens) or tokens.dtype)  # cast before the all-to-all, to send fewer bytes
        output = self.experts(tokens, index, weights)
        if self.shared is not None:
            shared = self.shared(tokens)
            output = output + (shared if is_padding is None else shared.masked_fill(is_padding, 0))
        return output.reshape(hidden.shape)

    def _route(self, choice: Choice) -> tuple[Tensor, Tensor]:
        index, weights, load, aux_loss, z_loss = choice
        dropped = load.new_zeros(())
        if self.training and self.capacity_factor is not None:
            capacity = capacity_for(load, self.capacity_factor, self.min_capacity)
            index = within_capacity(index, self.num_experts, capacity)
            dropped = (load - capacity).clamp(min=0).sum()
        statistics = Statistics(load, dropped, aux_loss.detach(), z_loss.detach())
        self._stats.note(statistics, counts_toward_bias=self.training and self.bias_update_rate > 0)
        if self.aux_loss_weight or self.z_loss_weight:
            loss = self.aux_loss_weight * aux_loss + self.z_loss_weight * z_loss
            weights = self._stats.record_loss(loss, weights, self.training)
        return index, weights

    def _check_shapes(self, hidden: Tensor, mask: Tensor | None) -> None:
        if hidden.shape[-1:] != (self.hidden_size,):
            raise ValueError(f"MoE takes an input of shape (..., {self.hidden_size}), not {tuple(hidden.shape)}.")
        if mask is not None and mask.shape != hidden.shape[:-1]:
            raise ValueError(f"`mask` needs one entry a token, {tuple(hidden.shape[:-1])}, not {tuple(mask.shape)}.")


def _require(name: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise SetupError(f"MoE's `{name}` must be {expected}, not {value!r}.")


def _require_integers(least: int, **values: int) -> None:
    for name, value in values.items():
        _require(name, value, type(value) is int and value >= least, f"an integer, {least} or more")


def _require_rates(**values: float) -> None:
    for name, value in values.items():
        _require(name, value, _is_rate(value), "a number, 0 or more")


def _is_rate(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def _is_activation(value: object) -> bool:
    has_parameters = isinstance(value, nn.Module) and bool(list(value.parameters()))
    return callable(value) and not isinstance(value, type) and not has_parameters


@contextmanager
def collect_losses(model: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list, to which each call of an `MoE` layer in the block adds its weighted auxiliary and z losses.

    Add `sum(losses)` to your own loss.
    """
    losses: list[Tensor] = []
    all_stats = [layer._stats for layer in _layers_of(model, "collect_losses").values()]
    for stats in all_stats:
        stats.collectors.append(losses)
    try:
        yield losses
    finally:
        for stats in all_stats:
            stats.collectors.pop()


@torch.no_grad()
def update_biases(model: nn.Module, group: dist.ProcessGroup | None = None) -> None:
    """Move each router's bias toward the experts that were chosen least since the last call.

    Call it after each optimizer step, on every rank of `group`, which is all ranks by default. Their counts are added.
    """
    layers = _layers_of(model, "update_biases").values()
    biases = {layer: bias for layer in layers if (bias := layer.router.selection_bias) is not None}
    if not biases:
        raise SetupError("update_biases() found no MoE layer that was built with a `bias_update_rate`.")
    counts = torch.cat([layer._stats.take_counts(bias) for layer, bias in biases.items()])
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(counts, group=group)
    for (layer, bias), load in zip(biases.items(), counts.split([len(b) for b in biases.values()]), strict=True):
        bias.add_((load.sum() - len(load) * load).sign(), alpha=layer.bias_update_rate)


def routing_metrics(model: nn.Module) -> dict[str, Tensor]:
    """Return scalars for `log_dict`, from each `MoE` layer's latest call on this rank. They stay on the device.

    For a layer `x`, `x/max_load` and `x/min_load` are multiples of an even load, and `x/dropped` is the fraction of
    choices whose expert was at capacity. `x/aux_loss` and `x/z_loss` are the unweighted losses.
    """
    metrics: dict[str, Tensor] = {}
    for name, layer in _layers_of(model, "routing_metrics").items():
        if (latest := layer._stats.latest) is not None:
            total = latest.load.sum().clamp(min=1).float()
            prefix = f"{name}/" if name else ""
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
