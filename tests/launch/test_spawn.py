import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from pytorch_lightning.utilities import rank_zero_only

from lightning_zero.testing import BoringModel, spawn
from tests.ranks import dismiss_ranks


@pytest.fixture(autouse=True, scope="module")
def no_other_children():
    dismiss_ranks()


def sum_of_ranks():
    total = torch.tensor([dist.get_rank() + 1.0], dtype=torch.bfloat16)
    dist.all_reduce(total)
    return total, rank_zero_only.rank, torch.get_num_threads()


@pytest.mark.parametrize("world_size", [1, 3])
def test_returns_tensors_in_rank_order(world_size):
    results = spawn(sum_of_ranks, world_size)
    total = world_size * (world_size + 1) / 2
    assert [(tensor.item(), *rest) for tensor, *rest in results] == [(total, rank, 1) for rank in range(world_size)]
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("function", "args", "expected"),
    [
        (lambda rank: rank, (), [0, 1]),
        (lambda rank, word: (rank, word), ("a",), [(0, "a"), (1, "a")]),
        (lambda word: word, ("a",), ["a", "a"]),
        (lambda word="default": word, (), ["default", "default"]),
    ],
)
def test_passes_the_rank_only_when_it_is_required(function, args, expected):
    assert spawn(function, 2, args=args) == expected


def fit_twice():
    weights = []
    for _ in range(2):
        model = BoringModel()
        trainer = Trainer(strategy="ddp", accelerator="cpu", devices=2, max_steps=2, barebones=True)
        trainer.fit(model)
        weights.append(model.layer.weight)
    return trainer.global_rank, weights


def test_trainers_use_the_ranks():
    (first_rank, first_weights), (second_rank, second_weights) = spawn(fit_twice, 2)
    assert (first_rank, second_rank) == (0, 1)
    torch.testing.assert_close(first_weights, second_weights, rtol=0, atol=0)


def test_random_numbers_differ_between_ranks_and_repeat_between_launches():
    first, second = (spawn(lambda: torch.rand(()).item(), 2) for _ in range(2))
    assert first == second
    assert first[0] != first[1]


def test_ranks_get_the_current_environment_folder_and_output(monkeypatch, tmp_path, capfd):
    spawn(sum_of_ranks, 1)
    monkeypatch.setenv("GREETING", "hello")
    monkeypatch.chdir(tmp_path)
    spawn(lambda: print(os.environ["GREETING"], os.getcwd()), 1)
    assert f"hello {tmp_path}" in capfd.readouterr().out


def test_ranks_can_start_dataloader_workers():
    def load():
        return [batch.item() for batch in torch.utils.data.DataLoader(range(3), num_workers=1)]

    assert spawn(load, 1) == [[0, 1, 2]]


def fail_on_rank_one(rank, disconnect_first):
    dist.barrier()
    if rank == 0:
        dist.all_reduce(torch.ones(1))
    elif disconnect_first:
        dist.destroy_process_group()
        time.sleep(0.3)
    raise KeyError("the real cause")


@pytest.mark.parametrize("disconnect_first", [False, True])
def test_reports_the_cause_and_not_the_peer_that_lost_its_connection(disconnect_first):
    with pytest.raises(RuntimeError, match=r"(?s)Rank 1 failed.*fail_on_rank_one.*the real cause"):
        spawn(fail_on_rank_one, 2, args=(disconnect_first,), timeout=60)
    assert not multiprocessing.active_children()


def test_reports_a_pytest_failure():
    with pytest.raises(RuntimeError, match="not an Exception"):
        spawn(lambda: pytest.fail("not an Exception"), 1)


@pytest.mark.parametrize(
    ("crash", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "Rank 1 was killed by SIGKILL"),
        (lambda: os._exit(0), "Rank 1 exited with code 0 before it returned"),
    ],
)
def test_reports_a_crash(crash, message):
    with pytest.raises(RuntimeError, match=message):
        spawn(lambda rank: crash() if rank else dist.barrier(), 2)


def wait_for_ever(rank):
    if rank:
        dist.barrier()


def test_a_hang_shows_every_stack():
    with pytest.raises(TimeoutError, match=r"(?s)Rank 0 has returned.*Rank 1 is at.*barrier.*wait_for_ever"):
        spawn(wait_for_ever, 2, timeout=3)
    assert not multiprocessing.active_children()


def test_explains_what_cannot_be_pickled(monkeypatch):
    with pytest.raises(RuntimeError, match="Cannot send the return value"):
        spawn(lambda: threading.Lock(), 1)
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    with pytest.raises(TypeError, match="top level of a module, or `pip install cloudpickle`"):
        spawn(lambda: None, 1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"world_size": 0}, ValueError, "positive integer"),
        ({"timeout": 0}, ValueError, "positive number of seconds"),
        ({"backend": "pigeon"}, RuntimeError, "no distributed backend 'pigeon'"),
    ],
)
def test_refuses_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        spawn(sum_of_ranks, **arguments)


SCRIPT = """
import sys
sys.modules["pytest"] = sys.modules["cloudpickle"] = None
from lightning_zero.testing import spawn

def double(rank):
    return 2 * rank

if __name__ == "__main__":
    del sys.modules["pytest"]
    print(spawn(double, 2))
"""


@pytest.mark.slow
def test_works_from_a_script_without_the_test_extras(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "[0, 2]" in result.stdout, result.stderr
