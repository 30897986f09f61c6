"""The user's sharding options, validated in one place."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Any, Literal, get_args

import torch

from lightning_zero.errors import SetupError

OptimizerKind = Literal["elementwise", "tensorwise", "global"]
Compression = Literal["int8"]
Offload = bool | str | os.PathLike[str] | None

STAGES = (1, 2, 3)
HOST = "cpu"  # offload to the host's memory
_NO_FOLDERS = ("", "nvme", "disk", "none", "true", "false", "cuda", "gpu")  # other tools' words, and typed booleans
_REDUCE_DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}


@dataclass(frozen=True)
class Settings:
    """The options that the strategies and `shard()` share. An invalid one raises `SetupError`."""

    stage: int = 2
    _: KW_ONLY
    full_gradients: bool | None = None
    optimizer_kind: OptimizerKind | None = None
    bucket_size_mb: float | None = None
    reduce_dtype: torch.dtype | str | None = None
    broadcast_buffers: bool = True
    master_weights: bool = False
    units: Sequence[str | type[torch.nn.Module]] | None = None  # also given as one alone; stored as a sorted tuple
    rank_timeout: timedelta | None = None
    shard_size: int | None = None
    compression: Compression | None = None
    overlap_param_gather: bool = True
    reshard_after_forward: bool = True
    gather_dtype: torch.dtype | str | None = None
    offload_optimizer: Offload = None  # stored as None, `HOST` or an absolute path
    offload_parameters: Offload = None  # likewise
    activation_checkpointing: bool | Sequence[str | type[torch.nn.Module]] | type[torch.nn.Module] = False
    offload_activations: bool = False
    chunked_loss: bool = False

    def __post_init__(self) -> None:
        size = self.bucket_size_mb
        is_size = isinstance(size, int | float) and not isinstance(size, bool) and 0 < size < math.inf
        self._require("stage", type(self.stage) is int and self.stage in STAGES, "1, 2 or 3")
        self._require("master_weights", isinstance(self.master_weights, bool), "True or False")
        self._require("units", self.units is None or self.stage == 3, "None below stage 3")
        if self.units is not None:
            units = _as_units(self.units)
            self._require("units", units is not None, "a module class or name, or a list of module classes or names")
            object.__setattr__(self, "units", units)
        is_duration = isinstance(self.rank_timeout, timedelta) and self.rank_timeout > timedelta(0)
        self._require(
            "rank_timeout", self.rank_timeout is None or is_duration, "a positive `datetime.timedelta` or None"
        )
        self._require("full_gradients", isinstance(self.full_gradients, bool | None), "True, False or None")
        self._require("broadcast_buffers", isinstance(self.broadcast_buffers, bool), "True or False")
        self._require("bucket_size_mb", size is None or is_size, "a positive number, or None for the backend's default")
        self._require(
            "reduce_dtype",
            self.reduce_dtype is None or self.comm_dtype is not None,
            f"None or a dtype among {', '.join(_REDUCE_DTYPES)}",
        )
        self._require("overlap_param_gather", isinstance(self.overlap_param_gather, bool), "True or False")
        self._require(
            "reshard_after_forward",
            isinstance(self.reshard_after_forward, bool),
            "True or False (for a number of ranks, the nearest is `shard_size`)",
        )
        if self.gather_dtype is not None:
            self._require("gather_dtype", self.stage == 3, "None below stage 3")
            dtype = _dtype_named(self.gather_dtype)
            self._require("gather_dtype", dtype not in (None, torch.float64), "None, bfloat16, float16 or float32")
            object.__setattr__(self, "gather_dtype", dtype)
        is_count = type(self.shard_size) is int and self.shard_size > 0
        self._require("shard_size", self.shard_size is None or is_count, "a positive integer, or None for all ranks")
        self._require("compression", self.compression in (None, *get_args(Compression)), '"int8" or None')
        if self.compression and self.stage == 3 and self.shard_size is None:
            raise SetupError(
                "At stage 3 `compression` needs `shard_size`. Without it the weights themselves cross the slow link in "
                "every pass, and those must stay exact. Pass the number of ranks on a host, or use stage 2."
            )
        if self.optimizer_kind is not None:
            check_optimizer_kind(self.optimizer_kind)
        self._check_memory_options()

    def _check_memory_options(self) -> None:
        for name in ("offload_optimizer", "offload_parameters"):
            object.__setattr__(self, name, _as_offload(name, getattr(self, name)))
        self._require("offload_parameters", self.offload_parameters is None or self.stage == 3, "None below stage 3")
        if not isinstance(self.activation_checkpointing, bool):
            modules = _as_units(self.activation_checkpointing)
            expected = "True, False, a module class or name, or a list of module classes or names"
            self._require("activation_checkpointing", modules is not None, expected)
            object.__setattr__(self, "activation_checkpointing", modules or False)
        self._require("offload_activations", isinstance(self.offload_activations, bool), "True or False")
        self._require("chunked_loss", isinstance(self.chunked_loss, bool), "True or False")

    @property
    def bucket_bytes(self) -> int | None:
        return None if self.bucket_size_mb is None else max(int(self.bucket_size_mb * 2**20), 1)

    @property
    def comm_dtype(self) -> torch.dtype | None:
        return _dtype_named(self.reduce_dtype)

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise SetupError(f"`{name}` must be {expected}, not {getattr(self, name)!r}.")


def _dtype_named(given: object) -> torch.dtype | None:
    return _REDUCE_DTYPES.get(str(given).removeprefix("torch."))


def _as_offload(name: str, given: object) -> str | None:
    if given is None or isinstance(given, bool):
        return HOST if given else None
    text = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
    if isinstance(given, str | torch.device) and str(given).lower() == HOST:
        return HOST
    if "://" in text or (text.lower() in _NO_FOLDERS and not isinstance(given, os.PathLike)):
        raise SetupError(
            f'`{name}` must be True or "cpu" for the host\'s memory, or a folder on a local disk, such as '
            f'"./offload", not {given!r}.'
        )
    return os.path.abspath(os.path.expanduser(text))


def _as_units(given: object) -> tuple[str | type[torch.nn.Module], ...] | None:
    """Return the units in one form, so that equal choices compare equal, or None if `given` does not name modules.

    Any iterable counts, since Hydra's lists are not `list`s. Their order has no meaning.
    """
    if isinstance(given, Mapping | torch.nn.Module):
        return None
    units: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if all(isinstance(unit, str) or (isinstance(unit, type) and issubclass(unit, torch.nn.Module)) for unit in units):
        return tuple(sorted(set(units), key=repr))
    return None


def check_optimizer_kind(kind: object) -> None:
    if kind not in get_args(OptimizerKind):
        raise SetupError(f'`optimizer_kind` must be "elementwise", "tensorwise", "global" or None, not {kind!r}.')
