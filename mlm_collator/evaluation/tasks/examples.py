"""A task's examples, read from its file, and the ways to divide them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from ...corpus.copies.keys import copy_key
from ...corpus.readers.reading import Reading
from ...corpus.readers.records import Record, is_number
from .columns import Columns, Named
from .table import is_filled, read_table


@dataclass(frozen=True)
class Example:
    texts: tuple[str, ...]  # one or a pair; or with tags, a sentence's words
    labels: tuple[str, ...]  # one, or with tags one for each word
    has_tags: bool = False

    @property
    def whole_texts(self) -> tuple[str, ...]:
        return (" ".join(self.texts),) if self.has_tags else self.texts

    @cached_property
    def key(self) -> tuple[int, ...]:
        """Equal for copies of a text, or of a pair in either order."""
        return tuple(sorted(map(copy_key, self.whole_texts)))


class TaskFile(NamedTuple):
    examples: list[Example]
    summary: str  # what was read, and what was left out
    has_semicolons: bool


def read_examples(path: Path, reading: Reading, named: Named) -> TaskFile:
    table = read_table(path, reading, named)
    columns = Columns(path, table.rows, named)
    make = _tagged_sentence if columns.has_tags else _labelled_text
    examples = []
    for number, row in enumerate(table.rows, 1):
        place = f"Example {number} of {path}"
        example = make(place, row, columns)
        if any(example.texts):
            if not all(example.labels):
                raise ValueError(f"{place} lacks a label: {example.whole_texts[0]!r:.60}.")
            examples.append(example)
    if not examples:
        raise ValueError(f"{path} has no text in {columns.texts}.")

    texts = " and ".join(map(repr, columns.texts))
    parts = [f"{len(examples):,} examples, with texts in {texts} and labels in {columns.label!r}"]
    left_out = {"with no text": len(table.rows) - len(examples), "of totals": table.totals}
    parts += [f"{count:,} row(s) {why} left out" for why, count in left_out.items() if count]
    return TaskFile(examples, f"Read {path.name}: {'; '.join(parts)}.", table.has_semicolons)


def respelled(examples: list[Example], spelling: dict[str, str]) -> list[Example]:
    return [replace(each, labels=tuple(spelling[x] for x in each.labels)) for each in examples]


def _labelled_text(place: str, row: Record, columns: Columns) -> Example:
    label = label_of(row.get(columns.label))
    if label.startswith("[") and label.endswith("]"):
        raise ValueError(
            f"{place} has a list of labels in {columns.label!r}: {label:.60}. A text takes one."
        )
    return Example(tuple(_text_of(row.get(name)) for name in columns.texts), (label,))


def _tagged_sentence(place: str, row: Record, columns: Columns) -> Example:
    words, tags = row.get(columns.texts[0]), row.get(columns.label)
    are_lists = isinstance(words, list) and isinstance(tags, list)
    if not are_lists or len(words or ()) != len(tags or ()) or len(columns.texts) > 1:
        raise ValueError(
            f"{place} must have one list of tokens in {columns.texts} and as many tags in "
            f"{columns.label!r}. A whole text takes one label, and no list."
        )
    return Example(tuple(map(str, words or ())), tuple(map(label_of, tags or ())), has_tags=True)


def _text_of(cell: Any) -> str:
    if isinstance(cell, list):  # its words
        return " ".join(map(str, cell))
    if isinstance(cell, bytes):
        return cell.decode()
    return str(cell) if is_filled(cell) else ""


def label_of(cell: Any) -> str:
    """One spelling for each meaning: `1.0` is `1`, and `TRUE` is `true`. Empty if there is none."""
    label = str(cell).strip() if is_filled(cell) else ""
    if is_number(label):
        if label.lstrip("+-").isdigit():
            return str(int(label))
        return str(int(float(label))) if float(label).is_integer() else repr(float(label))
    return label.lower() if label.lower() in ("true", "false") else label


def labels_in(examples: Iterable[Example]) -> list[str]:
    return sorted({label for example in examples for label in example.labels})


def first_of_each_label(examples: list[Example], count: int) -> list[Example]:
    """Each example that has a label which fewer than `count` of those before it have."""
    kept, seen = [], Counter[str]()
    for example in examples:
        if any(seen[label] < count for label in example.labels):
            kept.append(example)
            seen.update(set(example.labels))
    return kept


def stratified_part(examples: list[Example], share: float, *, are_numbers: bool) -> list[Example]:
    """About this share of the distinct texts of each stratum, each with all of its copies."""
    stratum_of = _deciles(examples) if are_numbers else _rarest_label(examples)
    strata = defaultdict(list)
    for example in {example.key: example for example in examples}.values():
        strata[stratum_of(example)].append(example.key)
    keys, owed, random = set(), 0.5, Random(0)
    for members in strata.values():
        owed += share * len(members)
        taken = min(int(owed), len(members) - 1)  # one stays to learn from
        keys.update(random.sample(members, taken))
        owed -= taken
    return [example for example in examples if example.key in keys]


def _rarest_label(examples: list[Example]) -> Callable[[Example], Hashable]:
    counts = Counter(label for example in examples for label in example.labels)
    return lambda example: min(example.labels, key=counts.__getitem__)


def _deciles(examples: list[Example]) -> Callable[[Example], Hashable]:
    ordered = sorted(labels_in(examples), key=float)
    strata = max(min(len(ordered) // 5, 10), 1)
    decile = {label: strata * rank // len(ordered) for rank, label in enumerate(ordered)}
    return lambda example: decile[example.labels[0]]


def without(examples: list[Example], others: list[Example]) -> list[Example]:
    """Those whose text is none of the others'."""
    keys = {example.key for example in others}
    return [example for example in examples if example.key not in keys]
