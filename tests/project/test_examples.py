"""Each script in examples/ runs from another folder, and shows what it says that it shows."""

import ast
import math
import random
import re
import shutil

import pytest
import torch
from ranks import run_script
from support import ROOT, missing, write_lines
from transformers import AutoTokenizer

import mlm_collator
from mlm_collator.corpus.builtin import paragraphs

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
PUBLIC = {*mlm_collator.__all__, "pretrain", "paragraphs"}


@pytest.fixture
def example(tmp_path):
    """Runs one on a small file, and returns what it printed."""
    try:
        AutoTokenizer.from_pretrained("google/bert_uncased_L-2_H-128_A-2")
    except OSError:
        missing("needs to download google/bert_uncased_L-2_H-128_A-2")
    write_lines(tmp_path / "text.txt", [x for x in paragraphs() if len(x) < 130][:1500])

    def run_example(name, ranks=1):
        return run_script(
            ROOT / "examples" / f"{name}.py", "text.txt", folder=tmp_path, ranks=ranks
        )

    return run_example


def numbers(pattern, text):
    return [float(each) for each in re.findall(r"\d+\.?\d*", " ".join(re.findall(pattern, text)))]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_short_and_uses_public_names(path):
    source = path.read_text(encoding="utf-8")
    imports = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)]
    ours = {alias.name for node in imports if "mlm_collator" in node.module for alias in node.names}
    assert ours <= PUBLIC
    assert len(source.splitlines()) < 80


@pytest.mark.slow
def test_a_stock_trainer_learns_and_gives_the_same_figure_twice(example):
    before, after, again = numbers(r"Held-out loss: (.*)", example("stock_trainer"))
    assert before > after == again


@pytest.mark.slow
def test_a_plain_loop_learns_with_exact_counts(example):
    printed = example("plain_loop")
    assert "Exact counts: 6 to 6 targets" in printed
    assert "labml's draws: 6 to 6" not in printed
    first, *_, last = numbers(r"loss (.*)", printed)
    assert last < first / 2
    original, masked, predicted = map(ast.literal_eval, re.findall(r": (['\"].*)", printed))
    assert len(original) == len(masked) == len(predicted) == 40
    assert masked.count("•") > predicted.count("•") == 0
    assert numbers(r"restores (\d+)%", printed)[0] > 35  # always guessing a space gets about 15


@pytest.mark.slow
def test_two_ranks_resume_to_the_same_weights(example, tmp_path):
    last = tmp_path / "loop" / "100"

    example("accelerate_loop", ranks=2)
    assert (last / "random_states_1.pkl").exists()
    unbroken = torch.load(last / "pytorch_model.bin")
    shutil.rmtree(last)

    assert "Resuming after step 75" in example("accelerate_loop", ranks=2)
    torch.testing.assert_close(torch.load(last / "pytorch_model.bin"), unbroken, rtol=0, atol=0)


@pytest.mark.slow
def test_berts_own_pretraining_teaches_both_heads(example, tmp_path):
    # Each document keeps to one of eight topics, so both tasks can be learned in seconds.
    draw = random.Random(0)
    topics = [[topic + ending for ending in ("an", "el", "or")] for topic in "bdfgklmn"]
    documents = [
        " ".join(" ".join(draw.choices(words, k=8)) + "." for _ in range(5))
        for words in draw.choices(topics, k=1500)
    ]
    write_lines(tmp_path / "text.txt", documents)

    tokens, pairs = numbers(r"([\d.]+)%", example("next_sentence"))
    assert tokens > 30  # always guessing the full stop gets 11
    assert pairs > 70  # chance is 50, give or take 3
    assert "BertForPreTraining" in (tmp_path / "bert-with-pairs" / "config.json").read_text()


@pytest.mark.slow
def test_electra_resumes_to_the_same_two_losses(example):
    whole, resumed = re.findall(r"From .*: (generator .*)", example("electra"))
    assert whole == resumed
    generator, discriminator = numbers(r".+", whole)
    assert generator < math.log(2048)
    assert discriminator < math.log(2)


@pytest.mark.slow
def test_words_and_sentences_get_their_neighbours(example):
    similarities = numbers(r"\n    (-?\d\.\d\d)  ", example("embeddings"))
    assert len(similarities) == 4 * 3 + 3 * 2
    assert all(0 < each <= 1 for each in similarities)
