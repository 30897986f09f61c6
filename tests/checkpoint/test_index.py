"""`.metadata` holds two indexes, torch's and a compact one, which must say the same."""

import pickle
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as md

from lightning_zero.checkpoint import _private_dcp, compact
from lightning_zero.checkpoint.format import OUTLINE, Index, SavedTensor, Span
from lightning_zero.checkpoint.reader import ShardedCheckpoint
from lightning_zero.checkpoint.storage import StoragePath
from lightning_zero.comm.sync.consensus import merge_dicts
from lightning_zero.errors import SetupError
from tests.checkpoint.tools import FIXTURES, assert_same_state
from tests.counting import counted
from tests.ranks import on_ranks

FIXTURE = FIXTURES / "v1" / "compact-sharded.checkpoint"


def index_of(world_size, tensors=3):
    """Each rank has a row of each tensor. The numbers reach every width of a pickle's integers."""
    files = [f"{rank}.distcp" for rank in range(world_size)]
    saved = {
        "scalar \N{SNOWMAN}": SavedTensor.of((), torch.bool, files, np.array([[0, 7, 1, 2**32 - 1]])),
        "empty": SavedTensor.of((0,), torch.bfloat16, files, np.empty((0, 6), np.int64)),
    }
    for number in range(tensors):
        width = 2 ** (number % 40)
        rows = [[rank, 8 + number * 2**30, width, rank * 2**22, rank, 0, 1, width] for rank in range(world_size)]
        saved[f"tensor.{number}"] = SavedTensor.of((world_size, width), torch.float32, files, np.array(rows))
    return Index.of(saved, Span(files[0], 0, 7, 5), files)


def load(data, reads=None):
    def read_from(start):
        if reads is not None:
            reads.append(len(data) - start)
        return data[start:]

    return compact.load(read_from, len(data))


def contents(index):
    tensors = {key: (tensor.shape, tensor.dtype, list(tensor.blocks)) for key, tensor in index.tensors.items()}
    return tensors, index.outline, index.files


@pytest.mark.parametrize(("world_size", "tensors"), [(1, 0), (2, 260), (300, 2)])
def test_both_indexes_say_what_was_saved(world_size, tensors):
    index = index_of(world_size, tensors)
    data = compact.dumps(index)
    assert contents(load(data)) == contents(_private_dcp.loads(data)) == contents(index)


def test_the_pickle_is_what_torch_would_build():
    index = index_of(3, 40)
    metadata = pickle.loads(compact.dumps(index))
    items = {OUTLINE: md.BytesStorageMetadata()}
    for key, (shape, dtype, blocks) in index.tensors.items():
        chunks = [md.ChunkStorageMetadata(torch.Size(block.offsets), torch.Size(block.sizes)) for block in blocks]
        items[key] = md.TensorStorageMetadata(md.TensorProperties(dtype), torch.Size(shape), chunks)
    assert repr(metadata.state_dict_metadata) == repr(items)
    assert metadata.version == "1.0.0"
    for at in metadata.storage_data:
        assert at.fqn == OUTLINE or repr(items[at.fqn].chunks[at.index].offsets) == repr(at.offset)


def test_no_python_runs_for_each_block():
    """Each further rank costs a few lines for the name of its file, and none for its 40 blocks."""
    totals = []
    for world_size in (8, 1024):
        index = index_of(world_size, 40)
        with counted() as (_, lines):
            for tensor in list(load(compact.dumps(index)).tensors.values())[2:]:
                (block,) = tensor.blocks.overlapping([((5, 0), (1, 1))])
                assert block.span.file == "5.distcp"
        totals.append(lines.total())
    assert totals[1] - totals[0] < 10 * 1024


@pytest.mark.parametrize("tail", [100, 2**14])
def test_a_rank_reads_only_the_compact_index(tail):
    index, reads = index_of(300, 8), []
    data = compact.dumps(index)
    with mock.patch.object(compact, "TAIL_BYTES", tail), mock.patch.object(compact, "_unpack") as unpack:
        assert load(data, reads).files == index.files
    assert sum(reads) < len(data) / 5
    assert not unpack.called


@pytest.mark.parametrize("tail", [100, compact.TAIL_BYTES])
def test_damage_is_noticed_or_changes_nothing(tail):
    index = index_of(2, 1)
    data, expected = compact.dumps(index), contents(index)
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]
    with mock.patch.object(compact, "TAIL_BYTES", tail):
        for damaged in flipped + [data[:end] for end in range(0, len(data), 7)]:
            try:
                found = load(damaged)
            except SetupError as error:
                found = error
            assert "damaged" in str(found) if isinstance(found, SetupError) else contents(found) == expected


def test_a_newer_compact_index_is_refused():
    data = compact.dumps(index_of(2)._replace(version=3))
    with pytest.raises(SetupError, match="format 3 of a newer"):
        load(data)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_fixture_opens_by_either_index_and_with_torch(tmp_path):
    expected = torch.load(FIXTURE.with_suffix(".expected"), weights_only=True)
    with mock.patch.object(_private_dcp, "loads", side_effect=AssertionError):
        checkpoint = ShardedCheckpoint(StoragePath(FIXTURE))
    assert_same_state(checkpoint.load(True), expected, 0)

    folder = shutil.copytree(FIXTURE, tmp_path / "a")
    (folder / ".metadata").write_bytes(compact.dumps(checkpoint.index))  # as this release writes it
    weights = {f"state_dict.{name}": torch.empty_like(value) for name, value in expected["state_dict"].items()}
    dcp.load(weights, checkpoint_id=folder, no_dist=True)
    torch.testing.assert_close(list(weights.values()), list(expected["state_dict"].values()), rtol=0, atol=0)

    (folder / ".metadata").write_bytes(pickle.dumps(dcp.FileSystemReader(folder).read_metadata()))
    assert_same_state(ShardedCheckpoint(StoragePath(folder)).load(True), expected, 0)


def merge_descriptions(device):
    rank, device = dist.get_rank(), torch.device(device)
    own = [{0: "first", 2: torch.tensor(3.0)}, {0: "second" * 1000, 1: "only", 2: None}][rank]
    with mock.patch.object(pickle, "dumps", wraps=pickle.dumps) as dumps:
        assert merge_dicts(own, 4, device, dist.group.WORLD) == {0: "first", 1: "only", 2: 3.0}
    assert list(dumps.call_args.args[0]) == [[0, 2], [1]][rank]
    assert merge_dicts({}, 4, device, dist.group.WORLD) == {}
    assert merge_dicts({3: "x"} if rank else {}, 4, device, dist.group.WORLD) == {3: "x"}


def test_only_one_rank_describes_each_parameters_state():
    on_ranks(merge_descriptions, args=("cpu",))
