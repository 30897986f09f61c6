"""Parameters outside their unit: DDP's result, or an error that names `gathered()`."""

import copy
import io
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from lightning_zero import full_state_dict, gathered, shard
from lightning_zero.testing import mock_backend, spawn
from tests.models import Net, assert_same, batches, loss_of, momentum_sgd
from tests.ranks import on_ranks


def sharded_and_plain(**options):
    torch.manual_seed(0)
    model = Net()
    plain = copy.deepcopy(model)
    return (model, shard(model, momentum_sgd(model.parameters()), 3, **options)[1]), (
        plain,
        momentum_sgd(plain.parameters()),
    )


def step(model, optimizer):
    loss_of(model, batches(rank=0)[0]).backward()
    optimizer.step()
    optimizer.zero_grad()


def test_a_released_parameter_describes_itself_without_communication():
    with mock_backend() as record:
        (model, _), _ = sharded_and_plain()
        record.clear()
        weight = model.to("cpu").float().layers[0].linear.weight
        assert (weight.shape, weight.dtype, weight.numel(), weight.ndim, len(weight)) == (
            (11, 11),
            torch.float32,
            121,
            2,
            11,
        )
        assert "gathered()" in repr(weight)
        assert record.names == []


@torch.no_grad()
def clamp(model, optimizer):
    for p in model.parameters():
        p.clamp_(-0.1, 0.1)


def write_through_views_later(model, optimizer):
    for view in [p.data for p in model.parameters()]:
        view.mul_(0.5)


def assign(model, optimizer):
    for p in model.parameters():
        p.data = p.data.t().clone() if p.shape == (11, 11) else p.data + 1


def hold_views_over_a_step(model, optimizer):
    state = model.state_dict()
    step(model, optimizer)
    state["last.bias"].add_(1)
    return copy.deepcopy(state)


def load(model, optimizer):
    model.load_state_dict(
        {name: torch.full(p.shape, 0.01) + torch.eye(p.shape[-1])[0] for name, p in model.named_parameters()}
    )


def copy_and_pickle(model, optimizer):
    torch.save(model, file := io.BytesIO())
    clones = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    return [clone(torch.ones(6)) for clone in clones]


def flatten(model, optimizer):
    vector = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.nn.utils.vector_to_parameters(vector * 2, model.parameters())
    return vector


def swap_inside_gathered(model, optimizer):
    with gathered(model):
        originals = [p.data for p in model.parameters()]
        for p in model.parameters():
            p.data = torch.ones_like(p)
        output = model(torch.ones(6)).detach()
        for p, original in zip(model.parameters(), originals, strict=True):
            p.data = original
    return output


def work_alone_inside_gathered(model, optimizer):
    with gathered(model):
        assert type(model.first.weight) is torch.nn.Parameter
        torch.nn.init.ones_(model.layers[1].linear.bias)
        with torch.no_grad():
            output = model(torch.ones(6)) if dist.get_rank() == 1 else None
        dist.barrier()
    return output


@torch.inference_mode()
def infer(model, optimizer):
    """As Lightning evaluates on NCCL. Nothing made here may get in the way of later training."""
    return (
        model(torch.ones(6)).tolist(),
        model.layers[0].norm.weight.tolist(),
        full_state_dict(model)["last.bias"].tolist(),
    )


def step_inside_gathered(model, optimizer):
    with gathered(model):
        step(model, optimizer)
        return model.last.weight.detach().clone()


@pytest.mark.parametrize(
    "use",
    [
        clamp,
        write_through_views_later,
        assign,
        hold_views_over_a_step,
        load,
        copy_and_pickle,
        flatten,
        swap_inside_gathered,
        work_alone_inside_gathered,
        step_inside_gathered,
        infer,
    ],
)
def test_same_as_a_plain_model(use):
    def body():
        results = []
        for model, optimizer in sharded_and_plain():
            step(model, optimizer)
            result = use(model, optimizer)
            step(model, optimizer)
            results.append((result, full_state_dict(model)))
        assert_same(*results)

    on_ranks(body, 3, timeout=60)


def swap(model):
    original = model.last.weight.data
    model.last.weight.data = torch.zeros_like(original)


def write_differently(model):
    with gathered(model.last), torch.no_grad():
        model.last.weight[0, 0] *= 1 - 2 * dist.get_rank()


def load_on_rank_0(model):
    if dist.get_rank() == 0:
        model.load_state_dict(Net().state_dict())
    model(torch.ones(6))


@pytest.mark.parametrize("misuse", [swap, write_differently, load_on_rank_0, torch.nn.Module.half])
def test_what_cannot_be_the_same_names_gathered(misuse):
    def body():
        (model, _), _ = sharded_and_plain()
        with pytest.raises(RuntimeError, match=r"gathered\(\)"):
            misuse(model)

    spawn(body, timeout=60)


def test_a_forward_on_one_rank_is_served_by_ranks_that_go_on_training():
    def body(rank):
        results = []
        for model, optimizer in sharded_and_plain():
            with torch.no_grad():
                outputs = [model(torch.ones(6)) for _ in range(rank)]
            step(model, optimizer)
            results.append((outputs, full_state_dict(model)))
        assert_same(*results)

    on_ranks(body, 3, timeout=60)


@pytest.mark.parametrize(
    ("use", "named"),
    [
        (lambda model: model(torch.ones(6)), "A forward pass of the model"),
        (lambda model: model.layers[1].norm.bias.sum(), "`layers.1`"),
    ],
)
def test_ranks_that_never_come_are_named_in_bounded_time(use, named):
    def body(rank):
        (model, _), _ = sharded_and_plain(rank_timeout=timedelta(seconds=1.5))
        if rank != 1:
            message = rf"{named} needs every rank.*ranks \[0, 2\] came.*ranks \[1\].*gathered\(model\).*synced_gpus"
            with torch.no_grad(), pytest.raises(RuntimeError, match=message):
                use(model)
        dist.barrier()

    spawn(body, 3, timeout=60)
