import random
from itertools import accumulate

import pytest
import torch
import torch.distributed as dist

from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.context import collectives_for
from lightning_zero.comm.gloo import GlooCollectives
from lightning_zero.testing import mock_backend
from tests.ranks import on_ranks

CPU = torch.device("cpu")


def check_collectives(rank, cls):
    collectives, world_size = cls(dist.group.WORLD, CPU), dist.get_world_size()
    for seed in range(20):
        generator, dtype = random.Random(seed), [torch.float32, torch.complex64, torch.bfloat16][seed % 3]
        sizes = [8] * world_size if seed % 2 else [generator.choice([0, 1, 13]) for _ in range(world_size - 1)] + [5]
        bounds = list(accumulate(sizes, initial=0))
        cuts = sorted(generator.sample(range(1, bounds[-1]), 3)) if cls.takes_segments else []
        torch.manual_seed(seed)
        everyones = torch.randint(-8, 8, (world_size, bounds[-1])).to(dtype)  # sums and quarters of these are exact
        quarter, own = everyones.sum(0) / 4, slice(*bounds[rank : rank + 2])

        output = torch.empty(sizes[rank], dtype=dtype)
        collectives.reduce_scatter(everyones[rank].clone().tensor_split(cuts), bounds, output, 4).wait()
        assert torch.equal(output, quarter[own])

        flat = torch.zeros_like(quarter)
        flat[own] = output
        collectives.all_gather(flat.tensor_split(cuts), bounds).wait()
        assert torch.equal(flat, quarter)

        flat = everyones[rank].clone()
        collectives.all_reduce(flat.tensor_split(cuts), 4).wait()
        assert torch.equal(flat, quarter)

    large, output = torch.full((world_size,), 60000, dtype=torch.half), torch.empty(1, dtype=torch.half)
    collectives.reduce_scatter([large], range(world_size + 1), output, world_size).wait()
    assert output.item() == pytest.approx(60000, rel=1e-2)  # though the sum would overflow


@pytest.mark.parametrize("cls", [Collectives, GlooCollectives])
@pytest.mark.parametrize("world_size", [2, 3])
def test_collectives(world_size, cls):
    on_ranks(check_collectives, world_size, args=(cls,))


def test_only_gloo_gets_gloos_tricks():
    assert on_ranks(lambda: type(collectives_for(dist.group.WORLD, CPU))) == [GlooCollectives] * 2
    with mock_backend():
        assert type(collectives_for(dist.group.WORLD, CPU)) is Collectives
