"""Tiny Hugging Face models, split by their plans, against one process on the joined batch."""

import copy

import pytest
import torch
import torch.distributed as dist

from lightning_zero import Topology, ZeroStrategy, gathered, parallelize, placement
from lightning_zero.errors import SetupError
from lightning_zero.testing import RunIf
from tests.models import has_recent_transformers, quiet_trainer
from tests.parallel.tensor.models import (
    Module,
    assert_trains_like_one_process,
    build,
    from_all_ranks,
    loader,
    loss_of,
    split,
    tokens,
    train,
)
from tests.ranks import on_ranks

pytestmark = RunIf(packages=["transformers", "peft"])


def at_each_stage(*names):
    for name in names:
        for stage in (1, 2, 3):
            model = build(name)
            assert_trains_like_one_process(model, stage)
            assert sum(placement(p).split_size == 2 for p in model.parameters()) >= 12, name


def other_families():
    for name in ("roberta", "phi3", "gemma", "mixtral"):
        assert_trains_like_one_process(build(name), 2)


def own_plans_that_do_not_suit():
    feed_forward = {"mlp.gate_proj": "colwise", "mlp.up_proj": "colwise", "mlp.down_proj": "rowwise"}
    model, _ = split(build("cohere", use_qk_norm=True))
    with pytest.raises(RuntimeError, match="plan does not suit this configuration") as caught:
        loss_of(model, tokens(2))
    assert len(caught.value.__notes__) == 1
    if has_recent_transformers():
        with pytest.raises(SetupError, match=r"unknown style.*leaves this block whole"):
            split(build("deepseek_v3"))
    for model in build("cohere", use_qk_norm=True), build("deepseek_v3"):
        assert_trains_like_one_process(model, 2, plan=feed_forward)


def cross_attention():
    def loss(model, batch):
        memory = model.get_input_embeddings()(batch.flip(1))
        return model(input_ids=batch, encoder_hidden_states=memory).logits.logsumexp(-1).square().mean()

    for name in ("bert", "gpt2"):
        assert_trains_like_one_process(build(name, add_cross_attention=True, is_decoder=True), 2, loss=loss)


def lora():
    import peft

    def adapted(name, **settings):
        model = build(name)
        settings |= {"target_modules": "all-linear", "init_lora_weights": False, "fan_in_fan_out": name == "gpt2"}
        return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=4, **settings))

    for name, stage in ("llama", 3), ("gpt2", 2), ("phi3", 1):
        assert_trains_like_one_process(adapted(name), stage)
    model, _ = split(adapted("llama", lora_dropout=0.5))
    first, second = from_all_ranks(loss_of(model.train(), tokens(2)).item())
    assert first == second
    with pytest.raises(SetupError, match=r"q_proj` has an adapter that cannot be split"):
        split(adapted("llama", use_dora=True))


def generation():
    for name, stage in ("gpt2", 2), ("qwen3", 3):
        reference = build(name).eval()
        model, _ = split(copy.deepcopy(reference), stage)
        for settings in {}, {"num_beams": 2}, {"do_sample": True}, {"cache_implementation": "static"}:
            settings |= {"inputs": tokens(2), "attention_mask": torch.ones_like(tokens(2)), "max_new_tokens": 4}
            torch.manual_seed(0)
            expected = reference.generate(**settings)
            torch.manual_seed(dist.get_rank())
            assert torch.equal(model.generate(**settings), expected), (name, settings)


def attention_weights():
    reference = build("bert", attn_implementation="eager")
    model = parallelize(copy.deepcopy(reference), Topology(2))
    with pytest.raises(SetupError, match=r"only this rank's heads.*gathered"):
        model(tokens(2), output_attentions=True)
    with gathered(model):
        weights = [each(tokens(2), output_attentions=True).attentions for each in (model, reference)]
    torch.testing.assert_close(*weights)


def checkpointing_with_dropout():
    weights = []
    for reentrant in None, True, False:
        model = build("bert", hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3)
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        train(*split(model), replicas=1)
        weights.append(model.state_dict())
    torch.testing.assert_close(weights[1:], [weights[0]] * 2)


def saving_after_fit(folder):
    module = Module(build("gpt2"))
    quiet_trainer(ZeroStrategy(tensor_parallel_size=2), max_epochs=1).fit(module, loader(4, 2))
    if dist.get_rank() == 0:
        module.net.save_pretrained(folder)
        loaded = type(module.net).from_pretrained(folder)
        torch.testing.assert_close(loss_of(loaded, tokens(2)), loss_of(module.net, tokens(2)))
        assert loss_of(loaded, tokens(4)) < loss_of(build("gpt2"), tokens(4))


def plans_of_each_family():
    at_each_stage("bert", "gpt2", "llama", "qwen3", "vit")
    other_families()
    cross_attention()
    checkpointing_with_dropout()


def other_uses(folder):
    own_plans_that_do_not_suit()
    lora()
    generation()
    attention_weights()
    saving_after_fit(folder)


def mixtral_with_experts_spread():
    for stage in (1, 2, 3):
        model = build("mixtral")
        assert_trains_like_one_process(model, stage, Topology(tensor_parallel_size=2, expert_parallel_size=2))
        layer = model.model.layers[0]
        assert (len(layer.mlp.experts.down_proj), len(layer.self_attn.k_proj.weight)) == (2, 4)


def on_four_ranks():
    at_each_stage("bert", "gpt2", "llama", "qwen3", "vit")
    mixtral_with_experts_spread()
    assert_trains_like_one_process(build("gpt2"), 2, Topology(4))


def test_two_ranks_with_one_batch(device):
    on_ranks(plans_of_each_family, timeout=400, device=device)


def test_adapters_generation_and_saving(tmp_path):
    on_ranks(other_uses, args=(tmp_path,), timeout=400)


@pytest.mark.slow
def test_four_ranks_with_two_batches(device):
    on_ranks(on_four_ranks, 4, timeout=400, device=device)
