"""The ways to train over a slow network, ours and torch's, and the small GPT on which they are compared."""

import logging
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy, Strategy
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import lightning_zero
from lightning_zero.cli.gpt import Shape
from lightning_zero.cli.text import python_reference
from lightning_zero.cli.training import LanguageModel
from lightning_zero.launch import Report

WARM_UP_STEPS = 30  # of the learning rate; PowerSGD sends whole gradients during them
QADAM_WARM_UP_STEPS = 100
POWER_SGD_RANK = 4
VALIDATION_PASSAGES = 128

Curves = dict[str, np.ndarray]  # by mode: a row of validation losses per seed


class HookedDDP(DDPStrategy):
    """Lightning registers a communication hook on GPUs only."""

    def __init__(self, hook: Callable[..., Any], state: object = None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._hook = state, hook

    def configure_ddp(self) -> None:
        super().configure_ddp()
        self.model.register_comm_hook(*self._hook)


def power_sgd() -> Strategy:
    state = powerSGD_hook.PowerSGDState(None, POWER_SGD_RANK, start_powerSGD_iter=WARM_UP_STEPS)
    # One bucket: the hook starts collectives from callbacks, and on gloo those of two buckets can cross.
    return HookedDDP(powerSGD_hook.powerSGD_hook, state, bucket_cap_mb=2**10)


def modes(ranks_per_host: int) -> dict[str, Callable[[], Strategy]]:
    zero, bagua = lightning_zero.ZeroStrategy, lightning_zero.BaguaStrategy
    return {
        "ddp": DDPStrategy,
        "ddp_fp16": partial(HookedDDP, default_hooks.fp16_compress_hook),
        "ddp_powersgd": power_sgd,
        "zero2": zero,
        "int8": partial(zero, compression="int8"),
        "shard_size": partial(zero, shard_size=ranks_per_host),
        "shard_size_int8": partial(zero, shard_size=ranks_per_host, compression="int8"),
        "bytegrad": partial(bagua, "bytegrad"),
        "qadam": partial(bagua, "qadam"),
        "decentralized": partial(bagua, "decentralized"),
        "shift_one": partial(bagua, "decentralized", peer_selection_mode="shift_one"),
        "low_precision": partial(bagua, "low_precision_decentralized"),
        "async": partial(bagua, "async"),
        "async_100ms": partial(bagua, "async", sync_interval_ms=100),
    }


@dataclass(frozen=True)
class Recipe:
    """Adam, with a linear warm-up and decay, on Python's language reference. Its last tenth is held out."""

    shape: Shape
    batch_size: int
    learning_rate: float
    steps: int
    hosts: int
    ranks_per_host: int

    def passages(self, count: int, seed: int, held_out: bool = False) -> Tensor:
        text = torch.frombuffer(bytearray(python_reference()), dtype=torch.uint8)
        training, validation = text.tensor_split([len(text) * 9 // 10])
        windows = (validation if held_out else training).unfold(0, self.shape.tokens + 1, 1)
        return windows[torch.randint(len(windows), (count,), generator=torch.Generator().manual_seed(seed))].long()


class Model(LanguageModel):
    def __init__(self, recipe: Recipe, mode: str) -> None:
        super().__init__(recipe.shape)
        self.recipe, self.mode = recipe, mode
        self.validation_losses: list[float] = []

    def validation_step(self, batch: Tensor) -> None:
        self.validation_losses.append(self.trainer.strategy.reduce(self.training_step(batch)).item())

    def configure_optimizers(self) -> Any:
        steps, build = self.recipe.steps, partial(torch.optim.Adam, fused=True)
        if self.mode == "qadam":
            build = partial(lightning_zero.QAdamOptimizer, warmup_steps=QADAM_WARM_UP_STEPS)
        optimizer = build(self.parameters(), lr=self.recipe.learning_rate)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / WARM_UP_STEPS, 1) * (1 - step / steps)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fit(
    recipe: Recipe, mode: str, rank: int, seed: int = 0, validations: int = 1, callbacks: Sequence[pl.Callback] = ()
) -> list[float]:
    """Train on ranks that already run, and return the validation losses."""
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.manual_seed(seed)
    model, world_size = Model(recipe, mode), recipe.hosts * recipe.ranks_per_host
    trainer = pl.Trainer(
        strategy=modes(recipe.ranks_per_host if recipe.hosts > 1 else max(world_size // 2, 1))[mode](),
        accelerator="cpu",
        devices=recipe.ranks_per_host,
        num_nodes=recipe.hosts,
        plugins=LightningEnvironment(),
        callbacks=list(callbacks),
        max_epochs=1,
        val_check_interval=recipe.steps // validations,
        barebones=True,
    )
    training = recipe.passages(recipe.steps * recipe.batch_size, seed * world_size + rank)
    validation = recipe.passages(VALIDATION_PASSAGES, 0, held_out=True)[rank::world_size]
    trainer.fit(model, training.unflatten(0, (recipe.steps, -1)), validation[None])
    return model.validation_losses


def fit_all(recipe: Recipe, names: Sequence[str], seeds: int, validations: int, report: Report) -> Curves:
    rank, curves = int(os.environ["RANK"]), {}
    for mode in names:
        curves[mode] = np.array([fit(recipe, mode, rank, seed, validations) for seed in range(seeds)])
        if rank == 0:
            report(f"{mode}: {curves[mode][:, -1].round(4)}")
    return curves
