"""What the ranks of `slow_link.py` do."""

import argparse
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch.distributed as dist
from modes import Recipe, fit
from namespaces import Link

from lightning_zero.cli.rank import Report
from lightning_zero.cli.table import milliseconds

SETTLING_STEPS = 2  # between limiting the link and starting the clock
WAITING_SHARE = 0.9
ASYNC_STRETCH = 5  # its steps are so short that a run must have more of them to span several averages


class Run(NamedTuple):
    """As rank 0 saw it, per timed step."""

    seconds: float
    cpu_seconds: float
    sent_bytes: float  # by one host
    loss: float


class Results(NamedTuple):
    megabits: float
    runs: dict[str, Run]
    stragglers: dict[tuple[str, float | None], Run]  # by mode and rate


class Stopwatch(pl.Callback):
    def __init__(self, link: Link, megabits: float | None, timed_steps: int) -> None:
        self._link, self._megabits, self._timed_steps = link, megabits, timed_steps
        self._readings: list[tuple[float, float, float]] = []

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        left = trainer.num_training_batches - trainer.global_step
        if trainer.is_global_zero and left == self._timed_steps + SETTLING_STEPS:
            self._link.limit(self._megabits)
        if left in (self._timed_steps, 0):
            sent = sum(host.sent_bytes() for host in self._link.hosts) / 2
            self._readings.append((time.perf_counter(), time.process_time(), sent))
        if trainer.is_global_zero and left == 0:
            self._link.limit(None)

    def per_step(self) -> list[float]:
        return [(end - start) / self._timed_steps for start, end in zip(*self._readings, strict=True)]


class Straggler(pl.Callback):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_rank == trainer.world_size - 1:
            time.sleep(self._seconds)


def measure_all(link: Link, recipe: Recipe, arguments: argparse.Namespace, report: Report) -> Results:
    rank = int(os.environ["RANK"])
    host, local_rank = divmod(rank, recipe.ranks_per_host)
    link.hosts[host].enter()
    os.environ.update(link.environment(), NODE_RANK=str(host), LOCAL_RANK=str(local_rank))

    def measure(mode: str, megabits: float | None, delay: float = 0, only_times: bool = False) -> Run:
        timed_steps = arguments.timed_steps * (ASYNC_STRETCH if only_times and mode == "async" else 1)
        own = replace(recipe, steps=timed_steps + 2 * SETTLING_STEPS) if only_times else recipe
        stopwatch = Stopwatch(link, megabits, timed_steps)
        (loss,) = fit(own, mode, rank, callbacks=[stopwatch, Straggler(delay)] if delay else [stopwatch])
        runs = [Run(*stopwatch.per_step(), loss)]
        dist.broadcast_object_list(runs)
        if rank == 0:
            report(f"{mode}, {describe_rate(megabits)}: {milliseconds(runs[0].seconds)}")
        return runs[0]

    megabits = arguments.megabits or rate_for_waiting(measure("ddp", None, only_times=True))
    runs = {mode: measure(mode, megabits) for mode in dict.fromkeys(["ddp", *arguments.modes])}
    stragglers = measure_stragglers(partial(measure, only_times=True), megabits) if "async" in runs else {}
    return Results(megabits, runs, stragglers)


def measure_stragglers(measure: Callable[..., Run], megabits: float) -> dict[tuple[str, float | None], Run]:
    delay = 2 * measure("no_communication", None).seconds
    return {(mode, rate): measure(mode, rate, delay=delay) for rate in (None, megabits) for mode in ("ddp", "async")}


def rate_for_waiting(unlimited: Run) -> int:
    """DDP's bytes then take so long that its work is a tenth of the step."""
    return max(round(unlimited.sent_bytes * 8e-6 * (1 - WAITING_SHARE) / unlimited.cpu_seconds), 1)


def describe_rate(megabits: float | None) -> str:
    return "unlimited" if megabits is None else f"{megabits} Mbit/s"
