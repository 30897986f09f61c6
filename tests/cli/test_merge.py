import argparse
import os
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from lightning_zero.checkpoint import merging
from lightning_zero.checkpoint.reader import ShardedCheckpoint
from lightning_zero.checkpoint.storage import StoragePath
from lightning_zero.cli.main import main
from lightning_zero.testing import RunIf
from tests.checkpoint.tools import FIXTURES, assert_same_state, fit, flip_a_bit, sharded
from tests.models import Module, assert_same
from tests.ranks import on_ranks


class Varied(Module):
    def __init__(self, optimizer=None):
        super().__init__(optimizer=optimizer)
        self.net.layers[1].linear.weight = self.net.layers[0].linear.weight
        self.frozen = nn.Parameter(torch.randn(2, 3, 4, 5).bfloat16().to(memory_format=torch.channels_last), False)
        self.register_buffer("mask", torch.tensor([True, False, True]))
        self.register_buffer("count", torch.tensor(3))
        self.register_buffer("empty", torch.zeros(0, 2))


class WithAnObject(Module):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["options"] = argparse.Namespace(width=3)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")

    def body():
        fit("ddp", Varied).save_checkpoint(folder / "ddp.ckpt")
        fit(sharded(3, gather_after_run=False), Varied).save_checkpoint(folder / "sharded.ckpt")
        torch.serialization.set_crc32_options(False)
        try:
            fit(sharded(), WithAnObject).save_checkpoint(folder / "object.ckpt")
        finally:
            torch.serialization.set_crc32_options(True)

    on_ranks(body)
    return folder


def merge(*arguments):
    main(["merge", *map(str, arguments)])


@pytest.mark.parametrize("memory_bytes", [0, 2**30])
def test_it_gives_ddps_file(saved, memory_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "MEMORY_BYTES", memory_bytes)
    merge(saved / "sharded.ckpt", path := tmp_path / "merged.ckpt")
    merged, expected = (torch.load(each, weights_only=True) for each in (path, saved / "ddp.ckpt"))
    assert_same(merged, expected)
    assert list(merged["state_dict"]) == list(expected["state_dict"])
    assert merged["state_dict"]._metadata == expected["state_dict"]._metadata
    assert merged["state_dict"]["frozen"].stride() == expected["state_dict"]["frozen"].stride()
    assert merged["state_dict"]["net.layers.0.linear.weight"].is_set_to(
        merged["state_dict"]["net.layers.1.linear.weight"]
    )
    assert_same_state(
        {"state_dict": Varied.load_from_checkpoint(path).state_dict()}, {"state_dict": expected["state_dict"]}
    )
    assert b"lightning_zero" not in path.read_bytes()
    assert os.listdir(tmp_path) == ["merged.ckpt"]


@RunIf(packages=["safetensors"])
def test_it_gives_safetensors(saved, tmp_path):
    from safetensors.torch import load_file

    merge(saved / "sharded.ckpt", tmp_path / "model.safetensors")
    assert_same(load_file(tmp_path / "model.safetensors"), torch.load(saved / "ddp.ckpt")["state_dict"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_own_reader_opens_a_sharded_checkpoint(saved):
    expected = torch.load(saved / "ddp.ckpt")
    wanted = {
        "state_dict.net.first.weight": expected["state_dict"]["net.first.weight"],
        "state_dict.frozen": expected["state_dict"]["frozen"],
        "optimizer_states.0.state.1.exp_avg": expected["optimizer_states"][0]["state"][1]["exp_avg"],
    }
    loaded = {key: torch.zeros_like(value) for key, value in wanted.items()}
    dcp.load(loaded, checkpoint_id=saved / "sharded.ckpt", no_dist=True)
    assert_same(loaded, wanted)


def test_other_objects_need_trust(saved, tmp_path, capsys):
    with pytest.raises(SystemExit):
        merge(saved / "object.ckpt", tmp_path / "merged.ckpt")
    assert "--trust" in capsys.readouterr().err
    merge(saved / "object.ckpt", tmp_path / "merged.ckpt", "--trust")
    assert torch.load(tmp_path / "merged.ckpt", weights_only=False)["options"].width == 3


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("nowhere", "new.ckpt", "does not exist"),
        ("ddp.ckpt", "new.ckpt", "one file already"),
        (".", "new.ckpt", "without `.metadata`"),
        ("sharded.ckpt", "ddp.ckpt", "ddp.ckpt exists"),
        ("sharded.ckpt", "ddp.ckpt/new.ckpt", "Errno"),
    ],
)
def test_bad_input_gets_one_line(saved, source, target, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        merge(saved / source, saved / target)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(os.listdir(saved)) == ["ddp.ckpt", "object.ckpt", "sharded.ckpt"]


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("place", ["block", "outline", "metadata"])
def test_a_damaged_file_is_named(saved, has_checksums, place, tmp_path, capsys):
    source = saved / "sharded.ckpt" if has_checksums else FIXTURES / "v1" / "zero2-sharded.checkpoint"
    shutil.copytree(source, folder := tmp_path / "a.ckpt")
    index = ShardedCheckpoint(StoragePath(folder)).index
    if place == "metadata":
        name, marker, start = ".metadata", b"state_dict.", 0
    else:
        span = index.outline if place == "outline" else next(iter(index.tensors.values())).blocks[0].span
        name, marker, start = span.file, b"global_step" if place == "outline" else b"FloatStorage", span.start
    flip_a_bit(folder / name, (folder / name).read_bytes().index(marker, start))
    with pytest.raises(SystemExit, match="2"):
        merge(folder, tmp_path / "merged.ckpt")
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line
    assert "damaged" in line
    assert os.listdir(tmp_path) == ["a.ckpt"]


def test_a_checkpoint_without_any_crc_still_opens(saved, tmp_path):
    shutil.copytree(saved / "object.ckpt", folder := tmp_path / "a.ckpt")
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    del metadata.planner_data["lightning_zero.checksums"]
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    merge(folder, tmp_path / "merged.ckpt", "--trust")
