"""Checkpointed blocks against the same modules without checkpointing."""

import copy
import gc
import pickle
import random
import warnings
import weakref
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from lightning_zero import MoEStrategy, Topology, ZeroStrategy
from lightning_zero.errors import SetupError
from lightning_zero.testing import RunIf, mock_backend, spawn
from tests.activations.reference import assert_trains_alike, recorded_results, sharded, usual_step
from tests.models import WIDTH, Layer, Module, Net, assert_same, batches, loss_of, quiet_trainer, rank_device
from tests.moe import models as moe
from tests.parallel.tensor import models as split
from tests.ranks import on_ranks

trains_alike = partial(assert_trains_alike, activation_checkpointing=True)


def net_of(layer):
    def build():
        return Net(layer, depth=2)

    build.__name__ = layer.__name__
    return build


class Stateful(Layer):
    """It changes every kind of state, and its result depends on each."""

    def __init__(self):
        super().__init__()
        self.batch_norm = nn.BatchNorm1d(WIDTH)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
        self.register_buffer("average", torch.zeros(WIDTH))
        self.register_buffer("large", torch.ones(2**13, WIDTH))
        self.calls, self.history, self.generator = 0, [], torch.Generator().manual_seed(3)

    def forward(self, x):
        self.calls += 1
        self.history.append(x.detach().mean())
        self.average = 0.5 * self.average + x.detach().mean(0)
        self.large.data.mul_(0.9)
        noise = torch.rand(1, generator=self.generator).item() + random.random() + np.random.rand()
        scale = self.average + self.large[0] + sum(self.history) + noise + 1 / self.calls
        return super().forward(F.dropout(self.spectral(self.batch_norm(x)), 0.3) * scale.tanh())


class WritesItsInput(Layer):
    def forward(self, x):
        return self.linear(self.norm(x.mul_(0.5).add_(1)))


class Gated(Layer):
    def forward(self, x):
        return self.linear(self.norm(x.tanh())).tanh()


class WritesAfterwards(Net):
    def __init__(self):
        super().__init__(Gated, 2)

    def middle(self, x):
        for layer in self.layers:
            x += layer(x)
        return x


@dataclass
class Carried:
    hidden: torch.Tensor
    earlier: list


class TakesObjects(Layer):
    def forward(self, *, carried, options):
        carried.earlier.append(carried.hidden)
        carried.hidden = super().forward(sum(carried.earlier)) * options.pop("scale")


class PassesObjects(Net):
    def __init__(self):
        super().__init__(TakesObjects, 2)

    def middle(self, x):
        carried = Carried(x, [])
        for layer in self.layers:
            layer(carried=carried, options={"scale": 0.5})
        return carried.hidden


class Propagates(Layer):
    def __init__(self):
        super().__init__()
        self.edges = torch.eye(5).roll(1, 0).to_sparse_csr()

    def forward(self, x):
        return super().forward(self.edges.to(x.device) @ x)


class CheckpointsInside(Stateful):
    def forward(self, x):
        x = checkpoint(self.batch_norm, x, use_reentrant=False)
        return checkpoint(partial(Layer.forward, self), x, use_reentrant=True).tanh()


class Differentiates(Layer):
    def forward(self, x):
        (force,) = torch.autograd.grad(super().forward(x).square().sum(), x, create_graph=True)
        return x + force.tanh()


class Nested(nn.Module):
    """Its `part` has parameters that are still on their way, after a step, when it is called."""

    def __init__(self):
        super().__init__()
        self.part = Net(depth=2)

    def forward(self, x):
        return self.part(x)


def frozen_start():
    net = Net(depth=2)
    net.first.requires_grad_(False)
    net.layers[0].norm.requires_grad_(False)
    return net


def blocks_with_side_effects():
    warnings.filterwarnings("error", ".*activation_checkpointing")
    for build in (net_of(Stateful), net_of(WritesItsInput), WritesAfterwards, PassesObjects, frozen_start):
        trains_alike(build, stages=(1, 3))
    for layer in (CheckpointsInside, Differentiates, Propagates):
        trains_alike(net_of(layer), stages=(2,))
    assert_trains_alike(Nested, stages=(2,), activation_checkpointing="part")
    assert_trains_alike(Net, stages=(3,), activation_checkpointing=[Layer, "layers.*.norm"], units="layers.*.linear")


@pytest.mark.slow
def test_blocks_with_side_effects(device):
    on_ranks(blocks_with_side_effects, device=device)


def with_collecting_hooks(model, step):
    """The hooks feed the loss, and are gone before the backward pass."""
    collected = []
    hooks = [layer.linear.register_forward_hook(lambda *a: collected.append(a[2].square())) for layer in model.layers]
    loss = loss_of(model, batches(1, seed=step)[0]) + sum(each.mean() for each in collected)
    for hook in hooks:
        hook.remove()
    loss.backward()
    return len(collected)


def with_steering_hooks(model, step):
    inputs = []
    layer = model.layers[1]
    with (
        layer.norm.register_forward_pre_hook(lambda _, args: inputs.append(args[0])),
        layer.linear.register_forward_hook(lambda _, args, output: output * inputs.pop()),
        model.layers[0].linear.register_forward_hook(lambda _, args, output: output.mul_(2).ndim and None),
    ):
        loss = loss_of(model, batches(1, seed=step)[0])
    loss.backward()


def with_switches_turned_back(model, step):
    model.layers[1].requires_grad_(False)
    model.eval()
    with torch.autocast(rank_device().type, torch.bfloat16):
        loss = loss_of(model, batches(1, seed=step)[0])
    model.layers[1].requires_grad_(True)
    model.train()
    loss.backward()


def with_two_passes_and_a_penalty(model, step):
    first, second = batches(2, seed=step)
    x = first[0].to(rank_device()).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    loss = slope.square().mean() + loss_of(model, second)
    loss.backward(retain_graph=True)
    loss.backward()


class Attends(Layer):
    def forward(self, x):
        x = self.linear(x)[None, None]
        return F.scaled_dot_product_attention(x, x, x)[0, 0]


def with_another_kernel(model, step):
    with sdpa_kernel(SDPBackend.MATH):
        loss = loss_of(model, batches(1, seed=step)[0])
    loss.backward()


def unusual_steps():
    for step in (with_collecting_hooks, with_steering_hooks, with_two_passes_and_a_penalty):
        trains_alike(Net, step)
    trains_alike(net_of(Stateful), with_switches_turned_back, stages=(2,))
    trains_alike(net_of(Attends), with_another_kernel, stages=(3,))


def test_hooks_and_modes_are_as_in_the_forward_pass(device):
    on_ranks(unusual_steps, device=device)


def test_only_the_inputs_of_blocks_are_kept_and_each_block_runs_once_more():
    with mock_backend():
        model, _ = sharded(Net(), activation_checkpointing=True)
        inner = []
        model.layers[1].norm.register_forward_hook(lambda *a: inner.append(weakref.ref(a[2].untyped_storage())))
        loss = loss_of(model, batches(1)[0])
        assert inner[0]() is None
        with recorded_results() as made:
            loss.backward()
        assert [name for name, _ in made].count("tanh") == 3
        assert len(inner) == 1


def test_a_graph_without_a_backward_pass_is_freed_at_once():
    with mock_backend():
        model, _ = sharded(Net(WritesItsInput), activation_checkpointing=True)
        usual_step(model, 0)
        inputs = []
        model.layers[1].register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
        gc.disable()
        try:
            loss_of(model, batches(1)[0])
            assert inputs[0]() is None
        finally:
            gc.enable()


class ClampsItself(Layer):
    def forward(self, x):
        self.linear.weight.data.mul_(0.9)
        return super().forward(x)


def writes_its_parameters():
    with pytest.warns(UserWarning, match="ClampsItself changes its own parameters"):
        trains_alike(net_of(ClampsItself))


def test_a_block_that_writes_its_parameters_keeps_its_activations():
    on_ranks(writes_its_parameters)


def test_what_cannot_be_recomputed_raises():
    outside = {"repeats": 1}

    class Moody(Layer):
        def forward(self, x):
            for _ in range(outside["repeats"]):
                x = super().forward(x)
            return x

    class Spoils(Layer):
        def forward(self, x):
            return self.linear(x).tanh().mul_(2).sigmoid()

    with mock_backend():
        model, _ = sharded(Net(Moody), activation_checkpointing=True)
        usual_step(model, 0)
        loss = model.layers[0](x := torch.ones(2, WIDTH)).sum()
        x.add_(1)
        with pytest.raises(RuntimeError, match=r"cannot recompute `layers.0`: an input has been modified.*copy"):
            loss.backward()
        loss = loss_of(model, batches(1)[0])
        with torch.no_grad():
            model.layers[2].linear.bias.add_(1)
        with pytest.raises(RuntimeError, match=r"cannot recompute `layers.2`: a parameter has been modified"):
            loss.backward()
        loss = loss_of(model, batches(1)[0])
        outside["repeats"] = 0
        with pytest.raises(RuntimeError, match=r"`layers.2` computed something else.*Pass that state in"):
            loss.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            usual_step(sharded(Net(Spoils), activation_checkpointing=True)[0], 0)


@pytest.mark.parametrize(
    ("choice", "words"),
    [
        ("Blok", "`activation_checkpointing` names 'Blok', which matches no module.*Layer"),
        ("layers", "`activation_checkpointing` names `layers`, which has no `forward`"),
        (Net, "`activation_checkpointing` names `Net`, which is the whole model"),
    ],
)
def test_a_bad_choice_is_named_and_leaves_the_model_alone(choice, words):
    with mock_backend():
        with pytest.raises(SetupError, match=words):
            sharded(model := Net(), 3, activation_checkpointing=choice)
        assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


def test_a_model_without_blocks_gets_a_warning():
    with mock_backend(), pytest.warns(UserWarning, match="found no blocks in Sequential"):
        sharded(nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 4)), activation_checkpointing=True)


def test_copies_are_plain_and_independent():
    with mock_backend():
        model, _ = sharded(Net(), activation_checkpointing=True)
        pickled = pickle.dumps(model)
        assert b"lightning_zero" not in pickled
        for other in (copy.deepcopy(model), pickle.loads(pickled)):
            assert other.layers[0].forward.__self__ is other.layers[0]


class Logs(Layer):
    def forward(self, x):
        self.owner[0].log("calls", 1.0, on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)
        return super().forward(x)


class Logged(Module):
    def __init__(self):
        super().__init__(Net(Logs))
        for layer in self.net.layers:
            layer.owner = [self]


def fits_twice():
    results = []
    for strategies in (["ddp"] * 2, [ZeroStrategy(stage, activation_checkpointing=True) for stage in (3, 1)]):
        torch.manual_seed(0)
        module = Logged()
        for strategy in strategies:
            trainer = quiet_trainer(strategy, max_epochs=1)
            trainer.fit(module)
            assert not any("forward" in vars(each) or "log" in vars(each) for each in module.net.modules())
        results.append((module.state_dict(), dict(trainer.callback_metrics)))
    assert_same(*results)
    with pytest.raises(MisconfigurationException, match="`activation_checkpointing` names 'Blok'"):
        quiet_trainer(ZeroStrategy(activation_checkpointing="Blok")).fit(Module())


def test_a_trainer_logs_once_and_leaves_a_plain_module(device):
    on_ranks(fits_twice, device=device)


def with_experts(folder):
    moe.be_quiet()

    def build():
        return moe.Trained(moe.Mixture(**moe.EVERY_OPTION))

    expected = moe.fit(build, "ddp_find_unused_parameters_true", folder)
    for stage in (2, 3):
        assert_same(moe.fit(build, MoEStrategy(stage, activation_checkpointing=True), folder), expected)


def with_split_layers():
    """The dropout inside a region differs by rank, so the reference is split too."""
    for stage in (2, 3):
        results = []
        for options in ({}, {"activation_checkpointing": True}):
            model, optimizer = split.split(split.build("net", dropout=0.3), stage, Topology(2), **options)
            results.append((split.train(model, optimizer, 1, 0), model.state_dict(), torch.rand(1)))
        assert_same(*results, tolerance=0)


def test_experts_and_split_layers(device, tmp_path):
    on_ranks(with_experts, args=(tmp_path,), device=device)
    on_ranks(with_split_layers, device=device)


def continues_from_its_cache(model, step):
    ids = split.tokens(2, seed=10 * step + torch.distributed.get_rank()).to(rank_device())
    first = model(input_ids=ids[:, :3], output_hidden_states=True)
    cache = first["past_key_values"]
    second = model(input_ids=ids[:, 3:], labels=ids[:, 3:], past_key_values=cache, output_router_logits=True)
    (second.loss + first.hidden_states[1].square().mean()).backward()
    return cache.get_seq_length(), len(first.hidden_states), second.loss.detach()


def generates(model, step):
    ids = split.tokens(2, seed=10 * step + torch.distributed.get_rank()).to(rank_device())
    model(input_ids=ids, labels=ids).loss.backward()
    return model.generate(input_ids=ids, max_new_tokens=2, min_new_tokens=2, do_sample=False)


def with_lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], lora_dropout=0.2, init_lora_weights=False)
    return peft.get_peft_model(split.build("llama"), config)


def checkpoints_itself():
    model = split.build("llama")
    model.gradient_checkpointing_enable()
    return model


def hugging_face_models():
    trains_alike(partial(split.build, "mixtral"), continues_from_its_cache)
    trains_alike(with_lora, generates, stages=(3,))
    trains_alike(checkpoints_itself, generates, stages=(2,))
    model, _ = sharded(split.build("llama"), activation_checkpointing=True)
    for _ in range(2):
        outputs = model(input_ids=(ids := split.tokens(2).to(rank_device())), labels=ids)
        keys, loss = weakref.ref(outputs["past_key_values"].layers[0].keys.untyped_storage()), outputs.loss
        del outputs
        assert keys() is None
        loss.backward()


@RunIf(packages=["transformers", "peft"])
def test_hugging_face_models(device):
    on_ranks(hugging_face_models, device=device)


class Normalizes(Layer):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)


class Counts(Layer):
    calls = 0

    def forward(self, x):
        self.calls += 1
        torch._dynamo.graph_break()
        return super().forward(x) / self.calls


def compiled():
    def compiled_step(model, step):
        return usual_step(
            torch.compile(model, backend="aot_eager") if "forward" in vars(model.layers[0]) else model, step
        )

    for layer in (Layer, Normalizes, Counts):
        trains_alike(net_of(layer), compiled_step, stages=(2,))
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model, _ = sharded(Net(), 3, activation_checkpointing=True)
    for layer in model.layers:
        layer.compile(backend=backend)
    usual_step(model, 0)
    assert ["activation_checkpoint" in graph.code for graph in graphs] == [True]


@pytest.mark.slow
def test_compiled_models():
    spawn(compiled)
