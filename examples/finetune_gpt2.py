"""Fine-tune GPT-2 on a text file with ZeRO stage 2.

Each epoch ends with a validation and a checkpoint. To continue, run the command again with the same --output, more
--epochs and any number of --devices.
"""

import argparse
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.text import Perplexity
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import lightning_zero  # noqa: F401  (registers "zero2")

BLOCK_TOKENS = 128
BLOCKS_PER_BATCH = 2
LEARNING_RATE = 5e-5
IGNORED = -100


class FineTuner(pl.LightningModule):
    def __init__(self, model_name: str) -> None:
        super().__init__()
        self.save_hyperparameters()
        # `from_pretrained` returns the model in eval mode, and Lightning would leave it so.
        self.model = AutoModelForCausalLM.from_pretrained(model_name).train()
        self.perplexity = Perplexity(ignore_index=IGNORED)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, targets = batch
        loss = F.cross_entropy(self(inputs).flatten(0, 1), targets.flatten())
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        inputs, targets = batch
        self.perplexity.update(self(inputs), targets)
        self.log("perplexity", self.perplexity, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=LEARNING_RATE, fused=True)


def read_blocks(path: Path, tokenizer: PreTrainedTokenizerBase) -> tuple[TensorDataset, TensorDataset]:
    """Cut the text into blocks of inputs and targets, and hold the last tenth out for validation."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SystemExit(f"{path} is not UTF-8 text; save it as UTF-8") from None
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) <= 2 * BLOCK_TOKENS:
        raise SystemExit(f"{path} is too short: it has {len(tokens)} tokens, and {2 * BLOCK_TOKENS + 1} are needed")
    blocks = tokens.unfold(0, BLOCK_TOKENS + 1, BLOCK_TOKENS)
    held_out = max(1, len(blocks) // 10)
    training, validation = blocks[:-held_out], blocks[-held_out:]
    return TensorDataset(training[:, :-1], training[:, 1:]), TensorDataset(validation[:, :-1], validation[:, 1:])


def pad_to_multiple(blocks: TensorDataset, ranks: int) -> TensorDataset:
    """Even the ranks out with blocks that don't count. Lightning would repeat real ones, which skews the metric."""
    inputs, targets = blocks.tensors
    padding = (0, 0, 0, -len(blocks) % ranks)
    return TensorDataset(F.pad(inputs, padding), F.pad(targets, padding, value=IGNORED))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--output", type=Path, default=Path("finetuned"), help="gets last.ckpt and model/")
    parser.add_argument("--epochs", type=int, default=1, help="the total, earlier runs included")
    parser.add_argument("--devices", type=int, default=2, help="GPUs if there are that many, otherwise CPU processes")
    arguments = parser.parse_args()
    if not arguments.text.is_file():
        parser.error(f"{arguments.text} is not a file")
    if min(arguments.epochs, arguments.devices) < 1:
        parser.error("--epochs and --devices must be 1 or more")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    pl.seed_everything(0, verbose=False)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    training, validation = read_blocks(arguments.text, tokenizer)
    training_loader = DataLoader(training, batch_size=BLOCKS_PER_BATCH, shuffle=True)
    validation_loader = DataLoader(pad_to_multiple(validation, arguments.devices), batch_size=BLOCKS_PER_BATCH)
    checkpoint = arguments.output / "last.ckpt"
    resume_from = checkpoint if checkpoint.exists() else None

    module = FineTuner(arguments.model)
    trainer = pl.Trainer(
        strategy="zero2",
        accelerator="cuda" if torch.cuda.device_count() >= arguments.devices else "cpu",
        devices=arguments.devices,
        max_epochs=arguments.epochs,
        callbacks=ModelCheckpoint(arguments.output, filename=checkpoint.stem, enable_version_counter=False),
        logger=False,
        num_sanity_val_steps=0,
    )
    [before] = trainer.validate(module, validation_loader, ckpt_path=resume_from, verbose=False)
    trainer.fit(module, training_loader, validation_loader, ckpt_path=resume_from)
    after = trainer.callback_metrics.get("perplexity", before["perplexity"])

    # Stage 2 leaves whole weights on every rank, so one rank can save them alone.
    if trainer.is_global_zero:
        folder = arguments.output / "model"
        module.model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        print(f"Perplexity went from {before['perplexity']:.2f} to {after:.2f} at step {trainer.global_step}.")
        print(f"The model is in {folder}.")


if __name__ == "__main__":
    main()
