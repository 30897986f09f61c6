"""Random models, habits and settings against DDP. A seed always draws the same case.

`make differential` runs many seeds, and `make differential FIRST_SEED=17 SEEDS=1` one.
"""

import os
from pprint import pformat

import pytest
import torch

from tests.differential.cases import draw
from tests.differential.training import build_net, train_both
from tests.models import assert_same
from tests.ranks import on_ranks

QUICK_SEEDS = 10
FIRST_SEED = int(os.environ.get("DIFFERENTIAL_FIRST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("DIFFERENTIAL_SEEDS", QUICK_SEEDS)))

TOLERANCES = {"32-true": 1e-5, "64-true": 1e-11}
SIXTEEN_BIT_EPS = {"bf16-true": 2**-7, "16-true": 2**-10}
ROUNDINGS = 16  # how many times eps a 16-bit gradient may be off, after two passes through a few layers


@pytest.mark.parametrize("seed", SEEDS)
def test_same_as_the_reference(seed, tmp_path):
    case = draw(seed)
    try:
        for number, layout in enumerate(case.layouts):
            results = on_ranks(train_both, layout.world_size, args=(case, number, tmp_path), timeout=120)
            for rank, (actual, expected) in enumerate(results):
                compare(case, actual, expected or results[0][1], f"fit {number}, rank {rank}")
    except Exception as error:
        error.add_note(f"make differential FIRST_SEED={seed} SEEDS=1\n{pformat(case, width=120)}")
        raise


def compare(case, actual, expected, where):
    ours = {key: actual[key] for key in ("losses", "norms", "weights", "optimized")}
    theirs = {key: expected[key] for key in ours} | {"losses": {r: expected["losses"][r] for r in actual["losses"]}}
    if actual["checkpoint"] is not None:
        for key in "global_step", "lr_schedulers", "state_dict", "optimizer_states":
            ours[key] = actual["checkpoint"][key]
            theirs[key] = expected["checkpoint"][key]
    if case.has_masters:
        compare_in_sixteen_bits(case, ours, theirs, where)
    else:
        assert_same(ours, theirs, TOLERANCES[case.habits.precision], where)


def compare_in_sixteen_bits(case, ours, theirs, where):
    """A tolerance that suits 16-bit weights would hide an update, so the masters are compared by how far they moved."""
    tolerance = ROUNDINGS * SIXTEEN_BIT_EPS[case.habits.precision]
    start = build_net(case, rank=0).state_dict()
    saved = zip(ours.get("optimizer_states", []), theirs.get("optimizer_states", []), ours["optimized"], strict=False)
    for actual, expected, names in saved:
        masters, wanted = (side.pop("lightning_zero")["master_weights"] for side in (actual, expected))
        trained = expected["state"].keys()
        assert trained <= masters.keys(), f"{where}: masters are missing"
        moves = [{names[i]: side[i] - start[names[i]] for i in trained} for side in (masters, wanted)]
        assert_close_in_norm(*moves, tolerance, f"{where}, the move of the master")
        for key in {key for entry in expected["state"].values() for key in entry} - {"step"}:
            states = [{names[i]: side["state"][i][key] for i in trained} for side in (actual, expected)]
            assert_close_in_norm(*states, tolerance, f"{where}, {key}")
    assert_same(ours, theirs, tolerance, where)


def assert_close_in_norm(actual, expected, tolerance, where):
    """A tensor's error counts against its own size or, since some gradients are all but zero, against that of all."""
    overall = rms(torch.cat([each.flatten() for each in expected.values()]))
    for name, wanted in expected.items():
        error = rms(actual[name] - wanted) / max(rms(wanted), overall)
        assert error <= tolerance, f"{where} of {name} is off by {error:.1%}"


def rms(tensor):
    return float(tensor.double().square().mean().sqrt())
