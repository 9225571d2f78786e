"""No held-out text is trained on, and the held-out text is a fair sample of the corpus."""

import csv
import os
import random
import shutil
from collections import Counter
from itertools import pairwise
from pathlib import Path

import datasets
import pytest
from jobs import TINY, arguments, saved, train, workplace  # noqa: F401
from support import corpus_file, write_lines

from mlm_collator.pretrain.arguments import parse
from mlm_collator.pretrain.setup.build import set_up
from mlm_collator.pretrain.setup.data import Data
from mlm_collator.pretrain.setup.tokenizer import train as train_tokenizer
from mlm_collator.pretrain.setup.tokenizer import wrap

LINES = [f"the kettle in room r{number} is broken" for number in range(400)]
ROOMS = wrap(train_tokenizer(LINES, "word", 1000), 128)
STREAM_OR_NOT = pytest.mark.parametrize("stream", ["", "--streaming"])
RESUME = "--resume_from_checkpoint"


def rooms(rows):
    """The number of each line that the rows hold."""
    words = (word for row in rows for word in ROOMS.convert_ids_to_tokens(row["input_ids"]))
    return [int(word[1:]) for word in words if word[0] == "r" and word[1:].isdigit()]


def sides(flags):
    ROOMS.save_pretrained("rooms")
    job = parse(arguments(f"--tokenizer_name=rooms {TINY} {flags}"))
    corpus = set_up(job, None).corpus
    return rooms(corpus.train), rooms(corpus.validation or ())


@STREAM_OR_NOT
@pytest.mark.parametrize(
    "sources", ["data", "data/*.txt", "data/train.txt link.txt", "data/train.txt copies.jsonl"]
)
def test_validation_text_is_left_out_of_training_by_whatever_way_it_comes(sources, stream):
    Path("data").mkdir()
    write_lines(Path("data/train.txt"), LINES[:350])
    write_lines(Path("data/valid.txt"), LINES[350:])
    write_lines(Path("copies.jsonl"), [f'{{"text": "  {line}"}}' for line in LINES[390:]])
    os.symlink("data/valid.txt", "link.txt")
    flags = f"--train_file {sources} --validation_file data/valid.txt {stream}"
    trained, evaluated = map(sorted, sides(flags))
    assert (trained, evaluated) == (list(range(350)), list(range(350, 400)))


def test_a_saved_datasets_validation_split_is_left_out_too_and_the_run_says_so():
    rows = datasets.Dataset.from_dict(dict(ROOMS(LINES)))
    datasets.DatasetDict(train=rows, validation=rows.select(range(20))).save_to_disk("saved")
    with pytest.warns(UserWarning, match=r"Leaving 20 row\(s\) out of training"):
        assert sides("--train_file saved") == (list(range(20, 400)), list(range(20)))


@pytest.mark.parametrize(
    "flags",
    [
        "a.txt b.txt",
        "a.txt b.txt --line_by_line",
        "a.txt b.txt --packing",
        "a.txt b.txt --streaming",
        "tokenized",
        "tokenized --streaming",
    ],
)
def test_a_text_and_its_copies_fall_on_one_side(flags):
    lines = random.Random(0).sample(LINES * 3, 1200)
    write_lines(Path("a.txt"), lines[:700])
    write_lines(Path("b.txt"), lines[700:])
    datasets.Dataset.from_dict(dict(ROOMS(lines))).save_to_disk("tokenized")
    trained, held_out = sides(f"--train_file {flags}")
    assert not set(trained) & set(held_out)
    assert Counter(trained + held_out) == dict.fromkeys(range(400), 3)
    assert len(held_out) == pytest.approx(60, abs=30 if "streaming" in flags else 0)


@STREAM_OR_NOT
@pytest.mark.parametrize("as_one_line", [False, True])
def test_a_new_tokenizer_learns_the_training_words_and_no_other(stream, as_one_line):
    words = [f"r{number}" for number in range(400)]
    lines = [" ".join(word for word in words for _ in range(1000))] if as_one_line else LINES
    write_lines(Path("text.txt"), lines)
    flags = f"--train_file text.txt --max_seq_length=512 {stream}"
    trained, held_out = map(set, sides(flags))
    job = parse(arguments(f"{flags} {TINY} --tokenizer_type=word"))
    vocabulary = set_up(job, None).collator.tokenizer.get_vocab()
    assert len(held_out - trained) > 5
    assert {number for number, word in enumerate(words) if word in vocabulary} == trained


def test_held_out_text_comes_in_stretches_from_all_over_and_so_does_a_sample_of_it():
    write_lines(Path("text.txt"), LINES)
    _, held_out = sides("--train_file text.txt")
    assert len(held_out) == 20
    assert sum(after == before + 1 for before, after in pairwise(held_out)) == 15
    _, sample = sides("--train_file text.txt --line_by_line --max_eval_samples=5")
    assert [number // 80 for number in sample] == [0, 1, 2, 3, 4]


def test_a_file_that_is_sorted_by_label_is_sampled_fairly():
    path = corpus_file("banking_train.csv")
    holds_out = Data.load(parse(arguments(f"--train_file {path}"))).split.holds_out
    with path.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    held_out = Counter(row["label"] for row in rows if holds_out(row["text"]))
    sizes = Counter(row["label"] for row in rows)
    assert held_out.total() == pytest.approx(500, abs=5)
    assert len(held_out) > 60
    assert max(held_out[label] / size for label, size in sizes.items()) < 0.25


def test_a_text_that_fills_much_of_the_corpus_is_trained_on():
    write_lines(Path("text.txt"), LINES)
    _, (frequent, *_) = sides("--train_file text.txt")
    write_lines(Path("text.txt"), LINES + [LINES[frequent]] * 100)
    trained, held_out = sides("--train_file text.txt")
    assert (trained.count(frequent), len(held_out)) == (101, 20)


def test_sources_of_one_text_each_give_their_share_together():
    paths = [write_lines(Path(f"{n}.txt"), [line]).name for n, line in enumerate(LINES[:40])]
    assert list(map(len, sides(f"--train_file {' '.join(paths)}"))) == [38, 2]


@STREAM_OR_NOT
def test_too_few_distinct_texts_are_all_trained_on_and_get_no_score(stream, capsys):
    write_lines(Path("text.txt"), LINES[:8] * 30)
    assert Counter(sides(f"--train_file text.txt {stream}")[0]) == dict.fromkeys(range(8), 30)
    assert "eval_loss" not in train(f"--train_file text.txt {TINY} {stream}")
    assert "has no held-out score" in capsys.readouterr().out


def test_a_score_that_is_asked_for_on_the_training_file_is_not_called_held_out():
    with pytest.warns(UserWarning, match="no held-out score"):
        train(f"--train_file text.txt --validation_file text.txt {TINY}")
    assert "held-out" not in Path("out/README.md").read_text()


@pytest.mark.parametrize(
    ("first", "changes"),
    [
        ("", ["--validation_file a.txt", "--streaming", "--sample_by=paragraph"]),
        ("--validation_file a.txt", ["", "--validation_file b.txt"]),
        ("--streaming", ["--streaming --validation_file a.txt", ""]),
    ],
)
def test_a_resume_with_other_held_out_text_is_refused(first, changes):
    for name, lines in {"text": LINES, "a": LINES[:20], "b": LINES[20:40]}.items():
        write_lines(Path(f"{name}.txt"), lines)
    job = f"--train_file text.txt {TINY}"
    train(f"{job} {first}")
    for flags in changes:
        with pytest.raises(SystemExit, match="held-out text differs"):
            train(f"{job} {flags} {RESUME} out/checkpoint-3", "resumed")


@STREAM_OR_NOT
def test_a_resume_keeps_its_held_out_texts_if_the_corpus_or_the_percentage_changes(stream):
    ROOMS.save_pretrained("rooms")
    job = f"--train_file text.txt --tokenizer_name=rooms {TINY} --line_by_line {stream} {RESUME}"
    write_lines(Path("text.txt"), LINES)
    first = train(f"{job} auto")
    shutil.copytree("out/checkpoint-3", "resumed/checkpoint-3")
    write_lines(Path("text.txt"), LINES[137:] + LINES[:137])
    with pytest.warns(UserWarning, match="--validation_split_percentage.*checkpoint's stays"):
        resumed = train(f"{job} --validation_split_percentage=30", "resumed")
    assert resumed["eval_loss"] == pytest.approx(first["eval_loss"])
    assert saved("mlm_run", "resumed")["held_out"] == saved("mlm_run")["held_out"]
