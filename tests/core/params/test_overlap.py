"""Stages 1 and 2 all-gather behind the next forward pass, and nothing may read a weight before it has arrived."""

import copy
import io
import os
import pickle
from contextlib import contextmanager
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EMAWeightAveraging
from safetensors.torch import load, save
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_zero import ZeroStrategy, full_state_dict, gathered, shard
from lightning_zero.comm.streams import Handle
from lightning_zero.core.optim.buckets import OptimBucket
from lightning_zero.core.params import overlap
from lightning_zero.core.params.overlap import PendingParameter
from tests.models import (
    TINY_BUCKET_MB,
    Net,
    ValidatedModule,
    assert_same,
    batches,
    blunt_adam,
    loss_of,
    quiet_trainer,
    rank_device,
)
from tests.ranks import on_ranks


@contextmanager
def poisoning():
    """A bucket's weights are NaN from its step until someone waits for its all-gather."""
    real = OptimBucket.gather

    def gather(bucket, *args):
        started = real(bucket, *args)
        started.handle.wait()
        values = [each.clone() for each in bucket._data]
        for each in bucket._data:
            each.fill_(torch.nan)
        arrival = Handle([], [], rank_device()).then(lambda: torch._foreach_copy_(bucket._data, values))
        return started._replace(handle=arrival)

    torch.compiler.reset()  # an earlier test in this process may have compiled something
    with mock.patch.object(OptimBucket, "gather", gather):
        yield


def pending(module):
    return {type(parameter) is PendingParameter for parameter in module.parameters()}


def beside_ddp(stage=2, net=Net, **options):
    """Return a function that steps a sharded model and DDP's, and the two models."""
    torch.manual_seed(0)
    model = net().to(rank_device())
    reference = copy.deepcopy(model)
    wrapped, theirs = DistributedDataParallel(reference), blunt_adam(reference.parameters())
    _, ours = shard(model, blunt_adam(model.parameters()), stage, bucket_size_mb=TINY_BUCKET_MB, **options)
    data = iter(batches(64))

    def step():
        batch = next(data)
        for each, optimizer in (wrapped, theirs), (model, ours):
            loss_of(each, batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    return step, model, reference


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def inside_gathered(model):
    with gathered(model):
        return model.last.weight.clone()


@torch.no_grad()
def halved_in_place(model):
    return model.last.weight.mul_(0.5).clone()


def assigned_to(model):
    model.last.weight.data = model.last.weight.data + 0.125
    return model.last.weight.clone()


READS = {
    "arithmetic": lambda model: model.last.weight + model.first.bias,
    "a list of tensors": lambda model: torch._foreach_norm(list(model.parameters())),
    "data": lambda model: model.last.weight.data.clone(),
    "tolist": lambda model: model.last.weight.tolist(),
    "torch.tensor": lambda model: torch.tensor(model.last.weight),
    "a new parameter": lambda model: nn.Parameter(model.last.weight).data.clone(),
    "TorchScript": lambda model: torch.jit.script(doubled)(model.last.weight),
    "state_dict": lambda model: copy.deepcopy(dict(model.state_dict())),
    "full_state_dict": lambda model: copy.deepcopy(dict(full_state_dict(model))),
    "safetensors": lambda model: load(save({name: p.detach().cpu() for name, p in model.named_parameters()})),
    "torch.save": lambda model: saved_and_loaded(model.last.weight).data,
    "pickle": lambda model: pickle.loads(pickle.dumps(model.last)).weight.data,
    "deepcopy": lambda model: copy.deepcopy(model).last.weight.data,
    "a layer's forward without its hooks": lambda model: model.last.forward(torch.ones(11, device=rank_device())),
    "gathered": inside_gathered,
    "a write": halved_in_place,
    "an assignment": assigned_to,
}


def read_after_each_step(stage):
    with poisoning():
        step, model, reference = beside_ddp(stage)
        step()
        for name, read in READS.items():
            step()
            assert pending(model) == {True}, name
            assert_same(read(model), read(reference), path=name)
        step()
        assert_same(dict(model.state_dict()), dict(reference.state_dict()))


@pytest.mark.parametrize("stage", [1, 2])
def test_every_kind_of_read_waits(stage, device):
    on_ranks(read_after_each_step, args=(stage,), device=device)


def test_new_strides_at_the_same_address_are_kept():
    """The reference is one process, since DDP goes on averaging in the old order."""

    def body():
        results = []
        for stage in None, 2:
            torch.manual_seed(0)
            model = Net()
            optimizer, weight = blunt_adam(model.parameters()), model.layers[0].linear.weight
            if stage:
                shard(model, optimizer, stage)
            for batch in batches(3, rank=0):
                loss_of(model, batch).backward()
                optimizer.step()
                optimizer.zero_grad()
                weight.data = weight.data.t()
            results.append(dict(model.state_dict()))
        assert_same(*results)

    on_ranks(body)


def test_the_poison_shows_without_the_guard():
    def unguarded():
        with poisoning(), mock.patch.object(overlap.BucketGuard, "engage"):
            step, model, _ = beside_ddp()
            step()
            is_poisoned = model.last.weight.isnan().all().item()
            overlap.wait_for_gathers()
            return is_poisoned

    assert on_ranks(unguarded) == [True, True]


def test_a_block_waits_only_for_the_buckets_up_to_its_own(device):
    def watch():
        with poisoning():
            step, model, _ = beside_ddp()
            step(), step()
            seen = []
            model.layers[0].register_forward_hook(lambda block, *_: seen.extend(map(pending, (block, model.last))))
            step()
            return seen

    assert on_ranks(watch, device=device) == [[{False}, {True}]] * 2


class ReadsAhead(Net):
    def forward(self, x):
        return super().forward(x) * self.last.weight.mean()


def test_earlier_views_and_a_parent_that_reads_ahead(device):
    def train():
        with poisoning():
            step, model, reference = beside_ddp(net=ReadsAhead)
            for _ in range(2):
                step()
            views = [[net.last.weight.data, net.state_dict()["layers.1.norm.bias"][2:]] for net in (model, reference)]
            for _ in range(2):
                step()
                assert_same(*views)
            assert pending(model) == {True, False}  # the buckets without views still overlap

    on_ranks(train, device=device)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_the_new_weights():
    def train():
        with poisoning():
            step, model, reference = beside_ddp()
            step()
            if (child := os.fork()) == 0:  # as a DataLoader's worker
                os._exit(pending(model) != {False} or not torch.allclose(model.last.bias, reference.last.bias))
            return os.waitpid(child, 0)[1]

    assert on_ranks(train) == [0, 0]


def test_it_is_off_on_request_and_beside_compiled_code():
    def train():
        with poisoning():
            step, model, _ = beside_ddp(overlap_param_gather=False)
            step()
            assert pending(model) == {False}
            step, model, reference = beside_ddp()
            step()
            x = batches()[0][0]
            assert_same(torch.compile(model, backend="eager")(x), reference(x))
            step()
            assert pending(model) == {False}

    on_ranks(train)


class Watching(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.were_pending |= pending(module)
        module.seen.append(module.net.last.weight.detach().clone())


def fit_with_callbacks(folder):
    results = []
    for strategy in "ddp", ZeroStrategy(2, bucket_size_mb=TINY_BUCKET_MB):
        torch.manual_seed(0)
        module = ValidatedModule()
        module.were_pending = set()
        saving = pl.callbacks.ModelCheckpoint(folder / type(strategy).__name__, "last", every_n_train_steps=7)
        callbacks = [Watching(), EMAWeightAveraging(decay=0.5, update_every_n_steps=2), saving]
        with poisoning():
            (trainer := quiet_trainer(strategy, callbacks=callbacks, enable_checkpointing=True)).fit(module)
        trainer.strategy.barrier()
        saved = torch.load(saving.best_model_path, weights_only=False)
        results.append([module.seen, module.state_dict(), saved["state_dict"], saved["current_model_state"]])
    assert True in module.were_pending
    assert_same(*results)


def test_callbacks_validation_and_saves_see_ddps_weights(tmp_path, device):
    on_ranks(fit_with_callbacks, args=(tmp_path,), device=device)


class Encodes(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 3)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 3)

    def forward(self, x):
        positions = torch.arange(4, device=x.device)
        padding = positions > positions.new_tensor([3, 1, 2, 0, 3])[:, None]
        hidden = self.first(x)[:, None] * (1 + positions[:, None])
        return self.last(self.encoder(hidden, src_key_padding_mask=padding).mean(1))


def frozen_encoder():
    model = Encodes()
    model.first.requires_grad_(False), model.encoder.requires_grad_(False).eval()
    return model


@pytest.mark.parametrize("stage", [2, 3])
def test_torchs_encoder_keeps_the_path_that_zeroes_padding(stage, device):
    def body():
        x = batches(1)[0][0].to(rank_device())
        for net in Encodes, frozen_encoder:
            step, model, reference = beside_ddp(stage, net)
            for _ in range(3):
                step()
            with torch.no_grad():
                assert_same(model.eval()(x), reference.eval()(x))

    on_ranks(body, device=device)
