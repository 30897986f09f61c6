"""Offloaded activations, on fake streams that fail on any race, and on a GPU if there is one."""

import copy
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from lightning_zero import ZeroStrategy
from lightning_zero.activations import offload
from lightning_zero.activations._private_torch import WeakStorage
from lightning_zero.activations.offload import ActivationOffload
from tests.activations.reference import assert_trains_alike, sharded, train, usual_step
from tests.comm.fake_cuda import fake_cuda, mutated
from tests.models import WIDTH, Layer, Module, Net, assert_same, batches, loss_of, quiet_trainer
from tests.ranks import on_ranks, only_on_gpu

ACTIVATION_BYTES = 5 * WIDTH * 4
tiny_limits = mock.patch.multiple(offload, LEAST_BYTES=ACTIVATION_BYTES, IN_FLIGHT_BYTES=2 * ACTIVATION_BYTES)


@contextmanager
def fake_gpu():
    """Its `pinned` lists the size of each copy to the host."""

    def pinned_bytes(count):
        gpu.pin(pages := torch.empty(count, dtype=torch.uint8), None)
        gpu.pinned.append(count)
        return pages

    with fake_cuda() as gpu, tiny_limits, mock.patch.object(offload, "pinned_bytes", pinned_bytes):
        gpu.pinned = []
        yield gpu


class Views(Layer):
    """It saves several views of one tensor, a transposed one among them."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        query, key, value = self.wide(super().forward(x)).chunk(3, dim=1)
        return (query @ key.T).softmax(-1) @ value


def twice(model, step):
    loss = loss_of(model, batches(1, seed=step)[0])
    model(batches(1)[0][0])  # a graph that is dropped while its copies are in flight
    loss.backward(retain_graph=True)
    loss.backward()


def on_fake_streams():
    build = partial(Net, Views, 2)
    cases = [(2, usual_step, False), (3, usual_step, False), (3, usual_step, True), (2, twice, False)]
    for stage, step, checkpoints in cases:
        stalls = []

        def noted(model, number, step=step, stalls=stalls):
            stalls.append(len(gpu.stalls))
            result = step(model, number)
            stalls.append(len(gpu.stalls))
            return result

        with fake_gpu() as gpu:
            actual = train(build, noted, stage, 2, offload_activations=True, activation_checkpointing=checkpoints)
        assert_same(actual, train(build, step, steps=2))
        assert stalls[2] == stalls[3], f"the host waits at {gpu.stalls[stalls[2]]}"
        assert set(gpu.pinned) == ({ACTIVATION_BYTES} if checkpoints else {ACTIVATION_BYTES, 3 * ACTIVATION_BYTES})
    results = []
    for strategy in ("ddp", ZeroStrategy(3, offload_activations=True)):
        with fake_gpu() if strategy != "ddp" else nullcontext() as gpu:
            torch.manual_seed(0)
            quiet_trainer(strategy, max_steps=2).fit(module := Module(Net(depth=2)))
            results.append(module.state_dict())
    assert_same(*results)
    assert ACTIVATION_BYTES in gpu.pinned


def test_training_has_no_race_and_no_wait_of_the_host():
    on_ranks(on_fake_streams)


def chain(hooks, length=8):
    """Return a loss, and weak references to the storages of the activations that it saves."""
    x = torch.ones(5, WIDTH, requires_grad=True)
    storages = []
    with hooks.saving():
        for _ in range(length):
            x = x.tanh()
            storages.append(WeakStorage(x.untyped_storage()).get)
        return x.sum(), storages


def test_memory_in_flight_is_bounded_and_the_backward_pass_prefetches():
    with fake_gpu():
        hooks = ActivationOffload(torch.device("cpu"))
        loss, storages = chain(hooks)
        assert [storage() is not None for storage in storages] == [False] * 6 + [True] * 2
        uploads, started = [], []
        node = loss.grad_fn
        while node := next((each for each, _ in node.next_functions), None):
            node.register_prehook(lambda _: started.append(len(uploads)))
        start_copy = hooks._start_copy
        with mock.patch.object(hooks, "_start_copy", lambda *a, **k: uploads.append(1) or start_copy(*a, **k)):
            loss.backward()
        assert started == [0, 1, 2, 3, 4, 5, 6, 6, 6]  # the third node needs the first upload
        assert not any(storage() for storage in storages)


@pytest.mark.parametrize(
    ("method", "line"),
    [
        ("_start_copy", "stream.wait_stream(self._compute)"),
        ("_end_oldest_download", "self._compute.wait_event(self._downloads[0].done)"),
        ("_unpack", "torch.cuda.current_stream(self._device).wait_event(self._uploads[wanted.number].done)"),
    ],
)
def test_the_fake_streams_notice_a_missing_wait(method, line):
    with pytest.raises(AssertionError, match="in use by"), mutated(ActivationOffload, method, line, "pass"), fake_gpu():
        chain(ActivationOffload(torch.device("cpu")))[0].backward()


def test_a_change_in_place_is_still_detected():
    with fake_gpu():
        hooks = ActivationOffload(torch.device("cpu"))
        with hooks.saving():
            x = torch.ones(5, WIDTH, requires_grad=True).tanh()
            hooks.settle()
            loss = x.mul_(2).sum()
        del x
        with pytest.raises(RuntimeError, match=r"modified by an inplace operation.*\(5, 11\) is at version 1"):
            loss.backward()


def test_a_copy_of_the_model_does_not_offload():
    model = Net()
    with fake_gpu() as gpu:
        offload.OffloadHooks(ActivationOffload(torch.device("cpu"))).register(model)
        copy.deepcopy(model)(batches(1)[0][0])
        assert not gpu.pinned
        usual_step(model, 0)
        assert gpu.pinned


def on_a_gpu():
    with tiny_limits:
        assert_trains_alike(partial(Net, Views), offload_activations=True)
        assert_trains_alike(partial(Net, Views), offload_activations=True, activation_checkpointing=True)
    held = []
    for offloads in (False, True):
        model, _ = sharded(
            nn.Sequential(nn.Linear(1, 1024), *(nn.Tanh() for _ in range(32))), offload_activations=offloads
        )
        before = torch.cuda.memory_allocated()
        loss = model(torch.ones(2**13, 1, device="cuda")).sum()
        held.append(torch.cuda.memory_allocated() - before)
        loss.backward()
    assert held[1] < held[0] / 3


@only_on_gpu
def test_on_a_gpu(device):
    on_ranks(on_a_gpu, device=device)
