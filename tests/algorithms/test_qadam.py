import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from lightning_zero import QAdamOptimizer
from lightning_zero.testing import assert_same_as_ddp
from tests.algorithms import simulation
from tests.models import Module


def parameters(dtype=torch.float64):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in ((4, 3), (5,), ())]


def step(optimizer, number):
    """With gradients that grow, so that they outrun a frozen variance."""
    generator = torch.Generator().manual_seed(number)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.randn(parameter.shape, dtype=parameter.dtype, generator=generator) * 1.5**number
    optimizer.step()


def groups(tensors):
    return [{"params": tensors[:1], "lr": 0.1, "betas": (0.5, 0.9)}, {"params": tensors[1:], "weight_decay": 0.3}]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_it_is_adam_up_to_the_last_step_of_the_warm_up(dtype):
    ours, theirs = parameters(dtype), parameters(dtype)
    optimizers = QAdamOptimizer(groups(ours), warmup_steps=5), torch.optim.Adam(groups(theirs))
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8) for optimizer in optimizers]
    for number in range(6):
        torch.testing.assert_close(ours, theirs)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            step(optimizer, number)
            scheduler.step()
    assert not torch.allclose(ours[0], theirs[0])


def test_each_group_follows_the_rule_with_its_own_settings():
    tensors = parameters()
    optimizer = QAdamOptimizer(groups(tensors), lr=0.01, warmup_steps=3)
    optimizer.param_groups[1]["warmup_steps"] = 5
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, gamma=0.5)
    rules = simulation.QAdam(0.1, 3, betas=(0.5, 0.9)), simulation.QAdam(0.01, 5, weight_decay=0.3)
    expected = [parameters_to_vector(group["params"]).detach() for group in optimizer.param_groups]
    for number in range(10):
        step(optimizer, number)
        scheduler.step()
        for index, (rule, group) in enumerate(zip(rules, optimizer.param_groups, strict=True)):
            expected[index] = rule(expected[index], parameters_to_vector(p.grad for p in group["params"]))
            rule.lr *= 0.5 if number % 4 == 3 else 1
            torch.testing.assert_close(parameters_to_vector(group["params"]), expected[index])


def test_a_steady_gradient_keeps_its_step_after_the_warm_up():
    weight = nn.Parameter(torch.zeros(1, dtype=torch.float64))
    optimizer = QAdamOptimizer([weight], lr=0.01, warmup_steps=20)
    weight.grad = torch.ones_like(weight)
    for _ in range(500):
        optimizer.step()
    assert weight.item() == pytest.approx(-5)


@pytest.mark.parametrize("warmup_steps", [1, 10])
def test_a_row_that_is_first_seen_after_the_warm_up_learns_and_stays_small(warmup_steps):
    table = nn.Embedding(2, 8, _weight=torch.zeros(2, 8))
    optimizer = QAdamOptimizer(table.parameters(), lr=1e-3, warmup_steps=warmup_steps)
    for number in range(300):
        optimizer.zero_grad()
        (0.01 * table(torch.tensor(int(number == 50))).sum()).backward()
        optimizer.step()
    assert table.weight[1].tolist() == pytest.approx([-0.01] * 8, rel=0.01)  # lr / (1 - beta1); Bagua's is about -200


@pytest.mark.parametrize("seed", range(3))
def test_no_weight_moves_more_than_the_learning_rate_after_the_warm_up(seed):
    torch.manual_seed(seed)
    weight = nn.Parameter(torch.zeros(200, dtype=torch.float64))
    optimizer = QAdamOptimizer([weight], lr=0.01, warmup_steps=2)
    for number in range(40):
        before = weight.detach().clone()
        weight.grad = torch.randn_like(weight) * 10 ** (torch.rand(200) * 16 - 10) * (torch.rand(200) < 0.3)
        optimizer.step()
        assert number < 2 or (weight - before).abs().max() <= 0.01 * (1 + 1e-9)


def test_a_late_parameter_has_a_warm_up_of_its_own():
    early, late, _ = parameters()
    twin = nn.Parameter(late.detach().clone())
    optimizer, adam = QAdamOptimizer([early], warmup_steps=3), torch.optim.Adam([twin])
    for number in range(5):
        step(optimizer, number)
    optimizer.add_param_group({"params": [late]})
    for number in range(3):
        step(optimizer, number)
        twin.grad = late.grad
        adam.step()
    torch.testing.assert_close(late, twin)


@pytest.mark.parametrize("saved_at", [2, 4, 6])
def test_resume_in_either_phase(saved_at):
    first = QAdamOptimizer(tensors := parameters(), warmup_steps=4)
    for number in range(saved_at):
        step(first, number)
    second = QAdamOptimizer(copies := copy.deepcopy(tensors), warmup_steps=4)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for number in range(saved_at, 9):
        step(first, number)
        step(second, number)
    torch.testing.assert_close(copies, tensors, rtol=0, atol=0)


def test_it_takes_over_from_adam():
    adam = torch.optim.Adam(tensors := parameters())
    step(adam, 0)
    ours = QAdamOptimizer(copies := copy.deepcopy(tensors), warmup_steps=2)
    ours.load_state_dict(copy.deepcopy(adam.state_dict()))
    step(adam, 1)
    step(ours, 1)
    torch.testing.assert_close(copies, tensors)
    assert ours.param_groups[0]["warmup_steps"] == ours.warmup_steps == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("warmup_steps", 0),
        ("warmup_steps", 2.5),
        ("lr", -1),
        ("lr", float("nan")),
        ("eps", "1e-8"),
        ("weight_decay", -0.1),
        ("betas", (0.9, 1.0)),
        ("betas", 0.9),
    ],
)
def test_bad_settings(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        QAdamOptimizer(parameters(), **{name: value})
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        QAdamOptimizer([{"params": parameters(), name: value}])


def test_sparse_gradients_are_refused():
    table = nn.Embedding(3, 2, sparse=True)
    table(torch.tensor(1)).sum().backward()
    with pytest.raises(RuntimeError, match="sparse=False"):
        QAdamOptimizer(table.parameters()).step()


def test_it_can_be_sharded():
    assert_same_as_ddp(partial(Module, optimizer=partial(QAdamOptimizer, lr=0.02, warmup_steps=2, eps=1e-2)), "zero2")
