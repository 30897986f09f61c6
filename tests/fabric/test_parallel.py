"""Tensor, context and expert parallelism in Fabric."""

import copy
import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torchmetrics
from lightning_fabric.utilities.load import _lazy_load
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

from lightning_zero import full_state_dict, gathered
from lightning_zero.fabric import MoEStrategy, ZeroStrategy
from tests.fabric.loops import ddp, launched, saved, train, zero
from tests.models import INPUTS, assert_same, batches, momentum_sgd, rank_device
from tests.moe.models import Mixture
from tests.parallel.tensor.models import PLAN, VOCABULARY, Net, build, sgd, tokens
from tests.ranks import on_ranks

TENSOR = {"tensor_parallel_size": 2, "tensor_parallel_plan": PLAN}
CONTEXT = {"context_parallel_size": 2}


def loss_of(model, batch):
    return F.cross_entropy(model(batch).flatten(0, 1), batch.roll(1, 1).flatten())


def train_on_a_loader(fabric, folder):
    """Every run has batches of four samples, however many ranks divide them."""
    net = build("net")
    model, optimizer = fabric.setup(net, sgd(net.parameters()))
    replicas = fabric.strategy.distributed_sampler_kwargs["num_replicas"]
    loader = fabric.setup_dataloaders(DataLoader(tokens(12), 4 // replicas))
    total = fabric.to_device(torchmetrics.SumMetric())
    seen = []
    for batch in loader:
        fabric.backward(loss := loss_of(model, batch))
        seen.append(fabric.clip_gradients(model, optimizer, max_norm=0.3))
        optimizer.step()
        optimizer.zero_grad()
        total.update(batch.sum())
        seen += [fabric.all_reduce(loss.detach()), fabric.all_reduce(len(batch), reduce_op="sum")]
        seen.append(fabric.all_gather(batch).flatten().sort().values)
    seen += [total.compute(), fabric.strategy.reduce_boolean_decision(True)]
    state = {"model": model, "optimizer": optimizer, "parameters": dict(net.named_parameters())}
    checkpoint = saved(fabric, folder, state)
    fabric.backward(loss_of(model, batch))
    optimizer.step()
    fabric.load(folder / "saved.ckpt", state)
    return copy.deepcopy((seen, checkpoint, model.state_dict(), optimizer.state_dict()))


def compare_splits(folder):
    with launched(ddp()) as fabric:
        expected = train_on_a_loader(fabric, folder)
    for stage, options in (1, TENSOR), (3, TENSOR | {"checkpoint_format": "sharded"}), (2, CONTEXT):
        with launched(zero(stage, **options)) as fabric:
            assert_same(train_on_a_loader(fabric, folder), expected, 1e-4, f"stage {stage}")


@pytest.mark.parametrize("world_size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_split_layers_and_tokens_give_ddps_result(tmp_path, world_size, device):
    on_ranks(compare_splits, world_size, args=(tmp_path,), device=device)


def test_a_split_model_refuses_what_would_differ(tmp_path):
    def check():
        with launched(ZeroStrategy(**TENSOR)) as fabric:
            with pytest.raises(ValueError, match="plan") as error:
                fabric.setup(nn.Linear(2, 2))
            assert "only the first that you set up" in error.value.__notes__[0]
            model = fabric.setup(Net())
            with pytest.raises(RuntimeError, match="the loss uses it"):
                fabric.backward(loss_of(model, tokens(2)) + model.blocks[0].up.weight.square().sum())
            loader = DataLoader(data := tokens(4), sampler=DistributedSampler(data))
            with pytest.raises(ValueError, match=r"different batches.*fabric\.setup_dataloaders"):
                model(next(iter(fabric.setup_dataloaders(loader))))
            with pytest.raises(RuntimeError, match="a copy of a split model"):
                loss_of(copy.deepcopy(model), tokens(2)).backward()
            average = [p.detach().clone() for p in model.parameters()]
            with pytest.raises(ValueError, match="is a copy of this rank's slice"):
                fabric.save(tmp_path / "file", {"model": model, "average": average})

    on_ranks(check)


@pytest.mark.slow
def test_ranks_that_all_share_a_batch_may_run_any_backward_passes(device):
    """They stand for a single process, which has no replicas that could drift."""

    def steps(model, optimizer, no_sync):
        for step in range(2):
            with no_sync(model) if step else nullcontext():
                loss = loss_of(model, tokens(2, step).to(rank_device()))
                loss.backward(retain_graph=True)
                loss.square().backward()
            optimizer.step()
            optimizer.zero_grad()
        return full_state_dict(model)

    def check():
        net = build("net").to(rank_device())
        expected = steps(net, sgd(net.parameters()), nullcontext)
        for options in TENSOR, CONTEXT:
            with launched(zero(2, **options)) as fabric:
                net = build("net")
                assert_same(steps(*fabric.setup(net, sgd(net.parameters())), fabric.no_backward_sync), expected, 1e-4)

    on_ranks(check, device=device)


def test_peers_seed_their_workers_alike_and_one_may_run_alone_in_gathered():
    def check():
        with launched(ZeroStrategy(**TENSOR)) as fabric, mock.patch.dict(os.environ, PL_SEED_WORKERS="1"):
            assert fabric.setup_dataloaders(DataLoader(range(4))).worker_init_fn.keywords == {"rank": 0}
            model = fabric.setup(Net())
            (plain := Net()).load_state_dict(full_state_dict(model))
            with gathered(model), torch.no_grad():
                if fabric.is_global_zero:
                    assert_same(model(tokens(2)), plain(tokens(2)))

    on_ranks(check)


def test_a_second_model_may_stay_whole(tmp_path):
    def run(fabric):
        net, head = build("net"), nn.Linear(VOCABULARY, VOCABULARY)
        optimizer = sgd([*net.parameters(), *head.parameters()])
        model, head, optimizer = fabric.setup(net), fabric.setup(head), fabric.setup_optimizers(optimizer)
        for step in range(2):
            fabric.backward(loss_of(lambda batch: head(model(batch)), tokens(2, step)))
            optimizer.step()
        return saved(fabric, tmp_path, {"model": model, "head": head, "optimizer": optimizer})

    def check():
        with launched(ddp()) as fabric:
            expected = run(fabric)
        with launched(zero(3, **TENSOR)) as fabric, mock.patch("warnings.warn") as warn:
            assert_same(run(fabric), expected)
        return " ".join(str(call.args[0]) for call in warn.mock_calls)

    assert "This Linear is not split like the model before it" in on_ranks(check)[0]


def train_experts(fabric, folder):
    weights = Mixture().state_dict()  # in `init_module`, "ddp" would draw from the GPU's generator
    with fabric.init_module():
        model = Mixture()
    model.load_state_dict(weights)
    model = fabric.setup(model)
    optimizer = fabric.setup_optimizers(momentum_sgd(model.parameters()))
    norms = train(fabric, model, optimizer)
    with torch.no_grad():
        total = sum(model.eval()(x).sum() for x, _ in fabric.to_device(batches(1 + 2 * fabric.global_rank)))
    checkpoint = saved(fabric, folder, {"model": model, "optimizer": optimizer})
    return (norms, fabric.all_reduce(total), checkpoint), sum(p.numel() for p in model.parameters())


def test_parallel_experts_give_ddps_result(tmp_path, device):
    def check():
        with launched(ddp()) as fabric:
            expected, all_parameters = train_experts(fabric, tmp_path)
        for strategy in MoEStrategy(1), "moe_ep", MoEStrategy(3, expert_parallel_size=2, checkpoint_format="sharded"):
            with launched(strategy) as fabric:
                actual, own_parameters = train_experts(fabric, tmp_path)
            assert_same(actual, expected)
            assert own_parameters < 0.6 * all_parameters

    on_ranks(check, device=device)


def test_experts_get_values_after_an_empty_init(device):
    def check():
        with launched("moe_ep") as fabric:
            with fabric.init_module(empty_init=True):
                model = Mixture()
            model = fabric.setup(model)
            assert model(torch.ones(2, INPUTS)).isfinite().all()
            return full_state_dict(model)

    first, second = on_ranks(check, device=device)
    assert_same(first, second, 0)
    assert all(0.01 < each.std() < 1 for each in first.values() if each.ndim > 1)


def test_lightnings_lazy_tensors_load_into_split_sharded_and_meta_parameters(tmp_path, device):
    def check():
        with launched(ZeroStrategy(3, **TENSOR)) as fabric:
            fabric.save(tmp_path / "weights", weights := fabric.broadcast(Net().state_dict()))
            with torch.device("meta"):
                early = Net()
            late = fabric.setup(Net())
            for model in early, late:
                model.load_state_dict(_lazy_load(tmp_path / "weights"))
            assert_same([full_state_dict(late), full_state_dict(fabric.setup(early))], [weights] * 2, 0)

    on_ranks(check, device=device)
