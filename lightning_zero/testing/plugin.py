"""A pytest plugin that runs each ``RunIf(standalone=True)`` test in a pytest process of its own.

Enable it in the top ``conftest.py``: ``pytest_plugins = ["lightning_zero.testing.plugin"]``.
"""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from lightning_zero.testing._run_if import PLUGIN, STANDALONE_VARIABLE

__all__: list[str] = []

# Lightning's launcher ignores a rank that fails after its last collective, so each rank leaves its outcome in a file.
_OUTCOME_FOLDER_VARIABLE = "LIGHTNING_ZERO_OUTCOME_FOLDER"
_OUTCOME_FILE = pytest.StashKey[Path]()
_PASSED = "passed"
_SKIPPED = "skipped: "
_FAILED = "failed"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    standalone = [item for item in items if _is_standalone(item)]
    if os.environ.get(STANDALONE_VARIABLE) == "1":
        config.hook.pytest_deselected(items=[item for item in items if not _is_standalone(item)])
        items[:] = standalone
        if len(items) == 1:
            _expect_outcome(items[0])
            return
    for item in standalone:
        item.runtest = functools.partial(_run_alone, item)  # type: ignore[method-assign]


def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    if (outcome_file := item.stash.get(_OUTCOME_FILE, None)) is None:
        return
    if call.excinfo is not None:
        trace = call.excinfo.getrepr(style="short")  # saved because Lightning may kill rank 0 before it prints
        is_skip = call.excinfo.errisinstance(pytest.skip.Exception)
        outcome_file.write_text(f"{_SKIPPED}{call.excinfo.value}" if is_skip else f"{_FAILED}\n{trace}")
    elif call.when == "call":
        outcome_file.write_text(_PASSED)


def _is_standalone(item: pytest.Item) -> bool:
    return any(mark.kwargs.get("standalone") for mark in item.iter_markers("skipif"))


def _expect_outcome(item: pytest.Item) -> None:
    if folder := os.environ.get(_OUTCOME_FOLDER_VARIABLE):
        item.stash[_OUTCOME_FILE] = Path(folder, str(os.getpid()))
        item.stash[_OUTCOME_FILE].write_text(_FAILED)  # a rank that crashes never overwrites this


def _run_alone(item: pytest.Item) -> None:
    with tempfile.TemporaryDirectory(prefix="lightning-zero-") as folder:
        environment = {**os.environ, STANDALONE_VARIABLE: "1", _OUTCOME_FOLDER_VARIABLE: folder}
        exit_code, output = _run_to_end(_command(item), environment, item.config.invocation_params.dir)
        outcomes = [file.read_text() for file in Path(folder).iterdir()]
    failures = [outcome.removeprefix(_FAILED) for outcome in outcomes if outcome.startswith(_FAILED)]
    if exit_code != 0 or not outcomes or failures:
        pytest.fail("\n".join(["The standalone test failed on at least one rank:", *failures, output]), pytrace=False)
    print(output)
    for outcome in outcomes:
        if outcome.startswith(_SKIPPED):
            pytest.skip(outcome.removeprefix(_SKIPPED))


def _command(item: pytest.Item) -> list[str]:
    test = f"{item.path}::{item.nodeid.partition('::')[2]}"
    configuration = [] if item.config.inipath is None else ["-c", str(item.config.inipath)]
    # `--runxfail` makes the ranks ignore an `xfail` mark. This process applies it to their combined outcome.
    options = ["-q", "--runxfail", "-p", PLUGIN, f"--rootdir={item.config.rootpath}", *configuration]
    return [sys.executable, "-m", "pytest", *options, test]


def _run_to_end(command: list[str], environment: dict[str, str], folder: Path) -> tuple[int, str]:
    """Return when every rank has closed its output. On an interruption, such as a timeout, kill them all."""
    with subprocess.Popen(
        command,
        env=environment,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate()
        except BaseException:
            _kill_with_children(process)
            raise
    return process.returncode, output


def _kill_with_children(process: subprocess.Popen[str]) -> None:
    if sys.platform == "win32":
        process.kill()
    else:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
