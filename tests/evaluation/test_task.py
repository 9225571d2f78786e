"""`evaluate_task`: its files, its heads, its intervals, and what may not influence it."""

import csv
import json
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pytest
import scipy.stats
import torch
from support import (
    HUB_NAMES,
    corpus_lines,
    load_tokenizer,
    tiny_model,
    toy_text,
    toy_tokenizer,
    weights,
    write_lines,
)
from transformers import AutoConfig, AutoModel, T5Config, T5ForConditionalGeneration

from mlm_collator import evaluate_task, stats
from mlm_collator.corpus.reading import Reading
from mlm_collator.evaluation import fine_tune, task
from mlm_collator.evaluation.task import Task
from mlm_collator.evaluation.task_report import TaskDifference, TaskScore

TEXTS = list(dict.fromkeys(toy_text(600)))
ROWS = [{"text": text, "label": "fox" if "fox" in text else "none"} for text in TEXTS]
TAGGED = [{"tokens": text.split(), "tags": [word[-1] for word in text.split()]} for text in TEXTS]
quickly = partial(evaluate_task, steps=40, learning_rates=[1e-2], seeds=2, progress=False)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def jsonl(rows, name="train.jsonl"):
    return write_lines(Path(name), map(json.dumps, rows))


def pair(family="bert", **settings):
    return tiny_model(family, **settings), toy_tokenizer()


def read(*files, **options):
    return Task.read(*[*files, None][:2], Reading(), **options)


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "t5"])
@pytest.mark.parametrize("rows", [ROWS, TAGGED], ids=["labels", "tags"])
@pytest.mark.slow
def test_any_encoder_learns_an_easy_task_and_is_not_changed(family, rows):
    sizes = {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
        "dropout_rate": 0.0,
    }
    torch.manual_seed(0)
    model = (
        T5ForConditionalGeneration(T5Config(vocab_size=100, **sizes))
        if family == "t5"
        else tiny_model(family)
    )
    before, generator = weights(model), torch.get_rng_state()
    report = quickly({"model": (model, toy_tokenizer())}, jsonl(rows), steps=60)
    assert report["model"].accuracy.value > 0.95
    assert weights(model).equal(before)
    assert torch.get_rng_state().equal(generator)


def test_a_folder_gives_what_its_model_does_and_a_worse_model_loses():
    blind = pair()
    blind[0].get_input_embeddings().weight.data.fill_(1e9)  # no step can tell its tokens apart
    for part in pair():
        part.save_pretrained("saved")
    report = quickly({"pair": pair(), "folder": "saved", "blind": blind}, jsonl(TAGGED), seeds=3)
    assert report["folder"].accuracy == report["pair"].accuracy
    assert [each.winner for each in report.differences.values()] == [None, "pair"]
    assert "no clear difference between pair and folder" in report.verdict
    assert "blind is worse than pair" in str(report)


def test_a_sentence_longer_than_the_model_has_every_word_tagged():
    model, tokenizer = pair(max_position_embeddings=8)
    words = " ".join(TEXTS[:3]).split()
    rows = fine_tune.encode([words], [range(len(words))], model.bert, tokenizer)
    assert max(len(row.ids) for row in rows) == 8
    assert [label for row in rows for label in row.labels] == list(range(len(words)))
    firsts = [row.ids[start] for row in rows for start in row.starts]
    assert firsts == [tokenizer(word)["input_ids"][1] for word in words]


def test_each_format_gives_the_same_task():
    with open("a.CSV", "w", encoding="utf-8-sig", newline="") as file:
        cells = [[row["label"], row["text"]] for row in ROWS]
        csv.writer(file, delimiter=";").writerows(
            [["Animals"], [], ["Label", "TEXT"], *cells, ["", ""]]
        )
    datasets.Dataset.from_list(ROWS).to_parquet("a.parquet")
    datasets.Dataset.from_list(ROWS).save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda _: {"label": "cached"})  # which leaves a file there
    renamed = jsonl([{"text": row["text"], "animal": row["label"]} for row in ROWS], "b.jsonl")
    expected = read(jsonl(ROWS))
    assert read("a.CSV") == read("a.parquet") == read("saved") == expected
    assert read(renamed, label_column="animal") == expected
    lines = ["".join(map("{} {}\n".format, *row.values())) for row in TAGGED]
    assert read(write_lines(Path("a.conll"), lines)) == read(jsonl(TAGGED))


def test_the_held_out_part_is_stratified_and_shares_no_text_with_training():
    made = read(jsonl(sorted(ROWS * 2, key=lambda row: row["label"])))
    assert not {each.text for each in made.test} & {each.text for each in made.train}
    for label in ("fox", "none"):
        held = sum(each.labels == (label,) for each in made.test)
        assert abs(held - sum(row["label"] == label for row in ROWS) / 5) < 1


def test_a_few_examples_of_each_label_are_the_first():
    made = read(jsonl(ROWS[:100]), jsonl(ROWS[100:], "test.jsonl"), examples_per_label=3)
    firsts = [[row["text"] for row in ROWS if row["label"] == x][:3] for x in ("fox", "none")]
    assert {each.text for each in made.train} == {*firsts[0], *firsts[1]}
    assert not set(made.validation) & {*made.train, *made.test}


def test_the_rate_is_chosen_on_the_training_file_alone(monkeypatch):
    tested, predict = [], task.predict
    monkeypatch.setattr(
        task, "predict", lambda m, rows: tested.append(len(rows)) or predict(m, rows)
    )
    swapped = [row | {"label": "none" if row["label"] == "fox" else "fox"} for row in ROWS[100:]]
    files = jsonl(ROWS[:100]), jsonl(swapped, "test.jsonl")
    report = quickly({"model": pair()}, *files, learning_rates=[1e-9, 1e-2])
    assert report["model"].learning_rate == 1e-2  # though the other would do better on the test
    assert tested == [20, 20, len(swapped), len(swapped)]


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ([row | {"label": "a"} for row in ROWS], None, r"two labels or more.*\['a'\]"),
        ([{"text": text, "id": 1} for text in TEXTS], None, r"\['text', 'id'\].*--label_column"),
        ([*ROWS[:5], {"text": "a fox", "label": None}], None, "Example 6 .* lacks a label"),
        ([{"tokens": ["a", "b"], "tags": ["A"]}], None, "as many tags"),
        ([{"text": "a", "label": 0}, {"text": "b", "label": 1}], None, "too few examples"),
        (ROWS, ROWS, "no text that the training file lacks"),
        (ROWS, TAGGED, "has labels, and the other tags"),
        (ROWS, [{"text": "new", "label": -1}], r"lacks: \['-1'\]. Spell the labels alike"),
    ],
)
def test_a_task_that_cannot_be_judged_is_refused(train, test, message):
    with pytest.raises(ValueError, match=message):
        read(jsonl(train), test and jsonl(test, "test.jsonl"))


def test_a_text_in_both_files_is_not_tested_and_an_unseen_label_is_an_error():
    copy = ROWS[0] | {"text": f" {TEXTS[0].upper()}"}
    files = (
        jsonl(ROWS[:100]),
        jsonl([copy, *ROWS[100:109], {"text": "hi", "label": "new"}], "t.jsonl"),
    )
    with pytest.warns(UserWarning, match="1 of the 11 texts|lacks: .'new'") as warned:
        report = quickly({"model": pair()}, *files)
    assert len(warned) == 2
    assert report.test_examples == 10
    assert report["model"].accuracy.value == pytest.approx(0.9)


def test_accuracy_and_macro_f1_are_their_definitions():
    labels, guesses = np.array([0, 0, 0, 0, 1, 1]), np.array([0, 0, 0, 1, 1, 2])
    score = TaskScore(np.stack([guesses] * 2), labels, np.ones(6, int), 1.0)
    assert score.accuracy.value == pytest.approx(4 / 6)
    assert score.macro_f1.value == pytest.approx((6 / 7 + 2 / 4) / 2)


@pytest.mark.parametrize(("by_seed", "by_example"), [(0.4, 0), (0, 2)])
@pytest.mark.slow
def test_equal_models_seldom_differ_whether_by_their_seeds_or_on_the_examples(by_seed, by_example):
    rng, labels = np.random.default_rng(0), np.zeros(400, int)

    def score():
        skill = by_seed * rng.normal(size=(3, 1)) + by_example * rng.normal(size=400)
        wrong = skill + 0.3 * rng.normal(size=(3, 400)) < -0.2
        return TaskScore(wrong.astype(int), labels, labels + 1, 1.0)

    assert sum(TaskDifference("ab", score(), score()).winner is None for _ in range(30)) >= 27


def test_the_widening_for_few_values_is_students():
    for count in (2, 3, 5, 30):
        assert 1.96 * stats._student(count) == pytest.approx(
            scipy.stats.t.ppf(0.975, count - 1), 0.02
        )


@pytest.mark.slow
def test_googles_tiny_bert_tags_better_than_an_untrained_one():
    tokenizer, name = load_tokenizer("tiny-bert"), HUB_NAMES["tiny-bert"]
    untrained = AutoModel.from_config(AutoConfig.from_pretrained(name))
    file = write_lines(Path("pos.jsonl"), corpus_lines("pos_train.jsonl", 250))
    report = quickly(
        {"untrained": (untrained, tokenizer), "google": name},
        file,
        learning_rates=[3e-3],
        steps=30,
        seeds=3,
    )
    assert report.differences["google"].winner == "google"
