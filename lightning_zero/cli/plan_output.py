"""Formats the result of `plan` as a table or as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict

from lightning_zero.cli.command import format_table
from lightning_zero.cli.plan_estimate import Answer
from lightning_zero.core.footprint import format_bytes
from lightning_zero.planning.budget import GPU_RESERVE, MARGIN
from lightning_zero.planning.layouts import advice

_YES_OR_NO = {True: "yes", False: "no", None: ""}


def as_text(answer: Answer) -> str:
    table, verdict = (_peak_table, _peak_verdict) if answer.layouts else (_state_table, _state_verdict)
    return "\n\n".join([_heading(answer), table(answer), verdict(answer), "\n".join(_notes(answer))])


def as_json(answer: Answer) -> str:
    layouts = {
        each.name: {
            "strategy": each.strategy,
            **each.peak._asdict(),
            "peak": each.peak.total,
            "needed": each.needed,
            "fits": answer.fits(each),
        }
        for each in answer.layouts
    }
    strategies = {
        name: {
            **asdict(footprint),
            "total": footprint.total,
            "on_device": footprint.on_device,
            "fits": layouts[name]["fits"] if name in layouts else answer.state_fits(name),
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
        "layouts": layouts,
        "margin": MARGIN,
        "ranking": [each.name for each in answer.ranking],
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
    heading = f"{name}{answer.parameters:,} parameters{training} on {devices}, {question.precision}{masters}{batches}"
    if question.micro_batch is None:
        return heading
    tokens = f" of {question.sequence_length:,} tokens" if question.sequence_length else ""
    kind = "a CPU" if question.accelerator == "cpu" else "a GPU"
    samples = f"{question.micro_batch:,} sample{'s' * (question.micro_batch > 1)}"
    return f"{heading}\nA micro-batch on {kind} has {samples}{tokens}."


def _peak_table(answer: Answer) -> str:
    """A layout with offload appears only if it is smaller than all faster ones."""
    titles = ["state", "activations", "buffers", "peak", "sent", "offloaded"]
    rows = [["per rank, fastest first", *titles, "rank" if answer.question.memory else ""]]
    shown = [
        layout
        for place, layout in enumerate(answer.layouts)
        if not layout.peak.offloaded or all(layout.peak.total < each.peak.total for each in answer.layouts[1:place])
    ]
    ranks = {layout.name: str(rank) for rank, layout in enumerate(filter(answer.fits, shown[1:]), 1)}
    for layout in shown:
        peak = layout.peak
        cells = map(format_bytes, (peak.model_state, peak.activations, peak.buffers, peak.total, peak.traffic))
        verdict = {True: "fits", False: "too large", None: ""}[answer.fits(layout)]
        offloaded = format_bytes(peak.offloaded) if peak.offloaded else ""
        rows.append([layout.name, *cells, offloaded, ranks.get(layout.name, verdict)])
    return format_table(rows)


def _peak_verdict(answer: Answer) -> str:
    memory = answer.question.memory
    if memory is None:
        return "Pass --memory, such as --memory 80GB, to rank the layouts that fit."
    if not answer.ranking:
        least = min(answer.layouts[1:], key=lambda layout: layout.peak.total)
        assert least.needed is not None
        return (
            f"Nothing fits in {format_bytes(memory)}. The smallest is {least.name}, which needs "
            f"{format_bytes(least.needed)}: {format_bytes(least.needed - memory)} too much.\n{advice(least.peak)}"
        )
    best = answer.ranking[0]
    cls, is_call, _ = best.strategy.partition("(")
    imports = f"from lightning_zero import {cls}" if is_call else "import lightning_zero"
    arguments = [f"strategy={best.strategy}"]
    if answer.question.precision != "32-true":
        arguments.append(f'precision="{answer.question.precision}"')
    if answer.question.accumulate > 1:
        arguments.append(f"accumulate_grad_batches={answer.question.accumulate}")
    return (
        f"The fastest that fits in {format_bytes(memory)} is {best.name}. With the margin it needs "
        f"{format_bytes(best.needed)}:\n\n    {imports}\n    trainer = Trainer({', '.join(arguments)})"
    )


def _state_table(answer: Answer) -> str:
    has_limit = answer.question.memory is not None
    has_hosts = answer.question.shard_size is not None
    titles = ["parameters", "gradients", "optimizer", "total", "sent per step", *["to other hosts"] * has_hosts]
    has_offload = answer.question.offload
    rows = [["per rank", *titles, *["offloaded", "on the device"] * has_offload, "state fits" if has_limit else ""]]
    for name, each in answer.strategies.items():
        sizes = each.parameters, each.gradients, each.optimizer_state, each.total, each.traffic, each.link_traffic
        cells = [format_bytes(size) if size is not None else "" for size in sizes[: len(titles)]]
        cells += [format_bytes(each.offloaded), format_bytes(each.on_device)] * has_offload
        rows.append([name, *cells, _YES_OR_NO[answer.state_fits(name)]])
    return format_table(rows)


def _state_verdict(answer: Answer) -> str:
    memory = answer.question.memory
    fastest = answer.fastest_that_fits
    if memory is None:
        return "Pass --memory, such as --memory 80GB, to see the fastest strategy whose model state fits."
    if fastest is None:
        return f"No model state fits in {format_bytes(memory)}. Use more devices, or try --offload and --lora-rank."
    spare = format_bytes(memory - (answer.strategies[fastest].on_device or 0))
    return (
        f"The fastest (least traffic) whose model state fits in {format_bytes(memory)} is {fastest}. "
        f"That leaves {spare} for activations.\nThey may need more: pass --sequence-length to count them."
    )


def _notes(answer: Answer) -> list[str]:
    notes = [f"The optimizer is assumed to be {'8-bit ' if answer.question.optimizer_bits else ''}Adam or AdamW."]
    notes += _peak_notes(answer) if answer.layouts else _state_notes(answer)
    notes += _layout_notes(answer)
    if answer.has_masters:
        notes.append("Masters count as optimizer state. The ddp row has them too, though DDP itself keeps none.")
    elif answer.question.master_weights:
        notes.append("--master-weights changes nothing here, since no 16-bit weights train.")
    return notes


def _state_notes(answer: Answer) -> Iterator[str]:
    question = answer.question
    size = "" if answer.gathered_bytes is None else f" (up to {format_bytes(answer.gathered_bytes)})"
    yield f"Activations are not counted, nor are the two units that zero3 holds gathered{size}."
    yield "zero1 is shown with whole gradients, its upper figure. It sends half as much again if your code reads them."
    if max(question.tensor_parallel_size, question.context_parallel_size, answer.expert_parallel_size) > 1:
        yield "Split layers and sequences also send activations, which grow with the batch and are not counted."
    if question.bagua:
        yield "Bagua's rows count each rank as a host, and weights in transit as parameters; async sends per average."


def _peak_notes(answer: Answer) -> Iterator[str]:
    question = answer.question
    reserve = f", and up to {format_bytes(GPU_RESERVE)} for CUDA and NCCL" if question.accelerator != "cpu" else ""
    yield f"A layout fits if its peak does with a margin of {MARGIN:.0%}{reserve}."
    if question.model is None:
        yield "The model is assumed to have the proportions of Llama 3 8B. Name yours for its own activations."
    if question.accumulate == 1 and question.devices > 1:
        whole = format_bytes(answer.strategies["zero1"].gradients)
        yield f"zero1 also holds whole gradients, up to {whole}, if your code reads them."
    if question.bagua:
        yield "Bagua's algorithms hold at least what DDP does. Their rows appear without a batch."


def _layout_notes(answer: Answer) -> Iterator[str]:
    question = answer.question
    if question.tensor_parallel_size > 1:
        yield f"The zero and moe_ep rows split layers over {question.tensor_parallel_size} ranks."
    if answer.expert_parallel_size > 1:
        yield f"moe_ep spreads the experts over {answer.expert_parallel_size} ranks, with an even load."
    if (size := question.context_parallel_size) > 1:
        batches = question.devices // (size * question.tensor_parallel_size)
        yield (
            f"Context parallelism leaves a rank 1/{size} of the blocks' activations, and the same model state. The "
            f"devices take {batches} batch{'es' * (batches > 1)} at a time."
        )
    if question.offload or any(layout.peak.offloaded for layout in answer.layouts):
        yield "What is offloaded needs that much of the host's memory, or of a disk, for each of the host's ranks."
    if "zero3" not in answer.strategies:
        yield "Stage 3 takes --compression only together with --shard-size."
    if question.compression or question.bagua:
        yield "Compression and Bagua's algorithms, except gradient_allreduce, change the result."
