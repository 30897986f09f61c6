"""Lets a tensorwise optimizer step split parameters, which it must see in full.

A bucket gives each local slice to one of its replicas, and the ranks that so hold a parameter's slices lie along one
axis. One of those is its *owner*. For a step, the owner gets the slices of the weight and the gradient in one
all-to-all, and returns the new weights in another. It alone has the optimizer's state, which has DDP's shapes. Extras
stay with the slices.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.sync.consensus import is_fake_backend
from lightning_zero.core.layout import Bucket, ParamShard, TensorLayout
from lightning_zero.core.optim import state
from lightning_zero.core.optim.masters import EXTRAS
from lightning_zero.core.optim.state import StateEntry
from lightning_zero.core.placement import Split


class Owners:
    """The owners of this rank's parameter shards of one bucket. An `index` counts those shards.

    Args:
        splits: Those of all the bucket's entries.
        loads: How many elements each rank of the axis owns already. The new ones are added.
    """

    def __init__(self, bucket: Bucket, splits: Sequence[Split], loads: list[int]) -> None:
        self.axis = splits[0].axis
        self._bucket = bucket
        self._entry_splits = splits
        self._splits = [splits[param_shard.position] for param_shard in bucket.param_shards]
        self._ranks: dict[int, int] = {}
        self.loads = [0] * self.axis.size
        sizes = [math.prod(split.full_shape) for split in self._splits]
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            self._ranks[index] = rank = loads.index(min(loads))
            loads[rank] += sizes[index]
            self.loads[rank] += sizes[index]

    def is_mine(self, index: int) -> bool:
        return self._ranks[index] == self.axis.rank

    def full_shard(self, index: int) -> ParamShard:
        """Describe the full tensor, which is what the owner's state belongs to."""
        full = torch.empty(self._splits[index].full_shape, dtype=self._bucket.dtype, device="meta")
        return self._bucket.param_shards[index]._replace(layout=TensorLayout.of(full), start=0, stop=full.numel())

    # The step

    @contextmanager
    def unsplit(self, tensors: Mapping[int, Tensor]) -> Iterator[None]:
        """A context in which those of these local slices that this rank owns are full tensors, as are their gradients.

        All ranks of the axis enter it, with the same indexes. After an exception it does not communicate.
        """
        if not tensors:
            yield
            return
        by_owner = [[index for index in tensors if self._ranks[index] == rank] for rank in range(self.axis.size)]
        own = by_owner[self.axis.rank]
        local = {index: (tensor.data, tensor.grad) for index, tensor in tensors.items()}
        sent = [[each for index in indexes for each in local[index] if each is not None] for indexes in by_owner]
        like = next(iter(tensors.values())).data
        received = self._all_to_all(sent, [sent[self.axis.rank]] * self.axis.size, like)
        slices = zip(*received, strict=True)
        try:
            for index in own:
                join = self._splits[index].join
                _assign(tensors[index], join(next(slices)), None if local[index][1] is None else join(next(slices)))
            del received, slices
            yield
            stepped = [
                [self._splits[index].slice(tensors[index].data, rank) for index in own]
                for rank in range(self.axis.size)
            ]
        finally:
            for index in own:
                _assign(tensors[index], *local[index])
        weights = [[local[index][0] for index in indexes] for indexes in by_owner]
        for targets, values in zip(weights, self._all_to_all(stepped, weights, like), strict=True):
            if targets:
                _private_torch.foreach_copy_(targets, values)

    @torch.no_grad()
    def _all_to_all(self, sent: list[list[Tensor]], shaped: list[list[Tensor]], like: Tensor) -> list[list[Tensor]]:
        """Send each rank its list. Return the list that came from each, whose tensors are `shaped` like these."""
        outbox = torch.cat([like.new_empty(0), *(each.reshape(-1) for tensors in sent for each in tensors)])
        sizes = [each.numel() for tensors in shaped for each in tensors]
        inbox = (like.new_zeros if is_fake_backend() else like.new_empty)(sum(sizes))  # a fake one may not fill it
        in_bytes, out_bytes = ([sum(each.nbytes for each in tensors) for tensors in side] for side in (shaped, sent))
        # As bytes, since gloo lacks some dtypes. On NCCL it joins the current stream, and the host goes on.
        dist.all_to_all_single(inbox.view(torch.uint8), outbox.view(torch.uint8), in_bytes, out_bytes, self.axis.group)
        parts = iter(inbox.split(sizes) if sizes else ())
        return [[next(parts).view(each.shape) for each in tensors] for tensors in shaped]

    # The state

    def slice_entry(self, index: int, entry: StateEntry) -> StateEntry:
        """Return what this rank keeps of a full entry."""
        plain, extras = apart(entry)
        own = state.slice_entry(plain, self.full_shard(index)) if self.is_mine(index) else {}
        return own | state.slice_entry(extras, self._bucket.param_shards[index], self._splits[index])

    def gather(self, entries: Sequence[StateEntry], collectives: Collectives) -> Iterator[tuple[int, StateEntry]]:
        """As `state.gather`, but yield the entries of the full tensors."""
        bucket = self._bucket
        extras = dict(state.gather(bucket, [apart(entry)[1] for entry in entries], collectives))
        indexes = {param_shard.position: index for index, param_shard in enumerate(bucket.param_shards)}
        for position, split in enumerate(self._entry_splits):
            plain: StateEntry = {}
            if (index := indexes.get(position)) is not None:
                plain = state.broadcast(apart(entries[index])[0], self._ranks[index], self.axis.group, self.axis.device)
            holder = bisect_right(bucket.bounds, bucket.offsets[position]) - 1
            plain = state.broadcast(plain, holder, collectives.group, collectives.device)
            if entry := plain | state.unsplit_entry(extras.get(position, {}), split):
                yield position, entry


def apart(entry: StateEntry) -> tuple[StateEntry, StateEntry]:
    """Return the optimizer's own part of an entry, and its extras."""
    return {key: entry[key] for key in entry if key not in EXTRAS}, {key: entry[key] for key in EXTRAS if key in entry}


def _assign(tensor: Tensor, data: Tensor, gradient: Tensor | None) -> None:
    tensor.grad = None
    tensor.data = data
    tensor.grad = gradient
