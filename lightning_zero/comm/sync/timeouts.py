"""How long a rank waits for ranks that may never come.

By default it waits as DDP would, for the process group's own timeout, which a limit of None stands for. A user who
would rather have an early error sets `rank_timeout`.
"""

from dataclasses import dataclass
from datetime import timedelta

SHORT_WAIT_SECONDS = 20.0  # after this, a waiting rank says for whom it waits
AFTER_FAILURE_SECONDS = 20.0  # how long a rank that has raised waits for the others, to save a checkpoint with them
_TRAINING_FACTOR = 3  # in training, a late rank is more likely to be loading data than to be missing


@dataclass(frozen=True)
class Timeouts:
    """The time limits that follow from the user's `rank_timeout`."""

    rank_timeout: timedelta | None = None

    def for_forward(self, trains: bool, waits_for_rank_0: bool = False) -> timedelta | None:
        """Return the limit for a forward pass that needs other ranks.

        Args:
            trains: Whether to allow the longer wait of a training pass.
            waits_for_rank_0: Rank 0 may be saving or logging. Under DDP this rank would simply wait for it.
        """
        if waits_for_rank_0 or self.rank_timeout is None:
            return None
        return _TRAINING_FACTOR * self.rank_timeout if trains else self.rank_timeout
