import random

import pytest
import torch

from lightning_zero.core.layout import BucketEntry, Sharding, TensorLayout, is_dense, plan_buckets


def random_members(generator):
    members = []
    for key in range(generator.randint(1, 25)):
        shape = [generator.randint(1, 9) for _ in range(generator.randint(0, 3))]
        tensor = torch.empty(shape, dtype=generator.choice([torch.float32, torch.bfloat16]), device="meta")
        tensor = tensor.permute(generator.sample(range(len(shape)), len(shape)))
        sharding = generator.choice([Sharding.SLICED, Sharding.OWNED])
        members.append(BucketEntry(key, TensorLayout.of(tensor), sharding, (generator.randint(0, 1),)))
    generator.shuffle(members)
    return members


@pytest.mark.parametrize("seed", range(40))
def test_pieces_cover_each_element_once(seed):
    generator = random.Random(seed)
    members, world_size, size = random_members(generator), generator.randint(1, 7), generator.choice([1, 300, 10**6])
    covered = {member.key: torch.zeros(member.layout.numel) for member in members}
    for rank in range(world_size):
        for bucket in plan_buckets(members, size, rank, world_size):
            assert len({(member.optimizer_ids, member.sharding, member.layout.dtype) for member in bucket.entries}) == 1
            for piece in bucket.param_shards:
                covered[bucket.entries[piece.position].key][piece.start : piece.stop] += 1
                assert piece.is_full or bucket.sharding is Sharding.SLICED
            if bucket.sharding is Sharding.SLICED:
                assert bucket.shard_numel * world_size == bucket.size
    assert all((counts == 1).all() for counts in covered.values())


def test_buckets_come_in_the_order_in_which_they_fill():
    def member(key, numel, dtype):
        return BucketEntry(key, TensorLayout((numel,), (1,), dtype), Sharding.SLICED, ())

    members = [
        member(3, 2, torch.half),
        member(2, 20, torch.float),
        member(1, 20, torch.float),
        member(0, 2, torch.half),
    ]
    assert [[m.key for m in bucket.entries] for bucket in plan_buckets(members, 100, 0, 2)] == [[1, 2], [0, 3]]


def test_whole_tensors_are_balanced():
    sizes = [90, 10, 50, 40, 30, 20, 60]
    members = [
        BucketEntry(key, TensorLayout((n,), (1,), torch.float), Sharding.OWNED, ()) for key, n in enumerate(sizes)
    ]
    assert [sum(bucket.shard_numel for bucket in plan_buckets(members, 300, rank, 3)) for rank in range(3)] == [
        110,
        100,
        90,
    ]


def test_flattening_follows_memory_order():
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    geometry = TensorLayout.of(image)
    assert geometry.flatten(image).data_ptr() == image.data_ptr()
    assert torch.equal(geometry.flatten(image.contiguous()), image.permute(0, 2, 3, 1).flatten())
    assert torch.equal(geometry.view(geometry.flatten(image)), image)
    assert is_dense(image)
    assert not is_dense(image[:, :2])
