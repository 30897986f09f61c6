import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_zero import full_state_dict, no_sync, shard
from lightning_zero.testing import mock_backend
from tests.models import Net, assert_same, batches, loss_of, momentum_sgd, rank_device
from tests.ranks import on_ranks


@pytest.fixture
def layer():
    with mock_backend() as record:
        layer = nn.Linear(8, 4)
        shard(layer, momentum_sgd(layer.parameters()))
        layer(torch.ones(8)).sum().backward()
        record.clear()
        yield layer
        assert record.names == []  # none of these uses may wait for another rank


def test_it_looks_like_the_gradient(layer):
    gradient = layer.weight.grad
    assert (gradient.shape, gradient.dtype, gradient.device) == ((4, 8), torch.float32, layer.weight.device)
    assert "sharded gradient of weight" in f"{gradient}"
    assert gradient.isfinite().all()


def test_its_norm_follows_scaling_and_zeroing(layer):
    gradient = layer.weight.grad
    before = gradient.norm()
    assert before > 0
    assert gradient.mul_(-3).div_(torch.tensor([2.0])).data.norm(2) == pytest.approx(1.5 * before)
    assert gradient.clamp_(-1, 1).zero_().detach().norm() == 0


def through_a_view(gradient):
    flat = gradient.view(-1)
    gradient.mul_(2)
    flat[:2] = 0.5
    return gradient.clone()


def through_numpy(gradient):
    array = gradient.numpy() if gradient.is_cpu else gradient.cpu().numpy()
    array *= 2
    return array.tolist()


USES = [
    torch.sum,
    torch.clone,
    copy.deepcopy,
    through_a_view,
    through_numpy,
    lambda gradient: gradient * 2,
    lambda gradient: gradient[0].clone(),
    lambda gradient: gradient.tolist(),
    lambda gradient: gradient.norm(1),
    lambda gradient: gradient.norm(dim=0),
    lambda gradient: gradient.add_(1).norm(),
    lambda gradient: gradient.mul_(gradient.abs()).clone(),
    lambda gradient: gradient.clamp_(max=0.01).norm(),
    lambda gradient: gradient.new_ones(gradient.shape).copy_(gradient),
    lambda gradient: setattr(gradient, "data", gradient.sign()),
]


def pair(stage=2):
    torch.manual_seed(0)
    plain = Net(depth=1).to(rank_device())
    model = copy.deepcopy(plain)
    ours = shard(model, momentum_sgd(model.parameters()), stage)
    return ours, (DistributedDataParallel(plain), momentum_sgd(plain.parameters()))


@pytest.mark.parametrize("stage", [2, 3])
def test_any_use_on_every_rank_gives_ddps_result(stage, device):
    def body():
        seen = []
        (model, _), (ddp, _) = both = pair(stage)
        for each, optimizer in both:
            seen.append([])
            for use, batch in zip(USES, batches(len(USES)), strict=True):
                optimizer.zero_grad()
                loss_of(each, batch).backward()
                seen[-1] += [use(parameter.grad) for parameter in each.parameters()]
                nn.utils.clip_grad_norm_(each.parameters(), 1.0)
                optimizer.step()
        assert_same(*seen)
        assert_same(full_state_dict(model), dict(ddp.module.state_dict()))

    on_ranks(body, device=device)


CHECKS = [
    lambda gradient: gradient.isnan().any(),
    lambda gradient: torch.isfinite(gradient).all(),
    lambda gradient: (~gradient.isfinite()).any(),
    lambda gradient: (torch.isnan(gradient) | torch.isinf(gradient)).any(),
]


def test_checks_for_nan_and_infinity(device):
    def body(rank):
        both = pair()
        for poison in 1.0, torch.nan, torch.inf:
            answers = []
            for model, optimizer in both:
                optimizer.zero_grad()
                last = list(model.parameters())[-1]
                (loss_of(model, batches(1)[0]) + last[rank] * (poison if rank else 1)).backward()
                alone = [check(p.grad) for p in model.parameters() for check in CHECKS] if rank == 0 else []
                last.grad[~last.grad.isfinite()] = 7
                answers.append([alone, last.grad.clone()])
            assert_same(*answers)

    on_ranks(body, device=device)


def test_what_would_not_be_ddps_value_raises():
    def body():
        (model, optimizer), _ = pair()

        def backward():
            loss_of(model, batches(1)[0]).backward()

        for _ in range(2):  # the first pass changes the layout
            backward()
            kept = model.last.bias.grad
            optimizer.zero_grad()
        with no_sync(model):
            backward()
        with pytest.raises(RuntimeError, match=r"gone with a later backward pass.*clone"):
            kept.sum()
        with pytest.raises(RuntimeError, match=r"`last.bias` is sharded.*between micro-batches.*zero1"):
            model.last.bias.grad.sum()
        counts = []
        model.first.bias.register_post_accumulate_grad_hook(lambda parameter: counts.append(parameter.shape))
        backward()
        assert len(counts) == 1

    on_ranks(body)


def test_a_hook_that_changes_an_accumulated_gradient_raises():
    def body():
        (model, _), _ = pair()

        def clamp(parameter):
            parameter.grad.clamp_(-1, 1)

        model.last.bias.register_post_accumulate_grad_hook(clamp)
        with no_sync(model):
            loss_of(model, batches(1)[0]).backward()
        with pytest.raises(RuntimeError, match="between micro-batches"):
            loss_of(model, batches(1)[0]).backward()

    on_ranks(body)


def test_a_read_on_one_rank_alone_is_an_error_on_all():
    def body(rank):
        (model, optimizer), _ = pair()
        loss_of(model, batches(1)[0]).backward()
        with pytest.raises(RuntimeError, match="out of step.*" + ("an optimizer step" if rank else "`last.bias`")):
            optimizer.step() if rank else model.last.bias.grad.sum()

    on_ranks(body)
