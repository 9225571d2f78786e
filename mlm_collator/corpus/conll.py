"""CoNLL columns -> a record for each sentence, with its `text`, `tokens` and `tags`.

A token has a line, and a blank line ends a sentence. The word is in the first column or, where the
tokens are numbered, in the one after the number. The tag is CoNLL-U's UPOS, or the last column.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain, groupby, islice
from statistics import mode

from .reading import SAMPLE, Input, Record

_NUMBER = re.compile(r"\d+([-.]\d+)?")  # 3-4 spans the words of a contraction; 3.1 is an elision
_NO_TOKEN = re.compile("#|-DOCSTART-", re.I)  # or a hashtag, which a sample can spare
_UD_WIDTH, _UPOS = 10, 3


def records(file: Input) -> Iterator[Record]:
    numbered = enumerate(map(str.strip, file.lines()), 1)
    blocks = (list(block) for filled, block in groupby(numbered, lambda x: bool(x[1])) if filled)
    start = list(islice(blocks, SAMPLE))
    lines = [line for block in start for _, line in block if not _NO_TOKEN.match(line)]
    separator = "\t" if all("\t" in line for line in lines) else None
    table = [line.split(separator) for line in lines]
    width = mode(map(len, table)) if table else 0
    # CoNLL-2012 has the document and its part before the number.
    counters = (at for at in (0, 2) if all(_is_numbered(cells, at) for cells in table))
    word = next(counters, -1) + 1

    for block in chain(start, blocks):
        text, rows = None, []
        for number, line in block:
            cells = [cell.strip() for cell in line.split(separator)]
            if line[0] == "#" and (word or len(cells) != width or " = " in line):
                found = re.match(r"#\s*text\s*=(.*)", line, re.I)
                text = found[1].strip() if found else text
            elif cells[0].upper() != "-DOCSTART-":
                rows.append(cells)
                is_counted = not word or _is_numbered(cells, word - 1)
                if len(cells) != len(rows[0]) or not is_counted:
                    raise ValueError(
                        f"Line {number} of {file.name} has other columns than the lines before "
                        f"it: {line!r:.60}. CoNLL has a token a line."
                    )
                if word and len(rows) == 1 and not re.match(r"[01]\b", cells[word - 1]):
                    raise ValueError(
                        f"Line {number} of {file.name} follows a blank line, but is not the first "
                        "token of a sentence. Keep blank lines only between sentences."
                    )
        if rows:
            yield _sentence(rows, word, text)


def _is_numbered(cells: list[str], at: int) -> bool:
    return len(cells) > at + 1 and bool(_NUMBER.fullmatch(cells[at].strip()))


def _sentence(rows: list[list[str]], word: int, text: str | None) -> Record:
    words = [row for row in rows if not word or row[word - 1].isdigit()]
    sentence = {"text": text or _spelled(rows, word), "tokens": [row[word] for row in words]}
    if len(rows[0]) > word + 1:
        at = _UPOS if word == 1 and len(rows[0]) == _UD_WIDTH else -1
        sentence["tags"] = [row[at] for row in words]
    return sentence


def _spelled(rows: list[list[str]], word: int) -> str:
    """The sentence as it was written, with its contractions and spaces."""
    parts, spelled_up_to = [], -1
    for at, row in enumerate(rows):
        first, _, last = (row[word - 1] if word else str(at)).partition("-")
        if first.isdigit() and int(first) > spelled_up_to:
            parts += [row[word], "" if "spaceafter=no" in row[-1].lower() else " "]
            spelled_up_to = int(last or first)
    return "".join(parts).rstrip()
