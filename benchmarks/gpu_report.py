"""Try every strategy on this machine's GPUs, and report in Markdown. One GPU is enough.

It runs from a checkout, installed or not, and needs no network. Each part takes at most eight minutes, and a failure
does not stop the parts after it. The report goes to stdout and to a file, and progress to stderr.
"""

import argparse
import gc
import logging
import os
import platform
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, TextIO

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import pytorch_lightning as pl
import torch
from compare import LOSS_TOLERANCE, parse_shape
from contenders import contenders

import lightning_zero
from lightning_zero.algorithms.catalog import ALGORITHMS
from lightning_zero.cli import demo
from lightning_zero.cli.command import Parser, exit_on_failure, mebibytes, milliseconds, ratio
from lightning_zero.cli.gpt import Shape
from lightning_zero.cli.measure import describe
from lightning_zero.cli.text import python_reference
from lightning_zero.cli.training import Contender, Costs, Workload, train
from lightning_zero.comm.loopback import has_nccl
from lightning_zero.launch import Ranks

ROOT = Path(__file__).resolve().parents[1]
PART_SECONDS = 440  # which leaves time to end the ranks within eight minutes
GRACE_SECONDS = 25
RUN_SECONDS = 120  # for one training run, so that a hang leaves time for the others
STEPS = 20

# Arguments of the demo. The lossy ones change the result by design.
EXACT = [
    "--strategy zero1",
    "--strategy zero2",
    "--strategy zero3",
    "--strategy zero2 --tensor-parallel-size 2",
    "--strategy zero3 --context-parallel-size 2",
    "--strategy zero3 --shard-size 1",
    "--strategy zero2_offload",
    "--strategy zero3_offload --activation-checkpointing --offload-activations",
    "--strategy zero_auto",
    "--strategy moe_ep",
    "--strategy gradient_allreduce",
]
LOSSY = [
    "--strategy zero2 --compression int8",
    *(f"--strategy {name}" for name in ALGORITHMS if name != "gradient_allreduce"),
]
LOSSY_TOLERANCE = 0.1  # of DDP's last loss
TIMED = ["ddp", "fsdp2", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload", "zero3_activations"]

# The files whose tests take a device, by part.
TESTS = {
    "programs": ["strategies/test_same_as_ddp.py", "strategies/test_stage3.py"],
    "core": [
        "test_api.py",
        "test_devices.py",
        "testing/test_shared_gpu.py",
        "comm/test_quantization.py",
        "core",
        "strategies/test_slow_networks.py",
    ],
    "activations": ["activations", "strategies/test_auto.py"],
    "pretrained": ["pretrained"],
    "checkpoints": ["checkpoint", "strategies/test_checkpoints.py"],
    "experts": [
        "moe/test_layer.py",
        "parallel/expert/test_plain_loop.py",
        "parallel/expert/test_same_as_ddp.py",
        "parallel/expert/test_strategy.py",
    ],
    "tensor": [
        "parallel/tensor/test_plain_loop.py",
        "parallel/tensor/test_trainer.py",
        "parallel/tensor/test_hugging_face.py",
        "parallel/tensor/test_compile.py",
        "parallel/tensor/test_attention.py",
        "parallel/tensor/test_full_tensors.py",
    ],
    "fabric": ["fabric"],
    "context": ["parallel/context"],
    "bagua": ["algorithms", "strategies/test_bagua_training.py"],
}


class Section(NamedTuple):
    passed: bool | None  # None if this machine cannot run the part
    text: str


@dataclass(frozen=True)
class Setting:
    """What a part needs to know."""

    device_type: str
    shape: Shape
    deadline: float

    def ranks(self, world_size: int) -> Ranks:
        return Ranks(world_size, "nccl" if self.device_type == "cuda" else "gloo")


class Run(NamedTuple):
    losses: list[float]
    costs: Costs
    weights: dict[str, torch.Tensor]
    bytes_outside_allocator: int | None


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    failed = []
    with exit_on_failure(), arguments.output:
        write = partial(write_to, [sys.stdout, arguments.output])
        write(f"# GPU report\n\n{describe_machine(arguments.device_type)}")
        for name in arguments.parts:
            print(f"Running the part `{name}`...", file=sys.stderr, flush=True)
            start = time.monotonic()
            passed, text = PARTS[name](Setting(arguments.device_type, arguments.shape, start + PART_SECONDS))
            verdict = {True: "passed", False: "FAILED", None: "skipped"}[passed]
            write(f"## {name}: {verdict} in {time.monotonic() - start:.0f} s\n\n{text}")
            failed += [name] * (passed is False)
        write(f"## Result\n\nThese parts FAILED: {', '.join(failed)}." if failed else "## Result\n\nNo part failed.")
    sys.exit(bool(failed))


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--output", default="gpu-report.md", metavar="FILE", help="(default: %(default)s)")
    parser.add_argument(
        "--shape", type=parse_shape, default="1024,12,1024", help="the timed WIDTH,LAYERS,TOKENS (default: %(default)s)"
    )
    parser.add_argument(
        "--cpu", dest="device_type", action="store_const", const="cpu", default="cuda", help="rehearse on CPU ranks"
    )
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"unknown part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if arguments.device_type == "cuda" and not has_nccl():
        found = f"torch {torch.__version__} has no NCCL" if torch.cuda.device_count() else "found no GPU"
        parser.error(
            f"{found}, so nothing was run. `--cpu` rehearses the report on CPU ranks, and `make test` needs none"
        )
    try:
        arguments.output = open(arguments.output, "w", encoding="utf-8")  # noqa: SIM115  (`main` closes it)
    except OSError as error:
        parser.error(f"cannot write {arguments.output!r}: {error.strerror}")
    return arguments


def describe_machine(device_type: str) -> str:
    lines = [f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"]
    lines += [f"{package.__name__} {package.__version__}" for package in (lightning_zero, torch, pl)]
    if device_type == "cpu":
        lines.append("**A rehearsal on CPU ranks over gloo. It says nothing about GPUs.**")
    else:
        lines.append(f"CUDA {torch.version.cuda}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
        gpus = (torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count()))
        lines += [f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in gpus]
    return "\n".join(f"- {line}" for line in lines)


# Training runs


class Runner:
    """Trains one contender after another, and keeps the errors of those that fail."""

    def __init__(self, setting: Setting, keeps_weights: bool) -> None:
        self._setting = setting
        self._keeps_weights = keeps_weights
        self.errors: list[str] = []

    def run(self, ranks: Ranks, name: str, workload: Workload, contender: Contender) -> Run | None:
        """Each step's loss is the mean over the ranks, and the time and memory are those of the slowest."""
        print(f"  {name}", file=sys.stderr, flush=True)
        if (seconds := min(RUN_SECONDS, self._setting.deadline - time.monotonic())) <= 0:
            self.errors.append(f"`{name}` did not run: the part's time was up.")
            return None
        try:
            runs = ranks.run(train_on_rank, (workload, contender, self._keeps_weights), seconds)
        except (RuntimeError, TimeoutError) as error:
            self.errors.append(f"`{name}`:\n\n{fenced(str(error))}")
            return None
        losses = [statistics.fmean(step) for step in zip(*(run.losses for run in runs), strict=True)]
        return max(runs, key=lambda run: run.costs.step_seconds)._replace(losses=losses, weights=runs[0].weights)


def train_on_rank(workload: Workload, contender: Contender, keep_weights: bool) -> Run:
    on_gpu = workload.device_type == "cuda"
    if on_gpu:  # an earlier run's model must not count
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
    losses: list[float] = []
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    result = train(workload, contender, losses.append, keep_weights=keep_weights)
    if not on_gpu:
        return Run(losses, result.costs, result.weights, None)
    free, total = torch.cuda.mem_get_info()
    return Run(losses, result.costs, result.weights, total - free - torch.cuda.memory_reserved())


def has_losses_of(run: Run, reference: Run) -> bool:
    return all(abs(ours - theirs) <= LOSS_TOLERANCE for ours, theirs in zip(run.losses, reference.losses, strict=True))


def train_every_strategy(setting: Setting) -> Section:
    demo.configure(parser := argparse.ArgumentParser())
    runner, rows = Runner(setting, keeps_weights=True), []
    references: dict[type[Shape], Run | None] = {}
    with setting.ranks(2) as ranks:
        for line in [*EXACT, *LOSSY]:
            arguments, name = parser.parse_args(line.split()), line.removeprefix("--strategy ")
            shape = demo.shape_for(arguments.strategy)
            workload = Workload(python_reference(), shape, STEPS, 2, setting.device_type)
            ddp, ours = demo.contenders(arguments, shape)
            if type(shape) not in references:
                title = "ddp, with experts" if arguments.strategy == "moe_ep" else "ddp"
                reference = references[type(shape)] = runner.run(ranks, title, workload, ddp)
                rows.append(training_row(title, reference, reference, True, workload))
            run = runner.run(ranks, name, workload, ours)
            rows.append(training_row(name, run, references[type(shape)], line in EXACT, workload))
    header = ["", "first loss", "last loss", "largest weight difference", "peak memory", "result"]
    method = (
        f"{describe(Workload(b'', demo.SHAPE, STEPS, 2, setting.device_type))}\nAn exact strategy must have DDP's loss "
        f"within {LOSS_TOLERANCE} in every step. A lossy one must end within {LOSSY_TOLERANCE:.0%} of it."
    )
    passed = all(row[-1] in ("exact", "lossy") for row in rows)
    return Section(passed, "\n\n".join([method, table(header, rows), *runner.errors]))


def training_row(name: str, run: Run | None, reference: Run | None, is_exact: bool, workload: Workload) -> list[str]:
    if run is None:
        return [name, "", "", "", "", "FAILED"]
    losses = [f"{run.losses[0]:.4f}", f"{run.losses[-1]:.4f}"]
    memory = mebibytes(run.costs.peak_bytes if workload.device_type == "cuda" else None)  # a process's peak never falls
    if reference is None:
        return [name, *losses, "", memory, "no DDP to compare with"]
    difference = torch.stack([(run.weights[key] - weight).abs().max() for key, weight in reference.weights.items()])
    if is_exact:
        result = "exact" if has_losses_of(run, reference) else "WRONG"
    else:
        result = "lossy" if abs(run.losses[-1] / reference.losses[-1] - 1) <= LOSSY_TOLERANCE else "WRONG"
    return [name, *losses, f"{difference.max():.2g}", memory, result]


def measure_costs(world_size: int, setting: Setting) -> Section:
    workload = Workload(python_reference(), setting.shape, STEPS, world_size, setting.device_type)
    runner, runs = Runner(setting, keeps_weights=False), {}
    for name in TIMED:
        with setting.ranks(world_size) as ranks:  # fresh ones, since communicators and workspaces would stay
            runs[name] = runner.run(ranks, name, workload, (contenders(world_size) | memory_savers())[name])
    rows = [[name, *cost_cells(run, runs["ddp"])] for name, run in runs.items()]
    header = ["", "step time", "/ ddp", "peak memory", "/ ddp", "outside torch's allocator", "loss"]
    method = (
        f"{describe(workload)}\nThe time is the median step. Peak memory is what tensors take. The memory outside "
        "torch's allocator is the CUDA context, NCCL's communicators, and any other program on that GPU."
    )
    passed = all(row[-1] == "DDP's" for row in rows)
    return Section(passed, "\n\n".join([method, table(header, rows), *runner.errors]))


def memory_savers() -> dict[str, Contender]:
    """These have an effect only on a GPU."""
    activations = lightning_zero.ZeroStrategy(3, activation_checkpointing=True, offload_activations=True)
    return {name: Contender(name) for name in ("zero2_offload", "zero3_offload")} | {
        "zero3_activations": Contender(activations)
    }


def cost_cells(run: Run | None, ddp: Run | None) -> list[str]:
    if run is None:
        return ["", "", "", "", "", "FAILED"]
    seconds, peak, _ = run.costs
    return [
        milliseconds(seconds),
        ratio(seconds, ddp and ddp.costs.step_seconds),
        mebibytes(peak),
        ratio(peak, ddp and ddp.costs.peak_bytes),
        mebibytes(run.bytes_outside_allocator),
        "no DDP to compare with" if ddp is None else "DDP's" if has_losses_of(run, ddp) else "WRONG",
    ]


def measure_all_gpus(setting: Setting) -> Section:
    world_size = torch.cuda.device_count() if setting.device_type == "cuda" else 2
    if world_size < 2:
        return Section(None, "It needs a GPU for each of two or more ranks. Ranks that share one take turns on it.")
    return measure_costs(world_size, setting)


# Tests


def run_tests(part: str, setting: Setting) -> Section:
    if missing := [name for name in ("pytest", "cloudpickle") if find_spec(name) is None]:
        return Section(False, f"The tests need `pip install {' '.join(missing)}`.")
    seconds = setting.deadline - time.monotonic()
    options = ["--quiet", "--tb=short", "--show-capture=stderr", "--disable-warnings", "-ra", "-p", "no:cacheprovider"]
    options += [f"--device={setting.device_type}", f"--time-limit={seconds - GRACE_SECONDS}"]
    command = [sys.executable, "-m", "pytest", *(str(ROOT / "tests" / path) for path in TESTS[part]), *options]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    run = partial(subprocess.run, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        done = run(command, timeout=seconds + GRACE_SECONDS)
    except subprocess.TimeoutExpired as error:  # pytest itself hangs. Its ranks end with it.
        return Section(False, fenced(f"{(error.stdout or b'').decode(errors='replace')}\npytest did not end in time."))
    return Section(done.returncode == 0, fenced(done.stdout.decode(errors="replace")))


# Markdown


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def fenced(text: str) -> str:
    return f"````text\n{text.strip()}\n````"


def write_to(files: list[TextIO], text: str) -> None:
    for file in files:
        print(text, end="\n\n", file=file, flush=True)


# The most telling first.
PARTS: dict[str, Callable[[Setting], Section]] = {
    "training": train_every_strategy,
    "programs": partial(run_tests, "programs"),
    "one-rank": partial(measure_costs, 1),
    "all-gpus": measure_all_gpus,
    **{part: partial(run_tests, part) for part in TESTS},
}

if __name__ == "__main__":
    main()
