"""Measure the host's work per step, which is what a GPU would wait for.

One process plays a rank of eight on torch's fake backend, with NCCL's code path and tensors so small that their
arithmetic is next to nothing. The figure is the least CPU time of a step, so other programs hardly disturb it.
"""

import argparse
import time
from itertools import pairwise

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_zero import shard
from lightning_zero.cli.command import format_table, milliseconds, positive_int, ratio
from lightning_zero.cli.gpt import Block, ByteGPT, Shape, parameter_sizes
from lightning_zero.testing import mock_backend

STEPS, WORLD_SIZE = 20, 8
# Blocks of a real model are too large to be merged, as these are by default.
OPTIONS = {f"zero{stage}": {"stage": stage} for stage in (1, 2, 3)} | {"zero3, unmerged": {"stage": 3, "units": Block}}


def step_seconds(name: str, shape: Shape) -> float:
    with mock_backend(world_size=WORLD_SIZE, rank=0):
        model: torch.nn.Module = ByteGPT(shape)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        if name == "ddp":
            model = DistributedDataParallel(model, init_sync=False)
        elif name != "one process":
            shard(model, optimizer, full_gradients=False, **OPTIONS[name])
        tokens, marks = torch.zeros(1, shape.tokens, dtype=torch.long), []
        for _ in range(STEPS):
            marks.append(time.process_time())
            model(tokens).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return min(end - start for start, end in pairwise(marks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=positive_int, default=32, help="(default: 32)")
    shape = Shape(width=16, layers=parser.parse_args().layers, tokens=2)
    torch.set_num_threads(1)
    tensors = len(parameter_sizes(shape))
    seconds = {name: step_seconds(name, shape) for name in ("one process", "ddp", *OPTIONS)}
    rows = [["", "CPU time per step", "/ ddp", "beyond one process, per tensor"]]
    for name, own in seconds.items():
        extra = f"{(own - seconds['one process']) / tensors * 1e6:.0f} us"
        rows.append([name, milliseconds(own), ratio(own, seconds["ddp"]), extra])
    print(f"{shape.layers} blocks, {tensors} tensors\n{format_table(rows)}")


if __name__ == "__main__":
    main()
