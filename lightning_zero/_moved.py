"""Aliases for the module paths that pickles from earlier releases name, so that a pickled model still loads."""

import sys
from types import ModuleType

from lightning_zero.comm.mesh import Topology
from lightning_zero.core.model_parallel import _GatherHook, _SliceHook
from lightning_zero.core.params.hooks import _Inert
from lightning_zero.moe.stats import RouterStats

_MODULES: dict[str, dict[str, type]] = {
    "comm.topology": {"Topology": Topology},
    "core.parts": {},
    "core.parts.state_dict": {"_Join": _GatherHook, "_Cut": _SliceHook},
    "core.units": {},
    "core.units.hooks": {"_Inert": _Inert},
    "moe.ledger": {"Ledger": RouterStats},
}


def register_old_modules() -> None:
    for name, classes in _MODULES.items():
        module = ModuleType(f"lightning_zero.{name}")
        vars(module).update(classes, __path__=[])
        sys.modules[module.__name__] = module
