"""Without a grouped kernel, experts loop over counts that the host reads once for each layer."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from lightning_zero import Topology, parallelize
from lightning_zero.moe import MoE, experts
from tests.ranks import on_ranks


@contextmanager
def reads_without_a_kernel():
    """List the reads of tensors that would be on the device: all but those that come from `.cpu()`."""

    class OnHost(torch.Tensor):
        pass

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name = function.__name__
            if name in names and type(args[0]) is not OnHost:
                reads.append(name)
            result = function(*args, **(kwargs or {}))
            return result.as_subclass(OnHost) if name == "cpu" else result

    reads, names = [], ("cpu", "tolist", "item", "__bool__", "__int__", "__index__", "nonzero", "_grouped_mm")
    with mock.patch.object(experts, "_has_kernel", return_value=False), Reads():
        yield reads


def expert_by_expert(layer, hidden, index, weights):
    up, down = layer.up_proj[index], layer.down_proj[index]
    gate, value = torch.einsum("tkoi,ti->tko", up, hidden).chunk(2, -1)
    return torch.einsum("tkoi,tki,tk->to", down, torch.nn.functional.silu(gate) * value, weights)


def assert_right_with_one_read(layer, reference, index):
    hidden, weights = torch.randn(len(index), 8, requires_grad=True), torch.rand(index.shape)
    with reads_without_a_kernel() as reads:
        output = layer(hidden, index, weights).as_subclass(torch.Tensor)
    assert len(reads) == 1, reads
    expected = expert_by_expert(reference, hidden, index, weights)
    ours, theirs = (
        torch.autograd.grad(result.sin().sum(), [hidden, module.up_proj, module.down_proj])
        for result, module in ((output, layer), (expected, reference))
    )
    assert_close((output, ours[0]), (expected, theirs[0]))
    return ours[1:], theirs[1:]


def test_in_one_process():
    layer = MoE(8, 8, 4).experts
    assert_close(*assert_right_with_one_read(layer, layer, torch.tensor([[0, 3], [3, 1], [3, 0]])))


def spread_over_two_ranks():
    torch.manual_seed(0)
    reference = MoE(8, 8, 4)
    layer = parallelize(copy.deepcopy(reference), Topology(expert_parallel_size=2))
    rank = dist.get_rank()
    torch.manual_seed(rank)
    for choices in 4, 2:  # with 2, no row comes to the second rank
        ours, theirs = assert_right_with_one_read(layer.experts, reference.experts, torch.randint(choices, (5, 2)))
        for own, whole in zip(ours, theirs, strict=True):
            dist.all_reduce(whole)
            assert_close(own, whole.chunk(2)[rank])


def test_with_expert_parallelism():
    on_ranks(spread_over_two_ranks)


@pytest.mark.parametrize(
    ("capability", "dtype", "hip", "expected"),
    [
        ((9, 0), torch.bfloat16, None, True),
        ((10, 3), torch.bfloat16, None, True),
        ((8, 0), torch.bfloat16, None, False),
        ((12, 0), torch.bfloat16, None, False),
        ((9, 0), torch.float16, None, False),
        ((9, 0), torch.float32, None, False),
        ((9, 4), torch.bfloat16, "6.4", False),
    ],
)
def test_the_cards_on_which_torch_has_a_kernel(capability, dtype, hip, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert experts._has_kernel(torch.device("cuda"), dtype) is expected
