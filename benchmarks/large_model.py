"""Build, train, save and resume a large GPT under zero3 on CPU ranks, and check each rank's peak memory.

The model is built on the meta device, and resumed in fresh processes. Exits with code 1 if a rank is over its budget:
1.25 x its share of model state, plus activations and two units. Rank 0 may also hold the checkpoint while it saves.
"""

import argparse
import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from compare import parse_shape
from pytorch_lightning.plugins.environments import LightningEnvironment

from lightning_zero.cli.command import Parser, exit_on_failure, format_table, mebibytes, positive_int, ratio
from lightning_zero.cli.gpt import VOCABULARY_SIZE, ByteGPT, Shape, parameter_sizes
from lightning_zero.cli.measure import describe
from lightning_zero.cli.text import python_reference
from lightning_zero.cli.training import LanguageModel, Workload, peak_resident_bytes
from lightning_zero.launch import Report, launch

SHAPE = Shape(width=1024, layers=32, tokens=16)
STEPS = 2
PRECISIONS = ("32-true", "bf16-mixed")
TRAIN, SAVE, RESUME = "build and train", "save", "resume and train"

SLACK = 1.25
FLOAT_BYTES = 4
CHECKPOINT_BYTES_PER_PARAMETER = 3 * FLOAT_BYTES  # a weight and Adam's two moments
STATE_BYTES_PER_PARAMETER = 4 * FLOAT_BYTES  # and a gradient
DDP_BYTES_PER_PARAMETER = 5 * FLOAT_BYTES  # and the gradient's copy in a bucket
SAVED_WIDTHS_PER_BLOCK = 17  # for each token, autograd keeps 7 vectors of the model's width in attention, 10 in the MLP

Peaks = dict[str, list[int]]  # each phase's, by rank


class Budget(NamedTuple):
    """In bytes."""

    share: float
    activations: int
    unit: int
    checkpoint: int
    ddp: int

    def limit(self, phase: str, rank: int) -> float:
        held = self.checkpoint if phase == SAVE and rank == 0 else 0
        return SLACK * self.share + self.activations + 2 * self.unit + held


class ResettableGPT(ByteGPT):
    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.positions)


class MetaLanguageModel(LanguageModel):
    def __init__(self, shape: Shape) -> None:
        pl.LightningModule.__init__(self)  # the parent would build the whole model
        self.shape = shape

    def configure_model(self) -> None:
        if not hasattr(self, "gpt"):
            with torch.device("meta"):
                self.gpt = ResettableGPT(self.shape)


class PhaseRecorder(pl.Callback):
    """Create it after the imports and before the model."""

    def __init__(self, checkpoint: Path, resumes: bool, report: Report) -> None:
        self.peaks: dict[str, int] = {}
        self._checkpoint, self._resumes, self._report = checkpoint, resumes, report
        self._imports_bytes = restart_peak()

    def on_train_batch_end(self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, *_: Any) -> None:
        loss = outputs["loss"].item()
        if not math.isfinite(loss):
            raise RuntimeError(f"The loss of step {trainer.global_step} is {loss}.")
        self._report(f"step {trainer.global_step}, loss {loss:.4f}")

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._end_phase(RESUME if self._resumes else TRAIN)
        if not self._resumes:
            trainer.save_checkpoint(self._checkpoint)
            self._end_phase(SAVE)

    def _end_phase(self, phase: str) -> None:
        self.peaks[phase] = known_peak() - self._imports_bytes
        restart_peak()


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    workload = Workload(python_reference(), arguments.shape, STEPS, arguments.world, "cpu")
    budget = budget_of(arguments.shape, arguments.world)
    print(describe(workload), format_budget(budget), sep="\n", flush=True)
    excesses = []
    for precision in [arguments.precision] if arguments.precision else PRECISIONS:
        with exit_on_failure(), tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
            peaks = measure_phases(workload, precision, Path(directory, "large.ckpt"))
        print(f"\n{precision}: peak resident memory above the imports\n{format_peaks(peaks, budget)}", flush=True)
        excesses += [f"{precision}, {excess}" for excess in over_budget(peaks, budget)]
    if excesses:
        sys.exit(f"Over budget: {'; '.join(excesses)}")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    parser.add_argument(
        "--shape", type=parse_shape, default=SHAPE, help=f"WIDTH,LAYERS,TOKENS (default: {','.join(map(str, SHAPE))})"
    )
    parser.add_argument("--world", type=positive_int, default=4, help="ranks (default: 4)")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: each in turn")
    parser.add_argument("--directory", type=Path, help="holds the checkpoint meanwhile (default: the temporary one)")
    arguments = parser.parse_args(argv)
    if arguments.directory is not None and not arguments.directory.is_dir():
        parser.error(f"{arguments.directory} is not a directory")
    return arguments


def budget_of(shape: Shape, world_size: int) -> Budget:
    """Both precisions have the same one, since bf16-mixed keeps its model state in float32."""
    parameters = sum(parameter_sizes(shape))
    block = parameters - sum(parameter_sizes(shape._replace(layers=shape.layers - 1)))
    floats_per_token = SAVED_WIDTHS_PER_BLOCK * shape.width * shape.layers + 2 * shape.width + VOCABULARY_SIZE
    return Budget(
        share=STATE_BYTES_PER_PARAMETER * parameters / world_size,
        activations=FLOAT_BYTES * floats_per_token * shape.tokens,
        unit=FLOAT_BYTES * block,
        checkpoint=CHECKPOINT_BYTES_PER_PARAMETER * parameters,
        ddp=DDP_BYTES_PER_PARAMETER * parameters,
    )


def measure_phases(workload: Workload, precision: str, checkpoint: Path) -> Peaks:
    def show(rank: int, progress: str) -> None:
        if rank == 0:
            print(f"{precision} {progress}", file=sys.stderr, flush=True)

    peaks: Peaks = {}
    for resumes in (False, True):
        ranks = launch(partial(fit, workload, precision, checkpoint, resumes), workload.world_size, show)
        peaks |= {phase: [rank[phase] for rank in ranks] for phase in ranks[0]}
    return peaks


def fit(workload: Workload, precision: Any, checkpoint: Path, resumes: bool, report: Report) -> dict[str, int]:
    """What each rank does: one epoch, the first or the second."""
    batches = workload.batches(int(os.environ["RANK"]))
    recorder = PhaseRecorder(checkpoint, resumes, report)
    torch.manual_seed(0)
    trainer = pl.Trainer(
        strategy="zero3",
        precision=precision,
        accelerator=workload.device_type,
        devices=workload.world_size,
        # Named, so that a SLURM or MPI job around us is not mistaken for the launcher.
        plugins=LightningEnvironment(),
        callbacks=recorder,
        max_epochs=2 if resumes else 1,
        barebones=True,
    )
    trainer.fit(MetaLanguageModel(workload.shape), batches, ckpt_path=checkpoint if resumes else None)
    return recorder.peaks


def restart_peak() -> int:
    """Lower the peak to the present size, and return it. Only Linux can: elsewhere a phase includes those before it."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return known_peak()


def known_peak() -> int:
    if (peak := peak_resident_bytes()) is None:
        raise RuntimeError("This platform does not report peak resident memory.")
    return peak


def format_budget(budget: Budget) -> str:
    return (
        f"A rank's budget: {SLACK} x {mebibytes(budget.share)} of model state + {mebibytes(budget.activations)} of "
        f"activations + 2 units of {mebibytes(budget.unit)}.\n"
        f"While it saves, rank 0 may also hold the checkpoint's {mebibytes(budget.checkpoint)}.\n"
        f"DDP would need {mebibytes(budget.ddp)} on each rank (computed, not measured: {DDP_BYTES_PER_PARAMETER} "
        "bytes per parameter with its buckets)."
    )


def format_peaks(peaks: Peaks, budget: Budget) -> str:
    rows = [["phase", "rank", "peak", "budget", "/ budget", "ddp (computed)", "/ ddp"]]
    for phase, by_rank in peaks.items():
        for rank, peak in enumerate(by_rank):
            limit = budget.limit(phase, rank)
            beside = [text for bound in (limit, budget.ddp) for text in (mebibytes(bound), ratio(peak, bound))]
            rows.append([phase, str(rank), mebibytes(peak), *beside])
    return format_table(rows)


def over_budget(peaks: Peaks, budget: Budget) -> list[str]:
    return [
        f"{phase}, rank {rank}"
        for phase, by_rank in peaks.items()
        for rank, peak in enumerate(by_rank)
        if peak > budget.limit(phase, rank)
    ]


if __name__ == "__main__":
    # Import the job under this module's name. cloudpickle would copy a function of `__main__` to the ranks.
    import large_model

    large_model.main()
