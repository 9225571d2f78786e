"""The columns of a task's texts and labels. They are named, or plainly the only ones."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...corpus.readers.column_choice import with_most_characters
from ...corpus.readers.records import Record, find_column, folded, is_number, items_in, prose_length
from ...corpus.readers.tags import mark_entities
from .advice import NeedsOptions

# Two columns of prose may be a pair, or a text and the reason for its label. These names tell.
_PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
)
LABELS = ("label", "labels")
_ID = re.compile(r"id|idx|index|unnamed: 0|")  # pandas writes the last two
_OTHER_ID = re.compile(r".*[_ ](id|idx|index)")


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
    """The label is the column that is named, or is called so, or is the only one beside the texts.

    An id is passed over. For words, it is the only other list, or the only one with entity tags.
    """

    def __init__(self, path: Path, rows: list[Record], named: Named) -> None:
        self._path, self._rows = path, rows
        self._names = list(dict.fromkeys(name for row in rows for name in row))
        called = next(filter(None, (find_column(self._names, name) for name in LABELS)), None)
        label = called if named.label is None else self._named(named.label)
        others = [name for name in self._names if name != label]
        self.texts = list(map(self._named, named.texts)) or self._texts(others, label)
        self.label = label or self._label([name for name in others if name not in self.texts])
        self.has_tags = self._holds_lists(self.label)
        if self.label in self.texts:
            raise ValueError(f"The column {self.label!r} of {path} cannot be text and label both.")

    def _named(self, name: str) -> str:
        if name.isdigit() and 1 <= int(name) <= len(self._names):
            return self._names[int(name) - 1]
        if (found := find_column(self._names, name)) is None:
            raise ValueError(f"{self._path} has no one column {name!r} among {self._names!r:.300}.")
        return found

    def _texts(self, others: list[str], label: str | None) -> list[str]:
        lists = list(filter(self._holds_lists, others))
        if self._holds_lists(label) if label else len(lists) > 1:
            words = find_column(lists, "tokens") or self._most_varied(lists)
            if words is None:
                raise ValueError(
                    f"{self._path} has lists of labels in {label!r}, and no list of tokens among "
                    f"{others!r:.300}. A text takes one label."
                )
            return [words]

        pairs = ([find_column(others, name) for name in names] for names in (*_PAIRS, ["text"]))
        chosen = next(([*filter(None, found)] for found in pairs if all(found)), [])
        prose = list(filter(self._holds_prose, others))
        if not chosen:
            cells = {name: self._cells(name) for name in prose or others if not self._is_id(name)}
            chosen = [*filter(None, [with_most_characters(cells)])] or prose[:1]
        if not chosen:
            raise ValueError(
                f"No column of {self._path} plainly holds the texts, among {self._names!r:.300}. "
                "Name it with --text_column."
            )
        if passed_over := [name for name in prose if name not in chosen]:
            found = sorted([*chosen, *passed_over], key=self._names.index)
            if len(chosen) == 1 and find_column(chosen, "text") is None:
                chosen = sorted(found, key=lambda name: len(str(self._cells(name))))[-2:]
            raise NeedsOptions(
                f"{self._path} has prose in {found!r:.300}, and a task reads one text or a pair.",
                text_column=sorted(chosen, key=self._names.index),
            )
        return chosen

    def _label(self, others: list[str]) -> str:
        candidates = [name for name in others if self._values(name) and not self._is_id(name)]
        lists = list(filter(self._holds_lists, candidates))
        entities = [name for name in lists if mark_entities(self._values(name))]
        if self._holds_lists(self.texts[0]) and lists:
            candidates = entities or lists
        if len(candidates) == 1:
            return candidates[0]
        if not candidates:
            raise ValueError(
                f"{self._path} has no column of labels among {self._names!r:.300}. Add one, or "
                "name it with --label_column."
            )
        raise NeedsOptions(
            f"The labels of {self._path} could be in any of {candidates!r:.300}.",
            label_column=max(reversed(candidates), key=self._likeness_to_labels),
        )

    def _likeness_to_labels(self, name: str) -> tuple[bool, ...]:
        """Only for the advice, which the user can see and change."""
        values = self._values(name)
        varies = len(values) > 1 and not _OTHER_ID.fullmatch(folded(name))
        are_scores = all(map(is_number, values)) and not all(map(str.isdigit, values))
        return varies, folded(name) == "upos", are_scores, len(values) <= 100

    # What a column holds

    def _is_id(self, name: str) -> bool:
        if self._holds_lists(name):  # CoNLL numbers a sentence's words
            numbers = [list(map(str, cell or ())) for cell in self._cells(name)]
            return all(own == [str(n + 1) for n in range(len(own))] for own in numbers)
        is_distinct = len(self._values(name)) == len(self._rows)
        return bool(_ID.fullmatch(folded(name)) or (is_distinct and _OTHER_ID.match(folded(name))))

    def _most_varied(self, names: list[str]) -> str | None:
        return max(names, key=lambda name: len(self._values(name)), default=None)

    def _holds_lists(self, name: str) -> bool:
        return any(isinstance(cell, list) for cell in self._cells(name))

    def _holds_prose(self, name: str) -> bool:
        """A class that takes a few words to name is none."""
        prose = {str(cell) for cell in self._cells(name) if prose_length(cell)}
        return len(prose) > len(self._rows) / 10

    def _cells(self, name: str) -> list[Any]:
        return [row.get(name) for row in self._rows]

    def _values(self, name: str) -> set[str]:
        return {str(item) for item in items_in(self._cells(name)) if item not in (None, "")}
