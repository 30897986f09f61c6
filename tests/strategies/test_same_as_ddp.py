import sys
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist

from lightning_zero import ZeroStrategy
from lightning_zero.testing import RunIf
from tests.models import (
    DISK,
    TINY_BUCKET_MB,
    Module,
    assert_same,
    batches,
    loss_of,
    momentum_sgd,
    quiet_trainer,
)
from tests.ranks import on_ranks
from tests.strategies.fit import Fit
from tests.strategies.programs import PROGRAMS

CONTENDERS = {
    "zero1": partial(ZeroStrategy, stage=1, bucket_size_mb=TINY_BUCKET_MB),
    "zero2": partial(ZeroStrategy, stage=2, bucket_size_mb=TINY_BUCKET_MB),
    "zero3": partial(ZeroStrategy, stage=3),
}
FOLDER = DISK if sys.platform == "linux" else True
OFFLOADS = [
    {"stage": 2, "offload_optimizer": True},
    {"stage": 3, "offload_optimizer": FOLDER, "offload_parameters": FOLDER},
    {"stage": 3, "offload_optimizer": True, "offload_parameters": True},
    {"stage": 2, "offload_optimizer": FOLDER, "bucket_size_mb": TINY_BUCKET_MB / 2},
]


def compare_with_ddp(name, folder):
    program = PROGRAMS[name]

    def run(label, strategy, **options):
        pl.seed_everything(dist.get_rank(), verbose=False)  # DDP keeps rank 0's weights
        return program(Fit(strategy, folder / label, **options))

    expected = run("ddp", lambda: program.reference, is_reference=True)
    contenders = dict(CONTENDERS)
    if dist.get_world_size() < 3 and name != "lbfgs":  # the programs take turns with the kinds of offload
        contenders["offload"] = partial(ZeroStrategy, **OFFLOADS[list(PROGRAMS).index(name) % len(OFFLOADS)])
    for label, strategy in contenders.items():
        assert_same(run(label, strategy), expected, program.tolerance, label)


def on_their_devices(names):
    cases = [(name, device) for name in names for device in PROGRAMS[name].devices]
    marked = [
        pytest.param(name, device, marks=RunIf(nccl=device == "cuda", min_torch=PROGRAMS[name].min_torch))
        for name, device in cases
    ]
    return pytest.mark.parametrize(("name", "device"), marked)


@pytest.mark.parametrize("world_size", [2, pytest.param(3, marks=pytest.mark.slow)])
@on_their_devices(PROGRAMS)
def test_program(name, world_size, tmp_path, device):
    on_ranks(compare_with_ddp, world_size, args=(name, tmp_path), device=device)


@on_their_devices(["accumulation_with_clipping", "repeated_layer_with_checkpointing", "sparse_gradients"])
def test_program_on_one_rank(name, tmp_path, device):
    on_ranks(compare_with_ddp, 1, args=(name, tmp_path), device=device)


def test_late_unfrozen_parameters_are_averaged_and_resume(tmp_path, device):
    """DDP never averages them, so the reference is one process that takes every rank's batch."""

    class Unfreeze(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net.layers)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net.layers, optimizer, initial_denom_lr=2)

    class Joined(Module):
        def training_step(self, batch, index):
            return sum(loss_of(self, batches(rank=rank)[index]) for rank in range(3)) / 3

    def train(strategy, module_class=Module, max_epochs=3, resume=None, **arguments):
        torch.manual_seed(0)
        module = module_class(optimizer=lambda parameters: momentum_sgd([p for p in parameters if p.requires_grad]))
        trainer = quiet_trainer(strategy, callbacks=[Unfreeze()], max_epochs=max_epochs, **arguments)
        trainer.fit(module, ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / f"{max_epochs}.ckpt")
        return module.state_dict()

    def body():
        for strategy in CONTENDERS.values():
            assert_same(train(strategy()), expected)
            train(strategy(), max_epochs=2)
            assert_same(train(strategy(), resume=tmp_path / "2.ckpt"), expected_resumed)

    expected = train("auto", Joined, devices=1)
    train("auto", Joined, max_epochs=2, devices=1)
    expected_resumed = train("auto", Joined, resume=tmp_path / "2.ckpt", devices=1)
    on_ranks(body, 3, device=device)
