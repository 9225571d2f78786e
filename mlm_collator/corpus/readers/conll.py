"""CoNLL columns -> a record for each sentence: its `text`, its `tokens` and its other columns.

A token has a line, and a blank line ends a sentence. The word is in the first column or, where the
tokens are numbered, in the one after the number. Any other column is named by its number, unless
the file is CoNLL-U or names it in `# global.columns`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice
from statistics import mode

from .reading import SAMPLE, Input
from .records import Record
from .tags import is_plain_tag

Block = list[tuple[int, str]]  # the lines between two blank ones, each with its number

_NUMBER = re.compile(r"\d+([-.]\d+)?")  # 3-4 spans the words of a contraction; 3.1 is an elision
_NO_TOKEN = re.compile("#|-DOCSTART-", re.I)  # or a hashtag, which a sample can spare
_CONLL_U = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")


@dataclass(frozen=True)
class Layout:
    separator: str | None  # None is any white space
    names: tuple[str, ...]  # of the columns
    counter: int | None  # the column that numbers the tokens
    word: int
    last_cells: frozenset[str]  # that the first tokens have

    @classmethod
    def of(cls, start: list[Block]) -> Layout:
        lines = [line for block in start for _, line in block]
        tokens = [line for line in lines if not _NO_TOKEN.match(line)]
        separator = "\t" if all("\t" in line for line in tokens) else None
        table = [[cell.strip() for cell in line.split(separator)] for line in tokens]
        width = mode(map(len, table)) if table else 0

        # CoNLL-2012 has the document and its part before the number.
        counters = [at for at in (0, 2) if all(_is_numbered(cells, at) for cells in table)]
        counter = counters[0] if counters else None
        word = 0 if counter is None else counter + 1
        names = _declared_names(lines)
        if len(names) != width:
            is_conll_u = counter == 0 and width == len(_CONLL_U)
            names = _CONLL_U if is_conll_u else tuple(str(at + 1) for at in range(width))
        if "form" in names:
            word = names.index("form")
        elif width > 1 and _are_entity_tags([cells[0] for cells in table]):
            word = 1  # as in MIT's movie and restaurant corpora
        last_cells = frozenset(cells[-1] for cells in table)
        return cls(separator, names, counter, word, last_cells)

    def is_comment(self, line: str, cells: list[str], *, opens_sentence: bool) -> bool:
        """A line that opens with # may also be a hashtag's, or that sign's."""
        if not line.startswith("#"):
            return False
        if self.counter is not None or len(cells) != len(self.names) or " = " in line:
            return True
        if not opens_sentence or cells[0] != "#":
            return False
        return not (cells[-1] in self.last_cells or is_plain_tag(cells[-1]))


def records(file: Input) -> Iterator[Record]:
    lines = enumerate(map(str.strip, file.lines()), 1)
    blocks = (list(block) for filled, block in groupby(lines, lambda each: bool(each[1])) if filled)
    start = list(islice(blocks, SAMPLE))
    layout = Layout.of(start)

    for block in chain(start, blocks):
        text = None
        rows: list[list[str]] = []
        for number, line in block:
            cells = [cell.strip() for cell in line.split(layout.separator)]
            if layout.is_comment(line, cells, opens_sentence=not rows):
                if found := re.match(r"#\s*text\s*=(.*)", line, re.I):
                    text = found[1].strip()
            elif cells[0].upper() != "-DOCSTART-":
                rows.append(cells)
                _check(rows, layout, file, number)
        if rows:
            yield _sentence(rows, layout, text)


def _check(rows: list[list[str]], layout: Layout, file: Input, number: int) -> None:
    """Check a sentence's latest token. CoNLL-2012 has another width in each sentence."""
    cells, counter = rows[-1], layout.counter
    is_numbered = counter is None or _is_numbered(cells, counter)
    if len(cells) != len(rows[0]) or len(cells) <= layout.word or not is_numbered:
        raise ValueError(
            f"Line {number} of {file.name} has other columns than the lines before it: "
            f"{' '.join(cells)!r:.60}. CoNLL has a token a line."
        )
    if counter is not None and len(rows) == 1 and not re.match(r"[01]\b", cells[counter]):
        raise ValueError(
            f"Line {number} of {file.name} follows a blank line, but is not the first token of a "
            "sentence. Keep blank lines only between sentences."
        )


def _declared_names(lines: list[str]) -> tuple[str, ...]:
    for line in lines:
        if found := re.match(r"#\s*global\.columns\s*=(.*)", line, re.I):
            return tuple(found[1].lower().split())
    return ()


def _are_entity_tags(cells: list[str]) -> bool:
    return all(map(is_plain_tag, cells)) and len(set(cells)) > 1


def _is_numbered(cells: list[str], at: int) -> bool:
    return len(cells) > at + 1 and bool(_NUMBER.fullmatch(cells[at]))


def _sentence(rows: list[list[str]], layout: Layout, text: str | None) -> Record:
    """The columns come in the file's order, and then the text."""
    counter = layout.counter
    words = rows if counter is None else [row for row in rows if row[counter].isdigit()]
    sentence: Record = {}
    for at, cells in enumerate(zip(*words, strict=True)):
        name = layout.names[at] if at < len(layout.names) else str(at + 1)
        sentence["tokens" if at == layout.word else name] = list(cells)
    return sentence | {"text": text or _spelled(rows, layout)}


def _spelled(rows: list[list[str]], layout: Layout) -> str:
    """The sentence as it was written, with its contractions and spaces."""
    parts, spelled_up_to = [], -1
    for at, row in enumerate(rows):
        number = str(at) if layout.counter is None else row[layout.counter]
        first, _, last = number.partition("-")
        if first.isdigit() and int(first) > spelled_up_to:
            parts += [row[layout.word], "" if "spaceafter=no" in row[-1].lower() else " "]
            spelled_up_to = int(last or first)
    return "".join(parts).rstrip()
