"""The strategies for `pytorch_lightning.Trainer`."""

from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lightning_zero.core.params.meta_loading import load_remembered
from lightning_zero.strategies._private_lightning import before_moving
from lightning_zero.strategies.auto import AutoBase
from lightning_zero.strategies.bagua import AverageFirst, BaguaBase
from lightning_zero.strategies.moe import MoEBase
from lightning_zero.strategies.zero import BarrierAfterEvaluation, ZeroBase


class _BarrierAfterEvaluation(BarrierAfterEvaluation, Callback):
    pass


class ZeroStrategy(ZeroBase, DDPStrategy):
    """ZeRO for `pytorch_lightning.Trainer`: DDP's weights and checkpoints, in less memory."""

    _misconfiguration = MisconfigurationException
    _callback_class = _BarrierAfterEvaluation
    _trainer_package = "pytorch_lightning"


class MoEStrategy(MoEBase, ZeroStrategy):
    """Expert parallelism with ZeRO for `pytorch_lightning.Trainer`: DDP's weights and checkpoints."""


class AutoStrategy(AutoBase, ZeroStrategy):
    """The fastest ZeRO layout that fits, for `pytorch_lightning.Trainer`: DDP's weights and checkpoints."""


class _AverageFirst(AverageFirst, Callback):
    pass


class BaguaStrategy(BaguaBase, DDPStrategy):
    """Bagua's algorithms for slow networks, for `pytorch_lightning.Trainer`."""

    _misconfiguration = MisconfigurationException
    _callback_class = _AverageFirst
    _trainer_package = "pytorch_lightning"


before_moving(LightningModule, load_remembered)
AutoStrategy.register_strategies(StrategyRegistry)
BaguaStrategy.register_strategies(StrategyRegistry)
MoEStrategy.register_strategies(StrategyRegistry)
ZeroStrategy.register_strategies(StrategyRegistry)
