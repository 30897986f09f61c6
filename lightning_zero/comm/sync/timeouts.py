"""How long a rank waits for ranks that may never come.

The usual cause of such a wait is code under `if rank == 0:` that needs every rank. A limit of None means the process
group's own timeout, for which DDP would wait too.
"""

from dataclasses import dataclass
from datetime import timedelta

RANK_TIMEOUT = timedelta(seconds=20)  # the default of the `rank_timeout` argument
ALONE_SECONDS = 20.0  # how long rank 0 waits at a monitored barrier that no other rank has reached
_TRAINING_FACTOR = 3  # in training, a late rank is more likely to be loading data than to be missing


@dataclass(frozen=True)
class Timeouts:
    """The time limits that follow from the user's `rank_timeout`."""

    rank_timeout: timedelta = RANK_TIMEOUT

    def for_forward(self, trains: bool, waits_for_rank_0: bool = False) -> timedelta | None:
        """Return the limit for a forward pass that needs other ranks.

        Args:
            trains: Whether the pass records gradients.
            waits_for_rank_0: Rank 0 may be saving or logging. Under DDP this rank would simply wait for it.
        """
        if waits_for_rank_0:
            return None
        return _TRAINING_FACTOR * self.rank_timeout if trains else self.rank_timeout
