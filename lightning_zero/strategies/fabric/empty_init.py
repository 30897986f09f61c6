"""`init_module(empty_init=True)` for a model that will be sharded or split, and may not fit on one rank.

Under DDP that context skips torch's initializers, and keeps everything else: buffers, constants, and what the user
writes afterwards. The meta device would lose those. So the model is built on the CPU, where memory that nobody writes
to costs nothing, and each skipped initializer leaves a mark. The parameters that still have it at set-up go to the meta
device, and get their values one unit at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_zero.core.params.meta_loading import replace_tensor
from lightning_zero.core.replicas import checksum, digest

_SKIPPED = "_lightning_zero_skipped_init"


class SkipInitializers(TorchFunctionMode):
    """Skips the functions of `torch.nn.init`, as Fabric does, and writes NaN to the tensor's first and last element."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) != nn.init.__name__:
            return func(*args, **kwargs)
        tensor = kwargs["tensor"] if "tensor" in kwargs else args[0]
        if _can_be_marked(tensor):
            vars(tensor)[_SKIPPED] = True
            for end in _ends(tensor):
                end.fill_(torch.nan)
        return tensor


def move_unset_to_meta(model: nn.Module) -> None:
    """Move the parameters that nothing has written to since their initializer was skipped, if their module has one.

    Any other keeps its undefined values, as under DDP, since the user may be about to load a checkpoint.
    """
    for module in model.modules():
        has_initializer = hasattr(module, "reset_parameters") or hasattr(module, "_reset_parameters")
        for parameter in module.parameters(recurse=False) if has_initializer else ():
            was_skipped = vars(parameter).pop(_SKIPPED, False) and _can_be_marked(parameter)
            if was_skipped and any(end.isnan() for end in _ends(parameter)):
                replace_tensor(parameter, torch.empty_like(parameter, device="meta"))


@contextmanager
def own_random_numbers(device: torch.device, number: int) -> Iterator[None]:
    """A context for initializing the job's model `number`, which leaves the user's generators where DDP would."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(digest((checksum(states), number)))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _can_be_marked(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter and tensor.is_cpu and tensor.is_floating_point() and tensor.numel() > 0


def _ends(tensor: Tensor) -> list[Tensor]:
    return [tensor.detach()[(index,) * tensor.ndim] for index in (0, -1)]
