"""The strategies for `pytorch_lightning.Trainer`."""

from pytorch_lightning import Callback
from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lightning_zero.strategies.bagua import BaguaHooks
from lightning_zero.strategies.bagua_steps import AverageFirst
from lightning_zero.strategies.moe import MoEHooks
from lightning_zero.strategies.stage3 import MeetAfterEvaluation
from lightning_zero.strategies.zero import ZeroHooks


class _MeetAfterEvaluation(MeetAfterEvaluation, Callback):
    pass


class ZeroStrategy(ZeroHooks, DDPStrategy):
    """ZeRO for `pytorch_lightning.Trainer`: DDP's weights and checkpoints, in less memory."""

    _misconfiguration = MisconfigurationException
    _callback_class = _MeetAfterEvaluation
    _trainer_package = "pytorch_lightning"


class MoEStrategy(MoEHooks, ZeroStrategy):
    """Expert parallelism with ZeRO for `pytorch_lightning.Trainer`: DDP's weights and checkpoints."""


class _AverageFirst(AverageFirst, Callback):
    pass


class BaguaStrategy(BaguaHooks, DDPStrategy):
    """Bagua's algorithms for slow networks, for `pytorch_lightning.Trainer`."""

    _misconfiguration = MisconfigurationException
    _callback_class = _AverageFirst
    _trainer_package = "pytorch_lightning"


BaguaStrategy.register_strategies(StrategyRegistry)
MoEStrategy.register_strategies(StrategyRegistry)
ZeroStrategy.register_strategies(StrategyRegistry)
