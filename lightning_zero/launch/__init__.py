"""Runs a function on several ranks of this machine, for the commands and for `testing`. This package is private.

`launcher` runs in the parent: it starts the ranks, waits for them and explains failures. `worker` runs in each rank.
"""

from lightning_zero.launch.launcher import PRELOADED_MODULES, RankFailedError, Ranks, check_world_size, launch
from lightning_zero.launch.worker import Report, become_rank, call_on_rank, dumps

__all__ = [
    "PRELOADED_MODULES",
    "RankFailedError",
    "Ranks",
    "Report",
    "become_rank",
    "call_on_rank",
    "check_world_size",
    "dumps",
    "launch",
]
