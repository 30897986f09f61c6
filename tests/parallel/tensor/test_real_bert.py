"""One step of the real BERT, split over two ranks, beside a whole copy under ZeRO in the same processes."""

import copy

import pytest
import torch
import torch.distributed as dist

from lightning_zero import Topology, parallelize, placement, shard
from lightning_zero.testing import spawn

pytestmark = pytest.mark.slow

NAME = "google-bert/bert-base-uncased"
TEXTS = ["The film was a quiet triumph.", "I want those two hours of my life back.", "Zebras zigzag unpredictably."]
ADAM_RATE, ADAM_EPSILON = 1e-2, 1e-8


def own_slice(whole, parameter):
    dim = placement(parameter).split_dim
    return whole if dim is None else whole.chunk(2, dim)[dist.get_rank()]


def adam_allowance(gradient):
    """Adam's first step is `rate * g / (|g| + epsilon)`: it turns a rounding error in a vanishing `g` into a full step.

    So an element may differ by as much as its step changes when its gradient moves by a rounding error, and no more.
    That error is 1e-4 of the tensor's largest gradient, plus 1e-8 for those that are all noise, as a key's bias's is.
    The exact zeros of any other, such as unused tokens' rows, get no allowance.
    """
    error = 1e-4 * gradient.abs().max() + 1e-8
    low, high = (ADAM_RATE * each / (each.abs() + ADAM_EPSILON) for each in (gradient - error, gradient + error))
    return torch.where(gradient == 0, 0, high - low) if gradient.abs().max() > 1e-6 else high - low


def step_both(pretrained, batch, build_optimizer):
    topology, whole, model = Topology(tensor_parallel_size=2), copy.deepcopy(pretrained), copy.deepcopy(pretrained)
    parallelize(model, topology)
    pairs = [shard(each, build_optimizer(each.parameters()), stage=2) for each in (model, whole)]
    losses = [each(**batch).loss for each, _ in pairs]
    torch.testing.assert_close(*losses, rtol=0, atol=1e-6)
    for loss, (_, optimizer) in zip(losses, pairs, strict=True):
        loss.backward()
        optimizer.step()
    assert sum(placement(p).split_dim is not None for p in model.parameters()) == 1 + 12 * 10
    for (name, part), theirs in zip(model.named_parameters(), whole.parameters(), strict=True):
        yield name, part, (part - own_slice(theirs, part)).detach().abs()


def compare(folder):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.manual_seed(0)
    pretrained = AutoModelForSequenceClassification.from_pretrained(folder)  # in evaluation mode, so without dropout
    batch = AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    batch["labels"] = torch.tensor([1, 0, 1])
    names, parameters = zip(*pretrained.named_parameters(), strict=True)
    gradients = dict(zip(names, torch.autograd.grad(pretrained(**batch).loss, parameters), strict=True))

    largest = 0.0
    for name, _, difference in step_both(pretrained, batch, lambda p: torch.optim.SGD(p, lr=0.1)):
        largest = max(largest, difference.max().item())
        assert largest <= 1e-6, name

    elements = differing = 0
    for name, part, difference in step_both(pretrained, batch, lambda p: torch.optim.Adam(p, ADAM_RATE, fused=True)):
        assert (difference <= own_slice(adam_allowance(gradients[name]), part) + 1e-6).all(), name
        elements, differing = elements + part.numel(), differing + (difference > 1e-4).sum().item()
    assert differing < 1e-3 * elements
    return largest, differing / elements


def test_one_step_of_sgd_and_of_adam():
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(NAME, allow_patterns=["config.json", "model.safetensors", "tok*", "vocab.txt"])
    except OSError as error:
        pytest.skip(f"{NAME} cannot be downloaded: {error}")
    for largest, share in spawn(compare, 2, args=(folder,), timeout=500):
        print(f"SGD: differences up to {largest:.1e}. Adam: {share:.4%} of the elements differ by over 1% of a step.")
