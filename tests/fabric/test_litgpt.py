"""litgpt's models and helpers, in the order in which its scripts use them, train as under Fabric's "ddp"."""

from unittest import mock

import pytest
import torch

from tests.fabric.loops import STAGES, launched, saved, train, zero
from tests.models import assert_same, blunt_adam, momentum_sgd
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow

litgpt = pytest.importorskip("litgpt")
lightning = pytest.importorskip("lightning")

SIZES = {"block_size": 8, "n_layer": 2, "n_embd": 16, "n_head": 4, "n_query_groups": 2, "padded_vocab_size": 40}
LLAMA = {"norm_class_name": "RMSNorm", "mlp_class_name": "LLaMAMLP", "intermediate_size": 24, "bias": False}


def data(count, seed):
    generator = torch.Generator().manual_seed(100 * seed + torch.distributed.get_rank())
    return torch.randint(40, (count, 2, 7), generator=generator)


def loss(fabric, model, batch):
    batch = fabric.to_device(batch)
    return litgpt.utils.chunked_cross_entropy(model(batch[:, :-1]), batch[:, 1:])


def pretrain(strategy, folder, resume):
    """`litgpt/pretrain.py`"""
    from litgpt.pretrain import initialize_weights

    torch.compiler.reset()
    with launched(strategy, lightning) as fabric:
        fabric.seed_everything(42, verbose=False)
        config = litgpt.Config(**SIZES, **LLAMA)
        with fabric.init_module(empty_init=True):
            model = litgpt.GPT(config)
        initialize_weights(fabric, model, n_layer=config.n_layer, n_embd=config.n_embd)
        model.transformer.wte.weight = model.lm_head.weight
        model.max_seq_length = 6
        model = fabric.setup(torch.compile(model, backend="eager"))
        optimizer = fabric.setup_optimizers(blunt_adam(model.parameters()))
        state = {"model": model, "optimizer": optimizer, "step_count": 0}
        if resume:
            fabric.load(folder / "saved.ckpt", state)
        steps = range(state["step_count"], state["step_count"] + 2)
        norms = train(fabric, model, optimizer, steps=steps, data=data, loss=loss)
        state["step_count"] += 2
        return norms, saved(fabric, folder, state)


def test_pretraining_and_its_resume(tmp_path):
    def check():
        expected = [pretrain("ddp", tmp_path, resume) for resume in (False, True)]
        for stage in STAGES:
            strategies = zero(stage, checkpoint_format="sharded"), zero(stage)
            actual = [pretrain(strategy, tmp_path, resume) for resume, strategy in enumerate(strategies)]
            assert_same(actual, expected, path=f"stage {stage}")

    on_ranks(check)


def test_without_its_own_reset_the_model_gets_litgpts_initial_values_unit_by_unit():
    def check():
        from litgpt import pretrain

        with launched("zero3", lightning) as fabric, mock.patch.object(pretrain, "reset_parameters"):
            with fabric.init_module(empty_init=True):
                model = litgpt.GPT(litgpt.Config(**SIZES, **LLAMA))
            pretrain.initialize_weights(fabric, model, n_layer=4, n_embd=16)
            return {name: float(each.std()) for name, each in fabric.setup(model).state_dict().items() if each.ndim > 1}

    deviations = on_ranks(check)[0]
    assert deviations == pytest.approx({name: 1 / 16 if ".proj" in name else 40**-0.5 for name in deviations}, rel=0.2)


def finetune(strategy, folder, with_lora):
    """`litgpt/finetune/full.py` and `litgpt/finetune/lora.py`"""
    from litgpt import lora
    from litgpt.finetune.lora import get_lr_scheduler, save_lora_checkpoint

    def build():
        if with_lora:
            return lora.GPT(lora.Config(**SIZES, **LLAMA, lora_r=2, lora_query=True, lora_value=True, lora_dropout=0.1))
        return litgpt.GPT(litgpt.Config(**SIZES, **LLAMA))

    with launched(strategy, lightning) as fabric:
        fabric.seed_everything(1337, verbose=False)
        fabric.save(folder / "lit_model.pth", build().state_dict())  # "ddp" would leave the adapters undefined
        with fabric.init_module(empty_init=True):
            model = build()
        if with_lora:
            lora.mark_only_lora_as_trainable(model)
        model = fabric.setup_module(model)
        optimizer = fabric.setup_optimizers(momentum_sgd(model.parameters(), lr=0.5))
        scheduler = get_lr_scheduler(optimizer, warmup_steps=1, max_steps=4)
        litgpt.utils.load_checkpoint(fabric, model, folder / "lit_model.pth", strict=not with_lora)
        norms = []
        for step in range(3):
            norms += train(fabric, model, optimizer, steps=[step], data=data, loss=loss)
            scheduler.step()
        save_lora_checkpoint(fabric, model, folder / "lora.pth")
        fabric.barrier()
        return norms, torch.load(folder / "lora.pth"), saved(fabric, folder, {"model": model, "optimizer": optimizer})


@pytest.mark.parametrize("with_lora", [False, True])
def test_finetuning(tmp_path, with_lora):
    def check():
        expected = finetune("ddp", tmp_path, with_lora)
        assert len(expected[1]["model"]) == 4 * with_lora
        for stage in STAGES:
            assert_same(finetune(zero(stage), tmp_path, with_lora), expected, path=f"stage {stage}")

    on_ranks(check)
