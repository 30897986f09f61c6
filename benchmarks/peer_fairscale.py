"""FairScale's sharded optimizer and gradients. Lightning no longer has a strategy for them."""

import torch
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import OSS
from torch import Tensor

from lightning_zero.cli.training import LEARNING_RATE, LanguageModel


class Stage2(LanguageModel):
    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.automatic_optimization = False
        optimizer = OSS(self.parameters(), torch.optim.AdamW, lr=LEARNING_RATE, fused=True)
        self.gpt = ShardedDataParallel(self.gpt, optimizer)
        return optimizer

    def training_step(self, batch: Tensor) -> Tensor:
        """Lightning would clear the gradients between forward and backward, and FairScale then loses the small ones."""
        loss, optimizer = super().training_step(batch), self.trainer.optimizers[0]
        loss.backward()
        optimizer.step()
        self.gpt.zero_grad(set_to_none=True)
        return loss
