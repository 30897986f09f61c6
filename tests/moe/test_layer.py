"""`MoE` in one process, against a loop over its tokens."""

import copy
import math
import pickle
import random
from fractions import Fraction

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_zero.errors import SetupError
from lightning_zero.moe import MoE, collect_losses, routing_metrics, update_biases
from tests.models import INPUTS
from tests.moe.models import EVERY_OPTION, Mixture
from tests.ranks import only_on_gpu


def feed_forward(x, up, down, gated):
    inner = up @ x
    return down @ (F.silu(inner[: len(inner) // 2]) * inner[len(inner) // 2 :] if gated else F.silu(inner))


def token_by_token(layer, hidden, mask):
    """The output, the weighted losses, the load and the number of dropped choices."""
    router, experts, count = layer.router, layer.experts, layer.num_experts
    real = [token for token in range(len(hidden)) if mask[token]]
    logits = {token: router.weight @ hidden[token] for token in real}
    scores = {
        token: each.softmax(0) if router.scoring == "softmax" else each.sigmoid() for token, each in logits.items()
    }
    bias = 0 if router.selection_bias is None else router.selection_bias
    chosen = {token: (scores[token] + bias).argsort(descending=True)[: router.top_k] for token in real}
    even = Fraction(len(real) * router.top_k, count)
    factor = layer.capacity_factor
    capacity = math.inf if factor is None else max(layer.min_capacity, math.ceil(Fraction(str(factor)) * even))
    outputs, load, dropped = [torch.zeros_like(row) for row in hidden], [0] * count, 0
    for place in range(router.top_k):
        for token in real:
            expert = chosen[token][place]
            load[expert] += 1
            dropped += load[expert] > capacity
            weight = scores[token][expert] / (scores[token][chosen[token]].sum() if router.normalize else 1)
            result = feed_forward(hidden[token], experts.up_proj[expert], experts.down_proj[expert], experts.gated)
            outputs[token] = outputs[token] + weight * result * (load[expert] <= capacity)
    for token in real if layer.shared else ():
        shared = layer.shared.up_proj.weight, layer.shared.down_proj.weight
        outputs[token] = outputs[token] + feed_forward(hidden[token], *shared, experts.gated)
    probabilities = sum(each / each.sum() for each in scores.values()) / len(real)
    aux_loss = sum(load[expert] / float(even) * probabilities[expert] for expert in range(count))
    z_loss = sum(each.exp().sum().log() ** 2 for each in logits.values()) / len(real)
    return torch.stack(outputs), layer.aux_loss_weight * aux_loss + layer.z_loss_weight * z_loss, load, dropped


@pytest.mark.parametrize("seed", range(24))
def test_a_random_layer_equals_a_loop_over_its_tokens(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    count, width = choose([1, 3, 4, 8]), choose([4, 8, 5])  # 5 is too odd for the kernel, and so is float64
    options = {"gated": [True, False], "shared_experts": [0, 2], "scoring": ["softmax", "sigmoid"]}
    options |= {"normalize": [None, True, False], "capacity_factor": [None, 0.5, 1.1], "min_capacity": [0, 2]}
    options |= {"bias_update_rate": [0, 0.1], "dtype": [torch.float32, torch.float32, torch.float64]}
    options = {name: choose(values) for name, values in options.items()}
    layer = MoE(width, 8, count, choose(range(1, count + 1)), aux_loss_weight=0.3, z_loss_weight=0.2, **options)
    if layer.bias_update_rate:
        layer.router.selection_bias.normal_(std=0.3)
    hidden = torch.randn(2, 5, width, dtype=options["dtype"], requires_grad=True)
    mask = choose([None, torch.arange(10).view(2, 5) % 3])

    with collect_losses(layer) as losses:
        output = layer(hidden if mask is None else hidden.masked_fill(mask[..., None] == 0, math.nan), mask)
    expected, loss, load, dropped = token_by_token(
        layer, hidden.flatten(0, 1), [1] * 10 if mask is None else mask.view(-1)
    )

    assert_close((output, sum(losses)), (expected.view_as(hidden), loss))
    assert (layer.load.tolist(), layer.dropped) == (load, dropped)
    inputs = [hidden, *layer.parameters()]
    ours, theirs = (output.sin().sum() + sum(losses)), (expected.sin().sum() + loss)
    assert_close(torch.autograd.grad(ours, inputs), torch.autograd.grad(theirs, inputs))


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="This torch has no grouped kernel")
@pytest.mark.parametrize(("width", "calls"), [(8, 2), (5, 0)])
def test_the_kernel_runs_where_it_can_and_idle_experts_get_zero_gradients(width, calls, monkeypatch):
    seen, kernel = [], F.grouped_mm
    monkeypatch.setattr(F, "grouped_mm", lambda *args, **kwargs: seen.append(1) or kernel(*args, **kwargs))
    layer = MoE(width, 8, 8, top_k=1)
    layer(torch.ones(3, width)).sum().backward()
    assert len(seen) == calls
    assert torch.equal(layer.experts.up_proj.grad.flatten(1).any(1), layer.load > 0)


@pytest.mark.parametrize(("tokens", "mask"), [(0, None), (3, torch.zeros(3))])
def test_no_tokens_give_zero_losses_and_gradients(tokens, mask):
    layer = MoE(8, 8, 4, **EVERY_OPTION)
    with collect_losses(layer) as losses:
        output = layer(torch.randn(tokens, 8), mask)
    (output.sum() + sum(losses)).backward()
    assert output.shape == (tokens, 8)
    assert not any(each.any() for each in (output, *losses, *(p.grad for p in layer.parameters())))
    assert set(map(float, routing_metrics(layer).values())) == {0}


def test_evaluation_drops_nothing_and_the_metrics_say_what_training_dropped():
    model = nn.Sequential(MoE(8, 8, 4, top_k=1, capacity_factor=1.0, min_capacity=0))
    assert (routing_metrics(model), model[0].load) == ({}, None)
    assert model(torch.ones(8, 8)).any(1).tolist() == [True] * 2 + [False] * 6
    metrics = routing_metrics(model)
    assert [metrics[f"0/{key}"] for key in ("max_load", "min_load", "dropped")] == [4, 0, 0.75]
    assert model.eval()(torch.ones(8, 8)).any(1).all()
    assert model[0].dropped == 0


def test_the_router_and_its_bias_stay_in_float32():
    layer, hidden = MoE(8, 8, 4, z_loss_weight=1.0, bias_update_rate=1e-3).eval(), torch.randn(64, 8)
    with collect_losses(layer) as losses:
        exact = layer(hidden)
        with torch.autocast("cpu", torch.bfloat16):
            mixed = layer(hidden)
    assert torch.equal(*losses)
    assert_close(mixed, exact.bfloat16(), atol=0.01, rtol=0.02)
    layer.router.selection_bias.fill_(0.501)
    assert layer.bfloat16()(hidden.bfloat16()).dtype == torch.bfloat16
    assert torch.equal(layer.state_dict()["router.selection_bias"], torch.full((4,), 0.501))


def accumulated(call):
    """A layer runs twice in each of three passes, whose losses get different scales."""
    torch.manual_seed(0)
    layer, hidden = MoE(8, 8, 4, **EVERY_OPTION), torch.randn(3, 9, 8, requires_grad=True)

    def scaled_loss(number):
        with collect_losses(layer) as losses:
            output = call(layer, hidden[number])
        return (output.square().mean() + losses[0] + 7 * losses[1]) * 4.0**number

    first, second = scaled_loss(0), scaled_loss(1)
    first.backward()
    (second + scaled_loss(2)).backward()
    load = layer.load
    update_biases(layer)
    return hidden.grad, [p.grad for p in layer.parameters()], layer.router.selection_bias, load


@pytest.mark.parametrize("reentrant", [False, True])
def test_losses_and_counts_are_the_same_under_checkpointing(reentrant):
    def saving(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    expected = accumulated(lambda layer, x: layer(layer(x)))
    assert_close(accumulated(lambda layer, x: saving(layer, saving(layer, x))), expected)
    assert_close(accumulated(lambda layer, x: saving(lambda x: layer(layer(x)), x)), expected)
    assert_close(accumulated(lambda layer, x: saving(lambda x: layer(saving(layer, x)), x)), expected)


def test_the_bias_follows_the_training_counts_since_the_last_update():
    layer, total = MoE(8, 8, 4, top_k=1, bias_update_rate=0.25), 0
    for hidden in torch.randn(3, 9, 8, generator=torch.Generator().manual_seed(0)):
        checkpoint(layer, hidden, use_reentrant=False).sum().backward()
        total += layer.load
    with torch.no_grad():
        layer(torch.ones(99, 8))
    layer.eval()(-torch.ones(99, 8))
    for _ in range(2):
        update_biases(layer)
        assert_close(layer.router.selection_bias, 0.25 * (total.float().mean() - total).sign())


def test_the_bias_evens_out_the_load():
    torch.manual_seed(0)
    layer, hidden, loads = MoE(8, 8, 8, bias_update_rate=0.003), torch.randn(512, 8) + 1, []
    for _ in range(100):
        layer(hidden)
        update_biases(layer)
        loads.append(routing_metrics(layer)["max_load"])
    assert loads[0] > 2
    assert loads[-1] < 1.25


def test_balancing_that_was_asked_for_and_is_not_done_warns(monkeypatch):
    with pytest.warns(UserWarning, match="collect_losses"):
        MoE(8, 8, 4, aux_loss_weight=0.1)(torch.ones(8))
    monkeypatch.setattr("lightning_zero.moe.stats._CALLS_BEFORE_WARNING", 2)
    layer = MoE(8, 8, 4, bias_update_rate=0.1)
    with pytest.warns(UserWarning, match="update_biases"):
        layer(layer(torch.ones(8)))


def test_copies_and_compiled_layers_compute_the_same():
    model, x = Mixture(**EVERY_OPTION), torch.randn(7, INPUTS)

    def result(model):
        with collect_losses(model) as losses:
            loss = model(x).square().sum()
        return torch.autograd.grad(loss + sum(losses), list(model.parameters()))

    expected = result(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch.compile(model, backend="eager")):
        assert_close(result(other), expected)


@pytest.mark.parametrize(
    "wrong",
    [
        *({name: 0} for name in ("hidden_size", "expert_size", "num_experts", "top_k", "capacity_factor")),
        *({name: -1} for name in ("shared_experts", "min_capacity", "aux_loss_weight", "bias_update_rate")),
        *({"activation": each} for each in ("gelu", nn.GELU, nn.PReLU())),
        *({"top_k": 5}, {"num_experts": 4.0}, {"z_loss_weight": math.nan}, {"scoring": "tanh"}, {"gated": "no"}),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(wrong):
    with pytest.raises(SetupError, match=f"`{next(iter(wrong))}` must be"):
        MoE(**{"hidden_size": 8, "expert_size": 8, "num_experts": 4} | wrong)


def test_bad_calls_are_named():
    layer = MoE(8, 8, 4)
    with pytest.raises(ValueError, match=r"\(\.\.\., 8\), not \(2, 4\)"):
        layer(torch.ones(2, 4))
    with pytest.raises(ValueError, match="`mask` needs one entry a token"):
        layer(torch.ones(2, 3, 8), torch.ones(3, 2))
    with pytest.raises(SetupError, match="bias_update_rate"):
        update_biases(layer)
    with pytest.raises(SetupError, match="found none"):
        routing_metrics(nn.Linear(2, 2))


@only_on_gpu
def test_the_host_never_waits_for_the_gpu(device):
    layer = MoE(64, 64, 8, **EVERY_OPTION, device=device, dtype=torch.bfloat16)
    if torch.cuda.get_device_capability()[0] not in (9, 10) or not hasattr(F, "grouped_mm"):
        pytest.skip("torch's grouped product is a loop on this GPU")
    hidden = torch.randn(32, 64, device=device, dtype=torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with collect_losses(layer) as losses:
            (layer(hidden, hidden[:, 0] > 0).sum() + sum(losses)).backward()
        update_biases(layer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.experts.up_proj.grad.any()
