"""`ZeroStrategy(context_parallel_size=...)`, against DDP on the same samples."""

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import StochasticWeightAveraging
from torch.utils.data import DataLoader

from lightning_zero import MoEStrategy, ZeroStrategy
from lightning_zero.moe import MoE
from tests.models import assert_same, quiet_trainer
from tests.parallel.context.models import Block, Module, build, tokens
from tests.parallel.tensor.models import WIDTH
from tests.ranks import on_ranks

SAMPLES = 16


def batches(size):
    """Four samples a step, however many different batches the ranks have."""
    return DataLoader(tokens(SAMPLES), 4 * size // dist.get_world_size())


def trainer_for(strategy, **arguments):
    arguments |= {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "use_distributed_sampler": True}
    return quiet_trainer(strategy, **arguments)


def trains_validates_and_resumes_as_ddp(folder):
    expected, reference = Module(build("stack")), trainer_for("ddp", max_epochs=3)
    reference.fit(expected, batches(1), batches(1))
    reference.save_checkpoint(folder / "ddp.ckpt")
    path = None
    for epochs, (stage, size) in enumerate([(1, 2), (2, 1), (3, dist.get_world_size())], 1):
        module = Module(build("stack"))
        trainer = trainer_for(ZeroStrategy(stage, context_parallel_size=size), max_epochs=epochs)
        trainer.fit(module, batches(size), batches(size), ckpt_path=path)
        trainer.save_checkpoint(path := folder / f"{epochs}.ckpt")
    assert_same(trainer.callback_metrics, reference.callback_metrics)
    assert_same(
        trainer.validate(module, batches(size), verbose=False), reference.validate(expected, batches(1), verbose=False)
    )
    assert not any("forward" in vars(part) for part in module.net.modules())
    ours, theirs = torch.load(path), torch.load(folder / "ddp.ckpt")
    for key in "state_dict", "optimizer_states", "global_step":
        assert_same(ours[key], theirs[key])


def with_experts():
    expected, actual = (Module(build("stack", lambda: Block(mix=MoE(WIDTH, 8, 4)))) for _ in range(2))
    trainer_for("zero2").fit(expected, batches(1))
    trainer_for(MoEStrategy(context_parallel_size=2)).fit(actual, batches(2))
    assert_same(actual.state_dict(), expected.state_dict())


def with_averaged_weights():
    expected, actual = Module(build("stack")), Module(build("stack"))
    for module, strategy, size in (expected, "ddp", 1), (actual, ZeroStrategy(context_parallel_size=2), 2):
        averaging = StochasticWeightAveraging(0.05, swa_epoch_start=1)
        trainer_for(strategy, max_epochs=3, callbacks=[averaging]).fit(module, batches(size))
    assert_same(actual.state_dict(), expected.state_dict())


class Keeping(Block):
    def forward(self, x):
        self.activation = x
        return super().forward(x)


class Penalized(Module):
    def training_step(self, batch, index):
        return super().training_step(batch, index) + 1e-6 * self.net.blocks[1].activation.square().mean()


def a_loss_of_local_tokens():
    with pytest.raises(RuntimeError, match=r"a block has stored.*only this rank's tokens"):
        trainer_for(ZeroStrategy(context_parallel_size=2)).fit(Penalized(build("stack", Keeping)), batches(2))


def everything(folder):
    trains_validates_and_resumes_as_ddp(folder)
    with_experts()
    with_averaged_weights()
    a_loss_of_local_tokens()


@pytest.mark.parametrize("world_size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_trainer_gives_ddps_result(tmp_path, device, world_size):
    on_ranks(everything, world_size, args=(tmp_path,), device=device)
