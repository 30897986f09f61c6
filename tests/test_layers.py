"""Imports point down only, and each layer keeps to its own words."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1] / "lightning_zero"

# Top first. A module belongs to the longest of these names that contains it. It may import its own and those in the
# rows below, but not the others in its row.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["testing"],
    ["launch"],
    ["__init__"],
    ["pytorch", "fabric", "_moved"],
    ["strategies"],
    ["api"],
    ["runtime"],
    ["planning"],
    ["activations"],
    ["parallel"],
    ["moe", "algorithms", "checkpoint"],
    ["core.engine", "core.footprint"],
    ["core.optim"],
    ["core.params"],
    ["core.grads"],
    ["core"],
    ["comm"],
    ["comm.sync"],
    ["comm.streams"],
    ["_private_torch"],
    ["compatibility"],
    ["errors", "_version"],
]
ROWS = {name: row for row, names in enumerate(LAYERS) for name in names}
LIGHTNING = {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "torchmetrics"}

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text(encoding="utf-8")
    for path in sorted(ROOT.rglob("*.py"))
}


def is_inside(module, name):
    return f"{module}.".startswith(f"{name}.")


def layer_of(module):
    names = [name for name in ROWS if is_inside(module, name)]
    assert names, f"Give `{module}` its place in LAYERS."
    return max(names, key=len)


def imported_names(module, source):
    """Also those inside functions, and literal arguments of `import_module`."""
    package = f"lightning_zero.{module}".rpartition(".")[0]
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(base, names, level):
                base = resolve_name("." * level + (base or ""), package)
                yield from (f"{base}.{alias.name}" for alias in names)
            case ast.Call(ast.Attribute(attr="import_module") | ast.Name("import_module"), [ast.Constant(name)]):
                yield name


def own_module(name):
    """The module that a dotted name inside the package comes from."""
    parts = name.split(".")[1:]
    stems = (parts[:length] for length in range(len(parts), -1, -1))
    return next(
        found for stem in stems for found in (".".join([*stem, "__init__"]), ".".join(stem)) if found in SOURCES
    )


def may_import(module, target):
    own, other = layer_of(module), layer_of(target)
    return own == other or ROWS[own] < ROWS[other]


def private_uses(source):
    """Dotted names in torch or Lightning that have a private part."""
    nodes = list(ast.walk(ast.parse(source)))
    names = [*imported_names("", source), *(ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))]
    roots = "|".join(["torch", "dist", "nn", "F", "Tensor", "Optimizer", "pl", "trainer", "self._trainer", *LIGHTNING])
    return sorted({name for name in names if re.fullmatch(rf"({roots})(?!\.strategy\.)(\.\w+)*\._[^_][\w.]*", name)})


IMPORTS = {module: set(imported_names(module, source)) for module, source in SOURCES.items()}
OWN_IMPORTS = {
    module: {own_module(name) for name in names if is_inside(name, "lightning_zero")}
    for module, names in IMPORTS.items()
}


def importers_of(packages):
    return {module for module, names in IMPORTS.items() if any(name.split(".")[0] in packages for name in names)}


def test_the_layers_are_those_of_the_package():
    assert set(map(layer_of, SOURCES)) == ROWS.keys()


def test_imports_point_down():
    pairs = [(module, target) for module, targets in OWN_IMPORTS.items() for target in sorted(targets)]
    assert ("core.engine", "comm.context") in pairs
    assert [pair for pair in pairs if not may_import(*pair)] == []


def test_no_imports_form_a_circle():
    assert set(TopologicalSorter(OWN_IMPORTS).static_order()) == SOURCES.keys()


def test_nothing_below_the_strategies_imports_lightning():
    assert max(ROWS[layer_of(module)] for module in importers_of(LIGHTNING)) == ROWS["strategies"]


def test_only_the_commands_import_transformers():
    assert set(map(layer_of, importers_of({"transformers", "peft"}))) == {"cli"}


def test_the_core_gets_its_ranks_from_the_mesh():
    """`placement` is public, and answers for any parameter. The other two only choose the rank that warns."""
    uses_world = re.compile(r"group\.WORLD|get_world_size\(\)|get_rank\(\)")
    found = {module for module, source in SOURCES.items() if is_inside(module, "core") and uses_world.search(source)}
    assert found == {"core.placement", "core.optim.kinds", "core.optim.masters"}


def test_no_test_module_imports_another():
    sources = {path: path.read_text(encoding="utf-8") for path in Path(__file__).parent.rglob("*.py")}
    imports = {path: list(imported_names("", source)) for path, source in sources.items()}
    assert [path for path, names in imports.items() if any(re.match(r"tests\b.*\.test_", n) for n in names)] == []


def test_private_apis_stay_in_private_modules():
    found = {module: private_uses(source) for module, source in SOURCES.items()}
    assert found["_private_torch"]
    found["cli.training"].remove("torch._dynamo")  # imported before a memory measurement, and never used
    assert {module: names for module, names in found.items() if names and "_private_" not in module} == {}


@pytest.mark.parametrize(
    ("module", "source", "is_allowed"),
    [
        ("moe.layer", "from lightning_zero.core import engine", True),
        ("moe.layer", "from . import router", True),
        ("moe.layer", "from ..parallel.tensor.plans import Kind", False),
        ("core.layout", "def late():\n    import lightning_zero.core.params.manager", False),
        ("comm.context", "importlib.import_module('lightning_zero.core')", False),
        ("strategies.zero", "from lightning_zero import shard", False),
    ],
)
def test_every_form_of_import_is_seen(module, source, is_allowed):
    (name,) = imported_names(module, source)
    assert may_import(module, own_module(name)) is is_allowed
