"""Fine-tune a Hugging Face language model that is too large for one device, in full or with LoRA or QLoRA.

The weights go from their file straight into the shards of ZeRO stage 3. If the model still does not fit, add the
options below: each saves more of the device's memory, and costs some time.
"""

import argparse
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, PreTrainedTokenizerBase

from lightning_zero import ZeroStrategy, full_state_dict

LEARNING_RATES = {"lora": 2e-4, "qlora": 2e-4, "full": 2e-5}
LORA_RANK = 8


class FineTuner(pl.LightningModule):
    def __init__(self, model_name: str, method: str, dtype: str) -> None:
        super().__init__()
        self.model_name = model_name
        self.method = method
        self.model_dtype = dtype
        self.model: Any = None

    def configure_model(self) -> None:
        """Load the model here, not in `__init__`: a cast to another dtype then waits until the weights are sharded."""
        if self.model is not None:
            return
        options: dict[str, Any] = {"dtype": self.model_dtype}
        if self.method == "qlora":
            options["device_map"] = "cpu"  # by default, each rank would put the whole quantized model on a GPU
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=torch.bfloat16 if self.trainer.strategy.root_device.type == "cuda" else None,
            )
        model = AutoModelForCausalLM.from_pretrained(self.model_name, **options)
        if self.method != "full":
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=LORA_RANK, target_modules="all-linear"))
        self.model = model.train()  # `from_pretrained` returns the model in eval mode, and Lightning would leave it so

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss

    def training_step(self, tokens: Tensor) -> Tensor:
        loss = self(tokens)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, tokens: Tensor) -> None:
        self.log("validation_loss", self(tokens), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trainable, lr=LEARNING_RATES[self.method])

    def save_pretrained(self, folder: Path) -> None:
        """Every rank must call it, since each has a shard. Only rank 0 holds the result, and writes it."""
        if self.method == "full":
            weights = full_state_dict(self.model, rank_zero_only=True)
        else:
            weights = {name: p.detach().cpu().clone() for name, p in self.model.named_parameters() if p.requires_grad}
        if self.trainer.is_global_zero:
            self.model.save_pretrained(folder, state_dict=weights)


def read_blocks(path: Path, tokenizer: PreTrainedTokenizerBase, length: int) -> tuple[Tensor, Tensor]:
    """Cut the text into blocks of tokens, and hold the last tenth out for validation."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SystemExit(f"{path} is not UTF-8 text; save it as UTF-8") from None
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 2 * length:
        raise SystemExit(f"{path} is too short: it has {len(tokens)} tokens, and {2 * length} are needed")
    blocks = tokens.unfold(0, length, length)
    held_out = max(1, len(blocks) // 10)
    return blocks[:-held_out], blocks[-held_out:]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--method", choices=LEARNING_RATES, default="lora")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], help="default: the file's; float32 on CPUs")
    parser.add_argument("--output", type=Path, default=Path("finetuned-large"), help="gets the model or the adapter")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=128, help="in a sequence")
    parser.add_argument("--devices", type=int, default=2, help="GPUs if there are that many, otherwise CPU processes")
    saving = parser.add_argument_group("options that save memory")
    place = {
        "nargs": "?",
        "const": "cpu",
        "metavar": "FOLDER",
        "help": "to the host's memory, or to a folder on a disk",
    }
    saving.add_argument("--offload-optimizer", **place)
    saving.add_argument("--offload-parameters", **place)
    saving.add_argument("--activation-checkpointing", action="store_true", help="recompute each block")
    saving.add_argument("--offload-activations", action="store_true", help="keep activations in the host's memory")
    saving.add_argument("--chunked-loss", action="store_true", help="never hold all logits")
    saving.add_argument("--context-parallel-size", type=int, default=1, metavar="N", help="ranks that share a sequence")
    arguments = parser.parse_args()
    if not arguments.text.is_file():
        parser.error(f"{arguments.text} is not a file")
    if min(arguments.steps, arguments.devices) < 1 or arguments.tokens < 2:
        parser.error("--steps and --devices must be 1 or more, and --tokens 2 or more")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    pl.seed_everything(0, verbose=False)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    training, validation = read_blocks(arguments.text, tokenizer, arguments.tokens)
    has_gpus = torch.cuda.device_count() >= arguments.devices

    module = FineTuner(arguments.model, arguments.method, arguments.dtype or ("auto" if has_gpus else "float32"))
    strategy = ZeroStrategy(
        stage=3,
        gather_after_run=False,  # no rank has room for the whole model
        master_weights=True,  # weights in 16 bits would round small updates away
        offload_optimizer=arguments.offload_optimizer,
        offload_parameters=arguments.offload_parameters,
        activation_checkpointing=arguments.activation_checkpointing,
        offload_activations=arguments.offload_activations,
        chunked_loss=arguments.chunked_loss,
        context_parallel_size=arguments.context_parallel_size,
    )
    trainer = pl.Trainer(
        strategy=strategy,
        accelerator="cuda" if has_gpus else "cpu",
        devices=arguments.devices,
        max_steps=arguments.steps,
        limit_val_batches=4,
        logger=False,
        enable_checkpointing=False,
    )
    [before] = trainer.validate(module, DataLoader(validation), verbose=False)
    trainer.fit(module, DataLoader(training, shuffle=True))
    [after] = trainer.validate(module, DataLoader(validation), verbose=False)

    module.save_pretrained(arguments.output)
    if trainer.is_global_zero:
        tokenizer.save_pretrained(arguments.output)
        print(f"The validation loss went from {before['validation_loss']:.4f} to {after['validation_loss']:.4f}.")
        print(f"The {'model' if arguments.method == 'full' else 'adapter'} is in {arguments.output}.")


if __name__ == "__main__":
    main()
