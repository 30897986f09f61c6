"""The strategies for `lightning.pytorch.Trainer`."""

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_zero.core.params.meta_loading import load_remembered
from lightning_zero.strategies._private_lightning import before_moving
from lightning_zero.strategies.auto import AutoBase
from lightning_zero.strategies.bagua import AverageFirst, BaguaBase
from lightning_zero.strategies.moe import MoEBase
from lightning_zero.strategies.zero import BarrierAfterEvaluation, ZeroBase

__all__ = ["AutoStrategy", "BaguaStrategy", "MoEStrategy", "ZeroStrategy"]


class _BarrierAfterEvaluation(BarrierAfterEvaluation, Callback):
    pass


class ZeroStrategy(ZeroBase, DDPStrategy):  # type: ignore[misc]
    """ZeRO for `lightning.pytorch.Trainer`: DDP's weights and checkpoints, in less memory."""

    _misconfiguration = MisconfigurationException
    _callback_class = _BarrierAfterEvaluation
    _trainer_package = "lightning.pytorch"


class MoEStrategy(MoEBase, ZeroStrategy):  # type: ignore[misc]
    """Expert parallelism with ZeRO for `lightning.pytorch.Trainer`: DDP's weights and checkpoints."""


class AutoStrategy(AutoBase, ZeroStrategy):  # type: ignore[misc]
    """The fastest ZeRO layout that fits, for `lightning.pytorch.Trainer`: DDP's weights and checkpoints."""


class _AverageFirst(AverageFirst, Callback):
    pass


class BaguaStrategy(BaguaBase, DDPStrategy):  # type: ignore[misc]
    """Bagua's algorithms for slow networks, for `lightning.pytorch.Trainer`."""

    _misconfiguration = MisconfigurationException
    _callback_class = _AverageFirst
    _trainer_package = "lightning.pytorch"


before_moving(LightningModule, load_remembered)
AutoStrategy.register_strategies(StrategyRegistry)
BaguaStrategy.register_strategies(StrategyRegistry)
MoEStrategy.register_strategies(StrategyRegistry)
ZeroStrategy.register_strategies(StrategyRegistry)
