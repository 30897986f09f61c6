import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_zero import ZeroStrategy, full_state_dict, shard
from lightning_zero.core.grads.sharded_grad import ShardedGrad
from lightning_zero.testing import mock_backend
from tests.models import (
    TINY_BUCKET_MB,
    Module,
    Net,
    assert_same,
    batches,
    blunt_adam,
    loss_of,
    quiet_trainer,
    rank_device,
)
from tests.ranks import on_ranks


def small_steps(parameters):
    return torch.optim.SGD(parameters, lr=1e-3, momentum=0.5)


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_tiny_updates_accumulate_and_overwritten_weights_count(stage, world_size, device):
    def body():
        model = nn.Linear(20, 1, bias=False).to(rank_device(), torch.bfloat16)
        nn.init.ones_(model.weight)
        optimizer = shard(model, torch.optim.SGD(model.parameters(), lr=2**-12), stage, master_weights=True)[1]
        for step in range(64):
            model(torch.ones(20, device=rank_device()).bfloat16()).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 31:
                model.weight.data[0, 0] = 0.5
        return full_state_dict(model)["weight"][0].tolist()

    assert on_ranks(body, world_size, device=device) == [[0.5 - 32 * 2**-12] + [1 - 64 * 2**-12] * 19] * world_size


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_trainer_follows_the_rule_from_the_uncast_weights(stage, tmp_path, device):
    def body():
        torch.manual_seed(dist.get_rank())
        strategy = ZeroStrategy(stage, master_weights=True, bucket_size_mb=TINY_BUCKET_MB)
        trainer = quiet_trainer(strategy, precision="bf16-true", max_epochs=1)
        trainer.fit(Module(optimizer=small_steps))
        trainer.save_checkpoint(tmp_path / "end.ckpt")

    on_ranks(body, device=device)
    on_ranks(
        check_against_the_rule, 1, args=(tmp_path / "end.ckpt",), device=device
    )  # with the ranks' one thread, for their rounding


def check_against_the_rule(path):
    torch.manual_seed(0)
    masters = Net().to(rank_device())
    optimizer = small_steps(masters.parameters())
    for joined in zip(batches(rank=0), batches(rank=1), strict=True):
        half = copy.deepcopy(masters).bfloat16()
        half.zero_grad()
        for x, y in joined:
            (loss_of(half, (x.bfloat16(), y)) / 2).backward()
        for master, p in zip(masters.parameters(), half.parameters(), strict=True):
            master.grad = p.grad.float()
        optimizer.step()
    saved = torch.load(path, weights_only=True)
    (state,) = saved["optimizer_states"]
    assert_same(list(state["lightning_zero"]["master_weights"].values()), list(masters.parameters()), 1e-6)
    assert_same(state["state"], optimizer.state_dict()["state"], 1e-6)
    assert_same(list(saved["state_dict"].values()), [p.bfloat16() for p in masters.parameters()], 0)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_resume_is_exact_through_any_stage_and_world_size(precision, tmp_path, device):
    def train(stage, name, epochs, resume=None):
        torch.manual_seed(0)
        trainer = quiet_trainer(ZeroStrategy(stage, master_weights=True), precision=precision, max_epochs=epochs)
        trainer.fit(Module(optimizer=blunt_adam), ckpt_path=resume and tmp_path / resume)
        trainer.save_checkpoint(tmp_path / name)

    on_ranks(lambda: (train(2, "whole", 2), train(1, "half", 1)), device=device)
    on_ranks(train, 3, args=(3, "passed on", 1, "half"), device=device)
    on_ranks(train, 2, args=(3, "resumed", 2, "passed on"), device=device)
    whole, resumed = (torch.load(tmp_path / name) for name in ("whole", "resumed"))
    assert_same(
        [resumed["state_dict"], resumed["optimizer_states"]], [whole["state_dict"], whole["optimizer_states"]], 0
    )
    plain = quiet_trainer("auto", devices=1, precision=precision, max_epochs=3)
    plain.fit(Module(optimizer=blunt_adam), ckpt_path=tmp_path / "resumed")
    assert plain.global_step == 12


@pytest.mark.parametrize("masters", [False, True])
def test_sixteen_bits_without_masters_get_a_hint(masters, recwarn):
    with mock_backend():
        model = Net().bfloat16()
        shard(model, blunt_adam(model.parameters()), master_weights=masters)
    assert sum("master_weights=True" in str(warning.message) for warning in recwarn) == (not masters)


def test_what_cannot_have_masters_is_refused():
    with mock_backend():
        model = Net().bfloat16()
        with pytest.raises(ValueError, match=r"needs a sharded optimizer.*optimizer_kind"):
            shard(model, torch.optim.LBFGS(model.parameters()), master_weights=True)
        optimizer = shard(model, blunt_adam(model.parameters()), master_weights=True)[1]
        with pytest.raises(ValueError, match="newer lightning_zero"):
            optimizer.load_state_dict({**optimizer.state_dict(), "lightning_zero": {"version": 2}})


@pytest.mark.parametrize("stage", [2, 3])
def test_a_step_with_clipping_runs_as_many_kernels_for_any_number_of_tensors(stage):
    class Kernels(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if ShardedGrad in types:
                return NotImplemented  # count what it runs instead
            self.count += not operator.is_view
            return operator(*args, **(kwargs or {}))

    def kernels(tensors):
        with mock_backend():
            model = nn.ParameterList(torch.ones(16, dtype=torch.bfloat16) for _ in range(tensors))
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            shard(model, optimizer, stage, master_weights=True, full_gradients=False)
            for _ in range(3):
                sum(model).sum().backward()
                with Kernels() as seen:
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
        return seen.count

    assert kernels(8) == kernels(80)
