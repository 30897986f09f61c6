import itertools
import os
import sys
from functools import cache, partial

import pytest
import torch

from benchmarks import namespaces
from lightning_zero.comm.loopback import LOOPBACK, free_port
from tests.faults.families import FAMILIES
from tests.models import assert_same

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]

if sys.platform == "linux":
    from tests.faults.nursery import Nursery, outputs, wait_for
    from tests.faults.program import Program


def launcher_variables(launcher, rank, hosts, size):
    """What each launcher tells a rank. None runs here, so nothing but the ranks themselves ends a failed job."""
    host, local = divmod(rank, size // hosts)
    if launcher == "slurm":
        tasks = {"NTASKS": size, "NTASKS_PER_NODE": size // hosts, "NNODES": hosts}
        place = {"PROCID": rank, "LOCALID": local, "NODEID": host, "JOB_ID": 42, "JOB_NAME": "test"}
        return {f"SLURM_{name}": value for name, value in (tasks | place).items()}
    common = {"RANK": rank, "LOCAL_RANK": local, "WORLD_SIZE": size}
    if launcher == "torchrun":
        return common | {"GROUP_RANK": host, "LOCAL_WORLD_SIZE": size // hosts, "TORCHELASTIC_RUN_ID": "test"}
    return common | {"NODE_RANK": host}


class Cluster:
    """One host, or two. With a `link`, they are network namespaces, and otherwise both are on loopback."""

    def __init__(self, nursery, folder, hosts=1, size=2, link=None, shared=True):
        self.nursery, self.folder, self.hosts, self.size, self.link = nursery, folder, hosts, size, link
        self.disks = [folder / f"disk-{0 if shared else host}" for host in range(hosts)]
        self._launches = itertools.count()
        for disk in self.disks:
            disk.mkdir(exist_ok=True)

    def network(self):
        if self.link is not None:
            return self.link.environment() | {"MASTER_PORT": 29500 + next(self._launches)}
        return {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": LOOPBACK, "MASTER_PORT": free_port()}

    def start_on(self, host, call, variables):
        path = f"{self.folder}{os.pathsep}{os.environ['PATH']}"  # for a test's own `scontrol`
        own = {"HOSTS": self.hosts, "DEVICES": self.size // self.hosts, "PATH": path}
        environment = {name: str(value) for name, value in (variables | own).items()}
        log = self.folder / f"log-{next(self._launches)}.txt"
        return self.nursery.start(call, log, environment, self.disks[host], self.link and self.link.hosts[host])

    def start(self, call, launcher="torchrun"):
        network, per_host = self.network(), self.size // self.hosts
        return [
            self.start_on(rank // per_host, call, network | launcher_variables(launcher, rank, self.hosts, self.size))
            for rank in range(self.size)
        ]

    def run(self, call, launcher="torchrun"):
        """To a good end."""
        ranks = self.start(call, launcher)
        assert wait_for(ranks, 300) == [0] * self.size, outputs(ranks)
        return ranks

    def fail(self, call):
        """To a bad end, in every rank."""
        ranks = self.start(call)
        assert wait_for(ranks) == [1] * self.size, outputs(ranks)
        return ranks

    def weights(self, folder="."):
        disks = (self.disks[rank * self.hosts // self.size] for rank in range(self.size))
        return [torch.load(disk / folder / f"weights-{rank}.pt") for rank, disk in enumerate(disks)]


@pytest.fixture(scope="package")
def nursery():
    nursery = Nursery()
    yield nursery
    nursery.close()


@pytest.fixture
def cluster(nursery, tmp_path, request):
    """One host, with as many ranks as the test's `family` needs."""
    family = request.getfixturevalue("family") if "family" in request.fixturenames else "zero2"
    yield Cluster(nursery, tmp_path, size=FAMILIES[family].size)
    nursery.end_all()


@pytest.fixture
def two_hosts(nursery, tmp_path):
    """Makes two hosts of two ranks."""
    if namespaces.why_unavailable():
        yield partial(Cluster, nursery, tmp_path, 2, 4)
        nursery.end_all()
        return
    with namespaces.two_hosts() as link:
        yield partial(Cluster, nursery, tmp_path, 2, 4, link)
        nursery.end_all()


@pytest.fixture(scope="package")
def assert_uninterrupted(nursery, tmp_path_factory):
    """Checks that every rank has ended with the very weights of a run that nothing disturbed."""

    @cache
    def uninterrupted(family, size, hosts, **trainer):
        cluster = Cluster(nursery, tmp_path_factory.mktemp("uninterrupted"), hosts, size)
        cluster.run(Program(family, trainer=trainer))
        return cluster.weights()

    def check(cluster, family, **trainer):
        tolerance = 0 if FAMILIES[family].resumes_exactly else FAMILIES[family].tolerance
        assert_same(cluster.weights(), uninterrupted(family, cluster.size, cluster.hosts, **trainer), tolerance)

    return check
