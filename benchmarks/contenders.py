"""Our strategies and their peers, all in the same Trainer with the same fused AdamW."""

import copy
import os
import pkgutil

import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_zero import ZeroStrategy
from lightning_zero.cli.gpt import MixtureShape
from lightning_zero.cli.training import LEARNING_RATE, Contender, LanguageModel, MixtureModel

OPTIONAL_PEERS = {
    "deepspeed1": "peer_deepspeed:Stage1",
    "deepspeed2": "peer_deepspeed:Stage2",
    "deepspeed3": "peer_deepspeed:Stage3",
    "fairscale2": "peer_fairscale:Stage2",
}


class RanksOnly(DDPStrategy):
    """For a module that brings its own data parallelism."""

    def configure_ddp(self) -> None:
        pass


class TorchZeroModel(LanguageModel):
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=LEARNING_RATE, fused=True)


class FSDP2Model(LanguageModel):
    reshard_after_forward = True

    def configure_model(self) -> None:
        assert self.device_mesh is not None
        mesh = self.device_mesh["data_parallel"]
        for unit in (*self.gpt.blocks, self.gpt):
            fully_shard(unit, mesh=mesh, reshard_after_forward=self.reshard_after_forward)


class FSDP2NoReshardModel(FSDP2Model):
    reshard_after_forward = False


class OwnExpertsOnly(MixtureModel):
    """The arithmetic of expert parallelism alone: a rank's tokens choose among its share of the experts."""

    def __init__(self, shape: MixtureShape) -> None:
        ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
        own = copy.copy(shape)
        own.experts = max(shape.experts // ranks, shape.top_k)
        super().__init__(own)
        torch.empty(31 * 2**20, dtype=torch.uint8)  # as `GlooCollectives` does, to spare page faults


def optional_peer(name: str) -> Contender:
    """It raises ImportError if its package is missing."""
    return Contender(RanksOnly(), pkgutil.resolve_name(OPTIONAL_PEERS[name]))


def contenders(world_size: int) -> dict[str, Contender]:
    def data_parallel_mesh() -> ModelParallelStrategy:
        return ModelParallelStrategy(data_parallel_size=world_size, tensor_parallel_size=1)

    return {
        "ddp": Contender("ddp"),
        "ddp_bucket_view": Contender(DDPStrategy(gradient_as_bucket_view=True)),
        "torch_zero": Contender(DDPStrategy(gradient_as_bucket_view=True), TorchZeroModel),
        "fsdp2": Contender(data_parallel_mesh(), FSDP2Model),
        "fsdp2_no_reshard": Contender(data_parallel_mesh(), FSDP2NoReshardModel),
        "zero1": Contender("zero1"),
        "zero2": Contender("zero2"),
        "zero3": Contender("zero3"),
        "zero3_no_reshard": Contender(ZeroStrategy(3, reshard_after_forward=False)),
    }
