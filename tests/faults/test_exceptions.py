"""An exception on some ranks, and a save on some ranks."""

import contextlib
import os
import re
import threading
import time
from dataclasses import dataclass
from datetime import timedelta

import pytest
import torch.distributed as dist
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import OnExceptionCheckpoint
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lightning_zero import ZeroStrategy
from lightning_zero.comm.sync import timeouts, watchdog
from lightning_zero.testing import spawn
from tests.checkpoint.tools import read
from tests.faults import program
from tests.faults.families import FAMILIES, dealt, sampled
from tests.faults.nursery import outputs, wait_for
from tests.faults.program import EVERY_RANK, LAST, LAST_SAVED_STEP, MISHAP_STEP, Mishap, Program
from tests.models import Module, Net, assert_same, quiet_trainer

pytestmark = pytest.mark.slow

# Where it is raised, on which rank, and how the program saves on an exception.
ALONE = [("forward", 1, "link"), ("backward", 0, "last"), ("batch end", 1, "callback"), ("step", 1, "callback")]
ALONE_SAMPLE = [("zero2", *ALONE[0])]


@pytest.mark.parametrize(("family", "where", "rank", "rescue"), sampled(dealt(ALONE), ALONE_SAMPLE))
def test_one_rank_raises(family, where, rank, rescue, cluster):
    ranks = cluster.fail(Program(family, Mishap(where, program.fail, (rank,)), rescue))
    output, folder = ranks[rank].output, cluster.disks[0] / LAST.parent
    assert output.count("Traceback") == 1, output
    assert "ValueError: the user's own" in output
    assert ".ckpt was not saved: " in output
    assert "saved checkpoint to" not in outputs(ranks)
    assert {read(path)["global_step"] for path in folder.glob("*.ckpt")} == {LAST_SAVED_STEP}
    assert read(folder / LAST.name)["optimizer_states"][0]["state"]
    rescued = list(folder.glob("*.weights"))
    is_half_stepped = where == "step" and family != "bagua"  # whose optimizer is not sharded
    if is_half_stepped or not FAMILIES[family].has_whole_weights:
        assert not rescued
    else:
        assert f"{rescued[0].name}.\n" in output.partition("The weights, without the optimizer state, are in")[2]
        cluster.run(Program(family, resume=None, trainer={"max_steps": MISHAP_STEP}))
        assert_same(Module.load_from_checkpoint(rescued[0]).state_dict(), cluster.weights()[0], 0)


TOGETHER = dealt([("forward",), ("backward",)], each=1)


@pytest.mark.parametrize(("family", "where"), sampled(TOGETHER, [("zero3", "backward")]))
def test_all_ranks_raise(family, where, cluster, assert_uninterrupted):
    ranks = cluster.fail(Program(family, Mishap(where, program.fail, EVERY_RANK), "last"))
    assert "was not saved" not in outputs(ranks)
    assert f"starting at step {MISHAP_STEP}\n" in cluster.run(Program(family, rescue="last"))[0].output
    assert_uninterrupted(cluster, family)


def test_a_step_that_all_ranks_cut_short_is_not_saved(cluster):
    ranks = cluster.fail(Program("zero2", Mishap("step", program.fail, (0, 1)), "last"))
    assert "was not saved: an optimizer step was cut short" in ranks[0].output
    assert read(cluster.disks[0] / LAST)["global_step"] == LAST_SAVED_STEP


def fail_and_linger():
    """To the others, a failed rank that stays alive is as silent as a dead one is under NCCL."""
    watchdog.LAST_SECONDS = 0.5
    try:
        Program("zero2", Mishap("forward", program.fail))()
    except ValueError:
        time.sleep(600)


def test_ranks_that_cannot_notice_a_failure_are_ended(cluster):
    first, _ = cluster.start(fail_and_linger)
    assert wait_for([first]) == [1]
    assert "Rank 1 failed first, with ValueError: the user's own\nRank 0 cannot go on" in first.output


def fail_and_linger_without_the_hard_exit():
    os.environ["LIGHTNING_ZERO_WATCHDOG"] = "0"
    watchdog.POLL_SECONDS = 0.02
    watchdog.LAST_SECONDS = 0
    threading.Thread(target=exit_after_the_watchdog, daemon=True).start()
    with contextlib.suppress(ValueError):
        Program("zero2", Mishap("forward", program.fail))()
    time.sleep(600)


def exit_after_the_watchdog():
    """It stops once it has seen the failure. A hard exit would come before that, with code 1."""
    while not (found := [each for each in threading.enumerate() if "zero-watchdog" in each.name and each.is_alive()]):
        time.sleep(0.01)
    found[0].join()
    time.sleep(2)  # in which the failed rank's report reaches the other's watchdog
    os._exit(7)


def test_the_watchdogs_hard_exit_can_be_turned_off(cluster):
    first, _ = cluster.start(fail_and_linger_without_the_hard_exit)
    assert wait_for([first]) == [7]


@dataclass(frozen=True)
class SavesAlone(Program):
    hook: str = "on_train_epoch_end"
    rank: int = 0
    weights_only: bool = False

    def build(self):
        trainer, module = super().build()
        trainer.callbacks.append(callback := Callback())
        setattr(callback, self.hook, self.save)
        return trainer, module

    def save(self, trainer, *_):
        if trainer.global_rank == self.rank:
            trainer.save_checkpoint("alone.ckpt", self.weights_only)


# The other rank is then in ModelCheckpoint, before its next batch, in backward, and in the step.
LONE_SAVES = [
    ("on_train_epoch_end", 0, False),
    ("on_train_batch_end", 1, True),
    ("on_before_backward", 0, True),
    ("on_before_optimizer_step", 0, False),
]
LONE_SAMPLE = [("zero2", *LONE_SAVES[2])]


@pytest.mark.parametrize(("family", "hook", "rank", "weights_only"), sampled(dealt(LONE_SAVES), LONE_SAMPLE))
def test_saving_on_one_rank_during_fit(family, hook, rank, weights_only, cluster):
    ranks = cluster.fail(SavesAlone(family, rescue="last", hook=hook, rank=rank, weights_only=weights_only))
    parted = rf"rank {rank} came, and rank . went on without it|this one has come to `trainer.save_checkpoint\(\)`"
    assert re.search(parted, ranks[rank].output)
    assert not (cluster.disks[0] / "alone.ckpt").exists()


def test_in_live_ranks(tmp_path):
    """Cases that leave the ranks able to go on, and so share one launch."""

    def body(rank):
        watchdog.POLL_SECONDS, timeouts.SHORT_WAIT_SECONDS = 0.02, 0.3
        a_slow_rank_is_waited_for(rank, tmp_path)
        saving_on_rank_0_after_fit_is_refused(rank, tmp_path)
        a_failed_resume_keeps_the_checkpoint(tmp_path)
        uneven_training_is_named(rank)
        left = [thread.name for thread in threading.enumerate() if thread.name.startswith("lightning_zero")]
        assert left == ["lightning_zero-comm"]  # like its process group, it waits for the next run

    spawn(body)


def a_slow_rank_is_waited_for(rank, folder):
    class Slow(Module):
        def on_train_epoch_end(self):
            time.sleep(0.7 * (rank != self.current_epoch))
            self.trainer.save_checkpoint(folder / "slow.ckpt")

    quiet_trainer("zero3").fit(Slow())
    assert read(folder / "slow.ckpt")["global_step"] == 8


def saving_on_rank_0_after_fit_is_refused(rank, folder):
    for kind, weights_only in ("elementwise", True), ("global", False):  # neither gathers anything
        trainer = quiet_trainer(ZeroStrategy(optimizer_kind=kind, rank_timeout=timedelta(seconds=1)))
        trainer.fit(Module())
        if rank == 0:
            with pytest.raises(
                RuntimeError, match=r"save_checkpoint\(\)` needs every rank.*ranks \[1\] did not within 1\."
            ):
                trainer.save_checkpoint(folder / f"{kind}.ckpt", weights_only)
            assert not (folder / f"{kind}.ckpt").exists()
        dist.barrier()
        time.sleep(0.3 * (rank == 0))  # so that rank 0 does not wait, however busy the machine is
        trainer.save_checkpoint(folder / f"{kind}.ckpt", weights_only)
        assert read(folder / f"{kind}.ckpt")["global_step"] == 8


def a_failed_resume_keeps_the_checkpoint(folder):
    rescue, before = OnExceptionCheckpoint(folder, "slow"), (folder / "slow.ckpt").read_bytes()
    trainer = quiet_trainer("zero2", callbacks=[rescue], enable_checkpointing=True, default_root_dir=folder)
    with pytest.raises(MisconfigurationException, match=r"(?s)does not fit.*not saved: the run had not begun"):
        trainer.fit(Module(Net(depth=4)), ckpt_path=rescue.ckpt_path)
    assert (folder / "slow.ckpt").read_bytes() == before


def uneven_training_is_named(rank):
    with pytest.raises(RuntimeError, match="Some ranks have finished training"):
        quiet_trainer("zero2", max_steps=2 + rank).fit(Module())
