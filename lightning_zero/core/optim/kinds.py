"""Finds an optimizer's kind: how finely its work can be sharded without changing the result.

`KNOWN_OPTIMIZERS` is keyed by the top-level package and the name of the class that defines `step`.
"""

from __future__ import annotations

import warnings
from typing import cast

import torch.distributed as dist
from torch.optim import Optimizer

from lightning_zero import _private_torch
from lightning_zero.core.optim.optimizer import plain_class
from lightning_zero.core.settings import OptimizerKind


def classify(optimizer: Optimizer, stated: OptimizerKind | None) -> OptimizerKind:
    """Return a known optimizer's kind from the table, and the `stated` kind for any other.

    A stated "global" always wins. With neither, or with a `step` that was replaced on the instance, the optimizer stays
    unsharded.
    """
    cls = plain_class(optimizer)
    if stated == "global":
        return stated
    if "step" in vars(optimizer) and not _private_torch.is_scheduler_patch(optimizer.step):
        return _leave_unsharded(
            f"The `step` of this {cls.__name__} was replaced on the instance",
            "To shard it, override `step` in a subclass and pass `optimizer_kind`.",
        )
    definer = _definer_of_step(cls)
    known = KNOWN_OPTIMIZERS.get((definer.__module__.partition(".")[0], definer.__name__))
    if known is not None or stated is not None:
        return cast(OptimizerKind, known or stated)
    return _leave_unsharded(
        f"lightning_zero does not know the optimizer {cls.__name__}",
        'To shard it, pass `optimizer_kind="elementwise"` if it treats each element alone, or "tensorwise" if it '
        'treats each tensor alone; "global" silences this warning.',
    )


def _definer_of_step(cls: type[Optimizer]) -> type:
    """Find the class that really defines `step`.

    torch puts a wrapped copy of an inherited `step` on a subclass, unless the parent has had an instance.
    """
    own = _private_torch.without_step_hooks(cls.step)
    bases = (base for base in reversed(cls.__mro__) if "step" in vars(base))
    return next((base for base in bases if _private_torch.without_step_hooks(vars(base)["step"]) is own), cls)


def _leave_unsharded(cause: str, way_out: str) -> OptimizerKind:
    if dist.get_rank() == 0:
        warnings.warn(f"{cause}, so it runs unsharded: DDP's result, in DDP's memory. {way_out}", stacklevel=3)
    return "global"


KNOWN_OPTIMIZERS: dict[tuple[str, str], str] = {
    ("torch", "ASGD"): "elementwise",
    ("torch", "Adadelta"): "elementwise",
    ("torch", "Adagrad"): "elementwise",
    ("torch", "Adam"): "elementwise",
    ("torch", "AdamW"): "elementwise",
    ("torch", "Adamax"): "elementwise",
    ("torch", "NAdam"): "elementwise",
    ("torch", "RAdam"): "elementwise",
    ("torch", "RMSprop"): "elementwise",
    ("torch", "Rprop"): "elementwise",
    ("torch", "SGD"): "elementwise",
    ("torch", "Adafactor"): "tensorwise",
    ("torch", "Muon"): "tensorwise",
    ("torch", "LBFGS"): "global",
    ("torch", "SparseAdam"): "global",
    ("torch", "PostLocalSGDOptimizer"): "global",
    ("torch", "ZeroRedundancyOptimizer"): "global",
    ("bitsandbytes", "Optimizer8bit"): "global",  # looks up settings by the position and identity of a parameter
    ("dadaptation", "DAdaptAdaGrad"): "global",
    ("dadaptation", "DAdaptAdam"): "global",
    ("dadaptation", "DAdaptAdan"): "global",
    ("dadaptation", "DAdaptLion"): "global",
    ("dadaptation", "DAdaptSGD"): "global",
    ("deepspeed", "DeepSpeedCPUAdam"): "global",  # other methods step and roll back its state
    ("deepspeed", "FusedAdam"): "global",  # only the last parameter of a group counts the steps
    ("deepspeed", "FusedLamb"): "global",  # `step` takes lists that follow the parameters' order
    ("lightning_zero", "QAdamOptimizer"): "elementwise",
    ("lion_pytorch", "Lion"): "global",  # of three such classes, one takes a mean and one fails on an empty group
    ("prodigyopt", "Prodigy"): "global",
    ("pytorch_optimizer", "AdaBelief"): "tensorwise",  # this package's `adanorm` and `cautious` see full tensors
    ("pytorch_optimizer", "Adan"): "global",  # clips by the global norm
    ("pytorch_optimizer", "AdEMAMix"): "tensorwise",
    ("pytorch_optimizer", "Lamb"): "global",  # clips by the global norm
    ("pytorch_optimizer", "Lion"): "tensorwise",
    ("pytorch_optimizer", "Lookahead"): "global",
    ("pytorch_optimizer", "Prodigy"): "global",
    ("pytorch_optimizer", "SAM"): "global",
    ("pytorch_optimizer", "SOAP"): "tensorwise",
    ("pytorch_optimizer", "StableAdamW"): "tensorwise",
    ("schedulefree", "AdamWScheduleFree"): "elementwise",
    ("schedulefree", "RAdamScheduleFree"): "elementwise",
    ("schedulefree", "SGDScheduleFree"): "elementwise",
    ("timm", "Adafactor"): "global",  # writes the last parameter's learning rate into the group
    ("timm", "AdamP"): "tensorwise",
    ("timm", "Lamb"): "global",  # clips by the global norm
    ("timm", "Lars"): "tensorwise",
    ("timm", "Lion"): "tensorwise",  # this package's `caution` takes a mean
    ("timm", "Lookahead"): "global",
    ("timm", "RMSpropTF"): "tensorwise",
    ("timm", "SGDP"): "tensorwise",
    ("torch_optimizer", "AdaBelief"): "elementwise",
    ("torch_optimizer", "AdaBound"): "elementwise",
    ("torch_optimizer", "Adafactor"): "tensorwise",
    ("torch_optimizer", "AdamP"): "tensorwise",
    ("torch_optimizer", "DiffGrad"): "elementwise",
    ("torch_optimizer", "Lamb"): "tensorwise",
    ("torch_optimizer", "LARS"): "tensorwise",
    ("torch_optimizer", "Lookahead"): "global",
    ("torch_optimizer", "NovoGrad"): "tensorwise",
    ("torch_optimizer", "QHAdam"): "elementwise",
    ("torch_optimizer", "Yogi"): "elementwise",
    ("torchao", "_AdamBase"): "global",  # stochastic rounding draws random numbers
    ("transformers", "Adafactor"): "tensorwise",
}
