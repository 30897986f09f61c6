"""The words of a plan, which are those of Hugging Face's plans."""

from __future__ import annotations

import re
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from lightning_zero.errors import SetupError


class Kind(StrEnum):
    COLWISE = "colwise"
    ROWWISE = "rowwise"
    GATHER_OUTPUT = "colwise_gather_output"
    SPLIT_INPUT = "rowwise_split_input"
    VOCABULARY = "embedding_rowwise"
    SUMMED = "replicated_with_grad_allreduce"


class Style(NamedTuple):
    kind: Kind
    shares: tuple[int, ...] = (1,)  # the relative widths of fused projections, each of which is split

    def __str__(self) -> str:
        return self.kind if len(self.shares) == 1 else f"packed_colwise:{','.join(map(str, self.shares))}"

    @property
    def splits_outputs(self) -> bool:
        return self.kind in (Kind.COLWISE, Kind.GATHER_OUTPUT)


_OTHER_NAMES = {"colwise_rep": Kind.GATHER_OUTPUT, "rowwise_rep": Kind.SPLIT_INPUT}  # in transformers 4
_PACKED = re.compile(r"packed_colwise(?::([1-9]\d*(?:,[1-9]\d*)*))?")


def parse_style(text: str, where: str) -> Style:
    if packed := _PACKED.fullmatch(text):
        numbers = tuple(map(int, (packed[1] or "2").split(",")))
        return Style(Kind.COLWISE, numbers if len(numbers) > 1 else (1,) * numbers[0])
    try:
        return Style(_OTHER_NAMES.get(text) or Kind(text))
    except ValueError:
        raise SetupError(
            f"{where} has the unknown style {text!r}. `tensor_parallel_plan` takes {', '.join(Kind)}, and for fused "
            "projections packed_colwise:3 (three equal ones) or packed_colwise:4,1,1 (of those widths)."
        ) from None


def check_plan(plan: object, name: str = "tensor_parallel_plan") -> None:
    """What can be checked without the model."""
    if plan is None:
        return
    if not (isinstance(plan, Mapping) and plan and all(isinstance(x, str) for rule in plan.items() for x in rule)):
        raise SetupError(
            f'`{name}` must map module names to styles, as in {{"blocks.*.up": "colwise", "blocks.*.down": '
            f'"rowwise"}}, not {plan!r}.'
        )
    for pattern, style in plan.items():
        parse_style(style, f"`{pattern}` in `{name}`")
