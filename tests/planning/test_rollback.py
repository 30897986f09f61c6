import copy
import io
import itertools
import random
import threading
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lightning_zero.planning.rollback import Rollback, UnrepeatableError

CPU = torch.device("cpu")
CALLS = []
COUNT = 0


class Counts:
    of_class = 0

    def __init__(self):
        total = 0

        def add():
            nonlocal total
            total += 1
            return total

        self.add = add

    def call(self):
        global COUNT
        COUNT += 1
        CALLS.append(COUNT)
        type(self).of_class += 1
        return self.add(), COUNT, len(CALLS), self.of_class


def test_closures_globals_and_class_attributes_are_restored():
    counts = Counts()
    with Rollback(CPU, counts):
        first = counts.call()
        assert counts.call() != first
    assert counts.call() == first


def random_structure(rng, depth=0):
    if depth == 4 or (depth and rng.random() < 0.2):
        return rng.randrange(100)
    members = [random_structure(rng, depth + 1) for _ in range(rng.randrange(1, 4))]
    named = {f"key{number}": member for number, member in enumerate(members)}
    kinds = [members, tuple(members), deque(members), named, OrderedDict(named), defaultdict(list, named)]
    return rng.choice([*kinds, SimpleNamespace(**named), {rng.randrange(9)}])


def scramble(value, rng):
    table = vars(value) if isinstance(value, SimpleNamespace) else value
    for member in () if isinstance(table, int) else list(table.values() if isinstance(table, dict) else table):
        scramble(member, rng)
    if isinstance(table, dict):
        table[f"key{rng.randrange(4)}"] = None
        del table[rng.choice(list(table))]
    elif isinstance(table, list | deque):
        table.reverse()
        table.append(None)
    elif isinstance(table, set):
        table ^= {rng.randrange(9)}


@pytest.mark.parametrize("seed", range(10))
def test_any_nesting_of_containers_is_restored(seed):
    rng = random.Random(seed)
    value = [random_structure(rng) for _ in range(5)]
    expected = copy.deepcopy(value)
    with Rollback(CPU, value):
        scramble(value, rng)
        assert value != expected
    assert value == expected


def draw(own):
    np.random.shuffle(own.indices)
    numbers = [torch.rand(1, generator=own.torch).item(), own.python.random(), own.numpy.random(), own.old.rand()]
    numbers += torch.rand(1).item(), random.random(), own.rows.mul_(2).sum().item()
    return numbers, own.indices.tolist(), own.file.read(2)


def test_generators_arrays_and_read_positions_are_restored(tmp_path):
    (tmp_path / "text").write_text("abcdefgh")
    generators = {"torch": torch.Generator(), "python": random.Random(), "numpy": np.random.default_rng()}
    with open(tmp_path / "text") as file:
        own = SimpleNamespace(**generators, old=np.random.RandomState(), indices=np.arange(50), rows=torch.ones(3))
        own.file = file
        with Rollback(CPU, own):
            first = draw(own)
        assert draw(own) == first
        assert draw(own) != first


@pytest.mark.parametrize("iterator", [itertools.count(), (each for each in range(3)), iter([0, 1])], ids=type)
def test_an_iterator_that_cannot_be_rewound_is_not_advanced(iterator):
    for holder, fetch in (own := [iterator], lambda: own[0]), (queue := deque([[iterator]]), lambda: queue[0][0]):
        with pytest.raises(UnrepeatableError, match="cannot be rewound"), Rollback(CPU, holder):
            next(fetch())
        assert fetch() is iterator
    assert next(iterator) == 0


def test_what_another_thread_works_on_is_left_alone():
    client = SimpleNamespace(lock=threading.Lock(), sent=[], log=io.StringIO())
    with Rollback(CPU, [client]):
        client.sent.append("heartbeat")
    assert client.sent == ["heartbeat"]
