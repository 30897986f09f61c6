import os
import signal
import threading
import time
from itertools import count
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import OnExceptionCheckpoint
from pytorch_lightning.utilities.exceptions import SIGTERMException

from lightning_zero import BaguaStrategy
from lightning_zero.algorithms import asynchronous
from lightning_zero.errors import RanksAbsentError
from lightning_zero.testing import BoringModel, spawn
from tests.algorithms import simulation
from tests.algorithms.helpers import Traced, assert_equal_everywhere, weights_of
from tests.models import (
    Module,
    ValidatedModule,
    batches,
    loader,
    loss_of,
    quiet_trainer,
)
from tests.ranks import on_ranks


def fit(module, interval=1e-3, **arguments):
    trainer = quiet_trainer(BaguaStrategy("async", sync_interval_ms=interval), **({"max_epochs": 1} | arguments))
    trainer.fit(module)
    return trainer


def fast_dev_run():
    model = BoringModel()
    pl.Trainer(strategy=BaguaStrategy(algorithm="async"), accelerator="cpu", devices=2, fast_dev_run=1).fit(model)
    return [parameter.norm().item() for parameter in model.parameters()]


def test_fast_dev_run():
    first, second = on_ranks(fast_dev_run)
    assert first == second
    assert max(first) < 3


class Timed(Traced):
    """Notes before which steps an all-reduce of its weights started, and before which the weights jumped."""

    STEPS = 40

    def __init__(self):
        super().__init__("async")
        self.starts, self.jumps, self.done, self.last = [], [], 0, weights_of(self)

    def train_dataloader(self):
        return loader(self.STEPS)

    def training_step(self, batch, index):
        if not torch.equal(self.last, weights_of(self)):
            self.jumps.append(index)
        time.sleep(0.002 * (1 + 2 * self.global_rank))
        return loss_of(self, batch)

    def on_train_batch_end(self, *_):
        self.last, self.done = weights_of(self), self.done + 1
        self.seen.append(self.last)


def record_a_run():
    module, all_reduce = Timed(), dist.all_reduce

    def spy(tensor, *args, **kwargs):
        if tensor.numel() == len(module.last):
            module.starts.append(module.done)
        return all_reduce(tensor, *args, **kwargs)

    with mock.patch.object(dist, "all_reduce", spy):
        fit(module, interval=10)
    return module.starts, module.jumps, torch.stack(module.seen), weights_of(module)


def test_averages_follow_the_rule_at_the_moments_that_they_had():
    """x += mean(s) - s, where s is each rank's weights when its all-reduce started."""
    starts, jumps, histories, finals = zip(*on_ranks(record_a_run, 3), strict=True)
    model = simulation.Simulation(3, "async")
    x, updates, expected = list(model.x), [simulation.SGD() for _ in range(3)], [[], [], []]

    def run_until(rank, end):
        for batch in batches(Timed.STEPS, rank)[len(expected[rank]) : end]:
            x[rank] = updates[rank](x[rank], model.gradient(x[rank], [batch]))
            expected[rank].append(x[rank])
        return x[rank]

    for number, moments in enumerate(zip(*starts, strict=True)):
        copies = torch.stack([run_until(rank, moment) for rank, moment in enumerate(moments)])
        for rank, own in enumerate(jumps):
            x[rank] = run_until(rank, own[number] if number < len(own) else Timed.STEPS) + copies.mean(0) - copies[rank]
    assert min(map(len, jumps)) > 0
    for rank in range(3):
        torch.testing.assert_close(histories[rank], torch.stack(expected[rank]))
        torch.testing.assert_close(finals[rank], torch.stack(x).mean(0))


class Overtaken(Module):
    """Rank 1 stays in its first step until rank 0 has ended its last."""

    def __init__(self, flag):
        super().__init__()
        self.flag = flag

    def training_step(self, batch, index):
        deadline = time.monotonic() + 30
        while self.global_rank == 1 and not self.flag.exists():
            assert time.monotonic() < deadline, "rank 0 was held back"
            time.sleep(0.01)
        return loss_of(self, batch)

    def on_train_epoch_end(self):
        if self.current_epoch == 2:
            self.flag.touch()


def overtake(flag):
    fit(module := Overtaken(flag), max_epochs=3)
    assert_equal_everywhere(weights_of(module))


def test_a_fast_rank_runs_epochs_ahead(tmp_path, device):
    on_ranks(overtake, args=(tmp_path / "flag",), device=device)


class Uneven(ValidatedModule):
    def train_dataloader(self):
        return loader(3 + 9 * self.global_rank)

    def on_validation_start(self):
        assert_equal_everywhere(weights_of(self))


def train_unevenly(folder):
    trainer = fit(module := Uneven(), max_epochs=2, enable_checkpointing=True, default_root_dir=folder)
    saved = torch.load(folder / "checkpoints" / "epoch=1-step=6.ckpt")
    torch.testing.assert_close(saved["state_dict"], module.state_dict())
    with pytest.raises(RuntimeError, match="Some ranks have finished training, and others have come to a validation"):
        fit(Uneven(), max_epochs=-1, max_steps=12)
    return trainer.global_step


def test_ranks_may_have_different_numbers_of_batches(tmp_path):
    assert spawn(train_unevenly, args=(tmp_path,)) == [6, 24]


class Gathers(Module):
    def training_step(self, batch, index):
        time.sleep(0.005 * self.global_rank)
        loss, before = loss_of(self, batch), weights_of(self)
        assert self.all_gather(torch.tensor(index)).tolist() == [index, index]
        assert torch.equal(before, weights_of(self))
        return loss


def gather_in_every_step():
    fit(module := Gathers(), max_epochs=4)
    assert_equal_everywhere(weights_of(module))


def test_a_collective_between_forward_and_backward():
    on_ranks(gather_in_every_step)


class Fails(Module):
    def __init__(self, ranks, step):
        super().__init__()
        self.ranks, self.step = ranks, step

    def train_dataloader(self):
        return (batches(1)[0] for _ in count())

    def training_step(self, batch, index):
        time.sleep(0.003 * self.global_rank)
        if index == self.step and self.global_rank in self.ranks:
            raise KeyError("bad batch")
        return loss_of(self, batch)


def fail_and_train_again():
    fit(Module())
    threads = threading.active_count()
    for step in (0, 3, 4, 9):
        with pytest.raises(KeyError, match="bad batch"):
            fit(Fails({0, 1}, step))
        dist.barrier()
    for rank in (0, 1):
        error = KeyError if rank == dist.get_rank() else RanksAbsentError
        with pytest.raises(error, match="bad batch"), mock.patch.object(asynchronous, "GRACE_SECONDS", 0.05):
            fit(Fails({rank}, 5))
        dist.barrier()
    fit(module := Module())
    assert_equal_everywhere(weights_of(module))
    assert threading.active_count() <= threads


def test_it_ends_cleanly_after_an_exception():
    spawn(fail_and_train_again)


class Terminated(Module):
    """Rank 1 would train for ever. Rank 0 would too, or it waits at the end of its few batches."""

    def __init__(self, target, waits):
        super().__init__()
        self.target, self.waits = target, waits

    def train_dataloader(self):
        return (batches(1)[0] for _ in (range(3) if self.waits and self.global_rank == 0 else count()))

    def training_step(self, batch, index):
        time.sleep(0.003 * self.global_rank)
        if (index, self.global_rank) == (2, self.target):
            os.kill(os.getpid(), signal.SIGTERM)
        return loss_of(self, batch)


def terminate(folder):
    for number, (target, waits, interval) in enumerate([(0, False, 1), (1, True, 0), (0, True, 1)]):
        module, saver = Terminated(target, waits), OnExceptionCheckpoint(folder, str(number))
        with pytest.raises(SIGTERMException), mock.patch.object(asynchronous, "SILENT_SECONDS", 0.05):
            fit(module, interval, callbacks=saver, enable_checkpointing=True, default_root_dir=folder)
        assert_equal_everywhere(weights_of(module))
        torch.testing.assert_close(torch.load(saver.ckpt_path)["state_dict"], module.state_dict())


def test_sigterm_on_one_rank_stops_all_with_an_averaged_checkpoint(tmp_path):
    spawn(terminate, args=(tmp_path,))
