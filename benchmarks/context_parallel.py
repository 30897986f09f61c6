"""Measure what context parallelism saves on one long sequence, beside one process and DeepSpeed's Ulysses.

Each contender trains a small byte-level Llama on fresh processes, which have one core or one GPU each. *Activation
memory* is how far a rank's memory rises during a step, as in `activations.py`. For every contender, glibc is told to
return freed tensors at once, so that the figure counts tensors and not the holes between them. The first step is shown
apart, since it includes the trial of each block. It needs Linux.

Exits with code 1 if the weights differ from one process's, or if two ranks miss a target.
"""

import argparse
import os
import statistics
import sys
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from activations import WEIGHT_TOLERANCE, Step, StepMeter, show_step
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import Tensor
from torch.nn import functional as F
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

from lightning_zero import ZeroStrategy
from lightning_zero.cli.command import Parser, exit_on_failure, format_table, mebibytes, positive_int, ratio
from lightning_zero.cli.measure import choose_device_type
from lightning_zero.cli.text import python_reference
from lightning_zero.core.heap import libc
from lightning_zero.launch import Report, launch

MOST_MEMORY, MOST_TIME = 0.6, 0.65
M_MMAP_THRESHOLD = -3  # from glibc's `malloc.h`


class Llama(pl.LightningModule):
    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__()
        config = LlamaConfig(
            vocab_size=256,
            hidden_size=arguments.width,
            intermediate_size=4 * arguments.width,
            num_hidden_layers=arguments.layers,
            num_attention_heads=arguments.heads,
            max_position_embeddings=arguments.length,
            use_cache=False,
        )
        self.model = LlamaForCausalLM(config)

    def training_step(self, batch: Tensor) -> Tensor:
        return self.model(input_ids=batch, labels=batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


class UlyssesLlama(Llama):
    """DeepSpeed's attention layer under DDP. Its user cuts the batch, the positions and the labels."""

    def on_fit_start(self) -> None:
        os.environ.setdefault("DS_ACCELERATOR", self.device.type)  # read on import
        import deepspeed
        from deepspeed.sequence.layer import DistributedAttention

        def attend(*tensors: Tensor) -> Tensor:
            return F.scaled_dot_product_attention(
                *(each.transpose(1, 2) for each in tensors), is_causal=True
            ).transpose(1, 2)

        def ulysses(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
            return layer(*(each.transpose(1, 2) for each in (query, key, value)), 0), None

        deepspeed.init_distributed(dist.get_backend())
        layer = DistributedAttention(attend, dist.group.WORLD, scatter_idx=2, gather_idx=1)
        AttentionInterface.register("ulysses", ulysses)
        self.model.set_attn_implementation("ulysses")

    def training_step(self, batch: Tensor) -> Tensor:
        size = self.trainer.world_size
        positions = torch.arange(batch.shape[1], device=self.device).unsqueeze(0)
        whole = batch, positions, F.pad(batch[:, 1:], (0, 1), value=-100)
        tokens, positions, labels = (each.chunk(size, 1)[self.global_rank] for each in whole)
        logits = self.model(input_ids=tokens, position_ids=positions).logits
        return F.cross_entropy(logits[0], labels[0], reduction="sum") * size / (batch.shape[1] - 1)


def train(arguments: argparse.Namespace, contender: str, world: int, report: Report) -> tuple[list[Step], Tensor]:
    """Return the steps, and how far each weight has moved."""
    torch.set_num_threads(1)
    libc().mallopt(M_MMAP_THRESHOLD, 2**20)
    torch.manual_seed(0)
    module = (UlyssesLlama if contender == "deepspeed" else Llama)(arguments)
    start = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
    meter = StepMeter(report)
    trainer = pl.Trainer(
        strategy=ZeroStrategy(2, context_parallel_size=world) if contender == "zero2" else "ddp",
        accelerator=choose_device_type(arguments.world),
        devices=world,
        plugins=LightningEnvironment(),
        callbacks=meter,
        max_epochs=1,
        barebones=True,
    )
    text = torch.tensor(list(python_reference()))
    trainer.fit(module, text.unfold(0, arguments.length, 1000)[: 1 + arguments.steps].unsqueeze(1).contiguous())
    return meter.steps, torch.nn.utils.parameters_to_vector(module.parameters()).detach().cpu() - start


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    # Import the job under this module's name. cloudpickle would copy a function of `__main__` to the ranks.
    from context_parallel import train

    worlds = {"one process": 1, "zero2": arguments.world}
    if find_spec("deepspeed") and arguments.length % arguments.world == 0:
        worlds["deepspeed"] = arguments.world
    rows = [["", "activations", "/ one", "step time", "/ one", "first step", "its activations", "weights off by"]]
    failures = []
    for name, world in worlds.items():
        with exit_on_failure():
            ranks = launch(partial(train, arguments, name, world), world, partial(show_step, name))
        memory = max(step.risen_bytes for steps, _ in ranks for step in steps[1:])
        seconds = max(statistics.median(step.seconds for step in steps[1:]) for steps, _ in ranks)
        (first, *_), moved = ranks[0]
        if name == "one process":
            one_memory, one_seconds, one_moved = memory, seconds, moved
        error = float((moved - one_moved).norm() / one_moved.norm())
        later = mebibytes(memory), ratio(memory, one_memory), f"{seconds:.2f} s", ratio(seconds, one_seconds)
        rows.append([name, *later, f"{first.seconds:.2f} s", mebibytes(first.risen_bytes), f"{error:.0e}"])
        if not error <= WEIGHT_TOLERANCE:
            failures.append(f'The weights of "{name}" are off by more than {WEIGHT_TOLERANCE} of their update.')
        if name == "zero2" and (memory > MOST_MEMORY * one_memory or seconds > MOST_TIME * one_seconds):
            failures.append(f"The targets are {MOST_MEMORY}x the activation memory and {MOST_TIME}x the step time.")
    shape = f"{arguments.layers} layers of width {arguments.width}"
    device = choose_device_type(arguments.world).upper()
    print(f"One sequence of {arguments.length} tokens, {shape}, {arguments.world} {device} ranks")
    print(format_table(rows))
    if failures:
        sys.exit("\n".join(failures))


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    for name, default, meaning in (
        ("length", 16384, "tokens in the sequence"),
        ("width", 128, "the model's hidden size"),
        ("layers", 4, "its blocks"),
        ("heads", 2, "its attention heads"),
        ("steps", 2, "measured steps, after one more"),
        ("world", 2, "ranks; GPUs if there are enough"),
    ):
        parser.add_argument(f"--{name}", type=positive_int, default=default, help=f"{meaning} (default: {default})")
    return parser.parse_args(argv)


if __name__ == "__main__":
    main()
