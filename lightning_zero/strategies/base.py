"""What every strategy of ours does the same way."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

from lightning_zero.comm.support import check_backend, check_device, check_distributed
from lightning_zero.core.engine import Engine
from lightning_zero.core.settings import Settings
from lightning_zero.errors import SetupError
from lightning_zero.strategies import _private_lightning

if TYPE_CHECKING:
    from pytorch_lightning.strategies import DDPStrategy
else:
    DDPStrategy = object  # each namespace puts its own behind these mixins


class StrategyBase(DDPStrategy):
    _misconfiguration: ClassVar[type[Exception]]
    _trainer_package: ClassVar[str]
    _callback_class: ClassVar[type[Any]]
    _settings: Settings
    _engine: Engine | None = None

    def __repr__(self) -> str:
        # Lightning prints this when it refuses a strategy that was made for its other namespace.
        other = "lightning_zero.pytorch" if self._trainer_package == "pytorch_lightning" else "lightning_zero"
        return (
            f"<{type(self).__name__} for {self._trainer_package}.Trainer; for the other Trainer, import from {other}>"
        )

    @property
    def _trainer(self) -> Any:
        return _private_lightning.trainer_of(self.lightning_module)

    def _may_split(self) -> bool:
        """Whether layers may be split over ranks, before the model is known."""
        return False

    @property
    def _interrupted(self) -> bool:
        """If so, the other ranks may be anywhere."""
        return self._trainer is not None and self._trainer.interrupted

    @property
    def _running(self) -> bool:
        return self._trainer is not None and self._trainer.state.status == "running"

    @contextmanager
    def _setup_errors(self) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            raise self._misconfiguration(str(error)) from error

    def set_world_ranks(self) -> None:
        """The Trainer's constructor calls this once it has chosen the devices."""
        with self._setup_errors():
            check_distributed()
            for device in self.parallel_devices or ():
                check_device(getattr(device, "type", ""))
        super().set_world_ranks()

    def setup_distributed(self) -> None:
        with self._setup_errors():
            check_distributed()
            check_backend(_private_lightning.backend_of(self))
        super().setup_distributed()
