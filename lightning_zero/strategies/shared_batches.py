"""What a strategy must do differently when the ranks of a tensor- or context-parallel group share each batch.

They need the same samples and random numbers, and logs and metrics must count each sample once.
"""

from __future__ import annotations

import importlib
import os
import warnings
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero.comm.mesh import Mesh, Partition, Topology, group_for_users
from lightning_zero.runtime import Runtime

_SAMPLER_HINT = "Leave the sampler to Lightning, or build yours with `**trainer.distributed_sampler_kwargs`."


class SharedBatches:
    """Adapts sampling, seeding and reductions to groups of `size` consecutive ranks. A size of 1 changes nothing."""

    def __init__(self, topology: Topology, trainer_package: str) -> None:
        self.size = topology.tensor_parallel_size * topology.context_parallel_size
        self._topology = topology
        self._fabric = "lightning.fabric" if trainer_package == "lightning.pytorch" else "lightning_fabric"

    def start(self, trainer: Any, runtime: Runtime, device: torch.device) -> None:
        if self.size == 1:
            return
        module = trainer.lightning_module
        mesh = Mesh.of(self._topology)
        module.example_input_array = runtime.share_batches(mesh, device, _SAMPLER_HINT, module.example_input_array)
        if trainer.state.fn == "predict" and trainer.is_global_zero:
            self._warn_of_prediction_writers(trainer.callbacks)

    def sampler_arguments(self, num_replicas: int, rank: int) -> dict[str, Any]:
        mesh = Mesh(self._topology, num_replicas, rank)
        return {"num_replicas": mesh.data_size, "rank": mesh.data_rank}

    def seed_workers(self, dataloader: object, rank: int) -> None:
        """Seed a loader's workers by data-parallel rank, where `seed_everything(workers=True)` uses the global one."""
        seeds_workers = self.size > 1 and int(os.environ.get("PL_SEED_WORKERS", 0))
        given = getattr(dataloader, "worker_init_fn", False)
        is_fabrics = isinstance(given, partial) and getattr(given.func, "__name__", "") == "pl_worker_init_function"
        if seeds_workers and (given is None or is_fabrics):
            seed_worker = importlib.import_module(f"{self._fabric}.utilities.seed").pl_worker_init_function
            vars(dataloader)["worker_init_fn"] = partial(seed_worker, rank=rank // self.size)

    def count_once(self, tensor: Tensor, reduce_op: Any, rank: int) -> None:
        """Before a sum over all ranks, zero the tensor on all but the first rank of each group.

        Other reductions need nothing, since duplicates change no mean, minimum or maximum.
        """
        is_sum = reduce_op.lower() == "sum" if isinstance(reduce_op, str) else reduce_op in (None, dist.ReduceOp.SUM)
        if is_sum and rank % self.size:
            tensor.detach().zero_()  # Lightning reduces in place too

    def data_parallel_group(self, device: torch.device) -> dist.ProcessGroup | None:
        """Return a process group with one rank for each different batch, or None if that is all ranks."""
        if self.size == 1 or not dist.is_initialized():
            return None
        return group_for_users(self._data_partition, device)

    @cached_property
    def _data_partition(self) -> Partition:
        return Mesh.of(self._topology).data.partition

    def _warn_of_prediction_writers(self, callbacks: list[Any]) -> None:
        for callback in callbacks:
            if any(cls.__name__ == "BasePredictionWriter" for cls in type(callback).__mro__):
                warnings.warn(
                    f"Each group of {self.size} ranks predicts the same samples, and {type(callback).__name__} runs on "
                    f"all. To store each once, write only where `trainer.global_rank % {self.size} == 0`.",
                    stacklevel=1,
                )
