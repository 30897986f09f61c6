import errno
import io
import os
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from pytorch_lightning import Callback

from lightning_zero import ZeroStrategy
from lightning_zero.checkpoint.reader import ShardedCheckpoint
from lightning_zero.checkpoint.storage import StoragePath
from tests.models import TINY_BUCKET_MB, Module, assert_same, blunt_adam, quiet_trainer
from tests.ranks import on_ranks

FIXTURES = Path(__file__).with_name("fixtures")


def run_cases(cases, tmp_path, device="cpu"):
    def body():
        for number, case in enumerate(cases):
            (folder := tmp_path / str(number)).mkdir(exist_ok=True)
            dist.barrier()
            case(folder)

    on_ranks(body, device=device)


def on_rank_0(function, *args):
    dist.barrier()
    if dist.get_rank() == 0:
        function(*args)
    dist.barrier()


def saving_to(path):
    return At(on_train_end=lambda trainer: trainer.save_checkpoint(path))


def flip_a_bit(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)


def sharded(stage=2, **arguments):
    return ZeroStrategy(stage, checkpoint_format="sharded", bucket_size_mb=TINY_BUCKET_MB, **arguments)


def fit(strategy, module_class=Module, resume=None, **arguments):
    torch.manual_seed(0)
    trainer = quiet_trainer(strategy, **({"max_epochs": 1} | arguments))
    trainer.fit(module_class(optimizer=blunt_adam), ckpt_path=resume)
    return trainer


def read(path, weights_only=True):
    """Either format."""
    if (place := StoragePath(path)).is_directory():
        return ShardedCheckpoint(place).load(weights_only=weights_only)
    with place.files.open(place.path) as file:
        return torch.load(file, weights_only=weights_only)


def assert_same_state(actual, expected, tolerance=1e-5):
    keys = [key for key in ("global_step", "state_dict", "optimizer_states") if key in expected]
    assert_same({key: actual[key] for key in keys}, {key: expected[key] for key in keys}, tolerance)


class At(Callback):
    """At(on_train_end=function) calls function(trainer) there."""

    def __init__(self, **hooks):
        for name, function in hooks.items():
            setattr(self, name, lambda trainer, *_, function=function, **__: function(trainer))


class _FileOnAFullDisk(io.BufferedWriter):
    def write(self, data):
        if self.tell() + len(data) > 3000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return super().write(data)


def failing(name, code=errno.ENOSPC):
    error = OSError(code, os.strerror(code))
    return mock.patch.object(os, name, side_effect=error) if dist.get_rank() == 1 else nullcontext()


def full_disk():
    """A real limit on file sizes would also stop the store that `spawn` keeps in a file."""

    def limited(path, mode="r", *args, real=open, **kwargs):
        return _FileOnAFullDisk(io.FileIO(path, "w")) if mode == "wb" else real(path, mode, *args, **kwargs)

    return mock.patch("builtins.open", limited)
