"""Tiny Hugging Face models in folders, a module that fine-tunes one, and a check that it is never copied whole."""

import re
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

from lightning_zero.core import replicas
from lightning_zero.core.deferred import is_deferred, is_in_file
from lightning_zero.core.sharded_param import is_sharded
from tests.models import momentum_sgd

VOCABULARY = 96


def save_llama(folder, dtype=torch.float32, **options):
    """It has tied weights and a rotary table that is not saved, and lies in several files with an index."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, tie_word_embeddings=True, pad_token_id=0, initializer_range=0.1, **sizes, **options
    )
    model = transformers.LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.to(dtype).save_pretrained(folder, max_shard_size="60KB")
    return folder


def with_lora(model, **options):
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **options))


def token_batches(count=2, seed=0):
    generator = torch.Generator().manual_seed(100 * seed + dist.get_rank())
    return list(torch.randint(1, VOCABULARY, (count, 2, 7), generator=generator))


class FineTuner(pl.LightningModule):
    def __init__(self, load):
        super().__init__()
        self.load, self.model, self.seen = load, None, []

    def configure_model(self):
        if self.model is None:
            torch.manual_seed(dist.get_rank())  # rank 0's new layers must count
            self.model = self.load().train()

    def loss(self, tokens):
        is_classifier = type(self.model).__name__.endswith("Classification")
        return self.model(input_ids=tokens, labels=tokens[:, 0] % 2 if is_classifier else tokens, use_cache=False).loss

    def training_step(self, tokens, index):
        return self.loss(tokens)

    def validation_step(self, tokens, index):
        self.seen.append(self.loss(tokens).item())

    def configure_optimizers(self):
        return momentum_sgd([each for each in self.parameters() if each.requires_grad])

    def train_dataloader(self):
        return DataLoader(token_batches(), batch_size=None)

    def val_dataloader(self):
        return DataLoader(token_batches(1, seed=1), batch_size=None)


def written_kilobytes():
    """How much of the mapped model files and checkpoints has become private."""
    mappings = re.findall(r"\.(?:safetensors|ckpt)\n.*?Anonymous: +(\d+)", Path("/proc/self/smaps").read_text(), re.S)
    return sum(map(int, mappings))


@contextmanager
def never_copied_whole(module, resumes=False, may_copy="nothing"):
    """Each time that a unit has been broadcast, the pretrained matrices must be sharded or still in a file."""
    broadcast, checks = replicas.rank_0s_values, []
    before = written_kilobytes()

    def checked(parameters, comm):
        values = broadcast(parameters, comm)
        large = {name: p for name, p in module.named_parameters() if p.nbytes >= 4096 and not is_sharded(p)}
        large = {name: p for name, p in large.items() if not re.search(may_copy, name)}
        waiting = {
            name for name, p in large.items() if is_in_file(p) or (is_deferred(p) and p._copy.source is not None)
        }
        if parameters:
            checks.append((large.keys() - waiting, written_kilobytes() - before))
        return values

    with mock.patch.object(replicas, "rank_0s_values", checked):
        yield
    assert checks
    small = sum(each.nbytes < 4096 for each in module.parameters()) * resumes  # a load writes to each one's page
    assert all(not copied and written <= 4 * small for copied, written in checks), checks
