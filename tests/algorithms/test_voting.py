"""What the "async" algorithm asks of the store. One process plays several ranks, and the clock is simulated."""

import time
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

from lightning_zero.algorithms import asynchronous
from lightning_zero.algorithms.asynchronous import DUE, LEAVING, TRAINING, WAITING, AsyncModelAverage, AsyncReplica
from lightning_zero.algorithms.replica import Replica
from lightning_zero.comm.sync import store as polling
from lightning_zero.errors import RanksAbsentError


class CountedStore:
    """One rank's connection."""

    def __init__(self, store):
        self.store, self.operations, self.received = store, 0, 0

    def __getattr__(self, name):
        def operation(*args):
            answer = getattr(self.store, name)(*args)
            self.operations += 1
            self.received += len(answer) if isinstance(answer, bytes) else 0
            return answer

        return operation


@pytest.fixture
def store():
    shared = dist.HashStore()
    with (
        mock.patch.object(dist, "PrefixStore", side_effect=lambda *_: CountedStore(shared)),
        mock.patch.object(asynchronous._private_torch, "default_store"),
        mock.patch.object(asynchronous, "fresh_name"),
        mock.patch.object(asynchronous, "is_fake_backend", return_value=False),
        mock.patch.object(asynchronous.liveness, "ignore"),
    ):
        yield shared


def comm_of(rank, size):
    return SimpleNamespace(rank=rank, size=size, device=None, group=None, timeout=timedelta(seconds=100))


def voters(size):
    return [asynchronous.Voting(comm_of(rank, size)) for rank in range(size)]


def test_a_round_costs_a_rank_the_same_in_any_world(store):
    costs = []
    for size in (8, 1024):
        ranks = voters(size)
        for _ in range(3):
            for rank, voting in enumerate(ranks):
                voting.cast(DUE if rank == 5 else TRAINING)
                assert rank == size - 1 or voting.decision() == ""
            assert {voting.decision() for voting in ranks} == {DUE + TRAINING}
        costs.append({(voting._store.operations, voting._store.received) for voting in ranks})
        keys = [f"{number}/{name}" for number in range(3) for name in (DUE, TRAINING, "count", "decision")]
        assert [key for key in keys if store.delete_key(key)] == keys[-4:]  # earlier rounds leave nothing behind
    assert costs[0] == costs[1]


def test_all_ranks_agree_whether_one_has_left_in_time(store):
    first, second = voters(2)
    first.cast(DUE)
    second.cast(WAITING)
    first.cast(LEAVING)  # too late for this round
    assert first.decision() == second.decision() == DUE + WAITING
    first.cast(DUE)
    first.cast(LEAVING)
    second.cast(DUE)
    assert first.decision() == second.decision() == second.decision() == LEAVING


@contextmanager
def simulated_clock():
    clock = SimpleNamespace(now=time.monotonic())
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    with mock.patch.object(asynchronous, "time", clock), mock.patch.object(polling, "time", clock):
        yield clock


def replica_in(size, interval_ms):
    def set_up(self):
        self.engine = SimpleNamespace(comm=comm_of(0, size))
        self.algorithm = AsyncModelAverage(sync_interval_ms=interval_ms)
        self._begun, self._weights = False, []

    with mock.patch.object(Replica, "__init__", set_up):
        return AsyncReplica()


@pytest.mark.parametrize("size", [2, 1024])
def test_quick_steps_do_not_poll_more(store, size):
    """The others never vote."""
    with simulated_clock() as clock:
        replica = replica_in(size, 500)
        for _ in range(5000):
            clock.sleep(0.001)
            replica.advance()
    assert 0 < replica._voting._store.operations <= 5 * 10


@pytest.mark.parametrize(("size", "most_rounds"), [(2, 500), (1024, 20)])
def test_a_tiny_interval_does_not_vote_in_every_step(store, size, most_rounds):
    """The others vote at once. It runs for a second."""
    with simulated_clock() as clock, mock.patch.object(asynchronous, "is_fake_backend", return_value=True):
        replica = replica_in(size, 0.001)
        for _ in range(5000):
            clock.sleep(0.0002)
            replica.advance()
    assert most_rounds / 2 < replica._voting._round <= most_rounds


@pytest.mark.parametrize("size", [2, 1024])
def test_a_long_wait_polls_a_few_times_a_second(store, size):
    with simulated_clock():
        replica = replica_in(size, 500)
        with pytest.raises(RanksAbsentError, match="waited 100 s"):
            replica.barrier()
    assert replica._voting._store.operations <= 6 * 100
