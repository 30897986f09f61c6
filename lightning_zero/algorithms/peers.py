"""The ranks among which an algorithm runs, and how a bucket is handed to them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_zero.comm.collectives import Collectives, as_real, even_bounds
from lightning_zero.comm.context import CommContext
from lightning_zero.comm.hybrid import hierarchical_all_reduce
from lightning_zero.comm.mesh import Partition
from lightning_zero.comm.quantization import QuantizedCollectives
from lightning_zero.comm.streams import CommStream, Handle, Pending


class Peers:
    """The ranks among which an algorithm runs.

    They are all ranks, unless the algorithm is hierarchical and runs on several hosts. Then they are the ranks that
    have the same local rank as this one.

    Attributes:
        rank: This rank's index among them.
        size: How many they are.
        group: Their process group, for `torch.distributed`'s collectives.
    """

    def __init__(self, collectives: Collectives, lane: CommStream) -> None:
        self.rank = collectives.rank
        self.size = collectives.size
        self.group = collectives.group
        self._exact = collectives
        self._quantized = QuantizedCollectives(collectives, comm_stream=lane)

    def average(self, values: Tensor, int8: bool = False) -> Handle:
        """Average `values` in place, with the same result on every peer. With `int8`, each is sent as one byte."""
        return (self._quantized if int8 else self._exact).all_reduce([values], self.size)

    def swap(self, values: Tensor, partners: Sequence[int]) -> tuple[Tensor, Handle]:
        """Send `values` to `partners`, each of which must name this peer too. Theirs arrive stacked by rank."""
        chosen = sorted(set(partners))
        if not all(0 <= partner < self.size and partner != self.rank for partner in chosen):
            raise ValueError(f"Peer {self.rank} of {self.size} cannot swap with {chosen}.")
        inbox = values.new_empty(len(chosen), *values.shape)
        return inbox, self._exact.swap(values.contiguous(), chosen, inbox)


class Network:
    """Hands buckets to an algorithm, either directly or hierarchically.

    In the hierarchical case, a bucket is reduce-scattered within the host, each rank exchanges its slice with the other
    hosts, and the results are all-gathered within the host.

    Args:
        host_size: The ranks per host, or None to ignore hosts. A single host has no slow link, so it is ignored too.
        alignment: Slices start at multiples of it.
    """

    def __init__(self, comm: CommContext, host_size: int | None, alignment: int) -> None:
        self._alignment = alignment
        self._device = comm.device
        self._comm_stream = comm.collectives.comm_stream
        self._host: Collectives | None = None
        between = comm.collectives
        if host_size and 1 < host_size < comm.size:
            hosts = Partition.by(comm.size, lambda rank: rank // host_size)
            self._host = comm.collectives_among(hosts)
            between = comm.collectives_among(hosts.across)
        self.peers = Peers(between, self._comm_stream)

    @property
    def is_flat(self) -> bool:
        return self._host is None

    def own_slice(self, flat: Tensor) -> Tensor:
        """Return the slice of a bucket that this rank exchanges, with complex values viewed as real ones."""
        values = as_real(flat)
        if self._host is None:
            return values
        bounds = self._bounds(values, self._host)
        return values[bounds[self._host.rank] : bounds[self._host.rank + 1]]

    def _bounds(self, values: Tensor, host: Collectives) -> list[int]:
        runs = even_bounds(-(-len(values) // self._alignment), host.size)
        return [min(run * self._alignment, len(values)) for run in runs]

    @torch.no_grad()
    def send(self, flat: Tensor, exchange: Callable[[Tensor], Pending | None]) -> Handle:
        values = as_real(flat)
        host = self._host
        if host is None:
            pending = exchange(values)
            return Handle([] if pending is None else [pending], [values], self._device)
        return hierarchical_all_reduce(
            [values], self._bounds(values, host), host, host.size, exchange, self._comm_stream
        )
