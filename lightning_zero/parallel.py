"""Decides how a model is split: its experts first, and then the layers that are left."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta

from torch import nn

from lightning_zero.comm.topology import Grid
from lightning_zero.core.parts.splitting import Splitting
from lightning_zero.core.settings import RANK_TIMEOUT
from lightning_zero.moe.parallel import split_experts
from lightning_zero.tensor.parallel import split_layers


def plan_splitting(
    model: nn.Module, grid: Grid, tensor_plan: Mapping[str, str] | None, rank_timeout: timedelta = RANK_TIMEOUT
) -> Splitting:
    """It neither changes the model nor communicates."""
    splitting = Splitting(model, grid, rank_timeout)
    if grid.topology.expert_parallel_size > 1:
        split_experts(splitting)
    if grid.topology.tensor_parallel_size > 1:
        split_layers(splitting, tensor_plan)
    return splitting
