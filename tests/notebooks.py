"""Runs a notebook in a kernel of its own."""

from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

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
