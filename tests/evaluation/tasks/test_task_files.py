"""A task's file is read as what it is, or refused with a remedy that works."""

import csv
import json
import unicodedata
from pathlib import Path

import datasets
import pytest
from support import corpus_file, toy_text, write_lines

from mlm_collator.evaluation.tasks.labels import Kind
from mlm_collator.evaluation.tasks.task import Task

TEXTS = list(dict.fromkeys(toy_text(600)))
ROWS = [{"text": text, "label": "fox" if "fox" in text else "none"} for text in TEXTS]
TAGGED = [{"tokens": text.split(), "tags": [word[-1] for word in text.split()]} for text in TEXTS]
read = Task.read


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def jsonl(rows, name="train.jsonl"):
    return write_lines(Path(name), map(json.dumps, rows))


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
    assert read(renamed) == read(renamed, label_column=2) == expected
    lines = ["".join(map("{} {}\n".format, *row.values())) for row in TAGGED]
    assert read(write_lines(Path("a.conll"), lines)) == read(jsonl(TAGGED))


@pytest.mark.parametrize("header", [[], ["source\tok\tmark\twords"], ["a\tlabel\tb\tsentence"]])
@pytest.mark.parametrize("name", ["a.tsv", "a.txt"])
def test_columns_that_are_named_by_number_need_no_header(header, name):
    lines = [f"gj04\t{row['label']}\t*\t{row['text']}" for row in ROWS]
    path = write_lines(Path(name), header + lines)
    assert read(path, text_column=4, label_column=2) == read(jsonl(ROWS))


def test_quotation_marks_that_are_text_have_a_remedy():
    lines = ["label\ttext", *(f'{row["label"]}\t"So" {row["text"]}' for row in ROWS)]
    with pytest.raises(ValueError, match="--no_quotes"):
        read(write_lines(Path("a.tsv"), lines))
    assert read("a.tsv", quotes=False).train[0].texts[0].startswith('"So" the')


@pytest.mark.parametrize("names", [("text", "text_pair"), ("Sentence1", "Sentence2"), ("a", "b")])
def test_two_columns_make_a_pair(names):
    rows = [{names[0]: "is it there", names[1]: x["text"], "label": x["label"]} for x in ROWS]
    task = read(jsonl(rows), text_column=names if "a" in names else None)
    assert {example.texts for example in task.train + task.test} == {
        ("is it there", text) for text in TEXTS
    }
    assert task.description == "one of 2 classes for each pair of texts"


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        (["0.5", "1", "-2e-1"], Kind.NUMBERS),
        ([1.0, 2, "3"], Kind.CLASSES),
        (["a", "b", "1.5"], Kind.CLASSES),
        ([["O"], ["B-PER"], ["S-LOC"]], Kind.ENTITIES),
        ([["O"], ["B"], ["NOUN"]], Kind.TAGS),
    ],
)
def test_the_labels_tell_the_kind(labels, kind):
    as_tags = isinstance(labels[0], list)
    rows = [{"text": [t] if as_tags else t, "label": labels[n % 3]} for n, t in enumerate(TEXTS)]
    assert read(jsonl(rows)).kind is kind


@pytest.mark.parametrize("typed", ["Café", "café.", "cafe\u0301", "\uff43afé"])
def test_a_label_that_is_typed_another_way_is_no_new_class(typed):
    names = ["café", "cafe", ".", "..", "..."]
    rows = [{"text": text, "label": names[number % 5]} for number, text in enumerate(TEXTS)]
    retyped = [rows[0] | {"label": typed}, *rows[1:]]
    task = read(jsonl(retyped))
    assert task == read(jsonl(rows))
    assert sorted(task.classes) == sorted(names)


def test_labels_are_compared_by_their_meaning():
    numbered = [row | {"label": int(row["label"] == "fox")} for row in ROWS]
    as_floats = [row | {"label": f"{row['label']}.0"} for row in numbered]
    assert read(jsonl(numbered[:99]), jsonl(as_floats[99:], "test.jsonl")).classes == ["0", "1"]

    def with_classes(rows, names):
        return datasets.Dataset.from_list(rows).cast_column(
            "label", datasets.ClassLabel(names=names)
        )

    with_classes(ROWS[:99], ["fox", "none"]).save_to_disk("train")
    with_classes(ROWS[99:], ["none", "fox"]).to_parquet("test.parquet")
    assert read("train", "test.parquet") == read(jsonl(ROWS[:99]), jsonl(ROWS[99:], "test.jsonl"))


def test_the_tags_of_a_real_file_are_found_among_its_five_columns():
    task = read(corpus_file("entities_train.iob2"))
    assert task.kind is Kind.ENTITIES
    assert sum(tag[0] == "B" for x in task.train + task.test for tag in x.labels) == 923


def test_several_columns_of_tags_are_refused_and_one_can_be_chosen_by_its_number():
    lines = [f"1\tw{number}\t{'B-LOC' if number % 2 else 'O'}\tB-ORG\n" for number in range(40)]
    path = write_lines(Path("a.conll"), lines)
    with pytest.raises(ValueError, match=r"\['3', '4'\].*--label_column"):
        read(path)
    assert read(path, label_column=3).classes == ["B-LOC", "O"]


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ([row | {"label": "a"} for row in ROWS], None, r"two labels or more.*\['a'\]"),
        ([{"text": text, "id": 1} for text in TEXTS], None, r"\['text', 'id'\].*--label_column"),
        (
            [row | {"title": row["text"]} for row in ROWS],
            None,
            r"\['text', 'title'\].*--text_column",
        ),
        ([{"input": "a b c", "output": "a red fox", "label": 1}], None, r"\['input', 'output'\]"),
        ([{"text": "a b", "labels": [1, 2]}], None, "lists of labels in 'labels'"),
        ([{"text": "a b", "label": "[1, 2]"}], None, "list of labels in 'label'"),
        (
            [{"text": t, "label": n / 7 or "NA"} for n, t in enumerate(TEXTS)],
            None,
            "'NA', .* is no number",
        ),
        ([*ROWS[:5], {"text": "a fox", "label": None}], None, "Example 6 .* lacks a label"),
        ([{"tokens": ["a", "b"], "tags": ["A"]}], None, "as many tags"),
        ([{"text": "a", "label": 0}, {"text": "b", "label": 1}], None, "too few examples"),
        (ROWS, ROWS, "All test texts .* in the training file too"),
        (ROWS, TAGGED, "has labels, and the other tags"),
        (ROWS, [{"text": "new", "label": -1}], r"lacks: \['-1'\]. Spell the labels alike"),
    ],
)
def test_a_task_that_cannot_be_judged_is_refused(train, test, message):
    with pytest.raises(ValueError, match=message):
        read(jsonl(train), test and jsonl(test, "test.jsonl"))


@pytest.mark.parametrize(
    "rewrite",
    [str.upper, lambda text: text.replace(".", " ."), lambda t: unicodedata.normalize("NFD", t)],
)
def test_no_spacing_case_or_unicode_form_hides_a_copy(rewrite):
    rows = [row | {"text": f"café: {row['text']}"} for row in ROWS]
    copies = [row | {"text": rewrite(row["text"])} for row in rows]
    with pytest.raises(ValueError, match="All test texts"):
        read(jsonl(rows), jsonl(copies, "test.jsonl"))


def test_the_held_out_part_is_stratified():
    task = read(jsonl(sorted(ROWS, key=lambda row: row["label"])))
    for label in ("fox", "none"):
        held = sum(each.labels == (label,) for each in task.test)
        assert abs(held - sum(row["label"] == label for row in ROWS) / 5) < 1


def test_a_texts_copies_are_all_tested_with_their_own_labels():
    task = read(jsonl([{"text": text, "label": label} for label in "ab" for text in TEXTS]))
    assert not {each.texts for each in task.test} & {each.texts for each in task.train}
    labels = [each.labels for each in task.test]
    assert labels.count(("a",)) == labels.count(("b",)) > 20


def test_a_few_examples_of_each_label_are_the_first():
    task = read(jsonl(ROWS[:100]), jsonl(ROWS[100:], "test.jsonl"), examples_per_label=3)
    firsts = [[row["text"] for row in ROWS if row["label"] == x][:3] for x in ("fox", "none")]
    assert {each.texts[0] for each in task.train} == {*firsts[0], *firsts[1]}
    assert not set(task.validation) & {*task.train, *task.test}


def test_long_texts_are_cut_as_they_are_read():
    task = read(jsonl([row | {"text": row["text"] * 999} for row in ROWS[:30]]))
    assert {len(example.texts[0]) for example in task.train} == {8192}
