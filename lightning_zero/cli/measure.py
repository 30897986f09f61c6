"""Trains under one strategy in new processes, and combines what the ranks measured."""

import statistics
import sys
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_zero.cli.gpt import EXPERTS, MixtureShape, parameter_sizes
from lightning_zero.cli.training import Contender, Costs, Workload, train
from lightning_zero.comm.loopback import shares_gpus
from lightning_zero.launch import launch


class Measurement(NamedTuple):
    losses: list[float]
    """The loss of each step, averaged over the ranks."""
    costs: Costs
    """For each figure, the largest value of any rank."""
    weights: dict[str, Tensor]


def measure(workload: Workload, contender: Contender, label: str, keep_weights: bool = False) -> Measurement:
    progress = _Progress(label, workload)
    try:
        job = partial(train, workload, contender, keep_weights=keep_weights)
        results = launch(job, workload.world_size, progress.record)
    finally:
        progress.close()
    step_seconds, peak_bytes, sent_bytes = zip(*(result.costs for result in results), strict=True)
    costs = Costs(max(step_seconds), _worst(peak_bytes), _worst(sent_bytes))
    return Measurement(progress.losses, costs, results[0].weights)


def choose_device_type(world_size: int) -> str:
    """Benchmarks use GPUs only if each rank gets its own, because ranks that share one slow each other down."""
    return "cuda" if torch.cuda.device_count() >= world_size else "cpu"


def describe(workload: Workload) -> str:
    sizes = parameter_sizes(workload.shape)
    ranks = f"{workload.world_size} {workload.device_type.upper()} rank{'s' if workload.world_size > 1 else ''}"
    experts = f" with {EXPERTS} experts a block," if isinstance(workload.shape, MixtureShape) else ""
    sharing = ""
    if workload.device_type == "cuda" and shares_gpus(workload.world_size):
        sharing = "\nRanks share a GPU and talk through sockets, so the times say nothing about a real cluster."
    return (
        f"A GPT of {sum(sizes) / 1e6:.1f}M parameters in {len(sizes):,} tensors,{experts} on {ranks}: "
        f"{workload.steps} steps of {workload.shape.tokens} tokens per rank.{sharing}"
    )


def _worst(figures: Iterable[float | None]) -> float | None:
    return max((figure for figure in figures if figure is not None), default=None)


class _Progress:
    """Averages the ranks' losses and shows a progress bar. Outside a terminal, it prints a line every ten steps."""

    def __init__(self, label: str, workload: Workload) -> None:
        self.losses: list[float] = []
        self._label = label
        self._steps = workload.steps
        self._rank_losses: list[list[float]] = [[] for _ in range(workload.world_size)]
        self._on_terminal = sys.stderr.isatty()
        self._show("starting")

    def record(self, rank: int, loss: float) -> None:
        self._rank_losses[rank].append(loss)
        if all(self._rank_losses):
            self.losses.append(statistics.fmean(losses.pop(0) for losses in self._rank_losses))
            step = len(self.losses)
            if self._on_terminal or step % 10 == 0 or step == self._steps:
                bar = "#" * (20 * step // self._steps)
                self._show(f"[{bar:.<20}] step {step}/{self._steps}, loss {self.losses[-1]:.3f}")

    def close(self) -> None:
        if self._on_terminal:
            print(file=sys.stderr)

    def _show(self, status: str) -> None:
        start, end = ("\r", "") if self._on_terminal else ("", "\n")
        print(f"{start}{self._label} {status}", end=end, file=sys.stderr, flush=True)
