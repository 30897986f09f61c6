"""Run the tests that need GPUs, and the benchmark. The report goes to stdout, and progress to stderr."""

import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from lightning_zero.cli.command import Parser

ROOT = Path(__file__).parents[1]
TESTS = ("-m", "pytest", "--only-gpu-tests", "--quiet", "--tb=short", "-ra")
BENCHMARK = ("benchmarks/compare.py",)


def describe_machine() -> str:
    lines = [f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"]
    lines += [f"{name} {version(name)}" for name in ("lightning_zero", "torch", "pytorch-lightning")]
    if torch.cuda.is_available():
        lines.append(f"CUDA {torch.version.cuda}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
    gpus = (torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count()))
    return "\n".join([*lines, *(f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in gpus)])


def report(title: str, *arguments: str) -> bool:
    print(f"{title}...", file=sys.stderr, flush=True)
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, stdout=subprocess.PIPE, text=True)
    verdict = "passed" if done.returncode == 0 else f"FAILED with exit code {done.returncode}"
    print(f"## {title}: {verdict}\n\n```\n{done.stdout.strip()}\n```\n", flush=True)
    return done.returncode == 0


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--shape", default="1024,12,1024", help="the benchmark's WIDTH,LAYERS,TOKENS (%(default)s)")
    shape, gpus = parser.parse_args().shape, torch.cuda.device_count()
    if gpus < 2:
        parser.error(f"this needs two CUDA GPUs, and torch sees {gpus}. `make test` and `make benchmark` need none")
    print(f"# GPU report\n\n```\n{describe_machine()}\n```\n", flush=True)
    passed = [
        report("Tests", *TESTS),
        report("Benchmark", *BENCHMARK, "--world", str(gpus), "--shape", shape),
    ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
