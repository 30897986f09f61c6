"""Setting the strategy up, in one process."""

import pickle
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.trainer.states import TrainerFn
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lightning_zero import BaguaStrategy, QAdamOptimizer, Topology, parallelize
from lightning_zero.algorithms import Algorithm
from lightning_zero.algorithms.catalog import ALGORITHMS, cost_of
from lightning_zero.testing import BoringModel, RunIf, mock_backend
from tests.models import Module, quiet_trainer

ONE_QADAM = "^Bagua QAdam can only accept one QAdamOptimizer"


class QAdamModel(BoringModel):
    def configure_optimizers(self):
        optimizer = QAdamOptimizer(self.layer.parameters(), lr=0.05, warmup_steps=20)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, step_size=1)]


class TwoQAdams(BoringModel):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [QAdamOptimizer([parameter]) for parameter in self.parameters()]


class NoOptimizer(BoringModel):
    def configure_optimizers(self):
        return None


def connected(model, devices=2, **arguments):
    trainer = quiet_trainer(BaguaStrategy(**arguments), devices=devices)
    trainer.state.fn = TrainerFn.FITTING
    trainer.strategy.connect(model)
    return trainer


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm_configures(algorithm):
    with mock_backend():
        trainer = connected(model := QAdamModel() if algorithm == "qadam" else BoringModel(), algorithm=algorithm)
        trainer.strategy.setup_optimizers(trainer)
        trainer.strategy.configure_ddp()
    assert trainer.model.module is model
    assert trainer.lr_scheduler_configs[0].scheduler.optimizer is trainer.optimizers[0]


@pytest.mark.filterwarnings("ignore:.*configure_optimizers")
@pytest.mark.parametrize("before", ["setup_optimizers", "a trainer", "nothing"])
@pytest.mark.parametrize("model_class", [BoringModel, TwoQAdams, NoOptimizer])
def test_qadam_refuses_other_optimizers(model_class, before):
    with mock_backend():
        trainer = connected(model := model_class(), algorithm="qadam")
        if before == "setup_optimizers":
            trainer.strategy.setup_optimizers(trainer)
        elif before == "a trainer":
            model.trainer = trainer
        with pytest.raises(MisconfigurationException, match=ONE_QADAM):
            trainer.strategy.configure_ddp()


def test_qadam_refuses_an_optimizer_that_comes_later():
    with mock_backend():
        trainer = connected(model := QAdamModel(), algorithm="qadam")
        trainer.strategy.configure_ddp()
        with pytest.raises(MisconfigurationException, match=ONE_QADAM):
            trainer.optimizers = [torch.optim.SGD(model.parameters())]


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_fit_builds_its_optimizers_once(algorithm, world_size):
    with mock_backend(world_size), mock.patch.object(QAdamModel, "configure_optimizers", autospec=True) as build:
        build.side_effect = lambda model: QAdamOptimizer(model.parameters(), warmup_steps=1)
        trainer = quiet_trainer(BaguaStrategy(algorithm), max_epochs=1, limit_train_batches=2, limit_val_batches=1)
        trainer.fit(model := QAdamModel())
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model)
    assert (build.call_count, trainer.global_step) == (2, 4)
    assert trainer.model is model
    assert not trainer.callbacks


@pytest.mark.parametrize("world_size", [1, 3])
def test_shift_one_refuses_an_odd_world(world_size):
    with mock_backend(world_size):
        trainer = quiet_trainer(BaguaStrategy("decentralized", peer_selection_mode="shift_one"))
        with pytest.raises(MisconfigurationException, match=f"even number of ranks.*{world_size} is odd"):
            trainer.fit(BoringModel())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algorithm": "byte_grad"}, f"no Bagua algorithm 'byte_grad'. Choose among {', '.join(ALGORITHMS)}"),
        ({"algorithm": ["async"]}, "no Bagua algorithm"),
        ({"hierachical": True}, "no argument `hierachical`. It takes hierarchical, average, beside.* bucket_size_mb"),
        ({"algorithm": "async", "hierarchical": True}, "It takes peer_selection_mode, sync_interval_ms, warmup_steps"),
        ({"algorithm": "qadam", "warmup_steps": 5}, "qadam has no argument `warmup_steps`"),
        ({"algorithm": Algorithm(), "average": False}, "built already"),
        ({"algorithm": "async", "peer_selection_mode": "shift_one"}, "must be 'all', not"),
        ({"algorithm": "async", "sync_interval_ms": "500"}, "`sync_interval_ms` must be a number"),
        ({"algorithm": "async", "warmup_steps": -1}, "`warmup_steps` must be"),
        ({"algorithm": "decentralized", "peer_selection_mode": "ring"}, "'all' or 'shift_one'"),
        ({"algorithm": "decentralized", "communication_interval": 0}, "at least 1"),
        ({"algorithm": "low_precision_decentralized", "communication_interval": 1.5}, "whole number"),
        ({"average": "no"}, "`average` must be True or False"),
        ({"flatten": None}, "`flatten` must be True or False"),
        ({"bucket_size_mb": 0}, "`bucket_size_mb` must be"),
        ({"start_method": "thread"}, "`start_method` must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(MisconfigurationException, match=message):
        BaguaStrategy(**arguments)


def test_a_split_model_is_refused():
    with mock_backend():
        parallelize(
            module := Module(torch.nn.Sequential(torch.nn.Linear(6, 4))),
            Topology(2),
            tensor_parallel_plan={"net.0": "colwise_gather_output"},
        )
        with pytest.raises(MisconfigurationException, match="need whole replicas"):
            quiet_trainer("bagua").fit(module)


def test_a_missing_backend_says_what_to_install():
    with mock_backend(), pytest.raises(MisconfigurationException, match="no distributed backend 'mpi'"):
        quiet_trainer(BaguaStrategy(process_group_backend="mpi")).fit(BoringModel())


def test_an_algorithm_that_names_no_cargo():
    class Typo(Algorithm):
        def what_travels(self, step):
            return "gradient"

    with mock_backend(), pytest.raises(ValueError, match="`what_travels` must return one of"):
        quiet_trainer(BaguaStrategy(Typo())).fit(BoringModel())


def test_the_defaults_are_baguas():
    assert {name: vars(BaguaStrategy(name).algorithm) for name in ALGORITHMS} == {
        "gradient_allreduce": {"hierarchical": False, "average": True},
        "bytegrad": {"hierarchical": True, "average": True},
        "qadam": {"hierarchical": True},
        "decentralized": {"hierarchical": True, "peer_selection_mode": "all", "communication_interval": 1},
        "low_precision_decentralized": {"hierarchical": True, "communication_interval": 1},
        "async": {"peer_selection_mode": "all", "sync_interval_ms": 500, "warmup_steps": 0},
    }


@pytest.mark.parametrize("name", ["bagua", "bagua_spawn", "bagua_fork", "bagua_notebook"])
def test_names(name):
    strategy = pickle.loads(pickle.dumps(pl.Trainer(strategy=name, accelerator="cpu", devices=2).strategy))
    assert type(strategy) is BaguaStrategy
    assert type(strategy.algorithm) is ALGORITHMS["gradient_allreduce"]


@RunIf(packages=["lightning"])
def test_the_other_namespace():
    import lightning.pytorch as other
    from lightning.pytorch.demos import boring_classes

    from lightning_zero import pytorch

    assert type(other.Trainer(strategy="bagua", accelerator="cpu").strategy) is pytorch.BaguaStrategy
    with mock_backend(), pytest.raises(other.utilities.exceptions.MisconfigurationException, match=ONE_QADAM):
        quiet_trainer(pytorch.BaguaStrategy("qadam"), other.Trainer).fit(boring_classes.BoringModel())


@RunIf(packages=["jsonargparse"])
def test_lightning_cli():
    from pytorch_lightning.cli import LightningCLI

    arguments = {"algorithm": "decentralized", "communication_interval": 4}
    trainer = {"accelerator": "cpu", "strategy": {"class_path": "lightning_zero.BaguaStrategy", "init_args": arguments}}
    with mock.patch("sys.argv", ["train.py"]):
        cli = LightningCLI(BoringModel, run=False, args={"trainer": trainer})
    assert cli.trainer.strategy.algorithm.communication_interval == 4


@pytest.mark.parametrize(
    "arguments",
    [
        {"algorithm": "gradient_allreduce"},
        {"algorithm": "bytegrad"},
        {"algorithm": "decentralized", "communication_interval": 2},
        {"algorithm": "decentralized", "peer_selection_mode": "shift_one"},
        {"algorithm": "low_precision_decentralized"},
    ],
    ids=str,
)
def test_the_stated_traffic_is_that_of_the_collectives(arguments):
    class Counted(Module):
        def on_train_epoch_start(self):
            record.clear()

        def on_train_epoch_end(self):
            self.seen = [each for each in record.collectives if each.numel > 100]

    with mock_backend(world_size=4) as record:
        module, strategy = (
            Counted(torch.nn.Sequential(torch.nn.Linear(6, 4096), torch.nn.Linear(4096, 3))),
            BaguaStrategy(**arguments),
        )
        quiet_trainer(strategy, max_epochs=1).fit(module)
    shares = {"all_reduce": 2 * 3 / 4, "all_gather": 3 / 4, "all_to_all": 3 / 4, "send": 1, "recv": 0}
    sent = sum(shares[name] * numel * dtype.itemsize for name, numel, dtype in module.seen) / 4
    numel = sum(parameter.numel() for parameter in module.parameters())
    assert cost_of(strategy.algorithm, numel, itemsize=4, world_size=4).traffic == pytest.approx(sent, rel=0.02)
