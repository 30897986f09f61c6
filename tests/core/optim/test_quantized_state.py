"""The 8-bit and 4-bit optimizers of bitsandbytes and torchao, beside DDP."""

import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_zero import ZeroStrategy
from lightning_zero._private_torch import plain_tensors
from lightning_zero.cli.main import main
from tests.checkpoint.tools import FIXTURES
from tests.models import INPUTS, OUTPUTS, Module, assert_same, batches, loss_of, quiet_trainer
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow


def wide():
    """Both packages quantize the state of tensors from 4,096 elements on."""
    torch.manual_seed(0)
    hidden = [layer for _ in range(4) for layer in (nn.Tanh(), nn.Linear(64, 64))]
    return nn.Sequential(nn.Linear(INPUTS, 64), *hidden, nn.Linear(64, OUTPUTS))


def bitsandbytes(name, parameters, **options):
    """One weight has its own settings, as a `StableEmbedding` does."""
    from bitsandbytes import optim

    parameters = list(parameters)
    optim.GlobalOptimManager.get_instance().initialize()
    optim.GlobalOptimManager.get_instance().override_config(parameters[4], "optim_bits", 32)
    optim.GlobalOptimManager.get_instance().register_parameters(parameters)
    return getattr(optim, name)(parameters, lr=0.01, **options)


def torchao(name, parameters, **options):
    from torchao import optim

    return getattr(optim, name)(parameters, lr=0.01, eps=1e-2, **options)


def fit(strategy, optimizer, epochs=1, resume=None, save=None, build=wide, **arguments):
    module = Module(build(), optimizer)
    trainer = quiet_trainer(strategy, max_epochs=epochs, limit_train_batches=2, **arguments)
    # torchao compiles its step, which takes half a minute on a CPU.
    with nullcontext() if torch.cuda.is_available() else torch.compiler.set_stance("force_eager"):
        trainer.fit(module, ckpt_path=resume)
    if save is not None:
        trainer.save_checkpoint(save)
    return trainer


def saved(path):
    checkpoint = torch.load(path, weights_only=True)
    (state,) = checkpoint["optimizer_states"]
    parts = {
        index: {key: plain_tensors(value) for key, value in entry.items()} for index, entry in state["state"].items()
    }
    kinds = {index: {key: type(value) for key, value in entry.items()} for index, entry in state["state"].items()}
    return checkpoint["state_dict"], parts, kinds


def bytes_of(trainer):
    return sum(tensor.nbytes for tensor in plain_tensors(list(trainer.optimizers[0].state.values())))


OPTIMIZERS = [
    pytest.param("bitsandbytes", partial(bitsandbytes, "AdamW8bit", eps=1e-2), id="bitsandbytes"),
    pytest.param("torchao", partial(torchao, "AdamW8bit"), id="torchao"),
    pytest.param("torchao", partial(torchao, "AdamW4bit"), id="torchao-4bit"),
]


@pytest.mark.parametrize(("package", "optimizer"), OPTIMIZERS)
def test_state_is_sharded_and_saved_as_under_ddp(package, optimizer, tmp_path, disk, device):
    """Two ranks sum in one order, so even the codes are DDP's."""
    pytest.importorskip(package)

    def body():
        full = bytes_of(fit("ddp", optimizer, save=tmp_path / "ddp.ckpt"))
        fit("ddp", optimizer, 2, save=tmp_path / "resumed.ckpt")  # under DDP, Lightning cannot load torchao's state
        layouts = [
            {"stage": 2},
            {"stage": 3, "checkpoint_format": "sharded"},
            {"stage": 2, "offload_optimizer": True, "checkpoint_format": "sharded"},
            {"stage": 3, "offload_optimizer": disk, "offload_parameters": disk},
        ]
        for number, layout in enumerate(layouts):
            path = merged = tmp_path / f"{number}.ckpt"
            assert bytes_of(fit(ZeroStrategy(**layout), optimizer, save=path)) < 0.75 * full
            if path.is_dir():
                main(["merge", str(path), str(merged := tmp_path / f"{number}-{dist.get_rank()}.ckpt")])
            assert_same(saved(merged), saved(tmp_path / "ddp.ckpt"), 1e-6, str(layout))
            fit(ZeroStrategy(**layout | {"checkpoint_format": "full"}), optimizer, 2, path, tmp_path / "ours.ckpt")
            assert_same(saved(tmp_path / "ours.ckpt"), saved(tmp_path / "resumed.ckpt"), 1e-6, str(layout))

    on_ranks(body, device=device)


def test_stochastic_rounding_is_announced_and_reaches_ddps_loss(device):
    pytest.importorskip("torchao")
    optimizer = partial(torchao, "AdamW8bit", bf16_stochastic_round=True)

    def final_loss(strategy):
        module = fit(strategy, optimizer, epochs=10, precision="bf16-true").lightning_module.float()
        return sum(loss_of(module, batch).item() for rank in range(2) for batch in batches(2, rank))

    def body():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ours = final_loss(ZeroStrategy(2))
        assert any("at random" in str(each.message) for each in caught) == (dist.get_rank() == 0)
        return ours, final_loss("ddp"), sum(loss_of(wide(), b).item() for rank in range(2) for b in batches(2, rank))

    ours, theirs, initial = on_ranks(body, device=device)[0]
    assert theirs < initial / 2
    assert ours == pytest.approx(theirs, rel=0.05)


def one_quantized_weight():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(INPUTS, 64), nn.Linear(64, 64), nn.Linear(64, OUTPUTS))


def test_version_2_of_the_sharded_format_opens(tmp_path, device):
    """The fixture is what `fit` saved after one epoch. Never change it."""
    pytest.importorskip("torchao.optim")
    fixture = FIXTURES / "v2" / "torchao-sharded.checkpoint"
    main(["merge", str(fixture), str(tmp_path / "merged.ckpt")])
    assert_same(saved(tmp_path / "merged.ckpt"), saved(fixture.with_suffix(".expected")), 0)
    arguments = {"resume": fixture, "save": tmp_path / "again.ckpt", "build": one_quantized_weight}
    on_ranks(lambda: fit(ZeroStrategy(2), partial(torchao, "AdamW8bit"), **arguments).global_step, device=device)
    assert_same(saved(tmp_path / "again.ckpt"), saved(fixture.with_suffix(".expected")), 0)
