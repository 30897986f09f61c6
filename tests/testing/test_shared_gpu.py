"""Several ranks on one GPU. Where there is none, torch is told of one, and the real Lightning places the ranks."""

import argparse
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.accelerators import AcceleratorRegistry

from lightning_zero.cli import demo
from lightning_zero.cli.measure import describe
from lightning_zero.cli.training import Workload
from lightning_zero.comm.loopback import rank_environment
from lightning_zero.launch import launcher, worker
from lightning_zero.strategies.shared_gpu import let_trainers_share_gpus
from lightning_zero.testing import RunIf, mock_backend, spawn
from tests.ranks import on_ranks, only_on_gpu


@pytest.fixture
def set_gpus(monkeypatch):
    def set_gpus(count):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(dist, "is_nccl_available", lambda: True)

    with mock.patch.dict(AcceleratorRegistry):
        yield set_gpus


def test_ranks_that_share_a_gpu_pose_as_hosts_that_have_only_loopback(set_gpus):
    set_gpus(1)
    inherited = {"NCCL_HOSTID": "one", "NCCL_SOCKET_IFNAME": "eth0", "NCCL_NET": "IB", "NCCL_DEBUG": "INFO"}
    environments = [rank_environment(inherited, rank, 3) for rank in range(3)]
    assert len({each["NCCL_HOSTID"] for each in environments}) == 3
    for each in environments:
        assert (each["NCCL_NET"], each["NCCL_SOCKET_IFNAME"], each["GLOO_SOCKET_IFNAME"]) == ("Socket", "lo", "lo")
        assert each["NCCL_DEBUG"] == "INFO"


def test_ranks_with_a_gpu_each_keep_their_fast_links(set_gpus):
    set_gpus(2)
    assert rank_environment({}, 1, 2).keys() == {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"}


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
@pytest.mark.parametrize(("gpus", "indices"), [(1, [0, 0, 0]), (2, [0, 1, 0]), (4, [0, 1, 2])])
def test_a_trainer_deals_the_gpus_out(set_gpus, package, gpus, indices):
    lightning = pytest.importorskip(package)
    set_gpus(gpus)
    with mock.patch.dict(lightning.accelerators.AcceleratorRegistry), mock_backend(world_size=3, rank=2):
        let_trainers_share_gpus(3)
        for name in "ddp", "zero2":
            strategy = lightning.Trainer(strategy=name, accelerator="gpu", devices=3, barebones=True).strategy
            assert [device.index for device in strategy.parallel_devices] == indices
            assert (strategy.root_device, strategy.world_size) == (torch.device("cuda", indices[2]), 3)
            assert strategy._get_process_group_backend() == "nccl"


def test_a_spawned_rank_joins_on_the_shared_gpu(set_gpus, tmp_path):
    set_gpus(1)
    with (
        mock.patch.object(torch.cuda, "set_device") as set_device,
        mock.patch.object(dist, "init_process_group") as join,
        mock.patch.object(worker, "let_trainers_share_gpus") as share,
    ):
        worker._join_process_group(worker.World(2, 0, "nccl", str(tmp_path / "store")), rank=1)
    assert set_device.call_args.args[0] == join.call_args.kwargs["device_id"] == torch.device("cuda", 0)
    share.assert_called_once_with(2)


@pytest.mark.parametrize("gpus", [0, 1])
def test_one_gpu_meets_the_need_for_nccl_and_not_for_two_gpus(set_gpus, gpus):
    set_gpus(gpus)
    assert (RunIf(nccl=True).args, RunIf(min_gpus=2).args) == ((gpus == 0,), (True,))


def test_nccl_without_a_gpu_names_the_mark(set_gpus):
    set_gpus(0)
    with mock.patch.object(dist, "is_backend_available"), pytest.raises(RuntimeError, match=r"RunIf\(nccl=True\)"):
        spawn(print, backend="nccl")


@pytest.mark.parametrize(
    ("gpus", "flags", "expected"), [(0, [], "cpu"), (1, [], "cuda"), (1, ["--accelerator=cpu"], "cpu")]
)
def test_the_demo_takes_a_single_gpu_and_says_that_it_is_shared(set_gpus, gpus, flags, expected):
    set_gpus(gpus)
    demo.configure(parser := argparse.ArgumentParser())
    assert demo._device_type(parser.parse_args(flags)) == expected
    assert ("Ranks share a GPU" in describe(Workload(b"", demo.SHAPE, 1, 2, expected))) == (expected == "cuda")
    assert ("NCCL_HOSTID" in launcher._fresh_environment(worker.World(2, port=1), rank=1)) == (gpus == 1)


@only_on_gpu
def test_real_ranks_add_up_on_their_gpus(device):
    def body(rank):
        dist.all_reduce(total := torch.tensor(rank + 1, device=device))
        return total.item(), total.device.index

    assert on_ranks(body, device=device) == [(3, rank % torch.cuda.device_count()) for rank in range(2)]
