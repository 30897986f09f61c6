"""Compiles a model's blocks, and watches what the compiler makes of them."""

import copy

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd

from lightning_zero import Topology, full_state_dict, shard
from tests.models import rank_device
from tests.parallel.tensor.models import PER_REPLICA, Net, build, loss_of, sgd, split, tokens, train


class Backend:
    """Runs the graphs as they are, after dividing them into forward and backward as Inductor does."""

    def __init__(self, inductor=False):
        torch.compiler.reset()
        self.graphs, self.forwards, self.backwards = 0, [], []
        self.compile = (
            torch._dynamo.lookup_backend("inductor")
            if inductor
            else aot_autograd(
                fw_compiler=self.forward, bw_compiler=self.backward, partition_fn=min_cut_rematerialization_partition
            )
        )

    def __call__(self, graph, inputs):
        self.graphs += 1
        return self.compile(graph, inputs)

    def forward(self, graph, _):
        self.forwards.append(graph)
        return make_boxed_func(graph)

    def backward(self, graph, _):
        self.backwards.append(graph)
        return make_boxed_func(graph)

    def all_reduces(self):
        """The number in each forward graph, and in each backward graph."""
        target = torch.ops._c10d_functional.all_reduce.default
        return [sum(node.target is target for node in each.graph.nodes) for each in (*self.forwards, *self.backwards)]


def blocks_of(model):
    return model.blocks if isinstance(model, Net) else model.model.layers


def compile_blocks(model, backend, in_place=True, **options):
    blocks = blocks_of(model)
    for index, block in enumerate(blocks):
        if in_place:
            block.compile(backend=backend, **options)
        else:
            blocks[index] = torch.compile(block, backend=backend, **options)


def llama(**changes):
    return build("llama", use_cache=False, **changes)  # a cache ties each graph to its layer's index


def long_loss(model, batch):
    """With 14 rows in all, no activation has the shape of a weight."""
    return loss_of(model, torch.cat([batch, batch[:, :1]], 1))


def under_autocast(model, batch):
    with torch.autocast(rank_device().type, torch.bfloat16):
        return long_loss(model, batch)


def assert_compiled_trains_like_one_process(
    model, stage, size, backend, loss=long_loss, tolerance=1e-5, plan=None, prepare=compile_blocks, **options
):
    """`size` ranks split each layer. Return the model."""
    topology, reference = Topology(size), copy.deepcopy(model.to(rank_device()))
    replicas = topology.data_parallel_size
    expected = train(reference, sgd(reference.parameters()), replicas, steps=4, loss=loss)
    model, optimizer = split(model, stage, topology, plan) if size > 1 else shard(model, sgd(model.parameters()), stage)
    prepare(model, backend, **options)
    norms = train(model, optimizer, replicas, topology.data_parallel_rank, steps=4, loss=loss)
    torch.testing.assert_close(norms, expected, rtol=10 * tolerance, atol=0)
    ours, theirs = full_state_dict(model).values(), reference.state_dict().values()
    torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=tolerance, check_device=False)
    return model


def assert_keeps_no_weight(model, loss=long_loss):
    """Stage 3 passes on to enclosing hooks whatever it lets autograd keep, so no matrix of a block may reach them."""
    shapes = [sorted(p.shape) for p in blocks_of(model).parameters() if p.ndim == 2]
    saved = []

    def pack(tensor):
        saved.append(sorted(tensor.shape))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = loss(model, tokens(PER_REPLICA))
    result.backward()
    assert saved
    assert [shape for shape in saved if shape in shapes] == []
