"""What makes Lightning believe that a launcher has already started this process as one rank."""

import os
import socket

from pytorch_lightning.utilities import rank_zero_only

LOOPBACK = "127.0.0.1"


def check_world_size(world_size: int) -> None:
    if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"`world_size` must be a positive integer, not {world_size!r}.")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def become_rank(rank: int, world_size: int, port: int) -> None:
    """Set the variables that torchrun sets on a single node."""
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        GROUP_RANK="0",
        MASTER_ADDR=LOOPBACK,
        MASTER_PORT=str(port),
        TORCHELASTIC_RUN_ID="lightning_zero.testing",
    )
    # Lightning read the rank when it was imported. Both of its namespaces share this attribute.
    rank_zero_only.rank = rank  # type: ignore[attr-defined]
