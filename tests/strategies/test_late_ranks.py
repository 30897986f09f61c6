"""A rank that is merely late is waited for, and ranks that have parted get an error."""

import logging
import re
import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch import nn

from lightning_zero import ZeroStrategy, full_state_dict, shard
from lightning_zero.comm.sync import barrier, timeouts, waiting, watchdog
from lightning_zero.testing import spawn
from tests.faults.families import FAMILIES
from tests.models import INPUTS, Module, Net, ValidatedModule, assert_same, loader, loss_of, momentum_sgd, quiet_trainer
from tests.ranks import on_ranks

PAUSE_SECONDS = 0.1
HOOKS = [name for name in vars(pl.Callback) if name.startswith("on_") or name in ("setup", "teardown")]


@contextmanager
def short_waits():
    """Yield the warnings that are logged."""
    patches = [
        (timeouts, "SHORT_WAIT_SECONDS", 0.02),
        (barrier, "_SLOW_SECONDS", 0.01),
        (waiting, "_CHECK_EVERY", timedelta(seconds=0.01)),
        (watchdog, "POLL_SECONDS", 0.02),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield stack.enter_context(mock.patch.object(logging.getLogger("lightning_zero"), "warning"))


class Pauses(pl.Callback):
    """Pauses one rank in the first call of each hook, and in the steps, and before the calls that need every rank."""

    def __init__(self, rank):
        self.rank, self.done = rank, set()
        for name in HOOKS:
            setattr(self, name, lambda *_, name=name, **__: self.pause(name))

    def pause(self, name):
        if dist.get_rank() == self.rank and name not in self.done:
            time.sleep(PAUSE_SECONDS)
        self.done.add(name)


def train(family, strategy, pauses, folder):
    class Late(ValidatedModule):
        def forward(self, x):
            pauses.pause(("forward", self.trainer.state.stage))
            return super().forward(x)

        def on_train_end(self):
            pauses.pause("state")
            self.seen.append(self.optimizers().optimizer.state_dict())

        def train_dataloader(self):
            return loader(2, rank=self.global_rank // family.peers)

        val_dataloader = test_dataloader = predict_dataloader = train_dataloader

        def test_step(self, batch, index):
            self.seen.append(loss_of(self, batch))

        def predict_step(self, batch, index):
            return loss_of(self, batch)

    torch.manual_seed(0)
    module = Late(family.net())
    module.example_input_array = torch.ones(2, INPUTS)
    callbacks = [pauses, ModelCheckpoint(folder, enable_version_counter=False)]
    if family.has_whole_weights or family is FAMILIES["zero3"]:
        callbacks.append(EMAWeightAveraging())
    options = {"enable_checkpointing": True, "enable_model_summary": True, "num_sanity_val_steps": 1}
    trainer = quiet_trainer(strategy(), callbacks=callbacks, max_epochs=1, **options)
    trainer.fit(module)
    pauses.pause("after the run")
    trainer.save_checkpoint(folder / "end.ckpt")
    quiet_trainer(strategy(), callbacks=[pauses]).test(module, ckpt_path=folder / "end.ckpt", verbose=False)
    quiet_trainer(strategy(), callbacks=[pauses]).predict(module)
    return full_state_dict(module), module.seen


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "zero3")) for name in FAMILIES]
)
def test_a_pause_in_each_hook_changes_nothing(name, tmp_path):
    def body():
        family = FAMILIES[name]
        reference = family.strategy if name == "int8" else lambda: "ddp"  # compression changes the result
        expected = train(family, reference, Pauses(None), tmp_path / "reference")
        for rank in 0, family.size - 1:
            with short_waits():
                assert_same(train(family, family.strategy, pauses := Pauses(rank), tmp_path / str(rank)), expected)
            assert set(HOOKS) - pauses.done == {"on_exception"}

    on_ranks(body, FAMILIES[name].size)


def test_a_long_wait_is_logged_once_with_the_ranks_and_the_place():
    class Reads(Module):
        def on_train_batch_end(self, *_):
            time.sleep(0.5 * self.global_rank)
            self.optimizers().optimizer.state_dict()

    def body():
        with short_waits() as warning:
            quiet_trainer("zero2", max_steps=2).fit(Reads())
        return [call.args[0] for call in warning.call_args_list if "state_dict" in call.args[0]]

    (message,), late_ranks = on_ranks(body)
    assert not late_ranks
    assert re.match(r"Ranks \[0\] have waited \d+ s for ranks \[1\].*:\d+, in `on_train_batch_end`", message)


class Skips(Module):
    """Rank 0 skips most of the model, and then waits in a collective of its own."""

    def training_step(self, batch, index):
        x = self.net.first(batch[0])
        loss = (self.net.middle(x) if self.global_rank else x).sum()
        dist.all_reduce(torch.ones(1))
        return loss


def test_a_rank_that_cannot_serve_an_all_gather_is_named():
    def body():
        with short_waits():
            quiet_trainer("zero3").fit(Skips(Net(depth=5)))

    with pytest.raises(Exception, match=r"all-gather of `net.layers.\d`.*rank 0 went on without it"):
        spawn(body, timeout=60)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_closure_that_ranks_call_unequally_often_is_an_error(stage):
    class Searches(torch.optim.SGD):
        def step(self, closure):
            for _ in range(dist.get_rank()):
                closure()
            return super().step(closure)

    def body():
        module = Module(optimizer=lambda parameters: Searches(parameters, lr=0.1))
        quiet_trainer(ZeroStrategy(stage, optimizer_kind="global")).fit(module)

    with pytest.raises(Exception, match="out of step"):
        spawn(body, timeout=60)


def test_blocks_skipped_in_a_pass_that_reduces_nothing():
    class SkipsBlocks(Module):
        def training_step(self, batch, index):
            x = batch[0]
            for number, block in enumerate(self.net):
                x = x if self.global_rank and number in (1, 2) else block(x)
            return x.square().mean()

    def weights(strategy):
        torch.manual_seed(0)
        module = SkipsBlocks(nn.ModuleList(nn.Linear(INPUTS, INPUTS) for _ in range(6)))
        quiet_trainer(strategy, accumulate_grad_batches=2).fit(module)
        return module.state_dict()

    on_ranks(
        lambda: assert_same(weights(ZeroStrategy(3, full_gradients=True)), weights("ddp_find_unused_parameters_true"))
    )


def test_a_wait_in_a_subgroup_is_no_proof_that_a_rank_has_gone_on():
    def body(rank):
        with short_waits():
            pair = dist.new_group([0, 1])
            _, optimizer = shard(model := Net(), momentum_sgd(model.parameters()))
            dist.monitored_barrier()  # its sends leave gloo's counts uneven
            time.sleep(0.5 * (rank == 1))
            if rank < 2:
                dist.barrier(pair)
            assert optimizer.state_dict()["state"] == {}

    on_ranks(body, 3)
