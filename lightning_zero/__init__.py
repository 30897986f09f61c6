"""ZeRO strategies for PyTorch Lightning. Importing the package registers their names."""

import contextlib as _contextlib
import importlib as _importlib

from lightning_zero import _moved, moe
from lightning_zero._version import __version__
from lightning_zero.algorithms.qadam import QAdamOptimizer
from lightning_zero.api import full_state_dict, gathered, no_sync, parallelize, shard
from lightning_zero.comm.mesh import Topology
from lightning_zero.core.params import meta_loading as _meta_loading
from lightning_zero.core.placement import placement
from lightning_zero.strategies.for_pytorch_lightning import AutoStrategy, BaguaStrategy, MoEStrategy, ZeroStrategy

__all__ = [
    "AutoStrategy",
    "BaguaStrategy",
    "MoEStrategy",
    "QAdamOptimizer",
    "Topology",
    "ZeroStrategy",
    "__version__",
    "full_state_dict",
    "gathered",
    "moe",
    "no_sync",
    "parallelize",
    "placement",
    "shard",
]

_importlib.import_module("lightning_zero.fabric")
_moved.register_old_modules()
_meta_loading.remember_loads_into_meta()

with _contextlib.suppress(ImportError):  # the `lightning` package is optional
    _importlib.import_module("lightning_zero.pytorch")
