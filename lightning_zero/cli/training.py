"""What each rank of the demo does: it trains the GPT, and measures its own step time, peak memory and traffic.

A figure that the platform cannot measure is ``None``.
"""

from __future__ import annotations

import os
import statistics
import sys
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
import torch._dynamo  # Otherwise the first optimizer imports it, and that import counts as training memory.
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import Strategy
from torch import Tensor
from torch.nn import functional as F

from lightning_zero.algorithms.qadam import QAdamOptimizer
from lightning_zero.cli.gpt import Shape, build_gpt
from lightning_zero.comm.loopback import gpu_of
from lightning_zero.launch import Report
from lightning_zero.moe import update_biases
from lightning_zero.strategies.shared_gpu import let_trainers_share_gpus

WARM_UP_STEPS = 3


class Costs(NamedTuple):
    step_seconds: float
    peak_bytes: float | None
    sent_bytes_per_step: float | None


class Meter:
    """Create it after the imports and before the model, and call :meth:`mark` at every boundary between steps."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._imports_bytes = peak_resident_bytes()
        self._times: list[float] = []
        self._written: list[int | None] = []

    def mark(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._times.append(time.perf_counter())
        # Gloo sends with `writev`, which Linux counts per process in `wchar`. Other programs' traffic is not included.
        self._written.append(_process_counter("io", "wchar"))

    def costs(self) -> Costs:
        durations = [end - start for start, end in pairwise(self._times[WARM_UP_STEPS:])]
        step_seconds = statistics.median(durations)
        if self._device.type == "cuda":
            return Costs(step_seconds, torch.cuda.max_memory_allocated(self._device), None)
        peak = _growth(self._imports_bytes, peak_resident_bytes())
        sent = _growth(self._written[WARM_UP_STEPS], self._written[-1])
        return Costs(step_seconds, peak, None if sent is None else sent / len(durations))


def peak_resident_bytes() -> int | None:
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux `ru_maxrss` survives `exec`, so it would include the parent's peak. `VmHWM` starts from zero.
    kibibytes = _process_counter("status", "VmHWM")
    return None if kibibytes is None else kibibytes * 1024


def _process_counter(file: str, name: str) -> int | None:
    try:
        lines = Path("/proc/self", file).read_text().splitlines()
    except OSError:
        return None
    return next((int(line.split()[1]) for line in lines if line.startswith(f"{name}:")), None)


def _growth(before: int | None, after: int | None) -> int | None:
    return None if before is None or after is None else after - before


LEARNING_RATE = 3e-4


@dataclass(frozen=True)
class Workload:
    """The data, model shape and ranks, which are the same for every strategy in a comparison."""

    text: bytes
    shape: Shape
    steps: int
    world_size: int
    device_type: str

    def batches(self, rank: int) -> Tensor:
        """Random passages, each one byte longer than the model's input so that every position has a target."""
        length = self.shape.tokens + 1
        generator = torch.Generator().manual_seed(rank)
        starts = torch.randint(len(self.text) - length + 1, (self.steps,), generator=generator)
        return torch.tensor([[list(self.text[start : start + length])] for start in starts.tolist()])


class LanguageModel(pl.LightningModule):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gpt = build_gpt(shape)

    def training_step(self, batch: Tensor) -> Tensor:
        return F.cross_entropy(self.gpt(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=LEARNING_RATE, fused=True)


class MixtureModel(LanguageModel):
    """The module for a `MixtureShape`. It updates the routers' load-balancing biases after each step."""

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        update_biases(self)


class TransformersModel(LanguageModel):
    """The module for a `TransformersShape`, whose model computes its own loss."""

    def training_step(self, batch: Tensor) -> Tensor:
        return self.gpt(batch, labels=batch).loss


class QAdamModel(LanguageModel):
    def configure_optimizers(self) -> torch.optim.Optimizer:
        warmup_steps = max(1, int(self.trainer.estimated_stepping_batches) // 3)
        return QAdamOptimizer(self.parameters(), lr=LEARNING_RATE, warmup_steps=warmup_steps)


class Contender(NamedTuple):
    """A strategy to measure, and the module to train under it."""

    strategy: str | Strategy
    module_class: type[LanguageModel] = LanguageModel
    ranks_per_batch: int = 1
    """Ranks that share a batch concatenate theirs, so a step sees the same samples as under DDP."""


class RankResult(NamedTuple):
    costs: Costs
    weights: dict[str, Tensor]


class _Recorder(pl.Callback):
    costs: Costs

    def __init__(self, meter: Meter, report: Report) -> None:
        self._meter = meter
        self._report = report

    def on_train_batch_start(self, *_: Any) -> None:
        self._meter.mark()

    def on_train_batch_end(self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, *_: Any) -> None:
        self._report(outputs["loss"].item())

    def on_train_epoch_end(self, *_: Any) -> None:
        self._meter.mark()
        self.costs = self._meter.costs()


def train(workload: Workload, contender: Contender, report: Report, *, keep_weights: bool) -> RankResult:
    """Report every step's loss. Only rank 0 returns weights."""
    rank = int(os.environ["RANK"])
    device = torch.device("cpu")
    if workload.device_type == "cuda":
        device = gpu_of(rank)
        let_trainers_share_gpus(workload.world_size)
    recorder = _Recorder(Meter(device), report)
    torch.manual_seed(0)
    module = contender.module_class(workload.shape)
    trainer = pl.Trainer(
        strategy=contender.strategy,
        accelerator=workload.device_type,
        devices=workload.world_size,
        # Without this, Lightning would take the ranks from a SLURM or MPI job that the demo happens to run in.
        plugins=LightningEnvironment(),
        callbacks=recorder,
        max_epochs=1,
        barebones=True,
    )
    size = contender.ranks_per_batch
    peers = range(rank - rank % size, rank - rank % size + size)
    trainer.fit(module, torch.cat([workload.batches(peer) for peer in peers], dim=1))
    return RankResult(recorder.costs, dict(module.state_dict()) if keep_weights and rank == 0 else {})
