"""What a GPU's speed depends on, seen on the CPU: collectives start early, and the host never waits."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_zero import ZeroStrategy, shard
from lightning_zero.comm.sync.consensus import AllReduceMax, DesyncCheck
from lightning_zero.testing import mock_backend
from tests.models import (
    TINY_BUCKET_MB,
    Module,
    Net,
    batches,
    loss_of,
    momentum_sgd,
    quiet_trainer,
)
from tests.ranks import on_ranks, only_on_gpu


def test_reduction_overlaps_backward_whatever_the_order_of_definition():
    class Shuffled(Net):
        def middle(self, x):
            return self.layers[0](self.layers[2](x))  # and one is never used

    with mock_backend() as record:
        model = Shuffled()
        shard(model, momentum_sgd(model.parameters()), bucket_size_mb=TINY_BUCKET_MB / 2)
        sent_early = []
        model.first.weight.register_hook(lambda _: sent_early.append(record.names.count("reduce_scatter")))
        for batch in batches(2):
            record.clear()
            loss_of(model, batch).backward()
    assert sent_early == [1, 3]


def test_compiled_graphs_are_cut_so_that_reduction_overlaps():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    with mock_backend():
        module = Module(Net(lambda: nn.Sequential(nn.Linear(11, 30000), nn.Linear(30000, 11))))
        module.net.compile(backend=backend)
        quiet_trainer(ZeroStrategy(bucket_size_mb=TINY_BUCKET_MB), max_steps=1).fit(module)
    torch.compiler.reset()
    assert len(graphs) >= 3


class ScalarReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._local_scalar_dense.default
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["zero1", "zero2"])
def test_a_steady_step_reads_nothing_back(name):
    """Except the announcements, which a GPU has long since copied to the host."""

    class Watched(Module):
        def optimizer_step(self, *args, **kwargs):
            with (
                ScalarReads() as scalars,
                mock.patch.object(AllReduceMax, "read", autospec=True, side_effect=AllReduceMax.read) as read,
            ):
                super().optimizer_step(*args, **kwargs)
            self.seen.append(
                scalars.count + sum(len(call.args[0]._values) != 2 * DesyncCheck.SIZE for call in read.mock_calls)
            )

    with mock_backend():
        module = Watched()
        quiet_trainer(name, gradient_clip_val=1.0, accumulate_grad_batches=2).fit(module)
    assert module.seen[1:] == [0, 0, 0]


@only_on_gpu
@pytest.mark.parametrize("stage", [1, 3])
def test_the_host_never_waits_for_the_gpu(stage, device):
    def body():
        model = Net().cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        shard(model, optimizer, stage, bucket_size_mb=TINY_BUCKET_MB)
        for step, batch in enumerate([(x.cuda(), y.cuda()) for x, y in batches()]):
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        torch.cuda.set_sync_debug_mode("default")
        return norm.item()

    first, second = on_ranks(body, device=device)
    assert first == second > 0


@only_on_gpu
def test_a_slow_stream_and_a_side_stream_change_nothing(device):
    def body(rank):
        def train(disturbed):
            torch.manual_seed(0)
            model = Net().cuda()
            optimizer = shard(model, momentum_sgd(model.parameters()), bucket_size_mb=TINY_BUCKET_MB)[1]
            if disturbed:
                model.layers[rank].linear.weight.register_hook(lambda _: torch.cuda._sleep(10**8))
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream() if disturbed else None):
                for x, y in batches():
                    optimizer.zero_grad()
                    loss_of(model, (x.cuda(), y)).backward()
                    optimizer.step()
            torch.cuda.synchronize()
            return model.state_dict()

        torch.testing.assert_close(train(disturbed=True), train(disturbed=False), rtol=0, atol=0)

    on_ranks(body, device=device)
