"""Stage 3 in a plain loop, against plain torch on every rank's batch."""

import copy
import gc
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_zero import full_state_dict, shard
from lightning_zero.comm.sync.consensus import TimedAllReduce
from lightning_zero.core.engine import engines
from lightning_zero.core.params.buffers import UnshardedBucket
from lightning_zero.core.sharded_param import ShardedParameter
from lightning_zero.testing import RunIf, mock_backend, spawn
from tests.comm.native import with_native_collectives
from tests.models import (
    WIDTH,
    Net,
    assert_same,
    batches,
    blunt_adam,
    loss_of,
    momentum_sgd,
    rank_device,
)
from tests.ranks import on_ranks


def check_against_plain_torch(build, loss, optimizer=momentum_sgd, steps=4, tolerance=1e-5, **options):
    """`loss(model, step, rank)` draws its own batch."""
    rank, world_size, device = dist.get_rank(), dist.get_world_size(), rank_device()
    torch.manual_seed(0)
    model = build()
    reference = copy.deepcopy(model).to(device)
    expected = optimizer([p for p in reference.parameters() if p.requires_grad])
    ours = shard(model, optimizer([p for p in model.parameters() if p.requires_grad]), 3, device=device, **options)[1]
    for step in range(steps):
        loss(model, step, rank).backward()
        for each in range(world_size):
            (loss(reference, step, each) / world_size).backward()
        assert [p.grad is None for p in model.parameters()] == [p.grad is None for p in reference.parameters()]
        for each_optimizer in ours, expected:
            each_optimizer.step()
            each_optimizer.zero_grad()
        assert_holds_only_its_slice(model)
    state = full_state_dict(model)
    assert_same(
        {name: state[name] for name, _ in reference.named_parameters()}, dict(reference.named_parameters()), tolerance
    )


def assert_holds_only_its_slice(model):
    units = engines[model].parameters.manager.units
    assert all(type(p) is ShardedParameter for p in model.parameters())
    assert all(unit.copies is None for unit in units)
    held = [chunk.flat.numel() for unit in units for chunk in unit.bucket_shards]
    assert sum(held) <= sum(p.numel() for p in model.parameters()) / dist.get_world_size() + 8 * len(held)


def vector_loss(model, step, rank):
    return loss_of(model, batches(1, rank, seed=step)[0])


class Repeats(Net):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def middle(self, x):
        for index in 0, 1, 1, 0, 2, 1:
            x = checkpoint(self.layers[index], x, use_reentrant=self.reentrant)
        return x


def repeats(optimizer):
    for reentrant in True, False:
        check_against_plain_torch(partial(Repeats, reentrant), vector_loss, optimizer)


def resnet_18(optimizer):
    from transformers import ResNetConfig, ResNetForImageClassification

    def build():
        sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
        model = ResNetForImageClassification(ResNetConfig(**sizes, num_labels=5)).double()
        for stage in model.resnet.encoder.stages:
            stage.__class__ = type("Recomputed", (type(stage),), {"forward": recomputed_stage})
        return model

    def recomputed_stage(stage, x):
        for layer in stage.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    def loss(model, step, rank):
        generator = torch.Generator().manual_seed(10 * step + rank)
        images = torch.randn(4, 3, 32, 32, generator=generator).to(rank_device(), torch.float64)
        return model(images, labels=torch.arange(4, device=rank_device())).loss

    check_against_plain_torch(build, loss, optimizer, tolerance=1e-6)


def tokens(step, rank):
    return torch.randint(50, (2, 7), generator=torch.Generator().manual_seed(10 * step + rank)).to(rank_device())


def language_loss(model, step, rank):
    return model(tokens(step, rank), labels=tokens(step, rank)).loss


def bert(optimizer):
    from transformers import BertConfig, BertForMaskedLM

    def build(reentrant):
        sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
        dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        model = BertForMaskedLM(BertConfig(**sizes, **dropouts, intermediate_size=24))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    for reentrant in True, False:
        check_against_plain_torch(partial(build, reentrant), language_loss, optimizer)


@RunIf(packages=["transformers"])
@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("check", [repeats, pytest.param(resnet_18, marks=pytest.mark.slow), bert])
def test_models_with_activation_checkpointing(check, world_size, device):
    on_ranks(
        lambda: [check(optimizer) for optimizer in (partial(momentum_sgd, lr=0.005), blunt_adam)],
        world_size,
        device=device,
    )


@RunIf(packages=["transformers", "peft"])
def test_lora(device):
    def build():
        from peft import LoraConfig, get_peft_model
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(**sizes, intermediate_size=24, tie_word_embeddings=True))
        model.gradient_checkpointing_enable()
        return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))

    on_ranks(check_against_plain_torch, args=(build, language_loss), device=device)


def test_second_order_gradients(device):
    def loss(model, step, rank):
        first = vector_loss(model, step, rank)
        slopes = torch.autograd.grad(first, list(model.layers.parameters()), create_graph=True)
        return first + sum(slope.square().sum() for slope in slopes) / 100

    on_ranks(check_against_plain_torch, args=(Net, loss), device=device)


def test_quantized_weights_stay_whole(device):
    class Quantized(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes = nn.Parameter(torch.randint(-9, 9, (WIDTH, WIDTH), dtype=torch.int8), requires_grad=False)
            self.scale = nn.Parameter(torch.full((WIDTH,), 0.02))

        def forward(self, x):
            return x @ (self.codes * self.scale)

    def body():
        with mock.patch(f"{__name__}.assert_holds_only_its_slice"):
            check_against_plain_torch(lambda: Net(Quantized), vector_loss)

    on_ranks(body, device=device)


class Wanders(Net):
    """Follows a path that it is given: any layers, in any order, with weights also read from outside."""

    def __init__(self, depth=5):
        super().__init__(depth=depth)
        self.layers[4].linear.weight = self.layers[3].linear.weight
        self.layers[1].norm.requires_grad_(False)
        self.double()

    def forward(self, x, path):
        x = self.first(x.double())
        for index, way in path:
            layer = self.layers[index]
            if way == "outside":
                x = (x @ layer.linear.weight.t()).tanh()
            else:
                x = layer(x) if way == "plain" else checkpoint(layer, x, use_reentrant=way == "reentrant")
        return self.last(x)


def wandering_loss(seed, model, step, rank):
    choices = random.Random(seed)
    by_rank, by_step = choices.random() < 0.6, choices.random() < 0.5
    generator = random.Random(f"{seed} {rank * by_rank} {step // 3 * by_step}")
    ways = ["plain", "plain", "outside", "reentrant", "non-reentrant"]
    path = [(generator.randrange(len(model.layers)), generator.choice(ways)) for _ in range(generator.randint(0, 7))]
    return vector_loss(partial(model, path=path), step, rank)


def check_random_paths(first_seed):
    for seed in range(10):
        loss = partial(wandering_loss, first_seed + seed)
        options = {"full_gradients": seed == 0, "reshard_after_forward": seed % 3 != 1}
        build = partial(Wanders, depth=20 if seed % 2 else 5)  # the deeper model's layers are merged in pairs
        check_against_plain_torch(build, loss, steps=7, tolerance=1e-9, **options)


@pytest.mark.parametrize("world_size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_ranks_on_random_paths(world_size, device):
    on_ranks(check_random_paths, world_size, args=(100 * world_size,), device=device)


@pytest.mark.parametrize("world_size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_ranks_on_random_paths_with_nccls_collectives_on_gloo(world_size):
    on_ranks(with_native_collectives, world_size, args=(check_random_paths, 100 * world_size + 50))


def steady_step(model, **options):
    """The collectives and rounds of a step, once the scripts have settled."""
    with (
        mock_backend() as record,
        mock.patch.object(TimedAllReduce, "largest", autospec=True, side_effect=TimedAllReduce.largest) as rounds,
    ):
        optimizer = shard(model, momentum_sgd(model.parameters()), 3, **options)[1]
        for batch in batches():
            record.clear()
            rounds.reset_mock()
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
    return [name for name in record.names if name != "all_reduce"], rounds.call_count


def test_ranks_that_agree_need_no_round_per_unit():
    class Backwards(Net):
        def middle(self, x):
            for layer in reversed(self.layers):
                x = checkpoint(layer, x, use_reentrant=False)
            return x

    counts = {steady_step(build(depth=depth))[1] for build in (Net, Backwards) for depth in (2, 12)}
    assert len(counts) == 1


def test_gathers_run_one_unit_ahead_and_reductions_follow():
    model, gather, reduce = Net(), "all_gather", "reduce_scatter"
    forward = [gather] * 4
    backward = [gather, reduce, gather, reduce, reduce, reduce]  # the rest and the last layer are whole still
    names = steady_step(model)[0]
    assert sorted(names) == sorted(forward + backward)
    assert names[:6] == [gather] * 5 + [reduce]


def test_merged_units_share_their_collectives_unless_units_are_named():
    assert steady_step(Net(depth=32))[0].count("reduce_scatter") == 1 + 8
    assert steady_step(Net(depth=32), units="Layer")[0].count("reduce_scatter") == 1 + 32


def test_without_resharding_the_backward_pass_gathers_nothing():
    assert steady_step(Net(), reshard_after_forward=False)[0] == ["all_gather"] * 4 + ["reduce_scatter"] * 4


@pytest.mark.parametrize("reshard_after_forward", [True, False])
def test_merged_units_with_writes_between_passes(reshard_after_forward, device):
    def loss(model, step, rank):
        if type(model.last.bias) is ShardedParameter or rank == 0:  # once for the reference's ranks
            vector_loss(model, step, 0)  # a forward pass that gets no backward pass
            with torch.no_grad():
                model.layers[4].linear.weight.mul_(0.9)
        return vector_loss(model, step, rank) + vector_loss(model, step + 9, rank)

    build = partial(Net, depth=17)
    check = partial(check_against_plain_torch, build, loss, reshard_after_forward=reshard_after_forward)
    on_ranks(partial(check, partial(momentum_sgd, lr=0.005)), device=device)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_no_copy_of_the_weights_waits_for_backward(autocast, frozen):
    def body():
        width, layers = 64, 8
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        model[1:].requires_grad_(not frozen)
        reference, x = copy.deepcopy(model), torch.ones(1, width)
        shard(model, momentum_sgd(model.parameters()), 3, full_gradients=True)
        saved = []
        outer_hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t)
        with torch.autocast("cpu", enabled=autocast), outer_hooks:
            output = model(x)
        assert max(saved, default=0) <= width
        assert sum(type(each) is UnshardedBucket for each in gc.get_objects()) <= 2
        output.float().sum().backward()
        with torch.autocast("cpu", enabled=autocast):
            reference(x).float().sum().backward()
        assert_same(model[0].weight.grad, reference[0].weight.grad)

    spawn(body, 1)


def test_a_graph_from_before_the_step_is_refused():
    with mock_backend():
        model = Net()
        optimizer = shard(model, momentum_sgd(model.parameters()), 3)[1]
        loss = loss_of(model, batches()[0])
        loss.backward(retain_graph=True)
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_training_goes_on_after_passes_that_failed_on_every_rank():
    def loss(model, step, rank):
        if type(model.last.bias) is ShardedParameter:
            layer = model.layers[1]
            with layer.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
                vector_loss(model, step, rank)
            with layer.linear.bias.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
                vector_loss(model, step, rank).backward()
            model.zero_grad()
        return vector_loss(model, step, rank)

    on_ranks(check_against_plain_torch, args=(Net, loss), timeout=60)
