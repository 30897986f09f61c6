"""Skip a test where it cannot run."""

import operator
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from lightning_utilities.core.imports import compare_version

from lightning_zero.comm.loopback import has_nccl

if TYPE_CHECKING:
    import pytest

STANDALONE_VARIABLE = "PL_RUN_STANDALONE_TESTS"
PLUGIN = "lightning_zero.testing.plugin"

# pytest evaluates a string condition just before the test runs, with `os` and `config` in scope.
_NOTHING_ISOLATES_THE_TEST = (
    f"os.environ.get({STANDALONE_VARIABLE!r}) != '1' and not config.pluginmanager.has_plugin({PLUGIN!r})"
)


def RunIf(
    *,
    min_gpus: int = 0,
    nccl: bool = False,
    min_torch: str | None = None,
    packages: str | Sequence[str] = (),
    skip_windows: bool = False,
    standalone: bool = False,
) -> "pytest.MarkDecorator":
    """A pytest mark that skips the test unless every requirement is met.

    Args:
        min_gpus: The number of CUDA devices that the test needs.
        nccl: It starts NCCL ranks with ``spawn`` or ``assert_same_as_ddp``, for which one GPU is enough.
        min_torch: The oldest torch that it works with, such as ``"2.14"``.
        packages: The import names of the packages that it needs.
        skip_windows: It cannot run on Windows.
        standalone: It needs a pytest process of its own, since Lightning's launcher re-executes the command line.
            Enable ``lightning_zero.testing.plugin``, or run the test alone with ``PL_RUN_STANDALONE_TESTS=1``.
    """
    import pytest

    skipif: pytest.MarkDecorator = pytest.mark.skipif  # this wider type accepts our extra keywords
    skipif = skipif(min_gpus=min_gpus, nccl=nccl)  # so that a `conftest.py` can select the tests that need a GPU
    if missing := list(_missing_requirements(min_gpus, nccl, min_torch, packages, skip_windows)):
        return skipif(True, reason=f"Requires {', '.join(missing)}", standalone=standalone)
    if standalone:
        reason = (
            f"Requires a process of its own: use `pytest -p {PLUGIN}`, or run it alone with {STANDALONE_VARIABLE}=1"
        )
        return skipif(_NOTHING_ISOLATES_THE_TEST, reason=reason, standalone=True)
    return skipif(False, reason="All requirements are met")


def _missing_requirements(
    min_gpus: int, nccl: bool, min_torch: str | None, packages: str | Sequence[str], skip_windows: bool
) -> Iterator[str]:
    if min_gpus and torch.cuda.device_count() < min_gpus:
        yield f"GPUs>={min_gpus}"
    if nccl and not has_nccl():
        yield "NCCL and a GPU"
    if min_torch and compare_version("torch", operator.lt, min_torch, use_base_version=True):
        yield f"torch>={min_torch}"
    yield from (name for name in ([packages] if isinstance(packages, str) else packages) if not _is_installed(name))
    if skip_windows and sys.platform == "win32":
        yield "a system other than Windows"


def _is_installed(package: str) -> bool:
    try:
        return find_spec(package) is not None
    except ModuleNotFoundError:  # the parent of a dotted name is missing
        return False
