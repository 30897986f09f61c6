import copy
import importlib
import inspect
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.cli import LightningArgumentParser
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn

from lightning_zero import MoEStrategy, ZeroStrategy, placement
from lightning_zero.parallel.expert.dispatch import default_expert_parallel_size
from lightning_zero.testing import mock_backend, spawn
from tests.models import (
    Module,
    assert_same,
    batches,
    blunt_adam,
    loader,
    loss_of,
    quiet_trainer,
    scaled_precision,
)
from tests.moe.models import EVERY_OPTION, EXPERTS, Mixture, Trained, be_quiet, fit
from tests.ranks import on_ranks


class Uneven(Trained):
    """Ranks have different numbers of batches, and of passes for each, as in `generate`."""

    def __init__(self, extra_passes):
        super().__init__()
        self.extra_passes = extra_passes

    def validation_step(self, batch, index):
        for _ in range(1 + self.extra_passes * (dist.get_rank() == index)):
            self.seen.append(loss := loss_of(self, batch))
        self.log("val_loss", loss, sync_dist=True, batch_size=1)

    def val_dataloader(self):
        return loader(1 + 2 * (dist.get_rank() == 1), seed=1)

    def predict_dataloader(self):
        return loader(2 - (dist.get_rank() == 1), seed=2)


def every_entry_point(strategy, extra_passes):
    torch.manual_seed(dist.get_rank())
    module, trainer = Uneven(extra_passes), quiet_trainer(strategy, num_sanity_val_steps=2, limit_train_batches=1)
    trainer.fit(module)
    results = trainer.validate(module, verbose=False), trainer.predict(module)
    assert placement(module.net.blocks[0].moe.experts.up_proj).split_dim is None
    return results, module.seen, copy.deepcopy(module.net)(batches()[0][0])


def uneven_evaluation():
    be_quiet()
    for stage, extra_passes in [(dist.get_world_size() // 2, 2), (3, 0)]:
        strategy = MoEStrategy(stage, expert_parallel_size=2, rank_timeout=timedelta(seconds=60))
        assert_same(every_entry_point(strategy, extra_passes), every_entry_point("ddp", extra_passes))
    if dist.get_world_size() == 2:
        every_entry_point(MoEStrategy(3), extra_passes=1)


class Overflowing(Trained):
    """In one step, only the experts of the last rank get an infinite gradient."""

    def on_train_start(self):
        self.net.blocks[0].moe.experts.up_proj.register_hook(self.spoil)

    def spoil(self, gradient):
        return gradient + torch.inf if self.global_step == 1 and self.global_rank == 1 else gradient

    def on_before_optimizer_step(self, optimizer):
        self.seen.append(self.trainer.precision_plugin.scaler.get_scale())


class BuiltLate(Trained):
    def __init__(self, device):
        super().__init__(nn.Identity())
        self.building_device = device

    def configure_model(self):
        if isinstance(self.net, nn.Identity):
            with torch.device(self.building_device):
                self.net = Mixture(**EVERY_OPTION)


class Skipping(Trained):
    def training_step(self, batch, index):
        return self.net.first(batch[0]).sum() if index == 1 and self.global_rank else loss_of(self, batch)


def precision_and_building(folder):
    be_quiet()

    def scaled(strategy):
        plugin = scaled_precision(init_scale=64.0)
        return fit(Overflowing, strategy, folder, plugins=plugin, gradient_clip_val=1.0)

    expected = scaled("ddp")
    assert expected["seen"][:4] == [64, 64, 32, 32]
    assert_same(scaled("moe_ep"), expected, 2e-3)

    def with_masters(strategy):
        build = partial(Trained, optimizer=partial(torch.optim.SGD, lr=1e-3))
        result = fit(lambda: build(Mixture(**EVERY_OPTION)), strategy, folder, precision="bf16-true")
        return result["saved"]["optimizer_states"], result["weights"]["net.blocks.0.moe.router.selection_bias"]

    ours = with_masters(MoEStrategy(master_weights=True))
    assert_same(ours, with_masters(ZeroStrategy(master_weights=True)))
    assert ours[1].dtype == torch.float32

    assert_same(fit(partial(BuiltLate, "cpu"), "moe_ep", folder), fit(partial(BuiltLate, "cpu"), "ddp", folder))
    assert_same(fit(partial(BuiltLate, "meta"), "moe_ep", folder), fit(partial(BuiltLate, "meta"), "zero3", folder))

    with pytest.raises(RuntimeError, match="rank 1 has taken a training step without experts"):
        fit(Skipping, "moe_ep", folder)


def resuming(folder):
    """Each run goes on from the last one's checkpoint, with its experts laid out in another way."""
    be_quiet()

    def build():
        return Trained(Mixture(**EVERY_OPTION), blunt_adam)

    options = {"limit_train_batches": 2, "limit_val_batches": 0}
    strategies = [MoEStrategy(2), MoEStrategy(3, expert_parallel_size=2), "ddp", MoEStrategy(1, expert_parallel_size=2)]
    for epochs, strategy in enumerate(strategies, 1):
        result = fit(build, strategy, folder, folder / "end.ckpt" if epochs > 1 else None, max_epochs=epochs, **options)
    assert_same(result["saved"], fit(build, "ddp", folder / "ddp", max_epochs=4, **options)["saved"])
    return result["weights"]


def on_four_ranks(folder):
    uneven_evaluation()
    return resuming(folder)


def test_uneven_evaluation_gives_ddps_result_and_uneven_passes_at_stage_3_an_error():
    with pytest.raises(RuntimeError, match=r"(?s)MoEStrategy\(3\), extra_passes=1.*out of step.*synced_gpus"):
        spawn(uneven_evaluation)


def test_overflow_master_weights_and_late_building(tmp_path, device):
    on_ranks(precision_and_building, args=(tmp_path,), device=device)


def test_checkpoints_load_at_any_size_under_ddp_and_in_one_process(tmp_path, device):
    weights, *others = on_ranks(on_four_ranks, 4, args=(tmp_path,), device=device)
    for other in others:  # the bias included
        assert_same(other, weights, tolerance=0)
    module = Trained.load_from_checkpoint(tmp_path / "end.ckpt", net=Mixture(**EVERY_OPTION))
    assert_same(module.state_dict(), weights, tolerance=0)
    assert weights["net.blocks.0.moe.router.selection_bias"].any()


@pytest.mark.parametrize(
    ("size", "data_size", "per_host", "experts"),
    [(4, 4, 4, 8), (2, 4, 4, 6), (4, 16, 4, 8), (2, 12, 6, 8), (1, 3, 3, 8), (1, 4, 0, 8)],
)
def test_the_default_size_keeps_a_team_on_one_host(size, data_size, per_host, experts):
    assert default_expert_parallel_size(Mixture(num_experts=experts), data_size, per_host) == size


def test_a_mocked_rank_holds_and_exchanges_its_share():
    class Watched(Trained):
        def on_train_start(self):
            self.shape = self.net.blocks[0].moe.experts.up_proj.shape

    with mock_backend(world_size=4, rank=1) as record:
        quiet_trainer("moe_ep", max_steps=1, limit_val_batches=0).fit(module := Watched())
    assert module.shape[0] == EXPERTS // 4
    assert record.names.count("all_to_all") == 2 * 4


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(4))


def spoiled(change):
    model = Mixture()
    for block in model.blocks:
        change(block.moe.experts)
    return model


@pytest.mark.parametrize(
    ("build", "size", "cause"),
    [
        (lambda: None, None, r'no experts that can be spread\. Use .* "zero2"'),
        (lambda: None, 1, "no experts"),
        (Listed, None, r"`net.experts` \(ModuleList\) has a module for each expert"),
        (lambda: spoiled(lambda e: e.register_parameter("gain", nn.Parameter(torch.ones(3)))), 2, "`gain` of shape"),
        (lambda: spoiled(lambda e: e.register_buffer("scale", torch.ones(EXPERTS))), 2, "buffer .* `scale`"),
        (Mixture, 3, r"size=3` must divide .* ranks, 4, .* experts, 8\. These would: 1, 2, 4\."),
        (Mixture, 8, "These would: 1, 2, 4"),
        (partial(Mixture, num_experts=6), 4, r"These would: 1, 2\."),
    ],
)
def test_a_model_or_size_that_cannot_work_is_refused_at_set_up(build, size, cause):
    module = Module(build())
    before = copy.deepcopy(module.state_dict())
    with mock_backend(world_size=4), pytest.raises(MisconfigurationException, match=cause):
        quiet_trainer(MoEStrategy(expert_parallel_size=size)).fit(module)
    assert_same(module.state_dict(), before, tolerance=0)


@pytest.mark.parametrize(
    "wrong", [{"expert_parallel_size": each} for each in (0, 2.0, "2", True)] + [{"stage": 4}, {"ep": 2}]
)
def test_a_bad_argument_is_named(wrong):
    with pytest.raises(MisconfigurationException, match=f"`{next(iter(wrong))}`"):
        MoEStrategy(**wrong)


@pytest.mark.parametrize(
    ("package", "ours"), [("pytorch_lightning", "lightning_zero"), ("lightning.pytorch", "lightning_zero.pytorch")]
)
def test_the_name_is_registered_in_both_namespaces(package, ours):
    registry, cls = (
        importlib.import_module(package).strategies.StrategyRegistry,
        importlib.import_module(ours).MoEStrategy,
    )
    for suffix, launch in {"": "popen", "_spawn": "spawn", "_notebook": "fork"}.items():
        strategy = registry.get(f"moe_ep{suffix}")
        assert (type(strategy), strategy.stage, strategy._start_method) == (cls, 2, launch)


def test_lightning_cli_sees_every_argument():
    parser = LightningArgumentParser(exit_on_error=False)
    added = parser.add_class_arguments(MoEStrategy, "strategy")
    assert set(added) == {
        f"strategy.{name}" for name in ["expert_parallel_size", *inspect.signature(ZeroStrategy).parameters]
    }
    config = parser.parse_args(["--strategy.expert_parallel_size=2", "--strategy.master_weights=true"])
    assert isinstance(MoEStrategy(**config.strategy), MoEStrategy)


@pytest.mark.slow
def test_the_parent_of_spawned_ranks_gets_the_whole_model():
    torch.manual_seed(0)
    module = Trained(Mixture(**EVERY_OPTION))
    before = copy.deepcopy(module.state_dict())
    quiet_trainer("moe_ep_spawn", max_epochs=1).fit(module)
    for name, weight in module.state_dict().items():
        assert weight.shape == before[name].shape
        assert ".experts." not in name or (weight != before[name]).flatten(1).any(1).all()
