"""The strategies for `lightning.pytorch.Trainer`."""

from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_zero.strategies.stage3 import MeetAfterEvaluation
from lightning_zero.strategies.zero import ZeroHooks

__all__ = ["ZeroStrategy"]


class _MeetAfterEvaluation(MeetAfterEvaluation, Callback):
    pass


class ZeroStrategy(ZeroHooks, DDPStrategy):  # type: ignore[misc]
    """ZeRO for `lightning.pytorch.Trainer`: DDP's weights and checkpoints, in less memory."""

    _misconfiguration = MisconfigurationException
    _callback_class = _MeetAfterEvaluation
    _trainer_package = "lightning.pytorch"


ZeroStrategy.register_strategies(StrategyRegistry)
