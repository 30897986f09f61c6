"""The lines that rank 0 logs at the start of `fit`."""

from __future__ import annotations

from lightning_zero.core.engine import Engine


def describe(engine: Engine, reader: str | None, accumulation: int) -> list[str]:
    """`reader` names the user code that can see gradients."""
    stage, size = engine.settings.stage, engine.channel.size
    if size == 1:
        return [f"ZeRO stage {stage} on one rank: there is nothing to shard."]
    optimizers = ", ".join(
        f"{type(optimizer).__name__} {'is not sharded' if kind == 'global' else f'is sharded ({kind})'}"
        for optimizer, kind in engine.optimizers.items()
    )
    lines = [f"ZeRO stage {stage} on {size} ranks: {optimizers or 'there is no optimizer'}."]
    if engine.plan.access.whole and engine.settings.full_gradients:
        lines.append("Every rank keeps whole gradients, since `full_gradients=True`.")
    elif engine.plan.access.whole:
        lines.append(
            f"Every rank keeps whole gradients, since {reader} can see them. If their norms are enough, "
            "`full_gradients=False` saves memory and a third of the traffic."
        )
    if engine.reduces_every_backward and accumulation > 1:
        lines.append(
            f"Stage {stage} reduces each of the {accumulation} micro-batches, which sends {(accumulation + 1) / 2:g} "
            'times DDP\'s bytes. "zero1" reduces once per step, and holds whole gradients until then.'
        )
    return lines
