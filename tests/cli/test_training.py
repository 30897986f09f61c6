import torch

from lightning_zero.cli.gpt import ByteGPT, Shape
from lightning_zero.cli.training import Workload

SHAPE = Shape(width=48, layers=2, tokens=8)


def workload(text):
    return Workload(text, SHAPE, steps=5, world_size=2, device_type="cpu")


def test_batches_repeat_across_runs_and_differ_across_ranks():
    counting = workload(bytes(range(256)))
    assert counting.batches(0).diff().eq(1).all()
    assert torch.equal(counting.batches(0), counting.batches(0))
    assert not torch.equal(counting.batches(0), counting.batches(1))


def test_the_shortest_text_fills_every_batch():
    assert workload(b"123456789").batches(0).tolist() == [[list(b"123456789")]] * 5


def test_the_model_cannot_see_the_byte_that_it_predicts():
    model = ByteGPT(SHAPE)
    first, second = model(torch.tensor([list(b"same end"), list(b"same one")]))
    torch.testing.assert_close(first[:5], second[:5])
    assert not torch.allclose(first[5], second[5])
