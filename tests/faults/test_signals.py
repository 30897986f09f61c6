"""A signal that comes with collectives in flight stops all ranks between the same two batches."""

import os
import signal
from functools import partial

import pytest
import torch

from tests.faults.conftest import Cluster
from tests.faults.families import dealt, exhaustive, sampled
from tests.faults.nursery import outputs, wait_for
from tests.faults.program import BATCHES, EVERY_RANK, LAST, MISHAP_STEP, Mishap, Program

pytestmark = pytest.mark.slow

EXIT_CODES = {"SIGTERM": 0, "SIGINT": 1}  # Lightning's
# The signal, where it comes, the ranks that get it, and how many workers their loaders have, which get it too.
STOPS = [("SIGTERM", "backward", (1,), 0), ("SIGTERM", "forward", EVERY_RANK, 1), ("SIGINT", "step", EVERY_RANK, 1)]
STOP_SAMPLE = [("zero3", *STOPS[1]), ("zero2", *STOPS[2])]


def send(name, times=1):
    for _ in range(times):
        os.killpg(0, signal.Signals[name])  # the rank's own session


@pytest.mark.parametrize(("family", "name", "where", "hit", "workers"), sampled(dealt(STOPS, each=1), STOP_SAMPLE))
def test_no_step_is_lost(family, name, where, hit, workers, cluster, assert_uninterrupted):
    ranks = cluster.start(Program(family, Mishap(where, partial(send, name), hit), "callback", workers=workers))
    assert wait_for(ranks) == [EXIT_CODES[name]] * cluster.size, outputs(ranks)
    assert all(f"stopped at step {MISHAP_STEP + 1} " in rank.output for rank in ranks), outputs(ranks)
    assert "Traceback" not in outputs(ranks)
    assert f"starting at step {MISHAP_STEP + 1}\n" in cluster.run(Program(family, rescue="callback"))[0].output
    assert_uninterrupted(cluster, family)


@exhaustive
@pytest.mark.parametrize("step", [2 * BATCHES - 1, 3 * BATCHES - 1])
def test_sigterm_in_the_last_batch_of_an_epoch(step, cluster, assert_uninterrupted):
    ranks = cluster.start(Program("zero2", Mishap("backward", partial(send, "SIGTERM"), step=step), "callback"))
    wait_for(ranks)
    assert all(f"stopped at step {step + 1} by SIGTERMException" in rank.output for rank in ranks), outputs(ranks)
    cluster.run(Program("zero2", rescue="callback"))
    assert_uninterrupted(cluster, "zero2")


def test_a_second_ctrl_c_stops_at_once(cluster):
    ranks = cluster.start(Program("zero2", Mishap("forward", partial(send, "SIGINT", times=2), EVERY_RANK)))
    assert wait_for(ranks) == [1, 1], outputs(ranks)
    assert all(f"stopped at step {MISHAP_STEP} by KeyboardInterrupt" in rank.output for rank in ranks), outputs(ranks)


def test_sigterm_to_a_spawned_rank_ends_its_parent(cluster):
    """Lightning calls `OnExceptionCheckpoint` in the parent, whose model is untrained."""
    mishap = Mishap("backward", partial(signal.raise_signal, signal.SIGTERM))
    parent = cluster.start_on(
        0, Program("zero2", mishap, "callback", strategy={"start_method": "fork"}), cluster.network()
    )
    assert wait_for([parent]) == [1], parent.output
    assert "terminated with exit code 143" in parent.output
    assert "on_exception.ckpt was not saved" in parent.output
    assert [path.name for path in (cluster.disks[0] / LAST.parent).iterdir()] == [LAST.name]


def stand_in_for_scontrol(folder):
    (folder / "scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n')
    (folder / "scontrol").chmod(0o755)


REQUEUES = [("zero3", 1), ("moe_ep", 2)]


@pytest.mark.parametrize(("family", "size"), sampled(REQUEUES, [("zero3", 2)]))
def test_slurm_requeues_after_the_step(family, size, nursery, cluster, assert_uninterrupted):
    """The signal comes in the first of two accumulated batches. The job goes on, since nothing here ends it."""
    cluster, trainer = Cluster(nursery, cluster.folder, size=size), {"accumulate_grad_batches": 2}
    stand_in_for_scontrol(cluster.folder)
    mishap = Mishap("backward", partial(send, "SIGUSR1"), EVERY_RANK, step=2)
    cluster.run(Program(family, mishap, resume=None, trainer=trainer), "slurm")
    assert (cluster.disks[0] / "requeued").read_text() == "requeue 42\n"
    assert torch.load(cluster.disks[0] / "hpc_ckpt_1.ckpt")["global_step"] == 3
    assert "starting at step 3\n" in cluster.run(Program(family, resume=None, trainer=trainer), "slurm")[0].output
    assert_uninterrupted(cluster, family, **trainer)


class Evaluation(Program):
    def __call__(self):
        self.become_rank()
        trainer, module = self.build()
        module.test_step = lambda batch: print("tested") or (self.mishap.action() if batch == 1 else None)
        trainer.test(module, torch.utils.data.DataLoader(range(BATCHES), batch_size=None))


@pytest.mark.parametrize(("name", "batches"), sampled([("SIGTERM", 2), ("SIGUSR1", BATCHES)], [("SIGUSR1", BATCHES)]))
def test_signals_in_evaluation_are_acted_on_at_once(name, batches, cluster):
    stand_in_for_scontrol(cluster.folder)
    ranks = cluster.run(Evaluation("zero2", Mishap("test", partial(send, name))), "slurm")
    assert [rank.output.count("tested\n") for rank in ranks] == [batches] * 2
    assert [path.name for path in cluster.disks[0].iterdir()] == (["requeued"] if name == "SIGUSR1" else [])
