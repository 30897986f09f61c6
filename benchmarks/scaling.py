"""Check that set-up, step, save and load grow no faster than the model, and that a sharded save needs little memory.

Each model is a stack of square layers, trained with AdamW on fresh CPU processes. Times are medians over the rounds.
Exits with code 1 if ten times the model takes over 12 times as long, or a sharded save adds over 10% to a rank's peak.
"""

import argparse
import gc
import logging
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from lightning_zero import ZeroStrategy
from lightning_zero.cli.command import Parser, format_table, positive_int
from lightning_zero.cli.training import peak_resident_bytes
from lightning_zero.testing import spawn

MOST_TIME, MOST_MEMORY = 12, 0.10
WARM_UP_STEPS, TIMED_STEPS = 2, 3
TIMES = ("set-up", "step", "full save", "full load", "sharded save", "sharded load")
ADDED = "sharded save's memory"

Figures = dict[str, float]


class Stack(pl.LightningModule):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            batch = batch + layer(batch).tanh() / len(self.layers)
        return batch.square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


class TimedStrategy(ZeroStrategy):
    load_seconds = 0.0

    @contextmanager
    def _loading(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.load_seconds += time.perf_counter() - start

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        with self._loading():
            return super().load_checkpoint(*args, **kwargs)

    def load_model_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with self._loading():
            super().load_model_state_dict(*args, **kwargs)

    def load_optimizer_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with self._loading():
            super().load_optimizer_state_dict(*args, **kwargs)


class Stopwatch(pl.Callback):
    """It saves to `path` when training ends."""

    def __init__(self, path: Path | None) -> None:
        self.path, self.marks = path, []
        self.training_peak = self.save_seconds = self.save_bytes = 0.0

    def on_train_start(self, *_: Any) -> None:
        reset_peak()
        self.marks.append(time.perf_counter())

    def on_train_batch_end(self, *_: Any) -> None:
        self.marks.append(time.perf_counter())

    def on_train_end(self, trainer: pl.Trainer, _: Any) -> None:
        if self.path is not None:
            self.training_peak, before = peak_resident_bytes(), reset_peak()
            start = time.perf_counter()
            trainer.save_checkpoint(self.path)
            self.save_seconds, self.save_bytes = time.perf_counter() - start, peak_resident_bytes() - before


def reset_peak() -> int:
    """Return the memory that is resident now."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_resident_bytes()


def fit(stage: int, shape: tuple[int, int], steps: int, save: Path | None, resume: Path | None) -> Figures:
    gc.collect()
    model, watch = Stack(*shape), Stopwatch(save)
    strategy = TimedStrategy(stage, checkpoint_format=save.stem if save else "full", gather_after_run=False)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(
        accelerator="cpu", devices=dist.get_world_size(), strategy=strategy, max_steps=steps, callbacks=watch, **quiet
    )
    dist.barrier()
    start = time.perf_counter()
    trainer.fit(
        model, DataLoader(torch.randn(WARM_UP_STEPS + TIMED_STEPS + 2, 8, shape[1]), batch_size=None), ckpt_path=resume
    )
    figures = {f"{resume.stem} load": strategy.load_seconds} if resume else {}
    if save is not None:
        figures[f"{save.stem} save"] = watch.save_seconds
    if resume is None:
        figures["set-up"] = watch.marks[0] - start
        figures["step"] = statistics.median(end - begin for begin, end in pairwise(watch.marks[WARM_UP_STEPS:]))
        figures |= {"peak": watch.training_peak, "saving": watch.save_bytes}
    return figures


def train_save_and_resume(stage: int, shape: tuple[int, int], folder: Path) -> Figures:
    folder.mkdir(exist_ok=True)
    sharded, full, steps = folder / "sharded.ckpt", folder / "full.ckpt", WARM_UP_STEPS + TIMED_STEPS
    figures = fit(stage, shape, steps, sharded, None)
    return figures | fit(stage, shape, steps + 1, full, sharded) | fit(stage, shape, steps + 1, None, full)


def run_rank(stage: int, shape: tuple[int, int], folder: Path) -> Figures:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    train_save_and_resume(stage, (2, 8), folder / "warm-up")  # for what is imported late
    imports = reset_peak()
    figures = train_save_and_resume(stage, shape, folder / "timed")
    return figures | {ADDED: figures["saving"] / max(figures["peak"] - imports, 1)}


def measure(stage: int, shape: tuple[int, int], arguments: argparse.Namespace) -> Figures:
    """The worst rank's."""
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        ranks = spawn(run_rank, arguments.world, args=(stage, shape, Path(folder)), timeout=3600)
    return {name: max(figures[name] for figures in ranks) for name in ranks[0]}


def compare(stage: int, arguments: argparse.Namespace) -> list[str]:
    """Print one stage's table, and return what misses its limit."""
    layers, width = arguments.layers, arguments.width
    shapes = {
        "base": (layers, width),
        "10x parameters": (layers, round(width * 10**0.5)),
        "10x tensors": (10 * layers, width),
    }
    rounds = [{name: measure(stage, shapes[name], arguments) for name in shapes} for _ in range(arguments.rounds)]
    base, *larger = shapes
    rows, misses = [[f"zero{stage}", *shapes]], []
    for figure in TIMES:
        seconds = {name: statistics.median(each[name][figure] for each in rounds) for name in shapes}
        ratios = {name: seconds[name] / seconds[base] for name in larger}
        rows.append([figure, f"{seconds[base] * 1000:.0f} ms", *(f"{ratio:.1f}x" for ratio in ratios.values())])
        misses += [f"zero{stage}, {name}: {figure}" for name in larger if ratios[name] > MOST_TIME]
    added = {name: max(each[name][ADDED] for each in rounds) for name in shapes}
    rows.append([ADDED, *(f"+{share:.1%}" for share in added.values())])
    print(f"\n{format_table(rows)}", flush=True)
    return misses + [f"zero{stage}, {name}: {ADDED}" for name in shapes if added[name] > MOST_MEMORY]


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--stages", type=int, nargs="+", choices=(1, 2, 3), default=(1, 2, 3))
    parser.add_argument("--layers", type=positive_int, default=50, help="of the base model (default: 50)")
    parser.add_argument("--width", type=positive_int, default=256, help="of the base model (default: 256)")
    parser.add_argument("--world", type=positive_int, default=2, help="ranks (default: 2)")
    parser.add_argument("--rounds", type=positive_int, default=3, help="runs of each model (default: 3)")
    parser.add_argument("--folder", help="where the checkpoints go (default: the temporary folder)")
    arguments = parser.parse_args(argv)
    if sys.platform != "linux":
        parser.error("it reads memory from Linux's /proc")
    count = arguments.layers * arguments.width * (arguments.width + 1)
    print(f"Base: {count:,} parameters in {2 * arguments.layers} tensors, on {arguments.world} ranks.", flush=True)
    if misses := [miss for stage in arguments.stages for miss in compare(stage, arguments)]:
        sys.exit("Over the limit: " + "; ".join(misses))


if __name__ == "__main__":
    main()
