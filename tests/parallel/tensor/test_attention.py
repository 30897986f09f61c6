"""Key-value heads that ranks share, and the attention of T5 and Whisper, against one process on the joined batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from lightning_zero import Topology, placement
from lightning_zero.errors import SetupError
from lightning_zero.testing import RunIf
from tests.models import rank_device
from tests.parallel.tensor.models import (
    VOCABULARY,
    WIDTH,
    assert_trains_like_one_process,
    build,
    from_all_ranks,
    inputs_of,
    loss_of,
    split,
    tokens,
)
from tests.ranks import on_ranks

pytestmark = RunIf(packages=["transformers", "peft"])

FUSED_PLAN = {"qkv": "packed_colwise:4,1,1", "out": "rowwise"}


class MultiQuery(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.n_heads, self.n_kv_heads, self.n_rep = 4, 1, 4
        self.qkv, self.out = nn.Linear(WIDTH, 6 * 3), nn.Linear(4 * 3, WIDTH)

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (-1, 3)).transpose(1, 2)
        query, *others = heads.split([self.n_heads, self.n_kv_heads, self.n_kv_heads], 1)
        key, value = (each.repeat_interleave(self.n_rep, 1) for each in others)
        return self.out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


def around(attention):
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), attention)


def squares(model, batch):
    return model(batch).square().sum(-1).mean()


def adapted(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def assert_generates_alike(reference, stage, topology=None):
    reference = reference.to(rank_device()).eval()
    model, _ = split(copy.deepcopy(reference), stage, topology)
    batch = tokens(2).to(rank_device())
    for settings in {}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}:
        settings |= inputs_of(reference, batch) | {"attention_mask": torch.ones_like(batch), "max_new_tokens": 3}
        settings |= {"return_dict_in_generate": True, "output_logits": True}
        ours, theirs = model.generate(**settings), reference.generate(**settings)
        torch.testing.assert_close((ours.sequences, ours.logits), (theirs.sequences, theirs.logits))


def shared_heads():
    for stage, name in enumerate(("llama", "qwen3", "gemma"), 1):
        model = build(name, num_key_value_heads=1, attention_bias=True)
        assert_trains_like_one_process(model, stage)
        attention = model.model.layers[0].self_attn
        assert [placement(layer.weight).split_size for layer in (attention.q_proj, attention.k_proj)] == [2, 1]
    uneven = {"hidden_size": 12, "num_attention_heads": 6, "num_key_value_heads": 3, "attn_implementation": "eager"}
    assert_trains_like_one_process(build("llama", **uneven), 3)
    assert_trains_like_one_process(adapted(build("llama", num_key_value_heads=1)), 2)
    assert_trains_like_one_process(around(MultiQuery()), 3, plan=FUSED_PLAN, loss=squares)
    assert_generates_alike(build("llama", num_key_value_heads=1), 2)


def a_trial_finds_a_fixed_group_size():
    class Fixed(MultiQuery):
        def forward(self, x):
            self.n_rep = 4
            return super().forward(x)

    model, _ = split(around(Fixed()), plan=FUSED_PLAN)
    with pytest.raises(SetupError, match="does not suit `1`"):
        model(tokens(2).to(rank_device()))


def encoders_and_decoders():
    untied = build("mt5")
    untied.lm_head.weight = nn.Parameter(untied.lm_head.weight.detach() / 4)
    for stage, model in (1, build("umt5")), (2, untied), (3, build("t5")), (3, build("whisper")):
        assert_trains_like_one_process(model.double(), stage)
        whole = [name for name, p in model.named_parameters() if p.ndim == 2 and placement(p).split_size == 1]
        assert all("embed_positions" in name for name in whole), whole
    for name, stage in ("t5", 3), ("whisper", 2):
        assert_generates_alike(build(name), stage)


def t5_with_checkpointing_adapters_and_dropout():
    for reentrant in True, False:
        model = build("t5").double()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_trains_like_one_process(model, 2)
    assert_trains_like_one_process(adapted(build("t5").double()), 2)
    model, _ = split(build("t5", dropout_rate=0.3))
    torch.manual_seed(dist.get_rank())
    first, second = from_all_ranks(loss_of(model, tokens(2)).item())
    assert first == second


def on_two_ranks():
    shared_heads()
    a_trial_finds_a_fixed_group_size()
    encoders_and_decoders()
    t5_with_checkpointing_adapters_and_dropout()


def on_four_ranks():
    assert_trains_like_one_process(build("llama"), 2, Topology(4))
    assert_generates_alike(build("llama"), 2, Topology(4))
    for stage, model in (1, build("qwen3", num_key_value_heads=1)), (2, build("whisper")), (3, build("t5").double()):
        assert_trains_like_one_process(model, stage)


@pytest.mark.slow
def test_two_ranks_with_one_batch(device):
    on_ranks(on_two_ranks, device=device)


@pytest.mark.slow
def test_four_ranks(device):
    on_ranks(on_four_ranks, 4, device=device)
