"""`parallelize` and `shard`, against DDP with every expert on every rank."""

import copy
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_zero import Topology, full_state_dict, gathered, parallelize, placement, shard
from lightning_zero.errors import RanksAbsentError, SetupError
from lightning_zero.moe import MoE, collect_losses, update_biases
from lightning_zero.testing import spawn
from tests.models import INPUTS, TINY_BUCKET_MB, batches, momentum_sgd, rank_device
from tests.moe.models import EVERY_OPTION, EXPERTS, HIDDEN, Mixture, be_quiet
from tests.ranks import on_ranks


def spread(model, stage=2, size=2, optimizer=momentum_sgd, rank_timeout=timedelta(seconds=60), **options):
    topology = Topology(expert_parallel_size=size)
    parallelize(model, topology, rank_timeout=rank_timeout)
    options.setdefault("bucket_size_mb", 4 * TINY_BUCKET_MB)
    return shard(model, optimizer(model.parameters()), stage, topology=topology, rank_timeout=rank_timeout, **options)


def train(model, optimizer, feed):
    norms = []
    for step, (x, _) in enumerate(batches(3)):
        optimizer.zero_grad()
        with collect_losses(model) as losses:
            output = model(*feed(x.to(rank_device()), step))
        ((output - 1).square().sum() + sum(losses)).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        if losses:
            update_biases(model)
    return norms


def assert_trains_as_ddp(model, stage, size=2, feed=lambda x, step: (x,), unused=False):
    reference = DistributedDataParallel(copy.deepcopy(model.to(rank_device())), find_unused_parameters=unused)
    plain = momentum_sgd(reference.parameters())
    model, optimizer = spread(model, stage, size)
    assert_close(train(model, optimizer, feed), train(reference, plain, feed))
    assert_close(full_state_dict(model), reference.module.state_dict(), check_device=False)
    assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"], check_device=False)
    return model, reference.module


def favouring(*experts):
    model = Mixture(bias_update_rate=0.1)
    for block in model.blocks:
        block.moe.router.selection_bias[list(experts)] = 9
    return model


class OwnExperts(nn.Module):
    """The slowest way to keep the contract, with another output width and a child module."""

    def __init__(self):
        super().__init__()
        self.num_experts = EXPERTS
        self.weight = nn.Parameter(torch.randn(EXPERTS, HIDDEN, 2 * HIDDEN) / 3)
        self.bias = nn.Embedding(EXPERTS, 2 * HIDDEN)

    def forward(self, x, choices, gates):
        output = x.new_zeros(len(x), 2 * HIDDEN)
        for token, place in (choices < self.num_experts).nonzero():
            expert = choices[token, place]
            output[token] += gates[token, place] * (x[token] @ self.weight[expert] + self.bias(expert)).tanh()
        return output


class OwnLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(HIDDEN, EXPERTS + 1), OwnExperts()  # the last choice is no expert

    def forward(self, x, mask):
        gates, choices = self.router(x).softmax(-1).topk(3)
        return self.experts(x, gates=gates, choices=choices)[:, ::2]


class Branching(Mixture):
    """Only odd ranks use `extra`, and only their first layer's input needs a gradient."""

    def __init__(self):
        super().__init__()
        self.extra = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(2))

    def forward(self, x):
        x = self.first(x).detach()
        for extra, block in zip(self.extra, self.blocks, strict=True):
            x = x + block.moe(extra(x) if dist.get_rank() % 2 else x)
        return self.last(x)


def corners():
    be_quiet()
    rank = dist.get_rank()
    for stage in (1, 2, 3):
        assert_trains_as_ddp(favouring(0, 1), stage)  # rank 1 receives nothing, and six experts are idle
        assert_trains_as_ddp(Mixture(**EVERY_OPTION), stage, feed=lambda x, step: (x[: 5 * (rank != step)],))
        assert_trains_as_ddp(Branching(), stage, unused=True)
    assert_trains_as_ddp(Mixture(), 2, feed=lambda x, step: (x, torch.arange(5, device=x.device) < step * rank))
    frozen = Mixture()
    for block in frozen.blocks:
        block.moe.experts.requires_grad_(False)
    assert_trains_as_ddp(frozen, 3)
    own = Mixture()
    own.blocks[1].moe = OwnLayer()
    assert_trains_as_ddp(own, 2)


def test_empty_ranks_idle_experts_unused_parameters_and_own_experts(device):
    on_ranks(corners, device=device)


def side_by_side(stage, optimizer_class):
    """Returns the outputs, and for each expert tensor: ours, the other model's slice, and that slice's gradient."""
    torch.manual_seed(42 + dist.get_rank())
    whole = Mixture().bfloat16()
    split, x = copy.deepcopy(whole), torch.randn(16, INPUTS).bfloat16()
    options = {"master_weights": True, "full_gradients": stage == 1}
    split, ours = spread(split, stage, optimizer=lambda parameters: optimizer_class(parameters, lr=1.0), **options)
    whole, theirs = shard(whole, optimizer_class(whole.parameters(), lr=1.0), stage, **options)
    local = Mixture().bfloat16()
    local.load_state_dict(whole.state_dict())
    outputs = [model(x) for model in (split, whole, local)]
    for output in outputs:
        output.float().square().mean().backward()
    ours.step()
    theirs.step()
    assert torch.equal(outputs[0], outputs[1])
    for part, full, unreduced in zip(*(model.parameters() for model in (split, whole, local)), strict=True):
        if placement(part).split_dim is not None:
            dist.all_gather(gradients := [torch.empty_like(full) for _ in range(2)], unreduced.grad)
            yield part, full.chunk(2)[dist.get_rank()], torch.stack(gradients).float().chunk(2, 1)[dist.get_rank()]


def two_models_in_bfloat16():
    for stage in (1, 2):
        # The unsplit model rounds each rank's gradient to bfloat16 before it adds them, and the split one only the sum.
        # Adam's first step is lr * sign, so it is compared except where the two ranks' gradients cancel to within that
        # rounding. The SGD step, which is the gradient itself, is compared everywhere.
        for part, expected, gradients in side_by_side(stage, torch.optim.Adam):
            vanishes = gradients.sum(0).abs() < gradients.abs().sum(0) / 2**7
            assert vanishes.float().mean() < 0.02
            assert_close(part[~vanishes], expected[~vanishes])
        for part, expected, gradients in side_by_side(stage, torch.optim.SGD):
            rounding = (expected.float().abs() + gradients.abs().sum(0) / 2) / 2**7
            assert ((part.float() - expected.float()).abs() <= rounding).all()
            assert (gradients.mean(0).abs() > 2 * rounding).any()  # so a wrong scale would show


def test_a_split_and_an_unsplit_model_train_side_by_side():
    on_ranks(two_models_in_bfloat16)


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.is_floating_point() and not result.is_meta:
            self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
        return result


def built_on_meta(stage, size):
    with torch.device("meta"):
        model = nn.Sequential(MoE(32, 64, EXPERTS, bias_update_rate=0.1))
    whole = model[0].experts.up_proj.nbytes
    torch.manual_seed(dist.get_rank())
    with LargestTensor() as largest:
        spread(model, stage, size)
    assert largest.nbytes < whole
    return full_state_dict(model)


def four_ranks():
    be_quiet()
    rank = dist.get_rank()
    for size, stage, reentrant in [(2, 1, True), (2, 2, False), (2, 3, True), (4, 2, True), (4, 3, False)]:
        model, reference = assert_trains_as_ddp(Mixture(reentrant, **EVERY_OPTION), stage, size)
        for (name, parameter), whole in zip(model.named_parameters(), reference.parameters(), strict=True):
            where, parts = placement(parameter), size if ".experts." in name else 1
            assert (where.split_size, where.replica_size) == (parts, 4 // parts), name
            assert dist.get_process_group_ranks(where.replica_group) == list(range(rank % parts, 4, parts))
            assert len(parameter) == len(whole) // parts
    first, second = built_on_meta(2, 4), built_on_meta(3, 2)
    assert_close(first, second, rtol=0, atol=0)
    assert len(first["0.experts.up_proj"].unique(dim=0)) == EXPERTS
    with pytest.raises(SetupError, match=r"size=4` must divide .* ranks, 4, .* experts, 6\. These would: 1, 2\."):
        spread(Mixture(num_experts=6), size=4)


def test_placements_checkpointing_and_the_meta_device_on_four_ranks(device):
    on_ranks(four_ranks, 4, device=device)


def mismatches():
    be_quiet()
    model, reference = assert_trains_as_ddp(Mixture(), 2)
    x, rank = torch.randn(4, HIDDEN), dist.get_rank()
    if rank == 0:  # the other rank serves these calls from its next pass
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            for number in (1, 0):
                assert_close(model.blocks[number](x), reference.blocks[number](x))
    assert_close(model.blocks[0](x), reference.blocks[0](x))

    with pytest.raises(RuntimeError, match=r"rank 0 runs `blocks.0.moe.experts` with .* rank 1 runs `blocks.1.moe"):
        model.blocks[rank](x)
    first, second = (parallelize(MoE(HIDDEN, 8, 4), Topology(expert_parallel_size=2)) for _ in range(2))
    for other in (second, copy.deepcopy(first)):
        with torch.no_grad(), pytest.raises(RuntimeError, match="another model's experts"):
            (first, other)[rank](x)
    outputs = first(x), second(x)
    with pytest.raises(RuntimeError, match="is in the backward pass"):
        outputs[rank].sum().backward()
    with pytest.raises(IndexError, match="negative index"):
        first.experts(x, torch.full((4, 1), -rank), torch.ones(4, 1))
    with pytest.raises(TypeError, match=r"must be called with .* It got: torch.float32 \(1, 4, 8\)"):
        first.experts(x[None], torch.zeros(4, 1).long(), torch.ones(4, 1))

    model, _ = spread(copy.deepcopy(reference), rank_timeout=timedelta(seconds=1))
    with gathered(model), torch.no_grad():
        if rank == 1:
            assert_close(model.blocks[0](x), reference.blocks[0](x))
    if rank == 0:
        start = time.monotonic()
        with torch.no_grad(), pytest.raises(RanksAbsentError, match=r"within 1\.\d s.*gathered.*synced_gpus"):
            model.blocks[0](x)
        assert time.monotonic() - start < 20
    dist.barrier()


def test_ranks_that_run_different_passes_get_the_right_result_or_an_error():
    spawn(mismatches)
