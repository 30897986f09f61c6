import copy
import functools
import io
import itertools
import pickle
import queue
import random
import threading
import warnings
from collections import OrderedDict, defaultdict, deque
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

from lightning_zero.planning import rollback
from lightning_zero.planning.rollback import Rollback, UndoneWrites
from lightning_zero.planning.stand_ins import UnrepeatableError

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
    for holder, fetch in (own := [iterator], lambda: own[0]), (line := deque([[iterator]]), lambda: line[0][0]):
        with pytest.raises(UnrepeatableError, match="cannot be rewound"), Rollback(CPU, holder):
            next(fetch())
        assert fetch() is iterator
    assert next(iterator) == 0


def test_what_another_thread_works_on_is_left_alone():
    client = SimpleNamespace(lock=threading.Lock(), sent=[], log=io.StringIO())
    with Rollback(CPU, [client]):
        client.sent.append("heartbeat")
    assert client.sent == ["heartbeat"]


SETTINGS = ModuleType("settings")
vars(SETTINGS).update(__file__=__file__, step=0)


class Slotted:
    __slots__ = ("count", "later")


class Hides:
    """It keeps state in the less usual places."""

    history = ()

    def __init__(self):
        self.slotted = Slotted()
        self.slotted.count = 0
        self.draw = random.Random(0).random
        self.flags = bytearray(1)
        self.rows = [{"uses": 0} for _ in range(2000)]
        self.by_name = {number: [] for number in range(2000)}
        self.total = torch.zeros(())
        self.noise = functools.cache(lambda: torch.rand(()).item())

    @staticmethod
    def remember(seen=[]):  # noqa: B006
        seen.append(None)
        return len(seen)

    def call(self):
        found = [hasattr(self.slotted, "later"), hasattr(Hides, "table")]
        self.slotted.later = Hides.table = None
        self.slotted.count += 1
        Hides.history += (None,)
        SETTINGS.step += 1
        self.flags[0] += 1
        self.rows[1500]["uses"] += 1
        self.by_name[7].append(None)
        self.total.data = self.total + 1
        found += self.slotted.count, Hides.history, SETTINGS.step, self.flags[0], self.remember(), self.draw()
        return *found, self.rows[1500]["uses"], len(self.by_name[7]), self.total.item(), self.noise(), torch.rand(())


def test_state_in_the_less_usual_places_is_restored():
    hides = Hides()
    with Rollback(CPU, hides):
        first = hides.call()
        assert type(pickle.loads(pickle.dumps(hides.rows))) is list  # as for a spawned worker
    assert hides.call() == first
    assert type(hides.rows) is list


def test_data_that_is_too_large_to_copy_stays_as_it_was(monkeypatch):
    monkeypatch.setattr(rollback, "_MOST_COPIED_BYTES", 0)
    data = SimpleNamespace(tensor=torch.ones(4, 3), array=np.ones((4, 3)))
    with warnings.catch_warnings(action="ignore"), Rollback(CPU, data) as saved, UndoneWrites(saved):
        assert data.tensor[2].mul_(2).add_(1).sum() == 9
        torch.from_numpy(data.array[3]).zero_()
        built = torch.tensor([1.0]).mul_(2)
        with pytest.raises(ValueError, match="read-only"):
            np.random.shuffle(data.array)
    assert (data.tensor.sum(), data.array.sum(), built, data.array.flags.writeable) == (12, 12, 2, True)


class Prefetcher:
    def __init__(self, items):
        self.lock = threading.Lock()
        self.items = list(items)[::-1]


@pytest.mark.parametrize(
    ("wrap", "take"),
    [
        (lambda items: (items,), lambda each: next(each[0])),
        (lambda items: items.__next__, lambda each: each()),
        (lambda items: functools.partial(next, items), lambda each: each()),
        (Prefetcher, lambda each: each.items.pop()),
        (lambda items: [line := queue.Queue(), line.put(next(items))][0], lambda each: each.get_nowait()),
    ],
)
def test_an_indirect_source_is_not_advanced(wrap, take):
    holder = [wrap(iter(range(3)))]
    with pytest.raises(UnrepeatableError), Rollback(CPU, holder):
        take(holder[0])
    assert take(holder[0]) == 0


def test_a_running_producer_keeps_its_queue():
    holder = SimpleNamespace(parts=[queue.Queue()])
    may_start = threading.Event()
    (producer := threading.Thread(target=lambda: may_start.wait() and holder.parts[0].put("batch"))).start()
    with Rollback(CPU, holder):
        may_start.set()
        producer.join()
    assert holder.parts[0].get_nowait() == "batch"
