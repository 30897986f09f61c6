"""Stage 3's all-gathers in 16 bits, against DDP under autocast."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from lightning_zero import full_state_dict, shard
from lightning_zero.testing import mock_backend
from tests.models import assert_same, momentum_sgd, rank_device
from tests.ranks import on_ranks

WIDTH = 264  # so that a block is large enough to be rounded
STEPS = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, use):
        return x + use(self, self.norm(x)).tanh()


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, use):
        for block in self.blocks:
            x = block(x, use)
        return x.square().mean()


def plain(block, x):
    return block.linear(x)


def recomputed(block, x):
    return checkpoint(block.linear, x, use_reentrant=False)


def with_float32_read(block, x):
    return block.linear(x) * block.linear.weight.abs().mean(1)


def without_autocast(block, x):
    with torch.autocast(x.device.type, enabled=False):
        return block.linear(x.float())


def read_on_one_rank(block, x):
    return with_float32_read(block, x) if dist.get_rank() == 1 else block.linear(x)


def with_write(block, x):
    with torch.no_grad():
        block.linear.weight.mul_(0.999)
    return block.linear(x)


class Tagged(torch.Tensor):
    pass


def with_a_subclass(block, x):
    output = block.linear(x.as_subclass(Tagged))
    assert type(output) is Tagged
    return output.as_subclass(torch.Tensor)


def train_step(model, optimizer, step, use, autocast=True):
    device = rank_device()
    x = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(10 * step + dist.get_rank())).to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        loss = model(x, use)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def beside_ddp(use, frozen=False, **options):
    """The unusual use begins once the gathers are rounded, and ends again."""
    torch.manual_seed(0)
    model = Blocks().to(rank_device())
    model.blocks[1].linear.requires_grad_(not frozen)
    reference = DistributedDataParallel(copy.deepcopy(model))
    expected = momentum_sgd(reference.parameters())
    optimizer = shard(model, momentum_sgd(model.parameters()), 3, device=rank_device(), **options)[1]
    for step in range(STEPS):
        train_step(model, optimizer, step, use if step == 2 else plain)
        train_step(reference, expected, step, use if step == 2 else plain)
    assert_same(full_state_dict(model), reference.module.state_dict(), tolerance=0)


@pytest.mark.parametrize(
    "use", [plain, recomputed, with_float32_read, without_autocast, read_on_one_rank, with_write, with_a_subclass]
)
def test_by_default_the_weights_are_ddps_to_the_bit(use, device):
    def body():
        beside_ddp(use)
        beside_ddp(use, frozen=True, reshard_after_forward=False)

    on_ranks(body, device=device)


def gathered_bytes(use=plain, autocast=True, **options):
    with mock_backend() as record:
        model = Blocks()
        optimizer = shard(model, momentum_sgd(model.parameters()), 3, **options)[1]
        for step in range(STEPS):
            record.clear()
            train_step(model, optimizer, step, use, autocast)
    return sum(each.numel * each.dtype.itemsize for each in record.collectives if each.name == "all_gather")


def test_half_the_bytes_travel_unless_float32_is_needed():
    exact = gathered_bytes(gather_dtype="float32")
    assert gathered_bytes() == pytest.approx(exact / 2, rel=0.04)
    assert gathered_bytes(autocast=False) == exact
    assert gathered_bytes(with_float32_read) == exact
    assert gathered_bytes(autocast=False, gather_dtype=torch.bfloat16) == exact / 2


def test_gather_dtype_computes_with_rounded_weights_and_steps_exact_ones(device):
    def functional(block, x):
        return F.linear(x, block.linear.weight, block.linear.bias)

    def body():
        torch.manual_seed(0)
        model = Blocks().to(rank_device())
        exact = copy.deepcopy(model)
        rounded = DistributedDataParallel(copy.deepcopy(model))
        expected = momentum_sgd(exact.parameters())
        optimizer = shard(model, momentum_sgd(model.parameters()), 3, device=rank_device(), gather_dtype="bfloat16")[1]

        def take_gradients(*_):
            for own, source in zip(exact.parameters(), rounded.parameters(), strict=True):
                own.grad, source.grad = source.grad, None

        expected.register_step_pre_hook(take_gradients)
        for step in range(STEPS):
            rounded.module.load_state_dict({name: value.bfloat16() for name, value in exact.state_dict().items()})
            train_step(rounded, expected, step, functional, autocast=False)
            train_step(model, optimizer, step, functional, autocast=False)
        assert_same(full_state_dict(model), exact.state_dict(), tolerance=0)

    on_ranks(body, device=device)
