"""Sharded checkpoints in a Trainer. Each test runs many cases on one pair of ranks."""

import copy
import os
import pickle
import shutil
import signal
import threading
import time
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.dirfs import DirFileSystem
from pytorch_lightning.callbacks import EMAWeightAveraging, ModelCheckpoint
from pytorch_lightning.plugins import AsyncCheckpointIO, TorchCheckpointIO
from pytorch_lightning.tuner import Tuner
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lightning_zero import ZeroStrategy, _private_torch, full_state_dict
from lightning_zero.checkpoint import background, storage, writer
from lightning_zero.testing import RunIf, spawn
from tests.checkpoint.tools import (
    At,
    assert_same_state,
    fit,
    flip_a_bit,
    full_disk,
    on_rank_0,
    read,
    run_cases,
    saving_to,
    sharded,
)
from tests.models import (
    Module,
    Net,
    ValidatedModule,
    assert_same,
    blunt_adam,
    quiet_trainer,
)


def resumes_like_ddp(stage, folder):
    fit("ddp", max_epochs=2).save_checkpoint(folder / "ddp.ckpt")
    fit(sharded(stage), callbacks=saving_to(folder / "a.ckpt"))
    sizes = [sum(file.stat().st_size for file in folder.glob(f"a.ckpt/*_{rank}_*.distcp")) for rank in range(2)]
    assert min(sizes) > max(sizes) / 3
    for strategy in sharded(stage), "zero2", "zero3":
        fit(strategy, resume=folder / "a.ckpt", max_epochs=2).save_checkpoint(folder / "b.ckpt")  # over either format
        assert_same_state(read(folder / "b.ckpt"), read(folder / "ddp.ckpt"))
    dist.barrier()
    assert sorted(os.listdir(folder)) == ["a.ckpt", "b.ckpt", "ddp.ckpt"]


def loads_into_a_meta_model_and_evaluates(folder):
    trainer = fit(sharded(2), ValidatedModule)
    trainer.save_checkpoint(folder / "a.ckpt", weights_only=True)
    with torch.device("meta"):
        module = ValidatedModule()
    loss = quiet_trainer("zero3").validate(module, ckpt_path=folder / "a.ckpt", verbose=False)
    assert_same(loss, trainer.validate(trainer.lightning_module, verbose=False))
    assert_same(full_state_dict(module), trainer.lightning_module.state_dict(), 0)


def hooks_can_rename_drop_add_and_change(folder):
    class Hooked(Module):
        def on_save_checkpoint(self, checkpoint):
            weights = checkpoint["state_dict"]
            with pytest.raises(RuntimeError, match="no rank has this tensor whole"):
                weights["net.last.bias"].half()
            if self.global_rank == 0:
                weights["renamed"] = weights.pop("net.last.weight")
                del weights["net.first.bias"]
                checkpoint["large"] = [torch.arange(50_000)]

        def on_load_checkpoint(self, checkpoint):
            weights = checkpoint["state_dict"]
            weights["net.last.weight"], weights["net.first.bias"] = weights.pop("renamed"), torch.ones(11)
            weights["net.first.weight"][0] = 7
            assert checkpoint["large"][0].equal(torch.arange(50_000))

    expected = fit(sharded(3), Hooked, callbacks=saving_to(folder / "a.ckpt")).lightning_module.state_dict()
    expected["net.first.bias"][:], expected["net.first.weight"][0] = 1, 7
    assert_same(fit("zero3", Hooked, folder / "a.ckpt").lightning_module.state_dict(), expected, 0)


def weight_averaging_resumes(folder):
    fit("ddp", max_epochs=2, callbacks=[EMAWeightAveraging(decay=0.5), saving_to(folder / "ddp.ckpt")])
    fit(sharded(), callbacks=[saving_to(folder / "a.ckpt"), EMAWeightAveraging(decay=0.5)])
    callbacks = [EMAWeightAveraging(decay=0.5), saving_to(folder / "a.ckpt")]
    fit(sharded(), resume=folder / "a.ckpt", max_epochs=2, callbacks=callbacks)
    assert_same_state(read(folder / "a.ckpt"), read(folder / "ddp.ckpt"))


def the_learning_rate_finder_restores_the_weights(folder):
    module = Module(optimizer=blunt_adam)
    before = copy.deepcopy(fit("ddp", lambda optimizer: module).lightning_module.state_dict())
    trainer = quiet_trainer(sharded(3), plugins=AsyncCheckpointIO(), default_root_dir=folder)
    Tuner(trainer).lr_find(module, num_training=3, update_attr=False)
    assert_same(module.state_dict(), before, 0)
    dist.barrier()
    assert not os.listdir(folder)


def test_saves_and_resumes(tmp_path, device):
    cases = [partial(resumes_like_ddp, stage) for stage in (1, 2, 3)]
    cases += [loads_into_a_meta_model_and_evaluates, hooks_can_rename_drop_add_and_change, weight_averaging_resumes]
    run_cases([*cases, the_learning_rate_finder_restores_the_weights], tmp_path, device)


class Bucket(DirFileSystem):
    """Not a local file system to us, yet one that all ranks see."""

    protocol = "bucket"

    def __init__(self, **_):
        super().__init__(os.environ["BUCKET"], fsspec.filesystem("file"), skip_instance_cache=True)


def use_as_bucket(folder):
    os.environ["BUCKET"], Bucket.cachable = str(folder), False
    fsspec.register_implementation("bucket", Bucket, clobber=True)


def keeps_top_k_and_last(strategy, folder, in_background=False, save_last=True, is_remote=False):
    use_as_bucket(folder)

    def run(strategy, url, epochs, resume=None):
        manager = ModelCheckpoint(url, "{epoch}", "val_loss", save_last=save_last, save_top_k=2)
        plugins = AsyncCheckpointIO() if in_background and strategy != "ddp" else None
        arguments = {"callbacks": manager, "enable_checkpointing": True, "max_epochs": epochs, "plugins": plugins}
        return fit(strategy, ValidatedModule, resume, **arguments)

    url = "bucket://ours" if is_remote else folder / "ours"
    run("ddp", folder / "ddp", 4)
    run(strategy(), url, 3)
    run(strategy(), url, 4, f"{url}/last.ckpt" if is_remote else "last").validate(ckpt_path="best", verbose=False)
    assert sorted(os.listdir(folder / "ours")) == sorted(os.listdir(folder / "ddp"))
    for name in os.listdir(folder / "ddp"):
        assert_same_state(read(f"{url}/{name}"), read(folder / "ddp" / name))
        assert len(list((folder / "ours" / name).glob("*"))) in (0, 3)  # nothing of an earlier save
    assert not [thread for thread in threading.enumerate() if thread.name == "lightning_zero-checkpoint"]


def test_model_checkpoint(tmp_path):
    cases = [
        partial(keeps_top_k_and_last, sharded),
        partial(keeps_top_k_and_last, partial(sharded, 3), in_background=True),
        partial(keeps_top_k_and_last, ZeroStrategy, in_background=True),
        partial(keeps_top_k_and_last, sharded, in_background=True, save_last="link"),
        partial(keeps_top_k_and_last, sharded, in_background=True, is_remote=True),
    ]
    run_cases(cases, tmp_path)


def training_goes_on_during_a_background_save(checkpoint_format, folder):
    may_write, write = threading.Event(), storage.sync

    def save(trainer):
        if trainer.current_epoch == 0:
            trainer.save_checkpoint(folder / "new.ckpt")
            trainer.strategy.remove_checkpoint(folder / "old.ckpt")
        else:
            assert [name for name in os.listdir(folder) if name.endswith(".ckpt")] == ["old.ckpt"]
            dist.barrier()
            may_write.set()

    fit("ddp").save_checkpoint(folder / "old.ckpt")
    expected, strategy = read(folder / "old.ckpt"), ZeroStrategy(checkpoint_format=checkpoint_format)
    with mock.patch.object(storage, "sync", lambda *args: may_write.wait(60) and write(*args)):
        fit(strategy, max_epochs=2, plugins=AsyncCheckpointIO(), callbacks=At(on_train_epoch_end=save))
    assert os.listdir(folder) == ["new.ckpt"]
    assert_same_state(read(folder / "new.ckpt"), expected)


def a_failed_background_save_raises_and_removes_nothing(checkpoint_format, epochs, folder):
    def save(trainer):
        trainer.save_checkpoint(folder / "new.ckpt")
        trainer.strategy.remove_checkpoint(folder / "old.ckpt")

    fit("ddp").save_checkpoint(folder / "old.ckpt")
    is_full, strategy = checkpoint_format == "full", ZeroStrategy(checkpoint_format=checkpoint_format)
    with (
        full_disk() if dist.get_rank() == (0 if is_full else 1) else nullcontext(),
        pytest.raises(MisconfigurationException, match=r"new.ckpt could not be saved in the background.*No space"),
    ):
        fit(strategy, max_epochs=epochs, plugins=AsyncCheckpointIO(), callbacks=At(on_train_epoch_end=save))
    assert os.listdir(folder) == ["old.ckpt"]


def a_rank_that_never_writes_is_not_awaited_after_an_exception(folder):
    def save_and_fail(trainer):
        trainer.save_checkpoint(folder / "a.ckpt")
        raise KeyError("the user's own")

    silent = mock.patch.object(background.BackgroundSaver, "write_and_commit") if dist.get_rank() else nullcontext()
    with silent, mock.patch.object(background, "LAST_SECONDS", 1), pytest.raises(KeyError, match="user's own"):
        fit(sharded(), plugins=AsyncCheckpointIO(), callbacks=At(on_train_epoch_end=save_and_fail))
    dist.barrier()
    assert not os.listdir(folder)


def test_background_saves(tmp_path, device):
    cases = [partial(training_goes_on_during_a_background_save, name) for name in ("full", "sharded")]
    for name, epochs in ("full", 1), ("full", 3), ("sharded", 1), ("sharded", 3):
        cases.append(partial(a_failed_background_save_raises_and_removes_nothing, name, epochs))
    run_cases([*cases, a_rank_that_never_writes_is_not_awaited_after_an_exception], tmp_path, device)


def a_paused_rank_0_delays_a_background_save(folder):
    """Rank 0 serves a real store, and is stopped for several times as long as one call to it may take."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if dist.get_rank() == 0 else None
    dist.broadcast_object_list(address := [server and server.port, os.getpid()])
    port, rank_0 = address
    store, write = server or dist.TCPStore("127.0.0.1", port), writer.Writer.write

    def write_and_pause_rank_0(self):
        write(self)
        if self.rank == 1:
            threading.Timer(1, os.kill, (rank_0, signal.SIGCONT)).start()
            os.kill(rank_0, signal.SIGSTOP)
            time.sleep(0.1)

    with (
        mock.patch.object(_private_torch, "default_store", return_value=store),
        mock.patch.object(background, "LAST_SECONDS", 0.2),
        mock.patch.object(writer.Writer, "write", write_and_pause_rank_0),
    ):
        fit(sharded(), plugins=AsyncCheckpointIO(), callbacks=saving_to(folder / "a.ckpt"))
    assert read(folder / "a.ckpt")["global_step"] == 4
    dist.barrier()


def a_rank_that_is_later_than_the_timeout_is_named(folder):
    def save(trainer):
        with mock.patch.object(_private_torch, "group_timeout", return_value=timedelta(seconds=0.6)):
            trainer.save_checkpoint(folder / "a.ckpt")

    silent = mock.patch.object(background.BackgroundSaver, "write_and_commit") if dist.get_rank() else nullcontext()
    with (
        silent,
        pytest.raises(MisconfigurationException, match=r"ranks \[1\] had not written their shards after [1-9]"),
    ):
        fit(sharded(), plugins=AsyncCheckpointIO(), callbacks=At(on_train_end=save))
    assert not os.listdir(folder)


@RunIf(skip_windows=True)
def test_background_saves_wait_for_late_ranks(tmp_path):
    run_cases([a_paused_rank_0_delays_a_background_save, a_rank_that_is_later_than_the_timeout_is_named], tmp_path)


def a_failed_save_keeps_the_earlier_checkpoint(folder):
    trainer, path = fit(sharded()), folder / "a.ckpt"
    trainer.save_checkpoint(path)
    files = {file: file.read_bytes() for file in path.iterdir()}

    def refused(message, obstacle, rank, target=path):
        obstacle = obstacle if dist.get_rank() == rank else nullcontext()
        with obstacle, pytest.raises(MisconfigurationException, match=message):
            trainer.save_checkpoint(target)
        dist.barrier()
        assert {file: file.read_bytes() for file in path.iterdir()} == files
        assert os.listdir(folder) == ["a.ckpt"]
        dist.barrier()

    refused("On rank 1: .*a.ckpt could not be saved: OSError.*No space", full_disk(), 1)
    refused("On rank 0: .*No space", full_disk(), 0)
    refused("other things in it, such as `a.ckpt`", nullcontext(), 0, folder)
    elsewhere = mock.patch.multiple(
        writer, VISIBILITY_SECONDS=0, StoragePath=lambda url: storage.StoragePath(f"{url}-elsewhere")
    )
    refused("On rank 1: .*storage that all hosts see", elsewhere, 1)


def a_save_can_stop_anywhere(earlier_format, later_format, folder):
    """Before each change to a name, which is where a kill could leave things, the path has a whole checkpoint."""
    path, steps = folder / "last.ckpt", []
    fit(ZeroStrategy(checkpoint_format=earlier_format)).save_checkpoint(path)
    trainer = fit(ZeroStrategy(checkpoint_format=later_format), max_epochs=2)

    def looking(change):
        return lambda *args, **kwargs: (steps.append(read(path)["global_step"]), change(*args, **kwargs))[1]

    changes = {name: looking(getattr(os, name)) for name in ("rename", "replace", "remove", "unlink", "rmdir", "fsync")}
    with mock.patch.multiple(os, **changes) if dist.get_rank() == 0 else nullcontext():
        trainer.save_checkpoint(path)
    assert dist.get_rank() or (steps == sorted(steps) and set(steps) == {4, 8})
    assert os.listdir(folder) == ["last.ckpt"]


def a_save_clears_what_a_killed_one_left(folder):
    for strategy in sharded(), "zero2":
        left = folder / os.path.basename(storage.StoragePath(folder / "a.ckpt").beside().path)
        on_rank_0(lambda left=left: (left.mkdir(), (left / "01234567_0_00.distcp").touch()))
        fit(strategy).save_checkpoint(folder / "a.ckpt")
        assert os.listdir(folder) == ["a.ckpt"]


def test_saves_are_atomic(tmp_path):
    pairs = [("full", "full"), ("full", "sharded"), ("sharded", "full"), ("sharded", "sharded")]
    cases = [partial(a_save_can_stop_anywhere, *pair) for pair in pairs]
    run_cases([*cases, a_failed_save_keeps_the_earlier_checkpoint, a_save_clears_what_a_killed_one_left], tmp_path)


def strays_stop_nothing_and_are_kept(is_remote, folder):
    use_as_bucket(folder)
    path, trainer, full = folder / "a[1].ckpt", fit(sharded()), fit("zero2")
    url = "bucket://a[1].ckpt" if is_remote else path
    strays = {".DS_Store", "notes"}

    def add_strays():
        (path / ".DS_Store").touch()
        (path / "notes").mkdir()
        (path / "notes" / "best.txt").write_text("keep")

    trainer.save_checkpoint(url)
    on_rank_0(add_strays)
    trainer.save_checkpoint(url)
    assert strays < set(os.listdir(path))
    on_rank_0(trainer.strategy.remove_checkpoint, url)
    assert set(os.listdir(path)) == strays | {".removed"}
    dist.barrier()
    trainer.save_checkpoint(url)
    assert read(url)["global_step"] == 4
    assert len(os.listdir(path)) == len(strays) + 3
    dist.barrier()
    full.save_checkpoint(url)  # a file needs the directory's name
    assert_same_state(read(url), {"state_dict": full.lightning_module.state_dict()}, 0)
    assert sorted(os.listdir(folder)) == ["a[1].ckpt", "a[1].ckpt.kept"]
    assert set(os.listdir(folder / "a[1].ckpt.kept")) == strays
    assert (folder / "a[1].ckpt.kept" / "notes" / "best.txt").read_text() == "keep"


def another_programs_directory_is_left_alone(folder):
    names = [".metadata", "__0_0.distcp"]
    on_rank_0(lambda: [(folder / name).touch() for name in names])
    trainer = fit(sharded())
    with pytest.raises(MisconfigurationException, match=r"other things in it, such as `__0_0\.distcp`"):
        trainer.save_checkpoint(folder)
    on_rank_0(trainer.strategy.remove_checkpoint, folder)
    assert sorted(os.listdir(folder)) == names


def test_only_our_own_files_are_deleted(tmp_path):
    cases = [partial(strays_stop_nothing_and_are_kept, is_remote) for is_remote in (False, True)]
    run_cases([*cases, another_programs_directory_is_left_alone], tmp_path)


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def bad_checkpoints_change_nothing(stage, folder):
    good, bad = folder / "good.ckpt", folder / "bad.ckpt"
    fit(sharded()).save_checkpoint(good)

    def refused(message, damage=None, net=None):
        on_rank_0(lambda: (storage.erase(storage.StoragePath(bad)), shutil.copytree(good, bad), damage and damage()))
        module = Module(net, blunt_adam)
        before = copy.deepcopy(module.state_dict())
        with pytest.raises(MisconfigurationException, match=message):
            quiet_trainer(f"zero{stage}").fit(module, ckpt_path=bad)
        assert_same(full_state_dict(module), before, 0)

    def edit_metadata(change):
        change(metadata := pickle.loads((bad / ".metadata").read_bytes()))
        (bad / ".metadata").write_bytes(pickle.dumps(metadata))

    def newer_file():
        checkpoint = read(good)
        checkpoint["optimizer_states"][0]["lightning_zero"] = {"version": 2}
        shutil.rmtree(bad)
        torch.save(checkpoint, bad)

    data = bad / next(good.glob("*_1_*.distcp")).name
    named, code = "bad.ckpt could not be read: .*", Payload(folder / "ran")
    refused(f"{named}{data.name}` is missing", data.unlink)
    refused(f"{named}{data.name}` is truncated", lambda: os.truncate(data, data.stat().st_size - 1))
    refused(f"{named}unfinished save", (bad / ".metadata").unlink)
    refused(f"{named}`.metadata` is truncated", lambda: os.truncate(bad / ".metadata", 300))
    refused(f"{named}format 2 of a newer", newer_file)
    newer = {"lightning_zero.version": 3}
    refused(f"{named}format 3 of a newer", lambda: edit_metadata(lambda m: m.planner_data.update(newer)))
    key = "optimizer_states.0.state.0.exp_avg"
    refused(f"{named}elements of `{key}`", lambda: edit_metadata(lambda m: m.state_dict_metadata[key].chunks.pop()))
    refused(f"{named}mkdir`, which is not allowed", lambda: edit_metadata(lambda m: m.planner_data.update(code=code)))
    assert not (folder / "ran").exists()
    refused(f"could not be read from .*{data.name}", lambda: data.write_bytes(bytes(data.stat().st_size)))
    mismatch = f"^(On rank .: )?`[^`]*` could not be read from .*{data.name}: the checksum does not match"
    refused(mismatch, lambda: flip_a_bit(data, -1))
    fit(sharded(), max_epochs=2).save_checkpoint(folder / "later.ckpt")
    later = next(folder.glob("later.ckpt/*_1_*.distcp"))
    assert later.stat().st_size == (good / data.name).stat().st_size
    refused(mismatch, lambda: shutil.copyfile(later, data))
    refused("does not fit the model", net=Net(depth=4))


def test_bad_checkpoints_are_refused(tmp_path):
    run_cases([partial(bad_checkpoints_change_nothing, stage) for stage in (2, 3)], tmp_path)


def test_hosts_without_shared_storage_are_refused_before_training(tmp_path):
    def body(rank):
        os.environ.update(LOCAL_RANK="0", NODE_RANK=str(rank), GROUP_RANK=str(rank), LOCAL_WORLD_SIZE="1")
        hosts = {"devices": 1, "num_nodes": 2, "enable_checkpointing": True}
        fit(sharded(), callbacks=ModelCheckpoint(tmp_path / "shared", "a"), **hosts)
        assert os.listdir(tmp_path / "shared") == ["a.ckpt"]
        callbacks = [ModelCheckpoint(tmp_path / "own"), At(on_train_start=lambda _: pytest.fail("It trained."))]
        with (
            mock.patch.object(writer, "VISIBILITY_SECONDS", 0),
            mock.patch.object(storage.StoragePath, "is_directory", return_value=False) if rank else nullcontext(),
            pytest.raises(MisconfigurationException, match=r"On rank 1: .*cannot be saved in .*own.*all hosts see"),
        ):
            fit(sharded(), callbacks=callbacks, **hosts)

    spawn(body)
    assert not os.listdir(tmp_path / "own")


def test_bad_arguments(tmp_path):
    class Encrypting(TorchCheckpointIO):
        pass

    def body():
        with pytest.raises(MisconfigurationException, match="would bypass the plugin Encrypting"):
            fit(sharded(), plugins=Encrypting())
        with pytest.raises(TypeError, match="storage_options"):
            fit(sharded()).save_checkpoint(tmp_path / "a.ckpt", storage_options={})

    with pytest.raises(MisconfigurationException, match='must be "full" or "sharded"'):
        ZeroStrategy(checkpoint_format="dcp")
    spawn(body, 1)
