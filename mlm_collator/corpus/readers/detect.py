"""What a file plainly is, by its first lines or bytes, where its ending does not say."""

from __future__ import annotations

import json
import re
from itertools import islice

from . import sequences
from .reading import SAMPLE, Input
from .tables.header import cells_of
from .tags import is_plain_tag

_FEWEST = 3  # lines that must agree before they are taken for a table
_BINARY_FORMATS = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_LOCUS = r"^LOCUS +\S+ +\d+ (bp|aa)"
_OPENINGS = {
    "wikiextractor": r'<doc id=|\{"id": "\d+", ("revid": "\d*", )?"url": .*"title": ',
    "json": r'(\[\s*)?\{\s*"[^"\n]*"\s*:|\[\s*"[^"\n]*"\s*,\s*"',
    "fastq": r"@.*\n[A-Z.]+\n(?:[A-Z.]+\n)*\+",
    "fasta": r"(;.*\n)*(>.*\n(;.*\n)*([A-Z*.-]{5,}\n)+([A-Z*.-]+\n)?)+(>.*\n)?\Z",
    "genbank": _LOCUS + r"|ID {3}.*\d+ (BP|AA)\.\n",
    "conll": r"-DOCSTART-|(#.*\n)*1(-\d+)?(\t.*){9}\n|# (sent_id|newdoc|global.col)|#begin doc",
}
_UNREAD = {
    r"<\?xml|<mediawiki": "XML",
    r"<!doctype html|<html": "HTML",
    r"%PDF-": "PDF",
    r"\{\\rtf": "RTF",
    r"##fileformat=VCF|##gff-version|@(HD|SQ)\t": "genomic annotation",
    r"# STOCKHOLM|CLUSTAL ": "an alignment",
    r"(.*\n){0,3}.* V[23]000\n": "an SDF or MOL file. Convert it to SMILES",
}
_SIGNATURES = {
    rb"PK\x03\x04.*xl/|PK\x03\x04.*opendocument.spreadsheet": "an Excel workbook or the like. Save "
    "its sheet as CSV UTF-8",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV UTF-8 or plain text",
    rb"PK\x03\x04.*word/": "a Word document. Save it as plain text",
    rb"PK\x03\x04|7z\xbc\xaf|.{257}ustar": "an archive. Unpack it, and name the folder",
    rb"%PDF-": "a PDF. Extract its text first",
    rb"PAR1\x15": "a Parquet file. Pass --format parquet",
    rb"ARROW1|\xff{4}": "an Arrow file. Pass --format arrow",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed. Add .gz, .bz2, .xz or .zst to "
    "its name, as fits",
    rb"SQLite format|\x93NUMPY|\x89HDF|\x80[\x02-\x05]": "an SQLite, NumPy, HDF5 or pickle file. "
    "Export its texts as Parquet or JSON Lines",
}
HEAD = 2**13  # bytes


def format_of(file: Input, head: bytes) -> str:
    """The format's name. Records that no format reads are refused, and the rest is plain text."""
    if binary := [name for magic, name in _BINARY_FORMATS.items() if head.startswith(magic)]:
        return binary[0]
    lines = list(islice(filter(None, map(str.strip, file.blocks())), SAMPLE))
    opening = "".join(f"{line}\n" for line in lines)
    for name, pattern in _OPENINGS.items():
        if re.match(pattern, opening, re.I) and (name != "json" or _is_json(lines[0])):
            return name
    if re.search(_LOCUS, opening, re.M):  # below a release's header
        return "genbank"
    for pattern, kind in _UNREAD.items():
        if re.match(pattern, opening, re.I):
            raise _no_prose(file, f"is {kind}. Extract its texts first")
    return _table(file, lines) or "text"


def _is_json(line: str) -> bool:
    """Whether it is JSON or the start of some, unlike a text that opens with an example."""
    try:
        json.loads(line)
    except (ValueError, RecursionError) as error:
        return "Extra data" not in str(error)
    return True


def _table(file: Input, lines: list[str]) -> str | None:
    for name, separator in (("tsv", "\t"), ("csv", ","), ("csv", ";"), ("csv", "|")):
        header = cells_of(lines[0], separator) if lines and separator in lines[0] else []
        if header and file.reading.has_column(header) and all(" " not in c for c in header):
            return name
    if len(lines) < _FEWEST:
        return None
    if all(2 <= len(words) <= 5 and is_plain_tag(words[-1]) for words in map(str.split, lines)):
        return "conll"
    if sequences.notation([line.split()[0] for line in lines[1:]]) == "smiles":
        return "smiles"
    for name, separator in (("tsv", "\t"), ("csv", ","), ("csv", ";")):
        if all(separator in line for line in lines):
            header, *rows = (cells_of(line, separator) for line in lines)
            is_even = all(len(row) == len(header) > 1 for row in rows)
            is_labelled = any(all(cell.isdigit() for cell in own) for own in zip(*rows))  # noqa: B905
            if is_even and (name == "tsv" or is_labelled or all(map(str.isidentifier, header))):
                raise _no_prose(
                    file,
                    f"is a table, whose first line has the cells {header!r:.200}. Below a header, "
                    f"pass --format {name} and --text_column. For a token a line, --format conll",
                )
    return None


def _no_prose(file: Input, finding: str) -> ValueError:
    return ValueError(f"{file.name} {finding}. To train on it as it is, pass --format text.")


def binary_kind(head: bytes) -> str | None:
    """What a file that failed to decode is, and what to do. None if it may be text after all."""
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head, re.S):
            return kind
    for encoding in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        text = head.decode(encoding, "replace")[1:-1]  # less its mark, and half a character
        if "\ufffd" not in text and "".join(text.split()).isprintable():
            return None
    controls = len(re.findall(rb"[\x01-\x08\x0e-\x1a]", head))
    if controls > len(head) / 50:
        return "binary, and no text. Name the files that hold text"
    return None
