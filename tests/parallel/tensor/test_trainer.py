"""`ZeroStrategy(tensor_parallel_size=...)`."""

import logging
import random
from unittest import mock

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import BasePredictionWriter
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import CatMetric, SumMetric

from lightning_zero import MoEStrategy, ZeroStrategy, full_state_dict
from lightning_zero.moe import MoE
from lightning_zero.testing import spawn
from tests.models import assert_same, quiet_trainer
from tests.parallel.tensor.dropout import assert_masks_differ_where_they_should, masks_of
from tests.parallel.tensor.models import PLAN, WIDTH, Module, Net, build, from_all_ranks, loader, loss_of, tokens
from tests.ranks import on_ranks

SAMPLES = 16


def trainer_for(stage=2, size=2, strategy=ZeroStrategy, **arguments):
    strategy = strategy(stage, tensor_parallel_size=size, tensor_parallel_plan=PLAN)
    return quiet_trainer(strategy, use_distributed_sampler=True, **arguments)


def batches(size):
    """Four samples a step, however many different batches the ranks have."""
    return loader(SAMPLES, 4 * size // dist.get_world_size())


def ddp(**arguments):
    return quiet_trainer("ddp", use_distributed_sampler=True, **arguments)


def trains_and_resumes_as_ddp(folder):
    arguments = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}
    expected, reference = Module(), ddp(max_epochs=4, **arguments)
    reference.fit(expected, batches(1))
    reference.save_checkpoint(folder / "ddp.ckpt")
    path = None
    for epochs, (stage, size) in enumerate([(1, 2), (3, 4), (2, 1), (2, 2)], 1):
        module, trainer = Module(), trainer_for(stage, size, max_epochs=epochs, **arguments)
        trainer.fit(module, batches(size), ckpt_path=path)
        trainer.save_checkpoint(path := folder / f"{epochs}.ckpt")
    assert_same(module.state_dict(), expected.state_dict())
    assert not any("forward" in vars(part) for part in module.net.modules())
    ours, theirs = torch.load(path), torch.load(folder / "ddp.ckpt")
    for key in "state_dict", "optimizer_states", "global_step":
        assert_same(ours[key], theirs[key])


def with_experts():
    def module():
        net = build("net")
        net.blocks.append(MoE(WIDTH, 8, num_experts=4))
        return Module(net)

    expected = module()
    quiet_trainer("zero2", use_distributed_sampler=True).fit(expected, batches(1))
    trainer_for(strategy=MoEStrategy).fit(actual := module(), batches(2))
    assert_same(actual.state_dict(), expected.state_dict())


def built_on_the_meta_device():
    class Late(Module):
        def __init__(self):
            super().__init__(nn.Identity())

        def configure_model(self):
            torch.manual_seed(0)
            with torch.device("meta"):
                self.net = Net()

    trainer_for(3, 2, max_epochs=1).fit(module := Late(), batches(2))
    trainer_for(3, 1, max_epochs=1).fit(expected := Late(), batches(1))
    assert_same(full_state_dict(module), full_state_dict(expected))


class Counting(Module):
    def __init__(self):
        super().__init__()
        self.total = SumMetric()

    def on_validation_start(self):
        self.unregistered = [CatMetric()]

    def validation_step(self, batch, index):
        self.log("loss", loss_of(self.net, batch), sync_dist=True, batch_size=len(batch))
        self.log("samples", float(len(batch)), sync_dist=True, reduce_fx="sum")
        self.log("largest", batch.sum(1).max().float(), sync_dist=True, reduce_fx="max")
        self.total.update(batch)
        self.log("total", self.total)
        self.unregistered[0].update(batch.sum(1))

    def on_validation_epoch_end(self):
        sums = self.unregistered[0]
        self.sums = [sums.compute().sort().values, self.all_gather(torch.cat(sums.value)).flatten().sort().values]
        decide = self.trainer.strategy.reduce_boolean_decision
        self.votes = [decide(vote, all=every) for vote in (True, self.global_rank == 1) for every in (True, False)]

    def predict_step(self, batch, index):
        return self.net(batch)


def each_sample_counts_once():
    data = tokens(SAMPLES)
    expected = {"loss": loss_of(build("net"), data).item(), "samples": SAMPLES, "total": data.sum()}
    expected["largest"] = data.sum(1).max()
    for trainer in trainer_for(2), trainer_for(3), ddp():
        [scores] = trainer.validate(module := Counting(), loader(SAMPLES, 2), verbose=False)
        assert scores == pytest.approx({name: float(value) for name, value in expected.items()})
        assert_same(module.sums, [data.sum(1).sort().values.float()] * 2)
        assert module.votes == [True, True, False, True]


def prediction():
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, *_):
            pass

    expected = build("net")(tokens(5))[dist.get_rank() // 2 :: 2]
    for stage in (2, 3):
        with mock.patch("warnings.warn") as warn:
            predictions = trainer_for(stage, callbacks=Writer()).predict(Counting(), loader(5, 1))
        assert ("global_rank % 2 == 0" in str(warn.call_args_list)) == (dist.get_rank() == 0)
        torch.testing.assert_close(torch.cat(predictions), expected, check_device=False)


def augmented(samples):
    return (torch.stack(samples) + random.randrange(9) + np.random.randint(9) + torch.randint(9, ())) % 30


def randomness():
    for workers in False, True:
        module = Module(build("net", dropout=0.5))
        masks = masks_of(module.net)
        with mock.patch.dict("os.environ"):
            for seed in random.seed, np.random.seed, torch.manual_seed:
                seed(dist.get_rank())
            if workers:
                pl.seed_everything(0, workers=True, verbose=False)
            context = {"num_workers": 1, "multiprocessing_context": "fork"} if workers else {}
            trainer_for(max_epochs=1).fit(module, loader(SAMPLES, 2, collate_fn=augmented, **context))
        assert_masks_differ_where_they_should(masks)


def the_report_names_what_was_split():
    with mock.patch.object(logging.getLogger("pytorch_lightning.strategies"), "info") as info:
        module = Module()
        module.example_input_array = tokens(1, seed=dist.get_rank())
        trainer_for(max_steps=1, enable_model_summary=True).fit(module, batches(2))
    assert from_all_ranks("net.blocks.*.up: colwise (2 layers)" in str(info.call_args_list)) == [True] + [False] * 3


def different_batches():
    data = tokens(SAMPLES)
    with pytest.raises(MisconfigurationException, match=r"`training_step`.*different batches.*sampler_kwargs"):
        trainer_for().fit(Module(), DataLoader(data, 2, sampler=DistributedSampler(data)))


def training_and_evaluation(folder):
    trains_and_resumes_as_ddp(folder)
    with_experts()
    built_on_the_meta_device()
    each_sample_counts_once()
    prediction()


def loaders_and_the_report():
    randomness()
    the_report_names_what_was_split()
    different_batches()


def test_training_and_evaluation(tmp_path, device):
    on_ranks(training_and_evaluation, 4, args=(tmp_path,), timeout=300, device=device)


def test_loaders_and_the_report():
    spawn(loaders_and_the_report, 4)


@pytest.mark.parametrize(
    ("plan", "message"),
    [({}, "must map module names"), (["up"], "must map module names"), ({"up": "columns"}, r"`up`.*unknown style")],
)
def test_a_malformed_plan_is_refused_at_once(plan, message):
    with pytest.raises(MisconfigurationException, match=message):
        ZeroStrategy(tensor_parallel_size=2, tensor_parallel_plan=plan)
