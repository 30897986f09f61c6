"""QLoRA with the real bitsandbytes and torchao."""

import copy
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_zero import ZeroStrategy, full_state_dict, gathered, shard
from lightning_zero.core.engine import engines
from lightning_zero.core.lazy_tensor import is_mapped
from lightning_zero.core.offload.stores import host_copy
from lightning_zero.core.quantized import is_quantized
from lightning_zero.core.sharded_param import is_sharded
from tests.models import assert_same, momentum_sgd, quiet_trainer, rank_device
from tests.pretrained.models import FineTuner, save_llama, token_batches, with_lora
from tests.ranks import on_ranks

bnb = pytest.importorskip("bitsandbytes")
peft = pytest.importorskip("peft")

FORMATS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4_as_floats": {
        "load_in_4bit": True,
        "bnb_4bit_quant_storage": torch.float32,
        "bnb_4bit_compute_dtype": torch.bfloat16,  # so each layer casts its bias in place
    },
    "int8": {"load_in_8bit": True},
}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"), torch.bfloat16, attention_bias=True)


def qlora(folder, name, checkpointing=None, **lora):
    config = transformers.BitsAndBytesConfig(**FORMATS[name])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config, device_map={"": rank_device()}
    )
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    for layer in model.modules():  # on some CPUs, DDP could not train on after an evaluation
        layer.support_avx512bf16_for_cpu = False
    return with_lora(model, **lora)


def codes_of(model):
    return [each for each in model.parameters() if isinstance(each, bnb.nn.Params4bit | bnb.nn.Int8Params)]


def engine_of(model):
    return engines[model]


def comparable(state):
    """Codes that are stored as floats may be NaNs, and must be equal to the bit."""
    is_codes = lambda value: value.is_floating_point() and value.ndim == 2 and value.shape[1] == 1  # noqa: E731
    return {name: value.cpu().view(torch.uint8) if is_codes(value) else value for name, value in state.items()}


def fit(strategy, load, ckpt_path=None, **arguments):
    module, trainer = FineTuner(load), quiet_trainer(strategy, **{"max_epochs": 1} | arguments)
    module.strict_loading = False  # bitsandbytes saves the scales of 4-bit weights, and does not load them
    trainer.fit(module, ckpt_path=ckpt_path)
    return module, trainer


def result_of(module):
    return comparable(full_state_dict(module)), module.seen


def assert_same_as_ddp(strategy, load, **arguments):
    module, _ = fit(strategy, load, **arguments)
    assert_same(result_of(module), result_of(fit("ddp", load, **arguments)[0]))
    return module


@pytest.mark.parametrize(
    ("name", "checkpoint_format"), [("nf4", "sharded"), ("fp4_as_floats", "full"), ("int8", "sharded")]
)
def test_training_checkpoints_and_the_gather_match_ddp(folder, name, checkpoint_format, tmp_path, device):
    def body():
        load = partial(qlora, folder, name)
        expected, trainer = fit("ddp", load)
        trainer.save_checkpoint(tmp_path / "ddp.ckpt")
        saved = trainer.strategy.load_checkpoint(tmp_path / "ddp.ckpt")
        longer, _ = fit("ddp", load, tmp_path / "ddp.ckpt", max_epochs=2)
        path = tmp_path / checkpoint_format
        module, trainer = fit(ZeroStrategy(3, checkpoint_format=checkpoint_format, gather_after_run=False), load)
        assert len(codes_of(module)) == 14
        assert all(map(is_sharded, codes_of(module)))
        assert_same(result_of(module), result_of(expected))
        trainer.save_checkpoint(path)
        assert_same(comparable(trainer.strategy.load_checkpoint(path)["state_dict"]), comparable(saved["state_dict"]))

        resumed, _ = fit("zero3", load, path, max_epochs=2)
        assert list(map(type, resumed.parameters())) == list(map(type, longer.parameters()))
        assert_same(result_of(resumed), result_of(longer))
        tokens = token_batches()[0].to(rank_device())
        assert_same(resumed.to(rank_device()).loss(tokens), longer.to(rank_device()).loss(tokens))

    on_ranks(body, device=device)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "precision"),
    [
        ("nf4", {"stage": 1}, {}, "32-true"),
        ("int8", {"stage": 2}, {}, "32-true"),
        ("nf4", {}, {"checkpointing": "reentrant"}, "bf16-mixed"),
        ("nf4", {"reshard_after_forward": False}, {"use_dora": True}, "32-true"),
        ("int8", {}, {"checkpointing": "non-reentrant"}, "bf16-mixed"),
        ("nf4", {"activation_checkpointing": True, "offload_parameters": True}, {}, "32-true"),
        ("int8", {"offload_parameters": "disk", "offload_optimizer": True}, {}, "32-true"),
    ],
)
def test_other_settings_match_ddp(folder, name, arguments, options, precision, disk):
    def body():
        own = {key: disk if value == "disk" else value for key, value in arguments.items()}
        strategy = ZeroStrategy(**{"stage": 3} | own)
        assert_same_as_ddp(strategy, partial(qlora, folder, name, **options), precision=precision)

    on_ranks(body)


@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_no_full_codes_outlive_their_unit(folder, name, device):
    def body():
        model = qlora(folder, name).train()
        originals = [StorageWeakRef(p.untyped_storage()) for p in codes_of(model)]
        shard(model, momentum_sgd([each for each in model.parameters() if each.requires_grad]), 3)
        assert all(each.expired() for each in originals)
        parameters = engine_of(model).parameters
        held = sum(each.flat.nbytes for each in parameters.bucket_shards() if not each.flat.is_floating_point())
        assert held * dist.get_world_size() == sum(each.nbytes for each in codes_of(model))

        def unsharded_units():
            parameters.reshard()  # it spares any unit that something still views
            return [unit.name for unit in parameters.manager.units if unit.copies is not None]

        tokens = token_batches()[0].to(rank_device())
        loss = model(input_ids=tokens, labels=tokens).loss
        assert unsharded_units() == []
        for _ in range(2):
            loss.backward(retain_graph=True)
            assert unsharded_units() == []

    on_ranks(body, device=device)


class Adapted(nn.Module):
    """Its weights are quantized on their way to the device."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(64, 64),
            bnb.nn.Linear4bit(64, 64, bias=False, quant_storage=torch.float32),
            bnb.nn.Linear8bitLt(64, 64, bias=False, has_fp16_weights=False),
        )

    def forward(self, x):
        return self.layers(x)


def test_layers_built_by_hand_are_sharded_copied_and_never_rounded_or_repacked():
    def body():
        expected, model = Adapted().to("cpu").eval(), Adapted().eval()
        expected.layers[0].bfloat16().float()
        expected.layers[1].support_avx512bf16_for_cpu = False
        model.layers[1].support_avx512bf16_for_cpu = True
        shard(model, momentum_sgd(model.layers[0].parameters()), 3, gather_dtype=torch.bfloat16)
        assert all(map(is_sharded, model.parameters()))
        x = torch.randn(3, 64)
        with torch.no_grad():
            assert torch.equal(model(x), expected(x))
            twin = copy.deepcopy(model)
            assert [type(each) for each in codes_of(twin)] == [bnb.nn.Params4bit, bnb.nn.Int8Params]
            with gathered(model):
                assert torch.equal(twin(x), model(x))
        engine_of(model).close()
        assert model.layers[1].support_avx512bf16_for_cpu

    on_ranks(body)


@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_a_model_that_was_saved_quantized_stays_in_its_file(folder, name, tmp_path):
    quantization = transformers.BitsAndBytesConfig(**FORMATS[name])
    from_pretrained = partial(transformers.AutoModelForCausalLM.from_pretrained, device_map="cpu")
    from_pretrained(folder, quantization_config=quantization).save_pretrained(tmp_path)

    def body():
        model = from_pretrained(tmp_path)
        assert all(is_mapped(each.data) for each in codes_of(model))
        load = lambda: with_lora(from_pretrained(tmp_path, dtype=torch.float32))  # noqa: E731
        first, trainer = fit("ddp", load, limit_val_batches=0)
        codes_of(first)[3].data.fill_(7)
        trainer.save_checkpoint(tmp_path / "changed.ckpt")
        resume = partial(fit, load=load, ckpt_path=tmp_path / "changed.ckpt", max_epochs=2, limit_val_batches=0)
        with mock.patch("lightning_zero.checkpoint.load.host_copy", wraps=host_copy) as backup:
            module, _ = resume("zero3")
        written = [call.args[0] for call in backup.call_args_list if is_quantized(call.args[0])]
        assert list(map(id, written)) == [id(codes_of(module)[3])]
        assert_same(result_of(module), result_of(resume("ddp")[0]))

    on_ranks(body)


def test_torchao_weights_stay_whole_and_the_user_is_told(folder, tmp_path):
    quantization = pytest.importorskip("torchao.quantization")

    def load():
        config = transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig())
        return with_lora(
            transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=config)
        )

    def plain(module):
        return {name: getattr(value, "qdata", value) for name, value in module.state_dict().items()}, module.seen

    def body():
        expected = plain(fit(DDPStrategy(init_sync=False), load)[0])  # its broadcast fails on these weights
        assert_same(plain(fit("zero2", load)[0]), expected)
        for checkpoint_format in ("full", "sharded"):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                module, trainer = fit(ZeroStrategy(3, checkpoint_format=checkpoint_format), load)
            assert any("cannot shard their class" in str(each.message) for each in caught) == (dist.get_rank() == 0)
            assert_same(plain(module), expected)
            trainer.save_checkpoint(tmp_path / checkpoint_format)
            resumed, _ = fit("zero3", load, tmp_path / checkpoint_format)
            assert_same(plain(resumed)[0], expected[0])

    on_ranks(body)
