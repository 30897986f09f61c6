"""Compiled blocks of split layers, against one uncompiled process on the joined batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_zero import Topology, ZeroStrategy, gathered, parallelize
from lightning_zero.errors import SetupError
from lightning_zero.testing import RunIf
from tests.models import quiet_trainer
from tests.parallel.tensor.compiling import (
    Backend,
    assert_compiled_trains_like_one_process,
    assert_keeps_no_weight,
    compile_blocks,
    llama,
)
from tests.parallel.tensor.models import PLAN, VOCABULARY, Module, build, from_all_ranks, loader, loss_of, sgd, tokens
from tests.ranks import on_ranks

MLP = {"0.up": "colwise", "0.down": "rowwise"}


class Mlp(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.up, self.down, self.compute = nn.Linear(6, 12), nn.Linear(12, 6), compute
        self.act, self.dropout = nn.PReLU(), nn.Dropout(0.0)

    def forward(self, x, rate=0.0):
        return self.compute(self, x, rate)


class Holder(nn.ModuleList):
    def forward(self, x, *args):
        return self[0](x, *args)


def compiled_mlp(compute, plan=MLP):
    """A split model of one compiled block, and a plain copy of it."""
    torch.compiler.reset()
    torch.manual_seed(0)
    reference = Holder([Mlp(compute)])
    model = parallelize(copy.deepcopy(reference), Topology(2), tensor_parallel_plan=plan)
    model[0].compile(backend="eager")
    return model, reference


def features():
    return (tokens(4) / VOCABULARY).requires_grad_()


def plain_block():
    backend = Backend()
    assert_compiled_trains_like_one_process(build("net"), 2, 2, backend, fullgraph=True)
    assert (backend.graphs, backend.all_reduces()) == (1, [2, 2])
    torch.compiler.reset()


def mistakes_are_still_refused():
    for message, compute in {
        "computes something else": lambda self, x, _: self.down(self.up(x).softmax(-1)),
        "replicated_with_grad_allreduce": lambda self, x, _: self.down(self.act(self.up(x))),
        "must give it the same input": lambda self, x, _: self.down(self.up(x + dist.get_rank())),
    }.items():
        with pytest.raises(SetupError, match=message):
            compiled_mlp(compute)[0](features())


def dropout_that_starts_late():
    def compute(self, x, rate):
        self.hidden = F.dropout(self.dropout(self.up(x)), rate)
        return self.down(self.hidden)

    model, _ = compiled_mlp(compute)
    model(features()), model(features())
    with pytest.raises(RuntimeError, match="drew random numbers"):
        model(features(), 0.5)
    model[0].dropout.p = 0.5
    for _ in range(3):
        model(features())
        first, second = from_all_ranks((model[0].hidden == 0).tolist())
        assert first != second


def ranks_with_different_graphs():
    rank = dist.get_rank()

    def compute(self, x, _):
        first = self.up(x)
        if rank:
            torch._dynamo.graph_break()
        return self.down(first * self.up(x))

    model, _ = compiled_mlp(compute)
    model(features())
    with pytest.raises(SetupError, match="different graphs"):
        model(features())

    model, reference = compiled_mlp(lambda self, x, _: self.down(self.up(x) * self.up(x)))
    if rank:
        model[0].up.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    for _ in range(2):
        x = features()
        assert_close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (model, reference)))
    with gathered(model):
        if rank == 0:
            assert_close(model.eval()(x), reference(x))


def one_of_two_layers_is_checkpointed():
    def compute(self, x, _):
        return self.down(self.up(x) * checkpoint(lambda x: self.up(x).tanh(), x, use_reentrant=False))

    model, reference = compiled_mlp(compute)
    for _ in range(3):
        x = features()
        assert_close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (model, reference)))


def a_block_and_its_checks():
    plain_block()
    mistakes_are_still_refused()
    dropout_that_starts_late()
    ranks_with_different_graphs()
    one_of_two_layers_is_checkpointed()
    torch.compiler.reset()


def other_styles():
    torch.manual_seed(0)
    layers = nn.Embedding(VOCABULARY, 5), nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3), nn.Linear(3, 4)
    plan = {"0.0": "embedding_rowwise", "0.1": "colwise_gather_output", "0.3": "rowwise_split_input"}
    backend = Backend()
    assert_compiled_trains_like_one_process(
        nn.Sequential(nn.Sequential(*layers)),
        1,
        2,
        backend,
        loss=lambda model, batch: (model(batch) - 4).square().mean(),
        plan=plan,
        prepare=wrap_first,
    )
    assert backend.graphs == 1


def wrap_first(model, backend):
    model[0] = torch.compile(model[0], backend=backend, fullgraph=True)


class Checkpointed(nn.Module):
    def __init__(self, block, reentrant=False):
        super().__init__()
        self.block, self.reentrant = block, reentrant

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=self.reentrant)


def checkpoints():
    """The first backward pass repeats an uncompiled forward pass and a compiled one, each as it ran."""

    def two_passes(model, batch):
        return (model(batch) - model(batch.flip(1)).roll(1, 2)).square().mean()

    def outside(model, backend):
        compile_blocks(model, backend)
        model.blocks = nn.ModuleList(map(Checkpointed, model.blocks))

    def inside(model, backend):
        for index, block in enumerate(model.blocks):
            model.blocks[index] = torch.compile(Checkpointed(block), backend=backend, fullgraph=True)

    for prepare in outside, inside:
        backend = Backend()
        assert_compiled_trains_like_one_process(build("net"), 2, 2, backend, two_passes, prepare=prepare)
        assert backend.graphs == 1


def in_a_trainer():
    backend, module, reference = Backend(), Module(), build("net")
    compile_blocks(module.net, backend)
    strategy = ZeroStrategy(stage=2, tensor_parallel_size=2, tensor_parallel_plan=PLAN)
    quiet_trainer(strategy, max_epochs=1).fit(module, loader(8, 2))
    optimizer = sgd(reference.parameters())
    for batch in loader(8, 2):
        optimizer.zero_grad()
        loss_of(reference, batch).backward()
        optimizer.step()
    assert_close(module.net.state_dict(), reference.state_dict())
    assert backend.graphs == 1


def other_uses():
    other_styles()
    checkpoints()
    in_a_trainer()
    torch.compiler.reset()


def llama_at_stage_3():
    backend = Backend()
    assert_keeps_no_weight(assert_compiled_trains_like_one_process(llama(), 3, 2, backend))
    assert (backend.graphs, backend.all_reduces()) == (1, [2, 2])  # query, key and value share one
    torch.compiler.reset()


def with_inductor():
    backend = Backend(inductor=True)
    assert_keeps_no_weight(assert_compiled_trains_like_one_process(build("net"), 3, 2, backend, in_place=False))
    assert backend.graphs == 1
    torch.compiler.reset()


@pytest.mark.slow
def test_a_block_is_one_graph_and_keeps_its_checks():
    on_ranks(a_block_and_its_checks)


@pytest.mark.slow
def test_other_styles_checkpoints_and_a_trainer():
    on_ranks(other_uses)


@pytest.mark.slow
@RunIf(packages=["transformers"])
def test_llama_with_stage_3_on_four_ranks(device):
    on_ranks(llama_at_stage_3, 4, device=device)


@pytest.mark.slow
def test_inductor(device):
    on_ranks(with_inductor, device=device)
