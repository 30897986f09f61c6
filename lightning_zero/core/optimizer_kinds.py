"""How finely an optimizer's work can be cut without changing its result."""

from __future__ import annotations

import warnings
from typing import cast

import torch.distributed as dist
from torch.optim import Optimizer

from lightning_zero import _private_torch
from lightning_zero.core.optimizer import plain_class
from lightning_zero.core.optimizer_table import KNOWN_OPTIMIZERS
from lightning_zero.core.settings import OptimizerKind


def classify(optimizer: Optimizer, stated: OptimizerKind | None) -> OptimizerKind:
    """The table's word on a known optimizer, and the user's on any other. Without either it stays unsharded."""
    cls = plain_class(optimizer)
    if stated == "global":
        return stated
    if "step" in vars(optimizer) and not _private_torch.is_scheduler_patch(optimizer.step):
        return _leave_unsharded(
            f"The `step` of this {cls.__name__} was replaced on the instance",
            "To shard it, override `step` in a subclass and pass `optimizer_kind`.",
        )
    definer = _definer_of_step(cls)
    known = KNOWN_OPTIMIZERS.get((definer.__module__.partition(".")[0], definer.__name__))
    if known is not None or stated is not None:
        return cast(OptimizerKind, known or stated)
    return _leave_unsharded(
        f"lightning_zero does not know the optimizer {cls.__name__}",
        'To shard it, pass `optimizer_kind="elementwise"` if it treats each element alone, or "tensorwise" if it '
        'treats each tensor alone; "global" silences this warning.',
    )


def _definer_of_step(cls: type[Optimizer]) -> type:
    """torch puts a wrapped copy of an inherited `step` on a subclass, unless the parent has had an instance."""
    own = _private_torch.without_step_hooks(cls.step)
    bases = (base for base in reversed(cls.__mro__) if "step" in vars(base))
    return next((base for base in bases if _private_torch.without_step_hooks(vars(base)["step"]) is own), cls)


def _leave_unsharded(cause: str, way_out: str) -> OptimizerKind:
    if dist.get_rank() == 0:
        warnings.warn(f"{cause}, so it runs unsharded: DDP's result, in DDP's memory. {way_out}", stacklevel=3)
    return "global"
