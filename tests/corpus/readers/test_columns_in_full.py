"""A file's text is read whole or refused: no guess about its columns passes prose over."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_formats import ASKED, TOLD, TURNS, read, save_everywhere

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PASSAGE = "The pier opens at nine, and the ferry leaves from it every hour."
TITLE = "A day out"
SQUAD = {"id": "a1", "context": PASSAGE, "question": ASKED, "answers": {"text": ["nine"]}}
TWEET = {"full_text": PASSAGE, "entities": {"hashtags": [{"text": "ferry"}]}}


@pytest.mark.parametrize(
    ("records", "passed_over"),
    [
        ([SQUAD], "context"),
        ([TWEET], "full_text"),
        ([{"title": TITLE, "body": PASSAGE, "question": ASKED, "answer": TOLD}], "body"),
        ([{"system": PASSAGE, "messages": TURNS}], "system"),
        ([{"title": TITLE, "body": None}] * 300 + [{"title": TITLE, "body": PASSAGE}], "body"),
        ([{"text": ASKED, "content": None}] * 30 + [{"text": None, "content": TOLD}], "content"),
        (
            [{"prompt": ASKED, "completion": TOLD, "原文": "渡轮每小时从码头出发一次，风雨无阻"}],
            "原文",
        ),
    ],
)
def test_a_guess_that_passes_over_prose_is_refused_with_the_columns_sizes(
    tmp_path, records, passed_over
):
    for path in save_everywhere(tmp_path, records):
        with pytest.raises(ValueError, match=rf"{passed_over}' \(.*--text_column NAME"):
            read(path)
        assert len(read(path, column=passed_over)) >= 1


def test_an_empty_cell_of_a_table_is_a_missing_one(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,content\n" + f"{ASKED},\n,{TITLE}\n" * 3)
    with pytest.raises(ValueError, match=r"'text' \(33\), 'content' \(27\)"):
        read(path)
    assert read(path, column=["text", "content"]) == [ASKED, TITLE] * 3


def test_several_named_columns_are_all_read_from_any_container(tmp_path):
    for path in save_everywhere(tmp_path, [SQUAD]):
        texts = read(path, column=["context", "Question", "answers.text"])
        assert texts == [PASSAGE, ASKED, "nine"]


@pytest.mark.parametrize(
    "record",
    [
        {"title": PASSAGE, "text": ASKED},
        {"url": "https://example.org/a/long/path", "date": "2024-01-02 10:00", "question": ASKED}
        | {"answer": None},
    ],
)
def test_a_column_called_text_is_meant_and_labels_are_no_prose(tmp_path, record):
    (path := tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert read(path) == [ASKED]


@pytest.mark.parametrize("title", [[], ["Exported on Monday"], ["Shop, 2024;", ""]])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("review|sentiment", f"{ASKED}|positive"),
        ("sentence|label", f"{ASKED}|1"),
        ("id|user|tweet", f"1467810369|scott|{ASKED}"),
        ("day|tweet", f"5 May 2024|{ASKED}"),
        ("smiles|logP", "CCO|-0.0014000000000000123"),
        ("id|sequence", "sp_P0CG48_UBC_HUMAN|MQIFVKTLTGK"),
    ],
)
def test_with_no_usual_name_the_text_is_the_column_with_most_characters(
    tmp_path, header, row, separator, title
):
    lines = [line.replace("|", separator) for line in (header, *[row] * 5)]
    title = [line.replace(",", "") if separator == "," else line for line in title]
    (path := tmp_path / "a.csv").write_text("\n".join([*title, *lines]))
    (text,) = {ASKED, "CCO", "MQIFVKTLTGK"} & {*row.split("|")}
    assert read(path) == [text] * 5


@pytest.mark.parametrize("rows", [[f"{ASKED},pos", f"{TOLD},neg"], ["CCO,0.5", "CCN,0.7"]])
def test_a_first_row_is_not_taken_for_a_header(tmp_path, rows):
    (path := tmp_path / "a.csv").write_text("\n".join(rows))
    with pytest.raises(ValueError, match="add a header"):
        read(path)


def test_a_column_of_bytes_is_read_as_text(tmp_path):
    pq.write_table(pa.table({"text": [ASKED]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"text": ["café".encode()]}), tmp_path / "b.parquet")
    assert read(tmp_path) == [ASKED, "café"]
    pq.write_table(pa.table({"text": [b"\x89PNG"]}), tmp_path / "b.parquet")
    with pytest.raises(ValueError, match="bytes in 'text' that are not UTF-8"):
        read(tmp_path)


RELEASE = "GBBCT1.SEQ   Genetic Sequence Data Bank\n   June 15 2024\n\n" + "  notes\n" * 7


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.smi", "id\tsmiles\nC1001\tCCO", ["CCO"]),
        ("a.smi", "Compound name,SMILES\nethyl alcohol,CCO\nnone,", ["CCO"]),
        ("a.smi", "NSC85228 CCO\nC00469 c1ccccc1", ["CCO", "c1ccccc1"]),
        ("a.smi", "Cl[Pt](<-N)Cl", ["Cl[Pt](<-N)Cl"]),
        ("a.conll", "# id 7\tdomain=en\nrobert _ _ B-PER\n# _ _ O\n\n# _ _ O", ["robert #", "#"]),
        ("a.bio", "O\tshow\nB-GENRE\tcomedy", ["show comedy"]),
        ("a.conllu", "# global.columns = ID NE FORM\n1\tB-LOC\tYork", ["York"]),
        ("gbbct1.seq", RELEASE + "LOCUS  A1  4 bp\nORIGIN\n 1 acgt\n//\n", ["ACGT"]),
    ],
)
def test_a_format_gives_what_the_file_declares_or_its_checks_show(tmp_path, name, content, texts):
    (path := tmp_path / name).write_text(content)
    assert read(path) == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("CCO ethanol\n" * 20 + "benzene c1ccccc1", "Line 21 .* no SMILES"),
        ("C1001 CCO\nC2002 CCN", "Several columns .* header"),
    ],
)
def test_every_line_of_molecules_is_checked(tmp_path, content, message):
    (path := tmp_path / "a.smi").write_text(content)
    with pytest.raises(ValueError, match=message):
        read(path)
