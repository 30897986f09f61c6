"""Test distributed Lightning code on one machine, without GPUs. See ``docs/testing.md``."""

from pytorch_lightning.demos.boring_classes import BoringModel

from lightning_zero.testing._mock_backend import mock_backend
from lightning_zero.testing._run_if import RunIf
from lightning_zero.testing._same_as_ddp import assert_same_as_ddp
from lightning_zero.testing._spawn import spawn

__all__ = ["BoringModel", "RunIf", "assert_same_as_ddp", "mock_backend", "spawn"]
