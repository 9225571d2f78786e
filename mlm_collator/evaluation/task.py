"""`evaluate_task`: judges models by a labelled task, on which each is fine-tuned alike."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..checks import integer
from ..corpus import labelled
from ..corpus.labelled import Example
from ..corpus.reading import Reading
from ..models.loading import encoder_of, load_encoder, tokenizer_of
from ..ragged import Array
from .fine_tune import BATCH_SIZE, Row, encode, fine_tune, predict
from .task_report import TaskReport, TaskScore

PathLike = str | os.PathLike[str]

_HELD_OUT = 0.2  # of the training file, to test on if there is no other; and to choose rates on
_MOST_TO_CHOOSE_ON = 2000  # examples
_FEWEST_STEPS, _EPOCHS = 300, 3
_RATE = 1.5e-3  # at a width of 128. It falls with the square of the width, to 4e-5 at BERT-base's.


def evaluate_task(
    models: Mapping[str, Any],
    train_file: PathLike,
    test_file: PathLike | None = None,
    *,
    examples_per_label: int | None = None,
    seeds: int = 3,
    steps: int | None = None,
    learning_rates: Sequence[float] | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    encoding: str = "utf-8",
    progress: bool = True,
) -> TaskReport:
    """Fine-tune models on a task, and say whether they differ by more than chance.

    Each gets the same new linear head: on the mean state, or on each word's first token. The
    models that you pass are not changed.

    Args:
        models: One or more, by name. Each is a folder, a Hub name, or a pair of a model and its
            tokenizer. The first is the one that the others are held against.
        train_file: Any corpus format, with texts and a label each, or with `tokens` and `tags`.
        test_file: The same. By default a fifth of each label's examples is held out.
        examples_per_label: Train on only the first so many examples of each label.
        seeds: How often each model is fine-tuned. An interval needs at least two.
        steps: Of 32 examples. By default three epochs, or 300 if that is more.
        learning_rates: Each model takes the one that does best on a part of the training file. By
            default there are three, which follow its width.
        text_column: Where the texts or tokens are, if the name is not a usual one.
        label_column: The same for the labels or tags.
        encoding: That of the files.
        progress: Show a progress bar.

    Returns:
        A report that prints. `report[name]` has a model's `accuracy` and `macro_f1`,
        `report.differences[name]` has them less the first model's, and `report.verdict` is a
        sentence. The intervals cover both the test examples and the seeds.

    >>> models = {"before": "google/bert_uncased_L-2_H-128_A-2", "after": "my-adapted-bert"}
    >>> evaluate_task(models, "train.csv", "test.csv").verdict  # doctest: +SKIP
    'On the task, there is no clear difference between before and after.'
    """
    reading = Reading(encoding, text_column)
    task = Task.read(train_file, test_file, reading, label_column, examples_per_label)
    return task.evaluate(models, seeds, steps, learning_rates, progress=progress)


@dataclass(frozen=True)
class Task:
    train: list[Example]
    validation: list[Example]  # to choose a learning rate on. It may be a part of `train`.
    test: list[Example]

    @classmethod
    def read(
        cls,
        train_file: PathLike,
        test_file: PathLike | None,
        reading: Reading,
        label_column: str | None = None,
        examples_per_label: int | None = None,
    ) -> Task:
        pool = labelled.read(Path(train_file), reading, label_column)
        if len(labels := _labels(pool)) < 2:
            raise ValueError(f"A task needs two labels or more, and {train_file} has {labels}.")
        if test_file is None:
            test = labelled.stratified_part(pool, _HELD_OUT)
            pool = labelled.without(pool, test)
        else:
            test = _fit_to_test(
                labelled.read(Path(test_file), reading, label_column), pool, test_file
            )

        train = pool
        if examples_per_label is not None:
            count = integer("examples_per_label", examples_per_label, 1)
            train = labelled.first_of_each_label(pool, count)
        spare = labelled.without(pool, train)
        source, share = (spare, 0.5) if len(spare) > len(train) else (train, _HELD_OUT)
        validation = labelled.stratified_part(source, min(share, _MOST_TO_CHOOSE_ON / len(source)))
        if not (test and validation):
            raise ValueError(
                f"{train_file} has too few examples of each label to hold some out. Add more."
            )
        return cls(train, validation, test)

    @cached_property
    def _classes(self) -> dict[str, int]:
        """Those that a model can learn come first."""
        labels = [*_labels(self.train), *_labels(self.validation + self.test)]
        return {label: number for number, label in enumerate(dict.fromkeys(labels))}

    def evaluate(
        self,
        models: Mapping[str, Any],
        seeds: int = 3,
        steps: int | None = None,
        learning_rates: Sequence[float] | None = None,
        *,
        progress: bool = True,
    ) -> TaskReport:
        if not isinstance(models, Mapping) or not models:
            raise ValueError('evaluate_task takes models by name: {"before": a, "after": b}.')
        if learning_rates is not None and not (
            len(learning_rates) and all(0 < rate < math.inf for rate in learning_rates)
        ):
            raise ValueError(f"learning_rates must be positive numbers, got {learning_rates}.")
        usual = max(_FEWEST_STEPS, _EPOCHS * math.ceil(len(self.train) / BATCH_SIZE))
        seeds, steps = (
            integer("seeds", seeds, 1),
            integer("steps", usual if steps is None else steps, 1),
        )
        tokenizers = {  # all of them first, so that a mistyped name fails at once
            name: given[1] if isinstance(given, tuple) else tokenizer_of(_path(name, given))
            for name, given in models.items()
        }
        scores = {}
        for name, given in models.items():
            is_pair = isinstance(given, tuple)
            encoder = encoder_of(given[0]) if is_pair else load_encoder(os.fspath(given))
            middle = _RATE * min(128 / encoder.config.hidden_size, 1) ** 2
            rates = [middle / 3, middle, middle * 3] if learning_rates is None else learning_rates
            runs = seeds + len(rates) * (len(rates) > 1)
            with tqdm(desc=f"Fine-tuning {name}", total=runs, disable=not progress) as bar:
                scores[str(name)] = self._score(encoder, tokenizers[name], rates, steps, seeds, bar)
        return TaskReport(scores, len(self.train), len(self.test), steps)

    def _score(
        self, encoder: Any, tokenizer: Any, rates: Sequence[float], steps: int, seeds: int, bar: Any
    ) -> TaskScore:
        def rows(examples: list[Example]) -> list[Row]:
            labels = [[self._classes[label] for label in each.labels] for each in examples]
            return encode([each.text for each in examples], labels, encoder, tokenizer)

        def guesses(train: list[Row], test: list[Row], rate: float, seed: int) -> Array:
            classes = len(_labels(self.train))
            model = fine_tune(encoder, train, classes, learning_rate=rate, steps=steps, seed=seed)
            bar.update()
            return predict(model, test)

        rate = rates[0]
        if len(rates) > 1:
            parts = rows(labelled.without(self.train, self.validation)), rows(self.validation)
            wanted = self._wanted(self.validation)
            rate = max(rates, key=lambda each: np.mean(guesses(*parts, each, seeds) == wanted))
        parts = rows(self.train), rows(self.test)
        predictions = np.stack([guesses(*parts, rate, seed) for seed in range(seeds)])
        sizes = np.array([len(example.labels) for example in self.test])
        return TaskScore(predictions, self._wanted(self.test), sizes, rate)

    def _wanted(self, examples: list[Example]) -> Array:
        return np.array([self._classes[label] for each in examples for label in each.labels])


def _labels(examples: list[Example]) -> list[str]:
    return sorted({label for example in examples for label in example.labels})


def _path(name: str, given: Any) -> str:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(
            f"{name} must be a folder, a Hub name or a pair (model, tokenizer), got "
            f"{type(given).__name__}."
        )
    return os.fspath(given)


def _fit_to_test(test: list[Example], train: list[Example], file: PathLike) -> list[Example]:
    """The test examples, less those whose text is in the training file."""
    if test and type(test[0].text) is not type(train[0].text):
        raise ValueError(f"One of {file} and the training file has labels, and the other tags.")
    fresh = labelled.without(test, train)
    if not fresh:
        raise ValueError(f"{file} has no text that the training file lacks. Give another, or none.")
    if len(fresh) < len(test):
        warnings.warn(
            f"{len(test) - len(fresh):,} of the {len(test):,} texts in {file} are in the training "
            "file too, so they are left out of the test.",
            stacklevel=4,
        )
    if unseen := sorted({*_labels(fresh)} - {*_labels(train)}):
        lack = f"{file} has {len(unseen)} label(s) that the training file lacks: {unseen!r:.100}."
        if unseen == _labels(fresh):
            raise ValueError(f"{lack} Spell the labels alike in both.")
        warnings.warn(f"{lack} Every model gets them wrong.", stacklevel=4)
    return fresh
