"""The example and the benchmark, on tiny models."""

import csv
import importlib
import random
import re
import runpy
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_zero.testing import spawn
from tests.parallel.tensor.models import build

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
WORDS = {"fruit": ["apple", "pear", "plum"], "tool": ["saw", "drill", "file"]}


def prepare(folder):
    from transformers import BertTokenizer

    vocabulary = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *WORDS["fruit"], *WORDS["tool"]]
    BertTokenizer(vocab={word: index for index, word in enumerate(vocabulary)}).save_pretrained(folder / "tiny")
    build("bert").save_pretrained(folder / "tiny")
    choose = random.Random(0)
    rows = [(" ".join(choose.choices(WORDS[label], k=choose.randint(2, 5))), label) for label in [*WORDS] * 40]
    with (folder / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])


def example(folder):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    if dist.get_rank() == 0:
        prepare(folder)
    dist.barrier()
    main = runpy.run_path(ROOT / "examples" / "classify_bert.py")["main"]
    command = ["", folder / "data.csv", "--model", folder / "tiny", "--output", folder / "out", "--epochs", 3]
    with (
        mock.patch.object(sys, "argv", list(map(str, command))),
        mock.patch.dict(main.__globals__, LEARNING_RATE=1e-2),  # it is not pretrained
        redirect_stdout(StringIO()) as output,
    ):
        main()
    if dist.get_rank() == 0:
        assert re.search("Accuracy 1.000 and F1 1.000 after 24 steps", output.getvalue()), output.getvalue()[-300:]
        model = AutoModelForSequenceClassification.from_pretrained(folder / "out")
        tokens = AutoTokenizer.from_pretrained(folder / "out")(["plum pear", "saw saw"], return_tensors="pt")
        assert [model.config.id2label[int(i)] for i in model(**tokens).logits.argmax(1)] == ["fruit", "tool"]


def benchmark():
    sys.path.insert(0, str(ROOT / "benchmarks"))
    program = importlib.import_module("tensor_parallel")
    arguments = program.parse_arguments(["--model", "small", "--steps", "1", "--tokens", "8"])
    theirs, ours = (program.train(arguments, name, print)[1] for name in ("dtensor", "ours"))
    assert ours == pytest.approx(theirs, abs=1e-5)


def both(folder):
    with mock.patch.object(torch.cuda, "device_count", return_value=0):
        example(folder)
        if torch.__version__ >= "2.11":  # an older DTensor refuses the plan
            benchmark()


def test_the_example_learns_and_the_benchmarks_contenders_agree(tmp_path):
    spawn(both, 2, args=(tmp_path,), timeout=300)
