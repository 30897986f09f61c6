"""Lays a model out for each strategy, as training would, and chooses among them."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from lightning_zero.comm.collectives import Collectives
from lightning_zero.core.footprint import (
    ADAM_MOMENTS,
    Footprint,
    ModelState,
    Regime,
    ddp_footprint,
    sharded_footprint,
    unit_bytes,
)
from lightning_zero.core.layout import Member, plan_buckets
from lightning_zero.core.masters import SIXTEEN_BITS, check_masters
from lightning_zero.core.settings import STAGES, Settings
from lightning_zero.core.slots import Slot, find_new_slots
from lightning_zero.core.units.model import assign_units

# What each precision casts the weights to. The others leave them as they were built.
WEIGHT_DTYPES: dict[str, torch.dtype | None] = {
    "32-true": None,
    "bf16-mixed": None,
    "16-mixed": None,
    "bf16-true": torch.bfloat16,
    "16-true": torch.float16,
    "64-true": torch.float64,
}


@dataclass(frozen=True)
class Question:
    model: str | None  # None for a bare parameter count
    devices: int
    precision: str
    accumulate: int
    master_weights: bool
    memory: int | None


@dataclass(frozen=True)
class Answer:
    question: Question
    parameters: int
    trainable_parameters: int
    has_masters: bool
    strategies: dict[str, Footprint]
    gathered_bytes: int | None  # stage 3's two largest units; a bare count has none

    def fits(self, strategy: str) -> bool | None:
        total, memory = self.strategies[strategy].total, self.question.memory
        return None if total is None or memory is None else total <= memory

    @property
    def fastest_that_fits(self) -> str | None:
        """The one that sends least, and among equals the one that shards least."""
        return min(filter(self.fits, self.strategies), key=lambda name: self.strategies[name].traffic, default=None)


def estimate(model: nn.Module, question: Question) -> Answer:
    if (dtype := WEIGHT_DTYPES[question.precision]) is not None:
        model.to(dtype)
    states = {stage: _lay_out(model, stage, question) for stage in STAGES}
    strategies = {"ddp": ddp_footprint(states[1], question.devices)}
    for stage, state in states.items():
        regime = Regime(stage, question.devices, question.accumulate, whole_gradients=question.devices == 1)
        strategies[f"zero{stage}"] = sharded_footprint(state, regime)
    # Whether stage 1 keeps whole gradients depends on code that we don't see, so plan for it.
    upper_figure = max(strategies["zero1"].gradients, strategies["ddp"].gradients)
    strategies["zero1"] = replace(strategies["zero1"], gradients=upper_figure)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return Answer(
        question,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        trainable_parameters=sum(parameter.numel() for parameter in trainable),
        has_masters=question.master_weights and any(parameter.dtype in SIXTEEN_BITS for parameter in trainable),
        strategies=strategies,
        gathered_bytes=None if question.model is None else sum(unit_bytes(states[3].layout)[:2]),
    )


def _lay_out(model: nn.Module, stage: int, question: Question) -> ModelState:
    settings, slots = Settings(stage, master_weights=question.master_weights), find_new_slots(model, [])
    if stage == 3:
        assign_units(model, slots, settings)
    members = [_member(slot) for slot in reversed(slots) if slot.parameter.requires_grad or slot.unit is not None]
    check_masters(members, slots, settings)
    return ModelState(
        plan_buckets(members, Collectives.bucket_bytes, rank=0, world_size=question.devices),
        sum(parameter.numel() * parameter.element_size() for parameter in model.parameters()),
        {member.key: ADAM_MOMENTS for member in members},
        question.master_weights,
    )


def _member(slot: Slot) -> Member:
    """Under one elementwise optimizer."""
    return slot.member(slot.finest_sharding, (0,), slot.parameter.requires_grad)
