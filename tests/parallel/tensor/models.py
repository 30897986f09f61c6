"""Tiny models, each with batches and a loss, and training on one process to compare with."""

import copy

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_zero import Topology, parallelize, shard
from tests.models import device_of, rank_device

VOCABULARY, TOKENS, WIDTH, HEADS, PER_REPLICA = 37, 6, 16, 4, 2  # no size divides the vocabulary
PLAN = {
    "embedding": "embedding_rowwise",
    "blocks.*.qkv": "packed_colwise:3",
    "blocks.*.norm": "replicated_with_grad_allreduce",
    "blocks.*.out": "rowwise",
    "blocks.*.up": "colwise",
    "blocks.*.down": "rowwise",
}


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.n_heads = HEADS
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH // HEADS)
        self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)
        self.split_dropout, self.whole_dropout = nn.Dropout(dropout), nn.Dropout(dropout)

    def forward(self, x):
        query, key, value = (
            part.unflatten(-1, (self.n_heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1)
        )
        x = x + self.out(F.scaled_dot_product_attention(self.norm(query), key, value).transpose(1, 2).flatten(2))
        return x + self.whole_dropout(self.down(self.split_dropout(self.up(x).sigmoid())))


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH, padding_idx=VOCABULARY - 2)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.head.weight, std=0.3)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def hugging_face(name, **changes):
    import transformers as hf

    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": HEADS, "initializer_range": 0.2}
    text = sizes | {"vocab_size": VOCABULARY, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
    encoder = {"intermediate_size": 24, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    decoder = text | {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 4}
    latent = dict.fromkeys(("num_key_value_heads", "kv_lora_rank", "q_lora_rank", "qk_rope_head_dim"), HEADS)
    ids = {"vocab_size": VOCABULARY, "pad_token_id": 1, "eos_token_id": 3, "decoder_start_token_id": 2}
    t5 = ids | {"d_model": WIDTH, "d_kv": 6, "d_ff": 24, "num_layers": 2, "num_heads": HEADS, "dropout_rate": 0.0}
    whisper = ids | {"d_model": WIDTH, "num_mel_bins": 2, "max_source_positions": TOKENS // 2, "init_std": 0.2}
    whisper |= {"bos_token_id": 2, "max_target_positions": 16, "begin_suppress_tokens": None}
    for stack in "encoder", "decoder":
        whisper |= {f"{stack}_layers": 2, f"{stack}_attention_heads": HEADS, f"{stack}_ffn_dim": 24}
    class_name, settings = {
        "t5": ("T5ForConditionalGeneration", t5),
        "mt5": ("MT5ForConditionalGeneration", t5),
        "umt5": ("UMT5ForConditionalGeneration", t5),
        "whisper": ("WhisperForConditionalGeneration", whisper),
        "bert": ("BertForMaskedLM", text | encoder),
        "roberta": ("RobertaForMaskedLM", text | encoder),
        "gpt2": ("GPT2LMHeadModel", text | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}),
        "vit": ("ViTForImageClassification", sizes | encoder | {"image_size": 4, "patch_size": 2, "num_labels": 3}),
        "llama": ("LlamaForCausalLM", decoder),
        "qwen3": ("Qwen3ForCausalLM", decoder | {"tie_word_embeddings": True}),
        "mistral": ("MistralForCausalLM", decoder | {"sliding_window": 3}),
        "phi3": ("Phi3ForCausalLM", decoder),
        "gemma": ("GemmaForCausalLM", decoder),
        "cohere": ("CohereForCausalLM", decoder | {"logit_scale": 1.0}),
        "deepseek_v3": ("DeepseekV3ForCausalLM", text | latent | {"intermediate_size": 24}),
        "mixtral": ("MixtralForCausalLM", decoder | {"num_local_experts": 4}),
    }[name]
    model_class = getattr(hf, class_name)
    return model_class(model_class.config_class(**settings | changes))


def build(name, **changes):
    torch.manual_seed(0)
    return Net(**changes) if name == "net" else hugging_face(name, **changes)


def plan_of(model):
    return PLAN if isinstance(model, Net) else None


def tokens(count, seed=0):
    return torch.randint(VOCABULARY, (count, TOKENS), generator=torch.Generator().manual_seed(seed))


def loss_of(model, batch):
    batch = batch.to(device_of(model))
    if isinstance(model, Net):
        return F.cross_entropy(model(batch).flatten(0, 1), batch.roll(1, 1).flatten())
    if model.main_input_name == "pixel_values":
        pixels = batch.repeat(1, 8).view(-1, 3, 4, 4) / VOCABULARY
        return model(pixel_values=pixels.to(model.dtype), labels=batch[:, 0] % 3).loss
    return model(**inputs_of(model, batch), labels=batch).loss


def inputs_of(model, batch):
    if model.main_input_name == "input_features":
        return {"input_features": torch.stack([batch.sin(), batch.cos()], 1).to(model.dtype)}
    return {"input_ids": batch}


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def train(model, optimizer, replicas, rank=None, steps=3, clip=0.3, loss=loss_of):
    """On one replica's share of each batch, or with no rank, on all of it. Return the norms before clipping."""
    norms = []
    for step in range(steps):
        batch = tokens(replicas * PER_REPLICA, step).to(rank_device())
        optimizer.zero_grad()
        loss(model, batch if rank is None else batch.chunk(replicas)[rank]).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), clip)))
        optimizer.step()
    assert min(norms) > clip
    return norms


def split(model, stage=2, topology=None, plan=None, optimizer=sgd, **arguments):
    topology = topology or Topology(2)
    parallelize(model.to(rank_device()), topology, tensor_parallel_plan=plan or plan_of(model))
    return shard(model, optimizer(model.parameters()), stage, topology=topology, **arguments)


def assert_trains_like_one_process(model, stage, topology=None, plan=None, optimizer=sgd, loss=loss_of, tolerance=1e-5):
    topology, reference = topology or Topology(2), copy.deepcopy(model).to(rank_device())
    replicas = topology.data_parallel_size
    expected = train(reference, optimizer(reference.parameters()), replicas, loss=loss)
    norms = train(*split(model, stage, topology, plan, optimizer), replicas, topology.data_parallel_rank, loss=loss)

    def where(text):
        return f"{type(model).__name__}, stage {stage}: {text}"

    torch.testing.assert_close(norms, expected, rtol=10 * tolerance, atol=0, msg=where)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=tolerance, msg=where)
    return reference


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def loader(count, batch_size, **arguments):
    return DataLoader(tokens(count), batch_size, **arguments)


class Module(pl.LightningModule):
    def __init__(self, net=None, optimizer=sgd):
        super().__init__()
        self.net, self.build_optimizer = net or build("net"), optimizer

    def forward(self, batch):
        return self.net(batch)

    def training_step(self, batch, index):
        return loss_of(self.net, batch)

    def configure_optimizers(self):
        return self.build_optimizer(self.parameters())
