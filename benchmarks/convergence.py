"""Train a small GPT in every lossy mode, from several seeds, and compare the validation losses with DDP's.

Exits with code 1 if, from any seed, one of our modes ends more than 2% above DDP.
"""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from modes import Curves, Recipe, fit_all

from lightning_zero.cli.command import Parser, exit_on_failure, format_table, positive_int
from lightning_zero.cli.gpt import Shape
from lightning_zero.launch import launch

OURS = ["int8", "shard_size_int8", "bytegrad", "qadam", "decentralized", "shift_one", "low_precision"]
OURS += ["async", "async_100ms"]
TORCHS = ["ddp_fp16", "ddp_powersgd"]
SHAPE, GLOBAL_BATCH, LEARNING_RATE = Shape(width=64, layers=2, tokens=32), 32, 5e-3
VALIDATIONS = 6
TOLERANCE = 0.02


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    recipe = Recipe(SHAPE, max(GLOBAL_BATCH // arguments.world, 1), LEARNING_RATE, arguments.steps, 1, arguments.world)
    job = partial(fit_all, recipe, ["ddp", *arguments.modes], arguments.seeds, VALIDATIONS)
    with exit_on_failure():
        curves = launch(job, arguments.world, lambda _, line: print(line, file=sys.stderr, flush=True))[0]
    print(format_curves(curves))
    if arguments.plot:
        plot(curves, recipe, arguments.plot)
    if behind := [mode for mode in OURS if mode in curves and not excess(curves, mode)[:, -1].max() <= TOLERANCE]:
        sys.exit(f"More than {TOLERANCE:.0%} above DDP's loss: {', '.join(behind)}")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser, names = Parser(description=__doc__), [*OURS, *TORCHS]
    parser.add_argument("modes", nargs="*", default=names, help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--world", type=positive_int, default=2, help="CPU ranks (default: 2)")
    parser.add_argument("--seeds", type=positive_int, default=3, help="(default: 3)")
    parser.add_argument("--steps", type=positive_int, default=300, help="(default: 300)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the curves; it needs matplotlib")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.modes) - set(names):
        parser.error(f"unknown mode {min(unknown)!r}; choose from {', '.join(names)}")
    if arguments.steps % VALIDATIONS:
        parser.error(f"--steps must be a multiple of {VALIDATIONS}, the number of validations")
    return arguments


def excess(curves: Curves, mode: str) -> np.ndarray:
    """Over DDP's loss from the same seed."""
    return curves[mode] / curves["ddp"] - 1


def format_curves(curves: Curves) -> str:
    rows = [["", "validation loss", "above ddp", "worst seed"]]
    for mode, losses in curves.items():
        last = excess(curves, mode)[:, -1]
        rows.append([mode, f"{losses[:, -1].mean():.4f}", f"{last.mean():+.2%}", f"{last.max():+.2%}"])
    return format_table(rows)


def plot(curves: Curves, recipe: Recipe, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    losses, excesses = figure.subplots(1, 2)
    steps = np.arange(1, VALIDATIONS + 1) * recipe.steps // VALIDATIONS
    for mode in curves:
        style = {"color": "black"} if mode == "ddp" else {"linestyle": ":" if mode in TORCHS else "-"}
        (line,) = losses.plot(steps, curves[mode].mean(0), label=mode, **style)
        percent = 100 * excess(curves, mode)
        excesses.plot(steps, percent.mean(0), **style | {"color": line.get_color()})
        excesses.fill_between(steps, percent.min(0), percent.max(0), color=line.get_color(), alpha=0.12, linewidth=0)
    excesses.axhline(100 * TOLERANCE, color="gray", linestyle="--")
    losses.set(xlabel="step", title=f"Validation loss, mean of {len(curves['ddp'])} seeds")
    excesses.set(xlabel="step", title="Percent above DDP: mean and range")
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main()
