"""FASTA, FASTQ and GenBank -> records with a `name`, and the sequence as `text`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice

from .reading import Input
from .records import Record
from .smiles import has_only_smiles_symbols

_RESIDUES = re.compile(r"[A-Z*-]{10,}|[ACGTUNacgtun-]{10,}")
_LONGEST = 60 * 2**14  # residues in a text, so that a chromosome need not fit in memory
_LINES = 256  # that are joined at a time


def notation(texts: Sequence[str]) -> str | None:
    """The tokenizer type for these texts, if nearly all are molecules, or DNA or proteins."""
    molecules = [text for text in texts if has_only_smiles_symbols(text)]
    has_carbon = sum(bool(re.search(r"C[C(\d=O]|c[c\d]", text)) for text in molecules)
    if len(molecules) > 0.9 * len(texts) and has_carbon > 0.3 * len(texts):
        return "smiles"
    is_sequence = sum(bool(_RESIDUES.fullmatch(text)) for text in texts) > 0.9 * len(texts)
    return "character" if is_sequence else None


def _filled(file: Input) -> Iterator[tuple[int, str]]:
    return ((n, line) for n, line in enumerate(map(str.strip, file.lines()), 1) if line)


def _stretches(name: str, lines: Iterable[str]) -> Iterator[Record]:
    """A sequence without its line breaks and spaces. A very long one gives several records."""
    text, lines = "", iter(lines)
    while more := "".join(islice(lines, _LINES)):
        text += "".join(more.split())
        if len(text) > _LONGEST:
            *full, text = (text[at : at + _LONGEST] for at in range(0, len(text), _LONGEST))
            yield from ({"name": name, "text": each} for each in full)
    yield {"name": name, "text": text}


def fasta(file: Input) -> Iterator[Record]:
    name = None
    lines = (line for _, line in _filled(file) if line[0] != ";")
    for is_header, group in groupby(lines, lambda line: line[0] == ">"):
        if is_header:
            *_, name = (line[1:] for line in group)
        elif name is None:
            raise ValueError(
                f"{file.name} does not open with a FASTA header, such as >name. If it holds a "
                "sequence a line, pass --format text."
            )
        else:
            yield from _stretches(name, group)


def fastq(file: Input) -> Iterator[Record]:
    """Qualities are told by their number, as a line of them may open with @ or +."""
    lines = _filled(file)
    for number, header in lines:
        read, separator = "", ""
        for _, line in lines if header.startswith("@") else ():
            if line.startswith(("+", "@")):
                separator = line[0]
                break
            read += line
        qualities = 0
        while separator == "+" and qualities < len(read) and (more := next(lines, None)):
            qualities += len(more[1])
        if separator != "+" or qualities != len(read):
            raise ValueError(
                f"Line {number} of {file.name} opens no whole FASTQ record: @name, a sequence, + "
                "and a quality for each base. If it holds a sequence a line, pass --format text."
            )
        yield {"name": header[1:], "text": read}


def genbank(file: Input) -> Iterator[Record]:
    """GenBank's and EMBL's flat files. Their letter case means nothing, so it is FASTA's here."""
    name, lines = None, file.lines()

    def residues() -> Iterator[str]:
        for line in lines:
            if line.lstrip().startswith("//"):
                return
            yield re.sub(r"\d+", "", line).upper()
        raise ValueError(f"{file.name} ends within the record {name}, with no //. Copy it again.")

    for line in lines:
        keyword, *rest = [""] if line[0].isspace() else line.split()
        if keyword.upper() in ("LOCUS", "ID"):
            name = "".join(rest[:1]).rstrip(";")
        elif keyword.upper() in ("ORIGIN", "SQ"):
            yield from _stretches(name or "", residues())
    if name is None and any(map(str.strip, file.lines())):
        raise ValueError(f"{file.name} has no GenBank record, which opens with LOCUS.")
