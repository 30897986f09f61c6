"""Train a byte-level mixture of experts on a text file, with no rank ever holding all the experts.

Then load its checkpoint into one ordinary model, and let that write a line.
"""

import argparse
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_zero.moe import MoE, collect_losses, routing_metrics, update_biases

CONTEXT, WIDTH, LAYERS, EXPERTS = 8, 128, 2, 8
BATCH_SIZE = 256


class Network(nn.Module):
    """Predicts a byte from the few before it."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH // CONTEXT)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(WIDTH), MoE(WIDTH, 2 * WIDTH, EXPERTS, top_k=2, z_loss_weight=1e-3, bias_update_rate=1e-3)
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, context: Tensor) -> Tensor:
        hidden = self.embedding(context).flatten(-2)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)


class Learner(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        with torch.device("meta"):  # each rank will give memory and values to its own experts only
            self.network = Network()

    def training_step(self, windows: Tensor) -> Tensor:
        with collect_losses(self) as router_losses:
            loss = F.cross_entropy(self.network(windows[:, :-1]), windows[:, -1])
        self.log("loss", loss, prog_bar=True)
        self.log_dict(routing_metrics(self.network))
        return loss + sum(router_losses)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3, fused=True)
        optimizer.register_step_post_hook(lambda *_: update_biases(self))
        return optimizer


@torch.no_grad()
def continue_text(checkpoint: Path, start: list[int]) -> str:
    network = Network().eval()
    nn.ModuleDict({"network": network}).load_state_dict(torch.load(checkpoint, map_location="cpu")["state_dict"])
    text = list(start)
    for _ in range(70):
        text.append(int(network(torch.tensor(text[-CONTEXT:])).div(0.5).softmax(-1).multinomial(1)))
    return bytes(text).decode(errors="replace")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="any text file")
    parser.add_argument("--output", type=Path, default=Path("experts.ckpt"), help="the checkpoint to write")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--devices", type=int, default=2, help="GPUs if there are that many, otherwise CPU processes")
    arguments = parser.parse_args()
    if not arguments.text.is_file() or arguments.text.stat().st_size <= CONTEXT:
        parser.error(f"{arguments.text} is not a file of more than {CONTEXT} bytes")
    if arguments.steps < 1 or arguments.devices < 2 or arguments.devices % 2:
        parser.error("--steps must be 1 or more, and --devices an even number")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    pl.seed_everything(0, verbose=False)
    windows = torch.tensor(list(arguments.text.read_bytes())).unfold(0, CONTEXT + 1, 1)
    trainer = pl.Trainer(
        strategy="moe_ep",
        accelerator="cuda" if torch.cuda.device_count() >= arguments.devices else "cpu",
        devices=arguments.devices,
        max_steps=arguments.steps,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Learner(), DataLoader(windows, batch_size=BATCH_SIZE, shuffle=True))
    trainer.save_checkpoint(arguments.output)
    if trainer.is_global_zero:
        metrics = trainer.callback_metrics
        busiest = max(value for name, value in metrics.items() if name.endswith("max_load"))
        print(f"The loss is {metrics['loss']:.2f}, and the busiest expert has {busiest:.2f} times an even load.")
        print(continue_text(arguments.output, windows[0, :CONTEXT].tolist()))


if __name__ == "__main__":
    main()
