"""The columns of a task's texts and labels. They are named, or plainly the only ones."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...corpus.readers.conll import ENTITY_TAG
from ...corpus.readers.records import Record, find_column, folded, prose_length

_PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
)
_TEXTS = ("text", "sentence")
_WORDS = ("tokens", "words", *_TEXTS)
_LABELS = re.compile(r"\w*(labels?|tags?)|intent|category|class|upos")
USUAL_NAMES = ("label", *(name for pair in _PAIRS for name in pair))
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")


class Named(NamedTuple):
    """The columns that the user has named. Each is a name, or a number that counts from 1."""

    texts: tuple[str, ...] = ()
    label: str | None = None

    @classmethod
    def of(cls, text: str | int | Sequence[str | int] | None, label: str | int | None) -> Named:
        texts = [text] if isinstance(text, str | int) else list(text or ())
        if len(texts) > 2:
            raise ValueError(f"A task reads one text column or a pair, got {texts}.")
        return cls(tuple(map(str, texts)), None if label is None else str(label))

    @property
    def all(self) -> tuple[str, ...]:
        return self.texts if self.label is None else (*self.texts, self.label)


class Columns:
    def __init__(self, path: Path, rows: list[Record], named: Named) -> None:
        self._path, self._rows = path, rows
        self._names = list(dict.fromkeys(name for row in rows for name in row))
        self.label = self._label() if named.label is None else self._named(named.label)
        self.has_tags = self._holds_lists(self.label)
        others = [name for name in self._names if name != self.label]
        if named.texts:
            self.texts = [self._named(name) for name in named.texts]
        else:
            self.texts = [self._words(others)] if self.has_tags else self._texts(others)
        if self.label in self.texts:
            raise ValueError(f"The column {self.label!r} of {path} cannot be text and label both.")

    def _named(self, name: str) -> str:
        if name.isdigit() and 1 <= int(name) <= len(self._names):
            return self._names[int(name) - 1]
        if (found := find_column(self._names, name)) is None:
            raise ValueError(f"{self._path} has no one column {name!r} among {self._names!r:.300}.")
        return found

    def _label(self) -> str:
        exact = find_column(self._names, "label")
        if exact is not None and not self._holds_lists(exact):
            return exact
        candidates = [
            name
            for name in self._names
            if _LABELS.fullmatch(folded(name)) or self._holds_entity_tags(name)
        ]
        if not candidates and "tokens" in self._names:  # CoNLL, whose columns have no names
            candidates = [
                name
                for name in self._names
                if name != "tokens" and self._holds_lists(name) and not self._holds_numbers(name)
            ]
        if len(candidates) != 1:
            raise self._unclear("labels", candidates, "--label_column")
        return candidates[0]

    def _words(self, others: list[str]) -> str:
        found = (find_column(others, usual) for usual in _WORDS)
        lists = [name for name in found if name is not None and self._holds_lists(name)]
        if not lists:
            raise ValueError(
                f"{self._path} has lists of labels in {self.label!r}, and no list of tokens among "
                f"{others!r:.300}. A text takes one label. If there are tokens, name their column "
                "with --text_column."
            )
        return lists[0]

    def _texts(self, others: list[str]) -> list[str]:
        chosen = self._by_usual_names(others)
        if not chosen:
            chosen = [name for name in others if self._holds_strings(name)]
            if len(chosen) != 1:
                raise self._unclear("texts, or a pair", chosen, "--text_column")
        if prose := [name for name in others if name not in chosen and self._holds_prose(name)]:
            raise self._unclear("texts, or a pair", [*chosen, *prose], "--text_column")
        return chosen

    def _by_usual_names(self, others: list[str]) -> list[str]:
        for usual in (*_PAIRS, *((name,) for name in _TEXTS)):
            found = [name for each in usual if (name := find_column(others, each)) is not None]
            if len(found) == len(usual):
                return found
        return []

    def _unclear(self, what: str, candidates: list[str], flag: str) -> ValueError:
        return ValueError(
            f"Expected one column of {what} in {self._path}, which has "
            f"{candidates or self._names!r:.300}. Choose with {flag}, by name or by number. With "
            "numbers, a table needs no header."
        )

    # What a column holds

    def _holds_lists(self, name: str) -> bool:
        return any(isinstance(row.get(name), list) for row in self._rows)

    def _holds_strings(self, name: str) -> bool:
        has_strings = any(isinstance(row.get(name), str) for row in self._rows)
        return has_strings and not self._holds_numbers(name)

    def _holds_prose(self, name: str) -> bool:
        return sum(prose_length(row.get(name)) > 0 for row in self._rows) > len(self._rows) / 10

    def _holds_numbers(self, name: str) -> bool:
        return all(NUMBER.fullmatch(value) for value in self._values(name))

    def _holds_entity_tags(self, name: str) -> bool:
        if not self._holds_lists(name):
            return False
        values = self._values(name) - {"_", "*"}  # which CoNLL-U Plus has for "none"
        return bool(values - {"O"}) and all(map(ENTITY_TAG.fullmatch, values))

    def _values(self, name: str) -> set[str]:
        cells = (row.get(name) for row in self._rows)
        lists = (cell if isinstance(cell, list) else [cell] for cell in cells)
        return {str(item) for items in lists for item in items if item not in (None, "")}
