"""A checksum follows a tensor's values, and not where they lie."""

import pytest
import torch
from torch import nn

from lightning_zero import gathered, shard
from lightning_zero.core.replicas import checksum
from lightning_zero.testing import mock_backend


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex64, torch.int8])
def test_views_count_as_their_copies(dtype):
    base = torch.arange(1, 40).to(dtype)
    views = [base[start:stop:step] for start in range(4) for stop in range(4, 14) for step in (1, 2)]
    for view in [*views, base[3], base[1:7].view(2, 3).T, base[1].expand(4), base[1:5].conj()]:
        copy = torch.empty(view.shape, dtype=dtype).copy_(view)
        assert checksum([view]) == checksum([copy]) != checksum([copy + 1])


def test_gathering_16_bit_parameters_of_odd_sizes():
    model = nn.ParameterList([torch.ones(size, dtype=torch.bfloat16) for size in (3, 2)])
    with mock_backend(world_size=1):
        shard(model, torch.optim.SGD(model.parameters()), 3, master_weights=True)
        with gathered(model):
            assert [parameter.tolist() for parameter in model] == [[1, 1, 1], [1, 1]]
