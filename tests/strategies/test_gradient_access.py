import logging

import pytest
import pytorch_lightning as pl
import torch

from lightning_zero import ZeroStrategy
from lightning_zero.strategies.gradient_access import find_gradient_reader
from lightning_zero.testing import assert_same_as_ddp, mock_backend, spawn
from tests.models import ManualModule, Module, assert_same, quiet_trainer
from tests.ranks import on_ranks


class AddsNoise(Module):
    def on_before_optimizer_step(self, optimizer):
        for p in self.parameters():
            p.grad += p.grad.abs().mean()


class ReadsAfterTheStep(Module):
    def on_train_batch_end(self, *_):
        self.seen += [p.grad.sum() for p in self.parameters()]


class Watches(pl.Callback):
    def on_after_backward(self, trainer, module):
        pass


@pytest.mark.parametrize(
    ("module", "callbacks", "reader"),
    [
        (Module, [pl.callbacks.LearningRateMonitor(), pl.callbacks.WeightAveraging()], None),
        (ManualModule, [], "manual optimization"),
        (AddsNoise, [], "`AddsNoise.on_before_optimizer_step`"),
        (ReadsAfterTheStep, [], "`ReadsAfterTheStep.on_train_batch_end`"),
        (Module, [Watches()], "`Watches.on_after_backward`"),
    ],
)
def test_who_can_see_gradients(module, callbacks, reader):
    assert find_gradient_reader(module(), quiet_trainer("zero1", callbacks=callbacks)) == reader


@pytest.mark.parametrize("strategy", ["zero1", ZeroStrategy(stage=2, full_gradients=True)])
def test_whole_gradients_allow_anything(strategy):
    assert_same_as_ddp(AddsNoise, strategy, world_size=3, accumulate_grad_batches=2)


def test_code_that_writes_to_sharded_gradients_gets_ddps_result():
    def weights(strategy):
        torch.manual_seed(0)
        quiet_trainer(strategy, max_epochs=1).fit(module := AddsNoise())
        return module.state_dict()

    def body():
        for strategy in "zero2", ZeroStrategy(stage=1, full_gradients=False):
            assert_same(weights(strategy), weights("ddp"))

    on_ranks(body)


def test_between_micro_batches_stage_2_does_not_differ_silently():
    class Logs(Module):
        def on_after_backward(self):
            self.net.last.bias.grad.norm()

    class Clips(Module):
        def on_after_backward(self):
            torch.nn.utils.clip_grad_value_(self.parameters(), 0.1)

    def body():
        with pytest.warns(UserWarning, match="differs from DDP's"):
            quiet_trainer("zero2", accumulate_grad_batches=2).fit(Logs())
        with pytest.raises(RuntimeError, match=r'between micro-batches.*"zero1"'):
            quiet_trainer("zero2", accumulate_grad_batches=2).fit(Clips())

    spawn(body)


@pytest.mark.parametrize(
    ("strategy", "module", "accumulation", "words"),
    [
        ("zero2", Module, 1, "ZeRO stage 2 on 2 ranks: SGD is sharded (elementwise)."),
        ("zero2", Module, 8, 'sends 4.5 times DDP\'s bytes. "zero1"'),
        ("zero1", AddsNoise, 1, "whole gradients, since `AddsNoise.on_before_optimizer_step` can see them"),
    ],
)
def test_start_up_report(strategy, module, accumulation, words, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pytorch_lightning"), "propagate", True)
    with mock_backend(), caplog.at_level(logging.INFO, "pytorch_lightning"):
        quiet_trainer(strategy, accumulate_grad_batches=accumulation, max_steps=1).fit(module())
    assert words in caplog.text


@pytest.mark.parametrize(("strategy", "reductions"), [("zero1", 1), ("zero2", 4)])
def test_collectives_of_a_step(strategy, reductions):
    """Norms cost a collective only when something can ask for them."""

    class Clears(Module):
        def on_train_epoch_start(self):
            record.clear()

    for clip, norms in (None, 0), (1.0, reductions):
        with mock_backend() as record:
            quiet_trainer(strategy, accumulate_grad_batches=4, gradient_clip_val=clip).fit(Clears())
        assert (record.names.count("reduce_scatter"), record.names.count("all_gather")) == (reductions, 1)
        assert sum(call.dtype == torch.float64 for call in record.collectives) == norms


def test_ranks_agree_on_full_gradients_if_only_one_reads_them():
    def body(rank):
        class Reads(pl.Callback):
            def on_before_optimizer_step(self, trainer, module, optimizer):
                module.seen.append(module.net.first.weight.grad.clone())

        results = []
        for strategy in "ddp", "zero1":
            torch.manual_seed(0)
            module = Module()
            quiet_trainer(strategy, callbacks=[Reads()] if rank == 1 else []).fit(module)
            results.append([module.seen, module.state_dict()])
        assert_same(*results)

    on_ranks(body)
