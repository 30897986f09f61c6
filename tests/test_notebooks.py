import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

pytestmark = pytest.mark.slow

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def execute(notebook, folder):
    # With no kernels to look up, Jupyter falls back on the one of the running interpreter.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(notebook, km=manager, timeout=300, resources={"metadata": {"path": folder}})
    client.execute(cleanup_kc=True)
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def run(name, folder):
    """What a notebook prints. It must also draw a plot, and leave no file behind."""
    outputs = execute(nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4), folder)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert list(folder.iterdir()) == []
    return "".join(output.get("text", "") for output in outputs)


def test_first_five_minutes_shows_the_same_weights_in_less_memory(tmp_path):
    rows = re.findall(
        r"(zero\d): largest weight difference (\S+), peak memory (\S+)", run("first_five_minutes", tmp_path)
    )
    assert [name for name, difference, memory in rows if float(difference) < 1e-4 and float(memory) < 1] == [
        "zero2",
        "zero3",
    ]


def test_choosing_a_strategy_measures_what_it_planned(tmp_path):
    assert "planned: 4000000\nmeasured: 4000000" in run("choosing_a_strategy", tmp_path)


def test_your_own_strategy_is_right_and_a_wrong_one_is_caught(tmp_path):
    assert re.search(r"mine: the same as DDP\nelementwise: .*differ", run("your_own_strategy", tmp_path))
