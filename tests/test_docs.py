"""The manual's code runs, its links lead somewhere, and it quotes real names and messages."""

import ast
import contextlib
import importlib
import re
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint

import lightning_zero
from lightning_zero.moe import MoE
from lightning_zero.testing import BoringModel, spawn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STARTS_ITS_OWN_RANKS = ROOT / "docs" / "testing.md"


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


class Model(BoringModel):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Sequential(MoE(32, 8, num_experts=2), self.layer)

    def generate(self, prompt):
        return self(prompt)


class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return BoringModel().train_dataloader()

    def val_dataloader(self):
        return []


def two_cpus(**arguments):
    return pl.Trainer(**arguments | {"accelerator": "cpu", "devices": 2, "num_nodes": 1, "max_steps": 2})


def readers_names():
    """What a short block takes for granted."""
    own = {"model": Model(), "prompt": torch.ones(1, 32), "rank": dist.get_rank(), "blocks": Model().layer}
    return {**vars(lightning_zero), **own, "torch": torch, "Trainer": two_cpus, "ModelCheckpoint": ModelCheckpoint}


def run_blocks(blocks, folder):
    with contextlib.chdir(folder), mock.patch.object(dist, "init_process_group"):
        for name, block in blocks:
            exec(compile(block, name, "exec"), readers_names() | {"__name__": __name__})
    return len(blocks)


def test_code_runs_on_two_ranks(tmp_path):
    blocks = [(page.name, block) for page in PAGES if page != STARTS_ITS_OWN_RANKS for block in blocks_of(page)]
    assert min(spawn(run_blocks, args=(blocks, tmp_path))) >= 15


@pytest.mark.parametrize("block", blocks_of(STARTS_ITS_OWN_RANKS), ids=lambda block: block.splitlines()[-1].strip())
def test_the_manuals_own_tests_pass(block):
    names = {"__name__": "manual", "MyModel": Model, "MyData": Data}
    exec(block, names)
    tests = [function for name, function in names.items() if name.startswith("test_")]
    assert tests or "pytest_plugins" in names
    for test in tests:
        test()


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "examples" / "README.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page_and_make_has_every_target():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
    named = {name for page in PAGES for name in re.findall(r"(?:`|^)make ([a-z-]+)", page.read_text(), re.MULTILINE)}
    assert named - set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)) == set()


@pytest.mark.parametrize("module", ["", ".pytorch", ".fabric", ".moe", ".algorithms", ".testing"])
def test_the_api_page_has_every_public_name(module):
    section = (ROOT / "docs" / "api.md").read_text().split(f"## `lightning_zero{module}`")[1].split("\n## ")[0]
    public = set(importlib.import_module(f"lightning_zero{module}").__all__) - {"moe"}
    assert public - set(re.findall(r"`(\w+)`", section)) == set()


def test_the_errors_page_quotes_real_messages():
    trees = (ast.parse(path.read_text()) for path in Path(lightning_zero.__file__).parent.rglob("*.py"))
    texts = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    quotes = re.findall(r'^\| "(.*?)" \|', (ROOT / "docs" / "errors.md").read_text(), re.MULTILINE)
    assert len(quotes) > 20
    assert [quote for quote in quotes if not any(quote in str(text) for text in texts)] == []
