import itertools
import logging
import os
import random
import re
import sys
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.utilities import CombinedLoader
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_zero import AutoStrategy
from lightning_zero.planning.layouts import name_of
from lightning_zero.testing import RunIf, mock_backend
from tests.models import (
    INPUTS,
    OUTPUTS,
    Module,
    ValidatedModule,
    assert_same,
    batches,
    blunt_adam,
    loader,
    loss_of,
    quiet_trainer,
)
from tests.planning.meter import accuracy
from tests.ranks import on_ranks
from tests.strategies.fit import Fit
from tests.strategies.programs import PROGRAMS

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="folders and the allocator's count need Linux")


def choice_of(trainer):
    return name_of(trainer.strategy._runtime.settings)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Dropout(0.1), nn.Linear(512, 256))

    def forward(self, x):
        return x + self.layers(x)


class Wide(Module):
    """It has 12.6 MB of parameters, and 11 MB of activations for 128 rows."""

    def __init__(self, rows=128, optimizer=blunt_adam):
        blocks = nn.Sequential(*(Block() for _ in range(12)))
        super().__init__(nn.Sequential(nn.Linear(INPUTS, 256), blocks, nn.Linear(256, OUTPUTS)), optimizer)
        self.rows = rows

    def train_dataloader(self):
        inputs = torch.randn(4, self.rows, INPUTS, generator=torch.Generator().manual_seed(self.global_rank))
        return DataLoader([(x, x[:, :OUTPUTS].sin()) for x in inputs], batch_size=None)


def under_budgets(budgets, folder):
    results = []

    def fit(strategy, marks):
        pl.seed_everything(0, verbose=False)
        arguments = {"accumulate_grad_batches": 2, "max_epochs": 1, "callbacks": [marks], "default_root_dir": folder}
        (trainer := quiet_trainer(strategy, **arguments)).fit(module := Wide())
        weights = [parameter.detach().numpy().copy() for parameter in module.parameters()]  # beyond the meter's count
        results.append((strategy if strategy == "ddp" else choice_of(trainer), weights))

    fit("ddp", pl.Callback())
    peaks = [accuracy().peak_of(partial(fit, AutoStrategy(budget, bucket_size_mb=0.5))) for budget in budgets]
    for name, weights in results[1:]:
        assert_same(list(map(torch.from_numpy, weights)), list(map(torch.from_numpy, results[0][1])), path=name)
    return [name for name, _ in results[1:]], peaks


@on_linux
@pytest.mark.slow
@RunIf(packages=["transformers"])
def test_shrinking_budgets_get_other_layouts_which_fit_and_give_ddps_weights(disk):
    budgets = [70_000_000, 58_000_000, 46_000_000, 38_000_000, 30_000_000]
    for choices, peaks in on_ranks(under_budgets, args=(budgets, disk)):
        assert choices == ["zero1", "zero2", "zero3", "zero3 + checkpointing", "zero2_offload"]
        assert all(peak <= budget for peak, budget in zip(peaks, budgets, strict=True)), peaks


def with_unequal_ranks():
    """Each rank alone would choose otherwise: one has the larger batch, and the other the smaller memory."""
    rank = dist.get_rank()
    trainer = quiet_trainer(AutoStrategy(["2GB", "60MB"][rank]), max_steps=1)
    trainer.fit(Wide(rows=[512, 4][rank]))
    return choice_of(trainer)


def test_all_ranks_adopt_one_choice(device):
    first, second = on_ranks(with_unequal_ranks, device=device)
    assert first == second
    assert "checkpointing" in first


# The trial leaves no trace

SEEN = []


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.rng = batches(6), np.random.default_rng(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y = self.rows[index]
        return x + torch.rand(()) + random.random() + float(self.rng.random()), y


class Stream(IterableDataset):
    """It goes on from where it was."""

    position = 0

    def __iter__(self):
        for _ in range(3):
            self.position += 1
            yield batches(1, seed=self.position)[0]


class Busy(ValidatedModule):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))
        self.generator = torch.Generator().manual_seed(1)

    def on_train_epoch_start(self):
        self.losses = []

    def training_step(self, batch, index):
        batch = batch["main"] if isinstance(batch, dict) else batch
        self.steps += 1
        loss = loss_of(self, batch) * (1 + torch.rand((), generator=self.generator).item() + np.random.rand())
        self.losses.append(loss.item())
        self.seen += [self.all_gather(loss.detach()), torch.rand(()), len(self.losses)]
        dist.all_reduce(total := loss.detach().clone())
        self.log("total", total, sync_dist=True, on_epoch=True)
        SEEN.append(batch[0].sum())
        return loss

    def configure_optimizers(self):
        self.seen.append(torch.rand(()))
        optimizer = self.build_optimizer(self.parameters())
        steps = max(self.trainer.estimated_stepping_batches, 100)
        return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)]


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), batch_size=None, shuffle=True),
    "own generator": lambda: DataLoader(Noisy(), None, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "workers": lambda: DataLoader(
        Noisy(), None, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    ),
    "stream": lambda: DataLoader(Stream(), batch_size=None),
    "combined": lambda: CombinedLoader({"main": loader(), "other": loader(2)}, "max_size_cycle"),
    "generator": lambda: (batch for batch in batches(6)),
    "cycle": lambda: itertools.islice(itertools.cycle(batches()), 6),
}


def fit_busy(name, strategy):
    pl.seed_everything(dist.get_rank(), verbose=False)
    SEEN.clear()
    data = LOADERS[name]()
    module = Busy()
    module.train_dataloader = lambda: data
    is_once = name in ("generator", "cycle")
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer = quiet_trainer(strategy, max_epochs=2 - is_once, use_distributed_sampler=name == "shuffled")
        trainer.fit(module)
    failures = [str(each.message) for each in caught if "could not trace" in str(each.message)]
    return [module.state_dict(), module.seen, list(SEEN), torch.rand(()), random.random()], failures


def compare_busy(name):
    actual, failures = fit_busy(name, "zero_auto")
    assert_same(actual, fit_busy(name, "ddp")[0])
    return failures


@pytest.mark.parametrize("name", LOADERS)
def test_it_uses_up_no_batch_and_no_random_number(name, device):
    if name == "workers" and sys.platform != "linux":
        pytest.skip("it forks")
    failures, _ = on_ranks(compare_busy, args=[name], device=device)
    assert ["cannot be rewound" in each for each in failures] == [True] * (name in ("generator", "cycle"))


def compare_programs(names, folder):
    for name in names:
        results = []
        for label, strategy in ("ddp", PROGRAMS[name].reference), ("auto", "zero_auto"):
            pl.seed_everything(dist.get_rank(), verbose=False)
            results.append(PROGRAMS[name](Fit(lambda s=strategy: s, folder / name / label, label == "ddp")))
        assert_same(*results[::-1], PROGRAMS[name].tolerance, name)


@pytest.mark.slow
def test_every_program_trains_as_under_ddp(tmp_path):
    names = [name for name, each in PROGRAMS.items() if "cpu" in each.devices and not each.min_torch]
    on_ranks(compare_programs, args=(names, tmp_path), timeout=500)


# The choice


@pytest.fixture
def choose(caplog, tmp_path):
    def fit(strategy, module=None, **arguments):
        with mock_backend(), caplog.at_level(logging.INFO):
            logger = logging.getLogger("pytorch_lightning.strategies")
            logger.addHandler(caplog.handler)
            try:
                trainer = quiet_trainer(strategy, **{"max_steps": 1, "default_root_dir": tmp_path} | arguments)
                trainer.fit(module or Wide())
            finally:
                logger.removeHandler(caplog.handler)
        return choice_of(trainer)

    return fit


def test_the_log_has_the_line_of_code_and_the_reason(choose, caplog):
    assert choose(AutoStrategy("38MB")) == "zero3 + checkpointing"
    assert re.search(r"chose ZeroStrategy\(3, activation_checkpointing=True\), which needs 3\d\.\d MB of", caplog.text)
    assert re.search(r"The smallest of the faster layouts, .*, needs [34]\d\.\d MB", caplog.text)


def test_given_arguments_are_kept(choose):
    assert choose("zero_auto") == "zero2"
    assert choose(AutoStrategy(stage=3)) == choose(AutoStrategy(units=Block)) == "zero3"
    assert choose(AutoStrategy(activation_checkpointing=True)) == "zero2 + checkpointing"


def test_stage_1_serves_code_that_sees_gradients(choose):
    class Reads(Module):
        def on_before_optimizer_step(self, optimizer):
            pass

    assert choose("zero_auto", Reads()) == "zero1"


def test_a_meta_model_gets_stage_3(choose):
    with torch.device("meta"):
        module = Wide()
    assert choose("zero_auto", module) == "zero3"


def test_the_real_optimizer_and_precision_count(choose):
    class Hoarder(torch.optim.SGD):
        def step(self, closure=None):
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter].setdefault("history", [torch.zeros_like(parameter) for _ in range(4)])
            return super().step(closure)

    assert choose(AutoStrategy("42MB"), Wide(optimizer=partial(torch.optim.SGD, lr=0.1))) == "zero2"
    assert choose(AutoStrategy("42MB")) != "zero2"
    with pytest.warns(UserWarning, match="master_weights"):
        assert choose(AutoStrategy("42MB"), Wide(rows=2), precision="bf16-true") == "zero2"
    with pytest.raises(MisconfigurationException, match=r"Model state takes 7\d\.\d MB"):
        choose(AutoStrategy("70MB"), Wide(optimizer=partial(Hoarder, lr=0.1)))


def test_a_step_may_use_the_trainer(choose):
    class Counter(pl.Callback):
        steps = 0

    class Curious(Module):
        def training_step(self, dataloader_iter):
            self.trainer.callbacks[0].steps += 1
            metrics = self.trainer.callback_metrics
            metrics["steps"] = metrics.get("steps", torch.zeros(())) + 1
            self.seen += self.trainer.callbacks[0].steps, metrics["steps"].item()
            return sum(loss_of(self, next(dataloader_iter)[0]) for _ in range(2)) / len(self.trainer.train_dataloader)

    with warnings.catch_warnings(record=True, action="always") as caught:
        choose("zero_auto", module := Curious(), callbacks=[Counter()])
    assert not any("could not trace" in str(each.message) for each in caught)
    assert module.seen == [1, 1]


def test_layers_that_a_callback_will_unfreeze_count(choose):
    class Later(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[1])

        def finetune_function(self, *_):
            pass

    assert choose(AutoStrategy("38MB"), module := Wide(), callbacks=[Later()]) == "zero3 + checkpointing"
    assert not any(parameter.requires_grad for parameter in module.net[1].parameters())


def test_a_remote_root_is_no_folder_to_offload_to():
    trainer = SimpleNamespace(default_root_dir="s3://bucket/run")
    strategy = AutoStrategy(parallel_devices=[torch.device("cpu")])
    assert {each.offload_optimizer for each in strategy._layouts(trainer, [2])} == {None, os.getcwd()}


def test_nothing_fits(choose):
    with pytest.raises(MisconfigurationException) as error:
        choose(AutoStrategy("20MB"), Wide(rows=8192))
    needed, excess = map(float, re.search(r"needs (\S+) MB .* is (\S+) MB too much", str(error.value)).groups())
    assert needed - excess == pytest.approx(20, abs=0.11)
    assert re.search(r"Activations take .* smaller micro-batch.* pass `strategy=ZeroStrategy\(3, ", str(error.value))


def test_evaluation_chooses_by_the_parameters():
    class Tested(Wide):
        def test_step(self, batch):
            return loss_of(self, batch)

    for memory, stage in ("30MB", 2), ("20MB", 3):
        with mock_backend():
            (trainer := quiet_trainer(AutoStrategy(memory))).test(Tested(), loader())
        assert trainer.strategy.stage == stage


@pytest.mark.parametrize("memory", ["24GB", "24 gb", "24G", 24, 24.0, "24", 24 * 10**9, 24e9])
def test_spellings_of_the_memory(memory):
    assert AutoStrategy(memory)._memory == 24 * 10**9


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *(({"memory": each}, "`memory` must be") for each in ("lots", 0, -1, True, "", float("nan"), "24576", [24])),
        ({"tensor_parallel_size": 2}, "keeps DDP's global batch"),
        ({"context_parallel_size": 2}, "plan --context-parallel-size"),
        ({"cpu_offload": True}, "AutoStrategy has no argument `cpu_offload`"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(MisconfigurationException, match=words):
        AutoStrategy(**arguments)


@RunIf(packages=["lightning"])
def test_the_other_namespace():
    import lightning.pytorch
    from lightning.pytorch.demos.boring_classes import BoringModel

    with mock_backend(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*could not trace")
        (trainer := quiet_trainer("zero_auto", lightning.pytorch.Trainer, max_steps=1)).fit(BoringModel())
    assert (type(trainer.strategy).__module__, choice_of(trainer)) == ("lightning_zero.pytorch", "zero2")
