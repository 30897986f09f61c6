"""Lists the layouts that give DDP's result, fastest first, and writes each as the code that asks for it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import product
from typing import Any

from lightning_zero.core.footprint import format_bytes
from lightning_zero.core.settings import HOST, Settings
from lightning_zero.errors import SetupError
from lightning_zero.planning.peak import Peak

CHOSEN = (
    "stage",
    "activation_checkpointing",
    "chunked_loss",
    "offload_optimizer",
    "offload_parameters",
    "offload_activations",
)


def layouts(
    base: Settings, stages: Sequence[int], places: Sequence[str], given: Collection[str] = ()
) -> list[Settings]:
    """Return the variations of `base`, by the order of their cost in time.

    Sharding more costs least, since its traffic overlaps with the computation. Checkpointing repeats a forward pass,
    and offload is as slow as the link to the host. The chunked loss is nearly free.

    Args:
        stages: Those to try, in order.
        places: Where state may be offloaded to, in order.
        given: The names of the settings that the user has fixed.
    """
    found = []
    for choice in _choices(stages, places):
        with suppress(SetupError):  # such as `units` below stage 3
            found.append(replace(base, **{name: value for name, value in choice.items() if name not in given}))
    return list(dict.fromkeys(found))


def _choices(stages: Sequence[int], places: Sequence[str]) -> Iterator[dict[str, Any]]:
    both = False, True
    for checkpoints, stage, chunks in product(both, stages, both):
        yield dict(zip(CHOSEN, (stage, checkpoints, chunks, None, None, False), strict=True))
    for place, stage in product(places, (2, 3)):
        options = [(False, False, False), (False, True, False), (True, False, False), (True, True, False)]
        if stage == 3 and HOST in places:
            options += [(True, False, True), (True, True, True)]
        for checkpoints, chunks, activations in options:
            values = stage, checkpoints, chunks, place, place if stage == 3 else None, activations
            yield dict(zip(CHOSEN, values, strict=True))


def for_activations(settings: Settings) -> Settings:
    """Keep only the settings that a trace depends on."""
    names = "activation_checkpointing", "chunked_loss", "offload_activations"
    return Settings(**{name: getattr(settings, name) for name in names})


def name_of(settings: Settings, family: str = "zero{}") -> str:
    """Such as "zero3_offload + checkpointing"."""
    offloads = settings.offload_optimizer or settings.offload_parameters
    offload = ("_offload" if family.startswith("zero") else ", offload") if offloads else ""
    options = {
        "checkpointing": settings.activation_checkpointing,
        "chunked loss": settings.chunked_loss,
        "activation offload": settings.offload_activations,
    }
    return " + ".join([family.format(settings.stage) + offload, *filter(options.__getitem__, options)])


def code_for(settings: Settings, cls: str = "ZeroStrategy", more: Mapping[str, object] | None = None) -> str:
    """Return the Trainer's `strategy` for these settings and `more` arguments: a name if there is one, or a call."""
    defaults = Settings()
    values = {each.name: getattr(settings, each.name) for each in fields(Settings)[1:]}
    arguments = {name: value for name, value in values.items() if value != getattr(defaults, name)} | dict(more or {})
    offload = {"offload_optimizer": HOST} | ({"offload_parameters": HOST} if settings.stage == 3 else {})
    if cls == "ZeroStrategy" and (not arguments or (arguments == offload and settings.stage > 1)):
        return f'"zero{settings.stage}{"_offload" if arguments else ""}"'
    words = (f"{name}={_literal(True if value == HOST else value)}" for name, value in arguments.items())
    return f"{cls}({', '.join([str(settings.stage), *words])})"


def advice(peak: Peak) -> str:
    """Say what would make the largest part of this peak smaller."""
    if peak.activations >= peak.model_state + peak.buffers:
        return (
            f"Activations take {format_bytes(peak.activations)} of it. Use a smaller micro-batch with "
            "`accumulate_grad_batches`, 16-bit precision, or `context_parallel_size` for long sequences."
        )
    if peak.model_state >= peak.buffers:
        return (
            f"Model state takes {format_bytes(peak.model_state)} of it. Use more devices, LoRA, or an optimizer that "
            "can be sharded and offloaded, such as AdamW."
        )
    return (
        f"Gathered units and gradients in flight take {format_bytes(peak.buffers)} of it. Use 16-bit weights, smaller "
        "`units` and `bucket_size_mb`, or `tensor_parallel_size`."
    )


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return value.__name__ if isinstance(value, type) else repr(value).replace("'", '"')
