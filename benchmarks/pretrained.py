"""Load a Hugging Face model under zero3 on CPU ranks, and check each rank's peak of private memory.

The module calls `from_pretrained` in `configure_model`. The peak covers everything from there until training starts.
Exits with code 1 if a rank is over its budget, which is its share of the weights plus twice the largest unit, or if
the sharded weights are not those of `from_pretrained`. It needs Linux.

Private memory is anonymous and shared memory, which includes the pages of a mapped file that were written to. Clean
pages of the file are left out: the ranks share them, and the kernel can drop them. The kernel keeps no peak of this
figure, so a thread samples it.
"""

import argparse
import sys
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from transformers import AutoConfig, AutoModel

from lightning_zero import ZeroStrategy
from lightning_zero.cli.command import Parser, exit_on_failure, format_table, mebibytes, positive_int, ratio
from lightning_zero.core.footprint import unit_bytes
from lightning_zero.core.heap import trim_heap
from lightning_zero.launch import Report, launch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE_SECONDS = 0.0005


class Case(NamedTuple):
    dtype: Any  # for `from_pretrained`
    precision: Any  # for the Trainer
    result: torch.dtype | None = None  # what the precision casts to


CASES = {
    "the file's dtype": Case("auto", "32-true"),
    "dtype=float32": Case(torch.float32, "32-true"),
    "dtype=float32, bf16-true": Case(torch.float32, "bf16-true", torch.bfloat16),
}


class Result(NamedTuple):
    """One rank's. The sizes are in bytes."""

    peak: int
    model: int
    unit: int
    has_right_weights: bool


class PeakSampler(threading.Thread):
    """Follows the growth of private memory since its creation."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        trim_heap()  # or memory that was freed earlier would hide some growth
        self._start_bytes = self._peak_bytes = private_bytes()
        self._is_done = threading.Event()

    def run(self) -> None:
        while not self._is_done.wait(SAMPLE_SECONDS):
            self._peak_bytes = max(self._peak_bytes, private_bytes())

    def finish(self) -> int:
        self._is_done.set()
        self.join()
        return max(self._peak_bytes, private_bytes()) - self._start_bytes


class Pretrained(pl.LightningModule):
    def __init__(self, name: str, dtype: Any) -> None:
        super().__init__()
        self.load = partial(AutoModel.from_pretrained, name, dtype=dtype)

    def configure_model(self) -> None:
        self.sampler = PeakSampler()
        self.sampler.start()
        self.model = self.load()

    def on_train_start(self) -> None:
        self.peak = self.sampler.finish()
        self.unit = unit_bytes(self.trainer.strategy._runtime.engine.plan.layout)[0]

    def training_step(self, batch: Any) -> None:
        raise NotImplementedError

    def on_train_batch_start(self, *_: Any) -> int:
        return -1  # ends the epoch before its first step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    AutoModel.from_pretrained(arguments.model)  # downloads it once, and fails early
    print(f"{arguments.model} on {arguments.world} CPU ranks: the peak of private memory while it loads", flush=True)
    rows = [["case", "model", "share", "largest unit", "budget", "peak by rank", "/ budget", "/ model"]]
    failures = []
    for name, case in CASES.items():
        with exit_on_failure():
            results = launch(partial(load, arguments.model, case, arguments.world), arguments.world, print)
        _, model, unit, _ = results[0]
        share = model / arguments.world
        budget = share + 2 * unit
        peak = max(result.peak for result in results)
        peaks = ", ".join(mebibytes(result.peak) for result in results)
        rows.append(
            [name, *map(mebibytes, (model, share, unit, budget)), peaks, ratio(peak, budget), ratio(peak, model)]
        )
        failures += [f"{name}: over budget"] * (peak > budget)
        failures += [f"{name}: wrong weights"] * (not all(result.has_right_weights for result in results))
    print(format_table(rows))
    if failures:
        sys.exit("; ".join(failures))


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help=f"a name on the Hub, or a folder (default: {MODEL})")
    parser.add_argument("--world", type=positive_int, default=4, help="ranks (default: 4)")
    arguments = parser.parse_args(argv)
    if sys.platform != "linux":
        parser.error("only Linux reports private memory")
    return arguments


def load(name: str, case: Case, world_size: int, report: Report) -> Result:
    """What each rank does."""
    with torch.device("meta"):
        AutoModel.from_config(AutoConfig.from_pretrained(name))  # imports the model's code, which is not to be counted
    module = Pretrained(name, case.dtype)
    trainer = pl.Trainer(
        strategy=ZeroStrategy(3, gather_after_run=False),
        precision=case.precision,
        accelerator="cpu",
        devices=world_size,
        plugins=LightningEnvironment(),  # named, so that a SLURM or MPI job around us is not mistaken for the launcher
        max_epochs=1,
        barebones=True,
    )
    torch.manual_seed(0)  # for layers that the file lacks
    trainer.fit(module, [0])
    torch.manual_seed(0)
    expected = module.load().to(case.result)
    pairs = zip(module.model.parameters(), expected.parameters(), strict=True)
    equal = [ours.dtype == theirs.dtype and torch.equal(ours, theirs) for ours, theirs in pairs]
    return Result(module.peak, sum(each.nbytes for each in expected.parameters()), module.unit, all(equal))


def private_bytes() -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem")) * 1024


if __name__ == "__main__":
    # Import the job under this module's name. cloudpickle would copy a function of `__main__` to the ranks.
    import pretrained

    pretrained.main()
