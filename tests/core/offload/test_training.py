"""What is particular to offload. `test_same_as_ddp.py`, `test_kinds.py` and `test_differential.py` run under it too."""

import os
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import OnExceptionCheckpoint
from pytorch_lightning.plugins import AsyncCheckpointIO
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.nn.parallel import DistributedDataParallel

from lightning_zero import ZeroStrategy, full_state_dict, shard
from lightning_zero._private_torch import plain_tensors
from lightning_zero.core.offload.stores import DiskStore, allocation_of, disk_of
from lightning_zero.core.settings import Settings
from lightning_zero.errors import SetupError
from tests.checkpoint.tools import At, assert_same_state, failing, fit, read, saving_to
from tests.models import Net, assert_same, batches, blunt_adam, loss_of, rank_device
from tests.ranks import on_ranks

WINDOW_MB = 256 / 2**20  # it cuts a layer's weight in two


def on_disk(folder, **arguments):
    return {"stage": 3, "offload_optimizer": folder, "offload_parameters": folder, **arguments}


def new_net():
    torch.manual_seed(0)
    return Net().to(rank_device())


def train(model, optimizer, steps=3):
    for batch in batches(steps):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("name", ["zero2_offload", "zero3_offload"])
def test_one_word_moves_the_state_and_resumes_ddps_checkpoint(name, world_size, tmp_path, device):
    def check_homes(trainer):
        engine = trainer.strategy._runtime.engine
        state = [value for value in plain_tensors(list(trainer.optimizers[0].state.values())) if value.ndim]
        shards = [engine.parameters.local_shard(p) for p in trainer.lightning_module.parameters() if "3" in name]
        assert state
        for tensor in (*state, *shards, *(bucket._bucket_shard for bucket in engine.plan.buckets)):
            assert allocation_of(tensor) is not None
            assert tensor.is_pinned() == (device == "cuda")

    def body():
        fit("ddp", callbacks=saving_to(tmp_path / "1.ckpt"))
        fit("ddp", max_epochs=2, callbacks=saving_to(tmp_path / "ddp.ckpt"))
        checks = At(on_train_start=check_homes, on_train_end=check_homes)
        fit(name, resume=tmp_path / "1.ckpt", max_epochs=2, callbacks=checks).save_checkpoint(tmp_path / "ours.ckpt")
        assert_same_state(read(tmp_path / "ours.ckpt"), read(tmp_path / "ddp.ckpt"))

    on_ranks(body, world_size, device=device)


@contextmanager
def counting_bytes():
    moved = Counter()

    def counted(name):
        def transfer(store, home, staged, real=getattr(DiskStore, name)):  # noqa: B008
            moved[name] += len(home)
            real(store, home, staged)

        return transfer

    with mock.patch.multiple(DiskStore, read=counted("read"), write=counted("write")):
        yield moved


def test_what_crosses_to_the_disk(disk, device):
    """Frozen weights are never written, clipping costs nothing, and a skipped step writes only gradients."""

    def body():
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(4))).to(rank_device())
        model[1].requires_grad_(False)
        optimizer = blunt_adam(model.parameters(), fused=True)
        shard(model, optimizer, **on_disk(disk, units=torch.nn.Linear))
        scaler = torch.amp.GradScaler(rank_device().type)
        counts = []
        for factor in (1, 1, 1, 1, torch.inf):
            with counting_bytes() as moved:
                optimizer.zero_grad()
                scaler.scale(model(torch.ones(8, device=rank_device())).sum() * factor).backward()
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                scaler.step(optimizer)
                scaler.update()
            counts.append({name: nbytes / 256 for name, nbytes in moved.items()})  # in layers
        assert all(disk_of(each["exp_avg"]) and each["step"] == 4 for each in optimizer.state.values())
        return counts[-2:]

    ((step, skipped),) = on_ranks(body, 1, device=device)
    # Forward reads four layers. Backward has the last one still, and does not need the first.
    assert step == {"read": 4 + 2 + 3 * 4, "write": 3 + 3 * 3}
    assert skipped["write"] == 3


class CountingSGD(torch.optim.Optimizer):
    """It counts its steps in each of the three places where an optimizer can."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "count": 0})
        self.count = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        self.state["all"] = self.state.get("all", torch.zeros(())).add_(1)
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                mean = self.state[p].get("mean", 0) * 0.5 + p.grad  # a new tensor in each step
                self.state[p]["mean"] = mean
                p.data = p - group["lr"] * mean / (self.count + group["count"] + self.state["all"])


@pytest.mark.parametrize("kind", ["elementwise", "tensorwise"])
def test_a_step_of_many_windows_counts_once(kind, disk, device):
    def body():
        results = []
        for is_ours in False, True:
            model = wrapped = new_net()
            optimizer = CountingSGD([{"params": model.first.parameters()}, {"params": [*model.parameters()][2:]}])
            optimizer.register_step_post_hook(calls := mock.Mock())
            if is_ours:
                shard(model, optimizer, **on_disk(disk, optimizer_kind=kind, bucket_size_mb=WINDOW_MB))
            else:
                wrapped = DistributedDataParallel(model)
            train(wrapped, optimizer)
            results.append((full_state_dict(model), optimizer.state_dict(), calls.call_count))
        assert_same(results[1], results[0])

    on_ranks(body, device=device)


@pytest.mark.parametrize(
    "arguments",
    [
        {"stage": 2, "compression": "int8"},
        {"stage": 3, "compression": "int8", "shard_size": 1},
        {"stage": 3, "gather_dtype": "bfloat16"},
    ],
    ids=str,
)
def test_options_that_change_the_result_change_it_alike(arguments, disk, device):
    def body():
        results = []
        for offload in {}, {"offload_optimizer": disk, "offload_parameters": disk if arguments["stage"] == 3 else None}:
            model = new_net()
            train(*(pair := shard(model, blunt_adam(model.parameters(), foreach=True), **arguments, **offload)))
            results.append((full_state_dict(model), pair[1].state_dict()))
        assert_same(*results, 0)

    on_ranks(body, device=device)


def test_schedule_free_switches_its_offloaded_weights(disk, device):
    schedulefree = pytest.importorskip("schedulefree")

    def body():
        results = []
        for offload in {"stage": 3}, on_disk(disk):
            model = new_net().bfloat16()
            optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.02, eps=1e-2)
            shard(model, optimizer, master_weights=True, bucket_size_mb=WINDOW_MB, **offload)
            model.register_forward_pre_hook(lambda _, args: args[0].bfloat16())
            for _ in range(2):
                optimizer.train()
                train(model, optimizer, 2)
                optimizer.eval()
            results.append((full_state_dict(model), optimizer.state_dict()))
        assert_same(*results, 1e-6)

    on_ranks(body, device=device)


@pytest.mark.parametrize("checkpoint_format", ["full", "sharded"])
def test_a_background_save_has_the_state_of_its_own_step(checkpoint_format, tmp_path, disk, device):
    def save_to(name):
        return At(
            on_train_batch_end=lambda trainer: trainer.global_step == 1 and trainer.save_checkpoint(tmp_path / name)
        )

    def body():
        fit("ddp", callbacks=save_to("ddp.ckpt"))
        strategy = ZeroStrategy(**on_disk(disk, checkpoint_format=checkpoint_format))
        fit(strategy, callbacks=save_to("ours.ckpt"), plugins=AsyncCheckpointIO())
        assert_same_state(read(tmp_path / "ours.ckpt"), read(tmp_path / "ddp.ckpt"))

    on_ranks(body, device=device)


def test_two_jobs_share_a_folder(disk):
    def body():
        first, second = new_net(), new_net()
        pairs = [shard(model, blunt_adam(model.parameters()), **on_disk(disk)) for model in (first, second)]
        for pair in (*pairs, *pairs):
            train(*pair)
        assert_same(full_state_dict(first), full_state_dict(second), 0)
        assert os.listdir(disk) == []

    on_ranks(body)


# Bad input


def test_the_forms_of_a_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    forms = {True: "cpu", "CPU": "cpu", torch.device("cpu"): "cpu", False: None, "./nvme/": str(Path.cwd() / "nvme")}
    forms |= {Path("cpu"): str(Path.cwd() / "cpu"), "~/offload": str(Path.home() / "offload")}
    assert {form: Settings(offload_optimizer=form).offload_optimizer for form in forms} == forms
    for form in "nvme", "", "s3://bucket/offload", 1, "False":
        with pytest.raises(MisconfigurationException, match=r'`offload_optimizer` must be True or "cpu".* or a folder'):
            ZeroStrategy(offload_optimizer=form)
    with pytest.raises(MisconfigurationException, match="`offload_parameters` must be None below stage 3"):
        ZeroStrategy(2, offload_parameters=True)


def test_a_bad_folder_on_one_rank_raises_on_all(disk):
    (file := Path(disk, "file")).touch()

    def body():
        for folder, cause in (
            (file / "below", "Not a directory"),
            ("/proc", ""),
            ("/dev/shm", "its files are in memory"),
        ):
            strategy = ZeroStrategy(offload_optimizer=folder if dist.get_rank() else disk)
            with pytest.raises(MisconfigurationException, match=f"On rank 1: .*{folder}: {cause}.*Choose a writable"):
                fit(strategy)

    on_ranks(body)


def test_an_optimizer_that_needs_all_its_state_is_refused():
    def body():
        unknown = "kind of CountingSGD is unknown.*Pass `optimizer_kind"
        for build, message in (torch.optim.LBFGS, "LBFGS runs its closure.*AdamW"), (CountingSGD, unknown):
            model = new_net()
            with pytest.raises(SetupError, match=f"{message}.*without `offload_optimizer`"):
                shard(model, build(model.parameters()), offload_optimizer=True)

    on_ranks(body)


@pytest.mark.parametrize(
    ("hook", "call"),
    [
        ("setup", "posix_fallocate"),
        ("on_before_optimizer_step", "posix_fallocate"),
        ("on_before_backward", "pwritev"),
        ("on_before_optimizer_step", "pwritev"),
        ("on_train_batch_end", "pwritev"),
    ],
)
def test_a_full_disk_on_one_rank_raises_on_all_and_spares_the_checkpoint(hook, call, tmp_path, disk):
    path = tmp_path / "last.ckpt"

    def body():
        fit("ddp", callbacks=saving_to(path))
        before = path.read_bytes()
        with ExitStack() as faults:
            callbacks = [At(**{hook: lambda _: faults.enter_context(failing(call))}), saving_to(path)]
            callbacks.append(OnExceptionCheckpoint(tmp_path, "crash"))
            with pytest.raises((MisconfigurationException, SetupError), match=r"On rank 1: .*No space left.*Make room"):
                fit(
                    ZeroStrategy(**on_disk(disk)),
                    callbacks=callbacks,
                    enable_checkpointing=True,
                    default_root_dir=tmp_path,
                )
        assert path.read_bytes() == before
        assert not (tmp_path / "crash.ckpt").exists()

    on_ranks(body)
