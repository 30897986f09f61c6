"""Before rows travel, the ranks of a team tell each other which layer they are in and how many rows they have."""

from __future__ import annotations

from datetime import timedelta
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm import streams
from lightning_zero.comm.topology import Team
from lightning_zero.comm.waiting import completes_on_device
from lightning_zero.errors import RanksAbsentError

_LEAST_WIDTH = 256  # so that tables have one size, and pair up even between different models


class Pass(IntEnum):
    NONE = 0  # this rank has no more to do, and will serve the others
    SKIPPED = 1  # its training step went through no experts
    INFERENCE = 2
    TRAINING = 3
    RECOMPUTATION = 4
    BACKWARD = 5


class Call(NamedTuple):
    """Ranks with equal calls can share one exchange."""

    kind: int = Pass.NONE
    model: int = 0
    layer: int = 0
    width: int = 0
    dtype: int = 0
    autocast_dtype: int = 0
    training: int = 0


class Roll(NamedTuple):
    """Each rank's call, and its `numbers`, on the host and on the device."""

    calls: list[Call]
    numbers: Tensor
    device_numbers: Tensor


def take_roll(team: Team, call: Call, numbers: Tensor | None, width: int, limit: timedelta | None) -> Roll:
    """It is the one place where a layer's host waits for its device. `numbers` has up to `width` entries."""
    fields = len(call)
    table = torch.zeros(team.size, fields + max(width, _LEAST_WIDTH), dtype=torch.int32, device=team.device)
    own = torch.tensor(call, dtype=torch.int32, device="cpu", pin_memory=table.is_cuda)
    table[team.rank, :fields].copy_(own, non_blocking=True)
    if numbers is not None:
        table[team.rank, fields : fields + len(numbers)] = numbers
    _share(table, team, limit or _private_torch.group_timeout(team.group, team.device))
    host = table.cpu()
    return Roll([Call(*row) for row in host[:, :fields].tolist()], host[:, fields:], table[:, fields:])


def _share(table: Tensor, team: Team, limit: timedelta) -> None:
    work = _private_torch.all_reduce_max(table, team.group, limit)
    if streams.has_streams(team.device) and not completes_on_device(work, limit):
        team.group.abort()  # or its kernel would spin for ever
        raise _absent(limit)
    try:
        work.wait()
    except RuntimeError as error:
        raise _absent(limit) from error


def _absent(limit: timedelta) -> RanksAbsentError:
    return RanksAbsentError(
        "A pass through experts needs every rank that holds some of them, and some had ended or did not come within "
        f"{limit.total_seconds():g} s. Run it on every rank; or enter `with lightning_zero.gathered(model):` on every "
        "rank, and run it inside on some. For transformers' `generate`, pass `synced_gpus=True`. If ranks are merely "
        "slow, raise `rank_timeout`."
    )
