"""Test distributed Lightning code on one machine, without GPUs. See ``docs/testing.md``."""

from pytorch_lightning.demos.boring_classes import BoringModel

from lightning_zero.testing._spawn import spawn

__all__ = ["BoringModel", "spawn"]
