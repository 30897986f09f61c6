"""Models whose tokens are split over the ranks, against one process on the joined batch."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_zero import Topology, gathered
from lightning_zero.moe import MoE, collect_losses
from lightning_zero.testing import RunIf
from tests.models import has_recent_transformers, rank_device
from tests.parallel.context.models import (
    CONTEXT_2,
    Block,
    Stack,
    assert_trains_like_one_process,
    build,
    loss_of,
    split,
    tokens,
    train,
)
from tests.parallel.tensor.models import HEADS, WIDTH, from_all_ranks
from tests.ranks import on_ranks

pytestmark = RunIf(packages=["transformers", "peft"])

FAMILIES = "llama", "qwen3", "mistral", "mixtral", "gpt2", "bert", "net"


def each_family(topology, stages):
    for name in FAMILIES:
        for stage in stages:
            assert_trains_like_one_process(build(name), stage, topology)


def attention_variants():
    def packed(model, batch):
        positions = (torch.arange(batch.shape[1], device=batch.device) % 7).expand_as(batch)
        return model(input_ids=batch, position_ids=positions, labels=batch, use_cache=False).loss

    def with_memory(model, batch):
        return loss_of(model, batch, encoder_hidden_states=model.get_input_embeddings()(batch.flip(1)))

    assert_trains_like_one_process(build("llama"), loss=packed)
    assert_trains_like_one_process(build("llama", num_key_value_heads=1))
    for name in "mistral", "gpt2", "bert":
        assert_trains_like_one_process(build(name, attn_implementation="eager"))
    assert_trains_like_one_process(build("bert", add_cross_attention=True, is_decoder=True), loss=with_memory)


class Rotating(Block):
    def attend(self, query, key, value, angles, bias):
        return F.scaled_dot_product_attention(query * angles.cos(), key * angles.sin(), value, bias)


class WithBias(Stack):
    """Its blocks get positions, and a trained bias for each head."""

    def __init__(self):
        super().__init__(Rotating)
        self.bias = nn.Parameter(torch.randn(HEADS, 16, 16))

    def forward(self, tokens):
        count = tokens.shape[1]
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.positions[:count, : WIDTH // HEADS], self.bias[:, :count, :count])
        return self.head(x)


class WithTorchLayers(Stack):
    def __init__(self, batch_first):
        super().__init__(partial(nn.TransformerDecoderLayer, WIDTH, HEADS, 24, 0.0, batch_first=batch_first))
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 24, 0.0, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.order = (0, 1) if batch_first else (1, 0)

    def forward(self, tokens):
        x = (self.embedding(tokens) + self.positions[: tokens.shape[1]]).permute(*self.order, 2)
        is_padding = (tokens % 3 == 0).index_fill(1, tokens.new_zeros(1), False)
        memory = self.encoder(x, src_key_padding_mask=is_padding)
        causal = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        for block in self.blocks:
            x = block(x, memory, tgt_mask=causal, memory_key_padding_mask=is_padding)
        return self.head(x.permute(*self.order, 2))


class BetweenBlocks(Stack):
    """It mixes tokens between the blocks, writes to the hidden state there, and checkpoints the blocks itself."""

    def __init__(self, reentrant):
        super().__init__(Block, depth=3)
        self.run = partial(checkpoint, use_reentrant=reentrant)

    def forward(self, tokens):
        first = self.run(self.blocks[0], self.embedding(tokens))
        second = self.run(self.blocks[1], first)
        second[:, 0] = 1.0
        return self.head(self.blocks[2](second + first.roll(1, 1)) + first.mean(1, keepdim=True))


class Masking(Block):
    def forward(self, x, mask):
        return super().forward(x * mask[:, : x.shape[1], None])


class StochasticDepth(Block):
    def forward(self, x):
        if self.training and torch.rand(()) < 0.5:
            return x
        return x + (super().forward(x) - x) * x.new_empty(len(x), 1, 1).bernoulli_(0.5)


class OneHead(Block):
    def attend(self, *parts):
        return super().attend(*(each[:, 0] for each in parts)).unsqueeze(1)


class Pooling(Block):
    def forward(self, x):
        return self.mix(x.mean(1, keepdim=True))


def unusual_blocks():
    def padded_later(x):
        return [torch.arange(x.shape[1], device=x.device).ne(11).float().expand(len(x), -1)]

    def seeded(model, batch):
        torch.manual_seed(int(batch.sum()))
        return loss_of(model, batch)

    def with_a_pooling_head(model, batch):
        return model(batch).square().mean()

    assert_trains_like_one_process(build("stack", Masking, padded_later))
    assert_trains_like_one_process(build("stack", StochasticDepth, depth=4), loss=seeded)
    assert_trains_like_one_process(
        build("stack", partial(OneHead, 1)), loss=lambda model, batch: loss_of(model, batch[:1])
    )
    model = build("stack")
    model.blocks.append(Pooling())
    assert_trains_like_one_process(model, loss=with_a_pooling_head)


def plain_modules():
    torch.manual_seed(0)
    for model in WithBias(), WithTorchLayers(True), WithTorchLayers(False), BetweenBlocks(True), BetweenBlocks(False):
        assert_trains_like_one_process(model, 3)


def activations_of_inner_layers():
    """Hooks inside the blocks, and the outputs that transformers collects by such hooks, cover all tokens."""

    def from_hidden_states(model, batch):
        return sum(each[:, 1:].square().mean() for each in model(batch, output_hidden_states=True).hidden_states)

    def from_hook(model, batch):
        seen = []
        with model.blocks[0].mix.register_forward_hook(lambda _, __, output: seen.append(output) or output.flip(1)):
            return loss_of(model, batch) + seen[0].std(1).mean()

    def with_gradient_hook(model, batch):
        def normalize(module, args, output):
            output.register_hook(lambda gradient: gradient / gradient.norm())

        with model.blocks[0].mix.register_forward_hook(normalize):
            return loss_of(model, batch)

    assert_trains_like_one_process(build("stack"), loss=with_gradient_hook)
    assert_trains_like_one_process(build("llama"), loss=from_hidden_states)
    assert_trains_like_one_process(build("mixtral", output_router_logits=True, router_aux_loss_coef=1.0))
    assert_trains_like_one_process(build("stack"), loss=from_hook)


def experts(topology):
    def with_router_losses(model, batch):
        with collect_losses(model) as losses:
            return loss_of(model, batch) + sum(losses)

    def block():
        balance = 1.0 if topology.data_parallel_size == 1 else 0.0  # each batch is balanced on its own, as under DDP
        return Block(mix=MoE(WIDTH, 24, 4, aux_loss_weight=balance, z_loss_weight=0.1))

    for stage in 2, 3:
        assert_trains_like_one_process(build("stack", block), stage, topology, with_router_losses)
        if has_recent_transformers():
            assert_trains_like_one_process(build("mixtral"), stage, topology)


def with_the_other_options(folder):
    import peft

    options = {"activation_checkpointing": True, "chunked_loss": True, "offload_activations": True}
    assert_trains_like_one_process(build("llama"), 3, offload_optimizer=folder, offload_parameters=folder, **options)
    assert_trains_like_one_process(build("gpt2"), 2, offload_optimizer=True, **options)
    assert_trains_like_one_process(build("qwen3"), 2, activation_checkpointing=["Qwen3Attention"])
    assert_trains_like_one_process(build("mixtral", output_router_logits=True), 2, activation_checkpointing=True)
    for reentrant in True, False:
        model = build("llama")
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_trains_like_one_process(model, 3)
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    assert_trains_like_one_process(peft.get_peft_model(build("llama"), lora), 3)


def dropout():
    """Peers drop other elements of their own tokens, and a recomputation drops the same ones again."""
    weights = []
    for kind in None, "ours", "reentrant", "not reentrant":
        model = build("bert", hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3)
        if kind in ("reentrant", "not reentrant"):
            model.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
        train(*split(model, activation_checkpointing=kind == "ours"), replicas=1)
        weights.append(model.state_dict())
    torch.testing.assert_close(weights[1:], [weights[0]] * 3)

    assert_peers_drop_other_elements(lambda: Block(mix=nn.Dropout(0.5)))
    assert_peers_drop_other_elements(lambda: WithOneDraw(mix=nn.Dropout(0.5)))


class WithOneDraw(Block):
    def forward(self, x):
        return super().forward(x) * torch.rand((), device=x.device)


def assert_peers_drop_other_elements(block):
    model, _ = split(build("stack", block))
    kept = []
    model.blocks[0].mix.register_forward_hook(lambda _, __, output: kept.append(output != 0))
    losses = [loss_of(model, tokens(2, length=12).to(rank_device())).item() for _ in range(2)]
    assert from_all_ranks(losses) == [losses] * 2
    assert not torch.equal(*kept)
    assert not torch.equal(*kept[0].chunk(2, 1))


def evaluation():
    reference = build("llama").eval()
    model, _ = split(copy.deepcopy(reference), 3)
    for mode in torch.inference_mode, torch.no_grad, torch.enable_grad:
        for length in 1, 3, 4, 5, 13:
            for use_cache in False, True:
                batch = tokens(2, length=length)
                with mode():
                    actual, expected = (each(batch, use_cache=use_cache).logits for each in (model, reference))
                torch.testing.assert_close(actual, expected)
    for settings in {}, {"num_beams": 2}, {"do_sample": True}, {"use_cache": False}:
        settings |= {"inputs": tokens(2), "attention_mask": torch.ones_like(tokens(2)), "max_new_tokens": 3}
        torch.manual_seed(0)
        expected = reference.generate(**settings)
        torch.manual_seed(dist.get_rank())
        assert torch.equal(model.generate(**settings), expected), settings
    with gathered(model), torch.no_grad():
        if dist.get_rank() == 0:
            torch.testing.assert_close(loss_of(model, tokens(2)), loss_of(reference, tokens(2)))


class Caching(Block):
    def attend(self, query, key, value):
        earlier = vars(self).get("cache")
        self.cache = torch.cat([torch.stack([key, value])] + ([] if earlier is None else [earlier]), -2)
        return F.scaled_dot_product_attention(query, *self.cache)


def with_a_cache_of_its_own():
    reference = build("stack", Caching).eval()
    model, _ = split(copy.deepcopy(reference))
    with torch.no_grad():
        for length in 10, 1:
            torch.testing.assert_close(model(tokens(2, length=length)), reference(tokens(2, length=length)))


def low_precision():
    def under_autocast(model, batch):
        with torch.autocast(batch.device.type, torch.bfloat16):
            return loss_of(model, batch)

    for dtype, loss in (torch.float32, under_autocast), (torch.bfloat16, loss_of):
        reference = build("llama").to(rank_device(), dtype)
        model, optimizer = split(copy.deepcopy(reference))
        expected = train(reference, torch.optim.SGD(reference.parameters()), 1, loss=loss, steps=1)
        torch.testing.assert_close(train(model, optimizer, 1, loss=loss, steps=1), expected, rtol=0.02, atol=0)


def compiled():
    for whole in True, False:
        model = build("stack")
        for module in [model] if whole else model.blocks:
            module.compile(backend="aot_eager")
        reference = build("stack")
        expected = train(reference, torch.optim.SGD(reference.parameters(), 0.1, 0.9, weight_decay=0.01), 1)
        torch.testing.assert_close(train(*split(model), 1), expected)
        torch.testing.assert_close(model.state_dict(), reference.state_dict())


def on_two_ranks():
    each_family(CONTEXT_2, [2])
    plain_modules()
    experts(Topology(expert_parallel_size=2, context_parallel_size=2))
    dropout()


def more_on_two_ranks(folder):
    each_family(CONTEXT_2, [1, 3])
    attention_variants()
    activations_of_inner_layers()
    with_the_other_options(folder)
    evaluation()
    with_a_cache_of_its_own()
    unusual_blocks()
    low_precision()
    compiled()


def on_four_ranks():
    each_family(CONTEXT_2, [1, 2, 3])
    with_tensor = Topology(tensor_parallel_size=2, context_parallel_size=2)
    each_family(with_tensor, [2])
    for stage in 1, 3:
        assert_trains_like_one_process(
            build("llama"), stage, with_tensor, activation_checkpointing=True, chunked_loss=True
        )
    assert_trains_like_one_process(build("llama"), 2, Topology(context_parallel_size=4))
    experts(Topology(expert_parallel_size=4, context_parallel_size=2))
    if has_recent_transformers():
        assert_trains_like_one_process(build("mixtral"), 3, Topology(2, 2, 2))


@pytest.mark.slow
def test_two_ranks_with_one_batch(device):
    on_ranks(on_two_ranks, timeout=400, device=device)


@pytest.mark.slow
def test_variants_options_and_evaluation(disk):
    on_ranks(more_on_two_ranks, args=(disk,), timeout=400)


@pytest.mark.slow
def test_four_ranks(device):
    on_ranks(on_four_ranks, 4, timeout=400, device=device)
