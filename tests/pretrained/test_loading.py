"""`from_pretrained` under stage 3 gives DDP's result, and its weights stay in their file until they are sharded."""

import sys
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning import Callback
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from lightning_zero import ZeroStrategy, full_state_dict, shard
from lightning_zero.core.sharded_param import is_sharded
from tests.models import assert_same, momentum_sgd, quiet_trainer, rank_device
from tests.pretrained.models import FineTuner, never_copied_whole, save_llama, token_batches, with_lora
from tests.ranks import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("llama")
    save_llama(root / "float32")
    save_llama(root / "bfloat16", torch.bfloat16)
    assert (root / "float32" / "model.safetensors.index.json").exists()
    return root


def causal(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def meta_twin(source):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(source.config, dtype=torch.float32)


def into_meta_model(folder):
    source = causal(folder)
    model = meta_twin(source)
    with pytest.warns(UserWarning, match="meta parameter"):
        model.load_state_dict(source.state_dict())
    return model


def renamed(files):
    """The base model's keys lack the file's prefix. The causal model gets its body from there."""
    model = causal(files / "float32")
    model.model = AutoModel.from_pretrained(files / "bfloat16", dtype=torch.float32, key_mapping={r"^model\.": ""})
    return model


def edited(files):
    model = causal(files / "bfloat16", dtype=torch.float32)
    with torch.no_grad():
        model.model.norm.weight.add_(dist.get_rank() + 1)
    return model


LOADERS = {
    "as_saved": lambda files: causal(files / "float32"),
    "other_dtype": lambda files: causal(files / "bfloat16", dtype=torch.float32),
    "cast_twice": lambda files: causal(files / "float32").half().float(),
    "new_head": lambda files: AutoModelForSequenceClassification.from_pretrained(files / "bfloat16").float(),
    "renamed": renamed,
    "edited": edited,
    "lora": lambda files: with_lora(causal(files / "bfloat16", dtype=torch.float32)),
}


def fit(strategy, load, ckpt_path=None, **arguments):
    module, trainer = FineTuner(load), quiet_trainer(strategy, **{"max_epochs": 1} | arguments)
    if strategy == "ddp":
        trainer.fit(module, ckpt_path=ckpt_path)
    else:
        with never_copied_whole(module, resumes=ckpt_path is not None):
            trainer.fit(module, ckpt_path=ckpt_path)
    return module, trainer


def result_of(module):
    return full_state_dict(module), module.seen


@pytest.mark.parametrize("name", LOADERS)
def test_from_pretrained_trains_as_under_ddp(files, name, device):
    def body():
        load = partial(LOADERS[name], files)
        module, _ = fit(ZeroStrategy(3, gather_after_run=False), load)
        assert all(map(is_sharded, module.parameters()))
        assert_same(result_of(module), result_of(fit("ddp", load)[0]))

    on_ranks(body, device=device)


@pytest.mark.parametrize(("name", "stage"), [("other_dtype", 2), ("as_saved", 3)])
def test_split_layers_take_their_slices_from_the_file(files, name, stage):
    def body():
        load = partial(LOADERS[name], files)
        module = FineTuner(load)
        with never_copied_whole(module, may_copy="_proj|embed_tokens") if stage == 3 else nullcontext():
            quiet_trainer(ZeroStrategy(stage, tensor_parallel_size=2), max_epochs=0).fit(module)
        assert {type(each) for each in module.parameters()} == {torch.nn.Parameter}
        assert_same(module.model.state_dict(), load().state_dict(), tolerance=0)

    on_ranks(body)


@pytest.mark.parametrize("name", ["as_saved", "cast_twice"])
def test_the_precision_plugin_casts_nothing_early_and_masters_start_exact(files, name):
    class ReadsMasters(Callback):
        def on_train_start(self, trainer, module):
            module.seen.append(full_state_dict(module.model))
            module.seen.append(trainer.optimizers[0].state_dict()["lightning_zero"]["master_weights"])

    def body():
        load = partial(LOADERS[name], files)
        strategy = ZeroStrategy(3, master_weights=True)
        module, _ = fit(strategy, load, precision="bf16-true", callbacks=ReadsMasters(), limit_val_batches=0)
        weights, masters = module.seen
        assert_same(weights, load().bfloat16().state_dict(), tolerance=0)
        assert_same(masters, dict(enumerate(each.data for each in load().parameters())), tolerance=0)

    on_ranks(body)


@pytest.mark.parametrize(("name", "checkpoint_format"), [("as_saved", "full"), ("lora", "sharded")])
def test_a_resumed_run_copies_neither_the_file_nor_the_checkpoint(files, name, checkpoint_format, tmp_path):
    def body():
        load = partial(LOADERS[name], files)
        _, trainer = fit(ZeroStrategy(3, checkpoint_format=checkpoint_format), load)
        trainer.save_checkpoint(tmp_path / "first.ckpt")
        with mock.patch("lightning_zero.checkpoint.borrowed._SMALL_BYTES", 4096):  # it copies what is smaller
            module, _ = fit(ZeroStrategy(3), load, tmp_path / "first.ckpt", max_epochs=2)
        assert_same(full_state_dict(module), fit("ddp", load, max_epochs=2)[0].state_dict())

    on_ranks(body)


def test_a_checkpoint_that_does_not_fit_leaves_the_pretrained_weights(files, tmp_path):
    def body():
        _, trainer = fit("ddp", partial(LOADERS["new_head"], files))
        trainer.save_checkpoint(tmp_path / "other.ckpt")
        module = FineTuner(partial(LOADERS["as_saved"], files))
        with pytest.raises(MisconfigurationException, match="does not fit the model"):
            quiet_trainer("zero3").fit(module, ckpt_path=tmp_path / "other.ckpt")
        assert_same(module.model.state_dict(), module.load().state_dict(), tolerance=0)

    on_ranks(body)


def test_init_module_defers_casts_too(files):
    def body():
        module, trainer = FineTuner(partial(LOADERS["other_dtype"], files)), quiet_trainer("zero3")
        with trainer.init_module():
            module.configure_model()
        with never_copied_whole(module):
            trainer.validate(module, verbose=False)
        assert_same(module.model.state_dict(), module.load().state_dict(), tolerance=0)

    on_ranks(body)


def test_ranks_that_load_different_dtypes_get_an_error(files):
    def body():
        load = partial(causal, files / "bfloat16", dtype=torch.float32 if dist.get_rank() else torch.bfloat16)
        with pytest.raises(MisconfigurationException, match="The ranks' models differ"):
            quiet_trainer("zero3").fit(FineTuner(load))

    on_ranks(body)


def test_a_meta_model_keeps_mapped_weights_in_their_file(files):
    def body():
        module, _ = fit(ZeroStrategy(3), partial(into_meta_model, files / "bfloat16"))
        assert_same(result_of(module), result_of(fit("ddp", partial(LOADERS["other_dtype"], files))[0]))

    on_ranks(body)


@pytest.mark.parametrize("is_meta", [False, True])
def test_the_plain_loop_loads_trains_and_saves(files, is_meta, tmp_path, device):
    def train(model, optimizer):
        for tokens in token_batches():
            model(tokens.to(rank_device()), labels=tokens.to(rank_device())).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def body():
        folder = files / ("bfloat16" if is_meta else "float32")
        expected = causal(folder, dtype=torch.float32).to(rank_device())
        train(DistributedDataParallel(expected), momentum_sgd(expected.parameters()))
        model = causal(folder)
        if is_meta:
            weights, model = model.state_dict(), meta_twin(model)
            _, optimizer = shard(model, momentum_sgd(model.parameters()), 3, weights=weights)
        else:
            with never_copied_whole(model):
                _, optimizer = shard(model, momentum_sgd(model.parameters()), 3)
        train(model, optimizer)

        weights = full_state_dict(model, rank_zero_only=True)
        if dist.get_rank() == 0:
            model.save_pretrained(tmp_path, state_dict=weights)
        else:
            assert weights == {}
        dist.barrier()
        saved = causal(tmp_path)
        assert saved.lm_head.weight is saved.model.embed_tokens.weight
        assert_same(saved.state_dict(), expected.state_dict())

    on_ranks(body, device=device)
