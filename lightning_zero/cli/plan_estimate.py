"""Estimates each layout's memory and traffic for `plan`.

The model is on the meta device, and is split and laid out by the same code that training uses. For a batch, one step is
traced with each choice of the options for activations.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from lightning_zero.algorithms.catalog import ALGORITHMS, cost_of
from lightning_zero.cli.plan_model import UnusableModelError, add_adapters, example_batch, loss_of, network_of, quantize
from lightning_zero.comm.mesh import Mesh, Topology, require_divisor
from lightning_zero.core.footprint import Footprint, ddp_footprint, sharded_footprint, unit_bytes
from lightning_zero.core.layout import SIXTEEN_BITS, Sharding
from lightning_zero.core.settings import HOST, STAGES, Compression, Settings
from lightning_zero.errors import SetupError
from lightning_zero.parallel import plan_model_parallel
from lightning_zero.parallel.expert.dispatch import default_expert_parallel_size
from lightning_zero.parallel.expert.find import find_experts
from lightning_zero.planning.budget import needed_bytes
from lightning_zero.planning.layouts import code_for, for_activations, layouts, name_of
from lightning_zero.planning.peak import (
    WEIGHT_DTYPES,
    Job,
    Peak,
    Update,
    estimate_ddp_peak,
    estimate_peak,
    lay_out,
    run_config,
)
from lightning_zero.planning.trace import GpuKernels, Trace, faked, first_line, trace_step
from lightning_zero.testing import mock_backend

USUAL_HOST = 8  # devices per host, assumed when `--shard-size` is not given

_CPU = torch.device("cpu")
_AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_ZERO, _EXPERTS = "zero{}", "moe_ep, stage {}"


@dataclass(frozen=True)
class Question:
    model: str | None  # None for a bare parameter count
    devices: int
    precision: str
    accumulate: int
    master_weights: bool
    memory: int | None
    tensor_parallel_size: int = 1
    tensor_parallel_plan: dict[str, str] | None = None
    expert_parallel_size: int | None = None  # None for the strategy's default
    shard_size: int | None = None
    compression: Compression | None = None
    bagua: bool = False
    offload: bool = False
    lora_rank: int | None = None
    weight_bits: int | None = None
    optimizer_bits: int | None = None
    context_parallel_size: int = 1
    sequence_length: int | None = None
    micro_batch: int | None = None  # None unless activations are counted
    accelerator: str = "cuda"


class Layout(NamedTuple):
    """One way to train, with its peak. `needed` adds the margin, and is None without a memory to compare with."""

    name: str
    strategy: str
    peak: Peak
    needed: int | None


@dataclass(frozen=True)
class Answer:
    """`strategies` has the model state alone. For a batch, `layouts` has the peaks: DDP's, and then ours by speed."""

    question: Question
    parameters: int
    trainable_parameters: int
    has_masters: bool
    strategies: dict[str, Footprint]
    gathered_bytes: int | None  # the full size of stage 3's two largest units; None for a bare parameter count
    expert_parallel_size: int
    layouts: list[Layout]

    def state_fits(self, strategy: str) -> bool | None:
        total = self.strategies[strategy].on_device
        memory = self.question.memory
        return None if total is None or memory is None else total <= memory

    def fits(self, layout: Layout) -> bool | None:
        memory = self.question.memory
        return None if layout.needed is None or memory is None else layout.needed <= memory

    @property
    def ranking(self) -> list[Layout]:
        return list(filter(self.fits, self.layouts[1:]))

    @property
    def fastest_that_fits(self) -> str | None:
        """By model state alone, it is the one that offloads least, and then sends least between hosts and in total.

        A tie goes to the one that shards least.
        """
        if self.layouts:
            return next((layout.name for layout in self.ranking), None)

        def cost(name: str) -> tuple[int, int, int]:
            each = self.strategies[name]
            return each.offloaded, each.traffic if each.link_traffic is None else each.link_traffic, each.traffic

        return min(filter(self.state_fits, self.strategies), key=cost, default=None)


def estimate(model: nn.Module, question: Question) -> Answer:
    numel = sum(parameter.numel() for parameter in model.parameters())
    if question.lora_rank is not None:
        numel += add_adapters(model, question.lora_rank)
    if (dtype := WEIGHT_DTYPES[question.precision]) is not None:
        model.to(dtype)
    if question.weight_bits is not None:
        quantize(model, question.weight_bits)
    require_divisor("shard_size", question.shard_size or 1, question.devices, "devices")
    # Context parallelism leaves the model state as it is, so its size only has to suit the devices.
    Mesh(Topology(question.tensor_parallel_size, 1, question.context_parallel_size), question.devices, rank=0)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    whole = _job(model, question)
    plain = Settings(1, master_weights=question.master_weights)
    strategies = {"ddp": ddp_footprint(lay_out(whole, plain), question.devices)}
    expert_size = _expert_parallel_size(model, question)
    topologies = {_ZERO: Topology(question.tensor_parallel_size)}
    if expert_size > 1:
        topologies[_EXPERTS] = Topology(question.tensor_parallel_size, expert_size)
    jobs = {family: _job(_split(model, question, topology), question) for family, topology in topologies.items()}
    for family, job in jobs.items():
        strategies |= {name_of(each, family): _footprint(job, each) for each in _state_layouts(question)}
    if question.bagua:
        strategies |= _bagua_footprints(strategies["ddp"], trainable, question.devices)
    gathered = sum(unit_bytes(lay_out(jobs[_ZERO], replace(plain, stage=3)).layout)[:2])
    return Answer(
        question,
        parameters=numel,
        trainable_parameters=sum(parameter.numel() for parameter in trainable),
        has_masters=question.master_weights and any(parameter.dtype in SIXTEEN_BITS for parameter in trainable),
        strategies=strategies,
        gathered_bytes=None if question.model is None else gathered,
        expert_parallel_size=expert_size,
        layouts=_peaks(whole, question, topologies) if question.micro_batch else [],
    )


def _job(model: nn.Module, question: Question) -> Job:
    """Assume that a single Adam trains the model. An 8-bit one is tensorwise, and has a kernel of its own."""
    update = Update(sharding=Sharding.OWNED, kernel="fused") if question.optimizer_bits else Update()
    return Job(
        model,
        {name: update for name, parameter in model.named_parameters() if parameter.requires_grad},
        question.devices,
        question.accelerator,
        question.accumulate,
        has_8_bit_state=question.optimizer_bits is not None,
    )


def _base_settings(question: Question) -> Settings:
    return Settings(
        master_weights=question.master_weights, shard_size=question.shard_size, compression=question.compression
    )


def _expert_parallel_size(model: nn.Module, question: Question) -> int:
    if question.expert_parallel_size is not None:
        return question.expert_parallel_size
    try:
        find_experts(model)
    except SetupError:
        return 1
    data_size = Mesh(Topology(question.tensor_parallel_size), question.devices, rank=0).data_size
    host = question.shard_size or min(USUAL_HOST, question.devices)
    return default_expert_parallel_size(model, data_size, host // question.tensor_parallel_size)


def _split(model: nn.Module, question: Question, topology: Topology, device: torch.device | None = None) -> nn.Module:
    """Return the model as rank 0 holds it. With a `device`, its layers get the mock backend's process groups."""
    if topology == Topology():
        return model
    own = copy.deepcopy(model)
    plan_model_parallel(own, Mesh(topology, question.devices, rank=0), question.tensor_parallel_plan).apply(device)
    return own


# Model state


def _state_layouts(question: Question) -> Iterator[Settings]:
    offloads = [(2, None), (3, HOST)] if question.offload else []
    choices: list[dict[str, Any]] = [{"stage": stage} for stage in STAGES]
    choices += [{"stage": stage, "offload_optimizer": HOST, "offload_parameters": place} for stage, place in offloads]
    for choice in choices:
        with suppress(SetupError):  # stage 3 takes compression only with a shard size
            yield replace(_base_settings(question), **choice)


def _footprint(job: Job, settings: Settings) -> Footprint:
    state = lay_out(job, settings)
    config = run_config(job, settings)
    footprint = sharded_footprint(state, config)
    if settings.stage > 1:
        return footprint
    # Stage 1 keeps full gradients if the user's training code reads them. We cannot see that code, so assume it does.
    whole = sharded_footprint(state, replace(config, full_gradients=True))
    return replace(footprint, gradients=max(footprint.gradients, whole.gradients))


def _bagua_footprints(ddp: Footprint, trainable: list[nn.Parameter], devices: int) -> dict[str, Footprint]:
    numel = sum(parameter.numel() for parameter in trainable)
    itemsize = trainable[0].element_size()
    costs = {name: cost_of(algorithm(), numel, itemsize, devices) for name, algorithm in ALGORITHMS.items()}
    return {
        f"bagua, {name}": replace(ddp, parameters=ddp.parameters + cost.extra_memory, traffic=cost.traffic)
        for name, cost in costs.items()
    }


# Peaks


def _peaks(whole: Job, question: Question, topologies: dict[str, Topology]) -> list[Layout]:
    trace = cache(partial(_trace, question))
    ddp = estimate_ddp_peak(whole, question.master_weights, trace(whole.model, Settings()))
    if question.context_parallel_size > 1:  # refuse what training would
        mesh = Mesh(Topology(context_parallel_size=question.context_parallel_size), question.devices, rank=0)
        plan_model_parallel(whole.model, mesh, None)
    stages = STAGES if question.accumulate > 1 else (2, 1, 3)
    choices = layouts(_base_settings(question), stages, [] if question.accelerator == "cpu" else [HOST])
    found = []
    for family, topology in topologies.items():
        with ExitStack() as backend:
            if topology != Topology():
                backend.enter_context(mock_backend(question.devices))
            model = _split(whole.model, question, topology, _CPU)
            job = replace(_job(model, question), context_parallel_size=question.context_parallel_size)
            for settings in choices:
                if (traced := trace(model, for_activations(settings))) is not None:
                    peak = estimate_peak(job, settings, traced)
                    strategy = _code(settings, question, topology)
                    found.append((_cost(settings, peak), _layout(name_of(settings, family), strategy, peak, question)))
    return [_layout("ddp", '"ddp"', ddp, question), *(layout for _, layout in sorted(found, key=lambda pair: pair[0]))]


def _cost(settings: Settings, peak: Peak) -> tuple[int, ...]:
    """The order of `layouts`, into which the bytes that they send merge the layouts with expert parallelism."""
    slow = settings.offload_parameters, settings.offload_optimizer, settings.activation_checkpointing
    return *map(bool, slow), settings.offload_activations, peak.traffic


def _layout(name: str, strategy: str, peak: Peak, question: Question) -> Layout:
    memory = question.memory
    return Layout(name, strategy, peak, memory and needed_bytes(peak.total, memory, question.accelerator))


def _code(settings: Settings, question: Question, topology: Topology) -> str:
    sizes = {
        "tensor_parallel_size": topology.tensor_parallel_size,
        "context_parallel_size": question.context_parallel_size,
        "expert_parallel_size": topology.expert_parallel_size,
    }
    more: dict[str, object] = {name: size for name, size in sizes.items() if size > 1}
    if question.tensor_parallel_plan and topology.tensor_parallel_size > 1:
        more["tensor_parallel_plan"] = question.tensor_parallel_plan
    return code_for(settings, "MoEStrategy" if topology.expert_parallel_size > 1 else "ZeroStrategy", more)


def _trace(question: Question, model: nn.Module, settings: Settings) -> Trace | None:
    """Return None if an option for activations refuses the model."""
    assert question.micro_batch is not None
    dtype = _AUTOCAST_DTYPES.get(question.precision)
    network = network_of(model)

    def step() -> None:
        with nullcontext() if question.accelerator == "cpu" else GpuKernels():
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = loss_of(network, batch)
            # `loss.backward()` would pass through the mode, which would then be off while blocks are recomputed.
            torch.autograd.backward(get_gradient_edge(loss), torch.ones_like(loss))

    try:
        with faked(model, _CPU) as execution:
            model.train()
            batch = example_batch(network, question.micro_batch, question.sequence_length)
            return trace_step(execution, model, settings, _CPU, batch, step)
    except UnusableModelError:
        raise
    except Exception as error:  # the model's code may raise anything
        if settings != Settings():
            return None
        raise UnusableModelError(
            f"cannot trace a step: {first_line(error)}. If the input is wrong, build the model in a function, and give "
            "it an `example_input_array`"
        ) from error
