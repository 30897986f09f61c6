"""Random shapes, dtypes, groups and layouts."""

import copy
import os
import random
from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_zero import MoEStrategy, full_state_dict
from lightning_zero.checkpoint import writer
from lightning_zero.comm.mesh import MeshAxis, Partition
from lightning_zero.core.layout import BucketEntry, Sharding, TensorLayout, is_dense, plan_buckets
from lightning_zero.core.lazy_tensor import blocks_of_shard, in_full_tensor
from lightning_zero.core.placement import Split
from lightning_zero.moe import MoE
from tests.checkpoint.tools import At, assert_same_state, read
from tests.models import blunt_adam, momentum_sgd, quiet_trainer
from tests.ranks import on_ranks

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64]


def divisors(number):
    return [each for each in range(1, number + 1) if number % each == 0]


def random_shape(generator):
    return [generator.choice([1, 2, 3, 5, 8]) for _ in range(generator.randint(0, 4))]


def in_random_order(tensor, generator):
    """The same values, with the dimensions in another order in memory."""
    order = generator.sample(range(tensor.ndim), tensor.ndim)
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.ndim)])


def random_parts(length, count, generator):
    """Uneven, scattered and maybe empty."""
    cuts, parts = sorted({0, length, *generator.choices(range(length), k=2 * count)}), [[] for _ in range(count)]
    for span in pairwise(cuts):
        generator.choice(parts).append(span)
    return tuple(map(tuple, parts))


def check_coverage(seed):
    generator = random.Random(seed)
    world_size = generator.choice([1, 2, 3, 4, 6, 8])
    team_size, bucket_bytes = generator.choice(divisors(world_size)), generator.choice([1, 200, 10**6])
    shard_size = generator.choice([None, *(size for size in divisors(world_size) if size % team_size == 0)])
    teams = Partition.by(world_size, lambda rank: rank // team_size)
    wholes, splits, members = [], [], []
    for key in range(generator.randint(1, 8)):
        shape = random_shape(generator)
        wholes.append(torch.arange(torch.Size(shape).numel()).view(shape))  # each element is its own number
        dim = generator.randrange(len(shape)) if shape and generator.random() < 0.5 else None
        parts = dim is not None and random_parts(shape[dim], team_size, generator)
        splits.append([parts and Split(tuple(shape), dim, parts, MeshAxis(teams, rank)) for rank in range(world_size)])
        own = torch.empty(splits[key][0].local_shape if parts else shape, dtype=generator.choice(DTYPES))
        sharding = Sharding.SLICED if parts else generator.choice([Sharding.SLICED, Sharding.OWNED])
        family, unit, replicas = (generator.randrange(2),), generator.choice([None, 0, 1]), parts and teams.across
        geometry = TensorLayout.of(in_random_order(own, generator))
        members.append(BucketEntry(key, geometry, sharding, family, unit, True, replicas or None))

    found = [[] for _ in wholes]
    for rank in range(shard_size or world_size):  # the other ranks have copies
        for bucket in plan_buckets(members, bucket_bytes, rank, world_size, shard_size):
            for piece in bucket.param_shards:
                key = bucket.entries[piece.position].key
                whole, split = wholes[key], splits[key][rank] or None
                blocks = blocks_of_shard(piece.of_full(split.slice(whole) if split else whole), piece)
                assert all(is_dense(block.values) for block in blocks), seed
                for block in in_full_tensor(blocks, split, once=True):
                    for offsets, values in block.no_larger_than(generator.choice([8, 100, 10**6])):
                        box = tuple(slice(at, at + size) for at, size in zip(offsets, values.shape, strict=True))
                        assert whole[box].equal(values), seed
                        found[key] += values.flatten().tolist()
    assert [sorted(each) for each in found] == [list(range(whole.numel())) for whole in wholes], seed


def test_shards_cover_each_element_once():
    for seed in range(300):
        check_coverage(seed)


PLAN = {"first": "rowwise_split_input", "up": "packed_colwise:2", "down": "rowwise", "head": "colwise_gather_output"}


class RandomModule(pl.LightningModule):
    def __init__(self, seed):
        super().__init__()
        generator = random.Random(seed)
        self.build = generator.choice([momentum_sgd, blunt_adam, blunt_adam, torch.optim.Adafactor])
        self.masters, self.first_group = generator.random() < 0.4, generator.randint(1, 12)
        self.first, self.up, self.down, self.head = nn.Linear(5, 4), nn.Linear(4, 24), nn.Linear(12, 4), nn.Linear(4, 7)
        self.experts, self.norm = MoE(4, 3, 12), nn.BatchNorm1d(4)
        dtypes = DTYPES[: 3 if self.build is torch.optim.Adafactor else None]  # it takes no complex numbers
        tensors = [torch.randn(random_shape(generator), dtype=generator.choice(dtypes)) for _ in range(6)]
        self.loose = nn.ParameterList(
            nn.Parameter(in_random_order(tensor, generator), generator.random() < 0.8) for tensor in tensors
        )
        self.tied, self.unused = self.loose[0], nn.Parameter(torch.randn(9))

    def training_step(self, batch, index):
        x = self.down(F.glu(self.up(self.norm(self.first(batch)))))
        return self.head(self.experts(x)).square().mean() + sum(p.abs().float().sin().sum() for p in self.loose)

    def configure_optimizers(self):
        parameters = list(self.parameters())
        return self.build([{"params": parameters[self.first_group :]}, {"params": parameters[: self.first_group]}])


def random_layout(module, generator):
    world_size, may_split = dist.get_world_size(), module.build is not torch.optim.Adafactor
    tensor = generator.choice(divisors(world_size)) if may_split else 1
    expert = generator.choice(divisors(world_size // tensor)) if may_split else 1
    return {
        "stage": generator.randint(1, 3),
        "tensor_parallel_size": tensor,
        "tensor_parallel_plan": PLAN if tensor > 1 else None,
        "expert_parallel_size": expert,
        "shard_size": generator.choice(
            [None, *(size for size in divisors(world_size) if size % (tensor * expert) == 0)]
        ),
        "bucket_size_mb": generator.choice([1e-5, 1e-3, 1]),
        "master_weights": module.masters,
        "compression": "int8" if generator.random() < 0.2 else None,
    }


def run_leg(folder, seed, leg):
    """Resume the last leg's checkpoint in a new layout, train on, and save. Gathering tells what the state is."""
    generator, states = random.Random(f"{seed} {leg}"), []
    module = RandomModule(seed)
    layout, writer.BLOCK_BYTES = random_layout(module, generator), generator.choice([100, 10**6])
    if leg and (layout["stage"] == 3 or layout["expert_parallel_size"] > 1) and generator.random() < 0.6:
        with torch.device("meta"):
            module = RandomModule(seed)
    checkpoint_format = "full" if generator.random() < 0.2 else "sharded"

    def note(trainer):
        optimizer_state = copy.deepcopy(trainer.optimizers[0].state_dict())
        states.append({"state_dict": full_state_dict(module), "optimizer_states": [optimizer_state]})

    def save(trainer):
        trainer.save_checkpoint(folder / f"{seed}-{leg}.ckpt")
        note(trainer)

    strategy, earlier = MoEStrategy(checkpoint_format=checkpoint_format, **layout), folder / f"{seed}-{leg - 1}.ckpt"
    callbacks = At(on_train_start=note, on_train_end=save)
    trainer = quiet_trainer(strategy, max_epochs=leg + 1, callbacks=callbacks)
    data = torch.Generator().manual_seed(dist.get_rank() // layout["tensor_parallel_size"])
    try:
        trainer.fit(
            module,
            DataLoader(torch.randn(2, 6, 5, generator=data), batch_size=None),
            ckpt_path=earlier if leg else None,
        )
        if trainer.is_global_zero:  # whose buffers are the ones to save
            assert_same_state(read(folder / f"{seed}-{leg}.ckpt"), states[1], 0)
            if leg:
                assert_same_state(without_errors(read(earlier)), without_errors(states[0]), 0)
    except Exception as error:
        error.add_note(f"seed {seed}, leg {leg}, {checkpoint_format}, {layout}")
        raise


def without_errors(checkpoint):
    """Those of compression, which belong to one layout."""
    (state,) = checkpoint["optimizer_states"]
    state["masters"] = state.pop("lightning_zero", {}).get("master_weights", {})
    return checkpoint


def run_legs(folder, seeds, leg):
    for seed in seeds:
        with mock.patch.object(writer, "BLOCK_BYTES"):  # each leg draws its own
            run_leg(folder, seed, leg)


@pytest.mark.slow
def test_any_layouts_checkpoint_loads_in_any_other(tmp_path, device):
    seeds = range(int(os.environ.get("CHECKPOINT_SEEDS", 6)))
    for leg, world_size in enumerate([3, 4, 1, 2]):
        on_ranks(partial(run_legs, tmp_path, seeds, leg), world_size, timeout=60 * len(seeds), device=device)
