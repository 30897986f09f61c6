"""Clear errors for arguments that a strategy does not have, and for those that all strategies share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal, TypeVar, cast, get_args

from lightning_zero.errors import SetupError

StartMethod = Literal["popen", "spawn", "fork", "forkserver"]
Constructor = TypeVar("Constructor", bound=Callable[..., None])

_HINTS = {
    "bucket_cap_mb": "It is called `bucket_size_mb` here.",
    "ddp_comm_hook": "DDP's hooks do not apply; `reduce_dtype` sends gradients in 16 bits.",
}


def explains_unknown_arguments(constructor: Constructor) -> Constructor:
    """Without `**kwargs` in the signature, which LightningCLI would fill with all of DDP's arguments."""
    known = list(inspect.signature(constructor).parameters)[1:]

    @functools.wraps(constructor)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        for name in kwargs:
            if name not in known:
                hint = _HINTS.get(name, f"Its arguments are {', '.join(known)}.")
                raise self._misconfiguration(f"{type(self).__name__} has no argument `{name}`. {hint}")
        constructor(self, *args, **kwargs)

    return cast(Constructor, checked)


def check_launch_arguments(timeout: object, start_method: object) -> None:
    if timeout is not None and not isinstance(timeout, timedelta):
        raise SetupError(f"`timeout` must be a `datetime.timedelta`, not {timeout!r}.")
    if start_method not in get_args(StartMethod):
        raise SetupError(f"`start_method` must be one of {', '.join(get_args(StartMethod))}, not {start_method!r}.")
