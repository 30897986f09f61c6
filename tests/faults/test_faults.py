"""Every process ends, the last checkpoint is whole, and resuming reaches the uninterrupted run's weights."""

import itertools
import signal
import time
from functools import partial

import pytest

from tests.faults import program
from tests.faults.families import FAMILIES, sampled
from tests.faults.nursery import outputs, wait_for, wait_until
from tests.faults.program import LAST_SAVED_STEP, Mishap, Program

MISHAPS = {
    "killed in forward": Mishap("forward", program.die),
    "killed in backward": Mishap("backward", program.die),
    "killed in the step": Mishap("step", program.die),
    "killed in a save": Mishap("save", program.die_while_writing, ranks=(0,)),
    "full disk": Mishap("save", program.fill_the_disk, ranks=(0,)),
}
SAMPLE = [
    ("zero3", "killed in forward"),
    ("zero2", "killed in backward"),
    ("zero1", "killed in the step"),
    ("zero3", "killed in a save"),
    ("zero2", "full disk"),
]
CUT_TIMEOUT = 10


def assert_resumes(cluster, family, assert_uninterrupted):
    ranks = cluster.run(Program(family))
    assert all(f"starting at step {LAST_SAVED_STEP}\n" in rank.output for rank in ranks), outputs(ranks)
    assert_uninterrupted(cluster, family)


@pytest.mark.parametrize(("family", "mishap"), sampled(list(itertools.product(FAMILIES, MISHAPS)), SAMPLE))
def test_a_fault_costs_only_the_steps_since_the_checkpoint(family, mishap, cluster, assert_uninterrupted):
    ranks = cluster.start(Program(family, MISHAPS[mishap], rescue=None if mishap == "full disk" else "callback"))
    expected = {"killed in a save": [-signal.SIGXFSZ, 1], "full disk": [1, 1]}.get(mishap, [1, -signal.SIGKILL])
    assert wait_for(ranks) == expected, outputs(ranks)
    if mishap == "full disk":
        assert all("File too large" in rank.output for rank in ranks), outputs(ranks)
    assert_resumes(cluster, family, assert_uninterrupted)


@pytest.mark.parametrize("family", sampled(FAMILIES, ["zero3"]))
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


@pytest.mark.parametrize("family", sampled(FAMILIES, ["zero2"]))
def test_torchrun_restarts_the_job(family, cluster, assert_uninterrupted):
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    call = partial(program.torchrun, options, Program(family, MISHAPS["killed in backward"]))
    agent = cluster.start_on(0, call, {"GLOO_SOCKET_IFNAME": "lo"})
    assert wait_for([agent]) == [0], agent.output
    assert agent.output.count(f"starting at step {LAST_SAVED_STEP}") == 2
    assert_uninterrupted(cluster, family)
