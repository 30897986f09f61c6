"""Checkpoints that earlier releases wrote. Every later one must open them, so never change or remove a fixture.

For a new format or strategy, add a line to `WRITERS` and run `python -m tests.checkpoint.test_formats`.
The sharded format's version 2 needs torchao, so `tests/core/optim/test_quantized_state.py` has its fixture.
"""

from functools import partial

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from lightning_zero import BaguaStrategy, MoEStrategy, QAdamOptimizer, ZeroStrategy, full_state_dict
from lightning_zero.cli.main import main
from lightning_zero.moe import MoE
from lightning_zero.testing import spawn
from tests.checkpoint.tools import FIXTURES, At, assert_same_state
from tests.models import blunt_adam, quiet_trainer
from tests.ranks import on_ranks

STEPS = 3

SHARDING = {
    "zero1": partial(ZeroStrategy, 1),
    "zero2": partial(ZeroStrategy, 2),
    "zero3": partial(ZeroStrategy, 3),
    "masters": partial(ZeroStrategy, 3, master_weights=True),
    "int8": partial(ZeroStrategy, 2, compression="int8"),
    "tensor": partial(ZeroStrategy, tensor_parallel_size=2, tensor_parallel_plan={"up": "colwise", "down": "rowwise"}),
    "moe_ep": partial(MoEStrategy, expert_parallel_size=2),
}
WRITERS = {
    **{f"{name}-full": strategy for name, strategy in SHARDING.items()},
    **{f"{name}-sharded": partial(strategy, checkpoint_format="sharded") for name, strategy in SHARDING.items()},
    "compact-sharded": partial(ZeroStrategy, 3, checkpoint_format="sharded"),  # with checksums and the compact index
    "bagua-full": BaguaStrategy,
    "qadam-full": partial(BaguaStrategy, "qadam"),
}


class Tiny(pl.LightningModule):
    """The fixtures depend on it."""

    def __init__(self, name):
        super().__init__()
        self.name, self.up, self.down = name, nn.Linear(3, 4, bias=False), nn.Linear(4, 3)
        self.experts = MoE(3, 2, 2, gated=False) if name.startswith("moe") else nn.Identity()
        self.register_buffer("scale", torch.rand(3))

    def training_step(self, batch):
        return (self.experts(self.down(self.up(batch).tanh())) * self.scale).square().mean()

    def configure_optimizers(self):
        parameters = self.parameters()
        return QAdamOptimizer(parameters, warmup_steps=2) if self.name.startswith("qadam") else blunt_adam(parameters)


def run(name, strategy, epochs, resume=None, **hooks):
    torch.manual_seed(0)
    precision = "bf16-true" if name.startswith("masters") else "32-true"
    trainer = quiet_trainer(strategy, max_epochs=epochs, precision=precision, callbacks=At(**hooks))
    data = torch.Generator().manual_seed(0 if name.startswith("tensor") else dist.get_rank())
    trainer.fit(Tiny(name), DataLoader(torch.randn(STEPS, 4, 3, generator=data), batch_size=None), ckpt_path=resume)
    return trainer


def state_of(trainer):
    return {
        "global_step": trainer.global_step,
        "state_dict": full_state_dict(trainer.lightning_module),
        "optimizer_states": [trainer.optimizers[0].state_dict()],
    }


def write(path):
    """Beside the checkpoint, the state that the live run had."""

    def save(trainer):
        trainer.save_checkpoint(path)
        state = state_of(trainer)
        if trainer.is_global_zero:
            torch.save(state, path.with_suffix(".expected"))

    run(path.stem, WRITERS[path.stem](), 1, on_train_end=save)


def expected_of(path):
    return torch.load(path.with_suffix(".expected"), weights_only=True)


def fixtures():
    return sorted(FIXTURES.glob("v1/*.checkpoint"))


def test_each_format_and_strategy_has_a_fixture():
    assert {path.stem for path in fixtures() if path.parent.name == "v1"} == set(WRITERS)


def test_fixtures_resume(device):
    def resume(path):
        def check(trainer):
            assert_same_state(state_of(trainer), expected_of(path), 0)

        assert run(path.stem, WRITERS[path.stem](), 2, path, on_train_start=check).global_step == 2 * STEPS

    on_ranks(lambda: [resume(path) for path in fixtures()], device=device)


def test_fixtures_open_with_torch_alone_or_after_a_merge(tmp_path):
    for number, path in enumerate(fixtures()):
        file = tmp_path / f"{number}.ckpt" if path.is_dir() else path
        if path.is_dir():
            main(["merge", str(path), str(file)])
        assert_same_state(torch.load(file, weights_only=True), expected_of(path), 0)


if __name__ == "__main__":
    paths = [FIXTURES / "v1" / f"{name}.checkpoint" for name in WRITERS]
    spawn(lambda missing: [write(path) for path in missing], args=([path for path in paths if not path.exists()],))
