"""Replays a traced step with what a layout adds to it: model state, gradients in flight, and gathered units.

It follows `core/grads/`, `core/params/` and `core/optim/`. `make benchmark-plan` compares it with real runs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import nn

from lightning_zero.activations.offload import IN_FLIGHT_BYTES
from lightning_zero.comm.collectives import Collectives, SoloCollectives
from lightning_zero.comm.gloo import GlooCollectives
from lightning_zero.core.footprint import (
    ADAM_MOMENTS,
    Footprint,
    ModelState,
    RunConfig,
    ddp_footprint,
    parameter_bytes,
    sharded_footprint,
    unit_bytes,
)
from lightning_zero.core.layout import LARGE_BYTES, SIXTEEN_BITS, Bucket, BucketEntry, Sharding, plan_buckets
from lightning_zero.core.optim.masters import check_masters
from lightning_zero.core.optim.step import growing_batches
from lightning_zero.core.optim.windows import MOST_DISK_WINDOW_BYTES
from lightning_zero.core.param_info import ParamInfo, find_new_params
from lightning_zero.core.params.sharded import assign_units
from lightning_zero.core.params.wrap_policy import ROOT_UNIT
from lightning_zero.core.placement import placement_of
from lightning_zero.core.settings import HOST, Settings
from lightning_zero.planning.trace import Origin, Trace

_WINDOWS = 3  # of an offloaded step, in memory at a time

# The dtype that each precision casts the weights to. None leaves them as they were built.
WEIGHT_DTYPES: dict[str, torch.dtype | None] = {
    "32-true": None,
    "bf16-mixed": None,
    "16-mixed": None,
    "bf16-true": torch.bfloat16,
    "16-true": torch.float16,
    "64-true": torch.float64,
    "transformer-engine": torch.bfloat16,
    "transformer-engine-float16": torch.float16,
}


class Update(NamedTuple):
    """How an optimizer updates one parameter. The defaults are those of torch's Adam."""

    optimizer: int = 0
    sharding: Sharding = Sharding.SLICED
    state_tensors: float = ADAM_MOMENTS  # the size of its state, as a multiple of its own
    kernel: Literal["fused", "foreach", "loop", "default"] = "default"


@dataclass(frozen=True)
class Job:
    """All that the memory depends on, but for the layout and the batch.

    Attributes:
        model: As a rank holds it before sharding: on any device, and split already.
        updates: By the name of a parameter. One that trains and is missing belongs to no optimizer.
        dtype: What the precision will cast the model to, if anything.
        reads_gradients: The user's code can see gradients, so stage 1 keeps them in full.
        resumes: The optimizer has its state before the first step.
    """

    model: nn.Module
    updates: Mapping[str, Update]
    world_size: int
    device_type: str
    accumulation: int = 1
    dtype: torch.dtype | None = None
    reads_gradients: bool = False
    resumes: bool = False
    has_8_bit_state: bool = False
    context_parallel_size: int = 1

    @property
    def collectives(self) -> type[Collectives]:
        if self.world_size == 1:
            return SoloCollectives
        return GlooCollectives if self.device_type == "cpu" else Collectives


class Peak(NamedTuple):
    """A rank's bytes at the moment when it holds most.

    Attributes:
        activations: With the logits, their gradients, and autocast's copies of the weights.
        buffers: Gathered units, gradients on their way to the shards, and the optimizer's temporaries.
        traffic: What the rank sends per optimizer step, with the activations of split layers and sequences.
        offloaded: What it keeps in the host's memory or on a disk, which is no part of `total`.
    """

    model_state: int
    activations: int
    buffers: int
    traffic: int
    offloaded: int

    @property
    def total(self) -> int:
        return self.model_state + self.activations + self.buffers


def lay_out(job: Job, settings: Settings, arrivals: Mapping[str, int] | None = None) -> ModelState:
    """Put the parameters into buckets as training does: at first in reverse, and later as their gradients arrive."""
    bucket_bytes = settings.bucket_bytes or job.collectives.bucket_bytes
    infos = _infos_of(job)
    if settings.stage == 3:
        assign_units(job.model, infos, settings, bucket_bytes)
    listed = [info for info in reversed(infos) if info.parameter.requires_grad or info.unit is not None]
    if arrivals is not None:
        listed.sort(key=lambda info: arrivals.get(info.name, np.inf))
    entries = [_entry(info, job) for info in listed]
    check_masters(entries, infos, settings)
    own, others = parameter_bytes(job.model)
    if job.dtype is not None:
        floats = (each for each in job.model.parameters() if each.is_floating_point())
        own += sum(each.numel() * (job.dtype.itemsize - each.element_size()) for each in floats)
    return ModelState(
        plan_buckets(entries, bucket_bytes, 0, job.world_size, settings.shard_size),
        own,
        {info.key: job.updates[info.name].state_tensors for info in listed if info.name in job.updates},
        settings.master_weights,
        others,
        job.has_8_bit_state,
    )


def _infos_of(job: Job) -> list[ParamInfo]:
    return find_new_params(job.model, [], with_quantized=True)


def _entry(info: ParamInfo, job: Job) -> BucketEntry:
    trains = info.parameter.requires_grad
    update = job.updates.get(info.name) if trains else None
    sharding = update.sharding if update else Sharding.REPLICATED if trains else Sharding.SLICED
    entry = info.entry(max(info.finest_sharding, sharding), (update.optimizer if update else 0,), trains)
    is_cast = job.dtype is not None and entry.layout.dtype.is_floating_point
    return entry._replace(layout=entry.layout._replace(dtype=job.dtype)) if job.dtype and is_cast else entry


def run_config(job: Job, settings: Settings) -> RunConfig:
    is_full = settings.stage == 1 and job.reads_gradients
    is_full = is_full if settings.full_gradients is None else settings.full_gradients
    is_alone = job.world_size == 1 and settings.offload_optimizer is None
    return RunConfig.of(settings, job.world_size, job.accumulation, is_full or is_alone)


def estimate_peak(job: Job, settings: Settings, trace: Trace | None) -> Peak:
    """Return the larger peak of the first step and of a later one. Without a trace, activations are not counted."""
    if trace is None:  # the gradients are taken to come one at a time, in reverse
        names = [info.name for info in reversed(_infos_of(job))]
        trace = Trace(arrivals={name: moment for moment, name in enumerate(names)}, length=len(names))
    steps = (_Replay(job, settings, trace, is_first) for is_first in (False, True))
    return max((step.peak() for step in steps), key=lambda peak: peak.total)


def estimate_ddp_peak(job: Job, master_weights: bool, trace: Trace | None) -> Peak:
    """DDP holds what one rank alone would, and a second copy of the gradients in its buckets."""
    settings = Settings(1, master_weights=master_weights)
    footprint = ddp_footprint(lay_out(job, settings), job.world_size)
    alone = estimate_peak(replace(job, world_size=1), settings, trace)
    return alone._replace(buffers=alone.buffers + footprint.gradients, traffic=footprint.traffic)


class _Replay:
    """One step under one layout. Its last moment stands for the optimizer's step."""

    def __init__(self, job: Job, settings: Settings, trace: Trace, is_first: bool) -> None:
        self._job = job
        self._settings = settings
        self._trace = trace
        self._is_first = is_first
        self._config = run_config(job, settings)
        self._model = lay_out(job, settings, None if is_first else trace.arrivals)
        self._infos = _infos_of(job)
        self._end = trace.length + 1
        self._state, self._activations, self._buffers = np.zeros((3, self._end + 1), dtype=np.int64)

    def peak(self) -> Peak:
        footprint = sharded_footprint(self._model, self._config)
        self._add_model_state(footprint)
        self._add_activations()
        self._add_gradients()
        if self._settings.stage == 3:
            gathered = self._gathered_bytes()
            self._buffers[: self._end] += gathered
            if self._job.device_type == "cpu":  # its pool keeps two buffers through the optimizer's step
                self._buffers[self._end] += min(gathered, sum(unit_bytes(self._model.layout)[:2]))
        self._buffers[self._end] += self._step_bytes()
        moment = (self._state + self._activations + self._buffers).argmax()
        return Peak(
            int(self._state[moment]),
            int(self._activations[moment]),
            int(self._buffers[moment]),
            traffic=footprint.traffic + self._model_traffic(),
            offloaded=footprint.offloaded + self._trace.offloaded_bytes,
        )

    def _add_model_state(self, footprint: Footprint) -> None:
        assert footprint.on_device is not None
        self._state += footprint.on_device + sum(buffer.nbytes for buffer in self._job.model.buffers())
        if self._is_first and not self._job.resumes:
            model = replace(self._model, state_tensors={})
            self._state[: self._end] -= footprint.on_device - (sharded_footprint(model, self._config).on_device or 0)

    def _add_activations(self) -> None:
        # Stage 3 casts a weight again for the backward pass, so a cast lives only as long as its unit is gathered.
        shares = {
            Origin.BLOCK: 1 / self._job.context_parallel_size,
            Origin.WEIGHT_CAST: self._settings.stage < 3,
            Origin.OTHER: 1,
        }
        changes = np.zeros(self._end + 2, dtype=np.int64)
        for each in self._trace.allocations:
            nbytes = int(each.nbytes * shares[each.origin])
            changes[each.start] += nbytes
            changes[self._end + 1 if each.stop is None else each.stop] -= nbytes
        self._activations += changes.cumsum()[:-1]
        self._buffers[: self._end] += min(2 * IN_FLIGHT_BYTES, self._trace.offloaded_bytes)

    def _add_gradients(self) -> None:
        """A bucket starts once it is complete and the one before it has started. Later ones make it end."""
        buckets = self._model.training
        arrivals = [[self._arrival(entry) for entry in bucket.entries] for bucket in buckets]
        if self._settings.stage == 3:
            order = sorted(range(len(buckets)), key=lambda place: self._completion(arrivals[place]))
            buckets, arrivals = [buckets[place] for place in order], [arrivals[place] for place in order]
        starts = np.maximum.accumulate(list(map(self._completion, arrivals))).tolist() if buckets else []
        stops = [start + 1 for start in starts[self._job.collectives.max_in_flight :]]
        stops += [self._end] * (len(starts) - len(stops))
        if self._settings.stage == 3 and self._job.collectives.blocks_host:  # there the next gradient does
            stops = [*map(min, arrivals[1:]), self._end][: len(starts)]
        for bucket, moments, start, stop in zip(buckets, arrivals, starts, stops, strict=True):
            self._add_bucket(bucket, moments, start, max(stop, start + 1))

    def _arrival(self, entry: BucketEntry) -> int:
        return self._trace.arrivals.get(self._infos[entry.key].name, self._trace.length)

    def _completion(self, arrivals: Sequence[int]) -> int:
        """Under expert parallelism, the first backward pass reduces everything at its end."""
        if self._is_first and self._settings.stage < 3 and self._has_exchanges:
            return self._trace.length
        return max(arrivals)

    @cached_property
    def _has_exchanges(self) -> bool:
        return any(placement_of(info.parameter)._has_backward_collectives for info in self._infos)

    def _add_bucket(self, bucket: Bucket, arrivals: Sequence[int], start: int, stop: int) -> None:
        config = self._config
        is_sharded = config.shards_gradients(bucket)
        accumulates = config.accumulation > 1
        is_counted = not is_sharded or (config.stage == 1 and accumulates)  # as model state
        is_alone = len(bucket.entries) == 1 and bucket.size == bucket.offsets[-1]
        for entry, arrival in zip(bucket.entries, arrivals, strict=True):
            nbytes = entry.layout.nbytes
            is_direct = is_alone or (self._job.collectives.takes_segments and nbytes >= LARGE_BYTES)
            if not is_direct or config.comm_dtype:
                self._buffers[start:stop] += entry.layout.numel * (config.comm_dtype or bucket.dtype).itemsize
            if not is_counted:
                self._buffers[arrival : stop if is_direct else start + 1] += nbytes
            elif not accumulates:  # Lightning drops the last step's gradients between the two passes
                self._state[0 if self._is_first else self._trace.backward_start : arrival] -= nbytes
        if is_sharded:
            peers = len(bucket.bounds) - 2
            inboxes = max(peers - 1, 0) if self._job.collectives.blocks_host else 0
            copies = inboxes + (accumulates and config.stage > 1) + 2 * config.offloads_optimizer
            self._buffers[start:stop] += copies * _largest_shard(bucket) * bucket.dtype.itemsize

    def _gathered_bytes(self) -> int:
        """The root unit stays gathered around the others, of which one computes while the next one arrives."""
        settings = self._settings
        copies: Counter[int] = Counter()
        shards: Counter[int] = Counter()
        for bucket in self._model.layout:
            if bucket.unit is not None:
                copies[bucket.unit] += self._copied_numel(bucket) * bucket.dtype.itemsize
                shards[bucket.unit] += _largest_shard(bucket) * bucket.dtype.itemsize
        root = copies.pop(ROOT_UNIT, 0)
        forward = [copies[unit] for unit in sorted(copies)]
        if not settings.reshard_after_forward:
            gathered = root + sum(forward)
        elif self._job.device_type == "cpu":
            gathered = _pool_bytes(root, forward)
        else:
            gathered = root + max(map(sum, pairwise([0, *forward])), default=0)
        if any(each.origin is Origin.WEIGHT_CAST for each in self._trace.allocations):
            gathered += max(unit_bytes(self._model.layout), default=0) // 2
        if settings.offload_parameters:  # their shards come to the device too, and the next one's ahead of time
            gathered += sum(sorted(shards.values())[-3:])
        return gathered

    def _copied_numel(self, bucket: Bucket) -> int:
        """A segment that lies within a rank's own shard needs no copy."""
        if self._settings.offload_parameters or not self._job.collectives.takes_segments:
            return bucket.size
        cuts = [0, *(bucket.offsets[first] for first in bucket.segment_cuts), bucket.size]
        return bucket.size - min(
            sum(stop - start for start, stop in pairwise(cuts) if low <= start and stop <= high)
            for low, high in (bucket.bounds[:2], bucket.bounds[-2:])
        )

    def _step_bytes(self) -> int:
        """The temporaries of the optimizer, and float32 copies of the gradients for masters."""
        settings = self._settings
        buckets = self._model.training[::-1]
        if settings.offload_optimizer or settings.offload_parameters:
            window = settings.bucket_bytes or self._job.collectives.bucket_bytes
            window = window if settings.offload_optimizer in (None, HOST) else min(window, MOST_DISK_WINDOW_BYTES)
            weights = min(_WINDOWS * window, sum(_largest_shard(bucket) * bucket.dtype.itemsize for bucket in buckets))
            state = max((update.state_tensors for update in self._job.updates.values()), default=0)
            return int(weights * (2 + state) * (2 if settings.master_weights else 1))
        divides = settings.stage < 3 and self._job.world_size > 1
        return max(map(self._temporaries, growing_batches(buckets) if divides else [buckets]))

    def _temporaries(self, buckets: Sequence[Bucket]) -> int:
        """A `foreach` kernel has one temporary for all tensors at once, and a loop has two for one tensor."""
        together = largest = 0
        for bucket in buckets:
            has_masters = self._settings.master_weights and bucket.dtype in SIXTEEN_BITS
            width = torch.float32.itemsize if has_masters else bucket.dtype.itemsize
            numel = _largest_shard(bucket)
            kernel = self._job.updates.get(self._infos[bucket.key].name, Update(kernel="fused")).kernel
            is_foreach = kernel == "foreach" or (kernel == "default" and self._job.device_type != "cpu")
            together += numel * width * (has_masters + is_foreach)
            if kernel != "fused" and not is_foreach:
                largest = max(largest, width * min(numel, max(entry.layout.numel for entry in bucket.entries)))
        return together + 2 * largest

    def _model_traffic(self) -> int:
        size = self._job.context_parallel_size
        return self._job.accumulation * (self._trace.sent_bytes + self._trace.attention_bytes * (size - 1) // size**2)


def _largest_shard(bucket: Bucket) -> int:
    if not bucket.is_sharded:
        return bucket.offsets[-1]
    return bucket.bounds[1] if isinstance(bucket.bounds, range) else int(np.diff(bucket.bounds).max())


def _pool_bytes(root: int, forward: Sequence[int]) -> int:
    """The most that `BufferPool` holds on a CPU, where it keeps two spare buffers, in two steps over these units."""
    spare: list[int] = []
    used: list[int] = []  # the root unit's buffer, and those of the two others
    most = 0
    for _ in range(2):
        for size in (root, *forward, *forward[-2::-1]):
            if len(used) == 3:
                spare = sorted([*spare, used.pop(1)])[-2:]
            fitting = next((each for each in spare if each >= size >= LARGE_BYTES), None)
            used.append(size if fitting is None else spare.pop(spare.index(fitting)))
            most = max(most, sum(spare) + sum(used))
        spare = sorted([*spare, *used])[-2:]
        used = []
    return most
