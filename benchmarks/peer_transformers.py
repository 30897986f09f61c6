"""transformers' Mixtral in the benchmark's Trainer, plain and with transformers' own expert parallelism."""

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import MixtralConfig, MixtralForCausalLM
from transformers.distributed import DistributedConfig

from lightning_zero.cli.gpt import EXPERTS, VOCABULARY_SIZE, MixtureShape
from lightning_zero.cli.training import LEARNING_RATE, LanguageModel


class Mixtral(LanguageModel):
    def __init__(self, shape: MixtureShape) -> None:
        pl.LightningModule.__init__(self)
        sizes = {"hidden_size": shape.width, "num_hidden_layers": shape.layers}
        sizes |= {"num_attention_heads": shape.heads, "num_key_value_heads": shape.heads, "vocab_size": VOCABULARY_SIZE}
        sizes |= {"num_local_experts": EXPERTS, "num_experts_per_tok": shape.top_k}
        sizes |= {"intermediate_size": shape.expert_widths * shape.width}
        self.mixtral = MixtralForCausalLM(MixtralConfig.from_dict(sizes | {"use_cache": False}))

    def training_step(self, batch: Tensor) -> Tensor:
        return F.cross_entropy(self.mixtral(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())


class OwnParallelism(Mixtral):
    """What `from_pretrained(distributed_config=...)` applies: experts spread over all ranks, and FSDP2 for the rest."""

    def configure_model(self) -> None:
        size = self.trainer.world_size
        config, _, meshes = self.mixtral.prepare_distribute_model(DistributedConfig(fsdp_size=size, ep_size=size))
        self.mixtral = self.mixtral.maybe_distribute_model(self.mixtral, config, meshes)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """One fused call cannot span two meshes."""
        by_mesh: dict[object, list[Tensor]] = {}
        for parameter in self.parameters():
            by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
        return torch.optim.AdamW([{"params": group} for group in by_mesh.values()], lr=LEARNING_RATE, fused=True)
