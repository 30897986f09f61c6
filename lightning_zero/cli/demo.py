"""``python -m lightning_zero demo``: the same training run under DDP and under one of our strategies."""

import argparse
import statistics
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

import torch
from pytorch_lightning.strategies import StrategyRegistry
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lightning_zero.algorithms.catalog import ALGORITHMS
from lightning_zero.cli.command import format_table, mebibytes, milliseconds, positive_int, ratio
from lightning_zero.cli.gpt import MixtureShape, Shape, TransformersShape, tensor_parallel_plan
from lightning_zero.cli.measure import Measurement, describe, measure
from lightning_zero.cli.text import UnusableTextError, python_reference, read_text
from lightning_zero.cli.training import Contender, LanguageModel, MixtureModel, QAdamModel, TransformersModel, Workload
from lightning_zero.comm.loopback import has_nccl
from lightning_zero.core.offload import open_store
from lightning_zero.core.settings import Compression
from lightning_zero.errors import SetupError
from lightning_zero.planning.budget import memory_of_host
from lightning_zero.strategies.for_pytorch_lightning import BaguaStrategy

SUMMARY = "train a small GPT under DDP and under a strategy, and compare loss, weights, time and memory"

SHAPE = Shape(width=512, layers=8, tokens=64)
MIXTURE_SHAPE = MixtureShape(width=256, layers=8, tokens=64)
TRANSFORMERS_SHAPE = TransformersShape(width=128, layers=2, tokens=512)
# The ranks divide these batches among them, so that more ranks on the same cores do not make the demo slower.
TOTAL_BATCHES = 120
FINAL_STEPS = 10

_MOST_DEVICES = 128
_RANK_BYTES = 2**29  # the least that a rank takes: DDP's weights, gradients, buckets and Adam's state
_SHARDING = ("zero1", "zero2", "zero3", "zero2_offload", "zero3_offload", "zero_auto", "moe_ep")
_ZERO_OPTIONS = (
    "tensor_parallel_size",
    "context_parallel_size",
    "shard_size",
    "compression",
    "offload_optimizer",
    "offload_parameters",
    "activation_checkpointing",
    "offload_activations",
    "chunked_loss",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--strategy",
        type=str.lower,
        choices=["ddp", *_SHARDING, "bagua", *ALGORITHMS],
        default="zero2",
        metavar="NAME",
        help="one of %(choices)s (default: %(default)s)",
    )
    parser.add_argument(
        "--devices",
        type=_devices,
        default=2,
        metavar="N",
        help="the number of ranks; they share the GPUs if there are too few (default: %(default)s)",
    )
    parser.add_argument(
        "--accelerator",
        type=str.lower,
        choices=["auto", "cpu", "cuda", "gpu"],
        default="auto",
        help="where the ranks run (default: on GPUs if there is one)",
    )
    parser.add_argument(
        "--tensor-parallel-size",
        type=positive_int,
        metavar="N",
        help="split each layer over this many ranks, which then share their batches",
    )
    parser.add_argument(
        "--context-parallel-size",
        type=positive_int,
        metavar="N",
        help="split each sequence over this many ranks, which then share their batches",
    )
    parser.add_argument(
        "--shard-size", type=positive_int, metavar="N", help="shard within this many ranks, and replicate beyond them"
    )
    parser.add_argument("--compression", choices=get_args(Compression), help="quantize what travels between the ranks")
    for name, what in ("optimizer", "optimizer state and gradient shards"), ("parameters", "stage 3's parameters"):
        parser.add_argument(
            f"--offload-{name}",
            nargs="?",
            const=True,
            metavar="FOLDER",
            help=f"keep {what} in the host's memory, or in this folder",
        )
    for flag, effect in ("activation-checkpointing", "recompute"), ("offload-activations", "offload"):
        parser.add_argument(f"--{flag}", action="store_const", const=True, help=f"{effect} each block's activations")
    parser.add_argument(
        "--chunked-loss", action="store_const", const=True, help="never hold all logits; it trains transformers' GPT-2"
    )
    parser.add_argument(
        "--text", type=_text_file, metavar="FILE", help="the text to learn (default: Python's language reference)"
    )
    parser.set_defaults(run=run, error=parser.error)


def run(arguments: argparse.Namespace) -> None:
    shape = TRANSFORMERS_SHAPE if arguments.chunked_loss else shape_for(arguments.strategy)
    both = contenders(arguments, shape)
    steps = max(FINAL_STEPS, TOTAL_BATCHES // max(2, arguments.devices))
    text = arguments.text or python_reference()
    if len(text) <= shape.tokens:
        arguments.error(f"the text is too short: with these options it needs more than {shape.tokens} bytes")
    workload = Workload(text, shape, steps, arguments.devices, _device_type(arguments))
    print(f"{describe(workload)}\nThe text has {len(text):,} bytes.\n", flush=True)
    ddp, ours = (
        measure(workload, contender, label=name.ljust(len(arguments.strategy)), keep_weights=True)
        for name, contender in zip(("ddp", arguments.strategy), both, strict=True)
    )
    print(f"\n{format_comparison(ddp, ours, arguments.strategy)}")


def format_comparison(ddp: Measurement, ours: Measurement, name: str) -> str:
    differences = [(ours.weights[key] - weight).abs().max() for key, weight in ddp.weights.items()]
    ddp_final, our_final = (statistics.fmean(run.losses[-FINAL_STEPS:]) for run in (ddp, ours))
    ddp_time = ddp.costs.step_seconds
    our_time = ours.costs.step_seconds
    ddp_peak = ddp.costs.peak_bytes
    our_peak = ours.costs.peak_bytes
    ddp_sent = ddp.costs.sent_bytes_per_step
    our_sent = ours.costs.sent_bytes_per_step
    return format_table(
        [
            ["", "ddp", name, f"{name} / ddp"],
            ["loss, first step", f"{ddp.losses[0]:.4f}", f"{ours.losses[0]:.4f}", ""],
            [f"loss, last {FINAL_STEPS} steps", f"{ddp_final:.4f}", f"{our_final:.4f}", ""],
            ["largest weight difference", "", f"{torch.stack(differences).max():.2g}", ""],
            ["step time", milliseconds(ddp_time), milliseconds(our_time), ratio(our_time, ddp_time)],
            ["peak memory per rank", mebibytes(ddp_peak), mebibytes(our_peak), ratio(our_peak, ddp_peak)],
            ["sent per rank and step", mebibytes(ddp_sent), mebibytes(our_sent), ratio(our_sent, ddp_sent)],
        ]
    )


def _device_type(arguments: argparse.Namespace) -> str:
    if arguments.accelerator in ("cuda", "gpu") and not has_nccl():
        arguments.error("torch sees no CUDA GPU, or was built without NCCL; use --accelerator cpu")
    return "cuda" if arguments.accelerator != "cpu" and has_nccl() else "cpu"


def shape_for(strategy: str) -> Shape:
    return MIXTURE_SHAPE if strategy == "moe_ep" else SHAPE


def contenders(arguments: argparse.Namespace, shape: Shape) -> tuple[Contender, Contender]:
    """Return the DDP baseline and the strategy that the arguments select."""
    name = arguments.strategy
    module_class = {MixtureShape: MixtureModel, TransformersShape: TransformersModel}.get(type(shape), LanguageModel)
    ddp = Contender("ddp", module_class)
    options = _zero_options(arguments, shape)
    if name in ALGORITHMS:
        return ddp, Contender(BaguaStrategy(name), QAdamModel if name == "qadam" else module_class)
    try:
        strategy = StrategyRegistry[name]["strategy"](**StrategyRegistry[name]["init_params"] | options)
        for argument in options.keys() & {"offload_optimizer", "offload_parameters"}:  # fail before DDP has run
            open_store(getattr(strategy._runtime.settings, argument), argument, torch.device("cpu"))
    except (MisconfigurationException, SetupError) as error:
        arguments.error(str(error))
    return ddp, Contender(strategy, module_class, _ranks_per_batch(options))


def _zero_options(arguments: argparse.Namespace, shape: Shape) -> dict[str, Any]:
    options = {name: value for name in _ZERO_OPTIONS if (value := getattr(arguments, name)) is not None}
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if arguments.strategy not in _SHARDING:
            arguments.error(f"{flag} needs one of {', '.join(_SHARDING)}, not {arguments.strategy}")
        if type(value) is int and arguments.devices % value:
            arguments.error(f"{flag} must divide --devices, which is {arguments.devices}")
    if "chunked_loss" in options and (arguments.strategy == "moe_ep" or not find_spec("transformers")):
        arguments.error("--chunked-loss needs `pip install transformers`, and a strategy other than moe_ep")
    flags = " times ".join(f"--{name.replace('_', '-')}" for name in options if name.endswith("_parallel_size"))
    if shape.heads % _ranks_per_batch(options):
        arguments.error(f"{flags} must divide the model's {shape.heads} heads")
    if arguments.devices % _ranks_per_batch(options):
        arguments.error(f"{flags} must divide --devices, which is {arguments.devices}")
    if options.get("tensor_parallel_size", 1) > 1:
        options["tensor_parallel_plan"] = None if "chunked_loss" in options else tensor_parallel_plan(shape)
    return options


def _ranks_per_batch(options: dict[str, Any]) -> int:
    return options.get("tensor_parallel_size", 1) * options.get("context_parallel_size", 1)


def _devices(value: str) -> int:
    """Refuse more ranks than this machine can hold, before they use up its memory or its processes."""
    most = min(_MOST_DEVICES, max(2, memory_of_host() // _RANK_BYTES))
    if (devices := positive_int(value)) > most:
        raise argparse.ArgumentTypeError(
            f"each rank is a process on this machine, which has room for at most {most}, but got {value!r}. "
            "The `plan` command works out a larger job"
        )
    return devices


def _text_file(path: str) -> bytes:
    try:
        return read_text(Path(path), min_bytes=SHAPE.tokens + 1)
    except UnusableTextError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
