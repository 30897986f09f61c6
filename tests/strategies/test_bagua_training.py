"""What users do around the algorithms, on real ranks. The rules themselves are in `tests/algorithms`."""

import re
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.tuner import Tuner
from torch import nn

from lightning_zero import BaguaStrategy
from lightning_zero.algorithms import Algorithm
from lightning_zero.algorithms.catalog import ALGORITHMS
from tests.algorithms.helpers import STEPS, Traced, assert_equal_everywhere, module_for, weights_of
from tests.algorithms.simulation import Simulation
from tests.models import (
    TINY_BUCKET_MB,
    WIDTH,
    ManualModule,
    Module,
    Net,
    ValidatedModule,
    assert_same,
    batches,
    loss_of,
    momentum_sgd,
    quiet_trainer,
    scaled_precision,
)
from tests.ranks import on_ranks
from tests.strategies.fit import Fit
from tests.strategies.programs import PROGRAMS

MANUAL = Path(__file__).parents[2] / "docs" / "bagua.md"
NAMES = [
    "no_optimizer",
    "optimizer_replaced_midway",
    "accumulation_with_clipping",
    "toggled_with_accumulation",
    "use_varies_by_rank_and_step",
    "sparse_gradients",
    "buffers",
    "metrics_and_every_entry_point",
]
DRIFTING = ["decentralized", "low_precision_decentralized", "async"]


def strategy_for(algorithm):
    arguments = {"sync_interval_ms": 0, "warmup_steps": 2} if algorithm == "async" else {}
    if algorithm == "decentralized":
        arguments = {"communication_interval": 3}
    return BaguaStrategy(algorithm, bucket_size_mb=TINY_BUCKET_MB, **arguments)


def compare_programs_with_ddp(names, folder):
    for name in names:
        program, results = PROGRAMS[name], []
        for label, strategy in (
            ("ddp", lambda p=program: p.reference),
            ("ours", partial(strategy_for, "gradient_allreduce")),
        ):
            pl.seed_everything(dist.get_rank(), verbose=False)
            results.append(program(Fit(strategy, folder / name / label, is_reference=label == "ddp")))
        assert_same(results[1], results[0], program.tolerance, name)


def test_gradient_allreduce_is_ddp(tmp_path, device):
    on_ranks(
        compare_programs_with_ddp,
        args=([name for name in NAMES if device in PROGRAMS[name].devices], tmp_path),
        device=device,
    )


def resume(folder):
    for algorithm, warmup_steps in (*((name, 2) for name in ALGORITHMS), ("qadam", 6)):
        own = folder / f"{algorithm}{warmup_steps}"
        saver = ModelCheckpoint(own, "{epoch}", save_top_k=-1)
        whole, resumed = (module_for(algorithm, warmup_steps=warmup_steps) for _ in range(2))
        quiet_trainer(strategy_for(algorithm), callbacks=saver, enable_checkpointing=True).fit(whole)
        quiet_trainer(strategy_for(algorithm)).fit(resumed, ckpt_path=own / "epoch=0.ckpt")
        assert_equal_everywhere(weights_of(whole))
        assert_same(torch.load(own / "epoch=1.ckpt")["state_dict"], whole.state_dict(), 0, algorithm)
        assert_same(resumed.state_dict(), whole.state_dict(), 1e-6, algorithm)


def test_a_resumed_run_goes_on_as_the_one_that_saved(tmp_path, device):
    on_ranks(resume, args=(tmp_path,), device=device)


class Overflows(Module):
    def training_step(self, batch, index):
        self.seen.append(weights_of(self))
        loss = loss_of(self, batch)
        return loss * torch.inf if (self.current_epoch, index, self.global_rank) == (0, 3, 1) else loss


def overflow_on_one_rank():
    for algorithm in ("gradient_allreduce", "bytegrad", "qadam"):
        precision, module = scaled_precision(init_scale=64.0), module_for(algorithm, Overflows)
        quiet_trainer(strategy_for(algorithm), plugins=precision).fit(module)
        assert [torch.equal(*module.seen[step : step + 2]) for step in range(7)] == [step == 3 for step in range(7)]
        assert precision.scaler.get_scale() == 32
        assert_equal_everywhere(weights_of(module))


def test_all_ranks_skip_a_step_that_overflows_on_one(device):
    on_ranks(overflow_on_one_rank, device=device)


def train_in_16_bits():
    for algorithm in ALGORITHMS:
        for precision in ("bf16-mixed", "bf16-true"):
            module = module_for(algorithm)
            before = sum(loss_of(module, batch) for batch in batches())
            quiet_trainer(strategy_for(algorithm), precision=precision).fit(module)
            assert_equal_everywhere(weights_of(module))
            assert sum(loss_of(module.float(), batch) for batch in batches()) < 0.7 * before, algorithm


def test_16_bit_precisions(device):
    on_ranks(train_in_16_bits, device=device)


class Awkward(ValidatedModule):
    """With buffers, a complex parameter, a strided one, one that a single rank uses, and one that thaws late."""

    def __init__(self, net, optimizer):
        super().__init__(Net(layer=lambda: nn.BatchNorm1d(WIDTH)), optimizer)
        self.phase = nn.Parameter(torch.ones(3, dtype=torch.complex64))
        self.strided = nn.Parameter(torch.ones(3, 4).t())
        self.lonely, self.late = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2), requires_grad=False)
        self.frozen = nn.Parameter(torch.full((2,), 0.1), requires_grad=False)

    def training_step(self, batch, index):
        own = [self.phase.abs(), self.strided, self.late, *[self.lonely] * (self.global_rank == 1)]
        return loss_of(self, batch) + sum(each.square().sum() for each in own) * (1 + self.global_rank) / 10

    def on_train_epoch_start(self):
        self.late.requires_grad_(self.current_epoch > 0)

    def on_validation_start(self):
        for parameter in self.parameters():
            assert_equal_everywhere(parameter.detach().contiguous())

    def on_train_end(self):
        for tensor in self.state_dict().values():
            assert_equal_everywhere(tensor.contiguous())


def train_an_awkward_model():
    for algorithm in ALGORITHMS:
        quiet_trainer(strategy_for(algorithm), num_sanity_val_steps=1).fit(module := module_for(algorithm, Awkward))
        assert all((each.abs() < 0.99).all() for each in (module.phase, module.strided, module.lonely, module.late))
        assert torch.equal(module.frozen, torch.full((2,), 0.1))


def test_an_awkward_model(device):
    on_ranks(train_an_awkward_model, 3, device=device)


class TwoPlayers(ManualModule):
    """The second backward pass goes through a graph from before the first optimizer's step."""

    def configure_optimizers(self):
        return momentum_sgd(self.net.last.parameters()), momentum_sgd(
            [*self.net.first.parameters(), *self.net.layers.parameters()]
        )

    def training_step(self, batch, index):
        head, body = self.optimizers()
        hidden = self.net.middle(self.net.first(batch[0]))
        for optimizer, features in ((head, hidden.detach()), (body, hidden)):
            optimizer.zero_grad()
            self.manual_backward(nn.functional.mse_loss(self.net.last(features), batch[1]))
            before = weights_of(self.net.first)
            optimizer.step()
            assert torch.equal(before, weights_of(self.net.first)) == (optimizer is head)


class Clamps(Module):
    def on_train_batch_end(self, *_):
        self.net.last.bias.data.fill_(3)

    def on_before_optimizer_step(self, optimizer):
        assert self.global_step == 0 or (self.net.last.bias - 3).abs().max() < 0.02


class ThawsInTheLastStep(Module):
    def setup(self, stage):
        self.net.first.requires_grad_(False)

    def training_step(self, batch, index):
        self.net.first.requires_grad_(self.global_step == 7)
        return loss_of(self, batch)


def handle_weights_by_hand():
    for algorithm in DRIFTING:
        for cls in (TwoPlayers, Clamps, ThawsInTheLastStep):
            quiet_trainer(strategy_for(algorithm)).fit(module := module_for(algorithm, cls))
            assert_equal_everywhere(weights_of(module))


def test_two_optimizers_and_overwritten_weights(device):
    on_ranks(handle_weights_by_hand, device=device)


def tune(folder):
    for algorithm in DRIFTING:
        tuned, plain = module_for(algorithm), module_for(algorithm)
        trainer = quiet_trainer(strategy_for(algorithm), default_root_dir=folder, max_epochs=3)
        Tuner(trainer).lr_find(tuned, max_lr=0.1, num_training=5, update_attr=False)
        assert_same(tuned.state_dict(), plain.state_dict(), 0, algorithm)


def test_lr_find_leaves_the_weights_as_they_were(tmp_path):
    on_ranks(tune, args=(tmp_path,))


class HalfPrecision(Algorithm):
    """With torch's own collectives, state, and an argument."""

    def __init__(self, dtype):
        self.dtype, self.steps = dtype, set()

    def exchange(self, values, peers, step, state):
        self.steps.add(step)
        sent = values.add_(state.get("lost", 0)).to(self.dtype).to(values.dtype)
        state["lost"] = values - sent
        return dist.all_reduce(values.copy_(sent).div_(peers.size), group=peers.group, async_op=True)


class KeepsItsOwn(Algorithm):
    drifts = True

    def exchange(self, values, peers, step, state):
        return None


class NeverTalks(Algorithm):
    def what_travels(self, step):
        return None


def train_with_own_algorithms():
    def weights_after(strategy):
        quiet_trainer(strategy).fit(module := module_for("any"))
        assert_equal_everywhere(weights_of(module))
        return weights_of(module)

    strategy, exact = BaguaStrategy(HalfPrecision, dtype=torch.bfloat16), weights_after("ddp")
    assert 1e-5 < (weights_after(strategy) - exact).abs().max() < 1e-2
    assert strategy.algorithm.steps == set(range(8))
    alone = module_for("any")
    optimizer = momentum_sgd(alone.parameters())
    for batch in 2 * batches():
        optimizer.zero_grad()
        loss_of(alone, batch).backward()
        optimizer.step()
    dist.all_reduce(mean := weights_of(alone) / 2)
    for algorithm in (KeepsItsOwn(), NeverTalks()):
        assert_same(weights_after(BaguaStrategy(algorithm)), mean)


def run_the_manuals_examples():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL):
        exec(block, names)
    quiet_trainer(names["strategy"], max_epochs=1).fit(module := Traced("any"))
    expected, _ = Simulation(2, "no exchange", averaged_after=[3]).run(STEPS)
    assert_same(module.seen[3], expected[3].mean(0), 2e-3)
    assert_same(module.seen[5], expected[5, dist.get_rank()], 2e-3)


def test_the_manuals_examples():
    on_ranks(run_the_manuals_examples)


def test_own_algorithms():
    on_ranks(train_with_own_algorithms)


@pytest.mark.slow
def test_fork_hands_back_the_averaged_weights(tmp_path):
    module = module_for("any")
    before = sum(loss_of(module, batch) for batch in batches())
    quiet_trainer(BaguaStrategy("async", start_method="fork"), default_root_dir=tmp_path).fit(module)
    assert sum(loss_of(module, batch) for batch in batches()) < 0.7 * before


def train_with_defaults():
    for algorithm in ALGORITHMS:
        module = module_for(algorithm, ValidatedModule)
        quiet_trainer(BaguaStrategy(algorithm)).fit(module)
        assert module.seen[-1] < module.seen[1]
        assert_equal_everywhere(weights_of(module))


def test_every_algorithm_learns_with_its_defaults(device):
    on_ranks(train_with_defaults, device=device)
