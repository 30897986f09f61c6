"""The copies to and from the host and the disk, under `fake_cuda`, which fails on any race or mixed-up device."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from lightning_zero import full_state_dict, no_sync, shard
from lightning_zero.core.offload import transfers
from lightning_zero.core.offload.transfers import Transfers
from lightning_zero.testing import spawn
from tests.comm.fake_cuda import fake_cuda, mutated
from tests.models import Net, assert_same, batches, loss_of

WINDOW_MB = 256 / 2**20  # it cuts a layer's weight in two


def train(after=lambda what: None, foreach=None, dtype=torch.float32, **arguments):
    """With `foreach`, the optimizer runs on the device. In each step the user also writes to a weight."""
    torch.manual_seed(0)
    model = Net(depth=2).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.8, foreach=foreach)
    shard(model, optimizer, bucket_size_mb=WINDOW_MB, master_weights=dtype != torch.float32, **arguments)
    for step in range(2):
        optimizer.zero_grad()
        model.last.bias.data.mul_(0.5)
        after("the user's write")
        for index, (x, y) in enumerate(batches(2, seed=step)):
            with nullcontext() if index else no_sync(model):
                loss_of(model, (x.to(dtype), y)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        after("the passes")
        optimizer.step()
    return full_state_dict(model)


def check(**arguments):
    stalls = []
    with fake_cuda() as gpu:
        weights = train(lambda what: stalls.append(list(gpu.stalls)), **arguments)
    plain = {name: value for name, value in arguments.items() if not name.startswith("offload")}
    assert_same(weights, train(**plain), 1e-2 if "dtype" in arguments else 1e-5, str(arguments))
    return stalls[3][len(stalls[2]) :]


def test_copies_are_ordered(disk):
    def body():
        for place in True, disk:
            stalls = check(stage=2, offload_optimizer=place)
            assert place is disk or not stalls, f"the host waits at {stalls[0]}"
            check(stage=3, offload_optimizer=place, offload_parameters=place, foreach=True)
            check(stage=3, offload_optimizer=place, offload_parameters=True, dtype=torch.bfloat16)
        check(stage=3, offload_parameters=disk)
        check(stage=3, offload_optimizer=True)

    spawn(body)


def test_the_fake_catches_a_removed_wait(disk):
    device_step = {"stage": 2, "offload_optimizer": True, "foreach": True}
    mutations = [
        ((Transfers, "_copy", "[after, *downloads]", "downloads"), device_step, "`copy_` on a side stream"),
        ((Transfers, "_copy", "[after, *downloads]", "[after]"), device_step, "reads memory in use by `copy_`"),
        ((Transfers, "_fetch_to_host", ".synchronize", ".query"), {"offload_optimizer": True}, "on the host reads"),
        (
            (transfers, "_write", "_wait_on_host(", "list("),
            {"offload_optimizer": disk},
            "the disk's write` on the host",
        ),
    ]

    def body():
        for mutation, arguments, complaint in mutations:
            with mutated(*mutation), pytest.raises(AssertionError, match=complaint), fake_cuda():
                train(**arguments)

    spawn(body, 1)
