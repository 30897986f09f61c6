"""Compiled blocks at stage 3: they share one graph, which is never compiled again and keeps no full weight."""

import copy

import pytest
import torch

from lightning_zero.core.params.wrap_policy import find_units, merge_units
from lightning_zero.testing import RunIf
from tests.parallel.tensor.compiling import (
    Backend,
    assert_compiled_trains_like_one_process,
    assert_keeps_no_weight,
    llama,
    long_loss,
    under_autocast,
)
from tests.parallel.tensor.models import build
from tests.ranks import on_ranks


def assert_one_graph(model, loss=long_loss, tolerance=1e-5, **options):
    backend = Backend()
    model = assert_compiled_trains_like_one_process(model, 3, 1, backend, loss, tolerance, **options)
    assert_keeps_no_weight(model, loss)
    assert backend.graphs == 1
    torch.compiler.reset()


def merged_blocks():
    model = build("net")
    model.blocks.extend(copy.deepcopy(model.blocks[0]) for _ in range(15))
    with torch.no_grad():
        for parameter in model.blocks.parameters():
            parameter.mul_(0.3)  # or rounding errors grow from block to block
    units = merge_units(model, find_units(model), 2**20)
    assert units.unit_of(model.blocks[0].up.weight) == units.unit_of(model.blocks[1].up.weight)
    assert_one_graph(model)


def llama_and_autocast():
    assert_one_graph(llama(), in_place=False)
    assert_one_graph(llama(), under_autocast, 1e-2)


def casts_of_weights():
    assert_one_graph(build("net"), under_autocast, 5e-3)


def test_blocks_that_share_a_unit(device):
    on_ranks(merged_blocks, device=device)


@pytest.mark.slow
@RunIf(packages=["transformers"])
def test_llama(device):
    on_ranks(llama_and_autocast, device=device)


@pytest.mark.slow
def test_no_cast_of_a_weight_is_kept_under_autocast(device):
    on_ranks(casts_of_weights, device=device)
