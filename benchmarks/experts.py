"""Measure step time, peak memory and traffic of "moe_ep" and its peers on a mixture of experts, as ratios to DDP.

Each round runs every contender once, on fresh processes. The figures are medians over the rounds. Exits with code 1 if
a contender's loss differs from DDP's.
"""

import argparse
import sys
from collections.abc import Sequence

import torch
from compare import LOSS_TOLERANCE, TIMED_STEPS, Rounds, format_rounds, parse_shape, with_another_loss
from contenders import OwnExpertsOnly, RanksOnly

from lightning_zero.cli.command import Parser, exit_on_failure, positive_int
from lightning_zero.cli.gpt import EXPERTS, MixtureShape, Shape
from lightning_zero.cli.measure import choose_device_type, measure
from lightning_zero.cli.text import python_reference
from lightning_zero.cli.training import WARM_UP_STEPS, Contender, MixtureModel, Workload

SHAPE = Shape(width=256, layers=4, tokens=256)
TOP_K = {"gpt": 1, "mixtral": 2}  # Mixtral normalizes its weights, so with one its router would learn from rounding
BOUND = "no_exchange"


def contenders(model: str) -> dict[str, Contender]:
    if model == "gpt":
        ours = {name: Contender(name, MixtureModel) for name in ("ddp", "zero2", "moe_ep")}
        return ours | {BOUND: Contender(RanksOnly(), OwnExpertsOnly)}
    from peer_transformers import Mixtral, OwnParallelism

    ours = {name: Contender(name, Mixtral) for name in ("ddp", "zero2", "moe_ep")}
    return ours | {"transformers_ep": Contender(RanksOnly(), OwnParallelism)}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    shape, device_type = MixtureShape(*arguments.shape), choose_device_type(arguments.world)
    shape.top_k, shape.expert_widths = arguments.top_k or TOP_K[arguments.model], arguments.expert_widths
    workload = Workload(python_reference(), shape, WARM_UP_STEPS + TIMED_STEPS, arguments.world, device_type)
    known = contenders(arguments.model)
    print(describe(arguments.model, known["ddp"], workload), flush=True)
    rounds: Rounds = {name: [] for name in ["ddp", *(arguments.contenders or known)]}
    with exit_on_failure():
        for number in range(1, arguments.rounds + 1):
            for name, runs in rounds.items():
                runs.append(measure(workload, known[name], f"round {number}/{arguments.rounds} {name:15}"))
    print(f"\n{format_rounds(rounds)}")
    if wrong := with_another_loss({name: runs for name, runs in rounds.items() if name != BOUND}):
        sys.exit(f"The loss differs from DDP's by more than {LOSS_TOLERANCE} under: {', '.join(wrong)}")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    parser.add_argument("contenders", nargs="*", help="zero2, moe_ep, no_exchange or transformers_ep (default: all)")
    parser.add_argument(
        "--model", choices=["gpt", "mixtral"], default="gpt", help="the demo's GPT (the default), or transformers'"
    )
    parser.add_argument("--shape", type=parse_shape, default=SHAPE, help="WIDTH,LAYERS,TOKENS (default: 256,4,256)")
    parser.add_argument("--top-k", type=int, choices=range(1, EXPERTS + 1), help="(default: 1, or 2 for mixtral)")
    parser.add_argument(
        "--expert-widths", type=positive_int, default=8, help="an expert's inner width over the model's (default: 8)"
    )
    parser.add_argument("--world", type=positive_int, default=2, help="ranks; GPUs if there are enough (default: 2)")
    parser.add_argument("--rounds", type=positive_int, default=3, help="runs of each contender (default: 3)")
    arguments = parser.parse_args(argv)
    names = contenders(arguments.model)
    if unknown := [name for name in arguments.contenders if name not in names]:
        parser.error(f"unknown contender {unknown[0]!r}; choose from {', '.join(names)}")
    return arguments


def describe(model: str, contender: Contender, workload: Workload) -> str:
    with torch.device("meta"):
        sizes = {name: p.numel() for name, p in contender.module_class(workload.shape).named_parameters()}
    total, experts = sum(sizes.values()), sum(size for name, size in sizes.items() if ".experts." in name)
    return (
        f"{model}: {total / 1e6:.1f}M parameters, {experts / total:.0%} of them in experts, on {workload.world_size} "
        f"{workload.device_type.upper()} ranks with {workload.shape.tokens} tokens each."
    )


if __name__ == "__main__":
    main()
