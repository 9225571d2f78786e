"""The same text, however people save it."""

import bz2
import csv
import gzip
import io
import json
import lzma
from functools import partial

import datasets
import pyarrow as pa
import pytest

from mlm_collator.corpus import sources
from mlm_collator.corpus.readers import files
from mlm_collator.corpus.readers.reading import Reading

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
    "spaced.csv": table(["id", "text"], "|", TEXTS[:4]).replace("|", "| ")
    + table(["", "text"], "|", TEXTS[4:])[6:],
    "title.csv": "My corpus, 2024\n\n" + table(["id", "text"]),
    "notes.csv": '"Exported" today;;\n# by me\n' + table(["id", "text", "n"], ";"),
    "titled column.csv": "Corpus\n" + table(["text"]),
    "excel.csv": "sep=;\n" + table(["id", "text"], ";"),
    "a.tab": table(["id", "text"], "\t"),
    "table.txt": table(["id", "text"]),
    "a.jsonl.1": "\n".join(json.dumps({"text": text}) for text in TEXTS),
    "records.txt": "\n".join(json.dumps({"n": 1, "text": text}) for text in TEXTS),
    "wrapped.json": json.dumps({"version": "1 a", "data": [{"text": text} for text in TEXTS]}),
    "indented.json": json.dumps({"data": [{"text": t} for t in TEXTS], "v": 1}, indent=2),
    "objects.json": "\n".join(json.dumps({"text": t, "n": [{"a": 1}]}, indent=2) for t in TEXTS),
    "columns.json": json.dumps({"n": [1] * 7, "text": TEXTS}),
    "nested.jsonl": "\n".join(json.dumps({"n": 1, "article": {"body": t}}) for t in TEXTS),
    "nulls.jsonl": "\n".join(json.dumps({"n": 1, "body": t}) for t in [float("nan")] * 30 + TEXTS),
    "a.tsv": table(["id", "text"], "\t"),
    "a.jsonl": "\n\n".join(json.dumps({"id": "x", "Text": text}) for text in [None, *TEXTS, ""]),
    "b.json": "null\n{}\n" + "\n".join(json.dumps({"n": 1, "body": text}) for text in TEXTS),
    "array.json": "\n " + json.dumps([{"text": t, "n": 1} for t in [None, *TEXTS]], indent=1),
    "strings.json": json.dumps(TEXTS),
    "numbers.jsonl": "\n".join(json.dumps({"text": t}) for t in TEXTS).replace('"1.50"', "1.50"),
}


COMPRESSIONS = {
    "": bytes,
    ".GZ": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": partial(pa.compress, codec="zstd", asbytes=True),
}


def read(path, **reading):
    (source,) = sources.from_paths([path], Reading(**reading)).train
    return list(source)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_every_text_format_gives_the_same_texts(tmp_path, name, line_end, mark):
    content = (mark + CONTENTS[name].replace("\n", line_end)).encode()
    for ending, compress in COMPRESSIONS.items():
        (path := tmp_path / (name + ending)).write_bytes(compress(content))
        assert read(path) == TEXTS, ending


@pytest.mark.parametrize("name", ["a.txt", "B [1] é.TXT", "a.jsonl", "numbers.jsonl"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_cut_at_any_byte_gives_each_text_once(tmp_path, name, line_end):
    (path := tmp_path / name).write_bytes(
        CONTENTS[name].replace("\n", line_end).encode("utf-8-sig")
    )
    for size in range(1, 40):
        pieces = files.File(path, Reading()).split(size)
        assert len(pieces) > 1
        assert [text for piece in pieces for text in piece] == TEXTS, size


def test_what_cannot_be_read_from_its_middle_stays_whole(tmp_path):
    for name, encoding in (("a.csv", "utf-8"), ("array.json", "utf-8"), ("a.txt", "utf-16")):
        (path := tmp_path / name).write_text(CONTENTS[name], encoding)
        assert list(map(list, files.File(path, Reading(encoding)).split(10))) == [TEXTS]


@pytest.mark.parametrize(
    ("name", "content", "options", "text"),
    [
        ("a.json", '{"text": "2024-01-02"}', {}, "2024-01-02"),
        ("a.csv", 'text\n"So," she said', {"na_filter": False}, '"So," she said'),
    ],
)
def test_the_loaders_of_datasets_would_change_a_text(tmp_path, name, content, options, text):
    """Why `formats` exists. When this fails, they may be able to take over."""
    (path := tmp_path / name).write_text(content)
    features = datasets.Features(text=datasets.Value("string"))
    reader = getattr(datasets.Dataset, f"from_{path.suffix[1:]}")
    assert reader(str(path), features=features, **options)[0]["text"] != text


def test_fasta_gives_a_sequence_for_each_record(tmp_path):
    sequences = ["MKTAYIAKQR" * (7 + n) for n in range(30)]
    wrapped = ["\n".join(s[at : at + 60] for at in range(0, len(s), 60)) for s in sequences]
    records = [f">sp|P{n}| A protein\n;a comment\n{lines}\n\n" for n, lines in enumerate(wrapped)]
    (path := tmp_path / "a.fasta.gz").write_bytes(gzip.compress("".join(records).encode()))
    assert read(path) == sequences


CODE = "def f(x):\n    if x:\n\t\treturn 1\n\n    return 2\n"


@pytest.mark.parametrize(
    ("sample_by", "texts"),
    [
        ("line", ["def f(x):", "    if x:", "\t\treturn 1", "    return 2", "# Title"]),
        ("paragraph", ["def f(x):\n    if x:\n\t\treturn 1", "    return 2", "# Title"]),
        ("document", [CODE.rstrip(), "# Title"]),
    ],
)
def test_a_folder_of_documents_keeps_its_indentation(tmp_path, sample_by, texts):
    (tmp_path / "a.py").write_text(CODE)
    (tmp_path / "b.md").write_text("\n# Title\n")
    assert read(tmp_path, sample_by=sample_by) == texts


def test_a_pattern_names_files_in_any_subfolder(tmp_path):
    (tmp_path / "b").mkdir()
    for name in ("b/2.log", "1.log", "3.txt", ".4.log"):
        (tmp_path / name).write_text(name)
    assert read(tmp_path / "**" / "*.log") == ["1.log", "b/2.log"]
    with pytest.raises(FileNotFoundError, match="matches no file"):
        read(tmp_path / "*.csv")


def test_parquet_and_saved_datasets_give_the_same_texts(tmp_path):
    dataset = datasets.Dataset.from_dict({"id": range(9), "Text": [None, *TEXTS, " "]})
    dataset.to_parquet(tmp_path / "a.PARQUET", batch_size=3)
    dataset.save_to_disk(tmp_path / "saved")
    for name in ("a.PARQUET", "saved"):
        ((part,),) = [s.parts for s in sources.from_paths([tmp_path / name], Reading()).train]
        assert len(part.split(40)) > 2
        assert list(part) == [text for piece in part.split(40) for text in piece] == TEXTS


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
            b"title,body\nmilk,cafe",
            "no column named 'text'.*--text_column",
            {"column": "Body"},
        ),
        ("a.csv", b"text,Text\nx,cafe", "several columns.*--text_column", {"column": "Text"}),
        ("a.csv", b"id;tag\n1;cafe", r"\['id', 'tag'\].*--text_column", {"column": "tag"}),
        ("a.csv", b"a|b;c\n1|2;cafe", "separator.*--separator", {"separator": ";", "column": "c"}),
        ("a.csv", b"type,body\ntext,cafe", r"\['type', 'body'\]", {"column": "body"}),
        ("a.csv", b"text,text\nx,cafe", "several columns", None),
        ("a.csv", b"1,A title,A text.\n2,A cafe,It is shut.", "add a header", None),
        ("a.csv", b"MKTAY\ncafe", "'MKTAY' may be its first text", {"column": "MKTAY"}),
        ("a.csv", b"id,text\n1,cafe\ntea", "Line 3 .* 1 cells", None),
        ("a.csv", b'id,text\n1,"cafe\n2,x\n3,12"', "line 2 to line 4", {"quotes": False}),
        ("a.csv", b'id,text\n1,"cafe(a\nb,c)"', "--quotes", {"trusts_quotes": True}),
        ("a.tsv", b'id\ttext\n1\t"cafe\n2\t12"', "line 2 .*--no_quotes", {"quotes": False}),
        ("a.jsonl", b'{"id": "cafe", "n": 1}', r"\['id', 'n'\]", {"column": "id"}),
        ("a.jsonl", b'{"a": {"b": "cafe", "c": "milk"}}', r"\['a.b', 'a.c'\]", {"column": "a.b"}),
        ("a.jsonl", b'{"text": "x"}\n{"body": "cafe"}', r"'body' \(4\)", {"column": "body"}),
        ("a.jsonl", b"[1, 2]\n[3, 4]", "several arrays", None),
        ("a.txt", b"1\tcafe\n2\ttea\n3\tmilk", "is a table.*--format text", {"format": "text"}),
        ("a.dat", b"a,b\nx,cafe\ny,z", "--format csv", {"format": "csv", "column": "b"}),
        ("a.dat", b"<?xml version='cafe'?>", "is XML.*--format text", {"format": "text"}),
        ("a.csv", b"text\ncafe, tea", "Line 2 .* 2 cells.*--separator", {"separator": "tab"}),
        ("a.tsv", b'id\ttext\n1\t"cafe" is', "quoting is broken.*--no_quotes", {"quotes": False}),
        ("a.csv", b"A first sentence.\nA second.", "no column named", None),
        ("a.jsonl", b'{"a": "milk", "b": "cafe"}', "--text_column", {"column": "b"}),
        ("a.jsonl", b'{"text": "x"}\n{"text": "cut sho', "Line 2 .* not a JSON object", None),
        ("a.txt.gz", gzip.compress(b"cafe", mtime=0)[:-4], "not a whole gzip file", None),
        ("a.txt.xz", b"cafe", "not a whole xz file", None),
        ("a.txt.bz2", bz2.compress(b"cafe")[:-4], "not a whole bzip2 file", None),
        ("a.txt.zst", COMPRESSIONS[".zst"](b"cafe")[:-2], "not a whole Zstandard file", None),
        ("a.tar.gz", b"cafe", "archive. Unpack", None),
        ("a.json", b'[{"text": "x"},\n{"te', "not one whole JSON array.*line 2", None),
        ("a.jsonl", rb'{"text": "\ud83d"}', "Record 1 .* half a character", None),
        ("a.fa", b"MKTAY\n", "FASTA header", None),
        ("a.parquet", b"cafe", "not a whole Parquet file", None),
        ("a.arrow", b"cafe", "not a whole Arrow file", None),
        ("a.fq", b"@r\nACGT\n+\nIIII\n@s\nACGT\n+\nII", "Line 5 .* no whole FASTQ", None),
        ("a.fq", b">r\nACGT", "Line 1 .* no whole FASTQ", None),
        ("a.gb", b"LOCUS x\nORIGIN\n 1 acgt", "ends within the record x", None),
        ("a.gb", b">r\nACGT", "no GenBank record", None),
        ("a.smi", b"CCO\nethanol", "Line 2 .* no SMILES", None),
        ("a.conll", b"The cafe is open.\nIt is not.", "Line 2 .* other columns", None),
        ("a.conll", b"1\tThe\n\n2\tcafe", "Line 3 .* blank line", None),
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
        ("a.csv", 'text\n"cafe\n12"', "span several lines, from line 2.*--no_quotes"),
    ],
)
def test_a_doubtful_reading_is_warned_of(tmp_path, name, content, message):
    (path := tmp_path / name).write_text(content)
    with pytest.warns(UserWarning, match=message):
        assert [text[:4] for text in read(path)] == ["cafe"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("separator", ",;\t")
def test_a_quoted_cell_may_have_lines_of_prose(tmp_path, separator):
    texts = ["Dear all,\nwell, then.", "One\n\ntwo"]
    (path := tmp_path / "a.csv").write_text(table(["id", "text"], separator, texts))
    assert read(path) == texts


def test_a_folder_gives_its_shards_and_refuses_to_skip_much_text(tmp_path):
    for name, text in {"a.txt": "one", "a.txt.1": "two", "part-0": '{"text": "three"}'}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "LICENSE").write_text("no " * 9000)
    (tmp_path / "image-1").write_bytes(bytes(range(256)) * 99)
    with pytest.warns(UserWarning, match="Skipping 2 file"):
        assert read(tmp_path) == ["one", "two", "three"]
    (tmp_path / "book.md").write_text("more " * 9000)
    with pytest.raises(ValueError, match=r"Much of the text .*book\.md"):
        read(tmp_path)


def test_a_line_above_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_LENGTH", 1000)
    (path := tmp_path / "a.txt").write_text("x" * 1001)
    with pytest.raises(ValueError, match="limit of 1,000 characters"):
        read(path)
