"""Tiny mixtures of experts, and a run whose result can be compared with DDP's."""

import copy
import logging
import warnings

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_zero.moe import MoE, collect_losses, update_biases
from tests.models import INPUTS, OUTPUTS, ValidatedModule, loss_of, momentum_sgd, quiet_trainer

HIDDEN, EXPERTS, VOCABULARY = 8, 8, 32
EVERY_OPTION = {
    "shared_experts": 1,
    "capacity_factor": 1.0,
    "min_capacity": 1,
    "aux_loss_weight": 0.1,
    "z_loss_weight": 0.05,
    "bias_update_rate": 0.02,
}


class Block(nn.Module):
    def __init__(self, num_experts, **options):
        super().__init__()
        self.norm, self.moe = nn.LayerNorm(HIDDEN), MoE(HIDDEN, 16, num_experts, **options)

    def forward(self, x, mask=None):
        return x + self.moe(self.norm(x), mask)


class Mixture(nn.Module):
    def __init__(self, reentrant=None, num_experts=EXPERTS, **options):
        super().__init__()
        self.reentrant = reentrant
        self.first = nn.Linear(INPUTS, HIDDEN)
        self.blocks = nn.ModuleList(Block(num_experts, **options) for _ in range(2))
        self.last = nn.Linear(HIDDEN, OUTPUTS)

    def forward(self, x, mask=None):
        x = self.first(x)
        for block in self.blocks:
            plain = self.reentrant is None or not torch.is_grad_enabled()
            x = block(x, mask) if plain else checkpoint(block, x, mask, use_reentrant=self.reentrant)
        return self.last(x)


class Trained(ValidatedModule):
    """It balances its load in every way that its layers ask for, and records its gradient norms."""

    def __init__(self, net=None, optimizer=momentum_sgd):
        super().__init__(net or Mixture(), optimizer)

    def training_step(self, batch, index):
        with collect_losses(self) as losses:
            loss = loss_of(self, batch)
        return loss + sum(losses)

    def predict_step(self, batch, index):
        return self(batch[0])

    def on_before_optimizer_step(self, optimizer):
        self.seen.append(nn.utils.get_total_norm([p.grad for p in self.parameters() if p.grad is not None]))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        if any(isinstance(module, MoE) and module.bias_update_rate for module in self.modules()):
            optimizer.register_step_post_hook(lambda *_: update_biases(self))
        return optimizer


class Pretrained(Trained):
    def training_step(self, batch, index):
        return self.net(batch, labels=batch).loss

    def validation_step(self, batch, index):
        self.seen.append(self.net(batch).logits)

    def train_dataloader(self):
        generator = torch.Generator().manual_seed(dist.get_rank())
        return DataLoader(torch.randint(VOCABULARY, (6, 2, 5), generator=generator), batch_size=None)

    def val_dataloader(self):
        return DataLoader(self.train_dataloader().dataset[:1], batch_size=None)


_ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.1}
FAMILIES = {
    "mixtral": {"num_local_experts": EXPERTS, **_ROUTED},
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 8, **_ROUTED},
    "olmoe": {"num_experts": EXPERTS, **_ROUTED},
    "granitemoe": {"num_local_experts": EXPERTS, **_ROUTED},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 8, **_ROUTED},
    "deepseek_v3": {
        **{"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
        **{"first_k_dense_replace": 0, "n_group": 2, "topk_group": 1, "kv_lora_rank": 8, "q_lora_rank": 8},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
    },
}


def tiny(family, **options):
    import transformers

    routing = {name: options.pop(name) for name in _ROUTED if name in options}
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    sizes |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **sizes, **FAMILIES[family] | routing)
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def be_quiet():
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")


def fit(build, strategy, folder, resume=None, **arguments):
    """From a different seed on each rank. Returns the weights, what the module saw, and the checkpoint."""
    pl.seed_everything(dist.get_rank() if dist.is_initialized() else 0, verbose=False)
    module = build()
    trainer = quiet_trainer(strategy, **{"max_epochs": 1, "default_root_dir": folder, **arguments})
    trainer.fit(module, ckpt_path=resume)
    trainer.save_checkpoint(folder / "end.ckpt")
    saved = torch.load(folder / "end.ckpt", weights_only=False)
    trainer.strategy.barrier()
    saved = {key: saved[key] for key in ("state_dict", "optimizer_states", "global_step")}
    return copy.deepcopy({"weights": module.state_dict(), "seen": module.seen, "saved": saved})
