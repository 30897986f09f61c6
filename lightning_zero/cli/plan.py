"""``python -m lightning_zero plan``: will a model fit, and with which strategy?"""

import argparse
import json
import re
from collections.abc import Mapping
from decimal import Decimal
from functools import partial

from lightning_zero.cli.command import positive_int
from lightning_zero.cli.plan_estimate import (
    WEIGHT_DTYPES,
    Question,
    UnusableModelError,
    build_model,
    estimate,
    model_of_size,
)
from lightning_zero.cli.plan_output import as_json, as_text
from lightning_zero.errors import SetupError
from lightning_zero.parallel.tensor.plans import check_plan

SUMMARY = "work out each strategy's memory and traffic per rank for a model, without a GPU"

_COUNT_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_SIZE_UNITS = {"m": 10**6, "g": 10**9, "t": 10**12, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SIZE_SUFFIXES = {"": 10**9} | {unit + end: size for unit, size in _SIZE_UNITS.items() for end in ("", "b")}
_QUANTITY = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?) *([a-z]*)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")  # any other comma may be a decimal one
_LARGEST_BARE_SIZE = 2000  # in GB; a larger number is surely MiB, as nvidia-smi prints them, or bytes
_PRECISION_ALIASES = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}  # the Trainer's
_LARGEST_QUANTITY = 10**14  # above this, byte counts are no longer exact
_MOST_DEVICES = 2**17  # every bucket stores a shard boundary per rank, so more would be slow to plan


def configure(parser: argparse.ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument(
        "model",
        nargs="?",
        type=_model_name,
        metavar="MODEL",
        help="a Hugging Face name or folder, or module:callable that returns a torch.nn.Module",
    )
    model.add_argument("--parameters", type=_count, metavar="COUNT", help="in place of a model: 7.5B, 350M, ...")
    parser.add_argument(
        "--devices", type=_devices, default=8, metavar="N", help="the ranks on all nodes (default: %(default)s)"
    )
    parser.add_argument(
        "--precision",
        type=_precision,
        choices=list(WEIGHT_DTYPES),
        default="32-true",
        metavar="NAME",
        help="one of %(choices)s, or the Trainer's short forms such as bf16 (default: %(default)s)",
    )
    parser.add_argument(
        "--accumulate", type=positive_int, default=1, metavar="N", help="micro-batches per step (default: %(default)s)"
    )
    parser.add_argument("--memory", type=_size, metavar="SIZE", help="of one device: 80GB, 24GiB, ...")
    parser.add_argument("--master-weights", action="store_true", help="keep float32 masters of 16-bit weights")
    _add_fine_tuning_options(parser)
    _add_layout_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    parser.set_defaults(run=partial(run, parser))


def _add_fine_tuning_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for a model that does not fit").add_argument
    add("--offload", action="store_true", help="also list zero2_offload and zero3_offload")
    add("--lora-rank", type=positive_int, metavar="N", help="train only adapters of this rank, on all linear layers")
    add("--weight-bits", type=int, choices=[4, 8], help="with --lora-rank: quantize the frozen linear layers (QLoRA)")
    add("--optimizer-bits", type=int, choices=[8], help="assume the 8-bit AdamW of bitsandbytes or torchao")


def _add_layout_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the strategies' arguments").add_argument
    add("--tensor-parallel-size", type=positive_int, default=1, metavar="N", help="ranks that split each layer")
    add("--tensor-parallel-plan", type=_tensor_plan, metavar="JSON", help="for a model that has no plan of its own")
    add("--context-parallel-size", type=positive_int, default=1, metavar="N", help="ranks that split each sequence")
    add("--expert-parallel-size", type=positive_int, metavar="N", help="(default: the largest within one host)")
    add("--shard-size", type=positive_int, metavar="N", help="shard within hosts of this many devices")
    add("--compression", choices=["int8"], help="quantize what the ZeRO strategies send")
    add("--bagua", action="store_true", help="also list Bagua's algorithms")


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    question = Question(
        arguments.model,
        arguments.devices,
        arguments.precision,
        arguments.accumulate,
        arguments.master_weights,
        arguments.memory,
        arguments.tensor_parallel_size,
        arguments.tensor_parallel_plan,
        arguments.expert_parallel_size,
        arguments.shard_size,
        arguments.compression,
        arguments.bagua,
        arguments.offload,
        arguments.lora_rank,
        arguments.weight_bits,
        arguments.optimizer_bits,
        arguments.context_parallel_size,
    )
    if question.weight_bits and not question.lora_rank:
        parser.error("--weight-bits needs --lora-rank, since quantized weights cannot train")
    if question.lora_rank and (arguments.model is None or question.tensor_parallel_size > 1):
        parser.error(
            "--lora-rank needs a model's whole layers, so it takes neither --parameters nor --tensor-parallel-size"
        )
    if question.optimizer_bits and arguments.model is None:
        parser.error("an 8-bit optimizer shards whole tensors: name a model in place of --parameters")
    if arguments.model is None and (question.tensor_parallel_size > 1 or question.expert_parallel_size):
        parser.error("splitting needs a model's layers: name one in place of --parameters")
    try:
        model = model_of_size(arguments.parameters) if arguments.model is None else build_model(arguments.model)
        answer = estimate(model, question)
    except (UnusableModelError, SetupError) as error:
        parser.error(str(error))
    print(as_json(answer) if arguments.json else as_text(answer))


def _model_name(value: str) -> str:
    if not value.strip():
        raise argparse.ArgumentTypeError("the name is empty")
    if _quantity(value, _COUNT_SUFFIXES):
        raise argparse.ArgumentTypeError(f"for a parameter count, write --parameters {value}")
    return value


def _tensor_plan(value: str) -> dict[str, str]:
    try:
        check_plan(plan := json.loads(value))
    except ValueError as error:
        example = '{"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}'
        raise argparse.ArgumentTypeError(f"expected JSON such as {example}: {error}") from None
    return plan


def _count(value: str) -> int:
    if (count := _quantity(value, _COUNT_SUFFIXES)) is None:
        raise argparse.ArgumentTypeError(f"expected a count up to 100T, such as 7.5B or 350M, but got {value!r}")
    return count


def _precision(value: str) -> str:
    name = value.strip().lower()
    return _PRECISION_ALIASES.get(name, name)


def _size(value: str) -> int:
    if (bare := _quantity(value, {"": 1})) is not None and bare > _LARGEST_BARE_SIZE:
        raise argparse.ArgumentTypeError(f"{value!r} needs a unit, as in 81920MiB or 80GB: a bare number is in GB")
    if (size := _quantity(value, _SIZE_SUFFIXES)) is None:
        raise argparse.ArgumentTypeError(f"expected a size up to 100TB, such as 80GB or 24GiB, but got {value!r}")
    return size


def _devices(value: str) -> int:
    if (devices := positive_int(value)) > _MOST_DEVICES:
        raise argparse.ArgumentTypeError(f"expected at most {_MOST_DEVICES}, but got {value!r}")
    return devices


def _quantity(value: str, suffixes: Mapping[str, int]) -> int | None:
    text = value.strip().lower().replace("_", "")
    match = _QUANTITY.fullmatch(text.replace(",", "") if _THOUSANDS.match(text) else text)
    if match is None or match[2] not in suffixes:
        return None
    amount = Decimal(match[1]) * suffixes[match[2]]
    is_whole_enough = amount == int(amount) or amount > 10**6  # refuses a bare "7.5", but allows "79.6GiB"
    return int(amount) if is_whole_enough and 1 <= amount <= _LARGEST_QUANTITY else None
