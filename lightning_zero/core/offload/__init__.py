"""Keeps shards off the device, in pinned host memory or on a disk, like DeepSpeed's ZeRO-Offload and ZeRO-Infinity.

`stores.py` has the memory, and `transfers.py` the copies. Their users are `grads/offloaded.py`, `optim/windows.py` and
`params/offloaded.py`.

Terms:
    store: The device, the host's memory, or a folder.
    home: A tensor in a store, where values stay between their uses. One in a folder is memory-mapped, so code that is
        not in a hurry can use any home as an ordinary tensor, once the transfers have been drained.
    fetch: Bring a home's values to where they are computed with, which is the device or the host.
    staging buffer: Pinned, page-aligned host memory that transfers pass through.
    upload, download: A copy from the host to the device, and one from the device to the host.
"""

from __future__ import annotations

import torch
from torch import Tensor

from lightning_zero.comm import streams
from lightning_zero.comm.context import CommContext
from lightning_zero.comm.sync.consensus import fail_together, first_failure
from lightning_zero.core.heap import HeapTrimmer, trim_heap
from lightning_zero.core.offload.stores import DiskStore, HostStore, Store
from lightning_zero.core.offload.transfers import Transfers
from lightning_zero.core.settings import HOST, Settings
from lightning_zero.errors import SetupError

_TOLERATED_WASTE = 32 * 2**20


def in_memory(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)


def open_store(place: object, argument: str, device: torch.device) -> Store:
    """Return the store for a value of the settings' `argument`, or raise if it is a folder that cannot serve."""
    if place is None:
        return Store(device)
    return HostStore(device) if place == HOST else DiskStore(device, str(place), argument)


class Offload:
    """The stores of one model, and the transfers between them and its device. Every rank builds one.

    Attributes:
        optimizer: The store of the optimizer's state, the masters and the gradient shards.
        parameters: The store of stage 3's parameter shards.
    """

    def __init__(self, settings: Settings, comm: CommContext) -> None:
        self._comm = comm
        uses_disk = not {settings.offload_optimizer, settings.offload_parameters} <= {None, HOST}
        with fail_together(str, comm.device if uses_disk else None):
            self.optimizer = open_store(settings.offload_optimizer, "offload_optimizer", comm.device)
            self.parameters = open_store(settings.offload_parameters, "offload_parameters", comm.device)
        self.transfers = Transfers(comm.device)
        self._disks = [store for store in (self.optimizer, self.parameters) if isinstance(store, DiskStore)]
        self._heap = HeapTrimmer(_TOLERATED_WASTE)

    @property
    def is_active(self) -> bool:
        return self.optimizer.is_offloaded or self.parameters.is_offloaded

    @property
    def failure(self) -> str | None:
        """Why this rank has lost values, if it has."""
        return next((disk.failure for disk in self._disks if disk.failure), None)

    def copy_for_saving(self, tensor: Tensor) -> Tensor:
        """Copy a tensor to the host. If the model needs a disk, so do the full tensors of its checkpoint."""
        if not self._disks or tensor.numel() < 2 or tensor.layout != torch.strided:
            return in_memory(tensor)
        home = self._disks[0].empty_like(tensor)
        self.transfers.write(home, tensor)
        return home

    def set_aside(self, tensor: Tensor) -> Tensor:
        """Return a CPU tensor for later use, without keeping it in memory if the model needs a disk."""
        return self.copy_for_saving(tensor) if self._disks else tensor

    def trim_heap(self) -> None:
        """With a disk, the host's memory is short. Temporary tensors would fragment ever more of it."""
        if self._disks:
            self._heap.trim_if_wasteful()

    def end_step(self) -> None:
        """Finish the transfers. The passes need staging buffers of other sizes, so free these unless pinned."""
        self.transfers.drain()
        if not streams.has_streams(self._comm.device):
            self.transfers.release()

    def begin_saving(self) -> None:
        """Like `check`. With a disk, it also frees the step's buffers, to make room for a checkpoint's tensors."""
        self.check()
        if self._disks:
            self.transfers.release()
            trim_heap()

    def check(self) -> None:
        """Finish the transfers, and raise on every rank if a disk has failed on any. Every rank calls it.

        A rank whose disk fails goes on until here, since leaving at once would hang the others in a collective.
        """
        if self.is_active:
            self.transfers.drain()
        if self._disks and (failure := first_failure(self.failure, self._comm.device, self._comm.group)):
            raise SetupError(failure)
