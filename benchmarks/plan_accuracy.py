"""Compare the peaks that `plan` predicts with those of real runs in a Trainer, on CPU ranks.

A real peak is the most that torch's allocator has handed out on any rank during three steps, as its profiler
records it. It needs Linux. Exits with code 1 if a prediction is more than 10% off.
"""

import argparse
import contextlib
import ctypes
import gc
import io
import json
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function

import lightning_zero
from lightning_zero.cli import main as cli
from lightning_zero.cli.command import Parser, exit_on_failure, format_table, positive_int
from lightning_zero.core.footprint import format_bytes
from lightning_zero.launch import launch

TOLERANCE = 0.1
STEPS = 3
VOCABULARY = 4096
DECODER = {"vocab_size": VOCABULARY, "hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4}


def gpt() -> nn.Module:
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=256, n_layer=8, n_head=4, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def llama() -> nn.Module:
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**DECODER, intermediate_size=896, num_hidden_layers=8)
    )


def mixtral() -> nn.Module:
    config = transformers.MixtralConfig(**DECODER, intermediate_size=384, num_hidden_layers=4)
    return transformers.MixtralForCausalLM(config)


def vit() -> nn.Module:
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 4}
    return transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=128, num_labels=100))


MODELS = {each.__name__: each for each in (gpt, llama, mixtral, vit)}
LAYOUTS = [f"zero{stage}{option}" for option in ("", " + checkpointing") for stage in (1, 2, 3)]


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    samples: int
    tokens: int
    ranks: int = 2
    precision: str = "32-true"
    accumulate: int = 1
    options: Sequence[str] = ()  # more of `plan`'s

    def plan(self) -> dict[str, Any]:
        arguments = (
            f"plan {self.build.__module__}:{self.build.__name__} --accelerator cpu --json --devices {self.ranks}"
        )
        arguments += f" --micro-batch {self.samples} --sequence-length {self.tokens}"
        arguments += f" --precision {self.precision} --accumulate {self.accumulate}"
        with contextlib.redirect_stdout(io.StringIO()) as output:
            cli.main([*arguments.split(), *self.options])
        return json.loads(output.getvalue())["layouts"]


class Module(pl.LightningModule):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.model = case.build()
        self.case = case

    def train_dataloader(self) -> Iterator[dict[str, torch.Tensor]]:
        config, samples = self.model.config, self.case.samples
        generator = torch.Generator().manual_seed(self.trainer.distributed_sampler_kwargs["rank"])
        while True:
            if self.model.main_input_name == "pixel_values":
                images = torch.randn(samples, 3, config.image_size, config.image_size, generator=generator)
                yield {"pixel_values": images, "labels": torch.randint(config.num_labels, (samples,))}
            else:
                tokens = torch.randint(config.vocab_size, (samples, self.case.tokens), generator=generator)
                yield {"input_ids": tokens, "labels": tokens}

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


class Marks(pl.Callback):
    def on_train_start(self, *_: Any) -> None:
        with record_function("training starts"):
            pass

    def on_train_end(self, *_: Any) -> None:
        with record_function("training ends"):
            pass


def peak_of(fit: Callable[[pl.Callback], object]) -> int:
    """Return the peak bytes of tensors while `fit` trains. It must build the model, and give a Trainer the callback."""
    # Without this flag the allocator's total misses what the threads for communication allocate and free.
    counts_all_threads = ctypes.c_bool.in_dll(ctypes.CDLL("libc10.so"), "FLAGS_caffe2_report_cpu_memory_usage")
    gc.collect()
    counts_all_threads.value = True
    try:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            torch.empty(1)  # its event has the total at the start
            fit(Marks())
            gc.collect()
    finally:
        counts_all_threads.value = False
    events = list(profiler.profiler.kineto_results.experimental_event_tree())
    for event in events:
        events += event.children
    start, end = (
        event.start_time_ns for name in ("starts", "ends") for event in events if event.name == f"training {name}"
    )
    totals = sorted(
        (each.start_time_ns, each.extra_fields.total_allocated) for each in events if each.name == "[memory]"
    )
    return max(total for time, total in totals if start <= time <= end) - totals[0][1]


def fit(case: Case, strategy: str, marks: pl.Callback) -> None:
    torch.manual_seed(0)
    pl.Trainer(
        strategy=eval(strategy, vars(lightning_zero)),  # the line of code that `plan` prints
        accelerator="cpu",
        devices=case.ranks,
        precision=case.precision,
        accumulate_grad_batches=case.accumulate,
        max_steps=STEPS,
        callbacks=[marks],
        **dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False),
    ).fit(Module(case))


def real_peaks(case: Case, strategies: Sequence[str], *_: object) -> list[int]:
    """Run on every rank."""
    with warnings.catch_warnings(action="ignore"):
        peaks = torch.tensor([peak_of(partial(fit, case, strategy)) for strategy in strategies])
    dist.all_reduce(peaks, dist.ReduceOp.MAX)
    return peaks.tolist()


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    rows = [["model", "layout", "predicted", "real", "predicted / real"]]
    ratios = []
    for name in arguments.models:
        sizes = arguments.samples, arguments.tokens, arguments.ranks
        case = Case(MODELS[name], *sizes, arguments.precision, arguments.accumulate, arguments.options.split())
        planned = case.plan()
        layouts = [layout for layout in arguments.layouts if layout in planned]
        with exit_on_failure():
            job = partial(real_peaks, case, [planned[layout]["strategy"] for layout in layouts])
            peaks = launch(job, case.ranks, lambda *_: None)[0]
        for layout, real in zip(layouts, peaks, strict=True):
            predicted = planned[layout]["peak"]
            ratios.append(predicted / real)
            rows.append([name, layout, format_bytes(predicted), format_bytes(real), f"{ratios[-1]:.3f}"])
    print(format_table(rows))
    if any(abs(ratio - 1) > TOLERANCE for ratio in ratios):
        sys.exit(f"A prediction is more than {TOLERANCE:.0%} off.")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--layouts", nargs="+", default=LAYOUTS, help="names in `plan`'s table")
    parser.add_argument("--samples", type=positive_int, default=2)
    parser.add_argument("--tokens", type=positive_int, default=128)
    parser.add_argument("--ranks", type=positive_int, default=2)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--accumulate", type=positive_int, default=1)
    parser.add_argument("--options", default="", help='more of `plan`\'s, as in --options="--tensor-parallel-size 2"')
    return parser.parse_args(argv)


if __name__ == "__main__":
    # Import the job under this module's name. cloudpickle would copy a function of `__main__` to the ranks.
    import plan_accuracy

    plan_accuracy.main()
