"""Fine-tune BERT to classify texts, with each layer split over several ranks and ZeRO across those groups.

The data is a CSV file with the columns `text` and `label`. A fifth of it is held out, for accuracy and F1.
"""

import argparse
import csv
import random
from functools import partial
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerBase

from lightning_zero import ZeroStrategy

MAX_TOKENS = 64
BATCH_SIZE = 8
LEARNING_RATE = 3e-5
IGNORED = -100

Sample = tuple[str, int]


class Classifier(pl.LightningModule):
    """Nothing here knows of the split."""

    def __init__(self, model_name: str, labels: list[str]) -> None:
        super().__init__()
        names = {"id2label": dict(enumerate(labels)), "label2id": {label: i for i, label in enumerate(labels)}}
        # `from_pretrained` returns the model in eval mode, and Lightning would leave it so.
        self.model = AutoModelForSequenceClassification.from_pretrained(model_name, **names).train()
        classes = {"num_classes": len(labels), "ignore_index": IGNORED}
        self.scores = MetricCollection(
            {"accuracy": MulticlassAccuracy(average="micro", **classes), "f1": MulticlassF1Score(**classes)}
        )

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        self.scores.update(self.model(**batch).logits, batch["labels"])
        self.log_dict(self.scores, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=LEARNING_RATE, fused=True)


def read_samples(path: Path) -> tuple[list[Sample], list[str]]:
    """Return the samples, shuffled alike on every rank, and the names of the labels."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [(row.get("text"), row.get("label")) for row in csv.DictReader(file)]
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise SystemExit(f"{path} cannot be read as UTF-8 CSV: {error}") from None
    if not all(text is not None and label for text, label in rows):
        raise SystemExit(f"{path} needs the columns `text` and `label`, with a label in every row")
    labels = sorted({label for _, label in rows})
    if len(rows) < 5 or len(labels) < 2:
        raise SystemExit(f"{path} needs at least five rows and two different labels")
    random.Random(0).shuffle(rows)
    return [(text, labels.index(label)) for text, label in rows], labels


def collate(tokenizer: PreTrainedTokenizerBase, samples: list[Sample]) -> dict[str, Tensor]:
    texts, labels = zip(*samples, strict=True)
    tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
    return {**tokens, "labels": torch.tensor(labels)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a CSV file")
    parser.add_argument("--model", default="google-bert/bert-base-uncased", help="a name on the Hub, or a folder")
    parser.add_argument("--output", type=Path, default=Path("classifier"), help="gets the model and its tokenizer")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--devices", type=int, default=2, help="GPUs if there are that many, otherwise CPU processes")
    parser.add_argument("--tensor-parallel-size", type=int, default=2, help="how many devices split each layer")
    arguments = parser.parse_args()
    if min(arguments.epochs, arguments.devices, arguments.tensor_parallel_size) < 1:
        parser.error("--epochs, --devices and --tensor-parallel-size must be 1 or more")
    if arguments.devices % arguments.tensor_parallel_size:
        parser.error("--tensor-parallel-size must divide --devices")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    samples, labels = read_samples(arguments.data)
    pl.seed_everything(0, verbose=False)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    validation, training = samples[: len(samples) // 5], samples[len(samples) // 5 :]
    # Even the groups out with samples that don't count. Lightning would repeat real ones, which skews the scores.
    validation += [("", IGNORED)] * (-len(validation) % (arguments.devices // arguments.tensor_parallel_size))
    loader = partial(DataLoader, batch_size=BATCH_SIZE, collate_fn=partial(collate, tokenizer))

    module = Classifier(arguments.model, labels)
    trainer = pl.Trainer(
        strategy=ZeroStrategy(stage=2, tensor_parallel_size=arguments.tensor_parallel_size),
        accelerator="cuda" if torch.cuda.device_count() >= arguments.devices else "cpu",
        devices=arguments.devices,
        max_epochs=arguments.epochs,
        logger=False,
        enable_checkpointing=False,
        num_sanity_val_steps=0,
    )
    trainer.fit(module, loader(training, shuffle=True), loader(validation))

    # After `fit` the model is whole again on every rank, so one rank can save it alone.
    if trainer.is_global_zero:
        module.model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)
        scores = trainer.callback_metrics
        print(f"Accuracy {scores['accuracy']:.3f} and F1 {scores['f1']:.3f} after {trainer.global_step} steps.")
        print(f"The model is in {arguments.output}.")


if __name__ == "__main__":
    main()
