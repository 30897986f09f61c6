"""Draws a model, a user's habits and our settings from a seed.

A combination is left out only where the manual says that it is refused, or where no reference exists for it.
"""

import random
import sys
from dataclasses import dataclass

from tests.models import DISK

SIXTEEN_BITS = ("bf16-true", "16-true")
EXPERTS = 4


@dataclass(frozen=True)
class Block:
    kind: str
    size: int  # of its inner features, in a unit that depends on the kind
    runs: str  # "always", "never", "by step" or "by rank"
    checkpointing: str | None
    split: bool  # whether the tensor-parallel plan names it


@dataclass(frozen=True)
class Model:
    width: int
    vocabulary: int
    blocks: tuple[Block, ...]
    calls: tuple[int, ...]  # indices of blocks, of which some repeat
    tied_head: bool
    tied_blocks: bool
    split_embedding: bool
    frozen_share: float
    top_k: int


@dataclass(frozen=True)
class Habits:
    precision: str
    optimizer: str
    groups: bool
    holds_frozen: bool
    unfreezes: bool
    scheduler: str | None
    manual: str | None
    zero_grad: str | None
    regularizer: bool
    clamps: str | None
    reads_norms: str | None
    validation: str | None
    batches: int
    accumulation: int
    clipping: str | None


@dataclass(frozen=True)
class Layout:
    """One call of `fit`. `strategy` has the arguments that are passed as they are."""

    world_size: int
    tensor_parallel_size: int
    expert_parallel_size: int
    max_epochs: int
    strategy: dict

    @property
    def data_size(self):
        return self.world_size // self.tensor_parallel_size


@dataclass(frozen=True)
class Case:
    seed: int
    reference: str  # "ddp", or "joined" for one process that takes all ranks' batches
    model: Model
    habits: Habits
    layouts: tuple[Layout, ...]  # each later one resumes from the checkpoint of the one before

    @property
    def has_masters(self):
        return self.habits.precision in SIXTEEN_BITS

    @property
    def is_split(self):
        return any(each.tensor_parallel_size * each.expert_parallel_size > 1 for each in self.layouts)


class Dice(random.Random):
    def pick(self, *options):
        return self.choice(options)

    def chance(self, probability):
        return self.random() < probability

    def maybe(self, probability, *options):
        return self.choice(options) if self.chance(probability) else None


def draw(seed):
    dice = Dice(seed)
    # DDP is no reference for parameters that are unfrozen later, or for reentrant checkpointing beside unused or
    # repeated layers. One process is none for buffers that each rank updates, so only DDP gets those.
    reference = "joined" if dice.chance(0.25) else "ddp"
    habits = draw_habits(dice, reference)
    model = draw_model(dice, reference, habits)
    epochs = (1, 2) if dice.chance(0.3) else (2 if habits.batches == 2 else 1,)
    layouts = tuple(draw_layout(dice, model, habits, each) for each in epochs)
    for layout in layouts:
        layout.strategy.update(draw_offload(dice, layout.strategy))
    return Case(seed, reference, model, habits, layouts)


def draw_offload(dice, strategy):
    places = [True, DISK] if sys.platform == "linux" else [True, True]
    offload = {
        "offload_optimizer": None if strategy.get("optimizer_kind") == "global" else dice.maybe(0.5, *places),
        "offload_parameters": dice.maybe(0.5, *places) if strategy["stage"] == 3 else None,
    }
    return {name: place for name, place in offload.items() if place}


def draw_habits(dice, reference):
    unfreezes = reference == "joined" and dice.chance(0.4)
    accumulation = dice.pick(1, 1, 2, 2, 3)
    return Habits(
        precision=dice.pick(*["32-true", "64-true"] * 3, *SIXTEEN_BITS),
        optimizer=dice.pick("sgd", "nesterov", "adamw", "adamw foreach", "rmsprop"),
        groups=dice.chance(0.4),
        holds_frozen=unfreezes or dice.chance(0.5),
        unfreezes=unfreezes,
        scheduler=dice.maybe(0.5, "step", "epoch"),
        manual=dice.maybe(0.3, "plain", "no_sync", "two optimizers"),
        zero_grad=dice.maybe(0.4, "zeros", "module", "module zeros", "by hand"),
        regularizer=dice.chance(0.25),
        clamps=dice.maybe(0.25, "data", "no_grad"),
        reads_norms=dice.maybe(0.3, "lightning", "torch"),
        validation=dice.maybe(0.4, "even", "uneven", "sanity check"),
        batches={1: dice.pick(2, 3), 2: dice.pick(3, 4), 3: 4}[accumulation],  # two steps or more in all
        accumulation=accumulation,
        clipping=dice.maybe(0.5, "norm", "norm", "value"),
    )


def draw_model(dice, reference, habits):
    kinds = ["dense", "dense", "odd", "mlp", "attention", "experts", "experts"]
    kinds += ["batch norm", "running mean"] * (reference == "ddp")
    blocks = tuple(draw_block(dice, dice.choice(kinds), reference) for _ in range(dice.pick(1, 2, 2, 3)))
    calls = list(range(len(blocks)))
    if dice.chance(0.35):
        calls.insert(dice.randint(0, len(calls)), dice.choice(calls))
    return Model(
        width=dice.pick(5, 7, 8, 11, 13),
        vocabulary=dice.pick(9, 16, 23),
        blocks=blocks,
        calls=tuple(calls),
        tied_head=dice.chance(0.35),
        tied_blocks=dice.chance(0.5),
        split_embedding=dice.chance(0.5) or not any(each.split and each.kind != "dense" for each in blocks),
        frozen_share=0.4 if habits.unfreezes else dice.pick(0, 0, 0.2, 0.6),
        # In 16 bits, rounding would often tip a token's choice of experts, so there it takes them all.
        top_k=EXPERTS if habits.precision in SIXTEEN_BITS else dice.pick(1, 2),
    )


def draw_block(dice, kind, reference):
    runs = dice.maybe(0.4, "never", "by step", "by rank", "by rank") or "always"
    if kind == "experts" and runs == "by rank":  # refused: all ranks must come to a layer of experts
        runs = "by step"
    checkpointing = dice.maybe(0.6, "reentrant") if reference == "joined" else dice.maybe(0.3, "non-reentrant")
    split = kind in ("dense", "mlp", "attention") and dice.chance(0.75)
    return Block(kind, dice.randint(1, 3), runs, checkpointing, split)


def draw_layout(dice, model, habits, max_epochs):
    world_size = dice.pick(2, 2, 4)
    tensor_size = dice.maybe(0.35, 2, 2, world_size) or 1
    expert_size = 1
    if any(block.kind == "experts" for block in model.blocks) and dice.chance(0.7):
        expert_size = dice.choice([size for size in (2, 4) if world_size // tensor_size % size == 0] or [1])
    has_masters = habits.precision in SIXTEEN_BITS
    stage = dice.pick(1, 2, 3)
    strategy = {
        "stage": stage,
        "bucket_size_mb": dice.maybe(0.75, *(size / 2**20 for size in (40, 300, 600, 2000))),
        "checkpoint_format": dice.pick("full", "sharded"),
        "master_weights": has_masters,
        "full_gradients": dice.maybe(0.3, True, False),
        "shard_size": dice.maybe(0.2, 1, 2),
        "units": dice.maybe(0.4, "net.blocks.*", "Linear", "Net") if stage == 3 else None,
    }
    if tensor_size * expert_size == 1:  # split parameters need a sharded optimizer, and so do masters
        strategy["optimizer_kind"] = dice.maybe(0.2, "tensorwise", "tensorwise" if has_masters else "global")
    return Layout(
        world_size, tensor_size, expert_size, max_epochs, {k: v for k, v in strategy.items() if v is not None}
    )
