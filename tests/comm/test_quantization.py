import random
from itertools import accumulate

import pytest
import torch
import torch.distributed as dist

from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.gloo import GlooCollectives
from lightning_zero.comm.quantization import ERROR_DTYPE, QuantizedCollectives, decode, encode
from tests.comm.rounding import rounded
from tests.models import rank_device
from tests.ranks import on_ranks


def round_trip(values, errors=None):
    return decode(encode(values, errors), torch.empty_like(values))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("numel", [1, 255, 256, 257, 140_001])
def test_the_codec_follows_its_rule(numel, dtype):
    torch.manual_seed(numel)
    values = (torch.randn(numel) * torch.logspace(-4, 2, numel)).to(dtype)
    assert torch.equal(round_trip(values), rounded(values).to(dtype))
    assert encode(values).nbytes == -(-numel // 256) * 260


def test_small_values_survive_beside_large_ones():
    torch.manual_seed(0)
    small = torch.randn(512) * 1e-4
    decoded = round_trip(torch.cat([torch.randn(512) * 0.1, small]))[512:]
    assert (decoded - small).norm() < 0.01 * small.norm()


@pytest.mark.parametrize("value", [0.0, 1e-44, 1e-37, -3e38])
def test_extreme_values(value):
    values = torch.tensor([value, 0.0])
    torch.testing.assert_close(round_trip(values), values, rtol=1e-6, atol=1e-38 if value else 0)


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_non_finite_values_stay_visible_and_leave_no_error(value):
    values, errors = torch.ones(600), torch.zeros(600, dtype=ERROR_DTYPE)
    values[300] = value
    assert round_trip(values, errors).isfinite().tolist() == [not 256 <= index < 512 for index in range(600)]
    assert not errors.any()


def test_error_feedback_gets_across_what_rounding_drops():
    values, errors = torch.tensor([1.0, 0.001]), torch.zeros(2, dtype=ERROR_DTYPE)
    assert round_trip(values)[1] == 0
    total = sum(round_trip(values, errors) for _ in range(100))
    torch.testing.assert_close(total + errors, 100 * values, rtol=0.01, atol=0)


def check_reductions(rank, classes):
    size, device = dist.get_world_size(), rank_device()
    for cls in classes:
        exact = cls(dist.group.WORLD, device)
        for seed in range(8):
            generator = random.Random(seed)
            sizes = [generator.choice([0, 1, 256, 700]) for _ in range(size - 1)] + [5]
            bounds = list(accumulate(sizes, initial=0))
            torch.manual_seed(seed)
            everyones = torch.randn(size, bounds[-1]).to(device)
            mean, collectives = sum(map(rounded, everyones)) / size, QuantizedCollectives(exact)

            output = torch.empty(sizes[rank], device=device)
            collectives.reduce_scatter([everyones[rank].clone()], bounds, output, size).wait()
            torch.testing.assert_close(output, mean[bounds[rank] : bounds[rank + 1]])

            flats = [everyones[rank].clone() for _ in range(3)]
            transfers = [collectives.all_reduce([flat], size) for flat in flats]
            results = [torch.empty_like(mean) for _ in range(size)]
            dist.all_gather(results, mean)  # the caller's own collectives may come in between
            for transfer in transfers:
                transfer.wait()
            dist.all_gather(results, flats[0])
            assert all(torch.equal(each, flats[0]) for each in (*flats, *results))
            torch.testing.assert_close(flats[0], rounded(mean))

        errors, total = torch.zeros_like(mean, dtype=ERROR_DTYPE), 0
        for _ in range(10):
            QuantizedCollectives(exact, errors).all_reduce([flat := everyones[rank].clone()], size).wait()
            total += flat
        dist.all_reduce(unsent := errors.float() / size)
        torch.testing.assert_close(total + unsent, 10 * everyones.mean(0), rtol=0, atol=1e-3)


@pytest.mark.parametrize("world_size", [2, 3])
def test_quantized_reductions(world_size, device):
    on_ranks(
        check_reductions,
        world_size,
        args=([Collectives, GlooCollectives] if device == "cpu" else [Collectives],),
        device=device,
    )
