"""The summary of memory and traffic that rank 0 logs at the start of `fit`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from lightning_zero.core.engine import Engine
from lightning_zero.core.footprint import (
    Footprint,
    ModelState,
    RunConfig,
    ddp_footprint,
    format_bytes,
    parameter_bytes,
    sharded_footprint,
    state_tensors_of,
)
from lightning_zero.core.settings import HOST


@dataclass(frozen=True)
class Memory:
    """Model state and traffic per rank, under this strategy and under DDP."""

    sharded: Footprint
    ddp: Footprint


def memory_of(engine: Engine, accumulation: int) -> Memory:
    """Compute the figures while the engine has its optimizers. It does not communicate, so one rank may call it."""
    settings = engine.settings
    plan = engine.plan
    size = engine.comm.size
    module = engine.module()
    assert module is not None
    own, others = parameter_bytes(module)
    model = ModelState(plan.layout, own, _state_tensors(engine), settings.master_weights, others)
    config = RunConfig.of(settings, size, accumulation, plan.access.full)
    return Memory(sharded_footprint(model, config), ddp_footprint(model, size))


def describe(engine: Engine, reader: str | None, accumulation: int) -> list[str]:
    """Return the lines to log. `reader` names the user code that can see gradients, if there is any."""
    stage = engine.settings.stage
    size = engine.comm.size
    if size == 1:
        lines = [f"ZeRO stage {stage} on one rank: there is nothing to shard."]
        return lines + _memory_lines(engine, memory_of(engine, accumulation)) if engine.offload.is_active else lines
    optimizers = ", ".join(
        f"{type(optimizer).__name__} {'is not sharded' if kind == 'global' else f'is sharded ({kind})'}"
        for optimizer, kind in engine.optimizers.items()
    )
    lines = [f"ZeRO stage {stage} on {size} ranks: {optimizers or 'there is no optimizer'}."]
    if engine.plan.access.full and engine.settings.full_gradients:
        lines.append("Every rank keeps whole gradients, since `full_gradients=True`.")
    elif engine.plan.access.full:
        lines.append(
            f"Every rank keeps whole gradients, since {reader or 'code on another rank'} can see them. "
            "If their norms are enough, "
            "`full_gradients=False` saves memory and a third of the traffic."
        )
    memory = memory_of(engine, accumulation)
    if engine.settings.shard_size is not None or engine.settings.compression is not None:
        lines.append(_network_line(engine, memory))
    if engine.reduces_every_backward and accumulation > 1 and not memory.sharded.link_traffic:
        factor = memory.sharded.traffic / max(memory.ddp.traffic, 1)
        lines.append(
            f"Stage {stage} reduces each of the {accumulation} micro-batches, which sends {round(factor, 1):g} "
            'times DDP\'s bytes. "zero1" reduces once per step, and holds whole gradients until then.'
        )
    return lines + _memory_lines(engine, memory)


def _network_line(engine: Engine, memory: Memory) -> str:
    shard_size = engine.settings.shard_size
    compression = engine.settings.compression
    ours = memory.sharded
    sent = f"Per step a rank sends {format_bytes(ours.traffic)} (DDP: {format_bytes(memory.ddp.traffic)})"
    if shard_size is None:
        return f"Gradients and weight updates travel as {compression}, which changes the result. {sent}."
    if shard_size == engine.comm.size:
        unused = ", so nothing is compressed" if compression else ""
        return f"With `shard_size={shard_size}` all ranks count as one host{unused}."
    form = f", as {compression}, which changes the result" if compression else ""
    return (
        f"Each of {engine.comm.size // shard_size} hosts shards over its {shard_size} ranks. {sent}, "
        f"of which {format_bytes(ours.link_traffic)} go to other hosts{form}."
    )


def _memory_lines(engine: Engine, memory: Memory) -> list[str]:
    ours = memory.sharded
    ddp = memory.ddp
    rows = [
        ("parameters", ours.parameters, ddp.parameters),
        ("gradients", ours.gradients, ddp.gradients),
        ("optimizer state", ours.optimizer_state, ddp.optimizer_state),
    ]
    masters = " (both with master weights)" if engine.settings.master_weights else ""
    lines = [f"Per rank, without activations, beside DDP{masters}:"]
    lines += [
        f"  {name:<16}{format_bytes(own):>9}   DDP: {format_bytes(full):>8}"
        for name, own, full in rows
        if own is not None
    ]
    if engine.offload.is_active:
        lines += _offload_lines(engine, ours)
    if unknown := [type(each).__name__ for each in engine.optimizers if state_tensors_of(each) is None]:
        lines.append(f"  The size of the state of {' and '.join(unknown)} is unknown.")
    return lines


def _offload_lines(engine: Engine, ours: Footprint) -> list[str]:
    settings = engine.settings
    places = {
        "Gradient shards and optimizer state": settings.offload_optimizer,
        "Parameter shards": settings.offload_parameters,
    }
    lines = [
        f"  {what} are offloaded to {'the host' if place == HOST else place}."
        for what, place in places.items()
        if place
    ]
    if ours.on_device is not None:
        lines.append(
            f"  That moves {format_bytes(ours.offloaded)}, and leaves {format_bytes(ours.on_device)} on the device."
        )
    if HOST in places.values() and engine.comm.device.type == "cpu":
        lines.append("  On the CPU, offload to the host saves nothing. Name a folder on a disk instead.")
    return lines


def _state_tensors(engine: Engine) -> dict[int, int] | None:
    by_id: Counter[int] = Counter()
    for optimizer in engine.optimizers:
        if (tensors := state_tensors_of(optimizer)) is None:
            return None
        by_id.update(tensors)
    return {
        entry.key: by_id[id(parameter)]
        for grad_bucket in engine.plan.buckets
        for entry, parameter in zip(grad_bucket.bucket.entries, grad_bucket.parameters, strict=True)
    }
