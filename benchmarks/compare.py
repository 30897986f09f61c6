"""Measure step time, peak memory and traffic of our strategies and their peers, as ratios to DDP.

Each round runs every contender once, on fresh processes, so that a slow spell of the machine hits them all.
The figures are medians over the rounds. Exits with code 1 if a contender's loss differs from DDP's.
"""

import argparse
import statistics
import sys
from collections.abc import Iterable, Sequence

from contenders import OPTIONAL_PEERS, contenders, optional_peer
from namespaces import NoNamespacesError, enter_slow_loopback

from lightning_zero.cli.command import (
    Parser,
    exit_on_failure,
    format_table,
    mebibytes,
    milliseconds,
    positive_int,
    ratio,
)
from lightning_zero.cli.gpt import Shape
from lightning_zero.cli.measure import Measurement, choose_device_type, describe, measure
from lightning_zero.cli.text import python_reference
from lightning_zero.cli.training import WARM_UP_STEPS, Costs, Workload
from lightning_zero.launch import RankFailedError

SHAPES = {
    "base": Shape(width=768, layers=7, tokens=64),
    "many": Shape(width=48, layers=220, tokens=16),
    "busy": Shape(width=384, layers=8, tokens=512),
}
TIMED_STEPS = 9
LOSS_TOLERANCE = 1e-3

Rounds = dict[str, list[Measurement]]


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    device_type = "cpu" if arguments.link else choose_device_type(arguments.world)
    if arguments.link:
        try:
            enter_slow_loopback(arguments.link)
        except NoNamespacesError as error:
            sys.exit(str(error))
    workload = Workload(python_reference(), arguments.shape, WARM_UP_STEPS + TIMED_STEPS, arguments.world, device_type)
    print(describe(workload), flush=True)
    rounds: Rounds = {name: [] for name in ["ddp", *arguments.contenders]}
    failures: dict[str, str] = {}
    with exit_on_failure():
        for number in range(1, arguments.rounds + 1):
            for name, runs in rounds.items():
                label = f"round {number}/{arguments.rounds} {name:{max(map(len, rounds))}}"
                if name not in OPTIONAL_PEERS:
                    runs.append(measure(workload, contenders(arguments.world)[name], label))
                elif name not in failures:
                    try:
                        runs.append(measure(workload, optional_peer(name), label))
                    except (ImportError, RankFailedError) as error:
                        failures[name] = str(error).splitlines()[-1]
    rounds = {name: runs for name, runs in rounds.items() if name not in failures}
    print(f"\n{format_rounds(rounds)}")
    for name, reason in failures.items():
        print(f"{name} did not run: {reason}")
    if wrong := with_another_loss(rounds):
        sys.exit(f"The loss differs from DDP's by more than {LOSS_TOLERANCE} under: {', '.join(wrong)}")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    names = [*contenders(world_size=1), *OPTIONAL_PEERS]
    parser = Parser(description=__doc__)
    parser.add_argument(
        "contenders", nargs="*", default=names, help=f"any of {', '.join(names)} (default: all); ddp always runs"
    )
    parser.add_argument(
        "--shape", type=parse_shape, default="base", help="base (the default), many, busy, or WIDTH,LAYERS,TOKENS"
    )
    parser.add_argument("--world", type=positive_int, default=2, help="ranks; GPUs if there are enough (default: 2)")
    parser.add_argument("--rounds", type=positive_int, default=3, help="runs of each contender (default: 3)")
    parser.add_argument(
        "--link", type=positive_int, metavar="MBIT", help="CPU ranks share a link of so many Mbit/s; needs root"
    )
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.contenders if name not in names]:
        parser.error(f"unknown contender {unknown[0]!r}; choose from {', '.join(names)}")
    return arguments


def parse_shape(value: str) -> Shape:
    if value in SHAPES:
        return SHAPES[value]
    if value.count(",") != 2:
        raise argparse.ArgumentTypeError(f"expected {', '.join(SHAPES)} or WIDTH,LAYERS,TOKENS, but got {value!r}")
    return Shape(*map(positive_int, value.split(",")))


def format_rounds(rounds: Rounds) -> str:
    ddp = median_costs(rounds["ddp"])
    rows = [["", "step time", "/ ddp", "peak memory", "/ ddp", "sent per step", "/ ddp", "last loss"]]
    for name, runs in rounds.items():
        costs = median_costs(runs)
        time = milliseconds(costs.step_seconds), ratio(costs.step_seconds, ddp.step_seconds)
        memory = mebibytes(costs.peak_bytes), ratio(costs.peak_bytes, ddp.peak_bytes)
        sent = mebibytes(costs.sent_bytes_per_step), ratio(costs.sent_bytes_per_step, ddp.sent_bytes_per_step)
        rows.append([name, *time, *memory, *sent, f"{runs[-1].losses[-1]:.4f}"])
    return format_table(rows)


def median_costs(runs: list[Measurement]) -> Costs:
    step_seconds, peak_bytes, sent_bytes = zip(*(run.costs for run in runs), strict=True)
    return Costs(statistics.median(step_seconds), median_if_known(peak_bytes), median_if_known(sent_bytes))


def median_if_known(figures: Iterable[float | None]) -> float | None:
    known = [figure for figure in figures if figure is not None]
    return statistics.median(known) if known else None


def with_another_loss(rounds: Rounds) -> list[str]:
    """The contenders that left DDP's loss in any step of any round. NaN agrees with nothing."""

    def agrees(run: Measurement) -> bool:
        pairs = zip(run.losses, rounds["ddp"][0].losses, strict=True)
        return all(abs(loss - expected) <= LOSS_TOLERANCE for loss, expected in pairs)

    return [name for name, runs in rounds.items() if not all(map(agrees, runs))]


if __name__ == "__main__":
    main()
