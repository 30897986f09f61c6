"""Every private Lightning API that the strategies rely on."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

from lightning_zero.strategies._private_trainer import STRATEGY, replaced

SAVE_BARRIER = "Trainer.save_checkpoint"  # the name of the barrier that follows a save


def trainer_of(module: Any) -> Any:
    """The module's Trainer, or None where `module.trainer` would raise."""
    return getattr(module, "_trainer", None)


def backend_of(strategy: Any) -> str:
    return strategy._get_process_group_backend()


def set_start_method(strategy: Any, start_method: str) -> None:
    STRATEGY.attribute(strategy, "_start_method", strategy._trainer_package)
    strategy._start_method = start_method


def real_optimizer(optimizer: Any) -> Any:
    """What is behind a `LightningOptimizer`."""
    is_proxy = any(cls.__name__ == "LightningOptimizer" for cls in type(optimizer).__mro__)
    return optimizer.optimizer if is_proxy else optimizer


def is_placeholder(optimizer: Any) -> bool:
    """Whether this is what Lightning makes when `configure_optimizers` returns None."""
    return type(optimizer).__name__ == "_MockOptimizer"


def staying_on_its_device(module: Any) -> AbstractContextManager[None]:
    """`Strategy.teardown` ends with `module.cpu()`, which a module that stays sharded cannot do."""
    return replaced(module, "cpu", lambda: module)


@contextmanager
def any_launcher_in_notebooks() -> Iterator[None]:
    """In a notebook a Trainer refuses all launchers but fork, even if it will launch nothing."""
    with ExitStack() as patches:
        for package in ("pytorch_lightning", "lightning.pytorch"):
            if connector := sys.modules.get(f"{package}.trainer.connectors.accelerator_connector"):
                STRATEGY.resolve(f"{connector.__name__}:_IS_INTERACTIVE")
                patches.enter_context(mock.patch.object(connector, "_IS_INTERACTIVE", False))
        yield
