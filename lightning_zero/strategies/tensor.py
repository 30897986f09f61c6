"""The hooks that ranks which share a batch need: the same samples and random numbers, and each sample counted once."""

import importlib
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.mesh import Mesh, MeshAxis
from lightning_zero.comm.sync.consensus import gather_objects
from lightning_zero.parallel.tensor.input_sync import Meeting
from lightning_zero.strategies import _private_lightning
from lightning_zero.strategies.splitting import SplitHooks

_SAMPLER_HINT = "Leave the sampler to Lightning, or build yours with `**trainer.distributed_sampler_kwargs`."


class TensorHooks(SplitHooks):
    _input_sync: Meeting | None = None  # these two last from set-up to teardown
    _run_changes: ExitStack | None = None

    @property
    def _peers(self) -> int:
        return self._topology.tensor_parallel_size

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        own = super().distributed_sampler_kwargs
        with self._setup_errors():
            mesh = Mesh(self._topology, own["num_replicas"], own["rank"])
        return {"num_replicas": mesh.data_size, "rank": mesh.data_rank}

    def process_dataloader(self, dataloader: object) -> object:
        """After `seed_everything(workers=True)`, Lightning would seed the workers by the global rank."""
        seeds_workers = self._peers > 1 and int(os.environ.get("PL_SEED_WORKERS", 0))
        if seeds_workers and getattr(dataloader, "worker_init_fn", False) is None:
            fabric = "lightning_fabric" if self._trainer_package == "pytorch_lightning" else "lightning.fabric"
            seed_worker = importlib.import_module(f"{fabric}.utilities.seed").pl_worker_init_function
            vars(dataloader)["worker_init_fn"] = partial(seed_worker, rank=self.global_rank // self._peers)
        return super().process_dataloader(dataloader)

    def setup(self, trainer: Any) -> None:
        self._forget_peers()
        super().setup(trainer)
        if self._peers > 1:
            mesh = Mesh.of(self._topology)
            self._follow_first_peer(mesh.tensor.connect(self.root_device))
            self._input_sync, self._run_changes = Meeting(mesh, _SAMPLER_HINT), ExitStack()
            with self._setup_errors():
                self._run_changes.enter_context(_private_lightning.gathering_every(self._peers))
            if trainer.state.fn == "predict" and self.is_global_zero:
                _warn_of_prediction_writers(trainer.callbacks, self._peers)

    def _follow_first_peer(self, axis: MeshAxis) -> None:
        """So that loaders shuffle and augment alike, also when nothing was seeded."""
        module: Any = self.lightning_module
        example = _private_torch.map_tensors(Tensor.cpu, module.example_input_array)
        own = random.getstate(), np.random.get_state(), torch.get_rng_state(), example
        python_state, numpy_state, torch_state, example = gather_objects(own, axis.device, axis.group)[0]
        if axis.rank:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            torch.set_rng_state(torch_state)
            module.example_input_array = example

    def teardown(self) -> None:
        self._forget_peers()
        super().teardown()

    def _forget_peers(self) -> None:
        if self._run_changes is not None:
            self._run_changes.close()
        self._input_sync = self._run_changes = None

    # Steps

    def _step(self, name: str, args: tuple[Any, ...]) -> AbstractContextManager[None]:
        return super()._step(name, args) if self._input_sync is None else self._in_meeting(self._input_sync, name, args)

    @contextmanager
    def _in_meeting(self, input_sync: Meeting, name: str, args: tuple[Any, ...]) -> Iterator[None]:
        input_sync.begin_epoch(self._trainer.current_epoch)
        series = name, args[2:]  # the last is the loader's index
        with_peers = input_sync.around(f"`{name}`", args[:1], name == "training_step", series)
        with self._setup_errors(), with_peers, super()._step(name, args):
            yield

    # Each sample counts once

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Duplicates change no mean or extreme. To a sum, only the first of each group of peers adds."""
        is_sum = reduce_op.lower() == "sum" if isinstance(reduce_op, str) else reduce_op in (None, dist.ReduceOp.SUM)
        if is_sum and isinstance(tensor, Tensor) and _is_world(group) and self.global_rank % self._peers:
            tensor.detach().zero_()  # Lightning reduces in place
        return super().reduce(tensor, group, reduce_op)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Every rank has a vote, which a sum would not give it."""
        if self._peers == 1:
            return super().reduce_boolean_decision(decision, all)
        vote = torch.tensor(int(decision), device=self.root_device)
        return bool(self.reduce(vote, reduce_op=dist.ReduceOp.MIN if all else dist.ReduceOp.MAX))

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """One row for each different batch."""
        if self._peers > 1 and _is_world(group) and dist.is_initialized():
            self._synchronize("an all-gather")
            replicas = MeshAxis(Mesh.of(self._topology).tensor.partition.across, self.global_rank)
            group = replicas.connect(self.root_device).group
        return super().all_gather(tensor, group, sync_grads)


def _is_world(group: Any) -> bool:
    return group is None or group is dist.group.WORLD


def _warn_of_prediction_writers(callbacks: list[Any], peers: int) -> None:
    for callback in callbacks:
        if any(cls.__name__ == "BasePredictionWriter" for cls in type(callback).__mro__):
            warnings.warn(
                f"Each group of {peers} ranks predicts the same samples, and {type(callback).__name__} runs on all. To "
                f"store each once, write only where `trainer.global_rank % {peers} == 0`.",
                stacklevel=1,
            )
