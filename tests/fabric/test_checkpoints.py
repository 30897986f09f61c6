"""Fabric's checkpoints move between "ddp", the stages, both formats and world sizes."""

import copy
import shutil
from unittest import mock

import pytest
import torch
from lightning_fabric.plugins import TorchCheckpointIO
from safetensors.torch import load_file
from torch import nn

from lightning_zero.checkpoint.reader import ShardedCheckpoint
from lightning_zero.cli.main import main
from lightning_zero.core.params.unit import Unit
from tests.fabric.loops import STAGES, ddp, launched, saved, train, zero
from tests.models import Net, assert_same, blunt_adam, momentum_sgd
from tests.ranks import on_ranks

WRITERS = {"ddp": (0, "full"), "full": (2, "full"), "sharded1": (1, "sharded"), "sharded3": (3, "sharded")}


def strategy_for(stage, checkpoint_format="full"):
    return zero(stage, checkpoint_format=checkpoint_format) if stage else ddp()


def build(fabric):
    net = Net()
    first, second = momentum_sgd(net.layers.parameters()), blunt_adam([*net.first.parameters(), *net.last.parameters()])
    model, first, second = fabric.setup(net, first, second)
    scheduler = torch.optim.lr_scheduler.StepLR(first, 1, 0.8)
    return {"first": first, "model": model, "second": second, "scheduler": scheduler, "step": 0}


def go_on(fabric, state):
    for _ in range(2):
        train(fabric, state["model"], state["first"], state["second"], steps=[state["step"]])
        state["scheduler"].step()
        state["step"] += 1


def write(folder):
    for name, arguments in WRITERS.items():
        with launched(strategy_for(*arguments)) as fabric:
            go_on(fabric, state := build(fabric))
            fabric.save(folder / name, state | {"extra": torch.arange(30_000.0)})


def resume(folder):
    def run(stage, name):
        with launched(strategy_for(stage)) as fabric:
            rest = fabric.load(folder / name, state := build(fabric))
            assert state["step"] == 2
            go_on(fabric, state)
            return rest, saved(fabric, folder, state)

    expected = run(0, "ddp")
    for stage, name in (0, "full"), (0, "merged"), *zip(STAGES, ["sharded3", "ddp", "sharded1"], strict=True):
        assert_same(run(stage, name), expected, path=f"{name} at stage {stage}")


def test_a_resume_on_another_world_size_is_ddps(tmp_path, device):
    on_ranks(write, args=(tmp_path,), device=device)
    main(["merge", str(tmp_path / "sharded3"), str(tmp_path / "merged")])
    main(["merge", str(tmp_path / "sharded1"), str(tmp_path / "weights.safetensors")])
    expected = torch.load(tmp_path / "ddp")
    for name in "full", "merged":
        actual = torch.load(tmp_path / name)
        assert list(actual) == list(expected)
        assert_same(actual, expected)
    assert_same(load_file(tmp_path / "weights.safetensors"), expected["model"])
    on_ranks(resume, 3, args=(tmp_path,), device=device)


def test_safetensors_takes_one_model(tmp_path, capsys):
    def save():
        with launched(strategy_for(3, "sharded")) as fabric:
            one, other = fabric.setup(Net()), fabric.setup(Net())
            fabric.save(tmp_path / "one", {"net": one, "step": 1})
            fabric.save(tmp_path / "raw", one.state_dict())
            fabric.save(tmp_path / "two", {"actor": one, "critic": other})
            return one.state_dict()

    expected = on_ranks(save)[0]
    for name in "one", "raw":
        main(["merge", str(tmp_path / name), str(tmp_path / f"{name}.safetensors")])
        assert_same(load_file(tmp_path / f"{name}.safetensors"), expected, 0)
    with pytest.raises(SystemExit):
        main(["merge", str(tmp_path / "two"), str(tmp_path / "two.safetensors")])
    assert "several models (actor, critic)" in capsys.readouterr().err


@pytest.mark.parametrize("checkpoint_format", ["full", "sharded"])
def test_a_failed_load_raises_ddps_error_and_changes_nothing(tmp_path, checkpoint_format, device):
    def check():
        with launched(strategy_for(3, checkpoint_format)) as fabric:
            go_on(fabric, state := build(fabric))
            fabric.save(tmp_path / "good", state)
            go_on(fabric, state)
            before = saved(fabric, tmp_path, state)
            with pytest.raises(FileNotFoundError):
                fabric.load(tmp_path / ("good" if fabric.is_global_zero else "absent") / "absent", state)
            with pytest.raises(KeyError, match=r"'more'.*strict=False"):
                fabric.load(tmp_path / "good", state | {"more": 1})
            with pytest.raises(RuntimeError, match="groups of"):
                fabric.load(tmp_path / "good", state | {"second": state["first"]})
            deeper = fabric.setup(Net(depth=4))
            with pytest.raises(RuntimeError, match="Missing key"):
                fabric.load(tmp_path / "good", state | {"model": deeper})
            assert_same(saved(fabric, tmp_path, state), before, 0)

            rest = fabric.load(tmp_path / "good", {"model": deeper, "more": 1}, strict=False)
            assert list(rest) == ["first", "second", "scheduler", "step"]
            assert_same(deeper.last.state_dict(prefix="last."), last_of(fabric.load(tmp_path / "good")["model"]), 0)

    def last_of(weights):
        return {name: value for name, value in weights.items() if name.startswith("last")}

    on_ranks(check, device=device)


@pytest.mark.parametrize("checkpoint_format", ["full", "sharded"])
def test_what_is_loaded_outlives_its_file(tmp_path, checkpoint_format, device):
    def check():
        with launched(zero(2, checkpoint_format=checkpoint_format, bucket_size_mb=None)) as fabric:
            model = fabric.setup(nn.Linear(200, 200))
            unsharded = torch.optim.Adagrad([nn.Parameter(torch.ones(40_000))], initial_accumulator_value=2.0)
            state = {"model": model, "unsharded": unsharded, "value": torch.ones(40_000)}
            fabric.save(path := tmp_path / "file", state | {"rest": torch.ones(40_000)})
            rest = fabric.load(path, state)
            if fabric.is_global_zero:
                shutil.rmtree(path) if path.is_dir() else path.write_bytes(b"")
            fabric.barrier()
            (entry,) = unsharded.state.values()
            return [each.sum().item() for each in (state["value"], rest["rest"], entry["sum"])]

    assert on_ranks(check, device=device) == [[40_000, 40_000, 80_000]] * 2


def test_a_rank_reads_and_gathers_only_what_it_needs(tmp_path, device):
    def check():
        with launched(zero(3, checkpoint_format="sharded", units="Layer")) as fabric:
            state = build(fabric)
            go_on(fabric, state)
            with mock.patch.object(Unit, "start_all_gather", side_effect=AssertionError):
                fabric.save(tmp_path / "sharded", state)
                with spying_on(ShardedCheckpoint, "_read_block") as read:
                    fabric.load(tmp_path / "sharded", {"model": state["model"]}, strict=False)
            own = sum(torch.Size(call.args[2].sizes).numel() for call in read.mock_calls if "model" in call.args[1])
            assert 0 < own < 0.6 * sum(p.numel() for p in state["model"].parameters())
        with launched(zero(3, units="Layer")) as fabric, spying_on(Unit, "start_all_gather") as gather:
            model = fabric.setup(Net())
            gather.reset_mock()
            fabric.save(tmp_path / "part", {"model": model}, filter={"model": lambda name, _: "layers.1" in name})
            assert gather.call_count == 1

    def spying_on(cls, name):
        return mock.patch.object(cls, name, autospec=True, side_effect=getattr(cls, name))

    on_ranks(check, device=device)


def test_a_failed_save_raises_on_every_rank(tmp_path, device):
    def check():
        (tmp_path / "file").touch()
        for checkpoint_format in "full", "sharded":
            with launched(strategy_for(2, checkpoint_format)) as fabric:
                state = build(fabric)
                with pytest.raises((OSError, RuntimeError)):
                    fabric.save(tmp_path / "file" / "inside", state)
                with pytest.raises(RuntimeError, match=r"A filter .* raised ZeroDivisionError"):
                    fabric.save(tmp_path / "other", state, filter={"model": lambda *_: 1 / 0})
                with pytest.raises(RuntimeError, match="different models or optimizers"):
                    fabric.save(tmp_path / "other", state if fabric.is_global_zero else {})
                go_on(fabric, state)

    on_ranks(check, device=device)


class InMemory(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.checkpoint = copy.deepcopy(checkpoint)

    def load_checkpoint(self, path, weights_only=None):
        return copy.deepcopy(self.checkpoint)


def test_a_plugin_gets_ddps_checkpoint(device):
    def run(stage):
        with launched(strategy_for(stage), plugins=(plugin := InMemory())) as fabric:
            go_on(fabric, state := build(fabric))
            fabric.save("name", state)
            plugin.checkpoint = fabric.broadcast(getattr(plugin, "checkpoint", None))
            fabric.load("name", state := build(fabric))
            return plugin.checkpoint, state["model"].state_dict(), state["second"].state_dict()

    def check():
        assert_same(run(3), run(0))
        with pytest.raises(ValueError, match="would bypass the plugin InMemory"):
            launched(strategy_for(2, "sharded"), plugins=InMemory()).__enter__()

    on_ranks(check, device=device)
