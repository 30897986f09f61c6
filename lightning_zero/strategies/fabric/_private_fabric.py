"""Every private API of Fabric that the strategies rely on, and what depends on which of its namespaces is in use."""

from __future__ import annotations

import importlib
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning_fabric.strategies import DDPStrategy

from lightning_zero.comm.support import check_device, check_distributed
from lightning_zero.strategies._private_lightning import STRATEGY

_STRATEGY_NAMES = (
    "_backward_sync_control",
    "_configure_launcher",
    "_get_process_group_backend",
    "_start_method",
    "_timeout",
)


class _BackwardSyncControl:
    """Serves `fabric.no_backward_sync`. DDP's own refuses any other wrapper."""

    def no_backward_sync(self, module: Any, enabled: bool) -> AbstractContextManager[None]:
        return module.no_sync() if enabled else nullcontext()


class EitherNamespace(DDPStrategy):
    """The `DDPStrategy` of `lightning_fabric`, which also works in `lightning.fabric`."""

    _trainer_package = "lightning_fabric"  # where `_private_lightning` finds this strategy's private names

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        for name in _STRATEGY_NAMES:
            STRATEGY.attribute(self, name, self._trainer_package)
        self._backward_sync_control = _BackwardSyncControl()  # type: ignore[assignment]

    def _configure_launcher(self) -> None:
        """Fabric's constructor calls this once it has chosen the devices, so a refusal comes early."""
        check_distributed()
        for device in self.parallel_devices or ():
            check_device(getattr(device, "type", ""))
        # A launcher recognizes only the accelerators of its own namespace.
        ddp_strategy_of(self.accelerator)._configure_launcher(self)


def ddp_strategy_of(accelerator: Any) -> Any:
    """Return the `DDPStrategy` of the namespace in use. Fabric takes only an accelerator of its own namespace."""
    is_unified = any(cls.__module__.startswith("lightning.") for cls in type(accelerator).__mro__)
    return importlib.import_module(f"lightning{'.' if is_unified else '_'}fabric.strategies").DDPStrategy
