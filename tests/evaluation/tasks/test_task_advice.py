"""A task's columns and kind are plain, or one refusal has all the flags, and those flags work."""

import json
import shlex
from pathlib import Path

import pytest
from support import toy_text, write_lines

from mlm_collator.cli.main import _parser
from mlm_collator.evaluation.tasks.labels import Kind
from mlm_collator.evaluation.tasks.metrics import entities
from mlm_collator.evaluation.tasks.task import Task

TEXTS = list(dict.fromkeys(toy_text(600)))[:100]
OTHERS = [text.replace("the", "one") for text in reversed(TEXTS)]
MOODS = ["pos", "neg"] * 50
NUMBERS = range(100)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(columns, separator=",", name="a.csv", header=True):
    rows = [separator.join(map(str, row)) for row in zip(*columns.values(), strict=True)]
    return write_lines(Path(name), [separator.join(columns)] * header + rows)


def tagged(tags, **others):
    rows = ({"tokens": [f"w{n}", *"abcdefghi"], "ner": tags} | others for n in range(30))
    return write_lines(Path("a.jsonl"), map(json.dumps, rows))


def examples(task):
    return {each.texts: each.labels for each in task.train + task.test}


def advice(path):
    with pytest.raises(ValueError, match="add: ") as refusal:
        Task.read(path)
    return str(refusal.value).rpartition("add: ")[2]


def read_with(flags, path):
    """As the command would, if they were pasted."""
    given = vars(_parser()[1]["task"].parse_args(["model", "--train=a", *shlex.split(flags)]))
    names = ("text_column", "label_column", "metric", "encoding", "separator", "quotes")
    return Task.read(path, **{name: given[name] for name in names})


@pytest.mark.parametrize(
    "columns",
    [
        {"review": TEXTS, "sentiment": MOODS},
        {"target": MOODS, "text": TEXTS},
        {"date": [f"Mon Apr 06 22:{n:02}:45 2009" for n in NUMBERS], "text": TEXTS, "label": MOODS},
        {"id": NUMBERS, "tweet": TEXTS, "mood": MOODS},
        {"": NUMBERS, "tweet_id": NUMBERS, "tweet": TEXTS, "mood": MOODS},
        {"tags": ["#a"] * 100, "body": TEXTS, "Labels": MOODS},
    ],
)
def test_an_ordinary_table_needs_no_flag(columns):
    expected = {(text,): (mood,) for text, mood in zip(TEXTS, MOODS, strict=True)}
    assert examples(Task.read(table(columns))) == expected


def test_a_class_may_take_several_words_and_a_text_none():
    classes = ["a very good one", "a rather poor one"] * 50
    assert Task.read(table({"review": TEXTS, "verdict": classes})).classes == sorted(classes[:2])
    molecules = {"smiles": ["C" * (n + 1) for n in NUMBERS], "logP": [n / 7 for n in NUMBERS]}
    assert Task.read(table(molecules)).kind is Kind.NUMBERS


@pytest.mark.parametrize("options", [{}, {"text_column": 1, "label_column": 2}])
def test_a_file_with_no_header_keeps_a_first_row_whose_label_is_rare(options):
    path = table({"a": TEXTS[:21], "b": ["rare", *MOODS[:20]]}, "\t", "a.tsv", header=False)
    assert len(examples(Task.read(path, **options))) == 21


@pytest.mark.parametrize(
    ("beside", "flags"),
    [
        ({"hashtags": ["#a", "#b"] * 50, "sentiment": MOODS}, "--label_column sentiment"),
        ({"category": ["toy", "pet"] * 50, "its rating": MOODS}, "--label_column 'its rating'"),
        ({"class_id": MOODS, "topic": ["toy", "pet"] * 50}, "--label_column topic"),
        ({"reason": OTHERS, "label": MOODS}, "--text_column text"),
    ],
)
def test_of_several_columns_none_is_taken_unless_it_is_named(beside, flags):
    path = table({"text": TEXTS} | beside)
    assert advice(path) == flags
    assert len(examples(read_with(flags, path))) == 100


QUOTED = [f'"So" {text}' for text in TEXTS]
SCORES = [f"{n / 20:.3f}" for n in NUMBERS]


@pytest.mark.parametrize(
    ("columns", "name", "flags", "kind"),
    [
        (
            {"Quality": [0, 1] * 50, "#1 ID": [n // 2 for n in NUMBERS], "#2 ID": NUMBERS}
            | {"#1 String": QUOTED, "#2 String": OTHERS},
            "mrpc.txt",
            "--no_quotes --text_column '#1 String' '#2 String' --label_column Quality",
            Kind.CLASSES,
        ),
        (
            {"index": NUMBERS, "genre": MOODS, "year": [2012, 2015] * 50, "sentence1": QUOTED}
            | {"sentence2": OTHERS, "score": SCORES},
            "stsb.tsv",
            "--no_quotes --label_column score",
            Kind.NUMBERS,
        ),
        (
            {"1": MOODS, "2": ["2012test"] * 100, "3": NUMBERS, "4": SCORES, "5": QUOTED}
            | {"6": [text + "\ta note" * (n == 50) for n, text in enumerate(OTHERS)]},
            "sts-train.csv",
            "--no_quotes --text_column 5 6 --label_column 4",
            Kind.NUMBERS,
        ),
    ],
)
def test_files_shaped_as_mrpc_and_sts_b_get_one_refusal_with_all_the_flags(
    columns, name, flags, kind
):
    path = table(columns, "\t", name, header="1" not in columns)
    assert advice(path) == flags
    task = read_with(flags, path)
    assert (task.kind, set(examples(task))) == (kind, set(zip(QUOTED, OTHERS, strict=True)))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_the_advice_goes_on_beyond_the_encoding_to_the_kind(encoding):
    path = table({"text": [f"café {text}" for text in TEXTS], "mark": range(0, 200, 2)})
    path.write_text(path.read_text(), encoding)
    assert advice(path) == f"--encoding {encoding} --metric spearman"
    assert (f"café {TEXTS[0]}",) in examples(read_with(advice(path), path))


def test_a_stray_nul_is_not_blamed_on_the_encoding():
    with pytest.raises(ValueError, match=r"has NUL characters.*remove them\.$"):
        Task.read(table({"text": ["a\0b", *TEXTS[1:]], "label": MOODS}))


@pytest.mark.parametrize(
    ("labels", "separator", "flags", "kind", "distinct"),
    [
        ([f"{n / 4}".replace(".", ",") for n in NUMBERS], ";", "", Kind.NUMBERS, 100),
        ([f"{n % 9},{n % 7}" for n in NUMBERS], "\t", "--metric spearman", Kind.NUMBERS, 63),
        ([n * 37 % 76 * 1.3 // 1 for n in NUMBERS], ",", "--metric spearman", Kind.NUMBERS, 76),
        ([n % 25 + 1 for n in NUMBERS], ",", "", Kind.CLASSES, 25),
        ([n % 20 * 5 for n in NUMBERS], ",", "", Kind.CLASSES, 20),
        (["Pos", "pos", "neg", "pos"] * 25, ",", "", Kind.CLASSES, 2),
        (["0", "1", "NA", "0", "NA"] * 20, ",", "--metric accuracy", Kind.CLASSES, 3),
        (["EU", "NA"] * 50, ",", "--metric accuracy", Kind.CLASSES, 2),
        (["1", "2", "X", "1"] * 25, ",", "--metric accuracy", Kind.CLASSES, 3),
    ],
)
def test_the_labels_tell_the_kind_or_the_metric_does(labels, separator, flags, kind, distinct):
    path = table({"text": TEXTS, "label": labels}, separator)
    if flags:
        assert advice(path) == flags
    task = read_with(flags, path)
    assert (task.kind, len(task.classes)) == (kind, distinct)


def test_a_metric_overrides_the_labels_unless_it_cannot_score_them():
    stars = table({"text": TEXTS, "stars": [1, 2, 3, 4, 5] * 20})
    assert Task.read(stars, metric="spearman").kind is Kind.NUMBERS
    with pytest.raises(ValueError, match="entity_f1 needs a list of tokens"):
        Task.read(stars, metric="entity_f1")
    with pytest.raises(ValueError, match="metric must be one of"):
        Task.read(stars, metric="f1")
    with pytest.raises(ValueError, match=r"'pos'.* is no number"):
        Task.read(table({"text": TEXTS, "label": MOODS}), metric="spearman")
    with pytest.raises(ValueError, match="thousands or decimals"):
        Task.read(table({"text": TEXTS, "price": ["1,200", "950"] * 50}, ";"))


@pytest.mark.parametrize(
    ("tags", "flags"),
    [
        ("B-PER I-PER I-PER O B-LOC", ""),
        ("B-PER M-PER E-PER O S-LOC", ""),
        ("PER-B PER-I PER-I O LOC-B", ""),
        ("B_PER I_PER L_PER O U_LOC", ""),
        ("b-per i-per I-PER o b-loc", ""),
        ("B-PER I-PER I-PER 0 B-LOC", ""),
        ("PER PER PER O LOC", "--metric entity_f1"),
        ("B-PER I-PER I-PER O LOC", "--metric entity_f1"),
    ],
)
def test_entities_are_found_however_their_tags_are_spelled(tags, flags):
    words = [*tags.split(), *["O"] * 25]
    rows = ({"tokens": [f"w{n}"] * 30, "ner": words} for n in range(30))
    path = write_lines(Path("a.jsonl"), map(json.dumps, rows))
    if flags:
        assert advice(path) == flags
    task = read_with(flags, path)
    assert task.kind is Kind.ENTITIES
    assert entities(task.test[0].labels) == {("PER", 0, 3), ("LOC", 4, 5)}


def test_tags_that_are_numbers_are_scored_by_accuracy_only_on_request():
    path = tagged([1, 2, 0, 0, 3, 0, 0, 0, 0, 0])
    assert read_with(advice(path), path).kind is Kind.TAGS
    with pytest.raises(ValueError, match="do not tell where an entity begins"):
        Task.read(path, metric="entity_f1")


@pytest.mark.parametrize("tags", ["BMESBESSBE", "NVNVNVNVNV"])
def test_other_tags_are_scored_by_accuracy_and_beside_entity_tags_are_passed_over(tags):
    assert Task.read(tagged(list(tags))).kind is Kind.TAGS
    assert Task.read(tagged(["B-X", *"O" * 9], pos=list(tags), id=7)).kind is Kind.ENTITIES


def test_a_pair_with_its_texts_swapped_is_a_copy():
    train = table({"sentence1": TEXTS[:50], "sentence2": OTHERS[:50], "label": MOODS[:50]})
    swapped = {"sentence1": OTHERS[40:], "sentence2": TEXTS[40:], "label": MOODS[40:]}
    with pytest.warns(UserWarning, match="10 of the 60 test texts"):
        assert len(Task.read(train, table(swapped, name="test.csv")).test) == 50
