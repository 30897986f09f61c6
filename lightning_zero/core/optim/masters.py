"""Float32 master copies of 16-bit parameters, in which updates too small for 16 bits accumulate."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_zero import _private_torch
from lightning_zero.core.deferred import data_of, is_deferred
from lightning_zero.core.layout import SIXTEEN_BITS, BucketEntry, Sharding
from lightning_zero.core.param_info import ParamInfo
from lightning_zero.core.settings import Settings
from lightning_zero.errors import SetupError

# The key and the format version of the extras in an optimizer's state dict.
EXTRA_KEY = "lightning_zero"
EXTRA_VERSION = 1

# The key of each extra in a state entry that is being moved or gathered, and its name under `EXTRA_KEY` once saved.
EXTRAS = {f"{EXTRA_KEY}.{name}": name for name in ("master_weights", "weight_errors", "gradient_errors")}
MASTER, WEIGHT_ERROR, GRADIENT_ERROR = EXTRAS


@torch.no_grad()
def reconcile(master: Tensor, weight: Tensor, error: Tensor | None) -> None:
    """Copy into the master those elements of the weight that something else has overwritten.

    An element is untouched if it equals its rounded master, or differs from it by the `error` that compression left.
    """
    untouched = master.to(weight.dtype) == weight
    if error is not None:
        untouched |= weight_error(master, weight) == error
        error.masked_fill_(~untouched, 0)
    torch.where(untouched, master, weight, out=master)


def weight_error(exact: Tensor, weight: Tensor) -> Tensor:
    """`exact - weight`, in float32 at least. It is zero where both are the same infinity, as in a mask."""
    return (exact.to(torch.promote_types(exact.dtype, torch.float32)) - weight).masked_fill_(exact == weight, 0)


@torch.no_grad()
def copy_to_weights(masters: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    if masters:
        _private_torch.foreach_copy_(list(weights), list(masters))


def float32_weights(module: nn.Module, precision: str) -> dict[int, Tensor]:
    """Capture the weights that Lightning's `precision` is about to round, by the id of their parameter.

    They are the initial masters.
    """
    if precision not in ("bf16-true", "16-true"):
        return {}
    plain = (p for p in module.parameters() if type(p) is nn.Parameter or is_deferred(p))
    return {id(p): data_of(p) for p in plain if p.dtype == torch.float32 and not p.is_meta}


def check_masters(entries: Sequence[BucketEntry], infos: Sequence[ParamInfo], settings: Settings) -> None:
    """Refuse a 16-bit parameter that every rank updates in full, since masters exist only for parameter shards."""
    for entry in entries:
        is_half = entry.trains and entry.optimizer_ids and entry.layout.dtype in SIXTEEN_BITS
        if settings.master_weights and is_half and entry.sharding >= Sharding.REPLICATED:
            raise SetupError(
                f"`master_weights=True` needs a sharded optimizer, and `{infos[entry.key].name}` is updated whole: "
                "its optimizer's kind is unknown or global, or it is a sparse or shared tensor. Pass `optimizer_kind`, "
                "or keep that parameter in float32."
            )


def hint_at_masters(optimizers: Iterable[Optimizer], settings: Settings) -> None:
    parameters = (p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"])
    half = next((p.dtype for p in parameters if p.requires_grad and p.dtype in SIXTEEN_BITS), None)
    if half is not None and not settings.master_weights and dist.get_rank() == 0:
        warnings.warn(
            f"The weights train in {half}, which rounds small updates away (`from_pretrained` often gives bfloat16 "
            "unasked). `master_weights=True` keeps float32 copies in the shards.",
            stacklevel=3,
        )
