"""Finds an optimizer's kind: how finely its work can be sharded without changing the result.

`KNOWN_OPTIMIZERS` is keyed by the top-level package and the name of the class that defines `step`.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from lightning_zero import _private_torch
from lightning_zero.core.layout import Bucket
from lightning_zero.core.optim.optimizer import BITSANDBYTES, plain_class
from lightning_zero.core.settings import OptimizerKind
from lightning_zero.errors import SetupError

_UNSHARDED = "so it runs unsharded: DDP's result, in DDP's memory."
_SILENCE = '`optimizer_kind="global"` silences this warning.'


def classify(optimizer: Optimizer, stated: OptimizerKind | None) -> OptimizerKind:
    """Return a known optimizer's kind from the table, and the `stated` kind for any other.

    A stated "global" always wins. With neither, or with an `_obstacle`, the optimizer stays unsharded.
    """
    if stated == "global":
        return stated
    if obstacle := _obstacle(optimizer):
        cause, way_out = obstacle
        ignored = f'`optimizer_kind="{stated}"` is ignored. ' if stated else ""
        _warn(f"{cause}, {_UNSHARDED} {ignored}{way_out} {_SILENCE}")
        return "global"
    if kind := KNOWN_OPTIMIZERS.get(_key(optimizer), stated):
        if getattr(optimizer, "bf16_stochastic_round", False):
            _warn(
                f"{type(optimizer).__name__} rounds bfloat16 weights at random, and each rank draws the numbers for "
                "its own shards. So the loss is as good as DDP's, but the weights and later random numbers differ. "
                '`master_weights=True` needs no such rounding, and `optimizer_kind="global"` gives DDP\'s, unsharded.'
            )
        return kind
    _warn(
        f"lightning_zero does not know the optimizer {type(optimizer).__name__}, {_UNSHARDED} To shard it, pass "
        '`optimizer_kind="elementwise"` if it treats each element alone, or "tensorwise" if it treats each tensor '
        'alone; "global" silences this warning.'
    )
    return "global"


def check_shardable(optimizer: Optimizer, kind: OptimizerKind) -> None:
    """Refuse the kind that a strategy's own `classify_optimizer` gave to a wrapper."""
    if kind != "global" and (cause := _why_a_wrapper(optimizer)):
        raise SetupError(f'{cause}, so it cannot be sharded as "{kind}". Give it the kind "global".')


def check_streamable(optimizer: Optimizer, kind: OptimizerKind) -> None:
    """Refuse an optimizer that cannot step on one window of offloaded state at a time."""
    name = type(optimizer).__name__
    if getattr(optimizer, "is_paged", False):
        raise SetupError(
            f"{name} pages its state out by itself. Leave `offload_optimizer` out, or use the unpaged one."
        )
    if kind != "global":
        return
    way_out = "Use an optimizer such as AdamW"
    if obstacle := _obstacle(optimizer):
        cause = obstacle[0]
    elif _key(optimizer) in _GLOBAL_BECAUSE:
        cause = f"{name} {_GLOBAL_BECAUSE[_key(optimizer)]}"
    else:
        cause = f'The kind of {name} is unknown or "global"'
        way_out = 'Pass `optimizer_kind="elementwise"` or "tensorwise" if it treats each element or each tensor alone'
    raise SetupError(
        f"{cause}, so it needs all its state at once, and `offload_optimizer` brings in a part at a time. {way_out}, "
        'or train without `offload_optimizer`, as "zero2" and "zero3" do.'
    )


def warn_of_no_effect(
    kinds: Mapping[Optimizer, OptimizerKind], stated: OptimizerKind | None, layout: Sequence[Bucket], world_size: int
) -> None:
    """Warn once if the `stated` kind serves no optimizer, or if nothing is sharded, unless `classify` has said why."""
    if stated == "global":
        return
    free = [optimizer for optimizer in kinds if not _obstacle(optimizer)]
    known = {each: _key(each) for each in free if KNOWN_OPTIMIZERS.get(_key(each)) == kinds[each]}
    serves_another = any(kinds[each] == stated for each in free if each not in known)
    overruled = [each for each in known if stated and kinds[each] != stated and not serves_another]
    facts = [_fact(each, known[each]) for each in overruled]
    is_idle = world_size > 1 and bool(layout) and not any(bucket.is_sharded for bucket in layout)
    if overruled:
        outcome = " Nothing is sharded." if is_idle else ""
        _warn(f'`optimizer_kind="{stated}"` is ignored, since {" and ".join(facts)}.{outcome} Leave the argument out.')
    elif is_idle and kinds and all(each in known or kinds[each] != "global" for each in kinds):
        facts = [_fact(each, key) for each, key in known.items() if kinds[each] == "global"]
        if len(facts) < len(kinds):
            facts.append("the parameters are sparse, share memory, or are in no sharded optimizer")
        _warn(f"Nothing is sharded, since {' and '.join(facts)}: you get DDP's result, in DDP's memory. {_SILENCE}")


def _fact(optimizer: Optimizer, key: tuple[str, str]) -> str:
    reason = f" (it {_GLOBAL_BECAUSE[key]})" if key in _GLOBAL_BECAUSE else ""
    return f'{type(optimizer).__name__} is known to be "{KNOWN_OPTIMIZERS[key]}"{reason}'


def _warn(message: str) -> None:
    if dist.get_rank() == 0:
        warnings.warn(message, stacklevel=3)


def _obstacle(optimizer: Optimizer) -> tuple[str, str] | None:
    """What keeps this optimizer from being sharded as any kind, and the way out."""
    if "step" in vars(optimizer) and not _private_torch.is_scheduler_patch(optimizer.step):
        return (
            f"The `step` of this {type(optimizer).__name__} was replaced on the instance",
            "To shard it, override `step` in a subclass and pass `optimizer_kind`.",
        )
    if cause := _why_a_wrapper(optimizer):
        return cause, "To shard plain optimizers, pass them as a list, with no wrapper."
    return None


def _why_a_wrapper(optimizer: Optimizer) -> str | None:
    """A wrapper's groups and state are not the ones that it steps and saves, so shards cannot be swapped into them."""
    name = type(optimizer).__name__
    if _key(optimizer) in KNOWN_OPTIMIZERS and _key(optimizer) not in _GLOBAL_BECAUSE:
        return None
    attributes = [value for key, value in vars(optimizer).items() if key not in ("state", "param_groups")]
    if inner := sorted({type(each).__name__ for each in _optimizers_in(attributes) if each is not optimizer}):
        return f"{name} wraps {' and '.join(inner)}"
    return None if _is_initialized(optimizer) else f"{name} has not run `torch.optim.Optimizer.__init__`"


def _is_initialized(optimizer: Optimizer) -> bool:
    try:
        optimizer.register_load_state_dict_pre_hook(lambda *_: None).remove()
    except AttributeError:
        return False
    return {"state", "param_groups"} <= vars(optimizer).keys()


def _optimizers_in(value: Any, depth: int = 3) -> Iterator[Optimizer]:
    if isinstance(value, Optimizer):
        yield value
    elif depth and isinstance(value, dict | list | tuple | set):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _optimizers_in(each, depth - 1)


def _key(optimizer: Optimizer) -> tuple[str, str]:
    definer = _definer_of_step(plain_class(optimizer))
    return definer.__module__.partition(".")[0], definer.__name__


def _definer_of_step(cls: type[Optimizer]) -> type:
    """Find the class that really defines `step`.

    torch puts a wrapped copy of an inherited `step` on a subclass, unless the parent has had an instance.
    """
    own = _private_torch.without_step_hooks(cls.step)
    bases = (base for base in reversed(cls.__mro__) if "step" in vars(base))
    return next((base for base in bases if _private_torch.without_step_hooks(vars(base)["step"]) is own), cls)


_ADAPTS = "estimates one step size from all parameters"
_CLIPS = "can clip by the norm of all gradients"
_REEVALUATES = "runs its closure at weights of its own choice"
_WRAPS = "wraps another optimizer"

# Why each "global" optimizer is one. A reason holds for at least one of the optimizer's options.
_GLOBAL_BECAUSE: dict[tuple[str, str], str] = {
    ("torch", "LBFGS"): _REEVALUATES,
    ("torch", "SparseAdam"): "takes sparse gradients",
    ("torch", "PostLocalSGDOptimizer"): _WRAPS,
    ("torch", "ZeroRedundancyOptimizer"): _WRAPS,
    ("dadaptation", "DAdaptAdaGrad"): _ADAPTS,
    ("dadaptation", "DAdaptAdam"): _ADAPTS,
    ("dadaptation", "DAdaptAdan"): _ADAPTS,
    ("dadaptation", "DAdaptLion"): _ADAPTS,
    ("dadaptation", "DAdaptSGD"): _ADAPTS,
    ("deepspeed", "DeepSpeedCPUAdam"): "steps and rolls back its state in other methods too",
    ("deepspeed", "FusedAdam"): "counts a group's steps in its last parameter",
    ("deepspeed", "FusedLamb"): "takes lists that follow the parameters' order",
    ("lion_pytorch", "Lion"): "shares its name with a class that fails on an empty group",
    ("prodigyopt", "Prodigy"): _ADAPTS,
    ("pytorch_optimizer", "Adan"): _CLIPS,
    ("pytorch_optimizer", "Lamb"): _CLIPS,
    ("pytorch_optimizer", "Lookahead"): _WRAPS,
    ("pytorch_optimizer", "Prodigy"): _ADAPTS,
    ("pytorch_optimizer", "SAM"): _REEVALUATES,
    ("schedulefree", "AdamWScheduleFreeClosure"): _REEVALUATES,
    ("schedulefree", "RAdamScheduleFreeClosure"): _REEVALUATES,
    ("schedulefree", "SGDScheduleFreeClosure"): _REEVALUATES,
    ("timm", "Adafactor"): "writes the last parameter's learning rate into the group",
    ("timm", "Lamb"): _CLIPS,
    ("timm", "Lookahead"): _WRAPS,
    ("torch_optimizer", "Lookahead"): _WRAPS,
}

KNOWN_OPTIMIZERS: dict[tuple[str, str], OptimizerKind] = {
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
    BITSANDBYTES: "tensorwise",  # a block of 8-bit state shares one scale
    ("lightning_zero", "QAdamOptimizer"): "elementwise",
    ("pytorch_optimizer", "AdaBelief"): "tensorwise",  # this package's `adanorm` and `cautious` see full tensors
    ("pytorch_optimizer", "AdEMAMix"): "tensorwise",
    ("pytorch_optimizer", "Lion"): "tensorwise",
    ("pytorch_optimizer", "SOAP"): "tensorwise",
    ("pytorch_optimizer", "StableAdamW"): "tensorwise",
    ("schedulefree", "AdamWScheduleFree"): "elementwise",
    ("schedulefree", "RAdamScheduleFree"): "elementwise",
    ("schedulefree", "SGDScheduleFree"): "elementwise",
    ("timm", "AdamP"): "tensorwise",
    ("timm", "Lars"): "tensorwise",
    ("timm", "Lion"): "tensorwise",  # this package's `caution` takes a mean
    ("timm", "RMSpropTF"): "tensorwise",
    ("timm", "SGDP"): "tensorwise",
    ("torch_optimizer", "AdaBelief"): "elementwise",
    ("torch_optimizer", "AdaBound"): "elementwise",
    ("torch_optimizer", "Adafactor"): "tensorwise",
    ("torch_optimizer", "AdamP"): "tensorwise",
    ("torch_optimizer", "DiffGrad"): "elementwise",
    ("torch_optimizer", "Lamb"): "tensorwise",
    ("torch_optimizer", "LARS"): "tensorwise",
    ("torch_optimizer", "NovoGrad"): "tensorwise",
    ("torch_optimizer", "QHAdam"): "elementwise",
    ("torch_optimizer", "Yogi"): "elementwise",
    ("torchao", "_AdamBase"): "tensorwise",
    ("transformers", "Adafactor"): "tensorwise",
    **dict.fromkeys(_GLOBAL_BECAUSE, "global"),
}
