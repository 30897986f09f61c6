import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_zero import full_state_dict, shard
from lightning_zero.testing import RunIf
from tests.models import WIDTH, Net, assert_same, momentum_sgd
from tests.ranks import on_ranks


def built_sharded(build, **options):
    with torch.device("meta"):
        model = build()
    torch.manual_seed(dist.get_rank())
    return shard(model, momentum_sgd(model.parameters()), 3, **options)[0]


def with_buffers():
    return Net(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)))


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_values_are_those_of_an_ordinary_build_at_any_world_size(world_size):
    torch.manual_seed(0)
    expected = with_buffers().state_dict()
    assert_same(on_ranks(lambda: full_state_dict(built_sharded(with_buffers)), world_size), [expected] * world_size, 0)


def test_a_parent_has_the_last_word_and_real_parts_are_left_alone():
    class Scaled(Net):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.empty(2))
            self.last = nn.Linear(WIDTH, 3, device="cpu")
            nn.init.constant_(self.last.weight, 7)

        def reset_parameters(self):
            for p in self.parameters():
                nn.init.constant_(p, 3)

    for state in on_ranks(lambda: full_state_dict(built_sharded(Scaled))):
        assert [state[name].unique().item() for name in ("gain", "layers.1.linear.bias", "last.weight")] == [3, 3, 7]


@RunIf(packages=["transformers"])
def test_a_hugging_face_model_keeps_its_ties_and_buffers_and_loads():
    def build():
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        return LlamaForCausalLM(LlamaConfig(**sizes, intermediate_size=24, tie_word_embeddings=True))

    def body():
        torch.manual_seed(5)
        plain, ids = build(), torch.arange(6)[None]
        fresh = built_sharded(build)
        assert fresh.lm_head.weight is fresh.model.embed_tokens.weight
        assert_same(fresh.model.rotary_emb.inv_freq, plain.model.rotary_emb.inv_freq)
        assert full_state_dict(fresh)["lm_head.weight"].std().item() == pytest.approx(0.02, rel=0.2)
        assert_same(built_sharded(build, weights=plain.state_dict())(ids).logits, plain(ids).logits)

    on_ranks(body)


def test_state_that_an_optimizer_made_on_the_meta_device():
    adagrad_makes_missing_state = "len(state) == 0" in inspect.getsource(torch.optim.Adagrad._init_group)

    def adagrad(model):
        return torch.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.5)

    def body():
        torch.manual_seed(0)
        reference, inputs = Net(), torch.randn(2, 4, 6)
        with torch.device("meta"):
            model = Net()
        eager = momentum_sgd(model.parameters())
        eager.state[model.last.weight]["momentum_buffer"] = torch.ones_like(model.last.weight)
        with pytest.raises(ValueError, match=r"SGD has made its state on the meta device"):
            shard(model, eager, 3)
        if not adagrad_makes_missing_state:
            with pytest.raises(ValueError, match="Adagrad makes its state only when it is built"):
                shard(model, adagrad(model), 3)
            return
        _, optimizer = shard(model, adagrad(model), 3, weights=reference.state_dict())
        for net, stepper, batch in (model, optimizer, inputs[dist.get_rank()]), (reference, adagrad(reference), inputs):
            net(batch).square().mean().backward()
            stepper.step()
        assert_same(full_state_dict(model), dict(reference.state_dict()))

    on_ranks(body)


def test_a_tensor_that_nothing_initializes_is_named():
    def build():
        net = Net()
        net.layers[1].gain = nn.Parameter(torch.ones(1))
        return net

    def body():
        with pytest.raises(ValueError, match=r"`layers.1.gain`.*`reset_parameters\(\)` method of Layer"):
            built_sharded(build)
        with pytest.raises(ValueError, match=r"`last.bias` has shape \(3,\), and \(4,\) was saved"):
            built_sharded(build, weights={"last.bias": torch.ones(4)})
        with torch.device("meta"):
            model = Net()
        with pytest.raises(ValueError, match=r"meta device.*stage 3"):
            shard(model, momentum_sgd(model.parameters()), 2)

    on_ranks(body)
