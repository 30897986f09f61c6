import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn

from lightning_zero import ZeroStrategy, full_state_dict
from lightning_zero.core.sharded_param import ShardedParameter
from lightning_zero.testing import RunIf, assert_same_as_ddp
from tests.models import (
    Module,
    Net,
    ValidatedModule,
    assert_same,
    loader,
    loss_of,
    quiet_trainer,
)
from tests.ranks import on_ranks, time_left


class BuiltLate(ValidatedModule):
    def __init__(self, device="meta"):
        super().__init__()
        self.net, self.first_device = None, device

    def configure_model(self):
        if self.net is None:
            torch.manual_seed(0)
            with torch.device(self.first_device):
                self.net = Net()


def is_sharded(module):
    return {type(p) for p in module.parameters()} == {ShardedParameter}


def test_a_module_built_on_the_meta_device_trains_resumes_and_stays_sharded(tmp_path):
    def body():
        expected = BuiltLate("cpu")
        quiet_trainer("ddp", max_epochs=3).fit(expected)
        module, trainer = BuiltLate(), quiet_trainer("zero3", max_epochs=1)
        trainer.fit(module)
        assert is_sharded(module)
        trainer.save_checkpoint(tmp_path / "first.ckpt")
        scores = trainer.validate(module, verbose=False)
        assert_same(
            quiet_trainer("zero3").validate(BuiltLate(), ckpt_path=tmp_path / "first.ckpt", verbose=False), scores
        )
        with pytest.raises(MisconfigurationException, match="gather_after_run=True"):
            quiet_trainer("zero2").fit(module)
        quiet_trainer("zero3", max_epochs=3).fit(module, ckpt_path=tmp_path / "first.ckpt")
        assert_same(full_state_dict(module), expected.state_dict())
        resumed = BuiltLate()
        quiet_trainer(ZeroStrategy(3, gather_after_run=True), max_epochs=3).fit(
            resumed, ckpt_path=tmp_path / "first.ckpt"
        )
        assert {type(p) for p in resumed.parameters()} == {nn.Parameter}
        assert not any(part._forward_hooks or part._forward_pre_hooks for part in resumed.modules())
        assert_same(resumed.state_dict(), expected.state_dict())

    on_ranks(body, 3)


def test_init_module_and_other_stages(device):
    def body():
        trainer = quiet_trainer("zero3")
        with trainer.init_module(empty_init=True):
            module = Module()
        assert module.net.first.weight.is_meta
        trainer.fit(module)
        assert trainer.strategy.memory.sharded.total < trainer.strategy.memory.ddp.total * 0.6
        with pytest.raises(MisconfigurationException, match=r'meta device.*"zero3"'):
            quiet_trainer("zero2").fit(BuiltLate())

    on_ranks(body, device=device)


def test_evaluation_is_sharded_and_may_be_uneven(device):
    class Uneven(Module):
        def validation_step(self, batch, index):
            self.seen.append([self(batch[0]) for _ in range(1 + 2 * self.global_rank)])  # as `generate` does
            self.log("loss", loss_of(self, batch), sync_dist=True, batch_size=1)
            self.was_sharded = is_sharded(self)

        def on_validation_epoch_end(self):
            dist.barrier()  # as torchmetrics does

        def predict_step(self, batch, index):
            return self(batch[0])

    def body(rank):
        results = []
        for name in "ddp", "zero3":
            torch.manual_seed(rank)
            module, trainer = Uneven(), quiet_trainer(name)
            scores = trainer.validate(module, loader(1 + rank), verbose=False)
            results.append([scores, module.seen, trainer.predict(module, loader(3 - rank))])
            assert module.was_sharded == (name == "zero3")
        assert_same(*results)

    on_ranks(body, 3, timeout=60, device=device)


class OwnWay(Module):
    """Calls blocks itself, in an order of the rank's own, and then waits for the others inside the step."""

    def training_step(self, batch, index):
        x = self.net.first(batch[0])
        for layer in [self.net.layers, self.net.layers[::-1], self.net.layers[:1]][self.global_rank]:
            x = layer(x)
        loss = (self.net.last(x) - batch[1]).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss + sum(p.square().sum() for p in self.parameters()) / 100


def test_blocks_called_from_the_step_in_different_orders(device):
    assert_same_as_ddp(
        OwnWay, "zero3", world_size=3, use_distributed_sampler=False, timeout=time_left(90), accelerator=device
    )


@RunIf(packages=["transformers"])
def test_from_pretrained_inside_configure_model(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    GPT2LMHeadModel(GPT2Config(vocab_size=40, n_embd=8, n_layer=2, n_head=2)).save_pretrained(tmp_path)

    class Pretrained(Module):
        def configure_model(self):
            self.net = GPT2LMHeadModel.from_pretrained(tmp_path)

        def training_step(self, batch, index):
            ids = (batch[0].abs() * 8).long()
            return self.net(ids, labels=ids).loss

    assert_same_as_ddp(Pretrained, "zero3", use_distributed_sampler=False)
