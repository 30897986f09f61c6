"""Schedule-free's `train()` and `eval()`, and pytorch_optimizer's state in checkpoints and in 16 bits."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_zero import ZeroStrategy, full_state_dict, shard
from lightning_zero.testing import spawn
from tests.models import (
    TINY_BUCKET_MB,
    Module,
    Net,
    ValidatedModule,
    assert_same,
    batches,
    loss_of,
    quiet_trainer,
    rank_device,
)
from tests.ranks import on_ranks

schedulefree = pytest.importorskip("schedulefree")
pytorch_optimizer = pytest.importorskip("pytorch_optimizer")

schedule_free = partial(schedulefree.AdamWScheduleFree, lr=0.02, eps=1e-2)
soap = partial(pytorch_optimizer.SOAP, lr=0.02, precondition_frequency=2)


def pair(stage, build=schedule_free, dtype=torch.float32, **arguments):
    torch.manual_seed(0)
    reference = Net(depth=1)
    reference.unused = nn.Parameter(torch.ones(5))
    model = copy.deepcopy(reference.to(rank_device(), dtype))
    theirs = DistributedDataParallel(reference, find_unused_parameters=True), build(reference.parameters())
    return theirs, shard(model, build(model.parameters()), stage, bucket_size_mb=TINY_BUCKET_MB, **arguments)


def snapshot(model, optimizer):
    return copy.deepcopy([dict(full_state_dict(getattr(model, "module", model))), optimizer.state_dict()])


def train(model, optimizer, steps=3):
    for x, y in batches(steps):
        getattr(optimizer, "train", lambda: None)()
        optimizer.zero_grad()
        loss_of(model, (x.to(next(model.parameters()).dtype), y)).backward()
        optimizer.step()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_both_modes_give_ddps_weights_and_state(stage, device):
    def program(model, optimizer):
        train(model, optimizer)
        seen = [snapshot(model, optimizer)]
        optimizer.zero_grad()
        loss_of(model, batches()[0]).backward()  # a switch leaves these gradients for the next step
        with torch.inference_mode():
            optimizer.eval()
        seen.append(snapshot(model, optimizer))
        optimizer.train()
        optimizer.step()
        optimizer.zero_grad()
        model.requires_grad_(False)
        optimizer.eval()
        return [*seen, snapshot(model, optimizer)]

    def body():
        theirs, ours = pair(stage)
        assert_same(program(*ours), program(*theirs))

    on_ranks(body, device=device)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_parameter_that_is_frozen_on_resuming_still_moves(stage):
    def body():
        (wrapped, theirs), _ = pair(stage)
        train(wrapped, theirs)
        model = copy.deepcopy(wrapped.module)
        model.layers.requires_grad_(False)
        _, ours = shard(model, schedule_free(model.parameters()), stage)
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
        ours.eval()
        theirs.eval()
        assert_same(snapshot(model, ours), snapshot(wrapped, theirs))

    on_ranks(body)


@pytest.mark.parametrize("arguments", [{"master_weights": True, "dtype": torch.bfloat16}, {"compression": "int8"}])
def test_a_switch_reaches_the_weights_behind_a_copy(arguments):
    def body():
        _, (model, optimizer) = pair(2, **arguments)
        train(model, optimizer)
        before, saved = snapshot(model, optimizer)
        optimizer.eval()
        after = full_state_dict(model)
        for (name, weight), index in zip(before.items(), saved["param_groups"][0]["params"], strict=True):
            z = saved["state"][index].get("z", weight.float())
            exact = saved["lightning_zero"].get("master_weights", {}).get(index, weight)
            error = saved["lightning_zero"].get("weight_errors", {}).get(index, 0)
            assert_same(after[name], (exact + error).lerp(z, 1 - 1 / 0.9).to(weight.dtype), 5e-5, name)
        return after

    assert_same(*on_ranks(body), 0)


def test_only_a_change_of_mode_needs_every_rank():
    def body(rank):
        _, (model, optimizer) = pair(2)
        train(model, optimizer)
        if rank == 0:
            optimizer.train()
            with pytest.raises(RuntimeError, match=r"eval.*every rank"):
                optimizer.eval()
        dist.barrier()

    spawn(body)


class Switches(ValidatedModule):
    def on_train_batch_start(self, *_):
        self.optimizers().train()

    def on_validation_start(self):
        self.optimizers().eval()


@pytest.mark.parametrize(("stage", "checkpoint_format"), [(1, "full"), (3, "sharded")])
def test_a_trainer_validates_resumes_and_switches_after_the_run(stage, checkpoint_format, tmp_path):
    def fit(strategy, epochs, **arguments):
        torch.manual_seed(0)
        trainer = quiet_trainer(strategy, max_epochs=epochs)
        trainer.fit(module := Switches(Net(depth=1), schedule_free), **arguments)
        if epochs == 1:
            return trainer.save_checkpoint(tmp_path / "half.ckpt")
        seen = [module.seen[-2:], snapshot(module, trainer.optimizers[0])]
        module.optimizers().train()
        seen.append(snapshot(module, trainer.optimizers[0]))
        return [*seen, trainer.validate(module, verbose=False)]

    def body():
        fit(ZeroStrategy(stage, checkpoint_format=checkpoint_format), 1)
        assert_same(fit(ZeroStrategy(stage), 2, ckpt_path=tmp_path / "half.ckpt"), fit("ddp", 2))

    on_ranks(body)


@pytest.mark.parametrize("gathers", [True, False])
def test_a_switch_after_a_run_with_masters(gathers):
    def body():
        strategy = ZeroStrategy(3, master_weights=True, gather_after_run=gathers)
        trainer = quiet_trainer(strategy, max_epochs=1, precision="bf16-true", limit_val_batches=0)
        trainer.fit(module := Switches(Net(depth=1), schedule_free))
        weights, saved = snapshot(module, trainer.optimizers[0])
        trainer.optimizers[0].eval()
        ends = [saved["state"][index]["z"].bfloat16() for index in range(len(weights))]
        expected = [weight.lerp(end, 1 - 1 / 0.9) for weight, end in zip(weights.values(), ends, strict=True)]
        assert_same(list(full_state_dict(module).values()), expected, 0)

    on_ranks(body)


def test_soap_resumes_from_a_sharded_checkpoint_with_masters(tmp_path):
    def fit(epochs, **arguments):
        torch.manual_seed(0)
        strategy = ZeroStrategy(3, master_weights=True, checkpoint_format="sharded")
        trainer = quiet_trainer(strategy, max_epochs=epochs, precision="bf16-true")
        trainer.fit(module := Module(Net(depth=1), soap), **arguments)
        if epochs == 1:
            trainer.save_checkpoint(tmp_path / "half.ckpt")
        return snapshot(module, trainer.optimizers[0])

    def body():
        fit(1)
        assert_same(fit(2, ckpt_path=tmp_path / "half.ckpt"), fit(2))

    on_ranks(body)


@pytest.mark.parametrize("masters", [False, True])
def test_stable_adamw_keeps_its_float32_moment_through_a_load(masters):
    def body():
        _, (model, optimizer) = pair(2, pytorch_optimizer.StableAdamW, torch.float16, master_weights=masters)
        train(model, optimizer)
        saved = optimizer.state_dict()
        optimizer.load_state_dict(copy.deepcopy(saved))
        assert_same(optimizer.state_dict(), saved, 0)
        assert {entry["exp_avg_sq"].dtype for entry in saved["state"].values()} == {torch.float32}

    on_ranks(body)
