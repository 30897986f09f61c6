"""Measure step time and peak memory of our tensor parallelism and of torch's DTensor, on BERT and the same plan.

Both run a plain loop with fused AdamW and without dropout, each round on fresh processes. The figures are the slowest
and largest rank's, as medians over the rounds. Exits with code 1 if the losses differ.
"""

import argparse
import os
import statistics
import sys
from collections.abc import Sequence
from functools import partial

import torch
import torch._dynamo  # The first optimizer would import it, and it would count as training memory.
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import BertConfig, BertForSequenceClassification

from lightning_zero import Topology, parallelize, shard
from lightning_zero.cli.command import (
    Parser,
    exit_on_failure,
    format_table,
    mebibytes,
    milliseconds,
    positive_int,
    ratio,
)
from lightning_zero.cli.measure import choose_device_type
from lightning_zero.cli.training import WARM_UP_STEPS, Costs, Meter
from lightning_zero.launch import Report, launch

MODELS = {
    "base": {},
    "small": {
        "vocab_size": 1000,
        "hidden_size": 64,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "intermediate_size": 256,
    },
}
PLAN = {
    "bert.embeddings.word_embeddings": "embedding_rowwise",
    "bert.encoder.layer.*.attention.self.query": "colwise",
    "bert.encoder.layer.*.attention.self.key": "colwise",
    "bert.encoder.layer.*.attention.self.value": "colwise",
    "bert.encoder.layer.*.attention.output.dense": "rowwise",
    "bert.encoder.layer.*.intermediate.dense": "colwise",
    "bert.encoder.layer.*.output.dense": "rowwise",
}
DTENSOR_STYLES = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "embedding_rowwise": partial(RowwiseParallel, input_layouts=Replicate()),
}
LOSS_TOLERANCE = 1e-3

adamw = partial(torch.optim.AdamW, lr=2e-5, fused=True)


def with_dtensor(model: nn.Module, device: torch.device) -> torch.optim.Optimizer:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    parallelize_module(model, mesh, {pattern: DTENSOR_STYLES[style]() for pattern, style in PLAN.items()})
    # A fused optimizer cannot take plain tensors and DTensors in one group.
    groups = [[p for p in model.parameters() if isinstance(p, DTensor) == kind] for kind in (True, False)]
    return adamw([{"params": group} for group in groups])


def with_ours(model: nn.Module, device: torch.device) -> torch.optim.Optimizer:
    parallelize(model, Topology(dist.get_world_size()), tensor_parallel_plan=PLAN)
    return shard(model, adamw(model.parameters()), stage=2)[1]


CONTENDERS = {"dtensor": with_dtensor, "ours": with_ours}


def train(arguments: argparse.Namespace, contender: str, report: Report) -> tuple[Costs, list[float]]:
    device = torch.device("cpu")
    if choose_device_type(arguments.world) == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["RANK"])))
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    meter = Meter(device)
    torch.manual_seed(0)
    config = BertConfig(**MODELS[arguments.model], hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    model = BertForSequenceClassification(config).to(device)
    batches = torch.randint(1, config.vocab_size, (WARM_UP_STEPS + arguments.steps, arguments.batch, arguments.tokens))
    optimizer, losses = CONTENDERS[contender](model, device), []
    for tokens in batches.to(device):
        meter.mark()
        loss = model(input_ids=tokens, labels=tokens[:, 0] % 2).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    meter.mark()
    return meter.costs(), losses


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    # Import the job under this module's name. cloudpickle would copy a function of `__main__` to the ranks.
    from tensor_parallel import train

    runs: dict[str, list[list[tuple[Costs, list[float]]]]] = {name: [] for name in CONTENDERS}
    with exit_on_failure():
        for _ in range(arguments.rounds):
            for name, rounds in runs.items():
                rounds.append(launch(partial(train, arguments, name), arguments.world, print))
                print(f"{name}: {milliseconds(rounds[-1][0][0].step_seconds)}", file=sys.stderr)
    rows, baseline = [["", "step time", "/ dtensor", "peak memory", "/ dtensor", "last loss"]], None
    for name, rounds in runs.items():
        seconds = statistics.median(max(costs.step_seconds for costs, _ in ranks) for ranks in rounds)
        peak = statistics.median(max(costs.peak_bytes or 0 for costs, _ in ranks) for ranks in rounds) or None
        baseline = baseline or (seconds, peak)
        time, memory = (milliseconds(seconds), ratio(seconds, baseline[0])), (mebibytes(peak), ratio(peak, baseline[1]))
        rows.append([name, *time, *memory, f"{rounds[0][0][1][-1]:.4f}"])
    print(f"BERT-{arguments.model} on {arguments.world} ranks, {arguments.batch} x {arguments.tokens} tokens a step")
    print(format_table(rows))
    pairs = zip(*(rounds[0][0][1] for rounds in runs.values()), strict=True)
    if not all(abs(theirs - ours) <= LOSS_TOLERANCE for theirs, ours in pairs):
        sys.exit(f"The losses differ by more than {LOSS_TOLERANCE}.")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="base", help="(default: base)")
    parser.add_argument("--batch", type=positive_int, default=2, help="sequences in a step (default: 2)")
    parser.add_argument("--tokens", type=positive_int, default=64, help="in a sequence (default: 64)")
    parser.add_argument("--steps", type=positive_int, default=9, help="timed steps in a run (default: 9)")
    parser.add_argument("--world", type=positive_int, default=2, help="ranks; GPUs if there are enough (default: 2)")
    parser.add_argument("--rounds", type=positive_int, default=3, help="runs of each contender (default: 3)")
    return parser.parse_args(argv)


if __name__ == "__main__":
    main()
