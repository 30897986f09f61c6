"""Trains a small byte-level language model in a Fabric loop, and resumes if it finds its checkpoint."""

import argparse
from pathlib import Path

import torch
from lightning_fabric import Fabric
from torch import nn
from torch.nn import functional as F

import lightning_zero  # noqa: F401  (it registers the strategies' names)

TOKENS = 64
WIDTH = 128
ACCUMULATION = 2


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True) for _ in range(3)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions(torch.arange(TOKENS, device=tokens.device))
        mask = nn.Transformer.generate_square_subsequent_mask(TOKENS, tokens.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--strategy", default="zero2")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--checkpoint", type=Path, default=Path("fabric.ckpt"))
    arguments = parser.parse_args()
    windows = torch.tensor(list(arguments.text.read_bytes())).unfold(0, TOKENS + 1, 1)

    fabric = Fabric(strategy=arguments.strategy, devices=arguments.devices)
    fabric.launch()
    fabric.seed_everything(0, verbose=False)
    with fabric.init_module():
        model = LanguageModel()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if arguments.checkpoint.exists():
        fabric.load(arguments.checkpoint, state)

    while state["step"] < arguments.steps:
        generator = torch.Generator().manual_seed(state["step"] * fabric.world_size + fabric.global_rank)
        batches = fabric.to_device(windows[torch.randint(len(windows), (ACCUMULATION, 8), generator=generator)])
        for number, batch in enumerate(batches, 1):
            with fabric.no_backward_sync(model, enabled=number < ACCUMULATION):
                loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
                fabric.backward(loss / ACCUMULATION)
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        state["step"] += 1
        if state["step"] % 5 == 0:
            fabric.print(f"Step {state['step']}: loss {fabric.all_reduce(loss.detach()):.4f}")
    fabric.save(arguments.checkpoint, state)


if __name__ == "__main__":
    main()
