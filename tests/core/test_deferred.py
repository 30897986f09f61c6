"""A deferred copy gives what the copy would have given, whatever happens to it or its source."""

import copy
import os
import pickle
import sys

import numpy as np
import pytest
import torch
from torch import nn

from lightning_zero.core.deferred import deferring_copies, is_deferred, make_plain

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux defers copies")

VALUES = torch.arange(64 * 64.0).reshape(64, 64).sin().bfloat16()


@pytest.fixture
def mapped(tmp_path):
    torch.save(VALUES, tmp_path / "weights")
    return lambda: torch.load(tmp_path / "weights", mmap=True)


def tied_layers(weight):
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False))
    model[0].weight = model[1].weight = nn.Parameter(weight)
    return model


@pytest.mark.parametrize(
    "use",
    [
        lambda p: p + 0,
        lambda p: p.detach().numpy(),
        lambda p: p.data.tolist(),
        lambda p: torch.cat([p, p])[64:],
        lambda p: torch.zeros_like(p).add_(p),
        lambda p: torch.tensor(p),
        lambda p: p.to(torch.float64),
        lambda p: nn.Parameter(p),
        copy.deepcopy,
        lambda p: pickle.loads(pickle.dumps(p)),
    ],
)
def test_any_use_sees_the_values(mapped, use):
    with deferring_copies():
        model = tied_layers(mapped()).float()
    weight = model[0].weight
    assert is_deferred(weight)
    assert weight is model[1].weight
    assert isinstance(weight, nn.Parameter)
    assert (weight.dtype, weight.stride(), weight.is_contiguous()) == (torch.float32, (64, 1), True)
    assert torch.equal(torch.as_tensor(use(weight)).float(), VALUES.float())
    make_plain(model)
    assert type(weight) is nn.Parameter
    assert weight.requires_grad
    assert not vars(weight)


def test_it_trains_and_its_aliases_follow(mapped):
    with deferring_copies():
        model = tied_layers(mapped()).float()
        alias = model.state_dict()["0.weight"]
    expected = tied_layers(VALUES.float())
    for each in (model, expected):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        each(torch.ones(64)).sum().backward()
        optimizer.step()
    assert torch.equal(alias, expected[0].weight)


def test_a_write_to_the_source_does_not_reach_the_copy(mapped):
    first, second = mapped(), mapped()
    array = np.ones((64, 64), np.float32)
    with deferring_copies():
        copies = first.float(), second.float(), torch.from_numpy(array).double()
        first.data[:3].zero_()
        array[:] = 0
    second.zero_()
    assert torch.equal(copies[0], VALUES.float())
    assert torch.equal(copies[1], VALUES.float())
    assert copies[2].all()


def test_a_subclass_can_be_made_from_it(mapped):
    class Marked(nn.Parameter):
        pass

    with deferring_copies():
        model = tied_layers(mapped()).float()
        made = [torch.Tensor._make_subclass(Marked, mapped().float()), Marked(torch.empty(0))]
        made[1].data = mapped().float()
    made.append(torch.Tensor._make_subclass(Marked, model[0].weight.data))
    assert all(torch.equal(each, VALUES.float()) for each in made)


def test_a_cast_that_autograd_records_is_not_deferred(mapped):
    weight = nn.Parameter(mapped())
    with deferring_copies():
        weight.float().sum().backward()
    assert weight.grad.all()
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ
