"""The strategies for `pytorch_lightning.Trainer`."""

from pytorch_lightning import Callback
from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lightning_zero.strategies.stage3 import MeetAfterEvaluation
from lightning_zero.strategies.zero import ZeroHooks


class _MeetAfterEvaluation(MeetAfterEvaluation, Callback):
    pass


class ZeroStrategy(ZeroHooks, DDPStrategy):
    """ZeRO for `pytorch_lightning.Trainer`: DDP's weights and checkpoints, in less memory."""

    _misconfiguration = MisconfigurationException
    _callback_class = _MeetAfterEvaluation
    _trainer_package = "pytorch_lightning"


ZeroStrategy.register_strategies(StrategyRegistry)
