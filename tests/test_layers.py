"""Imports point down only."""

import ast
from pathlib import Path

import pytest

import lightning_zero

PACKAGE = Path(lightning_zero.__file__).parent
LIGHTNING = ("pytorch_lightning", "lightning.", "lightning_fabric")
ABOVE_CORE = ("lightning_zero.api", "lightning_zero.strategies", "lightning_zero.cli", "lightning_zero.testing")
FORBIDDEN = {
    "comm": (*LIGHTNING, *ABOVE_CORE, "lightning_zero.core", "transformers"),
    "core": (*LIGHTNING, *ABOVE_CORE, "transformers"),
    "algorithms": (*LIGHTNING, *ABOVE_CORE, "transformers"),
    "checkpoint": (*LIGHTNING, *ABOVE_CORE, "transformers"),
    "strategies": ("lightning_zero.cli", "lightning_zero.testing", "transformers"),
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", FORBIDDEN)
def test_imports_point_down(layer):
    imports = [(path.name, name) for path in (PACKAGE / layer).rglob("*.py") for name in imports_of(path)]
    assert imports
    assert [(file, name) for file, name in imports if name.startswith(FORBIDDEN[layer])] == []
