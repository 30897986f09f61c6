"""The private torch APIs that only this package needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero.compatibility import Feature

MOE_LAYER = Feature("The MoE layer")

_is_forward_grad_enabled = MOE_LAYER.needs("torch:_C._is_fwd_grad_enabled")
MOE_LAYER.needs("torch.nn:Module._apply")


def in_reentrant_checkpoint() -> bool:
    """Return whether this is the first forward pass of a reentrant activation checkpoint.

    That pass runs inside an autograd function, which unlike `no_grad` also turns forward-mode gradients off.
    """
    return not (_is_forward_grad_enabled() or torch.is_grad_enabled() or torch.is_inference_mode_enabled())


class KeepsBufferDtypes(nn.Module):
    """A module whose `.to(dtype)` casts its parameters, but not its own buffers."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, buffer in before.items():
            if (after := getattr(self, name)).dtype != buffer.dtype:
                setattr(self, name, buffer.to(after.device))
        return self
