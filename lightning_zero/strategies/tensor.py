"""The hooks that ranks which share a batch need."""

from typing import Any

from lightning_zero.comm.topology import Grid
from lightning_zero.strategies.splitting import SplitHooks


class TensorHooks(SplitHooks):
    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        own = super().distributed_sampler_kwargs
        with self._setup_errors():
            grid = Grid(self._topology, own["num_replicas"], own["rank"])
        return {"num_replicas": grid.data_size, "rank": grid.data_rank}
