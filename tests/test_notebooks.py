import re
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "first_five_minutes.ipynb"


def execute(notebook, folder):
    # With no kernels to look up, Jupyter falls back on the one of the running interpreter.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(notebook, km=manager, timeout=300, resources={"metadata": {"path": folder}})
    client.execute(cleanup_kc=True)
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def test_first_five_minutes_shows_the_same_weights_in_less_memory(tmp_path):
    outputs = execute(nbformat.read(NOTEBOOK, as_version=4), tmp_path)
    printed = "".join(output.get("text", "") for output in outputs)
    assert float(re.search(r"largest weight difference: (\S+)", printed)[1]) < 1e-4
    assert float(re.search(r"peak memory: (\S+)", printed)[1]) < 1
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert list(tmp_path.iterdir()) == []
