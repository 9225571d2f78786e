"""The README's script and the examples, which choose the GPU by themselves.

A folder with the published model's name takes its place, so that they need no network.
"""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from support import HUB_NAMES, ROOT, tiny_model, toy_text, write_lines
from transformers import BertTokenizerFast, Trainer

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # which from_pretrained would download
    sentences = toy_text(1200)
    write_lines(Path("text.txt"), map(" ".join, zip(sentences[::2], sentences[1::2], strict=True)))
    words = sorted(set(re.findall(r"\w+|\.", " ".join(sentences))))
    folder = Path(HUB_NAMES["tiny-bert"])
    folder.mkdir(parents=True)
    write_lines(folder / "vocab.txt", ["[PAD]", "[MASK]", "[CLS]", "[SEP]", "[UNK]", *words])
    BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    tiny_model(hidden_size=64, num_hidden_layers=1).save_pretrained(folder)


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs one, and returns its variables and the numbers in the last line that it printed."""

    def run_example(name):
        monkeypatch.setattr(sys, "argv", [name, "text.txt"])
        variables = runpy.run_path(ROOT / "examples" / f"{name}.py", run_name="__main__")
        last_line = capsys.readouterr().out.splitlines()[-1]
        return variables, [*map(float, re.findall(r"\d+\.\d+", last_line))]

    return run_example


def is_on_the_gpu(model):
    return next(model.parameters()).is_cuda


def test_the_readmes_script(monkeypatch):
    losses, train = [], Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda self: losses.append(train(self).training_loss))
    script = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]
    exec(script, variables := {})
    assert is_on_the_gpu(variables["model"])
    assert 0 < losses[0] < torch.tensor(100).log()


@pytest.mark.thorough
def test_a_stock_trainer(example):
    variables, (before, after, again) = example("stock_trainer")
    assert is_on_the_gpu(variables["trainer"].model)
    assert before - 1 > after == again


@pytest.mark.thorough
def test_a_loop_with_accelerate(example):
    _, (loss,) = example("accelerate_loop")
    assert loss < 3.5
    assert next(iter(torch.load("loop/100/pytorch_model.bin").values())).is_cuda


@pytest.mark.thorough
def test_berts_own_pretraining(example):
    variables, (accuracy, _) = example("next_sentence")
    assert is_on_the_gpu(variables["model"])
    assert accuracy > 20


@pytest.mark.thorough
def test_electra(example):
    variables, (generator, discriminator) = example("electra")
    assert is_on_the_gpu(variables["trainer"].model)
    assert (generator < 3.5, discriminator < 0.5) == (True, True)


@pytest.mark.thorough
@pytest.mark.skipif(os.environ.get("POSE") == "T4", reason="a CPU takes minutes in float16")
def test_embeddings(example):
    _, (similarity,) = example("embeddings")
    assert 0.5 < similarity <= 1
