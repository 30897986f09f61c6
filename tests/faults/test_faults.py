"""Every process ends, the last checkpoint is whole, and resuming reaches the uninterrupted run's weights."""

import itertools
import signal
import time
from functools import partial

import pytest

from tests.faults import program
from tests.faults.families import FAMILIES, exhaustive, sampled
from tests.faults.nursery import outputs, wait_for, wait_until
from tests.faults.program import LAST_SAVED_STEP, Mishap, Program
from tests.models import assert_same

pytestmark = pytest.mark.slow

MISHAPS = {  # where, what, and the exit code of the rank that it befalls
    "killed in forward": ("forward", program.die, -signal.SIGKILL),
    "killed in backward": ("backward", program.die, -signal.SIGKILL),
    "killed in the step": ("step", program.die, -signal.SIGKILL),
    "killed in a save": ("save", program.die_while_writing, -signal.SIGXFSZ),
    "full disk": ("save", program.fill_the_disk, 1),
}
SAMPLE = [("zero2", "killed in backward"), ("zero3", "killed in a save"), ("zero3", "full disk")]
CUT_TIMEOUT = 8


def assert_resumes(cluster, family, assert_uninterrupted):
    ranks = cluster.run(Program(family))
    assert all(f"starting at step {LAST_SAVED_STEP}\n" in rank.output for rank in ranks), outputs(ranks)
    assert_uninterrupted(cluster, family)


@pytest.mark.parametrize(("family", "mishap"), sampled(list(itertools.product(FAMILIES, MISHAPS)), SAMPLE))
def test_a_fault_costs_only_the_steps_since_the_checkpoint(family, mishap, cluster, assert_uninterrupted):
    where, action, code = MISHAPS[mishap]
    victim = FAMILIES[family].writer if where == "save" else 1
    ranks = cluster.start(
        Program(family, Mishap(where, action, (victim,)), None if mishap == "full disk" else "callback")
    )
    assert wait_for(ranks) == [code if rank == victim else 1 for rank in range(cluster.size)], outputs(ranks)
    if mishap == "full disk":
        assert all("File too large" in rank.output for rank in ranks), outputs(ranks)
    assert_resumes(cluster, family, assert_uninterrupted)


def test_a_rank_that_is_killed_while_the_others_wait_to_save(cluster):
    ranks = cluster.start(Program("zero2", Mishap("batch end", program.die, step=2 * LAST_SAVED_STEP)))
    assert wait_for(ranks) == [1, -signal.SIGKILL], outputs(ranks)
    assert "needs every rank, since they save together, but rank 1 has ended" in ranks[0].output


@exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_a_cut_link(family, two_hosts, assert_uninterrupted):
    """Without namespaces, the second host freezes: it is as silent."""
    cluster = two_hosts()
    ranks = cluster.start(
        Program(family, Mishap("backward", program.wait_for_the_test), "callback", timeout=CUT_TIMEOUT)
    )
    wait_until((cluster.disks[0] / "waiting").exists, ranks)
    if cluster.link:
        cluster.link.cut()
    else:
        for rank in ranks[2:]:
            rank.send(signal.SIGSTOP)
    (cluster.disks[0] / "go").touch()
    start = time.monotonic()
    if not cluster.link:
        wait_for(ranks[:2])
        for rank in ranks[2:]:
            rank.send(signal.SIGCONT)
    codes = wait_for(ranks, 6 * CUT_TIMEOUT)
    print(f"All ranks had ended {time.monotonic() - start:.1f} s after the cut.")
    assert 0 not in codes, outputs(ranks)
    if cluster.link:
        cluster.link.limit(10_000)  # which also mends it
    assert_resumes(cluster, family, assert_uninterrupted)


RESTARTS = [*((family, True) for family in FAMILIES), ("zero2", False)]


@pytest.mark.parametrize(("family", "fork"), sampled(RESTARTS, [("zero2", True)]))
def test_torchrun_restarts_the_job(family, fork, cluster, assert_uninterrupted):
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={cluster.size}", "--max-restarts=1"]
    call = partial(program.torchrun, options, Program(family, Mishap("backward", program.die)), fork)
    agent = cluster.start_on(0, call, {"GLOO_SOCKET_IFNAME": "lo"})
    assert wait_for([agent]) == [0], agent.output
    assert agent.output.count(f"starting at step {LAST_SAVED_STEP}") == cluster.size
    assert_uninterrupted(cluster, family)


INEXACT = [  # under `async`, the other rank then waits to save, and in ModelCheckpoint's own collective
    ("async", "forward", "callback"),
    ("async", "step", "last"),
    ("bytegrad", "backward", "callback"),
    ("decentralized", "step", "callback"),
]


@exhaustive
@pytest.mark.parametrize(("algorithm", "where", "rescue"), INEXACT)
def test_algorithms_that_are_not_exact_end_and_resume(algorithm, where, rescue, cluster):
    ranks = cluster.start(Program("bagua", Mishap(where, program.die), rescue, strategy={"algorithm": algorithm}))
    assert wait_for(ranks) == [1, -signal.SIGKILL], outputs(ranks)
    ranks = cluster.run(Program("bagua", strategy={"algorithm": algorithm}))
    assert all(f"starting at step {LAST_SAVED_STEP}\n" in rank.output for rank in ranks), outputs(ranks)
    assert_same(*cluster.weights(), 0)
