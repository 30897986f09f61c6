"""What the ranks of `slow_link.py` do."""

import argparse
import itertools
import os
import time
from dataclasses import replace
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch.distributed as dist
from modes import Recipe, fit
from namespaces import Link

from lightning_zero.cli.command import milliseconds
from lightning_zero.core.params.overlap import wait_for_gathers
from lightning_zero.launch import Report

SETTLING_STEPS = 2  # between limiting the link and starting the clock
WAITING_SHARE = 0.9
ASYNC_STRETCH = 5  # its steps are so short that a run must have more of them to span several averages


class Run(NamedTuple):
    """As rank 0 saw it, per timed step."""

    seconds: float
    sent_bytes: float  # by one host
    loss: float


class Results(NamedTuple):
    megabits: float
    unlimited: Run  # of DDP
    runs: dict[str, Run]
    stragglers: dict[tuple[str, float | None], Run]  # by mode and rate


class Stopwatch(pl.Callback):
    def __init__(self, link: Link, megabits: float | None, timed_steps: int) -> None:
        self._link, self._megabits, self._timed_steps = link, megabits, timed_steps
        self._readings: list[tuple[float, float]] = []

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        left = trainer.num_training_batches - trainer.global_step
        if trainer.is_global_zero and left == self._timed_steps + SETTLING_STEPS:
            self._link.limit(self._megabits)
        if left in (self._timed_steps, 0):
            wait_for_gathers()  # their bytes would otherwise count for either step
            sent = sum(host.sent_bytes() for host in self._link.hosts) / 2
            self._readings.append((time.perf_counter(), sent))
        if trainer.is_global_zero and left == 0:
            self._link.limit(None)

    def per_step(self) -> list[float]:
        return [(end - start) / self._timed_steps for start, end in zip(*self._readings, strict=True)]


class Straggler(pl.Callback):
    """After each step, the last rank sleeps for twice as long as it has computed."""

    def on_train_batch_start(self, *_: Any) -> None:
        self._start = time.thread_time()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_rank == trainer.world_size - 1:
            time.sleep(2 * (time.thread_time() - self._start))


def measure_all(link: Link, recipe: Recipe, arguments: argparse.Namespace, report: Report) -> Results:
    rank = int(os.environ["RANK"])
    host, local_rank = divmod(rank, recipe.ranks_per_host)
    link.hosts[host].enter()
    os.environ.update(link.environment(), NODE_RANK=str(host), LOCAL_RANK=str(local_rank))

    def measure(mode: str, megabits: float | None, *callbacks: pl.Callback, only_times: bool = False) -> Run:
        timed_steps = arguments.timed_steps * (ASYNC_STRETCH if only_times and mode == "async" else 1)
        own = replace(recipe, steps=timed_steps + 2 * SETTLING_STEPS) if only_times else recipe
        stopwatch = Stopwatch(link, megabits, timed_steps)
        (loss,) = fit(own, mode, rank, callbacks=[stopwatch, *callbacks])
        runs = [Run(*stopwatch.per_step(), loss)]
        dist.broadcast_object_list(runs)
        if rank == 0:
            report(f"{mode}, {describe_rate(megabits)}: {milliseconds(runs[0].seconds)}")
        return runs[0]

    unlimited = measure("ddp", None, only_times=True)
    megabits = arguments.megabits or rate_for_waiting(unlimited)
    runs = {mode: measure(mode, megabits) for mode in dict.fromkeys(["ddp", *arguments.modes])}
    pairs = itertools.product(("ddp", "async"), (None, megabits)) if "async" in runs else ()
    stragglers = {pair: measure(*pair, Straggler(), only_times=True) for pair in pairs}
    return Results(megabits, unlimited, runs, stragglers)


def rate_for_waiting(unlimited: Run) -> int:
    """DDP's bytes then take ten times as long as its step at full speed. Some of that overlaps with its work."""
    return max(round(unlimited.sent_bytes * 8e-6 * (1 - WAITING_SHARE) / unlimited.seconds), 1)


def describe_rate(megabits: float | None) -> str:
    return "unlimited" if megabits is None else f"{megabits} Mbit/s"
