"""Shares a model's experts out among the ranks."""

from lightning_zero.core.parts.splitting import Splitting
from lightning_zero.errors import SetupError


def split_experts(splitting: Splitting) -> None:
    raise SetupError("The model has no experts that can be spread.")
