"""Runs a copy of a model that has been set up, such as an average, a target network or the best model so far.

A copy of DDP's wrapper is a wrapper too: it broadcasts buffers and averages gradients. A copy of ours has plain, full
parameters, and was made without the other ranks. So torch's own DDP serves it, from its first pass with gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_zero import _private_torch
from lightning_zero.api import is_in_gathered
from lightning_zero.core.replicas import synchronized_buffers

_BROADCAST_BYTES = 25 * 2**20


@dataclass
class Replica:
    """The state that DDP's wrapper would have in a copy.

    Attributes:
        is_split: The model's layers, tokens or experts are split over the ranks, which DDP cannot train.
    """

    is_split: bool
    has_buffers: bool
    are_buffers_due: bool
    _syncing: bool = True
    _ddp: DistributedDataParallel | None = None

    def for_copy(self) -> Replica:
        return replace(self, _syncing=True, _ddp=None)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        previous = self._syncing
        self._syncing = False
        try:
            yield
        finally:
            self._syncing = previous

    @contextmanager
    def forward_pass(self, module: nn.Module, wait_for_all: Callable[[], None]) -> Iterator[nn.Module]:
        """Yield the module to call. `wait_for_all` runs before a broadcast for which other ranks may never come."""
        if (world := dist.group.WORLD) is None:  # it was unpickled outside any job
            yield module
            return
        trains = torch.is_grad_enabled()
        if self.has_buffers and not is_in_gathered.get():
            if self.are_buffers_due:
                if not (trains and module.training):
                    wait_for_all()
                buffers = [buffer.data for buffer in synchronized_buffers(module).values()]
                _private_torch.broadcast_coalesced(world, buffers, _BROADCAST_BYTES)
            self.are_buffers_due = trains and self._syncing
        if not (trains and any(parameter.requires_grad for parameter in module.parameters())):
            yield module
        elif self.is_split:
            with module.register_forward_hook(_refuse_backward):
                yield module
        else:
            if self._ddp is None:
                self._ddp = DistributedDataParallel(module, init_sync=False, find_unused_parameters=True)
            self._ddp.require_forward_param_sync = False  # the buffers have been sent
            with nullcontext() if self._syncing else self._ddp.no_sync():
                yield self._ddp


def _refuse_backward(_module: nn.Module, _args: Any, output: Any) -> None:
    def refuse(_: Tensor) -> NoReturn:
        raise RuntimeError(
            "This backward pass reaches a copy of a split model, whose gradients cannot be averaged. Freeze the copy, "
            "or run it under `torch.no_grad()`. To train it, build a new model and set that up."
        )

    apply_to_collection(output, Tensor, lambda each: each.grad_fn and each.register_hook(refuse))
