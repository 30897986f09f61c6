from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_zero import _private_torch
from lightning_zero.comm.mesh import Mesh, Partition, Topology
from lightning_zero.errors import SetupError
from lightning_zero.testing import spawn


def subgroups_of_a_gloo_world_with_a_bound_device(rank):
    """Lightning binds the rank's GPU, also for gloo."""
    dist.group.WORLD.bound_device_id = device = torch.device("cpu", 0)
    assert Partition(((0,), (1,))).new_group(timedelta(seconds=60)).size() == 1
    assert dist.group.WORLD.bound_device_id == device
    dist.group.WORLD.bound_device_id = None


def gloo_beside_nccl(rank):
    axis = Mesh.of(Topology(2)).tensor.connect(torch.device("cpu"))
    failing = mock.patch.object(_private_torch, "new_gloo_group", side_effect=RuntimeError("no address"))
    with failing, pytest.raises(SetupError, match=r"(?s)no address.*GLOO_SOCKET_IFNAME"):
        axis.connect_on_cpu()
    with mock.patch.dict("os.environ") as environment:
        environment.pop("GLOO_SOCKET_IFNAME", None)
        with mock.patch.object(_private_torch, "new_gloo_group", wraps=_private_torch.new_gloo_group) as connect:
            axis.connect_on_cpu()
    assert connect.call_args.args[-1] == "127.0.0.1"
    assert torch.cat(axis.all_gather_on_cpu(torch.tensor([rank]), "A test", None, str)).tolist() == [0, 1]


def test_groups_that_a_gpu_job_needs():
    def body(rank):
        subgroups_of_a_gloo_world_with_a_bound_device(rank)
        gloo_beside_nccl(rank)

    spawn(body)
