"""The chunked loss against the models' own."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.nn import functional as F

from lightning_zero import Topology, ZeroStrategy, gathered
from lightning_zero.activations import formula
from lightning_zero.errors import SetupError
from lightning_zero.testing import RunIf, mock_backend
from tests.activations.reference import assert_trains_alike, recorded_results, sharded
from tests.models import Module, assert_same, quiet_trainer, rank_device, scaled_precision
from tests.parallel.tensor import models as split
from tests.parallel.tensor.models import TOKENS, VOCABULARY, WIDTH, build
from tests.ranks import on_ranks

pytestmark = RunIf(packages=["transformers", "peft"])

ROWS = 5  # it does not divide the tokens
small_chunks = mock.patch.multiple(formula, MOST_ROWS=ROWS, LEAST_ELEMENTS=1)
trains_alike = partial(assert_trains_alike, chunked_loss=True)


def batch(step=0):
    ids = split.tokens(3, seed=10 * step + dist.get_rank()).to(rank_device())
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 4 == 0, -100)}


def usual(model, step, **arguments):
    loss = model(**batch(step) | arguments)[0]
    loss.backward()
    return loss.detach()


def tiny(family, **options):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
    sizes |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes | options))


def with_lora(*targets, **options):
    import peft

    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(build("llama"), config)


@small_chunks
def families():
    trains_alike(partial(build, "gpt2", resid_pdrop=0.2), usual, stages=(1, 3), activation_checkpointing=True)
    trains_alike(partial(build, "bert"), usual, stages=(3,))
    trains_alike(partial(with_lora, "q_proj"), usual, stages=(3,))
    trains_alike(partial(with_lora, "q_proj", "lm_head", lora_dropout=0.3), usual, stages=(3,))
    trains_alike(partial(with_lora, "q_proj", modules_to_save=["lm_head"]), usual, stages=(2,))
    for family, options in {
        "gemma2": {"final_logit_softcapping": 0.7},
        "cohere": {"logit_scale": 0.3},
        "granite": {"logits_scaling": 3.0},
        "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
    }.items():
        trains_alike(partial(tiny, family, **options), usual, stages=(2,))


@pytest.mark.slow
def test_families_train_as_with_their_own_loss(device):
    on_ranks(families, device=device)


def with_each_argument(model, step):
    labels = batch(step)["labels"]
    nothing = torch.full_like(labels, -100)
    cases = [
        {"shift_labels": labels.flip(1), "num_items_in_batch": torch.tensor(7)},
        {"labels": labels.clamp(min=3), "ignore_index": 3, "return_dict": False},
        {"logits_to_keep": 2, "labels": labels[:, -2:]},
        {"labels": nothing},
        {"labels": nothing, "num_items_in_batch": 0},
    ]
    return [usual(model, step, **case).nan_to_num(-1) for case in cases]


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, logits: logits * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def with_logits(model, step):
    outputs = model(**batch(step))
    with torch.no_grad():
        predictions = outputs.logits.argmax(-1)
    loss = 3 * outputs.loss + outputs.logits[:, 1:].square().mean() + Doubled.apply(outputs.logits).sin().mean()
    loss.backward(retain_graph=True)
    outputs.loss.backward()
    with torch.inference_mode():
        evaluated = model(**batch(step))
        return predictions, outputs.logits.detach(), evaluated.loss, evaluated.logits.tolist()


def with_own_loss_function(model, step):
    def weighted(logits, labels, **_):
        logits = logits[:, :-1].float().contiguous()
        losses = F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="none", label_smoothing=0.2)
        return (losses * torch.arange(len(losses), device=losses.device)).mean() / 10

    model.loss_function = weighted
    return usual(model, step)


def with_autocast(model, step):
    with torch.autocast(rank_device().type, torch.bfloat16):
        outputs = model(**batch(step))
    outputs.loss.backward()
    return outputs.loss.detach(), outputs.logits.dtype


@small_chunks
def steps():
    for step in (with_each_argument, with_logits, with_own_loss_function):
        trains_alike(partial(tiny, "llama"), step, tolerance=3e-5)
    trains_alike(partial(tiny, "llama"), with_autocast, tolerance=1e-2)
    trains_alike(partial(with_lora, "q_proj"), with_autocast, (3,), tolerance=1e-2)


def test_arguments_and_uses_of_the_logits(device):
    on_ranks(steps, device=device)


def largest_logits(model):
    """Return the most rows and columns of any tensor with the vocabulary, or half of it, as its last dimension."""
    ids = split.tokens(4).to(rank_device())
    with recorded_results() as made:
        model(input_ids=ids, labels=ids).loss.backward()
    widths = {VOCABULARY, VOCABULARY // 2, VOCABULARY // 2 + 1}
    shapes = [shape for name, shape in made if len(shape) > 1 and shape[-1] in widths and shape[0] not in (0, WIDTH)]
    return max(torch.Size(shape[:-1]).numel() for shape in shapes), max(shape[-1] for shape in shapes)


@small_chunks
def on_a_split_vocabulary():
    def loss(model, ids):
        outputs = model(input_ids=ids, labels=ids.masked_fill(ids % 4 == 0, -100))
        return outputs.loss + (outputs.logits + Doubled.apply(outputs.logits)).square().mean() / 10

    plans = {"lm_head": "colwise_gather_output"}
    for stage, model, plan in [
        (2, build("bert"), None),
        (3, build("qwen3"), None),
        (2, tiny("gemma2", final_logit_softcapping=0.7), plans),
        (3, with_lora("q_proj", "lm_head"), None),
    ]:
        reference = copy.deepcopy(model).to(rank_device())
        expected = split.train(reference, split.sgd(reference.parameters()), 1, clip=0.01, loss=loss)
        model, optimizer = split.split(
            model, stage, Topology(2), plan, chunked_loss=True, activation_checkpointing=True
        )
        assert_same(split.train(model, optimizer, 1, 0, clip=0.01, loss=loss), expected, 1e-4)
        assert_same(model.state_dict(), reference.state_dict())
        assert largest_logits(model) == (ROWS, VOCABULARY // 2 + (dist.get_rank() == 1))
    ids = split.tokens(2).to(rank_device())
    with gathered(model), torch.no_grad():
        assert_same(model(input_ids=ids, labels=ids).loss, reference(input_ids=ids, labels=ids).loss)
    if rank_device().type == "cpu":  # on a GPU it is an assertion, which ends the process
        with pytest.raises(RuntimeError, match="out of bounds"):
            model(input_ids=ids, labels=torch.full_like(ids, VOCABULARY))


def test_the_loss_on_a_split_vocabulary(device):
    on_ranks(on_a_split_vocabulary, device=device)


class Evaluated(split.Module):
    def validation_step(self, ids, index):
        outputs = self.net(input_ids=ids, labels=ids)
        self.kinds.add(type(outputs.logits).__name__)
        self.log("loss", outputs.loss, batch_size=1)


@small_chunks
def in_a_trainer():
    """The scale starts too high, so both must skip the same steps."""
    results = []
    for strategy in ("ddp", ZeroStrategy(2, chunked_loss=True)):
        module = Evaluated(tiny("llama"))
        module.kinds = set()
        data = [batch(step)["input_ids"] for step in range(6)]
        trainer = quiet_trainer(strategy, max_epochs=1, plugins=(precision := scaled_precision(init_scale=2.0**19)))
        trainer.fit(module, torch.utils.data.DataLoader(data, None))
        scores = trainer.validate(module, torch.utils.data.DataLoader(data[:1], None), verbose=False)
        results.append((module.state_dict(), scores, precision.scaler.get_scale()))
    assert 2**13 < results[0][2] < 2**19
    assert_same(*results, tolerance=3e-3)
    assert module.kinds == {"LazyLogits"}
    assert not any("forward" in vars(each) for each in module.net.modules())
    with pytest.raises(MisconfigurationException, match="needs a Hugging Face language model, and Module has none"):
        quiet_trainer(ZeroStrategy(chunked_loss=True)).fit(Module())


def test_loss_scaling_and_evaluation_in_a_trainer(device):
    on_ranks(in_a_trainer, device=device)


@small_chunks
def refusals():
    model, optimizer = sharded(tiny("llama"), chunked_loss=True)
    assert largest_logits(model) == (ROWS, VOCABULARY)
    assert type(model(input_ids=batch()["input_ids"]).logits) is torch.Tensor
    assert type(copy.deepcopy(model)(**batch()).logits) is torch.Tensor
    outputs = model(**batch())
    assert outputs.logits.shape == (3, TOKENS, VOCABULARY)
    with pytest.raises(RuntimeError, match="does not pass through its logits"):
        outputs.logits.retain_grad()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(outputs.loss, model.model.norm.weight, create_graph=True)
    outputs.loss.backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="before the optimizer's step"):
        outputs.logits.argmax(-1)
    with pytest.raises(ValueError, match="to match target batch_size"):
        model(**batch(), logits_to_keep=2)
    model.loss_function = lambda logits, labels, **_: logits.logsumexp(-1).mean()
    with pytest.raises(SetupError, match=r"the loss of LlamaForCausalLM.*`logsumexp`.*Turn `chunked_loss` off"):
        model(**batch())


def test_what_cannot_be_reproduced_is_refused():
    on_ranks(refusals)


def test_an_unknown_head_is_refused():
    class Normalized(nn.Linear):
        def forward(self, x):
            return F.linear(x, F.normalize(self.weight))

    model = tiny("llama")
    model.lm_head = Normalized(WIDTH, VOCABULARY)
    with mock_backend(), pytest.raises(SetupError, match="the loss of LlamaForCausalLM: its head, a Normalized,"):
        sharded(model, chunked_loss=True)
