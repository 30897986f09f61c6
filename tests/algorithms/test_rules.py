"""Every rank's weights after every step, against a simulation of the rule."""

import os
from functools import partial
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist

from lightning_zero import BaguaStrategy
from tests.algorithms import simulation
from tests.algorithms.helpers import QADAM, STEPS, Traced, weights_of
from tests.algorithms.simulation import Simulation
from tests.models import loader, loss_of, quiet_trainer, rank_device, scaled_precision
from tests.ranks import on_ranks

BUCKET_MB = 4000 / 2**20  # one bucket of a single tensor, and one of the five others
QUANTIZING = ("bytegrad", "qadam", "low_precision_decentralized")
ALGORITHMS = [
    {"algorithm": "gradient_allreduce", "hierarchical": True},
    {"algorithm": "gradient_allreduce", "average": False},
    {"algorithm": "bytegrad"},
    {"algorithm": "bytegrad", "average": False, "flatten": False},
    {"algorithm": "qadam"},
    {"algorithm": "decentralized"},
    {"algorithm": "decentralized", "communication_interval": 2},
    {"algorithm": "decentralized", "peer_selection_mode": "shift_one"},
    {"algorithm": "decentralized", "peer_selection_mode": "shift_one", "communication_interval": 2},
    {"algorithm": "low_precision_decentralized"},
    {"algorithm": "low_precision_decentralized", "communication_interval": 2},
    {"algorithm": "async", "sync_interval_ms": 0, "warmup_steps": 2},
]


class Manual(Traced):
    def __init__(self, *args, use_pl_optimizer):
        super().__init__(*args)
        self.automatic_optimization, self.use_pl_optimizer = False, use_pl_optimizer

    def training_step(self, batch, index):
        optimizer, is_last = self.optimizers(self.use_pl_optimizer), (index + 1) % self.accumulation == 0
        with self.optimizers().toggle_model(sync_grad=is_last):
            self.manual_backward(loss_of(self, batch) / self.accumulation)
        if is_last:
            optimizer.step()
            optimizer.zero_grad()


class Validated(Traced):
    def validation_step(self, batch, index):
        self.log("val_loss", loss_of(self, batch), sync_dist=True, batch_size=1)

    def val_dataloader(self):
        return loader(1, seed=1)


def check(module, arguments, trainer_arguments=None, **simulated):
    rank, size = dist.get_rank(), dist.get_world_size()
    strategy = BaguaStrategy(**arguments, bucket_size_mb=BUCKET_MB)
    quiet_trainer(strategy, max_epochs=1, **(trainer_arguments or {})).fit(module)
    if arguments["algorithm"] == "qadam":
        simulated["update"] = simulation.QAdam(**QADAM)
    history, final = Simulation(size, accumulation=module.accumulation, **simulated, **arguments).run(STEPS)
    # The codec computes in float32. One step of its rounding would be a thousand times this.
    # A GPU divides in another way than the simulation, which can tip a value over to the next int8 code.
    may_tip = rank_device().type == "cuda" and arguments["algorithm"] in QUANTIZING
    close = partial(
        torch.testing.assert_close, rtol=0, atol=1e-2 if may_tip else 1e-6, msg=lambda text: f"{arguments}: {text}"
    )
    close(torch.stack(module.seen), history[:, rank])
    close(weights_of(module), final)
    dist.all_gather_object(everyone := [None] * size, weights_of(module))
    assert all(torch.equal(everyone[0], other) for other in everyone)


def plain(arguments):
    check(Traced(arguments["algorithm"]), arguments)


def accumulated_and_clipped(arguments):
    trainer_arguments = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.9}
    check(Traced(arguments["algorithm"], 2), arguments, trainer_arguments, clip=0.9)


def manual(arguments):
    for use_pl_optimizer in (True, False):
        check(Manual(arguments["algorithm"], 2, use_pl_optimizer=use_pl_optimizer), arguments)


def validated(arguments):
    check(Validated(arguments["algorithm"]), arguments, {"val_check_interval": 3}, averaged_after=(2, 5))


def scaled(arguments):
    """A power of two changes no bit of an unscaled gradient. Autocast leaves float64 alone."""
    plugin = scaled_precision(init_scale=256.0, growth_interval=2)
    check(Traced(arguments["algorithm"]), arguments, {"plugins": plugin})


def on_two_hosts(arguments):
    host, place = divmod(dist.get_rank(), 2)
    variables = {"LOCAL_RANK": str(place), "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": str(host), "NODE_RANK": str(host)}
    with mock.patch.dict(os.environ, variables):
        check(Traced(arguments["algorithm"]), arguments, {"devices": 2, "num_nodes": 2}, host_size=2)
        if arguments == {"algorithm": "bytegrad"}:
            check(Traced("bytegrad"), arguments | {"hierarchical": False}, {"devices": 2, "num_nodes": 2})


def under_every_algorithm(program):
    for arguments in ALGORITHMS:
        if dist.get_world_size() % 2 == 0 or "peer_selection_mode" not in arguments:
            program(arguments)


@pytest.mark.parametrize(
    ("program", "world_size"),
    [
        (plain, 3),
        (plain, 4),
        (accumulated_and_clipped, 2),
        (manual, 2),
        (validated, 2),
        (scaled, 2),
        (on_two_hosts, 4),
    ],
)
def test_algorithms_follow_their_rules(program, world_size, device):
    on_ranks(under_every_algorithm, world_size, args=(program,), device=device)


class SkipsOnOneRank(Traced):
    """With no momentum, which a skipped step would leave behind."""

    def __init__(self, manual):
        super().__init__("any")
        self.automatic_optimization = not manual
        self.build_optimizer = partial(torch.optim.SGD, lr=0.05, weight_decay=0.02)

    def training_step(self, batch, index):
        loss, skips = loss_of(self, batch), (index, self.global_rank) == (2, 1)
        if self.automatic_optimization:
            return loss * torch.inf if skips else loss
        if not skips:
            self.manual_backward(loss)
            self.optimizers().step()
            self.zero_grad()
        return None


def skip_on_one_rank():
    for algorithm in ("decentralized", "low_precision_decentralized"):
        plugin = scaled_precision()
        for manual, trainer_arguments in ((False, {"plugins": plugin}), (True, {})):
            simulated = {"update": simulation.SGD(momentum=0), "skipped": [(2, 1)]}
            check(SkipsOnOneRank(manual), {"algorithm": algorithm}, trainer_arguments, **simulated)


def test_a_rank_that_skips_its_update_still_mixes(device):
    on_ranks(skip_on_one_rank, device=device)


class TwoScales(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.tensors = torch.nn.ParameterList(torch.zeros(size) for size in (300, 7, 40))
        self.slopes = [torch.linspace(1, 2, size) * scale for size, scale in ((300, 1), (7, 1e-6), (40, 1e3))]

    def training_step(self, batch, index):
        return sum((tensor * slope).sum() for tensor, slope in zip(self.tensors, self.slopes, strict=True))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def step_with_two_scales():
    quiet_trainer(BaguaStrategy("bytegrad"), max_steps=1).fit(module := TwoScales(), loader())
    torch.testing.assert_close([-tensor for tensor in module.tensors], module.slopes, rtol=0.01, atol=0)


def test_small_gradients_survive_beside_large_ones():
    on_ranks(step_with_two_scales)
