import itertools
import json
import re
import sys
from typing import get_args

import pytest
import torch
from torch import nn

from lightning_zero import Topology, parallelize, shard
from lightning_zero.cli.gpt import ByteGPT, Shape
from lightning_zero.cli.main import main
from lightning_zero.core.engine import engines
from lightning_zero.core.grads.sharded_grad import ShardedGrad
from lightning_zero.core.settings import Settings
from lightning_zero.moe import MoE
from lightning_zero.strategies.report import memory_of
from lightning_zero.testing import mock_backend
from tests.ranks import on_ranks

PAPER = "--parameters 7.5B --devices 64 --precision bf16-true --master-weights"
PARTS = ("parameters", "gradients", "optimizer_state")
CASES = list(itertools.product((1, 2, 3), (False, True)))


@pytest.fixture
def plan(capsys):
    def run(arguments):
        main(["plan", *arguments.split()])
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return run


def small_model():
    """With odd sizes and a frozen layer."""
    print("This must not reach the JSON.")
    model = nn.Sequential(nn.Linear(13, 37), *(nn.Linear(37, 37) for _ in range(4)), nn.Linear(37, 5))
    model[0].requires_grad_(False)
    return model


def tied_model():
    model = small_model()
    model[3].weight = model[2].weight
    return model


def llama_70b():
    width, hidden, keys, vocabulary = 8192, 28672, 1024, 32000
    shapes = [(width, width), (width, keys), (width, keys), (width, width), *[(width, hidden)] * 2, (hidden, width)]

    def block():
        layers = {f"projection{number}": nn.Linear(*shape, bias=False) for number, shape in enumerate(shapes)}
        return nn.ModuleDict({**layers, "norm1": nn.RMSNorm(width), "norm2": nn.RMSNorm(width)})

    return nn.ModuleDict(
        {
            "embedding": nn.Embedding(vocabulary, width),
            "blocks": nn.ModuleList(block() for _ in range(80)),
            "norm": nn.RMSNorm(width),
            "head": nn.Linear(width, vocabulary, bias=False),
        }
    )


def lazy_model():
    return nn.LazyLinear(3)


def decoder():
    return ByteGPT(Shape(width=256, layers=4, tokens=512))


def convolution():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def convolution_with_example():
    model = convolution()
    model.example_input_array = torch.zeros(1, 3, 66, 66)
    return model


def test_the_zero_papers_figures(plan):
    totals = [each["total"] / 1e9 for each in plan(f"{PAPER} --json")["strategies"].values()]
    assert [round(total, 1) for total in totals] == [120, 31.4, 16.6, 1.9]
    text = plan(PAPER)
    for words in ("120.0 GB", "31.4 GB", "16.6 GB", "1.9 GB", "Adam", "Activations are not counted", "whole gradients"):
        assert words in text


@pytest.mark.parametrize(
    ("memory", "fastest"), [("120", "ddp"), ("80GB", "zero1"), ("16GiB", "zero2"), ("16GB", "zero3"), ("1.5gb", None)]
)
def test_fastest_that_fits(plan, memory, fastest):
    assert plan(f"{PAPER} --memory {memory} --json")["fastest_that_fits"] == fastest
    assert (f"is {fastest}. That leaves" if fastest else "No model state fits") in plan(f"{PAPER} --memory {memory}")


@pytest.mark.parametrize(
    ("option", "spellings", "value"),
    [
        ("memory", "80 80G 80g 80GB 80.0gb .08T 80,000M 8E+1G", 80 * 10**9),
        ("memory", "80GiB 80Gi 81920MiB 81920Mi", 80 * 2**30),
        ("parameters", "7B 7e9 7E+9 7.0e+09 7,000,000,000 7_000M", 7 * 10**9),
        ("precision", "bf16 BF16 bf16-mixed", "bf16-mixed"),
    ],
)
def test_spellings(plan, option, spellings, value):
    for spelling in spellings.split():
        assert plan(f"--parameters 1B --{option} {spelling} --json")[option] == value, spelling


def test_every_precision_of_the_trainer(plan):
    from lightning_fabric.plugins.precision import precision

    names = {name: name for name in get_args(precision._PRECISION_INPUT_STR)}
    for spelling, name in (names | precision._PRECISION_INPUT_STR_ALIAS_CONVERSION).items():
        assert plan(f"--parameters 1B --precision {spelling} --json")["precision"] == name


def test_without_a_batch_only_model_state_is_said_to_fit(plan):
    text = plan(f"{PAPER} --memory 24GB")
    assert len(re.findall("state fits", text)) == len(re.findall(r"\bfits\b", text)) > 0


def test_the_best_layouts_line_of_code_runs_and_asks_for_it(plan):
    question = f"{__name__}:decoder --sequence-length 512 --micro-batch 8 --accumulate 2 --devices 2 --memory 200MB"
    answer = plan(f"{question} --json")
    fitting = [name for name, each in answer["layouts"].items() if each["peak"] * 1.1 + 20e6 <= 200e6]
    assert answer["ranking"] == fitting
    assert (answer["fastest_that_fits"], answer["strategies"]["zero1"]["fits"]) == ("zero1 + checkpointing", False)
    names = {"Trainer": dict}
    exec("\n".join(re.findall("^    (.*)", plan(question), re.MULTILINE)), names)
    assert names["trainer"].pop("strategy")._runtime.settings == Settings(1, activation_checkpointing=True)
    assert names["trainer"] == {"accumulate_grad_batches": 2}


def test_nothing_fits_with_an_example_input(plan):
    question = f"{__name__}:convolution_with_example --micro-batch 100 --accelerator cpu --memory 10MB"
    assert plan(f"{question} --json")["layouts"]["zero2"]["activations"] > 2 * 100 * 8 * 62**2 * 4
    assert re.search(r"Nothing fits in 10.0 MB.* MB too much.\nActivations take", plan(question))


def test_split_layers_and_sequences_send_activations(plan):
    def layout(options):
        question = f"{__name__}:decoder --sequence-length 512 --devices 2 {options} --json"
        answer = plan(question)
        return answer["layouts"]["zero2"]["traffic"] - answer["strategies"]["zero2"]["traffic"]

    hidden = 512 * 256 * 4
    split = json.dumps({"blocks.*.mlp.1": "colwise", "blocks.*.mlp.3": "rowwise"}, separators=",:")
    # In each of four blocks and both passes: one all-reduce, or four all-to-alls of half of half the tokens.
    assert layout(f"--tensor-parallel-size 2 --tensor-parallel-plan {split}") == pytest.approx(8 * hidden, rel=0.01)
    assert layout("--context-parallel-size 2") == pytest.approx(8 * hidden, rel=0.01)


@pytest.mark.slow
def test_an_8b_model_does_not_fit_under_zero1(plan):
    pytest.importorskip("transformers")
    answer = plan("--parameters 8B --sequence-length 8k --memory 80GB --precision bf16-mixed --json")
    layouts = answer["layouts"]
    assert answer["parameters"] == pytest.approx(8e9, rel=1e-3)
    assert not layouts["zero1"]["fits"]
    assert layouts["zero3"]["activations"] - layouts["zero3 + chunked loss"]["activations"] > 8192 * 128_256 * 4


def test_qlora_keeps_no_dequantized_weights(plan):
    question = f"{__name__}:decoder --devices 1 --lora-rank 8 --sequence-length 512 --accelerator cpu --json"
    lora, qlora = (plan(question + bits)["layouts"]["zero2"] for bits in ("", " --weight-bits 4"))
    assert qlora["model_state"] < lora["model_state"] / 3
    assert qlora["activations"] == pytest.approx(lora["activations"], rel=0.05)


def test_accumulation_multiplies_traffic(plan):
    traffic = [each["traffic"] for each in plan(f"{PAPER} --accumulate 8 --json")["strategies"].values()]
    assert [sent / traffic[0] for sent in traffic] == pytest.approx([1, 1, 4.5, 12])


def test_mixed_precision_keeps_float32_weights(plan):
    answer = plan("--parameters 1e9 --precision bf16-mixed --master-weights --json")
    assert answer["strategies"]["ddp"]["total"] == 16 * 10**9
    assert "changes nothing" in answer["notes"][-1]


def mixture():
    return nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 16), MoE(16, 64, num_experts=4))


TENSOR_PLAN = {"0": "colwise", "1": "rowwise"}


def test_context_parallelism_leaves_the_model_state_as_it_is(plan):
    split = plan("--parameters 1B --context-parallel-size 4 --json")
    assert split["strategies"] == plan("--parameters 1B --json")["strategies"]
    assert any("1/4 of the blocks' activations" in note and "2 batches" in note for note in split["notes"])


@pytest.mark.parametrize(("tensor_size", "expert_size"), [(1, 4), (2, 1), (2, 2)])
def test_split_models_are_planned_as_they_are_laid_out(plan, tensor_size, expert_size):
    options = f"--tensor-parallel-size {tensor_size} --tensor-parallel-plan {json.dumps(TENSOR_PLAN, separators=',:')}"
    rows = plan(f"{__name__}:mixture --devices 4 {options} --json")["strategies"]
    topology = Topology(tensor_size, expert_size)
    with mock_backend(world_size=4, rank=0):
        model = parallelize(mixture(), topology, tensor_parallel_plan=TENSOR_PLAN if tensor_size > 1 else None)
        shard(model, torch.optim.Adam(model.parameters()), stage=2)
        real = memory_of(engines[model], accumulation=1)
    planned = rows["moe_ep, stage 2" if expert_size > 1 else "zero2"]
    assert planned["parameters"] == sum(parameter.nbytes for parameter in model.parameters())
    assert (planned["total"], planned["traffic"]) == (real.sharded.total, real.sharded.traffic)
    assert rows["ddp"]["total"] == real.ddp.total == 4 * sum(parameter.nbytes for parameter in mixture().parameters())


def test_an_8_bit_optimizer_is_planned_for_split_models(plan):
    options = f"--tensor-parallel-size 2 --tensor-parallel-plan {json.dumps(TENSOR_PLAN, separators=',:')}"
    rows = plan(f"{__name__}:mixture --devices 4 {options} --optimizer-bits 8 --json")["strategies"]
    assert 0 < rows["moe_ep, stage 2"]["optimizer_state"] < rows["ddp"]["optimizer_state"]


def test_slow_network_options(plan):
    exact = plan("--parameters 1B --devices 16 --shard-size 8 --json")["strategies"]["zero2"]
    assert (exact["optimizer_state"], exact["link_traffic"]) == (8e9 / 8, 4e9 / 8)
    assert "to other hosts" in plan("--parameters 1B --devices 16 --shard-size 8")
    rows = plan("--parameters 1B --compression int8 --bagua --json")["strategies"]
    for name in ("zero2", "bagua, bytegrad", "bagua, qadam"):
        assert rows[name]["traffic"] / rows["ddp"]["traffic"] == pytest.approx(0.254, abs=0.002)
    assert "zero3" not in rows


def test_a_hugging_face_folder(plan, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(architectures=["GPT2LMHeadModel"], dtype="bfloat16")
    config.save_pretrained(tmp_path)
    answer = plan(f"{tmp_path} --json")
    assert answer["parameters"] == 124_439_808
    assert answer["strategies"]["ddp"]["parameters"] == 4 * answer["parameters"]


def test_an_unknown_architecture_gets_one_line(capsys, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text('{"model_type": "novel", "architectures": ["NovelModel"]}')
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["plan", str(tmp_path)])
    (line,) = capsys.readouterr().err.splitlines()
    assert "no architecture 'novel'" in line
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "architectures": ["NovelModel"]}')
    main(["plan", str(tmp_path)])
    (line,) = capsys.readouterr().err.splitlines()
    assert "no class 'NovelModel', so this counts the base model" in line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "is required"),
        ("a:b --parameters 1B", "not allowed with"),
        ("--parameters 1B --tensor-parallel-size 2", "name one"),
        ("--parameters 1B --context-parallel-size 3", "These would: 1, 2, 4, 8"),
        ("--parameters 1B --shard-size 3", "These would: 1, 2, 4, 8"),
        ("a:b --tensor-parallel-plan [", "expected JSON"),
        (f"{__name__}:mixture --expert-parallel-size 3", "These would: 1, 2, 4"),
        ("7.5B", "write --parameters 7.5B"),
        *((f"--parameters {count}", "expected a count") for count in ("0", "7.5", "7X", "nan", "1e30", "7,5B", "1e-3")),
        *((f"--parameters 1B --memory {size}", "needs a unit") for size in ("81920", "80e9")),
        ("--parameters 1B --memory lots", "expected a size"),
        *((f"--parameters 1B --sequence-length {n}", "a number of tokens") for n in ("0", "1.5", "long", "1e9")),
        ("--parameters 1B --sequence-length 8", "pip install transformers"),
        ("--parameters 1B --micro-batch 0", "1 or more"),
        (f"{__name__}:decoder --micro-batch 2", "needs --sequence-length"),
        (f"{__name__}:convolution --micro-batch 2", "Give it an `example_input_array`"),
        (f"{__name__}:llama_70b --sequence-length 8", "cannot trace a step: NotImplementedError"),
        ("--parameters 1B --devices 0", "1 or more"),
        ("--parameters 1B --devices 1000000000", "at most"),
        ("--parameters 1B --precision 8", "invalid choice"),
        ("no_such_module:build", "No module named"),
        ("torch.nn:Nothing", "no attribute"),
        ("torch.nn:Linear", "in_features"),
        ("math:pi", "function or class"),
        ("builtins:dict", "returned a dict"),
        ("torch.nn:ReLU", "no parameters"),
        (f"{__name__}:lazy_model", "lazy"),
        ("some/model", "pip install transformers"),
    ],
)
def test_bad_input_gets_one_line(plan, capsys, monkeypatch, arguments, words):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match=r"^2$"):
        plan(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def allocated(tensors):
    storages = [tensor.untyped_storage() for tensor in tensors if tensor is not None]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def train_and_weigh(build, stage, masters):
    dtype = torch.bfloat16 if masters else torch.float32
    model = build().to(dtype)
    model, optimizer = shard(model, torch.optim.Adam(model.parameters()), stage, master_weights=masters)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(2, 13, dtype=dtype)).sum().backward()
        optimizer.step()
    engine, state = engines[model], dict.items(optimizer.state)
    weights = [p if (chunk := engine.parameters.local_shard(p)) is None else chunk for p in model.parameters()]
    gradients = [p.grad.shard.average if isinstance(p.grad, ShardedGrad) else p.grad for p in model.parameters()]
    moments = [entry[name] for _, entry in state for name in ("exp_avg", "exp_avg_sq")]
    master_pieces = [piece for piece, _ in state if masters]
    held = [allocated(weights), allocated(gradients), allocated(moments + master_pieces)]
    return held, [getattr(memory_of(engine, 1).sharded, part) for part in PARTS]


def weigh_every_case(build):
    return [train_and_weigh(build, *case) for case in CASES]


@pytest.mark.parametrize("build", [small_model, tied_model])
def test_plan_gives_the_bytes_really_allocated(plan, build):
    ranks = on_ranks(weigh_every_case, 3, args=[build])
    for (stage, masters), results in zip(CASES, zip(*ranks, strict=True), strict=True):
        options = "--precision bf16-true --master-weights" if masters else ""
        planned = plan(f"{__name__}:{build.__name__} --devices 3 {options} --json")["strategies"][f"zero{stage}"]
        largest = max((held for held, _ in results), key=sum)
        assert [planned[part] for part in PARTS] == largest, (stage, masters)
        assert all(reported == largest for _, reported in results), (stage, masters)


def test_offload_is_the_last_resort(plan):
    def answer(memory):
        return plan(f"--parameters 7B --devices 1 --offload --memory {memory} --json")

    assert [answer(memory)["fastest_that_fits"] for memory in (120, 30, 24)] == [
        "ddp",
        "zero2_offload",
        "zero3_offload",
    ]
    rows = answer(24)["strategies"]
    assert [(rows[name]["offloaded"], rows[name]["on_device"]) for name in ("zero2_offload", "zero3_offload")] == [
        (12 * 7 * 10**9, 4 * 7 * 10**9),
        (16 * 7 * 10**9, 0),
    ]


def two_layers():
    return nn.Sequential(nn.Linear(512, 1024, bias=False), nn.Linear(1024, 512, bias=False))


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_sizes_are_those_of_bitsandbytes_and_peft(plan, bits):
    bitsandbytes, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")
    model = peft.get_peft_model(two_layers(), peft.LoraConfig(r=8, target_modules=["0", "1"]))
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    held = sum(parameter.nbytes for parameter in adapters)
    for layer in two_layers():
        if bits == 4:
            codes, state = bitsandbytes.functional.quantize_4bit(layer.weight.data)
            held += codes.nbytes + state.absmax.nbytes
        else:
            held += sum(
                each.nbytes for each in bitsandbytes.functional.int8_vectorwise_quant(layer.weight.data.half())[:2]
            )
    optimizer = bitsandbytes.optim.AdamW8bit(adapters)
    model(torch.ones(512)).sum().backward()
    optimizer.step()
    state = [
        value for entry in optimizer.state.values() for key, value in entry.items() if key[:5] in ("state", "absma")
    ]
    answer = plan(f"{__name__}:two_layers --devices 1 --lora-rank 8 --weight-bits {bits} --optimizer-bits 8 --json")
    assert answer["trainable_parameters"] == sum(map(torch.numel, adapters))
    assert answer["strategies"]["ddp"]["parameters"] == held
    assert answer["strategies"]["ddp"]["optimizer_state"] == sum(each.nbytes for each in state)


def test_70b_on_1024_ranks(plan):
    answer = plan(f"{__name__}:llama_70b --devices 1024 --precision bf16-true --json")
    assert answer["parameters"] == 68_976_648_192
    assert answer["gathered_bytes"] == pytest.approx(2 * 2 * 855_654_400, rel=1e-4)
    with torch.device("meta"):
        model = llama_70b().bfloat16()
    with mock_backend(world_size=1024), pytest.warns(UserWarning, match="master_weights"):  # noqa: PT031
        model, _ = shard(model, torch.optim.Adam(model.parameters()), stage=3)
        total = memory_of(engines[model], 1).sharded.total
    assert total == answer["strategies"]["zero3"]["total"] == pytest.approx(8 * answer["parameters"] / 1024, rel=1e-3)


class Nano(nn.Module):
    """As nanoGPT, it computes all logits only for targets. It also reads a schedule, and has an unregistered table."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(500, 8), nn.Linear(8, 500)
        self.rate = torch.linspace(0, 0.1, 2)[1].item()
        self.table = torch.arange(8.0)

    def forward(self, tokens, targets=None):
        hidden = self.embedding(tokens) * self.table.to(tokens.device)
        if targets is None:
            return self.head(hidden[:, -1])
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())


def without_forward():
    return nn.ModuleDict({"model": Nano()})


def with_a_short_example():
    model = Nano()
    model.example_input_array = (torch.zeros(1, 4, dtype=torch.int64),) * 2
    return model


@pytest.mark.parametrize("build", ["Nano", "without_forward", "with_a_short_example"])
def test_the_logits_of_every_token_count(plan, build):
    answer = plan(f"{__name__}:{build} --sequence-length 256 --micro-batch 2 --accelerator cpu --json")
    assert answer["layouts"]["zero2"]["activations"] > 2 * (2 * 256 * 500 * 4)


def bart_classifier():
    transformers = pytest.importorskip("transformers")
    config = transformers.BartConfig(vocab_size=50, d_model=16, encoder_layers=1, decoder_layers=1)
    return nn.ModuleDict({"model": transformers.BartForSequenceClassification(config)})


@pytest.mark.slow
def test_a_wrapped_classifier_gets_its_end_token(plan):
    assert plan(f"{__name__}:bart_classifier --sequence-length 8 --accelerator cpu --json")["layouts"]
