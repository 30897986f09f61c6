"""`plan` against the allocator's own count in real runs. None of these models served to write the estimate."""

import sys

import pytest

from lightning_zero.testing import RunIf
from tests.planning.meter import accuracy
from tests.ranks import on_ranks

pytestmark = [
    pytest.mark.slow,
    RunIf(packages=["transformers"]),
    pytest.mark.skipif(sys.platform != "linux", reason="the meter needs Linux"),
]


def case_of(model, options):
    return accuracy().Case(accuracy().MODELS[model], samples=2, tokens=64, **options)


def real_peaks(model, options, strategies):
    return accuracy().real_peaks(case_of(model, options), strategies)


@pytest.mark.parametrize(
    ("model", "options", "layouts"),
    [
        ("gpt", {"accumulate": 2}, ["zero1", "zero3 + checkpointing + chunked loss"]),
        ("llama", {"options": ["--tensor-parallel-size=2"]}, ["zero2"]),
        ("mixtral", {}, ["zero2 + checkpointing", "moe_ep, stage 2"]),
        ("vit", {}, ["zero3", "ddp"]),
    ],
)
def test_peaks_are_within_a_tenth_and_under_the_margin(model, options, layouts):
    planned = case_of(model, options).plan()
    peaks = on_ranks(real_peaks, args=(model, options, [planned[name]["strategy"] for name in layouts]))[0]
    for name, real in zip(layouts, peaks, strict=True):
        assert real / 1.1 <= planned[name]["peak"] <= real * 1.1, name
