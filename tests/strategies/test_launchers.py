import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning.strategies import DDPStrategy

from lightning_zero import ZeroStrategy
from lightning_zero.testing import RunIf
from tests.models import Module, Net, assert_same, batches, loader, loss_of, momentum_sgd, quiet_trainer
from tests.ranks import on_ranks

ROOT = Path(__file__).parents[2]


def trained_in_one_process(world_size=2):
    torch.manual_seed(0)
    net = Net()
    optimizer = momentum_sgd(net.parameters())
    for joined in 2 * list(zip(*(batches(rank=rank) for rank in range(world_size)), strict=True)):
        optimizer.zero_grad()
        (sum(loss_of(net, batch) for batch in joined) / world_size).backward()
        optimizer.step()
    return net.state_dict()


def trained_by(strategy, **arguments):
    torch.manual_seed(0)
    module = Module()
    quiet_trainer(strategy, **arguments).fit(module)
    return module.net.state_dict()


@RunIf(standalone=True)
@pytest.mark.slow
def test_lightnings_own_launcher():
    assert_same(trained_by("zero2"), trained_in_one_process())


@RunIf(standalone=True, skip_windows=True)
@pytest.mark.slow
def test_fork_and_spawn_return_the_weights():
    results = [trained_by(name) for name in ("zero2_notebook", "zero3_spawn")]  # a fork must come before autograd
    assert_same(results, [trained_in_one_process()] * 2)


@RunIf(packages=["lightning"])
def test_the_other_namespace():
    def body():
        import lightning.pytorch as other

        from lightning_zero.pytorch import ZeroStrategy as OtherZeroStrategy

        class OtherModule(other.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = Net()

            def training_step(self, batch):
                return loss_of(self.net, batch)

            def configure_optimizers(self):
                return momentum_sgd(self.parameters())

        for strategy in "zero1", "zero3", OtherZeroStrategy(stage=2):
            torch.manual_seed(0)
            module, trainer = OtherModule(), quiet_trainer(strategy, other.Trainer)
            trainer.fit(module, loader())
            assert isinstance(trainer.strategy, OtherZeroStrategy)
            assert_same(module.net.state_dict(), trained_in_one_process())
        with pytest.raises(ValueError, match=r"import from lightning_zero\.pytorch"):
            quiet_trainer(ZeroStrategy(), other.Trainer)
        with pytest.raises(other.utilities.exceptions.MisconfigurationException, match="stage"):
            OtherZeroStrategy(stage=0)

    on_ranks(body)


CLI_PROGRAM = """
import torch
from pytorch_lightning.cli import LightningCLI
from tests.models import Module

class Plain(Module):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()

cli = LightningCLI(Plain, run=False)
cli.trainer.fit(cli.model)
assert cli.trainer.strategy.stage == 1
if cli.trainer.is_global_zero:
    torch.save(cli.model.net.state_dict(), "weights.pt")
"""
CLI_CONFIG = """
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 2
  use_distributed_sampler: false
  strategy:
    class_path: lightning_zero.ZeroStrategy
    init_args: {stage: 1, bucket_size_mb: 0.001, reduce_dtype: float64, timeout: "0:02:00"}
"""


@RunIf(packages=["jsonargparse"])
@pytest.mark.slow
def test_lightning_cli_yaml_under_torchrun(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(CLI_PROGRAM)
    (tmp_path / "config.yaml").write_text(CLI_CONFIG)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "train.py", "--config=config.yaml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert_same(torch.load(tmp_path / "weights.pt"), trained_in_one_process())
    (saved_config,) = tmp_path.glob("lightning_logs/*/config.yaml")
    assert "stage: 1" in saved_config.read_text()


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize(
    ("suffix", "method"), [("", "popen"), ("_spawn", "spawn"), ("_notebook", "fork"), ("_fork", "fork")]
)
def test_names(stage, suffix, method):
    strategy = quiet_trainer(f"zero{stage}{suffix}").strategy
    assert (type(strategy), strategy.stage, strategy._start_method) == (ZeroStrategy, stage, method)
    assert type(quiet_trainer(f"ddp{suffix}").strategy) is DDPStrategy
