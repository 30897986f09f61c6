"""What makes Lightning believe that a launcher has already started this process as one rank."""

import os

from pytorch_lightning.utilities import rank_zero_only

from lightning_zero.comm.loopback import LOOPBACK


def check_world_size(world_size: int) -> None:
    if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"`world_size` must be a positive integer, not {world_size!r}.")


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
