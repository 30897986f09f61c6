"""Writes to sharded parameters give DDP's values or an error, and never a blend of the ranks'."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_model

from lightning_zero import full_state_dict, gathered, shard
from tests.models import Net, assert_same, batches, loss_of, momentum_sgd
from tests.ranks import on_ranks


def sharded_net():
    torch.manual_seed(0)
    model = Net()
    return shard(model, momentum_sgd(model.parameters()), 3)[0]


WRITES = [
    lambda parameter, value: parameter.data.add_(value),
    lambda parameter, value: parameter.detach()[0].fill_(value),
    lambda parameter, value: parameter.add_(value),
    lambda parameter, value: parameter.copy_(torch.full(parameter.shape, value)),
    lambda parameter, value: setattr(parameter, "data", torch.full(parameter.shape, value)),
]


def test_ranks_must_write_the_same_values():
    def body(rank):
        model = sharded_net()
        torch.manual_seed(0)
        plain = Net()
        for write in WRITES:
            with torch.no_grad():
                for parameter in (*model.parameters(), *plain.parameters()):
                    write(parameter, 0.25)
            assert_same(full_state_dict(model), dict(plain.state_dict()))
        for write in WRITES:
            with torch.no_grad():
                write(model.layers[1].linear.weight, float(rank))
            with pytest.raises(RuntimeError, match=r"written different values.*gathered"):
                loss_of(model, batches(1)[0])

    on_ranks(body)


def test_data_that_the_backward_pass_needs_cannot_be_replaced():
    def body():
        model = sharded_net()
        loss = loss_of(model, batches(1)[0])
        model.last.weight.data = 0.9 * model.last.weight.data
        with pytest.raises(RuntimeError, match="between its use and the backward pass"):
            loss.backward()

    on_ranks(body)


def test_safetensors_saves_a_gathered_model(tmp_path):
    def body():
        with gathered(model := sharded_net()):
            save_model(model, path := tmp_path / f"{dist.get_rank()}.safetensors")
        assert_same(load_file(path), full_state_dict(model))

    on_ranks(body)


def test_a_parameter_that_something_views_stays_whole_with_a_warning():
    def body(rank):
        model = Net()
        view = model.last.weight.detach()[0] if rank == 1 else None
        with pytest.warns(match="such as `last.weight`") if rank == 0 else nullcontext():
            _, optimizer = shard(model, momentum_sgd(model.parameters()), 3)
        loss_of(model, batches(1)[0]).backward()
        optimizer.step()
        weights = full_state_dict(model)
        assert [type(p) is torch.nn.Parameter for p in model.last.parameters()] == [True, False]
        assert view is None or torch.equal(view, weights["last.weight"][0])

    on_ranks(body)


def test_the_same_values_may_come_by_different_ways(tmp_path):
    def body(rank):
        model = sharded_net()
        weights = full_state_dict(model)
        torch.save(weights, path := tmp_path / str(rank))
        model.load_state_dict(weights if rank else torch.load(path))

        def shrink(layer, _):
            layer.weight.data.mul_(0.5)

        model.last.register_forward_pre_hook(shrink)
        if rank == 0:
            model.last.weight.detach().norm()
        loss_of(model, batches(1)[0]).backward()
        assert_same(full_state_dict(model)["last.weight"], 0.5 * weights["last.weight"])
        torch.save({name: value + rank for name, value in weights.items()}, path)
        model.load_state_dict(torch.load(path))
        with pytest.raises(RuntimeError, match="written different values"):
            full_state_dict(model)

    on_ranks(body)
