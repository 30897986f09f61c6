import copy
import gc

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import OnExceptionCheckpoint
from pytorch_lightning.plugins import AsyncCheckpointIO
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn

from lightning_zero import ZeroStrategy
from lightning_zero.testing import spawn
from tests.checkpoint.tools import full_disk
from tests.models import (
    TINY_BUCKET_MB,
    Module,
    Net,
    assert_same,
    blunt_adam,
    momentum_sgd,
    quiet_trainer,
)
from tests.ranks import on_ranks


def train(strategy, path, epochs=1, resume=None, optimizer=blunt_adam, **arguments):
    torch.manual_seed(0)
    if isinstance(strategy, int):
        strategy = ZeroStrategy(strategy, bucket_size_mb=TINY_BUCKET_MB)
    trainer = quiet_trainer(strategy, max_epochs=epochs, **arguments)
    trainer.fit(Module(optimizer=optimizer), ckpt_path=resume)
    trainer.save_checkpoint(path)
    return trainer


@pytest.mark.parametrize("optimizer", [blunt_adam, torch.optim.Adafactor], ids=["elementwise", "tensorwise"])
def test_resume_across_strategies_and_world_sizes(optimizer, tmp_path, device):
    def leg(strategy, epoch, name):
        path = tmp_path / f"{name}.ckpt"
        train(strategy, path, epoch, path if epoch > 1 else None, optimizer)

    for epoch, (strategy, world_size) in enumerate([(2, 2), (1, 3), ("ddp", 2), (3, 4), (2, 1), (3, 3), (1, 2)], 1):
        on_ranks(
            lambda *args: (leg(*args, "ours"), leg("ddp", args[1], "ddp")),
            world_size,
            args=(strategy, epoch),
            device=device,
        )
        assert_same(*(torch.load(tmp_path / f"{name}.ckpt", weights_only=True) for name in ("ours", "ddp")))
    assert b"lightning_zero" not in (tmp_path / "ours.ckpt").read_bytes()


@pytest.mark.parametrize("stage", [2, 3])
def test_resume_is_exact(stage, tmp_path, device):
    def body():
        train(stage, tmp_path / "whole.ckpt", epochs=2)
        train(stage, tmp_path / "half.ckpt")
        train(stage, tmp_path / "resumed.ckpt", epochs=2, resume=tmp_path / "half.ckpt")

    on_ranks(body, 3, device=device)
    whole, resumed = (torch.load(tmp_path / f"{name}.ckpt") for name in ("whole", "resumed"))
    assert_same(
        [resumed["state_dict"], resumed["optimizer_states"]], [whole["state_dict"], whole["optimizer_states"]], 0
    )


def test_asynchronous_saving(tmp_path, device):
    def body():
        train("ddp", tmp_path / "ddp.ckpt")
        train(2, tmp_path / "ours.ckpt", plugins=AsyncCheckpointIO()).strategy.checkpoint_io.teardown()

    on_ranks(body, device=device)
    assert_same(torch.load(tmp_path / "ours.ckpt"), torch.load(tmp_path / "ddp.ckpt"))


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_a_checkpoint_that_does_not_fit_changes_nothing(name, tmp_path):
    good = tmp_path / "good.ckpt"

    def refused(module, message, path=good, error=MisconfigurationException):
        before = copy.deepcopy(module.state_dict())
        with pytest.raises(error, match=message):
            quiet_trainer(name).fit(module, ckpt_path=path)
        assert_same(module.state_dict(), before, 0)

    def body(rank):
        train(2, good).save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
        (broken := tmp_path / f"broken{rank}.ckpt").write_bytes(good.read_bytes()[:1000])
        wider = Module(optimizer=blunt_adam)
        wider.net.last = nn.Linear(11, 4)
        refused(wider, r"(?s)does not fit the model.*size mismatch for net.last.weight")
        refused(Module(Net(depth=4), blunt_adam), r"(?s)Missing key.*strict_loading")
        refused(Module(optimizer=lambda p: blunt_adam(list(p)[1:])), r"groups of \[16\].*has \[15\]")
        refused(Module(optimizer=lambda p: blunt_adam(list(p)[::-1])), "same parameters, in the same order")
        refused(Module(optimizer=momentum_sgd), r"(?s)not that of a SGD.*load_from_checkpoint")
        refused(Module(optimizer=blunt_adam), "only the model", tmp_path / "weights.ckpt", KeyError)
        refused(Module(optimizer=blunt_adam), "On rank 1: .*could not be read", broken if rank else good)
        missing = (tmp_path / "nowhere.ckpt", FileNotFoundError) if rank else (good,)
        refused(Module(optimizer=blunt_adam), "nowhere.ckpt", *missing)

    on_ranks(body)


def test_a_failed_save_raises_everywhere_and_keeps_the_earlier_file(tmp_path):
    path = tmp_path / "model.ckpt"

    def body(rank):
        trainer = train(2, path)
        earlier = path.read_bytes()
        with full_disk(), pytest.raises(MisconfigurationException if rank else OSError, match="No space"):
            trainer.save_checkpoint(path)
        assert path.read_bytes() == earlier
        assert list(tmp_path.iterdir()) == [path]
        dist.barrier()
        trainer.save_checkpoint(path)

    on_ranks(body)


def test_saving_on_rank_0_alone_is_an_error_once_the_other_rank_has_ended(tmp_path):
    def body(rank):
        gc.disable()  # the connections must close without the collector's help
        trainer = train(2, tmp_path / "first.ckpt")
        if rank == 0:
            with pytest.raises(RuntimeError, match="rank 1 has ended"):
                trainer.save_checkpoint(tmp_path / "alone.ckpt")
        else:
            dist.destroy_process_group()

    spawn(body)
    assert not (tmp_path / "alone.ckpt").exists()


def test_saving_when_every_rank_raises(tmp_path):
    class Fails(Module):
        def on_train_epoch_end(self):
            raise KeyError("the user's own")

    def body():
        for name in "ddp", "zero2", "zero3":
            torch.manual_seed(0)
            trainer = quiet_trainer(
                name,
                callbacks=[OnExceptionCheckpoint(tmp_path, name)],
                enable_checkpointing=True,
                default_root_dir=tmp_path,
            )
            with pytest.raises(KeyError, match="the user's own"):
                trainer.fit(Fails(optimizer=blunt_adam))

    on_ranks(body)
    expected, *ours = (torch.load(tmp_path / f"{name}.ckpt") for name in ("ddp", "zero2", "zero3"))
    for saved in ours:
        assert_same(
            [saved["state_dict"], saved["optimizer_states"]], [expected["state_dict"], expected["optimizer_states"]]
        )
