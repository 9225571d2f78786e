"""Each field's files give the texts that are meant, however they were saved."""

import gzip
import io
import json
import random
import tracemalloc
import zipfile

import datasets
import pyarrow as pa
import pyarrow.feather
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import corpus_file, corpus_lines

from mlm_collator.corpus import sources
from mlm_collator.corpus.readers import json_records
from mlm_collator.corpus.readers.files import File
from mlm_collator.corpus.readers.reading import Reading

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def read(path, **reading):
    (source,) = sources.from_paths([path], Reading(**reading)).train
    assert [text for piece in source.pieces() for text in piece] == list(source)
    return list(source)


def ud(*words):
    """Lines of CoNLL-U, from "number form tag misc"."""
    cells = (word.split() for word in words)
    return "".join(
        f"{n}\t{form}\t_\t{tag}\t_\t_\t0\troot\t_\t{misc}\n" for n, form, tag, misc in cells
    )


CATS = ud("1 Cats NOUN _", "2 sleep VERB SpaceAfter=No", "3 . PUNCT _")
SEA = ud("1 Voy VERB _", "2-3 al _ _", "2 a ADP _", "3 el DET _", "3.1 x X _", "4 mar NOUN _")
ARTICLE = "Pier 1\n\nThe ferry &amp; the tug.\nBoth leave.\n"
PIERS = ["The ferry & the tug.", "Both leave."]
READS = ["ACGTTGCAAC", "GGGGGCCCCA"]
MOLECULES = ["c1ccccc1", "C1CCCCC1", "ClCCBr", "C[C@@H](N)C(=O)[O-].[Na+]"]

# name: format, content, texts
SAMPLES = {
    "a.conllu": ("conll", f"# sent_id = 1\n# text = Cats sleep.\n{CATS}\n\n", ["Cats sleep."]),
    "bare.conllu": ("conll", f"{CATS}\n{SEA}\n", ["Cats sleep.", "Voy al mar"]),
    "2003.conll": (
        "conll",
        "-DOCSTART- -X- -X- O\n\nEU NNP B-NP B-ORG\n# # I-NP O\n\n1 CD I-NP O\n\n",
        ["EU #", "1"],
    ),
    "a.bio": ("conll", "#tea\tO\nin\tO\nYork\tB-loc\n\t\n2\tO\n\n", ["#tea in York", "2"]),
    "2012.conll": (
        "conll",
        "#begin document (a); part 0\na 0 0 Cats NNS *\na 0 1 nap VBP *\n\n#end document\n\n",
        ["Cats nap"],
    ),
    "r.fastq": (
        "fastq",
        "@a\nACGTTGCAAC\n+\n@IIIIHHGG#\n\n@b\nGGGGG\nCCCCA\n+b\n+IIII\n@IIII\n",
        READS,
    ),
    "r.fa": ("fasta", ">a x\nACGTT\nGCAAC\n\n>b\nGGGGGCCCCA\n", READS),
    "r.gb": (
        "genbank",
        "LOCUS       A1  10 bp  DNA\nCOMMENT     The\n            ORIGIN of it\nORIGIN\n"
        "        1 acgtt gcaac\n//\n\nLOCUS       A2  10 bp\nORIGIN\n  1 ggggg\n  6 cccca\n//\n",
        READS,
    ),
    "r.embl": (
        "genbank",
        "ID   A1; SV 1; 10 BP.\nSQ   10 BP;\n     acgtt gcaac   10\n//\n",
        READS[:1],
    ),
    "m.smi": ("smiles", "".join(f"{m} its name\n\n" for m in MOLECULES), MOLECULES),
    "n.smi": ("smiles", "".join(f"{m}\t{n}\n" for n, m in enumerate(MOLECULES)), MOLECULES),
    "wiki_00": (
        "wikiextractor",
        f'<doc id="1" url="u" title="Pier 1">\n{ARTICLE}\n</doc>\n',
        PIERS,
    ),
    "wiki_01": (
        "wikiextractor",
        json.dumps({"id": "1", "revid": "2", "url": "u", "title": "Pier 1", "text": ARTICLE})
        + "\n",
        PIERS,
    ),
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize(("mark", "line_end"), [("", "\n"), ("\ufeff", "\r\n"), ("\n", " \r")])
def test_a_format_is_read_by_its_ending_its_content_or_its_name(tmp_path, name, mark, line_end):
    named, content, texts = SAMPLES[name]
    content = (mark + content * 3).replace("\n", line_end).encode()
    (tmp_path / name.upper()).write_bytes(content)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
    assert read(tmp_path) == texts * 6
    (path := tmp_path / "a.txt").write_bytes(content)
    assert read(path) == read(path, format=named) == texts * 3
    lines = [line.rstrip() for line in content.decode("utf-8-sig").splitlines() if line.strip()]
    assert read(path, format="text") == lines


@pytest.mark.parametrize(
    "content",
    [
        "SMILES Name\nCCO ethanol\nc1ccccc1 benzene",
        "My molecules\n\nid,canonical_smiles\nZINC1,CCO\n,\nZINC2,c1ccccc1",
        "# from ZINC\n1 CCO\n2 c1ccccc1 |c:1|",
    ],
)
def test_molecules_are_found_below_a_header_and_behind_an_id(tmp_path, content):
    (path := tmp_path / "m.smi").write_text(content)
    assert read(path) == ["CCO", "c1ccccc1"]


@pytest.mark.parametrize(
    "lines",
    [
        ["I am here, today", "I was there, too", "I think so, yes"],
        ["> Are you there", "Yes I am", "> Good"],
        ["@anna hello", "@ben hi", "+1 from me"],
        ["{{Infobox}} The text", "[1] A note", '["a"] b'],
        ['{"a": 1} is an object.', "It has a key."],
        ["text, and more text", "one, two", "three, four"],
        ["\tdef f():", "\t\treturn 1", "\tf()"],
        ["Soon", "Cop", "Boss", "Icon"],
        ["Bar_None Position_0", "E11.9 I10", "Plan B-side"],
    ],
)
def test_prose_that_resembles_records_stays_prose(tmp_path, lines):
    (path := tmp_path / "a.txt").write_text("\n".join(lines))
    assert read(path) == lines


@pytest.mark.parametrize("name", ["en_valid.txt", "ar_valid.txt", "zh_pud.txt", "protein.txt"])
def test_real_text_stays_plain_wherever_it_starts(tmp_path, name):
    lines = corpus_lines(name, 400)
    for at in range(0, 400, 4):
        (path := tmp_path / "a.txt").write_text("\n".join(lines[at : at + 3 + at % 20]), "utf-8")
        assert File(path, Reading()).format == "text"


def test_records_keep_every_column_for_other_readers(tmp_path):
    (path := tmp_path / "a.conllu").write_text(SEA)
    words = {"tokens": ["Voy", "a", "el", "mar"], "upos": ["VERB", "ADP", "DET", "NOUN"]}
    (record,) = File(path, Reading()).records()
    assert record.items() > {"text": "Voy al mar", **words}.items()
    (path := tmp_path / "a.csv").write_text("A title\nmutant;score\nA46I;0.5")
    assert list(File(path, Reading(column="mutant")).records()) == [
        {"mutant": "A46I", "score": "0.5"}
    ]
    first = next(File(corpus_file("pos_train.jsonl"), Reading()).records())
    assert (first["tokens"][:2], first["tags"][:2]) == (["From", "the"], ["ADP", "DET"])


def save_everywhere(folder, records):
    dataset = datasets.Dataset.from_list(records)
    dataset.to_json(folder / "a.jsonl")
    dataset.to_parquet(folder / "a.parquet", batch_size=1)
    dataset.save_to_disk(folder / "saved")
    pyarrow.feather.write_feather(dataset.data.table, folder / "a.feather")
    (folder / "a.json").write_text(json.dumps({"version": 1, "rows": records}, indent=1))
    (stream,) = (folder / "saved").glob("*.arrow")
    (folder / "a.arrow").write_bytes(stream.read_bytes())
    (folder / "a.arrow.gz").write_bytes(gzip.compress(stream.read_bytes()))
    parquet = (folder / "a.parquet").read_bytes()
    (folder / "a.parquet.zst").write_bytes(pa.compress(parquet, "zstd", asbytes=True))
    (folder / "a.parquet.gzip").write_bytes(parquet)
    return list(folder.iterdir())


ASKED, TOLD = "Is it open?", "Yes, until noon."
TURNS = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": TOLD}]
PARTS = [t | {"content": [{"type": "text", "text": t["content"]}]} for t in TURNS]
SHARED = [{"from": "human", "value": ASKED}, {"from": "gpt", "value": TOLD}]


@pytest.mark.parametrize(
    ("record", "column"),
    [
        ({"id": "a", "messages": TURNS}, None),
        ({"id": "a", "messages": TURNS}, "messages"),
        ({"text": "no", "messages": TURNS}, "Messages.content"),
        ({"messages": PARTS}, None),
        ({"conversations": SHARED}, None),
        ({"output": TOLD, "input": "", "instruction": ASKED}, None),
        ({"prompt": ASKED, "completion": TOLD}, None),
        ({"title": "no", "article": {"title": "no", "body": [ASKED, TOLD]}}, "article.body"),
        ({"title": "no", "pages": [{"n": 1, "text": ASKED}, {"n": 2, "text": TOLD}]}, None),
        ({"a.b": [ASKED, TOLD], "c": "no"}, "a.b"),
        ({"tags": [["X"]], "tokens": [ASKED.split(), TOLD.split()]}, "tokens"),
    ],
)
def test_nested_values_and_chats_are_read_from_any_container(tmp_path, record, column):
    for path in save_everywhere(tmp_path, [record] * 2):
        assert read(path, column=column) == [ASKED, TOLD] * 2, path


@pytest.mark.parametrize("text", [ASKED, ASKED * 30_000], ids=["small", "large"])
def test_a_document_that_is_one_article_is_one_record(tmp_path, text):
    article = {"title": "A pier", "authors": [{"name": "A. Bell"}], "text": text}
    (path := tmp_path / "a.json").write_text(json.dumps(article, indent=1))
    assert list(File(path, Reading()).records()) == [article]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_named_dataset_gives_its_chats(tmp_path, streaming):
    datasets.Dataset.from_list([{"id": "a", "messages": TURNS}]).to_json(tmp_path / "train.jsonl")
    found = sources.from_hub(str(tmp_path), Reading(), needs_train=True, streaming=streaming)
    assert list(found.train[0]) == [ASKED, TOLD]


def test_a_star_stands_for_every_key_and_a_document_is_a_whole_chat(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps({"text": {"0": ASKED, "1": TOLD}}))
    assert read(path, column="text.*") == [ASKED, TOLD]
    path.write_text(json.dumps([{"messages": TURNS}]))
    assert read(path, sample_by="document") == [f"{ASKED}\n{TOLD}"]


@pytest.mark.parametrize("column", ["input_ids", "ids"])
def test_token_ids_are_read_from_any_format_that_holds_them(tmp_path, column):
    rows = [{"input_ids": [*range(2, n)], "attention_mask": [1] * (n - 2)} for n in (3, 60)]
    records = [{column: row["input_ids"], "attention_mask": row["attention_mask"]} for row in rows]
    datasets.Dataset.from_list([each | {"n": 1} for each in records]).to_csv(tmp_path / "a.csv")
    expected = rows if column == "input_ids" else [{"input_ids": r["input_ids"]} for r in rows]
    for path in save_everywhere(tmp_path, records):
        assert read(path, column=None if column == "input_ids" else column) == expected, path


def test_token_ids_do_not_mix_with_text(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1, 2]}')
    (tmp_path / "b.txt").write_text("words")
    with pytest.raises(ValueError, match=r"a\.jsonl holds token ids .* Expected text"):
        read(tmp_path)
    (tmp_path / "b.txt").write_text('{"input_ids": [1, 2]}\n{"input_ids": [1.5]}')
    with pytest.raises(ValueError, match=r"Record 2 of .*b\.txt has .* Expected a list of token"):
        read(tmp_path)


def zipped(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "<xml/>")
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.xlsx", zipped("[Content_Types].xml", "xl/workbook.xml"), "Excel"),
        ("a.csv", zipped("xl/workbook.xml"), "Excel"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0", "Excel"),
        ("a.docx", zipped("word/document.xml"), "Word"),
        ("a.pdf", b"%PDF-1.7\n%\xe2\xe3", "PDF"),
        ("a.txt", gzip.compress(b"cafe", mtime=0), "compressed"),
        ("a.bin", random.Random(0).randbytes(2000), "binary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_binary_file_is_named_for_what_it_is(tmp_path, name, content, cause):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause) as error:
        read(path)
    assert "--encoding" not in str(error.value)


FLOATS = st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | FLOATS | st.text(max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)


@given(st.lists(VALUES, max_size=4), st.sampled_from([None, 1]), st.integers(1, 9))
def test_a_json_document_is_parsed_wherever_its_blocks_end(items, indent, size):
    text = json.dumps([{"n": 1, "v": item} for item in items] + [12.5e-30] * 2, indent=indent)

    class Blocks:
        name, reading = "a.json", Reading()

        def blocks(self):
            return (text[at : at + size] for at in range(0, len(text), size))

    records = list(json_records.Document(Blocks(), read_ahead=1).records())
    assert records == [{"n": 1, "v": item} for item in items] + [{"text": 12.5e-30}] * 2


LINE = "ACGT" * 50
GROWING = {
    "array.json": lambda n: json.dumps([{"text": LINE}] * n),
    "wrapped.json": lambda n: json.dumps({"v": "a b", "set": {"data": [{"text": LINE}] * n}}),
    "chromosome.fa": lambda n: ">1\n" + f"{LINE}\n" * n,
    "chromosome.gb": lambda n: "LOCUS 1\nORIGIN\n" + f" 1 {LINE}\n" * n + "//",
    "a.fq": lambda n: f"@r\n{LINE}\n+\n{LINE}\n" * n,
    "a.conll": lambda n: f"{LINE} O\n\n" * n,
}


@pytest.mark.parametrize("name", GROWING)
def test_memory_is_flat_at_ten_times_the_size(tmp_path, name):
    # A sequence is read a million residues at a time, and a JSON object a quarter as much.
    characters = 2_500_000 if name.startswith("chromosome") else 600_000
    peaks = []
    for count in (characters // len(LINE), 10 * characters // len(LINE)):
        (path := tmp_path / name).write_text(GROWING[name](count))
        tracemalloc.start()
        size = sum(map(len, File(path, Reading())))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert size == count * len(LINE)
    assert peaks[1] < 2 * peaks[0]
