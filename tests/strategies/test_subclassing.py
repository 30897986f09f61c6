from unittest import mock

import pytest
import torch
from pytorch_lightning.strategies import StrategyRegistry
from pytorch_lightning.trainer.states import TrainerFn
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lightning_zero import ZeroStrategy
from lightning_zero.testing import BoringModel, assert_same_as_ddp, mock_backend
from tests.models import Module, quiet_trainer


@pytest.fixture(autouse=True)
def restore_registry():
    with mock.patch.dict(StrategyRegistry):
        yield


class Mine(ZeroStrategy):
    strategy_name = "mine"

    def __init__(self):
        super().__init__(stage=1)
        self.calls = []

    def configure_ddp(self):
        super().configure_ddp()
        self.calls.append("configure_ddp")

    def setup_optimizers(self, trainer):
        super().setup_optimizers(trainer)
        self.calls.append("setup_optimizers")

    def classify_optimizer(self, optimizer):
        self.calls.append("classify_optimizer")
        return "tensorwise"

    def teardown(self):
        self.calls.append("teardown")
        super().teardown()


def test_a_subclass_registers_its_own_names_only():
    before = set(StrategyRegistry)
    Mine.register_strategies(StrategyRegistry)
    assert set(StrategyRegistry) - before == {"mine", "mine_spawn", "mine_fork", "mine_notebook"}
    assert type(quiet_trainer("zero2").strategy) is ZeroStrategy
    for name, method in [("mine", "popen"), ("mine_spawn", "spawn"), ("mine_notebook", "fork")]:
        strategy = quiet_trainer(name).strategy
        assert (type(strategy), strategy.stage, strategy._start_method) == (Mine, 1, method)


def test_a_subclass_needs_a_name():
    with pytest.raises(MisconfigurationException, match="strategy_name"):
        type("Nameless", (ZeroStrategy,), {}).register_strategies(StrategyRegistry)


def test_hooks_run_in_the_documented_order():
    with mock_backend(world_size=2) as record:
        trainer = quiet_trainer(Mine(), max_steps=1)
        trainer.fit(Module())
    assert trainer.strategy.calls == ["configure_ddp", "classify_optimizer", "setup_optimizers", "teardown"]
    assert "reduce" in record.names  # whole tensors go to their owners


def test_a_subclass_trains_as_ddp_does():
    assert_same_as_ddp(Module, Mine)


@pytest.mark.parametrize("optimizers_first", [True, False])
def test_set_up_in_either_order(optimizers_first):
    with mock_backend(world_size=4, rank=1) as record:
        trainer, model = quiet_trainer("zero2", devices=4), BoringModel()
        strategy, trainer.state.fn = trainer.strategy, TrainerFn.FITTING
        strategy.connect(model)
        steps = [lambda: strategy.setup_optimizers(trainer), strategy.configure_ddp]
        for step in steps if optimizers_first else reversed(steps):
            step()
        assert "broadcast" in record.names
        assert trainer.model.module is model
        strategy.backward(model(torch.ones(32)).sum(), None)
        record.clear()
        model.optimizers().step()
        assert record.names == ["all_reduce", "all_gather"]  # an announcement, and the new weights


def test_the_trainers_loops_and_connectors_are_as_before_after_a_run():
    with mock_backend():
        trainer = quiet_trainer("zero2", max_steps=1)
        patched = (
            trainer.fit_loop,
            trainer.fit_loop.epoch_loop,
            trainer._signal_connector,
            trainer._checkpoint_connector,
        )
        trainer.fit(Module())
    assert [name for each in patched for name in vars(each) if callable(getattr(type(each), name, None))] == []
