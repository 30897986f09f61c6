import ctypes
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_zero.core.settings import Settings
from lightning_zero.errors import SetupError
from lightning_zero.moe import MoE
from lightning_zero.planning.trace import GpuKernels, faked, trace_step

CPU = torch.device("cpu")


def traced(model, loss, settings=None):
    with faked(model, CPU) as execution:
        return trace_step(execution, model, settings or Settings(), CPU, (), lambda: loss().backward())


def kept_for_backward(trace):
    return sum(each.nbytes for each in trace.allocations if each.start < trace.backward_start < (each.stop or 1e9))


def test_terabytes_are_counted_and_not_allocated():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2**15, 2**20), nn.Tanh(), nn.Linear(2**20, 1))
    trace = traced(model, lambda: model(torch.ones(2**20, 2**15)).sum())
    assert kept_for_backward(trace) == pytest.approx(4 * 2**20 * (2**15 + 2**20), rel=1e-6)
    assert trace.arrivals["2.weight"] < trace.arrivals["0.weight"]
    assert all(parameter.is_meta and parameter.grad is None for parameter in model.parameters())


def test_code_that_reads_values_runs_and_a_router_spreads_its_tokens():
    model = nn.ModuleDict({"router": nn.Linear(8, 4), "experts": nn.ModuleList(nn.Linear(8, 8) for _ in range(4))})
    counts = []

    def loss():
        hidden, mask = torch.ones(4000, 8), torch.arange(4000) < 3000
        assert not mask.all()
        hidden = hidden[mask]
        weights, chosen = model["router"](hidden).softmax(-1).topk(2)
        counts.extend(torch.bincount(chosen.flatten()).tolist())
        total = sum(expert(hidden[(chosen == number).any(1)]).sum() for number, expert in enumerate(model["experts"]))
        assert not total.isnan()
        assert isinstance(total.item(), float)
        return total * weights.mean()

    assert len(traced(model, loss).arrivals) == 10
    assert sum(counts) == 6000
    assert counts == pytest.approx([1500] * 4, rel=0.1)


def test_the_model_and_the_random_state_stay_as_they_were():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.LSTM(4, 4))
    hidden = (model[0].weight,)  # out of the reach of a replacement
    model[0].weight.grad = torch.ones(4, 4)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    parameters, state = list(model.parameters()), torch.get_rng_state()

    def loss():
        with torch.no_grad():
            hidden[0].mul_(2)
        return model(torch.rand(5, 4) @ hidden[0])[0].sum()

    traced(model, loss)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert torch.equal(model[0].weight.grad, torch.ones(4, 4))
    assert model[0].bias.grad is None
    assert torch.equal(torch.get_rng_state(), state)
    assert type(model(torch.rand(5, 4))[0]) is torch.Tensor


def test_a_gpus_attention_keeps_no_matrices_under_dropout():
    model = nn.Linear(16, 16)
    matrix = 4 * 2048**2

    def loss():
        hidden = model(torch.ones(1, 1, 2048, 16))
        return F.scaled_dot_product_attention(hidden, hidden, hidden, None, 0.1, is_causal=True).sum()

    assert kept_for_backward(traced(model, loss)) > 2 * matrix
    with GpuKernels():
        assert kept_for_backward(traced(model, loss)) < matrix / 20


def test_offloaded_activations_leave_the_device():
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(512, 512), nn.Tanh())))

    def loss():
        return model(torch.ones(1024, 512)).sum()

    plain, offloaded = traced(model, loss), traced(model, loss, Settings(offload_activations=True))
    assert offloaded.offloaded_bytes == 9 * 1024 * 512 * 4 == pytest.approx(kept_for_backward(plain), abs=100)
    assert kept_for_backward(offloaded) < 100


def test_a_foreign_kernel_gets_no_null_pointer():
    model = nn.Linear(4, 4)
    with pytest.raises(RuntimeError, match="data pointer"):
        traced(model, lambda: ctypes.string_at(model(torch.ones(4)).data_ptr() + 1, 8))
    experts = nn.Sequential(MoE(16, 16, 2), MoE(16, 16, 2))  # they only check the alignment
    assert traced(experts, lambda: experts(torch.ones(4, 16)).sum(), Settings(activation_checkpointing=MoE)).arrivals


def test_no_fake_tensor_reaches_the_run():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=None))
    model.unregistered = (nn.Linear(4, 4),)
    mask = functools.lru_cache(lambda size: (torch.ones(size, size),))  # out of the rollback's reach, as a library's
    kept = []

    def loss():
        kept.append(output := model.unregistered[0](model(torch.rand(3, 4))))
        model[1].running_mean.data = output.detach().mean(0)
        return output.sum() * mask(1024)[0].mean()

    traced(model, loss)
    assert type(mask(1024)[0]) is torch.Tensor
    assert model.unregistered[0].weight.grad is None
    assert model[1].running_mean.tolist() == [0] * 4
    assert model[1].num_batches_tracked == 0
    with pytest.raises(SetupError, match="has no values"):
        kept[0] + 1


def test_a_recurrent_layer_keeps_its_gates():
    model = nn.LSTM(64, 64)
    output_bytes = 32 * 8 * 64 * 4
    assert kept_for_backward(traced(model, lambda: model(torch.ones(32, 8, 64))[0].sum())) > 5 * output_bytes
