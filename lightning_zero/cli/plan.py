"""``python -m lightning_zero plan``: will a model fit, and with which strategy?"""

import argparse
import json
from dataclasses import fields
from functools import partial

from lightning_zero.cli.command import positive_int
from lightning_zero.cli.plan_estimate import Question, estimate
from lightning_zero.cli.plan_model import UnusableModelError, build_model, llama_of_size, model_of_size
from lightning_zero.cli.plan_output import as_json, as_text
from lightning_zero.errors import SetupError
from lightning_zero.parallel.tensor.plans import check_plan
from lightning_zero.planning.budget import parse_quantity, parse_size
from lightning_zero.planning.peak import WEIGHT_DTYPES

SUMMARY = "work out which strategy fits a model, and its memory and traffic per rank, without a GPU"

_COUNT_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_PRECISION_ALIASES = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}  # the Trainer's
_LONGEST_SEQUENCE = 2**24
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
    _add_batch_options(parser)
    _add_fine_tuning_options(parser)
    _add_layout_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    parser.set_defaults(run=partial(run, parser))


def _add_batch_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "to count activations too, and get the line of code for the best layout"
    ).add_argument
    add("--sequence-length", type=_length, metavar="N", help="tokens in a sample: 4096, 32k, ...")
    add("--micro-batch", type=positive_int, metavar="N", help="samples in a rank's forward pass (default: 1)")
    add("--accelerator", type=_accelerator, choices=["cuda", "cpu"], default="cuda", help="(default: %(default)s)")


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
    if arguments.sequence_length and not arguments.micro_batch:
        arguments.micro_batch = 1
    question = Question(**{each.name: getattr(arguments, each.name) for each in fields(Question)})
    is_count = arguments.model is None and not question.micro_batch  # with a batch, a Llama takes its place
    if question.weight_bits and not question.lora_rank:
        parser.error("--weight-bits needs --lora-rank, since quantized weights cannot train")
    if question.lora_rank and (is_count or question.tensor_parallel_size > 1):
        parser.error(
            "--lora-rank needs a model's whole layers, so it takes neither --parameters nor --tensor-parallel-size"
        )
    if question.optimizer_bits and is_count:
        parser.error("an 8-bit optimizer shards whole tensors: name a model in place of --parameters")
    if is_count and (question.tensor_parallel_size > 1 or question.expert_parallel_size):
        parser.error("splitting needs a model's layers: name one in place of --parameters")
    try:
        if arguments.model is None:
            model = (model_of_size if is_count else llama_of_size)(arguments.parameters)
        else:
            model = build_model(arguments.model)
        answer = estimate(model, question)
    except (UnusableModelError, SetupError) as error:
        parser.error(str(error))
    print(as_json(answer) if arguments.json else as_text(answer))


def _model_name(value: str) -> str:
    if not value.strip():
        raise argparse.ArgumentTypeError("the name is empty")
    if parse_quantity(value, _COUNT_SUFFIXES):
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
    if (count := parse_quantity(value, _COUNT_SUFFIXES)) is None:
        raise argparse.ArgumentTypeError(f"expected a count up to 100T, such as 7.5B or 350M, but got {value!r}")
    return count


def _length(value: str) -> int:
    if (length := parse_quantity(value, {"": 1, "k": 2**10, "m": 2**20})) is None or length > _LONGEST_SEQUENCE:
        raise argparse.ArgumentTypeError(
            f"expected a number of tokens up to 16M, such as 4096 or 32k, but got {value!r}"
        )
    return length


def _accelerator(value: str) -> str:
    name = value.strip().lower()
    return "cuda" if name == "gpu" else name


def _precision(value: str) -> str:
    name = value.strip().lower()
    return _PRECISION_ALIASES.get(name, name)


def _size(value: str) -> int:
    try:
        return parse_size(value)
    except SetupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _devices(value: str) -> int:
    if (devices := positive_int(value)) > _MOST_DEVICES:
        raise argparse.ArgumentTypeError(f"expected at most {_MOST_DEVICES}, but got {value!r}")
    return devices
