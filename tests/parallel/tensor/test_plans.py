"""What is split and what is refused. Planning needs no other rank."""

import pytest
import torch
from torch import nn

from lightning_zero import Topology, parallelize, placement
from lightning_zero.comm.mesh import Mesh
from lightning_zero.errors import SetupError
from lightning_zero.parallel import plan_model_parallel
from lightning_zero.testing import mock_backend
from tests.parallel.tensor.models import PLAN, build, loss_of, tokens

MLP = {"up": "colwise", "down": "rowwise"}


def split_names(model, plan=None, size=2):
    plan_model_parallel(model, Mesh(Topology(size), size, 0), plan).apply(None)
    return {name for name, parameter in model.named_parameters() if placement(parameter).split_dim is not None}


def net_with(name, layer):
    model = build("net")
    model.set_submodule(name, layer)
    return model


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("make", "plan", "size", "message"),
    [
        ("net", None, 2, r"Net has no tensor-parallel plan.*tensor_parallel_plan=.*`blocks\.\*\.up`"),
        (
            "net",
            {"blocks.*.upp": "colwise"},
            2,
            r"`blocks\.\*\.upp`.*matches no module. The model has `blocks\.\*\.up`",
        ),
        ("net", {"up": "diagonal"}, 2, r"`up`.*unknown style 'diagonal'.*colwise, rowwise"),
        ("net", {"up": "colwise"}, 2, r'`blocks\.0\.up` is "colwise", which needs a "rowwise"'),
        ("net", {"down": "rowwise"}, 2, r'`blocks\.0\.down` is "rowwise", which needs a "colwise"'),
        ("net", MLP | {"blocks.1.up": "rowwise"}, 2, r"`blocks\.1\.up` matches both"),
        ("net", MLP | {"norm": "colwise"}, 2, r"`blocks\.0\.norm` is a LayerNorm"),
        ("net", MLP | {"up": "packed_colwise:5"}, 2, r"`blocks\.0\.up` has 24 outputs"),
        ("net", MLP, 5, r"`blocks\.0\.up` has 24 features.*would: 1, 2, 3, 4, 6, 8, 12\."),
        ("net", PLAN, 8, r"`blocks\.0` has 4 heads.*would: 1, 2, 4\."),
        ("net", {"head": "rowwise_split_input"}, 2, r"`embedding` shares its weight with `head`"),
        ("net", PLAN | {"head": "rowwise_split_input"}, 2, r"`embedding\.weight` is shared"),
        ("llama", None, 8, r"`model\.layers\.0\.self_attn` has 4 and 2 heads.*would: 1, 2, 4\."),
        ("t5", None, 3, r"`encoder\.block\.0\.layer\.0\.SelfAttention` has 4 heads"),
        ("bert", None, 8, r"`bert\.encoder\.layer\.0\.attention\.self` has 4 heads"),
        ("gpt2", None, 8, r"`transformer\.h\.0\.attn` has 4 heads"),
        (lambda: net_with("blocks.1.up", Doubling(16, 24)), MLP, 2, r"`blocks\.1\.up` is a Doubling"),
        (lambda: net_with("embedding", nn.Embedding(9, 16, max_norm=1)), PLAN, 2, r"`embedding`.*max_norm"),
        (lambda: nn.TransformerEncoderLayer(8, 2), {"out_proj": "rowwise_split_input"}, 2, "MultiheadAttention"),
        (
            lambda: net_with("blocks.0.up", nn.utils.parametrizations.weight_norm(nn.Linear(16, 24))),
            MLP,
            2,
            "computes its weight",
        ),
    ],
)
def test_a_refusal_names_the_module_and_changes_nothing(make, plan, size, message):
    model = build(make) if isinstance(make, str) else make()
    shapes = [parameter.shape for parameter in model.parameters()]
    with pytest.raises(SetupError, match=message):
        split_names(model, plan, size)
    assert [parameter.shape for parameter in model.parameters()] == shapes
    assert not any("forward" in vars(module) for module in model.modules())


def test_an_unknown_style_in_a_models_own_plan_is_refused():
    model = build("llama")
    model._tp_plan["model.norm"] = "sequence_parallel"
    with pytest.raises(SetupError, match=r"`model\.norm` in the plan of LlamaForCausalLM has the unknown style"):
        split_names(model)


def test_plans_are_found_at_any_depth():
    declared = build("net")
    declared._tp_plan = PLAN
    model = nn.ModuleDict({"a": nn.Sequential(build("bert"), nn.ModuleList([build("llama")])), "b": declared})
    expected = {f"a.0.{name}" for name in split_names(build("bert"))}
    expected |= {f"a.1.0.{name}" for name in split_names(build("llama"))}
    assert split_names(model) == expected | {f"b.{name}" for name in split_names(build("net"), PLAN)}


def test_a_given_plan_replaces_only_that_of_the_model_it_names():
    model = nn.ModuleDict({"student": build("llama"), "teacher": build("gpt2")})
    names = split_names(model, {"1.mlp.gate_proj": "colwise", "1.mlp.up_proj": "colwise", "1.mlp.down_proj": "rowwise"})
    assert {name for name in names if name.startswith("student")} == {
        f"student.model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down")
    }
    assert "teacher.transformer.h.0.attn.c_attn.weight" in names


def test_attention_that_the_plan_leaves_out_keeps_its_heads():
    split_names(model := build("net"), MLP)
    assert model.blocks[0].n_heads == 4


def test_a_layer_sums_two_activations_each_way():
    with mock_backend(world_size=2, rank=0) as record:
        model = parallelize(build("llama"), Topology(2))
        record.clear()
        loss = loss_of(model, torch.zeros_like(tokens(2)))
        embeddings = placement(model.get_input_embeddings().weight).split_size - 1  # older plans leave it whole
        assert record.names == ["all_reduce"] * (embeddings + 2 * 2) + ["all_gather"]
        record.clear()
        loss.backward()
        assert record.names == ["all_reduce"] * (1 + 2 * 2)
