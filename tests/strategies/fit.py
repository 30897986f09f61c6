"""Runs a program of `programs.py` under one strategy, and collects what it is compared by."""

import copy

import torch
import torch.distributed as dist

from tests.models import (
    quiet_trainer,
)


class Fit:
    def __init__(self, strategy, folder, is_reference=False):
        self.strategy, self.folder, self.is_reference = strategy, folder, is_reference

    def trainer(self, strategy=None, **arguments):
        return quiet_trainer(strategy or self.strategy(), default_root_dir=self.folder, **arguments)

    def __call__(self, module, trainer=None, **arguments):
        trainer = trainer or self.trainer(**arguments)
        trainer.fit(module)
        trainer.save_checkpoint(self.folder / "end.ckpt")
        saved = torch.load(self.folder / "end.ckpt", weights_only=False)
        dist.barrier()
        del saved["callbacks"]  # they hold paths
        return copy.deepcopy({"weights": trainer.lightning_module.state_dict(), "seen": module.seen, "saved": saved})
