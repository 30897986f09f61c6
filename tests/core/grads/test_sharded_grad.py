import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_zero import shard
from lightning_zero.testing import mock_backend
from tests.models import momentum_sgd


@pytest.fixture
def layer():
    with mock_backend() as record:
        layer = nn.Linear(8, 4)
        shard(layer, momentum_sgd(layer.parameters()))
        layer(torch.ones(8)).sum().backward()
        record.clear()
        yield layer
        assert record.names == []  # nothing that a stand-in does may wait for another rank


@pytest.mark.parametrize(
    "operation",
    [
        torch.sum,
        torch.clone,
        torch.isnan,
        copy.deepcopy,
        dist.all_reduce,
        lambda gradient: gradient * 2,
        lambda gradient: gradient[0],
        lambda gradient: gradient.tolist(),
        lambda gradient: gradient.numpy(),
        lambda gradient: gradient.norm(1),
        lambda gradient: gradient.norm(dim=0),
        lambda gradient: gradient.add_(1),
        lambda gradient: gradient.mul_(torch.ones(4, 8)),
        lambda gradient: gradient.div_(2, rounding_mode="floor"),
        lambda gradient: gradient.clamp_(max=1).norm(),
        lambda gradient: torch.ones(4, 8).mul_(gradient),
        lambda gradient: torch.ones(4, 8).copy_(gradient),
        lambda gradient: setattr(gradient, "data", torch.ones(4, 8)),
    ],
)
def test_what_it_cannot_answer_names_the_way_out(layer, operation):
    with pytest.raises(RuntimeError, match=r"`weight` is sharded.*full_gradients=True"):
        operation(layer.weight.grad)


def test_it_looks_like_the_gradient(layer):
    gradient = layer.weight.grad
    assert (gradient.shape, gradient.dtype, gradient.device) == ((4, 8), torch.float32, layer.weight.device)
    assert "sharded gradient of weight" in f"{gradient}"


def test_its_norm_follows_scaling_and_zeroing(layer):
    gradient = layer.weight.grad
    before = gradient.norm()
    assert before > 0
    assert gradient.mul_(-3).div_(torch.tensor([2.0])).data.norm(2) == pytest.approx(1.5 * before)
    assert gradient.clamp_(-1, 1).zero_().detach().norm() == 0
