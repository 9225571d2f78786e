"""A task: its kind, and its examples to train on, to choose a rate on and to test on."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ...checks import integer
from ...corpus.readers.reading import Reading
from .advice import with_all_advice
from .columns import Named
from .examples import (
    Example,
    first_of_each_label,
    labels_in,
    read_examples,
    respelled,
    stratified_part,
    without,
)
from .labels import DECLARED, Kind, of_texts, of_words

PathLike = str | os.PathLike[str]

_HELD_OUT = 0.2  # of the training file, to test on if there is no other; and to choose rates on
_MOST_TO_CHOOSE_ON = 2000  # examples
_SHOWN_LABELS = 5


@dataclass(frozen=True)
class Task:
    kind: Kind
    train: list[Example]
    validation: list[Example]  # to choose a learning rate on. It may be a part of `train`.
    test: list[Example]
    notes: tuple[str, ...] = field(default=(), compare=False)  # what was read and left out

    @classmethod
    def read(
        cls,
        train_file: PathLike,
        test_file: PathLike | None = None,
        *,
        examples_per_label: int | None = None,
        text_column: str | int | Sequence[str | int] | None = None,
        label_column: str | int | None = None,
        metric: str | None = None,
        encoding: str = "utf-8",
        separator: str | None = None,
        quotes: bool | None = None,
    ) -> Task:
        """The arguments are `evaluate_task`'s."""
        if metric not in (None, *DECLARED):
            raise ValueError(f"metric must be one of {DECLARED}, got {metric!r}.")
        options = {"text_column": text_column, "label_column": label_column, "metric": metric}
        options |= {"encoding": encoding, "separator": separator, "quotes": quotes}
        whole = with_all_advice(partial(_read_files, train_file, test_file), options)
        kind, pool = whole.kind, whole.train
        if len(labels := labels_in(pool)) < 2:
            raise ValueError(f"A task needs two labels or more, and {train_file} has {labels}.")
        if test_file is None:
            test = stratified_part(pool, _HELD_OUT, are_numbers=kind is Kind.NUMBERS)
            pool = without(pool, test)
        else:
            whole = whole.tested_on(without(whole.test, pool), "are in the training file too")
            test = whole.test
            if kind is not Kind.NUMBERS:
                _check_labels(test, pool, test_file)

        train = pool
        if examples_per_label is not None:
            if kind is Kind.NUMBERS:
                raise ValueError(
                    "These labels are numbers, so --examples_per_label has no meaning."
                )
            train = first_of_each_label(pool, integer("examples_per_label", examples_per_label, 1))
        spare = without(pool, train)
        source, share = (spare, 0.5) if len(spare) > len(train) else (train, _HELD_OUT)
        share = min(share, _MOST_TO_CHOOSE_ON / len(source))
        validation = stratified_part(source, share, are_numbers=kind is Kind.NUMBERS)
        if not (test and validation):
            raise ValueError(
                f"{train_file} has too few examples of each label to hold some out. Add more."
            )
        return cls(kind, train, validation, test, whole.notes)

    @cached_property
    def classes(self) -> list[str]:
        """Every label. Those that a model can learn come first."""
        return [*dict.fromkeys([*labels_in(self.train), *labels_in(self.validation + self.test)])]

    @property
    def description(self) -> str:
        count = len(labels_in(self.train))
        unit = "pair of texts" if len(self.train[0].whole_texts) == 2 else "text"
        return {
            Kind.CLASSES: f"one of {count:,} classes for each {unit}",
            Kind.NUMBERS: f"a number for each {unit}",
            Kind.TAGS: f"one of {count:,} tags for each word",
            Kind.ENTITIES: "entities, found by a tag for each word",
        }[self.kind]

    def tested_on(self, fresh: list[Example], why_not_the_others: str) -> Task:
        if not fresh:
            raise ValueError(
                f"All test texts {why_not_the_others}. Give a test file with other texts."
            )
        if len(fresh) == len(self.test):
            return self
        note = (
            f"{len(self.test) - len(fresh):,} of the {len(self.test):,} test texts "
            f"{why_not_the_others}, so they are left out of the test."
        )
        warnings.warn(note, stacklevel=2)
        return replace(self, test=fresh, notes=(*self.notes, note))


def _read_files(train_file: PathLike, test_file: PathLike | None, **options: Any) -> Task:
    """The files as they are, with nothing held out yet."""
    reading = Reading.of_table(options["encoding"], options["separator"], options["quotes"])
    named = Named.of(options["text_column"], options["label_column"])
    paths = [train_file] if test_file is None else [train_file, test_file]
    files = [read_examples(Path(path), reading, named) for path in paths]
    first = files[0].examples[0]
    _check_alike(files[-1].examples[0], first, paths[-1])

    counts = _label_counts(each for file in files for each in file.examples)
    if first.has_tags:
        kind, spelling = of_words(counts, options["metric"])
    else:
        has_semicolons = any(file.has_semicolons for file in files)
        kind, spelling = of_texts(counts, options["metric"], has_semicolons=has_semicolons)
    train, *test = (respelled(file.examples, spelling) for file in files)
    notes = (*(file.summary for file in files), _describe_labels(kind, train))
    return Task(kind, train, [], test[0] if test else [], notes)


def _label_counts(examples: Iterable[Example]) -> Counter[str]:
    return Counter(label for example in examples for label in example.labels)


def _describe_labels(kind: Kind, examples: list[Example]) -> str:
    counts = _label_counts(examples)
    if kind is Kind.NUMBERS:
        lowest, highest = min(map(float, counts)), max(map(float, counts))
        return f"The training file's labels run from {lowest:g} to {highest:g}."
    shown = [f"{label[:60]!r} {count:,}" for label, count in counts.most_common(_SHOWN_LABELS)]
    more = f", and {len(counts) - len(shown):,} more" if len(counts) > len(shown) else ""
    return f"The training file's commonest labels: {', '.join(shown)}{more}."


def _check_alike(test: Example, train: Example, file: PathLike) -> None:
    if test.has_tags != train.has_tags:
        raise ValueError(f"One of {file} and the training file has labels, and the other tags.")
    if len(test.whole_texts) != len(train.whole_texts):
        raise ValueError(f"One of {file} and the training file has pairs, and the other does not.")


def _check_labels(test: list[Example], train: list[Example], file: PathLike) -> None:
    if unseen := sorted({*labels_in(test)} - {*labels_in(train)}):
        lack = f"{file} has {len(unseen)} label(s) that the training file lacks: {unseen!r:.100}."
        if unseen == labels_in(test):
            raise ValueError(f"{lack} Spell the labels alike in both.")
        warnings.warn(f"{lack} Every model gets them wrong.", stacklevel=2)
