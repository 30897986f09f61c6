import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.demos.boring_classes import BoringDataModule
from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_zero import ZeroStrategy
from lightning_zero.testing import BoringModel, RunIf, assert_same_as_ddp


def sum_gradients(state, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda future: future.value()[0])


class SummingStrategy(DDPStrategy):
    def configure_ddp(self):
        super().configure_ddp()
        self.model.register_comm_hook(None, sum_gradients)


class DriftingStrategy(DDPStrategy):
    def on_train_end(self):
        self.lightning_module.layer.bias.data += 0.25 * self.global_rank


class ForgetfulStrategy(DDPStrategy):
    def optimizer_state(self, optimizer):
        return {**optimizer.state_dict(), "state": {}}


class UnusedTolerantStrategy(DDPStrategy):
    def __init__(self):
        super().__init__(find_unused_parameters=True)


class AdamModel(BoringModel):
    """Its gradients are far below the default `atol`."""

    def loss(self, predictions):
        return 1e-7 * super().loss(predictions)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), eps=1e-16)


class RankDependentModel(BoringModel):
    def __init__(self):
        super().__init__()
        self.extra = torch.nn.Linear(2, 2)
        self.dropout = torch.nn.Dropout()

    def forward(self, batch):
        output = self.layer(self.dropout(batch))
        return self.extra(output) if self.global_rank else output


class ReentrantModel(RankDependentModel):
    def forward(self, batch):
        return checkpoint(self.extra, self.layer(batch), use_reentrant=True)


@pytest.mark.parametrize(
    ("module", "strategy", "arguments"),
    [
        (AdamModel, "ddp", {"world_size": 3, "datamodule": BoringDataModule()}),
        (BoringModel(), DDPStrategy(), {"train_dataloaders": DataLoader(torch.eye(32)), "max_epochs": 1}),
        (BoringModel, "ddp", {"callbacks": [ModelCheckpoint(), LearningRateMonitor()]}),
        (RankDependentModel, UnusedTolerantStrategy, {}),
        (ReentrantModel, "ddp", {}),
    ],
)
def test_accepts_ddp_itself(module, strategy, arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_same_as_ddp(module, strategy, **arguments)
    assert not list(tmp_path.iterdir())


@RunIf(packages="lightning")
def test_accepts_the_other_namespace():
    from lightning.pytorch.demos.boring_classes import BoringModel

    assert_same_as_ddp(BoringModel, "ddp")


@pytest.mark.parametrize(
    ("module", "strategy", "message"),
    [
        (BoringModel, SummingStrategy, r"rank 1, weights\['layer.weight'\]: \d+ of 64 elements differ, by up to \d"),
        (AdamModel, SummingStrategy, r"result:\n  rank 0, checkpoint's optimizer 0\['exp_avg'\]\['layer.weight'\]"),
        (BoringModel, DriftingStrategy, r"result:\n  rank 1, weights\['layer.bias'\]: 2 of 2 .* by up to 0.25 "),
        (AdamModel, ForgetfulStrategy, r"optimizer 0\['exp_avg'\]: is missing"),
    ],
)
def test_names_what_differs(module, strategy, message):
    with pytest.raises(AssertionError, match=message):
        assert_same_as_ddp(module, strategy)


def test_uses_a_name_registered_only_here_and_the_given_tolerance(monkeypatch):
    monkeypatch.setitem(StrategyRegistry, "drifting", None)
    StrategyRegistry.register("drifting", DriftingStrategy, override=True)
    with pytest.raises(AssertionError, match="'drifting' does not give"):
        assert_same_as_ddp(BoringModel, "drifting", atol=0.2)
    assert_same_as_ddp(BoringModel, "drifting", atol=0.3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"devices": 2}, TypeError, "Pass `world_size` instead of `devices`"),
        ({"strategy": "ddp_spawn"}, ValueError, "plain name"),
        ({"module": "model"}, TypeError, "must be a LightningModule"),
        ({"module": torch.nn.Identity}, RuntimeError, "Expected a LightningModule"),
        ({"limit_train_batches": 0}, RuntimeError, "no optimizer step"),
    ],
)
def test_refuses_what_it_cannot_compare(arguments, error, message):
    with pytest.raises(error, match=message):
        assert_same_as_ddp(**{"module": BoringModel, "strategy": "ddp", **arguments})


def test_the_default_strategy_passes_through_the_same_check():
    assert_same_as_ddp(RankDependentModel, world_size=3)


class SplittableModel(BoringModel):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))


SPLIT = {"tensor_parallel_size": 2, "tensor_parallel_plan": {"layer.0": "colwise", "layer.2": "rowwise"}}


class DriftingSplitStrategy(ZeroStrategy):
    def teardown(self):
        super().teardown()
        self.lightning_module.layer[2].bias.data += 0.25 * (self.global_rank == 3)


class UnsampledSplitStrategy(ZeroStrategy):
    @property
    def distributed_sampler_kwargs(self):
        return {"num_replicas": 1, "rank": 0}


@pytest.mark.parametrize(("world_size", "arguments"), [(2, {}), (4, {"stage": 3, "checkpoint_format": "sharded"})])
def test_accepts_a_correct_tensor_parallel_plan(world_size, arguments):
    assert_same_as_ddp(SplittableModel, ZeroStrategy(**SPLIT, **arguments), world_size)


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (DriftingSplitStrategy, r"result:\n  rank 3, weights\['layer.2.bias'\]: .* 0.25 .*\n  DDP ran on 2 of the 4"),
        (UnsampledSplitStrategy, r"rank 0, weights\['layer.0.weight'\]"),
    ],
)
def test_names_what_differs_under_tensor_parallelism(strategy, message):
    with pytest.raises(AssertionError, match=message):
        assert_same_as_ddp(SplittableModel, strategy(**SPLIT), world_size=4)
