"""Shares a model's experts out among the ranks."""

from __future__ import annotations

from torch import nn

from lightning_zero.core.parts.splitting import Splitting
from lightning_zero.errors import SetupError
from lightning_zero.moe.dispatch import Dispatch
from lightning_zero.moe.find import expert_count, find_experts, near_misses, sizes_that_work
from lightning_zero.moe.turns import Turns


def default_expert_parallel_size(model: nn.Module, data_size: int, per_host: int) -> int:
    """The largest that works, and keeps each team on one host. `per_host` counts data-parallel ranks."""
    return max(size for size in sizes_that_work(model, data_size) if max(per_host, 1) % size == 0)


def check_expert_parallel_size(model: nn.Module, size: int, data_size: int) -> None:
    if size not in (sizes := sizes_that_work(model, data_size)):
        raise SetupError(
            f"`expert_parallel_size={size}` must divide both the number of data-parallel ranks, {data_size}, and the "
            f"number of experts, {_counts(model)}. These would: {', '.join(map(str, sizes))}."
        )


def split_experts(splitting: Splitting) -> None:
    """Each rank of a team gets a run of consecutive experts. It does not communicate."""
    model, grid = splitting.model, splitting.grid
    check_expert_parallel_size(model, grid.topology.expert_parallel_size, grid.data_size)
    layers = find_experts(model)
    turns = Turns(grid.expert, splitting.rank_timeout)
    for name, experts in layers.items():
        _split(splitting, experts)
        splitting.patch(experts, "forward", Dispatch(name, experts, turns))
    splitting.notes.append(
        f"Experts: {_counts(model)} in each of {len(layers)} layer{'s' * (len(layers) > 1)}, spread over "
        f"{grid.expert.size} ranks; each is held by {grid.world_size // grid.expert.size}."
    )
    splitting.notes += [f"Whole on every rank: {reason}" for reason in near_misses(model)]


def _split(splitting: Splitting, experts: nn.Module) -> None:
    team, count = splitting.grid.expert, expert_count(experts)
    own = count // team.size
    parts = [[(rank * own, (rank + 1) * own)] for rank in range(team.size)]
    for parameter in experts.parameters():
        # The exchange has added up the team's batches already, so the mean is over all ranks and not over replicas.
        splitting.split(parameter, 0, parts, team, divisor=splitting.grid.world_size, gates_backward=True)
    for module in experts.modules():
        if vars(module).get("num_experts") == count or module is experts:
            splitting.patch(module, "num_experts", own)


def _counts(model: nn.Module) -> str:
    return " or ".join(map(str, sorted({expert_count(experts) for experts in find_experts(model).values()})))
