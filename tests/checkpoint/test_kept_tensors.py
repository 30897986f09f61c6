"""What the user's code keeps from a checkpoint must survive the loss of its files."""

import argparse
import os
from functools import partial
from unittest import mock

import torch
from pytorch_lightning import Callback
from torch import nn

from lightning_zero import ZeroStrategy
from lightning_zero.checkpoint import borrowed
from lightning_zero.core.lazy_tensor import LazyTensor
from lightning_zero.core.sharded_param import ShardedParameter
from tests.checkpoint.tools import At, fit, on_rank_0, read, run_cases
from tests.models import Module, Net, assert_same, blunt_adam, quiet_trainer

BANK = torch.arange(50_000.0)


class Remembers(Callback):
    bank = BANK + 1

    def state_dict(self):
        return {"bank": self.bank}

    def load_state_dict(self, state):
        self.bank = state["bank"]


class Keeps(Module):
    def get_extra_state(self):
        return BANK + 2

    def set_extra_state(self, state):
        self.extra = state

    def on_save_checkpoint(self, checkpoint):
        checkpoint["bank"] = BANK + 3
        checkpoint["hyper_parameters"] = {"options": argparse.Namespace(bank=BANK + 4)}

    def on_load_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        self.kept = {
            "array": checkpoint["bank"][7:].numpy(),
            "options": checkpoint["hyper_parameters"]["options"],
            "weight": weights["net.last.weight"],
            "state": checkpoint["optimizer_states"][0]["state"][0]["exp_avg"],
            "teacher": Net(),
        }
        own = {name.removeprefix("net."): value for name, value in weights.items() if name.startswith("net.first.")}
        self.kept["teacher"].load_state_dict(own, strict=False, assign=True)


def ruin(path):
    for file in path.iterdir() if path.is_dir() else [path]:
        size = file.stat().st_size
        os.truncate(file, 0)
        file.write_bytes(b"\x55" * size)


def kept_tensors_outlive_the_file(checkpoint_format, folder):
    path, strategy = folder / "a.ckpt", partial(ZeroStrategy, 3, checkpoint_format=checkpoint_format)
    fit(strategy(), Keeps, callbacks=Remembers()).save_checkpoint(path)
    expected = read(path, weights_only=False)
    module, callback = Keeps(optimizer=blunt_adam), Remembers()
    ruins = At(on_train_start=lambda _: on_rank_0(ruin, path))
    with mock.patch.object(borrowed, "_SMALL_BYTES", 64):  # so that this small model's tensors are mapped
        trainer = quiet_trainer(strategy(), max_epochs=2, callbacks=[callback, ruins])
        trainer.fit(module, ckpt_path=path, weights_only=False)
    kept = module.kept
    banks = [callback.bank, module.extra, torch.from_numpy(kept["array"]), kept["options"].bank]
    assert_same(banks, [BANK + 1, BANK + 2, BANK[7:] + 3, BANK + 4], 0)
    assert_same(kept["weight"], expected["state_dict"]["net.last.weight"], 0)
    assert_same(kept["state"], expected["optimizer_states"][0]["state"][0]["exp_avg"], 0)
    assert type(kept["weight"]) is type(kept["state"]) is torch.Tensor
    assigned = kept["teacher"].first.weight
    assert isinstance(assigned, nn.Parameter)
    assert_same(assigned.detach(), expected["state_dict"]["net.first.weight"], 0)


class Assigns(Module):
    def load_state_dict(self, state_dict, strict=True):
        return super().load_state_dict(state_dict, strict, assign=True)

    def on_train_start(self):
        assert {type(parameter) for parameter in self.parameters()} == {ShardedParameter}


def a_model_that_loads_with_assign_trains_on(checkpoint_format, folder):
    path, strategy = folder / "a.ckpt", partial(ZeroStrategy, 3, checkpoint_format=checkpoint_format)
    fit(strategy()).save_checkpoint(path)
    with (
        mock.patch.object(borrowed, "_SMALL_BYTES", 64),
        mock.patch.object(borrowed, "_replace_pages", side_effect=AssertionError("Nothing was kept.")),
        mock.patch.object(LazyTensor, "become_plain", side_effect=AssertionError("Nothing was kept.")),
    ):
        expected = fit(strategy(), resume=path, max_epochs=2).lightning_module.state_dict()
    with mock.patch.object(borrowed, "_SMALL_BYTES", 64):
        trainer = fit(
            strategy(), Assigns, path, max_epochs=2, callbacks=At(on_train_start=lambda _: on_rank_0(ruin, path))
        )
    assert_same(trainer.lightning_module.state_dict(), expected, 0)


def test_kept_tensors(tmp_path, device):
    cases = [kept_tensors_outlive_the_file, a_model_that_loads_with_assign_trains_on]
    run_cases([partial(case, name) for case in cases for name in ("full", "sharded")], tmp_path, device)
