import re

import pytest

from tests.notebooks import run

pytestmark = pytest.mark.slow


def test_first_five_minutes_shows_the_same_weights_in_less_memory(tmp_path):
    rows = re.findall(
        r"(zero\d): largest weight difference (\S+), peak memory (\S+)", run("first_five_minutes", tmp_path)
    )
    assert [name for name, difference, memory in rows if float(difference) < 1e-4 and float(memory) < 1] == [
        "zero2",
        "zero3",
    ]


def test_choosing_a_strategy_shards_more_under_smaller_budgets(tmp_path):
    output = run("choosing_a_strategy", tmp_path)
    assert "best: ZeroStrategy(2, activation_checkpointing=True" in output
    rows = re.findall(r"MB: stage (\d), weights differ by (\S+)", output)
    assert [stage for stage, difference in rows if float(difference) < 1e-5] == ["1", "2", "3", "3"]


def test_your_own_strategy_is_right_and_a_wrong_one_is_caught(tmp_path):
    assert re.search(r"mine: the same as DDP\nelementwise: .*differ", run("your_own_strategy", tmp_path))
