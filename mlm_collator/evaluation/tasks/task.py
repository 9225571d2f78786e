"""A task: its kind, and its examples to train on, to choose a rate on and to test on."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from pathlib import Path

from ...checks import integer
from ...corpus.readers.reading import Reading
from .columns import NUMBER, Named
from .examples import (
    Example,
    first_of_each_label,
    labels_in,
    read_examples,
    stratified_part,
    without,
)

PathLike = str | os.PathLike[str]

_HELD_OUT = 0.2  # of the training file, to test on if there is no other; and to choose rates on
_MOST_TO_CHOOSE_ON = 2000  # examples
_ENTITY_TAG = re.compile(r"[O_*]|[BIESLU](-.+)?")


class Kind(Enum):
    CLASSES = "classes"
    NUMBERS = "numbers"
    TAGS = "tags"
    ENTITIES = "entities"

    @classmethod
    def of(cls, examples: list[Example]) -> Kind:
        labels = labels_in(examples)
        if examples[0].has_tags:
            has_outside_or_type = "O" in labels or any("-" in label for label in labels)
            are_entities = has_outside_or_type and all(map(_ENTITY_TAG.fullmatch, labels))
            return cls.ENTITIES if are_entities else cls.TAGS
        numbers = [label for label in labels if NUMBER.fullmatch(label)]
        if all(float(number).is_integer() for number in numbers):
            return cls.CLASSES
        if len(numbers) == len(labels):
            return cls.NUMBERS
        if len(numbers) < len(labels) / 2:  # names, of which a few look like numbers
            return cls.CLASSES
        stranger = next(label for label in labels if label not in numbers)
        raise ValueError(
            f"Most labels are numbers, but {stranger!r:.40} is not. Correct or drop it."
        )


@dataclass(frozen=True)
class Task:
    kind: Kind
    train: list[Example]
    validation: list[Example]  # to choose a learning rate on. It may be a part of `train`.
    test: list[Example]

    @classmethod
    def read(
        cls,
        train_file: PathLike,
        test_file: PathLike | None = None,
        *,
        examples_per_label: int | None = None,
        text_column: str | int | Sequence[str | int] | None = None,
        label_column: str | int | None = None,
        encoding: str = "utf-8",
        separator: str | None = None,
        quotes: bool | None = None,
    ) -> Task:
        """The arguments are `evaluate_task`'s."""
        reading = Reading.of_table(encoding, separator, quotes)
        named = Named.of(text_column, label_column)
        pool = read_examples(Path(train_file), reading, named)
        if len(labels := labels_in(pool)) < 2:
            raise ValueError(f"A task needs two labels or more, and {train_file} has {labels}.")
        if test_file is None:
            kind = Kind.of(pool)
            test = stratified_part(pool, _HELD_OUT, are_numbers=kind is Kind.NUMBERS)
            pool = without(pool, test)
        else:
            test = read_examples(Path(test_file), reading, named)
            _check_alike(test[0], pool[0], test_file)
            kind = Kind.of(pool + test)
            test = _kept(test, without(test, pool), f"of {test_file} are in the training file too")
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
        return cls(kind, train, validation, test)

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
        return replace(self, test=_kept(self.test, fresh, why_not_the_others))


def _kept(test: list[Example], fresh: list[Example], why_not_the_others: str) -> list[Example]:
    if not fresh:
        raise ValueError(f"All test texts {why_not_the_others}. Give a test file with other texts.")
    if len(fresh) < len(test):
        warnings.warn(
            f"{len(test) - len(fresh):,} of the {len(test):,} test texts {why_not_the_others}, so "
            "they are left out of the test.",
            stacklevel=2,
        )
    return fresh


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
