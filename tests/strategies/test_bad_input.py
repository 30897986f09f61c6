from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn

from lightning_zero import ZeroStrategy
from lightning_zero.testing import spawn
from tests.models import (
    ManualModule,
    Module,
    Net,
    ValidatedModule,
    loss_of,
    momentum_sgd,
    quiet_trainer,
)
from tests.ranks import on_ranks


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stage": 0}, "`stage` must be 1"),
        ({"stage": "2"}, "`stage` must be 1"),
        ({"stage": True}, "`stage` must be 1"),
        ({"bucket_size_mb": 0}, "positive number"),
        ({"bucket_size_mb": float("nan")}, "positive number"),
        ({"reduce_dtype": torch.int8}, "float16, bfloat16"),
        ({"optimizer_kind": "rowwise"}, '"elementwise", "tensorwise", "global"'),
        ({"full_gradients": "yes"}, "True, False or None"),
        ({"units": ["Layer"]}, "None below stage 3"),
        ({"stage": 3, "units": [3]}, "a list of module classes or names"),
        ({"master_weights": 1}, "True or False"),
        ({"rank_timeout": 5}, "timedelta"),
        ({"gather_after_run": "no"}, "True, False or None"),
        ({"timeout": 30}, "timedelta"),
        ({"start_method": "thread"}, "popen, spawn"),
        ({"bucket_cap_mb": 25}, "called `bucket_size_mb`"),
        ({"stgae": 2}, "no argument `stgae`. Its arguments are stage"),
    ],
)
def test_wrong_argument(arguments, message):
    with pytest.raises(MisconfigurationException, match=message):
        ZeroStrategy(**arguments)


def test_missing_distributed_package():
    missing = mock.patch.object(dist, "is_available", return_value=False)
    with missing, pytest.raises(MisconfigurationException, match=r"no `torch\.distributed`"):
        quiet_trainer("zero2")


def test_missing_backend():
    trainer = quiet_trainer(ZeroStrategy(process_group_backend="carrier-pigeon"), devices=1)
    with pytest.raises(
        MisconfigurationException, match=r"no distributed backend 'carrier-pigeon'.*process_group_backend"
    ):
        trainer.fit(Module())


def test_mps():
    accelerator = "pytorch_lightning.accelerators.MPSAccelerator"
    with (
        mock.patch(f"{accelerator}.is_available", return_value=True),
        mock.patch(f"{accelerator}.get_parallel_devices", return_value=[torch.device("mps", 0)]),
        mock.patch(f"{accelerator}.parse_devices", return_value=[0]),
        pytest.raises(MisconfigurationException, match=r'MPS.*accelerator="cpu"'),
    ):
        quiet_trainer("zero2", accelerator="mps", devices=1)


def test_ranks_that_differ_all_raise_and_can_go_on():
    def body(rank):
        def refused(module, message, entry="fit"):
            with pytest.raises(MisconfigurationException, match=message):
                getattr(quiet_trainer("zero2"), entry)(module)

        wider = ValidatedModule()
        wider.net.last = nn.Linear(11, 3 + (rank == 2))
        for entry in "fit", "validate":
            refused(wider, r"rank 0 has net.last.weight of shape \(3, 11\).* rank 2 has .*\(4, 11\)", entry)
        refused(Module(Net(depth=2 + rank)), "models differ")
        refused(Module(Net().requires_grad_(rank == 0)), "frozen")
        refused(Module(optimizer=lambda p: momentum_sgd(list(p)[rank:])), "same optimizers on every rank")
        refused(Module(nn.LazyLinear(3) if rank else nn.Linear(6, 3)), "On rank 1: .*lazy module")
        trainer = quiet_trainer("zero2")
        trainer.fit(Module())
        return trainer.global_step

    assert on_ranks(body, 3) == [8] * 3


def test_step_after_a_backward_that_lightning_did_not_see():
    class Bypasses(ManualModule):
        def training_step(self, batch, index):
            loss_of(self, batch).backward()
            self.optimizers().step()

    def body():
        for name in "zero1", "zero2":
            with pytest.raises(RuntimeError, match=r"differ between ranks.*manual_backward"):
                quiet_trainer(name).fit(Bypasses())

    spawn(body)
