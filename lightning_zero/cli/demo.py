"""``python -m lightning_zero demo``: the same training run under DDP and under one of our strategies."""

import argparse
import statistics
from pathlib import Path

import torch
from pytorch_lightning.strategies import StrategyRegistry

from lightning_zero.cli.command import positive_int
from lightning_zero.cli.gpt import Shape
from lightning_zero.cli.measure import Measurement, choose_device_type, describe, measure
from lightning_zero.cli.table import format_table, mebibytes, milliseconds, ratio
from lightning_zero.cli.text import UnusableTextError, python_reference, read_text
from lightning_zero.cli.training import Contender, Workload

SUMMARY = "train a small GPT under DDP and under a strategy, and compare loss, weights, time and memory"

SHAPE = Shape(width=512, layers=8, tokens=64)
# Shared out among the ranks, so that more ranks on the same cores do not take longer.
TOTAL_BATCHES = 120
FINAL_STEPS = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--strategy",
        type=str.lower,
        choices=_strategy_names(),
        default="zero2",
        metavar="NAME",
        help="one of %(choices)s (default: %(default)s)",
    )
    parser.add_argument(
        "--devices",
        type=positive_int,
        default=2,
        metavar="N",
        help="the number of ranks: GPUs if there are that many, otherwise CPU processes (default: %(default)s)",
    )
    parser.add_argument(
        "--text", type=_text_file, metavar="FILE", help="the text to learn (default: Python's language reference)"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    steps = max(FINAL_STEPS, TOTAL_BATCHES // max(2, arguments.devices))
    text = arguments.text or python_reference()
    workload = Workload(text, SHAPE, steps, arguments.devices, choose_device_type(arguments.devices))
    print(f"{describe(workload)}\nThe text has {len(text):,} bytes.\n", flush=True)
    ddp, ours = (
        measure(workload, Contender(name), label=name.ljust(len(arguments.strategy)), keep_weights=True)
        for name in ("ddp", arguments.strategy)
    )
    print(f"\n{format_comparison(ddp, ours, arguments.strategy)}")


def format_comparison(ddp: Measurement, ours: Measurement, name: str) -> str:
    differences = [(ours.weights[key] - weight).abs().max() for key, weight in ddp.weights.items()]
    ddp_final, our_final = (statistics.fmean(run.losses[-FINAL_STEPS:]) for run in (ddp, ours))
    ddp_time, our_time = ddp.costs.step_seconds, ours.costs.step_seconds
    ddp_peak, our_peak = ddp.costs.peak_bytes, ours.costs.peak_bytes
    return format_table(
        [
            ["", "ddp", name, f"{name} / ddp"],
            ["loss, first step", f"{ddp.losses[0]:.4f}", f"{ours.losses[0]:.4f}", ""],
            [f"loss, last {FINAL_STEPS} steps", f"{ddp_final:.4f}", f"{our_final:.4f}", ""],
            ["largest weight difference", "", f"{torch.stack(differences).max():.2g}", ""],
            ["step time", milliseconds(ddp_time), milliseconds(our_time), ratio(our_time, ddp_time)],
            ["peak memory per rank", mebibytes(ddp_peak), mebibytes(our_peak), ratio(our_peak, ddp_peak)],
        ]
    )


def _strategy_names() -> list[str]:
    """DDP and ours, without the aliases that only choose a launcher: the demo starts its ranks itself."""
    ours = [
        name
        for name, entry in StrategyRegistry.items()
        if entry["strategy"].__module__.startswith("lightning_zero")
        and entry["init_params"].get("start_method", "popen") == "popen"
    ]
    return ["ddp", *sorted(ours)]


def _text_file(path: str) -> bytes:
    try:
        return read_text(Path(path), min_bytes=SHAPE.tokens + 1)
    except UnusableTextError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
