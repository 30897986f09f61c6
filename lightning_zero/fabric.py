"""The strategies for Fabric. Each class serves both `lightning.fabric.Fabric` and `lightning_fabric.Fabric`."""

import contextlib
from typing import Any, NoReturn

from lightning_fabric.strategies import STRATEGY_REGISTRY

from lightning_zero.errors import SetupError
from lightning_zero.strategies.arguments import register_with_aliases
from lightning_zero.strategies.fabric.strategy import FabricMoEBase, FabricZeroBase

__all__ = ["MoEStrategy", "ZeroStrategy"]


class ZeroStrategy(FabricZeroBase):
    """ZeRO for Fabric: DDP's weights and checkpoints, in less memory."""


class MoEStrategy(FabricMoEBase, ZeroStrategy):
    """Expert parallelism with ZeRO for Fabric: DDP's weights and checkpoints."""


def _refuse_auto(start_method: str = "popen") -> NoReturn:
    raise SetupError(
        '"zero_auto" needs a batch before it sets the model up, and Fabric has none then. Run `python -m '
        'lightning_zero plan` to see what fits, and pass that strategy, such as "zero2".'
    )


def _register(registry: Any) -> None:
    MoEStrategy.register_strategies(registry)
    ZeroStrategy.register_strategies(registry)
    register_with_aliases(registry, "zero_auto", _refuse_auto, "For the Trainer only")


_register(STRATEGY_REGISTRY)

with contextlib.suppress(ImportError):  # the `lightning` package is optional
    from lightning.fabric import strategies as _unified

    # The two namespaces have the same code, and Fabric asks only whether a strategy is an instance of its own class.
    _unified.DDPStrategy.register(FabricZeroBase)
    _register(_unified.STRATEGY_REGISTRY)
