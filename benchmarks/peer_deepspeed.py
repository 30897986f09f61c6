"""DeepSpeed's ZeRO. Lightning's own strategy for it refuses the CPU, so the module drives its engine."""

import os

import torch
from torch import Tensor

from lightning_zero.cli.training import LanguageModel

os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")  # read on import

import deepspeed

BUCKET_ELEMENTS = 6_000_000  # about DDP's 25 MiB; the default of 500M would hold the whole model


class Stage1(LanguageModel):
    stage = 1

    def configure_optimizers(self) -> None:
        self.automatic_optimization = False
        zero = {"stage": self.stage, "reduce_bucket_size": BUCKET_ELEMENTS, "allgather_bucket_size": BUCKET_ELEMENTS}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": zero,
        }
        self.gpt, *_ = deepspeed.initialize(model=self.gpt, optimizer=super().configure_optimizers(), config=config)

    def training_step(self, batch: Tensor) -> Tensor:
        loss = super().training_step(batch)
        self.gpt.backward(loss)
        self.gpt.step()
        return loss


class Stage2(Stage1):
    stage = 2


class Stage3(Stage1):
    stage = 3
