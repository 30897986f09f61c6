"""Run a function on real ranks."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from lightning_zero.launch import Ranks

T = TypeVar("T")


def spawn(
    function: Callable[..., T],
    world_size: int = 2,
    *,
    args: Sequence[object] = (),
    backend: str = "gloo",
    timeout: float | None = 180.0,
) -> list[T]:
    """Call ``function`` in ``world_size`` processes, as torchrun would, and return what each rank returned.

    The default process group is ready, torch uses one thread, and the random generators are seeded with the rank.

    Args:
        function: Called as ``function(*args)``, or as ``function(rank, *args)`` if it requires one more argument.
        world_size: The number of ranks.
        args: Every rank gets its own copy.
        backend: With ``"nccl"``, rank ``i`` uses CUDA device ``i``. If there are too few, ranks share them in turn.
        timeout: Seconds after which the ranks count as hung, or ``None`` to wait for ever.

    Raises:
        RuntimeError: A rank raised or died. The message holds the traceback of the first one that did.
        TimeoutError: The time ran out. The message holds every rank's stack.
    """
    with Ranks(world_size, backend) as ranks:
        return ranks.run(function, args, timeout)
