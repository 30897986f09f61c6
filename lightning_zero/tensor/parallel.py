"""Splits a model's layers over the ranks that share a batch."""

from collections.abc import Mapping

from lightning_zero.core.parts.splitting import Splitting
from lightning_zero.errors import SetupError


def split_layers(splitting: Splitting, plan: Mapping[str, str] | None) -> None:
    raise SetupError("The model has no tensor-parallel plan.")
