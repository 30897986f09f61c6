"""Two hosts of two ranks, with a disk each or one for both."""

import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from lightning_zero.checkpoint import resume
from tests.faults import program
from tests.faults.families import FAMILIES, exhaustive, sampled
from tests.faults.nursery import outputs, wait_for
from tests.faults.program import BATCHES, EPOCHS, LAST, LAST_SAVED_STEP, Mishap, Program
from tests.models import assert_same, batches, loss_of, momentum_sgd

pytestmark = pytest.mark.slow


def assert_as_plain_torch(cluster, name, folder="."):
    family = FAMILIES[name]
    torch.manual_seed(0)
    net, count = family.net(), cluster.size // family.peers
    optimizer = momentum_sgd(net.parameters())
    for joined in EPOCHS * list(zip(*(batches(BATCHES, rank) for rank in range(count)), strict=True)):
        optimizer.zero_grad()
        (sum(loss_of(net, batch) for batch in joined) / count).backward()
        optimizer.step()
    expected = {f"net.{key}": value for key, value in net.state_dict().items()}
    assert_same(cluster.weights(folder), [expected] * cluster.size, family.tolerance, name)


def stop_and_resume(names):
    resume.CHUNK_BYTES = 5000
    program.in_turn({name: Program(name, trainer={"max_epochs": 1}) for name in names})
    program.in_turn({name: Program(name) for name in names})


SETUPS = [("torchrun", "own disks"), ("slurm", "shared"), ("lightning", "own disks")]


@pytest.mark.parametrize(("launcher", "disks"), sampled(SETUPS, SETUPS[:1]))
def test_every_strategy_trains_and_resumes(launcher, disks, two_hosts):
    cluster = two_hosts(shared=disks == "shared")
    names = sampled(FAMILIES, ["zero3", "moe_ep", "tensor", "shard_size"])
    names = [name for name in names if disks == "shared" or FAMILIES[name].writer == 0]
    ranks = cluster.run(partial(stop_and_resume, names), launcher)
    assert [rank.output.count(f"starting at step {LAST_SAVED_STEP}\n") for rank in ranks] == [len(names)] * 4
    for name in names:
        assert_as_plain_torch(cluster, name, name)
    if disks == "own disks":
        assert {path.name for path in cluster.disks[1].rglob("*") if path.is_file()} == {"weights-2.pt", "weights-3.pt"}
    if cluster.link:
        assert all(host.sent_bytes() > 10_000 * len(names) for host in cluster.link.hosts)


def resume_in_every_way():
    """In one launch: these failures leave the ranks able to go on."""
    misconfiguration = FAMILIES["zero2"].strategy()._misconfiguration
    rank, first_disk = int(os.environ["RANK"]), Path("..", "disk-0")
    Program("zero2", trainer={"max_epochs": 1})()
    if rank == 2:
        shutil.copy(first_disk / LAST, "stale.ckpt")
    Program("zero2", resume=str(LAST), trainer={"max_epochs": 2})()

    if rank == 2:
        program.fill_the_disk()
    with pytest.raises(misconfiguration, match=r"could not be copied.*On rank 2.*File too large"):
        Program("zero2")()

    with pytest.raises(misconfiguration, match=r"on rank 0, .* step 8, and on rank 2, stale.ckpt is from step 4"):
        Program("zero2", resume=str(LAST) if rank < 2 else "stale.ckpt")()

    Program("zero2", resume=None if rank < 2 else "stale.ckpt")()


def test_hosts_that_find_different_files(two_hosts):
    cluster = two_hosts(shared=False)
    ranks = cluster.run(resume_in_every_way)
    assert [rank.output.count(f"starting at step {LAST_SAVED_STEP}\n") for rank in ranks] == [2] * 4
    assert_as_plain_torch(cluster, "zero2")
    assert not list(cluster.disks[1].glob(".*"))


@exhaustive
def test_torchrun_restarts_a_job_on_two_hosts(two_hosts):
    cluster = two_hosts(shared=False)
    network, agents = cluster.network(), []
    address, port = network.pop("MASTER_ADDR"), network.pop("MASTER_PORT")
    for host in range(2):
        own = cluster.link.hosts[host].address if cluster.link else address
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={address}:{port}", f"--rdzv-conf=is_host={1 - host}"]
        options = [*meeting, f"--local-addr={own}", "--nnodes=2", "--nproc-per-node=2", "--max-restarts=2"]
        call = partial(program.torchrun, options, Program("zero3", Mishap("backward", program.die, (3,))))
        agents.append(cluster.start_on(host, call, network))
    assert wait_for(agents, 300) == [0, 0], outputs(agents)
    assert [agent.output.count(f"starting at step {LAST_SAVED_STEP}") for agent in agents] == [2, 2]
    assert_as_plain_torch(cluster, "zero3")


def run_as_script(call):
    os.execv(sys.executable, [sys.executable, program.script_of(call)])


@exhaustive
def test_lightnings_launcher_on_two_hosts(two_hosts):
    """It starts each host's second rank. In the end SIGTERM reaches only that one."""
    cluster, names = two_hosts(), ["zero2", "sharded"]
    stopped = Program("zero3", Mishap("backward", partial(signal.raise_signal, signal.SIGTERM), (3,)), "callback")
    programs = {name: Program(name) for name in names} | {"end": stopped}
    in_folders = {cluster.disks[0] / name: each for name, each in programs.items()}
    call = partial(run_as_script, partial(program.in_turn, in_folders))
    network = cluster.network()
    firsts = [cluster.start_on(host, call, network | {"NODE_RANK": host}) for host in range(2)]
    assert wait_for(firsts, 300) == [0, 0], outputs(firsts)
    for name in names:
        assert_as_plain_torch(cluster, name, name)
    assert torch.load(cluster.disks[0] / "end/checkpoints/on_exception.ckpt")["global_step"] == program.MISHAP_STEP + 1
