"""What can only go wrong with a second kind of device. On the CPU these merely keep the GPU tests working."""

import copy

import pytest
import torch

from lightning_zero import ZeroStrategy, full_state_dict, shard
from lightning_zero.moe.experts import grouped_linear
from tests.models import (
    Module,
    Net,
    ValidatedModule,
    assert_same,
    batches,
    loss_of,
    quiet_trainer,
)
from tests.ranks import on_ranks


def state_follows_the_model_to_its_device(device):
    def train(start):
        torch.manual_seed(0)
        model = Net().to(start)
        optimizer = torch.optim.Adagrad(model.parameters(), eps=1e-2)  # it makes its state at once
        shard(model, optimizer, 3, device=device)
        loss_of(model, [tensor.to(device) for tensor in batches(1)[0]]).backward()
        optimizer.step()
        return full_state_dict(model)

    assert_same(train("cpu"), train(device))


def state_follows_the_model_back(device):
    module, trainer = Module(), quiet_trainer("zero2", accelerator=device, max_steps=1)
    trainer.fit(module)
    state = copy.deepcopy(trainer.optimizers[0]).state
    assert {entry["momentum_buffer"].device for entry in state.values()} == {module.net.last.weight.device}


def a_sharded_module_trains_on_at_another_stage(device):
    def train(*strategies):
        torch.manual_seed(0)
        module = ValidatedModule()
        for strategy in strategies:
            quiet_trainer(strategy, accelerator=device, max_epochs=1).fit(module)
        return module.state_dict(), module.seen

    assert_same(train(ZeroStrategy(3, gather_after_run=False), "zero2"), train("ddp", "ddp"))


def test_moves_between_devices(device):
    def body():
        state_follows_the_model_to_its_device(device)
        state_follows_the_model_back(device)
        a_sharded_module_trains_on_at_another_stage(device)

    on_ranks(body, device=device)


@pytest.mark.parametrize("experts", [4, 1024])
def test_grouped_products_with_odd_and_empty_groups(experts, device):
    torch.manual_seed(0)
    sizes = torch.tensor([3, 0, 9, 0] + [0] * (experts - 4), device=device)
    rows, weight = (torch.randn(shape, device=device).bfloat16() for shape in [(12, 16), (experts, 8, 16)])
    ours, plain = weight.clone().requires_grad_(), weight.float().requires_grad_()
    result = grouped_linear(rows, ours, sizes.cumsum(0).int())
    expected = torch.einsum("ri,roi->ro", rows.float(), plain.repeat_interleave(sizes, 0))
    for each in (result, expected):
        each.square().mean().backward()
    assert_same([result.float(), ours.grad.float()], [expected, plain.grad], 0.02)
