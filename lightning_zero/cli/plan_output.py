"""Formats the result of `plan` as a table or as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict

from lightning_zero.cli.command import format_table
from lightning_zero.cli.plan_estimate import Answer
from lightning_zero.core.footprint import format_bytes


def as_text(answer: Answer) -> str:
    return "\n\n".join([_heading(answer), _table(answer), _verdict(answer), "\n".join(_notes(answer))])


def as_json(answer: Answer) -> str:
    strategies = {
        name: {
            **asdict(footprint),
            "total": footprint.total,
            "on_device": footprint.on_device,
            "fits": answer.fits(name),
        }
        for name, footprint in answer.strategies.items()
    }
    document = {
        **asdict(answer.question),
        "expert_parallel_size": answer.expert_parallel_size,
        "optimizer": "Adam",
        "parameters": answer.parameters,
        "trainable_parameters": answer.trainable_parameters,
        "strategies": strategies,
        "gathered_bytes": answer.gathered_bytes,
        "fastest_that_fits": answer.fastest_that_fits,
        "notes": _notes(answer),
    }
    return json.dumps(document, indent=2)


def _heading(answer: Answer) -> str:
    question = answer.question
    name = f"{question.model}: " if question.model else ""
    training = f" ({answer.trainable_parameters:,} train)" if answer.trainable_parameters < answer.parameters else ""
    devices = "one device" if question.devices == 1 else f"{question.devices:,} devices"
    masters = " with master weights" if answer.has_masters else ""
    batches = f", {question.accumulate} micro-batches per step" if question.accumulate > 1 else ""
    return f"{name}{answer.parameters:,} parameters{training} on {devices}, {question.precision}{masters}{batches}"


def _table(answer: Answer) -> str:
    has_limit = answer.question.memory is not None
    has_hosts = answer.question.shard_size is not None
    titles = ["parameters", "gradients", "optimizer", "total", "sent per step", *["to other hosts"] * has_hosts]
    has_offload = answer.question.offload
    rows = [["per rank", *titles, *["offloaded", "on the device"] * has_offload, "state fits" if has_limit else ""]]
    for name, each in answer.strategies.items():
        sizes = each.parameters, each.gradients, each.optimizer_state, each.total, each.traffic, each.link_traffic
        cells = [format_bytes(size) if size is not None else "" for size in sizes[: len(titles)]]
        cells += [format_bytes(each.offloaded), format_bytes(each.on_device)] * has_offload
        rows.append([name, *cells, {True: "yes", False: "no", None: ""}[answer.fits(name)]])
    return format_table(rows)


def _verdict(answer: Answer) -> str:
    memory = answer.question.memory
    fastest = answer.fastest_that_fits
    if memory is None:
        return "Pass --memory, such as --memory 80GB, to see the fastest strategy whose model state fits."
    if fastest is None:
        return f"No model state fits in {format_bytes(memory)}. Use more devices, or try --offload and --lora-rank."
    spare = format_bytes(memory - (answer.strategies[fastest].on_device or 0))
    return (
        f"The fastest (least traffic) whose model state fits in {format_bytes(memory)} is {fastest}. "
        f"That leaves {spare} for activations."
    )


def _notes(answer: Answer) -> list[str]:
    size = "" if answer.gathered_bytes is None else f" (up to {format_bytes(answer.gathered_bytes)})"
    notes = [
        f"The optimizer is assumed to be {'8-bit ' if answer.question.optimizer_bits else ''}Adam or AdamW.",
        f"Activations are not counted, nor are the two units that zero3 holds gathered{size}.",
        "`activation_checkpointing`, `offload_activations` and `chunked_loss` make the activations smaller.",
        "zero1 is shown with whole gradients, its upper figure. It sends half as much again if your code reads them.",
    ]
    notes += _layout_notes(answer)
    if answer.has_masters:
        notes.append("Masters count as optimizer state. The ddp row has them too, though DDP itself keeps none.")
    elif answer.question.master_weights:
        notes.append("--master-weights changes nothing here, since no 16-bit weights train.")
    return notes


def _layout_notes(answer: Answer) -> Iterator[str]:
    question = answer.question
    if question.tensor_parallel_size > 1:
        yield f"The zero and moe_ep rows split layers over {question.tensor_parallel_size} ranks."
    if answer.expert_parallel_size > 1:
        yield f"moe_ep spreads the experts over {answer.expert_parallel_size} ranks."
    if question.tensor_parallel_size > 1 or answer.expert_parallel_size > 1:
        yield "Split layers also send activations, which grow with the batch and are not counted."
    if (size := question.context_parallel_size) > 1:
        batches = question.devices // (size * question.tensor_parallel_size)
        yield (
            f"Context parallelism leaves a rank 1/{size} of the blocks' activations, and the same model state. The "
            f"devices take {batches} batch{'es' * (batches > 1)} at a time, and attention's traffic is not counted."
        )
    if question.offload:
        yield "What is offloaded needs that much of the host's memory, or of a disk, for each of the host's ranks."
    if "zero3" not in answer.strategies:
        yield "Stage 3 takes --compression only together with --shard-size."
    if question.compression or question.bagua:
        yield "Compression and Bagua's algorithms, except gradient_allreduce, change the result."
    if question.bagua:
        yield "Bagua's rows count each rank as a host, and weights in transit as parameters; async sends per average."
