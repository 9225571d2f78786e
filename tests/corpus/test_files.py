"""The same text, however people save it."""

import csv
import gzip
import io
import json

import datasets
import pytest

from mlm_collator.corpus import files
from mlm_collator.corpus.sources import Cutter

TEXTS = ["NA", "007", "null", "2024-01-02", '"Quoted," she said; twice', "Größe\tكتاب", "1.50"]


def table(header, separator=",", rows=TEXTS):
    out = io.StringIO()
    cells = [
        [text if "text" in name.lower() else n for name in header] for n, text in enumerate(rows)
    ]
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows([header, *cells])
    return out.getvalue()


CONTENTS = {
    "a.txt": "\n".join(TEXTS),
    "no extension": "\n".join(TEXTS) + "\n",
    "B [1] é.TXT": "\n\n \n" + "  \n\n".join(TEXTS),
    "a.csv": table(["text"]),
    "b.CSV": "\n" + table(["id", " Text"], rows=["", *TEXTS]) + ",\n",
    "semicolons.csv": table(["TEXT", "id"], ";"),
    "only column.csv": table(["context"]),
    "a.tsv": table(["id", "text"], "\t"),
    "a.jsonl": "\n\n".join(json.dumps({"id": "x", "Text": text}) for text in [None, *TEXTS, ""]),
    "b.json": "null\n{}\n" + "\n".join(json.dumps({"n": 1, "body": text}) for text in TEXTS),
    "numbers.jsonl": "\n".join(json.dumps({"text": t}) for t in TEXTS).replace('"1.50"', "1.50"),
}


def read(*paths, **reading):
    return list(files.texts(files.find(paths), files.Reading(**reading)))


@pytest.mark.filterwarnings("ignore:Reading the column")
@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("mark", "zipped"), [("", ""), ("\ufeff", ""), ("\ufeff", ".GZ")])
def test_every_text_format_gives_the_same_texts(tmp_path, name, line_end, mark, zipped):
    content = (mark + CONTENTS[name].replace("\n", line_end)).encode()
    (path := tmp_path / (name + zipped)).write_bytes(gzip.compress(content) if zipped else content)
    assert read(path) == TEXTS


def test_parquet_and_saved_datasets_give_the_same_texts(tmp_path):
    dataset = datasets.Dataset.from_dict({"id": range(9), "Text": [None, *TEXTS, " "]})
    dataset.to_parquet(tmp_path / "a.PARQUET")
    dataset.save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "a.PARQUET") == read(tmp_path / "saved") == TEXTS


def test_a_folder_is_read_in_order_and_says_what_it_skips(tmp_path):
    (tmp_path / "b").mkdir()
    for name, text in {
        "b/c.csv": "text\ntwo",
        "a.txt": "one",
        ".hidden.txt": "no",
        "x.md": "no",
    }.items():
        (tmp_path / name).write_text(text)
    with pytest.warns(UserWarning, match=r"Skipping 1 file.*x\.md"):
        assert read(tmp_path) == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "content", "message", "remedy"),
    [
        ("a.txt", "café".encode("cp1252"), "not UTF-8.*--encoding", {"encoding": "cp1252"}),
        ("a.txt", "café".encode("utf-16"), "not UTF-8.*--encoding", {"encoding": "utf-16"}),
        (
            "a.csv",
            "text\ncafe".encode("utf-16-le"),
            "has NUL characters.*--encoding",
            {"encoding": "utf-16-le"},
        ),
        (
            "a.csv",
            b"title,body\nx,cafe",
            "no column named 'text'.*--text_column",
            {"column": "Body"},
        ),
        ("a.csv", b"text,Text\nx,cafe", "several columns.*--text_column", {"column": "Text"}),
        ("a.csv", b"id;body\n1;cafe", "separator.*--separator", {"column": "body"}),
        ("a.csv", b"text\ncafe, tea", "Line 2 .* 2 cells.*--separator", {"separator": "tab"}),
        ("a.tsv", b'id\ttext\n1\t"cafe" is', "quoting is broken.*--no_quotes", {"quotes": False}),
        ("a.csv", b"My corpus\n\nid,text\n1,cafe", "line 3, below a title", None),
        ("a.csv", b"Corpus\ntext\ncafe", "line 2, below a title", None),
        ("a.csv", b"A first sentence.\nA second.", "no column named", None),
        ("a.jsonl", b'{"a": "x", "b": "cafe"}', "--text_column", {"column": "b"}),
        ("a.jsonl", b'{"text": "x"}\n{"text": "cut sho', "Line 2 .* not a JSON object", None),
        ("a.jsonl", b'{"text": ["x"]}', "Line 1 .* no text", None),
        ("a.txt.gz", gzip.compress(b"cafe")[:-4], "not a whole gzip file", None),
        ("a.txt.xz", b"cafe", "not with gzip. Unpack", None),
        ("a.parquet", b"cafe", "not a whole Parquet file", None),
    ],
)
def test_an_unclear_file_gets_its_cause_and_a_remedy_that_works(
    tmp_path, name, content, message, remedy
):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message) as error:
        read(path)
    assert name in str(error.value)
    assert remedy is None or "caf" in read(path, **remedy)[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"id": "a"}\n{"id": "b", "text": "cafe"}', "Skipping 1 row.* no 'text'"),
        ("a.csv", "id,text\n1\n2,cafe", "Skipping 1 row.* no 'text'"),
        ("a.jsonl", '{"id": "cafe", "body": ["x"]}', "Reading the column 'id'"),
        ("a.csv", "MKTAY\ncafe", "Reading the column 'MKTAY'"),
        ("a.tsv", 'id\ttext\n1\t"cafe\n2\t12"', "span several lines.*--no_quotes"),
    ],
)
def test_a_doubtful_reading_is_warned_of(tmp_path, name, content, message):
    (path := tmp_path / name).write_text(content)
    with pytest.warns(UserWarning, match=message):
        assert [text[:4] for text in read(path)] == ["cafe"]


def test_a_line_above_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_LENGTH", 1000)
    (path := tmp_path / "a.txt").write_text("x" * 1001)
    with pytest.raises(ValueError, match="limit of 1,000 characters"):
        read(path)


@pytest.mark.parametrize("text", ["some words " * 500 + "end", "x" * 5000])
def test_a_long_line_is_cut_between_words_and_nothing_is_lost(text):
    pieces = list(Cutter(100, keep_rest=True)([text]))
    assert max(map(len, pieces)) <= 100
    assert (" " if " " in text else "").join(pieces) == text
    assert list(Cutter(100, keep_rest=False)([text])) == pieces[:1]
