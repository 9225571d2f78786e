"""The table of formats. A format's reader turns a file into records, which are plain dicts.

To add a format, write its reader and give it a line in `FORMATS`. `detect.py` tells the format
where the ending does not, and `column_choice.py` finds the text in records that have columns.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple
from xml.sax.saxutils import unescape

from . import conll, json_records, sequences, smiles
from .reading import Input, Reading
from .records import Record
from .tables import columnar, delimited
from .tables.header import SEPARATORS


def plain_texts(lines: Iterable[str], reading: Reading) -> Iterable[str]:
    if reading.sample_by == "document":
        return ["".join(lines)]
    if reading.sample_by == "paragraph":
        return ("".join(paragraph) for _, paragraph in groupby(lines, str.isspace))
    return lines


def _plain(file: Input) -> Iterator[Record]:
    texts = plain_texts(file.lines(), file.reading)
    return ({"text": text.rstrip()} for text in texts if text.strip())


def _wikiextractor(file: Input) -> Iterator[Record]:
    """Its `<doc>` output or its JSON. An article is read as plain text, without its title."""
    is_json = next(filter(None, map(str.strip, file.blocks())), "").startswith("{")
    for article in json_records.records(file) if is_json else _docs(file):
        title, body = (
            unescape(article.get(key) or "", {"&quot;": '"'}) for key in ("title", "text")
        )
        first, _, rest = body.lstrip().partition("\n")
        lines = re.findall(".*\n?", rest if first.strip() == title.strip() else body)
        yield from ({"title": title, "text": text} for text in plain_texts(lines, file.reading))


def _docs(file: Input) -> Iterator[Record]:
    title = None
    lines: list[str] = []
    for number, line in enumerate(file.lines(), 1):
        if tag := re.fullmatch(r'\s*<doc\b(?:.*?title="(.*)")?.*>\s*', line, re.I):
            yield {"title": title, "text": "".join(lines)}
            title, lines = tag[1] or "", []
        elif title is None and line.strip():
            raise ValueError(f"Line {number} of {file.name} is in no <doc> of WikiExtractor's.")
        elif line.strip().lower() != "</doc>":
            lines.append(line)
    yield {"title": title, "text": "".join(lines)}


class Format(NamedTuple):
    read: Callable[..., Iterator[Record]]
    endings: str
    has_columns: bool = False  # if not, each record has its text as "text"
    tokenizer_type: str | None = None  # that fits what is not prose


FORMATS = {
    "text": Format(_plain, ".txt .text"),
    "csv": Format(partial(delimited.records, separators=SEPARATORS["csv"]), ".csv", True),
    "tsv": Format(partial(delimited.records, separators=SEPARATORS["tsv"]), ".tsv .tab", True),
    "json": Format(json_records.records, ".jsonl .ndjson .json", True),
    "jsonl": Format(json_records.records, "", True),
    "parquet": Format(columnar.parquet, ".parquet .pq", True),
    "arrow": Format(columnar.arrow, ".arrow .feather", True),
    "conll": Format(conll.records, ".conllu .conll .conllx .iob .iob2 .bio"),
    "wikiextractor": Format(_wikiextractor, ""),
    "fasta": Format(sequences.fasta, ".fasta .fa .faa .fna .ffn .fas", False, "character"),
    "fastq": Format(sequences.fastq, ".fastq .fq", False, "character"),
    "genbank": Format(sequences.genbank, ".gb .gbk .gbff .genbank .gpff .embl", False, "character"),
    "smiles": Format(smiles.records, ".smi .smiles .ism", False, "smiles"),
}

ENDINGS = {ending: name for name, each in FORMATS.items() for ending in each.endings.split()}
