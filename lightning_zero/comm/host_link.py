"""Small messages between the hosts of a team. They pass no device, so they never wait for its queue."""

from __future__ import annotations

import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.agreement import is_fake
from lightning_zero.comm.topology import Team

_links: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()  # gloo groups, by the team's


def exchange_between_hosts(message: Tensor, team: Team, limit: timedelta | None) -> list[Tensor]:
    """Every rank's message, all CPU tensors of one size. It raises RuntimeError once `limit` has passed."""
    if is_fake():
        return [message] * team.size
    limit = limit or _private_torch.group_timeout(team.group, team.device)
    if team.group not in _links:
        store = dist.PrefixStore(f"{team.roll_call.name}/hosts", _private_torch.default_store())
        _links[team.group] = dist.ProcessGroupGloo(store, team.rank, team.size, limit)
    link, peers = _links[team.group], [rank for rank in range(team.size) if rank != team.rank]
    messages = [message if rank == team.rank else torch.empty_like(message) for rank in range(team.size)]
    receives = [link.recv([messages[peer]], peer, 0) for peer in peers]
    for work in receives + [link.send([message], peer, 0) for peer in peers]:
        work.wait(limit)
    return messages
