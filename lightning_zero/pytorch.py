"""The strategies for `lightning.pytorch.Trainer`."""

from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_zero.strategies.bagua import AverageFirst, BaguaBase
from lightning_zero.strategies.moe import MoEBase
from lightning_zero.strategies.zero import BarrierAfterEvaluation, ZeroBase

__all__ = ["BaguaStrategy", "MoEStrategy", "ZeroStrategy"]


class _BarrierAfterEvaluation(BarrierAfterEvaluation, Callback):
    pass


class ZeroStrategy(ZeroBase, DDPStrategy):  # type: ignore[misc]
    """ZeRO for `lightning.pytorch.Trainer`: DDP's weights and checkpoints, in less memory."""

    _misconfiguration = MisconfigurationException
    _callback_class = _BarrierAfterEvaluation
    _trainer_package = "lightning.pytorch"


class MoEStrategy(MoEBase, ZeroStrategy):  # type: ignore[misc]
    """Expert parallelism with ZeRO for `lightning.pytorch.Trainer`: DDP's weights and checkpoints."""


class _AverageFirst(AverageFirst, Callback):
    pass


class BaguaStrategy(BaguaBase, DDPStrategy):  # type: ignore[misc]
    """Bagua's algorithms for slow networks, for `lightning.pytorch.Trainer`."""

    _misconfiguration = MisconfigurationException
    _callback_class = _AverageFirst
    _trainer_package = "lightning.pytorch"


BaguaStrategy.register_strategies(StrategyRegistry)
MoEStrategy.register_strategies(StrategyRegistry)
ZeroStrategy.register_strategies(StrategyRegistry)
