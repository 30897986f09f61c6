"""Measure what the index of a large job's sharded checkpoint costs, in one process and without any tensor's values.

The model has the shapes of Llama 70B, with master weights and AdamW's two moments. The ranks' reports are made up from
its real buckets. "commit" is rank 0's time to read them and write `.metadata`; "load" is one rank's time to open the
index and find its blocks. Both are CPU time. Exits with code 1 if either takes over 10 s.
"""

import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from unittest import mock

import numpy as np
import torch

from lightning_zero.checkpoint.format import BOX, CHECKSUM, LENGTH, START
from lightning_zero.checkpoint.reader import ShardedCheckpoint
from lightning_zero.checkpoint.shards import Description, LocalShards, ShardedPlaceholder
from lightning_zero.checkpoint.storage import METADATA, StoragePath
from lightning_zero.checkpoint.writer import Coordinator, check_torch
from lightning_zero.cli.command import Parser, format_table, positive_int
from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.mesh import Mesh, Topology
from lightning_zero.core.layout import BucketEntry, Sharding, TensorLayout, plan_buckets
from lightning_zero.core.lazy_tensor import blocks_of_shard

MOST_SECONDS = 10
COPIES = 4  # of each parameter: the weight, its master and two moments
SHAPES = [*[(8192, 8192), (1024, 8192), (8192,)] * 2, (28672, 8192), (28672, 8192), (8192, 28672)]  # of one layer
LAYOUTS = [TensorLayout.of(torch.empty(shape, device="meta")) for shape in SHAPES]

Box = tuple[tuple[int, ...], tuple[int, ...]]


def boxes_in_a_layer(stage: int, rank: int, world: int) -> dict[int, list[Box]]:
    """Return the offsets and sizes of one rank's blocks, by parameter."""
    unit = 0 if stage == 3 else None
    entries = [BucketEntry(key, layout, Sharding.SLICED, (0,), unit) for key, layout in enumerate(LAYOUTS)]
    boxes = defaultdict(list)
    for bucket in plan_buckets(entries, Collectives.bucket_bytes, rank, world):
        for shard in bucket.param_shards:
            values = shard.of_bucket_shard(torch.empty(bucket.shard_numel, device="meta"))
            for block in blocks_of_shard(values, shard):
                boxes[bucket.entries[shard.position].key].append((block.offsets, tuple(block.values.shape)))
    return boxes


def report_of(boxes: dict[int, list[Box]], rank: int, layers: int) -> np.ndarray:
    layer = [
        [key, 0, 0, 4 * np.prod(sizes) + 1577, 0, *offsets, *sizes, *[0, 0] * (2 - len(sizes))]
        for key in boxes
        for offsets, sizes in boxes[key]
    ]
    outline = [[-1, 0, 0, 10**6, 0, 0, 0, 0, 0]] if rank == 0 else []
    copies = np.tile(np.array(layer, "<i8").reshape(-1, 1 + BOX + 4), (COPIES * layers, 1))
    copies[:, 0] += np.repeat(np.arange(COPIES * layers) * len(SHAPES), len(layer))
    report = np.concatenate([outline, copies]) if outline else copies
    rows = report[:, 1:]
    rows[:, START] = rows[:, LENGTH].cumsum() - rows[:, LENGTH]
    rows[:, CHECKSUM] = np.random.default_rng(rank).integers(2**32, size=len(rows))
    return report


def measure(stage: int, world: int, layers: int, target: StoragePath) -> tuple[int, int, float, float]:
    """Return the number of blocks, the bytes of `.metadata`, and the seconds of the commit and of the load."""
    layouts = enumerate(LAYOUTS * COPIES * layers)
    state = {f"tensor.{number}": ShardedPlaceholder.of(Description(number, layout)) for number, layout in layouts}
    coordinator = Coordinator({"state_dict": state}, LocalShards(Mesh(Topology(), world, 0)), target)
    plan = coordinator.plan
    folder = StoragePath(plan.folder)
    blocks = 0
    for rank in range(world):
        report = report_of(boxes_in_a_layer(stage, rank, world), rank, layers)
        folder.files.pipe_file(folder.child(plan.report_file(rank)), report.tobytes())
        blocks += len(report)
    own = boxes_in_a_layer(stage, world // 2, world)
    data_files = {plan.data_file(rank, 0): sys.maxsize for rank in range(world)}
    listing = StoragePath.listing
    with mock.patch.object(StoragePath, "listing", lambda place: listing(place) | data_files):
        start = time.process_time()
        coordinator.commit(world)
        committed = time.process_time()
        for number, tensor in enumerate(ShardedCheckpoint(target).index.tensors.values()):
            if boxes := own.get(number % len(SHAPES)):
                assert len(tensor.blocks.overlapping(boxes)) == len(boxes)
        loaded = time.process_time()
    return blocks, target.listing()[METADATA], committed - start, loaded - committed


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--stages", type=int, nargs="+", choices=(1, 2, 3), default=(2, 3))
    parser.add_argument("--world", type=positive_int, default=1024, help="ranks (default: 1024)")
    parser.add_argument("--layers", type=positive_int, default=80, help="(default: 80)")
    arguments = parser.parse_args(argv)
    check_torch()  # it imports what a job has imported at set-up
    rows = [["", "blocks", METADATA, "commit", "load"]]
    slowest = 0.0
    for stage in arguments.stages:
        with tempfile.TemporaryDirectory() as folder:
            blocks, nbytes, *seconds = measure(stage, arguments.world, arguments.layers, StoragePath(f"{folder}/a"))
        rows.append([f"zero{stage}", f"{blocks:,}", f"{nbytes / 1e6:.0f} MB", *(f"{each:.2f} s" for each in seconds)])
        slowest = max(slowest, *seconds)
    print(format_table(rows))
    if slowest > MOST_SECONDS:
        sys.exit(f"Over the limit of {MOST_SECONDS} s.")


if __name__ == "__main__":
    main()
