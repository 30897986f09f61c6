"""Estimates what a bucket layout costs each rank, in memory and in traffic. Nothing is allocated or sent."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from lightning_zero.comm.mesh import shard_groups
from lightning_zero.comm.quantization import BLOCK, ERROR_DTYPE, ROW_BYTES
from lightning_zero.core.layout import SIXTEEN_BITS, Bucket, BucketEntry
from lightning_zero.core.optim.optimizer import plain_class
from lightning_zero.core.placement import split_of
from lightning_zero.core.routes import can_be_quantized
from lightning_zero.core.settings import Settings

ADAM_MOMENTS = 2
_QUANTIZED_WIDTH = ROW_BYTES / BLOCK
# bitsandbytes and torchao keep a float32 scale for 256 codes, and do not quantize the state of small tensors.
_8_BIT_STATE_WIDTH = 1 + 4 / 256
_LEAST_8_BIT_NUMEL = 4096

# How many tensors of a parameter's size torch's optimizers keep, given its group.
_STATE_TENSORS: dict[str, Callable[[Mapping[str, Any]], int]] = {
    "ASGD": lambda group: 1,
    "Adadelta": lambda group: 2,
    "Adagrad": lambda group: 1,
    "Adam": lambda group: ADAM_MOMENTS + bool(group.get("amsgrad")),
    "Adamax": lambda group: 2,
    "Muon": lambda group: 1,
    "NAdam": lambda group: 2,
    "RAdam": lambda group: 2,
    "RMSprop": lambda group: 1 + bool(group.get("momentum")) + bool(group.get("centered")),
    "Rprop": lambda group: 2,
    "SGD": lambda group: int(bool(group.get("momentum"))),
    "SparseAdam": lambda group: 2,
}


@dataclass(frozen=True)
class Footprint:
    """The memory and traffic, in bytes, of the rank that holds the most.

    Attributes:
        gradients: Includes the error feedback of compression.
        optimizer_state: Includes the masters, and the copies of the weights that compression keeps. None if an
            optimizer keeps state of unknown size.
        traffic: What a rank sends per optimizer step.
        link_traffic: How much of that goes to other hosts. None unless `shard_size` tells what a host is.
        offloaded: How much of the first three is not on the device, but in the host's memory or on a disk.
    """

    parameters: int
    gradients: int
    optimizer_state: int | None
    traffic: int
    link_traffic: int | None = None
    offloaded: int = 0

    @property
    def total(self) -> int | None:
        return None if self.optimizer_state is None else self.parameters + self.gradients + self.optimizer_state

    @property
    def on_device(self) -> int | None:
        return None if self.total is None else self.total - self.offloaded


@dataclass(frozen=True)
class ModelState:
    """The sizes of a model's parameters and optimizer state.

    Attributes:
        parameter_bytes: The size of this rank's model before sharding, including parameters that are in no bucket.
        state_tensors: By entry key, how many tensors of the entry's size its optimizers keep. None if that is unknown.
    """

    layout: Sequence[Bucket]
    parameter_bytes: int
    state_tensors: Mapping[int, float] | None
    master_weights: bool = False
    other_slices_bytes: int = 0  # the slices of split parameters that other ranks hold
    has_8_bit_state: bool = False

    @property
    def training(self) -> list[Bucket]:
        return [bucket for bucket in self.layout if bucket.entries[0].trains]

    def state_per_element(self, entry: BucketEntry) -> float:
        tensors = (self.state_tensors or {}).get(entry.key, 0)
        has_masters = self.master_weights and entry.layout.dtype in SIXTEEN_BITS
        width: float = torch.float32.itemsize if has_masters else entry.layout.dtype.itemsize
        if self.has_8_bit_state:
            width = _8_BIT_STATE_WIDTH if entry.layout.numel >= _LEAST_8_BIT_NUMEL else torch.float32.itemsize
        masters = len(entry.optimizer_ids) if has_masters else 0  # each optimizer has its own
        return tensors * width + masters * torch.float32.itemsize


@dataclass(frozen=True)
class RunConfig:
    """The training settings that affect the footprint."""

    stage: int
    world_size: int
    accumulation: int = 1
    full_gradients: bool = False
    comm_dtype: torch.dtype | None = None
    shard_size: int | None = None
    compression: str | None = None
    reshard_after_forward: bool = True
    gathers_in_16_bits: bool = False
    offloads_optimizer: bool = False
    offloads_parameters: bool = False

    @classmethod
    def of(cls, settings: Settings, world_size: int, accumulation: int, full_gradients: bool) -> RunConfig:
        return cls(
            settings.stage,
            world_size,
            accumulation,
            full_gradients,
            settings.comm_dtype,
            settings.shard_size,
            settings.compression,
            settings.reshard_after_forward,
            settings.gather_dtype in SIXTEEN_BITS,
            settings.offload_optimizer is not None,
            settings.offload_parameters is not None,
        )

    def shards_gradients(self, bucket: Bucket) -> bool:
        return bucket.is_sharded and (not self.full_gradients or bucket.entries[0].replicas is not None)

    def copies(self, bucket: Bucket) -> int:
        """How many hosts have a copy of each bucket shard."""
        replicas = bucket.entries[0].replicas
        return (replicas.size if replicas else self.world_size) // _shard_group(bucket)

    def quantizes(self, bucket: Bucket) -> bool:
        senders = _shard_group(bucket) if self.shard_size is None else self.copies(bucket)
        return self.compression is not None and senders > 1 and can_be_quantized(bucket)

    def quantizes_weights(self, bucket: Bucket) -> bool:
        return self.quantizes(bucket) and self.shard_size is None and bucket.is_sharded


def sharded_footprint(model: ModelState, config: RunConfig) -> Footprint:
    parameters, gradients, state = held = np.zeros((3, config.world_size), dtype=np.int64)
    offloaded = np.zeros(config.world_size, dtype=np.int64)
    parameters += model.parameter_bytes
    for bucket in model.layout:
        if bucket.unit is not None:
            parameters += _per_rank(_shard_bytes(bucket) - _full_bytes(bucket), bucket, config)
            offloaded += _per_rank(_shard_bytes(bucket) * config.offloads_parameters, bucket, config)
    for bucket in model.training:
        gradients += _per_rank(_gradient_bytes(bucket, config) + _error_bytes(bucket, config), bucket, config)
        state += _per_rank(_state_bytes(bucket, model) + _copy_bytes(bucket, model, config), bucket, config)
        if config.offloads_optimizer and bucket.is_sharded:
            gradient_shard = _shard_bytes(bucket) * config.shards_gradients(bucket)
            offloaded += _per_rank(gradient_shard + _state_bytes(bucket, model), bucket, config)
    rank = held.sum(axis=0).argmax()
    largest = held[:, rank].tolist()
    return Footprint(
        largest[0], largest[1], _if_known(largest[2], model), *_traffic(model, config), int(offloaded[rank])
    )


def ddp_footprint(model: ModelState, world_size: int) -> Footprint:
    """The footprint under DDP: every tensor is full, the masters too, and there is one all-reduce per step."""
    entries = [(m, len(m.replicas.groups) if m.replicas else 1) for bucket in model.training for m in bucket.entries]
    gradients = sum(parts * entry.layout.nbytes for entry, parts in entries)
    state = round(sum(parts * entry.layout.numel * model.state_per_element(entry) for entry, parts in entries))
    parameters = model.parameter_bytes + model.other_slices_bytes
    return Footprint(parameters, gradients, _if_known(state, model), _sent(2 * gradients, world_size))


def parameter_bytes(module: nn.Module) -> tuple[int, int]:
    """Return the size of this rank's parameters, and what the split ones lack of their full size."""
    own = others = 0
    for parameter in module.parameters():
        split = split_of(parameter)
        own += parameter.numel() * parameter.element_size()
        others += (math.prod(split.full_shape) - parameter.numel()) * parameter.element_size() if split else 0
    return own, others


def unit_bytes(layout: Sequence[Bucket]) -> list[int]:
    """The size of each unit while it is unsharded, the largest first."""
    sizes: dict[int, int] = {}
    for bucket in layout:
        if bucket.unit is not None:
            sizes[bucket.unit] = sizes.get(bucket.unit, 0) + bucket.size * bucket.dtype.itemsize
    return sorted(sizes.values(), reverse=True)


def state_tensors_of(optimizer: Optimizer) -> dict[int, int] | None:
    """By the id of each parameter, how many tensors of its size the optimizer keeps. None if that is unknown."""
    step = plain_class(optimizer).step
    definer = getattr(step, "__qualname__", "").partition(".")[0]
    if definer not in _STATE_TENSORS or not step.__module__.startswith("torch.optim."):
        return None
    return {id(p): _STATE_TENSORS[definer](group) for group in optimizer.param_groups for p in group["params"]}


def format_bytes(size: int | None) -> str:
    if size is None:
        return "unknown"
    for unit, scale in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"


def _if_known(state_bytes: int, model: ModelState) -> int | None:
    return None if model.state_tensors is None else state_bytes


def _per_rank(per_shard: np.ndarray | int, bucket: Bucket, config: RunConfig) -> np.ndarray | int:
    if not isinstance(per_shard, np.ndarray):
        return per_shard
    if bucket.entries[0].replicas is None:
        return np.tile(per_shard, config.copies(bucket))
    shard_group = shard_groups(bucket.entries[0].replicas, config.world_size, config.shard_size)
    assert shard_group is not None
    return per_shard[list(map(shard_group.position_of, range(config.world_size)))]


def _shard_group(bucket: Bucket) -> int:
    return len(bucket.bounds) - 1


def _full_bytes(bucket: Bucket) -> int:
    return bucket.offsets[-1] * bucket.dtype.itemsize


def _shard_bytes(bucket: Bucket) -> np.ndarray:
    """The size of each rank's bucket shard, including padding."""
    return np.diff(bucket.bounds) * bucket.dtype.itemsize


def _gradient_bytes(bucket: Bucket, config: RunConfig) -> np.ndarray | int:
    if not config.shards_gradients(bucket):
        return _full_bytes(bucket)
    accumulates_full = config.stage == 1 and config.accumulation > 1  # the bucket shard stays allocated too
    return _shard_bytes(bucket) + (_full_bytes(bucket) if accumulates_full else 0)


def _error_bytes(bucket: Bucket, config: RunConfig) -> np.ndarray | int:
    if not (config.quantizes(bucket) and bucket.is_sharded):
        return 0
    return (bucket.size if config.shard_size is None else np.diff(bucket.bounds)) * ERROR_DTYPE.itemsize


def _copy_bytes(bucket: Bucket, model: ModelState, config: RunConfig) -> np.ndarray | int:
    """A quantized update keeps its bucket shard twice: as sent, and exactly. Masters replace the exact copy."""
    if not config.quantizes_weights(bucket):
        return 0
    copies = 1 if model.master_weights and bucket.dtype in SIXTEEN_BITS else 2
    return _shard_bytes(bucket) * copies * len(bucket.entries[0].optimizer_ids)


def _state_bytes(bucket: Bucket, model: ModelState) -> np.ndarray | int:
    """Optimizer state is kept per parameter shard, so the padding has none."""
    below_offsets = np.cumsum([0, *(m.layout.numel * model.state_per_element(m) for m in bucket.entries)])
    if not bucket.is_sharded:
        return int(below_offsets[-1])
    return np.diff(np.interp(bucket.bounds, bucket.offsets, below_offsets).round().astype(np.int64))


def _traffic(model: ModelState, config: RunConfig) -> tuple[int, int | None]:
    """Return the bytes that a rank sends per step: in total, and to other hosts."""
    reduces_every_backward = config.stage > 1 and any(map(config.shards_gradients, model.training))
    reductions = config.accumulation if reduces_every_backward else 1
    by_size: Counter[int] = Counter()  # bytes by the size of the shard group
    for bucket in model.layout:
        reduced = reductions * _reduced_bytes(bucket, config) if bucket.entries[0].trains else 0
        width = _QUANTIZED_WIDTH if config.quantizes_weights(bucket) else bucket.dtype.itemsize
        if config.gathers_in_16_bits and bucket.unit is not None and bucket.dtype == torch.float32:
            width = torch.bfloat16.itemsize
        by_size[_shard_group(bucket)] += int(reduced + _gathers(bucket, config) * bucket.size * width)
    across = sum(_crossing_bytes(bucket, config, reductions) for bucket in model.training)
    within = sum(_sent(nbytes, size) for size, nbytes in by_size.items())
    return within + across, None if config.shard_size is None else across


def _reduced_bytes(bucket: Bucket, config: RunConfig) -> float:
    """An all-reduce counts twice: it is a reduce-scatter and an all-gather."""
    width = _gradient_width(bucket, config, quantized=config.quantizes(bucket) and config.shard_size is None)
    return bucket.size * width * (1 if config.shards_gradients(bucket) else 2)


def _crossing_bytes(bucket: Bucket, config: RunConfig, reductions: int) -> int:
    """Hosts all-reduce each bucket shard. Sharded gradients do so only after the last micro-batch."""
    shard_bytes = bucket.size / _shard_group(bucket) * _gradient_width(bucket, config, config.quantizes(bucket))
    return _sent(int(2 * shard_bytes), config.copies(bucket)) * (1 if config.shards_gradients(bucket) else reductions)


def _gradient_width(bucket: Bucket, config: RunConfig, quantized: bool) -> float:
    dtype = config.comm_dtype if config.comm_dtype and bucket.dtype.is_floating_point else bucket.dtype
    return _QUANTIZED_WIDTH if quantized else dtype.itemsize


def _gathers(bucket: Bucket, config: RunConfig) -> int:
    """Count the all-gathers per step: one for each pass that unshards a unit, else one if it is sharded."""
    if bucket.unit is None:
        return int(bucket.is_sharded)
    return (2 if config.reshard_after_forward else 1) * config.accumulation


def _sent(buffer_bytes: int, world_size: int) -> int:
    """To reduce-scatter or all-gather a buffer, a rank sends all but one shard of it."""
    return buffer_bytes * (world_size - 1) // world_size
