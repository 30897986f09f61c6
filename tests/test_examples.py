import importlib
import io
import re
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    GPT2Config,
    GPT2LMHeadModel,
    GPT2Tokenizer,
)

from tests.ranks import on_ranks

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def tiny_gpt2(tmp_path):
    folder = tmp_path / "tiny"
    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    config = GPT2Config(vocab_size=len(vocabulary), n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def finetune(folder, *arguments):
    """Return the perplexity before and after the run, and its last step."""
    command = [sys.executable, EXAMPLES / "finetune_gpt2.py", "text.txt", *arguments]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    return map(float, re.search(r"Perplexity went from (\S+) to (\S+) at step (\d+)", run.stdout).groups())


def test_finetuning_stops_resumes_on_fewer_ranks_and_saves_a_pretrained_model(tmp_path, tiny_gpt2):
    # 35 blocks: 32 to train on, and 3 to validate, which two ranks cannot share evenly.
    (tmp_path / "text.txt").write_bytes(topics["specialnames"].encode("ascii", "ignore")[: 35 * 128 + 1])

    start, stopped, first_steps = finetune(tmp_path, "--model", tiny_gpt2, "--devices", "2")
    resumed, end, all_steps = finetune(tmp_path, "--model", tiny_gpt2, "--devices", "1", "--epochs", "2")

    assert start > stopped > end
    assert resumed == pytest.approx(stopped, abs=0.02)
    assert (first_steps, all_steps) == (8, 8 + 16)
    checkpoint = torch.load(tmp_path / "finetuned" / "last.ckpt")
    assert {state["step"].item() for state in checkpoint["optimizer_states"][0]["state"].values()} == {all_steps}
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "finetuned" / "model")
    torch.testing.assert_close(saved.state_dict(prefix="model."), checkpoint["state_dict"], rtol=0, atol=0)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "finetuned" / "model").encode("abc")) == 3


@pytest.mark.parametrize("method", ["full", "qlora"])
def test_the_large_example_saves_what_it_has_trained(tmp_path, tiny_gpt2, method, disk, monkeypatch):
    pytest.importorskip("peft" if method == "full" else "bitsandbytes")
    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("finetune_large")
    text = tmp_path / "text.txt"
    text.write_bytes(topics["specialnames"].encode("ascii", "ignore")[: 20 * 32])
    options = ["--offload-optimizer", disk, "--offload-parameters", "--activation-checkpointing", "--chunked-loss"]
    options += ["--context-parallel-size", 2] * (method == "qlora")
    arguments = [
        text,
        "--model",
        tiny_gpt2,
        "--method",
        method,
        "--tokens",
        32,
        "--steps",
        3,
        "--output",
        tmp_path / "out",
    ]

    def run():
        with mock.patch("sys.argv", ["", *map(str, arguments + options)]), redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(EXAMPLES / "finetune_large.py"), run_name="__main__")
        return output.getvalue()

    before, after = map(float, re.search(r"went from (\S+) to (\S+)\.\n", on_ranks(run)[0]).groups())
    assert after < before
    if method == "full":
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    else:
        quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        model = AutoModelForCausalLM.from_pretrained(tiny_gpt2, quantization_config=quantization, device_map="cpu")
        model.load_adapter(tmp_path / "out")
    _, blocks = example.read_blocks(text, AutoTokenizer.from_pretrained(tmp_path / "out"), 32)
    assert model(blocks, labels=blocks).loss.item() == pytest.approx(after, abs=1e-4)


def test_the_fabric_example_resumes_to_the_losses_of_ddp(tmp_path):
    (tmp_path / "text.txt").write_text(topics["specialnames"], encoding="utf-8")

    def run(strategy, steps, name):
        arguments = [tmp_path / "text.txt", "--strategy", strategy, "--steps", steps, "--checkpoint", tmp_path / name]
        with mock.patch("sys.argv", ["", *map(str, arguments)]), redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(EXAMPLES / "train_fabric.py"), run_name="__main__")
        return [float(loss) for loss in re.findall(r"loss (\S+)", output.getvalue())]

    ours, expected = on_ranks(lambda: (run("zero3", 5, "ours") + run("zero2", 10, "ours"), run("ddp", 10, "ddp")))[0]
    assert ours == pytest.approx(expected, abs=1e-3)
    assert expected[1] < expected[0]
