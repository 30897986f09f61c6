"""The sum of an activation over a team, which the next layer is waiting for."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.topology import Team


def team_sum(term: Tensor, team: Team, overwrite: bool) -> Tensor:
    """Every rank gets the same bits. With `overwrite`, the result may be `term` itself."""
    if team.size == 2 and term.is_cpu and _private_torch.backend_name(team.group, term.device) == "gloo":
        return _swap_and_add(term.contiguous(), team)
    total = term if overwrite and term.is_contiguous() else term.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=team.group)  # on NCCL it joins the current stream, and the host goes on
    return total


def _swap_and_add(term: Tensor, team: Team) -> Tensor:
    """One message each way. Gloo's all-reduce takes several in turn, on another thread."""
    total, peer = torch.empty_like(term), 1 - team.rank
    for work in (team.group.recv([total], peer, 0), team.group.send([term], peer, 0)):
        work.wait()
    return total.add_(term)
