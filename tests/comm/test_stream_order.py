"""The code for CUDA and NCCL, on real ranks under `fake_cuda`, which fails on any race."""

import time
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_zero import BaguaStrategy, MoEStrategy, ZeroStrategy, _private_torch, full_state_dict, no_sync, shard
from lightning_zero.algorithms.catalog import ByteGrad, Decentralized, LowPrecisionDecentralized
from lightning_zero.algorithms.peers import Network
from lightning_zero.comm.context import CommContext
from lightning_zero.comm.mesh import Mesh, Topology
from lightning_zero.comm.streams import CudaCommStream, Handle
from lightning_zero.comm.sync import consensus, liveness
from lightning_zero.comm.sync.consensus import AllReduceMax, Claim, DesyncCheck
from lightning_zero.comm.sync.waiting import SyncPoint
from lightning_zero.core.grads.reducer import Schedule
from lightning_zero.core.params.unit import UnshardHandle
from lightning_zero.testing import spawn
from tests.algorithms.helpers import module_for
from tests.comm.fake_cuda import PATIENCE, fake_cuda, mutated
from tests.comm.host_streams import streams_played_by_host
from tests.models import (
    TINY_BUCKET_MB,
    Net,
    UnknownSGD,
    ValidatedModule,
    assert_same,
    batches,
    loader,
    loss_of,
    quiet_trainer,
)
from tests.moe.models import EVERY_OPTION, Mixture, Trained, be_quiet


def train(before_step=lambda step: None, micro_batches=1, net=Net, steps=2, **arguments):
    torch.manual_seed(0)
    model = net(depth=2)
    sgd = UnknownSGD if "optimizer_kind" in arguments else torch.optim.SGD
    optimizer = sgd(model.parameters(), lr=0.05, momentum=0.8, foreach=True)  # the default on CUDA
    shard(model, optimizer, bucket_size_mb=TINY_BUCKET_MB, **arguments)
    for step in range(steps):
        before_step(step)
        optimizer.zero_grad()
        for index, batch in enumerate(batches(micro_batches, seed=step), 1):
            with nullcontext() if index == micro_batches else no_sync(model):
                loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    before_step(steps)
    return full_state_dict(model)


def check_steps(**arguments):
    """Gloo's path gives the same weights, and after the first step the device's queue never runs dry."""
    counts = []
    with fake_cuda() as gpu:
        weights = train(lambda step: counts.append(len(gpu.stalls)), **arguments)
    stalls = gpu.stalls[counts[1] : counts[-1]]
    assert not stalls, f"the host waits at {stalls[0]}"
    assert_same(weights, train(**arguments), 1e-3 if "compression" in arguments else 1e-5, str(arguments))


def check_all(*cases):
    for arguments in cases:
        check_steps(**arguments)


def test_each_stage():
    cases = [{"stage": 1, "micro_batches": 2}, {"stage": 2, "micro_batches": 2}, {"stage": 3, "steps": 4}]
    cases += [{"stage": stage, "optimizer_kind": "tensorwise"} for stage in (2, 3)]
    cases += [{"stage": stage, "compression": "int8"} for stage in (1, 2)]
    spawn(partial(check_all, *cases))


def exchange_between_two_hosts(algorithm):
    """Three buckets, so that each changes its side stream from step to step."""
    with fake_cuda() as gpu:
        network = Network(CommContext.lease(gpu, Mesh.of(Topology()), torch.device("cpu")), host_size=2, alignment=1)
        buckets = [(flat := torch.randn(600), algorithm.new_state(network.own_slice(flat))) for _ in range(3)]
        for step in range(2):
            exchange = partial(algorithm.exchange, peers=network.peers, step=step)
            transfers = [network.send(flat.mul_(0.9), partial(exchange, state=state)) for flat, state in buckets]
            for transfer in transfers:
                transfer.wait()
        for _, state in buckets:
            if "arriving" in state:
                state["arriving"].wait()
        buckets.clear()


def test_two_levels():
    cases = [{"stage": 1}, {"stage": 3, "micro_batches": 2}, {"stage": 2, "compression": "int8"}]

    def body():
        check_all(*({"shard_size": 2, **case} for case in cases))
        for algorithm in (ByteGrad(), Decentralized(peer_selection_mode="shift_one"), LowPrecisionDecentralized()):
            exchange_between_two_hosts(algorithm)

    spawn(body, 4)


class LooksBack(Net):
    """Its backward pass comes back to units that it has left, so buckets that are in flight are sent again."""

    def middle(self, x):
        x.register_hook(self.look)
        return super().middle(x)

    def look(self, gradient):
        for layer in 2 * [self.last, self.layers[0].linear]:
            layer.weight.sum()


def test_a_bucket_is_sent_again_only_once_it_has_arrived():
    spawn(partial(check_steps, net=LooksBack, stage=3))


def test_collectives_that_will_never_pair_up_are_aborted():
    def body(rank):
        with fake_cuda(), mock.patch.object(dist.ProcessGroup, "abort") as abort:
            desync_check = DesyncCheck(dist.group.WORLD, torch.device("cpu"), SyncPoint("test", [0, 1], PATIENCE))
            same, differs = Claim(b"", "same"), Claim(bytes([rank]), "differs")
            for aborts, claims in enumerate([(same, differs), (differs, same)]):
                desync_check.announce(*claims)
                with pytest.raises(RuntimeError, match="differs"):
                    desync_check.verify()
                assert abort.call_count == desync_check.is_waiting == aborts

    spawn(body)


def fit_and_evaluate(module, strategy):
    """Lightning evaluates in inference mode on NCCL, and never on gloo."""
    trainer = quiet_trainer(strategy, max_epochs=2, limit_train_batches=1, limit_val_batches=1, num_sanity_val_steps=1)
    trainer.fit(module)
    trainer.validate(module, verbose=False)
    assert module.seen[-1].is_inference()
    assert module.seen[-1].isfinite()


def test_trainers():
    plan = {"net.first": "colwise_gather_output", "net.last": "rowwise_split_input"}

    class SameBatches(ValidatedModule):
        def train_dataloader(self):
            return loader(rank=0)

        val_dataloader = train_dataloader

    def body():
        be_quiet()
        for build, strategy in [
            (ValidatedModule, ZeroStrategy(3)),
            (SameBatches, ZeroStrategy(2, tensor_parallel_size=2, tensor_parallel_plan=plan)),
            (lambda: Trained(Mixture(**EVERY_OPTION)), MoEStrategy(3)),
            *(
                (partial(module_for, name, ValidatedModule), BaguaStrategy(name, bucket_size_mb=TINY_BUCKET_MB))
                for name in ("decentralized", "low_precision_decentralized")
            ),
        ]:
            with fake_cuda():
                fit_and_evaluate(build(), strategy)

    spawn(body)


def two_models_with_a_layer_that_one_rank_skips():
    """Rank 0 holds the buckets of `outer` back, and begins the pass of `inner`, which rank 1's stream cannot reach."""
    torch.manual_seed(0)
    inner, outer = nn.Linear(6, 6), Net()
    for model in inner, outer:
        shard(model, torch.optim.SGD(model.parameters(), lr=0.05), bucket_size_mb=TINY_BUCKET_MB / 4)
    for step, (x, _) in enumerate(batches(2)):
        hidden = outer.middle(outer.first(inner(x)))
        (hidden if step and dist.get_rank() == 0 else outer.last(hidden)).sum().backward()
    return inner.weight.grad.norm()


def test_no_stream_waits_for_a_rank_that_waits_for_it():
    def body():
        with streams_played_by_host():
            norm = two_models_with_a_layer_that_one_rank_skips()
        assert_same(norm, two_models_with_a_layer_that_one_rank_skips())
        on_the_compute_stream = mock.patch.object(consensus, "_on", return_value=nullcontext())
        with streams_played_by_host(seconds=2), on_the_compute_stream, pytest.raises(AssertionError, match="deadlock"):
            two_models_with_a_layer_that_one_rank_skips()
        time.sleep(1)  # until the other rank has given up too
        for group in _private_torch.process_groups()[1:]:
            liveness.close_connections(group)

    spawn(body)


# What the fake catches


LANE = {"stage": 1, "compression": "int8"}
MUTATIONS = [
    ((Handle, "_complete", "work.wait()", "pass"), {}, "in use by `allreduce_`"),
    ((UnshardHandle, "wait", "handle.wait()", "pass"), {"stage": 3}, "in use by `_allgather_base_`"),
    ((CudaCommStream, "run", "side.wait_stream(current)", "pass"), LANE, "on a side stream .* on the compute stream"),
    ((CudaCommStream, "run", "current.wait_event(done)", "None"), LANE, "on the compute stream .* on a side stream"),
    ((AllReduceMax, "discard", "self._handle.wait()", "pass"), {}, "is freed while in use"),
    ((AllReduceMax, "read", "self._copied.synchronize()", "pass"), {}, "a copy that has not arrived"),
    ((Schedule, "agree", "reducer.needs_other_reports()", "True"), {}, "the host waits at consensus.py"),
]


def test_the_fake_catches_a_removed_wait_and_an_added_one():
    def body():
        for mutation, arguments, complaint in MUTATIONS:
            with mutated(*mutation), pytest.raises(AssertionError, match=complaint):
                check_steps(**arguments)

    spawn(body)
