"""A torch or Lightning that lacks one of the private names that we use gets a clear error, and only when it matters."""

import ast
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning import loops
from pytorch_lightning.trainer.connectors import checkpoint_connector, signal_connector
from pytorch_lightning.utilities.exceptions import MisconfigurationException

import lightning_zero
from lightning_zero import Topology, ZeroStrategy, _private_torch, parallelize, shard
from lightning_zero.activations._private_torch import ACTIVATIONS
from lightning_zero.checkpoint._private_dcp import SHARDED_FORMAT
from lightning_zero.compatibility import Feature
from lightning_zero.errors import SetupError
from lightning_zero.moe import MoE
from lightning_zero.moe._private_torch import MOE_LAYER
from lightning_zero.planning._private_torch import TRACING
from lightning_zero.testing import mock_backend
from lightning_zero.testing._private_torch import MOCK_BACKEND
from tests.models import Module, Net, momentum_sgd, quiet_trainer

PRIVATE_MODULES = sorted(Path(lightning_zero.__file__).parent.rglob("_private_*.py"))


def sharded(stage):
    shard(model := Net(), momentum_sgd(model.parameters()), stage)


def fit(**arguments):
    quiet_trainer(ZeroStrategy(**arguments), max_steps=1).fit(Module())


SET_UPS = {
    _private_torch.TRAINING: fit,
    _private_torch.STAGE_3: lambda: sharded(3),
    _private_torch.SPLITTING: lambda: parallelize(Net(), Topology()),
    SHARDED_FORMAT: lambda: fit(checkpoint_format="sharded"),
    MOE_LAYER: lambda: MoE(4, 4, 2),
    ACTIVATIONS: lambda: fit(activation_checkpointing=True),
    TRACING: lambda: quiet_trainer("zero_auto", max_steps=1).fit(Module()),
    MOCK_BACKEND: None,
}


@pytest.mark.parametrize("feature", SET_UPS, ids=lambda feature: feature.title)
def test_each_missing_name_refuses_its_feature_at_set_up(feature, monkeypatch):
    """Most belong to compiled classes, from which nothing can be deleted, so it is the look-up that fails here."""
    resolve = pkgutil.resolve_name
    assert feature.names
    for missing in feature.names:
        monkeypatch.setattr(
            pkgutil, "resolve_name", lambda name, m=missing: resolve("torch:gone" if name == m else name)
        )
        words = re.escape(f"needs `{missing.replace(':', '.')}`, which torch {torch.__version__} does not have")
        with pytest.raises((SetupError, MisconfigurationException), match=words), mock_backend():
            SET_UPS[feature]()


def test_other_features_still_work(monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_address")
    with mock_backend():
        fit(stage=2)
        with pytest.raises(MisconfigurationException, match=r"^Stage 3 needs `torch._C._storage_address`.*Install"):
            fit(stage=3)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (loops._TrainingEpochLoop, "_broadcast_sigterm_tensor"),
        (signal_connector._SignalConnector, "_slurm_sigusr_handler_fn"),
        (checkpoint_connector._CheckpointConnector, "resume_start"),
    ],
)
def test_a_method_of_lightning_that_we_replace_must_exist(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    with mock_backend(), pytest.raises(MisconfigurationException, match=f"{name}`, which pytorch_lightning 2"):
        fit()


def test_an_old_torch_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.7.1+cu126")
    with pytest.raises(MisconfigurationException, match=r"needs torch 2\.8 or newer, and this is 2\.7\.1"):
        quiet_trainer("zero2")


def test_a_name_that_is_missing_on_import_raises_when_it_is_called():
    function = Feature("Juggling").needs("torch:_C._juggle")
    with pytest.raises(SetupError, match=r"Juggling needs `torch\._C\._juggle`"):
        function(3)


IMPORT_WITHOUT_ANY = """
import pkgutil, pytorch_lightning
pkgutil.resolve_name = lambda name: getattr(pkgutil, "gone")
import lightning_zero.cli.main, lightning_zero.testing, lightning_zero.checkpoint._private_dcp
pytorch_lightning.Trainer(strategy="ddp", accelerator="cpu")
"""


@pytest.mark.slow
def test_the_package_imports_without_any_of_them():
    done = subprocess.run([sys.executable, "-c", IMPORT_WITHOUT_ANY], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


# Our own names, and those that we only set or recognize, so that nothing breaks without them.
UNCHECKED = {"_trainer_package", "_values", "_apply", "_ddp_params_and_buffers_to_ignore", "_hparams_name"}
UNCHECKED |= {
    "_opt_called",
    "_wrapped_by_lr_sched",
    "_group_start",
    "_group_end",
    "_constants",
    "_slots",
    "_first_file",
}
UNCHECKED |= {"_iterator"}  # a DataLoader's, which is only set
UNCHECKED |= {"_extra_dispatch_keys"}  # an argument of a function that is checked
UNCHECKED |= {"_is_param"}  # only instances have it, and `tests/core/test_deferred.py` fails if it changes


@pytest.mark.parametrize("path", PRIVATE_MODULES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_private_name_in_use_is_checked(path):
    checked = {part for module in PRIVATE_MODULES for text in checked_texts(module) for part in re.split("[.:]", text)}
    nodes = list(ast.walk(ast.parse(path.read_text())))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    assert {name for name in used if re.fullmatch(r"_[^_]\w*", name)} - checked - UNCHECKED == set()


def checked_texts(path):
    """The strings in statements that hand a name to a `Feature`, and in the tables of Lightning's names."""
    for node in ast.walk(ast.parse(path.read_text())):
        is_simple = isinstance(node, ast.Assign | ast.Expr | ast.Return)
        if is_simple and re.search(r"\.(needs|resolve|attribute)\(|^_\w+_NAMES =", ast.unparse(node)):
            yield from (str(each.value) for each in ast.walk(node) if isinstance(each, ast.Constant))
