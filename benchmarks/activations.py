"""Measure what activation checkpointing and the chunked loss save in fine-tuning GPT-2, and what they cost.

Each contender trains the pretrained model under `ZeroStrategy(2)` on fresh processes. *Activation memory* is how far a
rank's memory rises during a step: its resident size on a CPU (Linux only), and its allocated memory on a GPU. That
includes the gradients, which no option shrinks. The optimizer is SGD, which shows a wrong gradient and adds little
time to either side. Attention has no dropout, since with it the CPU's kernel keeps matrices that a GPU's does not.

Exits with code 1 if the weights differ, or if both options together miss a target.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_zero import ZeroStrategy
from lightning_zero.cli.command import Parser, exit_on_failure, format_table, mebibytes, positive_int, ratio
from lightning_zero.cli.measure import choose_device_type
from lightning_zero.cli.text import python_reference
from lightning_zero.cli.training import peak_resident_bytes
from lightning_zero.core.heap import trim_heap
from lightning_zero.launch import Report, launch

CONTENDERS = {
    "plain": {},
    "both": {"activation_checkpointing": True, "chunked_loss": True},
    "checkpointing": {"activation_checkpointing": True},
    "chunked": {"chunked_loss": True},
    "offload": {"offload_activations": True},
    "all": {"activation_checkpointing": True, "chunked_loss": True, "offload_activations": True},
}
MOST_MEMORY, MOST_TIME = 0.25, 1.4
WEIGHT_TOLERANCE = 1e-3  # of the distance that training has moved the weights


class Step(NamedTuple):
    seconds: float
    cpu_seconds: float
    risen_bytes: int
    loss: float


class FineTuning(pl.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0.0).train()

    def training_step(self, batch: Tensor) -> Tensor:
        return self.model(input_ids=batch, labels=batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)


class StepMeter(pl.Callback):
    def __init__(self, report: Report) -> None:
        self.steps: list[Step] = []
        self._report = report

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, *_: Any) -> None:
        module.zero_grad()
        reset_peak(module.device)
        self._start = time.perf_counter(), time.process_time(), peak_bytes(module.device)

    def on_train_batch_end(self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, *_: Any) -> None:
        peak = peak_bytes(module.device)
        seconds, cpu_seconds, held = self._start
        loss = outputs["loss"].item()
        self.steps.append(Step(time.perf_counter() - seconds, time.process_time() - cpu_seconds, peak - held, loss))
        self._report(self.steps[-1])


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        trim_heap()  # or a step would reuse the pages of the last one unnoticed
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        return torch.cuda.max_memory_allocated(device)
    return peak_resident_bytes() or 0


def batches(arguments: argparse.Namespace, rank: int) -> Tensor:
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(python_reference().decode(), verbose=False).input_ids)
    passages = tokens.unfold(0, arguments.length, 1)
    shape = 1 + arguments.steps, arguments.batch
    return passages[torch.randint(len(passages), shape, generator=torch.Generator().manual_seed(rank))]


def train(arguments: argparse.Namespace, contender: str, report: Report) -> tuple[list[Step], Tensor | None]:
    """Return the steps after the first, and from rank 0 how far each weight has moved."""
    rank = int(os.environ["RANK"])
    module = FineTuning(arguments.model)
    start = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
    meter = StepMeter(report)
    trainer = pl.Trainer(
        strategy=ZeroStrategy(2, **CONTENDERS[contender]),
        accelerator=choose_device_type(arguments.world),
        devices=arguments.world,
        plugins=LightningEnvironment(),
        callbacks=meter,
        max_epochs=1,
        barebones=True,
    )
    torch.manual_seed(rank)
    trainer.fit(module, batches(arguments, rank))
    moved = torch.nn.utils.parameters_to_vector(module.parameters()).detach() - start
    return meter.steps[1:], moved if rank == 0 else None


def show_step(contender: str, rank: int, step: Step) -> None:
    if rank == 0:
        print(
            f"{contender}: {step.seconds:.2f} s, {mebibytes(step.risen_bytes)}, loss {step.loss:.4f}", file=sys.stderr
        )


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    # Import the job under this module's name. cloudpickle would copy a function of `__main__` to the ranks.
    from activations import train

    rows = [["", "activations", "/ plain", "step time", "/ plain", "CPU time", "/ plain", "weights off by"]]
    failures = []
    for name in dict.fromkeys(["plain", "both", *arguments.also]):
        with exit_on_failure():
            ranks = launch(partial(train, arguments, name), arguments.world, partial(show_step, name))
        memory = max(step.risen_bytes for steps, _ in ranks for step in steps)
        seconds = max(statistics.median(step.seconds for step in steps) for steps, _ in ranks)
        cpu_seconds = max(statistics.median(step.cpu_seconds for step in steps) for steps, _ in ranks)
        if name == "plain":
            plain_memory, plain_seconds, plain_cpu_seconds, plain_moved = memory, seconds, cpu_seconds, ranks[0][1]
        error = float((ranks[0][1] - plain_moved).norm() / plain_moved.norm())
        times = f"{seconds:.2f} s", ratio(seconds, plain_seconds), f"{cpu_seconds:.2f} s"
        figures = mebibytes(memory), ratio(memory, plain_memory), *times, ratio(cpu_seconds, plain_cpu_seconds)
        rows.append([name, *figures, f"{error:.0e}"])
        if not error <= WEIGHT_TOLERANCE:
            failures.append(f'The weights of "{name}" are off by more than {WEIGHT_TOLERANCE} of their update.')
        if name == "both" and (memory > MOST_MEMORY * plain_memory or seconds > MOST_TIME * plain_seconds):
            failures.append(f"The targets are {MOST_MEMORY}x the activation memory and {MOST_TIME}x the step time.")
    device = choose_device_type(arguments.world).upper()
    tokens = f"{arguments.batch} x {arguments.length} tokens a rank"
    print(f"{arguments.model} on {arguments.world} {device} rank{'s' * (arguments.world > 1)}, {tokens}")
    print(format_table(rows))
    if failures:
        sys.exit("\n".join(failures))


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2 (default: openai-community/gpt2)")
    parser.add_argument("--batch", type=positive_int, default=4, help="sequences a rank (default: 4)")
    parser.add_argument("--length", type=positive_int, default=1024, help="tokens in a sequence (default: 1024)")
    parser.add_argument("--steps", type=positive_int, default=2, help="measured steps, after one more (default: 2)")
    parser.add_argument("--world", type=positive_int, default=1, help="ranks; GPUs if there are enough (default: 1)")
    parser.add_argument("--also", nargs="+", default=[], choices=list(CONTENDERS)[2:], help="more contenders")
    return parser.parse_args(argv)


if __name__ == "__main__":
    main()
