"""A task's examples, from any corpus format: texts with a label each, or tokens with tags."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import datasets

from . import files
from .reading import SAMPLE, Reading, Record
from .text_column import choose, find_column

_LABELS = ("label|tags", r"\w*(labels?|tags?)|intent|category|class|upos")
_TOKENS = ("tokens", "words|text|sentence")


class Example(NamedTuple):
    text: str | tuple[str, ...]  # or its words
    labels: tuple[str, ...]  # one, or one for each word

    @property
    def key(self) -> str:
        """Equal for copies of a text."""
        words = self.text.split() if isinstance(self.text, str) else self.text
        return " ".join(words).casefold()


def read(path: Path, reading: Reading, label_column: str | None) -> list[Example]:
    records = [each for each in _records(path, reading) if any(map(_is_filled, each.values()))]
    if not records:
        raise ValueError(f"{path} holds no examples.")
    label = _column(path, records[0], label_column, _LABELS, "labels", "label_column")
    examples = []
    if isinstance(records[0][label], list):
        tokens = _column(path, records[0], reading.column, _TOKENS, "tokens", "text_column")
        for number, record in enumerate(records, 1):
            words, tags = record.get(tokens), record.get(label)
            if not (isinstance(words, list) and isinstance(tags, list) and len(words) == len(tags)):
                raise ValueError(
                    f"Example {number} of {path} must have a list of tokens in {tokens!r} and as "
                    f"many tags in {label!r}. A whole text takes one label, and no list."
                )
            examples.append(Example(tuple(map(str, words)), tuple(map(_name, tags))))
    else:
        others = [{name: row[name] for name in row if name != label} for row in records]
        column = choose(str(path), others[:SAMPLE], reading)
        for record, rest in zip(records, others, strict=True):
            text = " ".join(column.read(str(path), [rest], reading))
            examples.append(Example(text, (_name(record.get(label)),)))
    for number, example in enumerate(examples, 1):
        if example.text and not all(example.labels):
            raise ValueError(f"Example {number} of {path} lacks a label: {example.key!r:.60}.")
    return [example for example in examples if example.text]


def _records(path: Path, reading: Reading) -> Iterator[Record]:
    for found in files.find(path, reading):
        is_saved = found.is_dir()
        yield from (
            datasets.load_from_disk(found) if is_saved else files.File(found, reading).records()
        )


def _is_filled(cell: Any) -> bool:
    return _name(cell) not in ("", "[]")


def _name(label: Any) -> str:
    return "" if label is None else str(label).strip()


def _column(
    path: Path, record: Record, given: str | None, usual: tuple[str, ...], what: str, option: str
) -> str:
    if (found := find_column(record, given, usual)) is None:
        raise ValueError(
            f"Expected one column of {what} in {path}, which has {list(record)}. Call it "
            f"{usual[0].replace('|', ' or ')}, or name it with mlm-collator task --{option}."
        )
    return found


def first_of_each_label(examples: list[Example], count: int) -> list[Example]:
    """Each example that has a label which fewer than `count` of those before it have."""
    kept, seen = [], Counter[str]()
    for example in examples:
        if any(seen[label] < count for label in example.labels):
            kept.append(example)
            seen.update(set(example.labels))
    return kept


def stratified_part(examples: list[Example], share: float) -> list[Example]:
    """About this share of each label's distinct texts. A sentence counts for its rarest tag."""
    counts = Counter(label for example in examples for label in example.labels)
    strata = defaultdict(list)
    for example in {example.key: example for example in examples}.values():
        strata[min(example.labels, key=counts.__getitem__)].append(example)
    part, owed, random = [], 0.5, Random(0)
    for members in strata.values():
        owed += share * len(members)
        part += random.sample(members, taken := min(int(owed), len(members) - 1))
        owed -= taken
    return part


def without(examples: list[Example], others: list[Example]) -> list[Example]:
    """Those whose text is none of the others'."""
    keys = {example.key for example in others}
    return [example for example in examples if example.key not in keys]
