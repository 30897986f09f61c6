"""Train, save and resume a large GPT on one CPU rank with all its state on a disk. It needs Linux.

Exits with code 1 if a phase's peak memory is over a fifth of the model state, or if a step takes more than 1.25 times
the computation plus its bytes at the disk's rate. Memory is the process's whole resident size, imports included, plus
the pages of the offload files that are in the page cache.
"""

import argparse
import contextlib
import ctypes
import mmap
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from compare import parse_shape
from large_model import STATE_BYTES_PER_PARAMETER, MetaLanguageModel, known_peak, restart_peak
from pytorch_lightning.plugins.environments import LightningEnvironment

from lightning_zero import ZeroStrategy
from lightning_zero.cli.command import Parser, exit_on_failure, format_table, mebibytes, ratio
from lightning_zero.cli.gpt import Shape, parameter_sizes
from lightning_zero.cli.measure import describe
from lightning_zero.cli.text import python_reference
from lightning_zero.cli.training import LanguageModel, Workload
from lightning_zero.launch import Report, launch

SHAPE = Shape(width=1024, layers=32, tokens=64)
STEPS = 5
WARM_UP_STEPS = 2
MEMORY_SHARE = 1 / 5
TIME_SLACK = 1.25
BLOCK_BYTES = 8 * 2**20
CACHESTAT = 451  # the system call's number, on every architecture


class Step(NamedTuple):
    seconds: float
    read: float  # bytes from the disk itself, not from the page cache
    written: float


class Run(NamedTuple):
    peaks: dict[str, tuple[int, int]]  # by phase: resident bytes, and cached bytes of the offload files
    step: Step
    losses: list[float]


class CacheWatcher(threading.Thread):
    """Samples how much of this process's files in a folder is in the page cache."""

    def __init__(self, folder: str) -> None:
        super().__init__(daemon=True)
        self.peak = 0
        self._folder = os.path.realpath(folder)
        self._libc = ctypes.CDLL(None)

    def run(self) -> None:
        while True:
            files = {}  # by inode, since a file may be open twice
            for link in Path("/proc/self/fd").iterdir():
                with contextlib.suppress(OSError):  # it has been closed meanwhile
                    if os.readlink(link).startswith(self._folder):
                        files[link.stat().st_ino] = self.cached_bytes(int(link.name))
            self.peak = max(self.peak, sum(files.values()))
            time.sleep(0.05)

    def cached_bytes(self, descriptor: int) -> int:
        whole_file, counts = (ctypes.c_uint64 * 2)(), (ctypes.c_uint64 * 5)()
        if self._libc.syscall(CACHESTAT, descriptor, whole_file, counts, 0):
            raise OSError("Counting cached pages needs Linux 6.5.")
        return counts[0] * mmap.PAGESIZE


class Recorder(pl.Callback):
    def __init__(self, folder: str, phase: str, checkpoint: Path | None) -> None:
        self.peaks: dict[str, tuple[int, int]] = {}
        self.marks: list[Step] = []
        self.losses: list[float] = []
        self._phase, self._checkpoint = phase, checkpoint
        self._cache = CacheWatcher(folder)
        self._cache.start()

    def on_train_batch_start(self, *_: Any) -> None:
        counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        self.marks.append(Step(time.perf_counter(), int(counters["read_bytes"]), int(counters["write_bytes"])))

    def on_train_batch_end(self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, *_: Any) -> None:
        self.losses.append(outputs["loss"].item())

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.on_train_batch_start()
        self._end_phase(self._phase)
        if self._checkpoint is not None:
            trainer.save_checkpoint(self._checkpoint)
            self._end_phase("save")

    def _end_phase(self, phase: str) -> None:
        self.peaks[phase] = known_peak(), self._cache.peak
        self._cache.peak = 0
        restart_peak()

    def result(self) -> Run:
        marks = self.marks[WARM_UP_STEPS:]
        steps = [[after - before for before, after in zip(*pair, strict=True)] for pair in pairwise(marks)]
        return Run(self.peaks, Step(*map(statistics.median, zip(*steps, strict=True))), self.losses)


def fit(workload: Workload, folder: str, checkpoint: Path, checkpoint_format: Any, resumes: bool, _: Report) -> Run:
    recorder = Recorder(folder, *(("resume and train", None) if resumes else ("build and train", checkpoint)))
    strategy = ZeroStrategy(3, offload_optimizer=folder, offload_parameters=folder, checkpoint_format=checkpoint_format)
    torch.manual_seed(0)
    trainer = new_trainer(strategy, recorder, 1 + resumes)
    trainer.fit(MetaLanguageModel(workload.shape), workload.batches(0), ckpt_path=checkpoint if resumes else None)
    return recorder.result()


def fit_in_memory(workload: Workload, folder: str, _: Report) -> Run:
    """The computation alone: both epochs without any strategy."""
    recorder = Recorder(folder, "train", None)
    torch.manual_seed(0)
    new_trainer("auto", recorder, 2).fit(LanguageModel(workload.shape), workload.batches(0))
    return recorder.result()


def new_trainer(strategy: Any, recorder: Recorder, epochs: int) -> pl.Trainer:
    return pl.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=1,
        plugins=LightningEnvironment(),
        callbacks=recorder,
        max_epochs=epochs,
        barebones=True,
    )


def disk_rates(folder: str, nbytes: int) -> tuple[float, float]:
    """Bytes per second for reading and for overwriting a file of this size, past the page cache."""
    block = mmap.mmap(-1, BLOCK_BYTES)
    block.write(os.urandom(BLOCK_BYTES))
    offsets = range(0, nbytes, BLOCK_BYTES)
    descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT)
    rates = []
    for call in os.pwritev, os.preadv, os.pwritev:
        start = time.perf_counter()
        rates.append(sum(call(descriptor, [block], offset) for offset in offsets) / (time.perf_counter() - start))
    os.close(descriptor)
    return rates[1], rates[2]


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    workload = Workload(python_reference(), arguments.shape, STEPS, 1, "cpu")
    state = STATE_BYTES_PER_PARAMETER * sum(parameter_sizes(arguments.shape))
    print(describe(workload), f"With AdamW its state is {mebibytes(state)}.", flush=True)
    with exit_on_failure(), tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        os.mkdir(folder := os.path.join(directory, "offload"))

        def run(job: Any, *args: Any) -> Run:
            return launch(partial(job, workload, folder, *args), 1, lambda *_: None)[0]

        runs = []
        for checkpoint_format in arguments.formats:
            path = Path(directory, f"{checkpoint_format}.ckpt")
            runs += [(checkpoint_format, run(fit, path, checkpoint_format, resumes)) for resumes in (False, True)]
        rates = disk_rates(folder, state)
        reference = None if arguments.memory_only else run(fit_in_memory)
    misses = report_memory(runs, state)
    if reference is not None:
        misses += report_time([each for _, each in runs], reference, *rates)
    if misses:
        sys.exit(f"Over budget: {'; '.join(misses)}")


def report_memory(runs: list[tuple[str, Run]], state: int) -> list[str]:
    rows = [["checkpoint", "phase", "resident", "cached", "both / state"]]
    misses = []
    for checkpoint_format, run in runs:
        for phase, (resident, cached) in run.peaks.items():
            rows.append(
                [checkpoint_format, phase, mebibytes(resident), mebibytes(cached), ratio(resident + cached, state)]
            )
            misses += [f"{checkpoint_format}, {phase}"] * (resident + cached > MEMORY_SHARE * state)
    print(f"\n{format_table(rows)}")
    return misses


def report_time(runs: list[Run], reference: Run, read_rate: float, write_rate: float) -> list[str]:
    step = Step(*map(statistics.median, zip(*(run.step for run in runs), strict=True)))
    transfers = step.read / read_rate + step.written / write_rate
    share = step.seconds / (reference.step.seconds + transfers)
    losses = runs[0].losses + runs[1].losses
    print(
        f"\nA step takes {step.seconds:.2f} s, which is {share:.2f} x the sum of",
        f"  {reference.step.seconds:.2f} s for the same step in memory, and",
        f"  {transfers:.2f} s to read {mebibytes(step.read)} at {mebibytes(read_rate)}/s and write "
        f"{mebibytes(step.written)} at {mebibytes(write_rate)}/s. A hypervisor may cache what this system does not.",
        f"The loss goes from {losses[0]:.3f} to {losses[-1]:.3f}, and in memory to {reference.losses[-1]:.3f}.",
        sep="\n",
    )
    return ["the step's time"] * (share > TIME_SLACK)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    parser.add_argument(
        "--shape", type=parse_shape, default=SHAPE, help=f"WIDTH,LAYERS,TOKENS (default: {','.join(map(str, SHAPE))})"
    )
    parser.add_argument("--directory", type=Path, default=".", help="a folder on the disk (default: the current one)")
    parser.add_argument("--formats", nargs="+", choices=["full", "sharded"], default=["full", "sharded"])
    parser.add_argument("--memory-only", action="store_true", help="skip the run in memory, as under a memory limit")
    arguments = parser.parse_args(argv)
    if not arguments.directory.is_dir():
        parser.error(f"{arguments.directory} is not a directory")
    return arguments


if __name__ == "__main__":
    # Import the job under this module's name. cloudpickle would copy a function of `__main__` to the ranks.
    import offload

    offload.main()
