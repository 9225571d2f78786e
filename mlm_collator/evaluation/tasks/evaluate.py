"""`evaluate_task`: judges models by a labelled task, on which each is fine-tuned alike."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ...checks import integer
from ...fast.batch_layout import position_limit
from ...models.loading import encoder_of, load_encoder, tokenizer_of
from ...ragged import Array
from .advice import advising, as_arguments
from .examples import Example, labels_in, without
from .fine_tune import BATCH_SIZE, fine_tune, predict, trainable_copy
from .labels import Kind
from .metrics import METRICS, Scorer, targets_of
from .report import TaskReport, TaskScore
from .rows import LONGEST, count_cut, encode
from .task import PathLike, Task

_FEWEST_STEPS, _EPOCHS = 300, 3
_COUNTED = "train", "test"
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
    text_column: str | int | Sequence[str | int] | None = None,
    label_column: str | int | None = None,
    metric: str | None = None,
    encoding: str = "utf-8",
    separator: str | None = None,
    quotes: bool | None = None,
    progress: bool = True,
) -> TaskReport:
    """Fine-tune models on a task, and say whether they differ by more than chance.

    A task gives a text or a pair a class or a number, or gives each word a tag, which may mark
    entities. Each model gets the same new linear head: on the mean state, or on each word's first
    token. The models that you pass are not changed.

    Args:
        models: One or more, by name. Each is a folder, a Hub name, or a pair of a model and its
            tokenizer. The first is the one that the others are held against.
        train_file: A table, JSON, Parquet, Arrow, CoNLL or a saved dataset.
        test_file: The same. By default a fifth of each label's examples is held out.
        examples_per_label: Train on only the first so many examples of each label.
        seeds: How often each model is fine-tuned. An interval needs at least two.
        steps: Of 32 examples. By default three epochs, or 300 if that is more.
        learning_rates: Each model takes the one that does best on a part of the training file. By
            default there are three, which follow its width.
        text_column: Where the texts or tokens are, if that is not plain. Two make a pair. A column
            may be named by its number, from 1.
        label_column: The same for the labels or tags. By default it is the column called `label`
            or `labels`, or the only one beside the texts and an id.
        metric: "accuracy", "spearman" or "entity_f1". It declares the kind of task: classes or
            tags, numbers, or entities. By default the labels tell, or the task is refused.
        encoding: That of the files.
        separator: The character between a table's cells, if it is unclear.
        quotes: False if quotation marks in a table are part of the text. True if they quote cells
            whose lines look like rows.
        progress: Show a progress bar.

    Returns:
        A report that prints, and has `to_json()`. `report.metric` is "accuracy", "entity_f1" or
        "spearman". `report[name]` has a model's interval under that name, beside `macro_f1` or
        `pearson`. `report.differences[name]` has them less the first model's, and `report.verdict`
        is a sentence. The intervals cover both the test examples and the seeds.

    >>> models = {"before": "google/bert_uncased_L-2_H-128_A-2", "after": "my-adapted-bert"}
    >>> evaluate_task(models, "train.csv", "test.csv").verdict  # doctest: +SKIP
    'On the task, there is no clear difference between before and after.'
    """
    tuning = Tuning(seeds, steps, learning_rates, progress)
    with advising(as_arguments):
        task = Task.read(
            train_file,
            test_file,
            examples_per_label=examples_per_label,
            text_column=text_column,
            label_column=label_column,
            metric=metric,
            encoding=encoding,
            separator=separator,
            quotes=quotes,
        )
    return judge(task, models, tuning)


@dataclass(frozen=True)
class Tuning:
    """How every model is fine-tuned."""

    seeds: int = 3
    steps: int | None = None
    learning_rates: Sequence[float] | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        integer("seeds", self.seeds, 1)
        if self.steps is not None:
            integer("steps", self.steps, 1)
        rates = self.learning_rates
        if rates is not None and not (len(rates) and all(0 < rate < math.inf for rate in rates)):
            raise ValueError(f"learning_rates must be positive numbers, got {rates}.")

    def steps_for(self, task: Task) -> int:
        return self.steps or max(_FEWEST_STEPS, _EPOCHS * math.ceil(len(task.train) / BATCH_SIZE))

    def rates_for(self, encoder: Any) -> Sequence[float]:
        if self.learning_rates is not None:
            return self.learning_rates
        middle = _RATE * min(128 / encoder.config.hidden_size, 1) ** 2
        return [middle / 3, middle, middle * 3]


def judge(task: Task, models: Mapping[str, Any], tuning: Tuning) -> TaskReport:
    if not isinstance(models, Mapping) or not models:
        raise ValueError('evaluate_task takes models by name: {"before": a, "after": b}.')
    # All tokenizers first, so that a mistyped name fails at once.
    tokenizers = {name: _tokenizer(name, given) for name, given in models.items()}
    for tokenizer in tokenizers.values():
        task = _without_copies_by_ids(task, tokenizer)

    scores, notes = {}, list(task.notes)
    for name, given in models.items():
        contestant = _Contestant(str(name), _encoder(name, given), tokenizers[name], task, tuning)
        scores[str(name)] = contestant.score()
        notes += contestant.notes
    sizes = len(task.train), len(task.test), tuning.steps_for(task)
    return TaskReport(scores, task.description, notes, _baseline(task), *sizes)


class _Contestant:
    """One model, with the task's examples as its rows."""

    def __init__(self, name: str, encoder: Any, tokenizer: Any, task: Task, tuning: Tuning) -> None:
        self._name, self._task, self._tuning = name, task, tuning
        self._rates = tuning.rates_for(encoder)
        limit = min(position_limit(encoder) or LONGEST, LONGEST)
        self._examples = {"train": task.train, "test": task.test}
        if len(self._rates) > 1:
            self._examples["rest"] = without(task.train, task.validation)
            self._examples["validation"] = task.validation
        self._rows = {part: encode(own, tokenizer, limit) for part, own in self._examples.items()}
        self._encoder = trainable_copy(encoder, (row for own in self._rows.values() for row in own))
        cut = [count_cut(self._examples[p], self._rows[p], tokenizer, limit) for p in _COUNTED]
        note = (
            f"For {name}, {cut[0]:,} training and {cut[1]:,} test texts are cut at {limit} tokens."
        )
        self.notes = [note] if any(cut) else []

    def score(self) -> TaskScore:
        task, seeds, rates = self._task, self._tuning.seeds, self._rates
        runs = seeds + len(rates) if len(rates) > 1 else seeds
        self._bar = tqdm(
            desc=f"Fine-tuning {self._name}", total=runs, disable=not self._tuning.progress
        )
        with self._bar:
            rate = max(rates, key=self._validation_score) if len(rates) > 1 else rates[0]
            by_seed = [self._predictions("train", "test", rate, seed) for seed in range(seeds)]
        scorer = Scorer(task.kind, task.test, task.classes)
        resampled = [scorer.resampled(each) for each in by_seed if each is not None]
        if len(resampled) < seeds:
            raise ValueError(
                f"Fine-tuning {self._name} diverged at a learning rate of {rate:.2g}. Give lower "
                "learning rates."
            )
        values = {name: np.stack([each[name] for each in resampled]) for name in METRICS[task.kind]}
        return TaskScore(values, rate)

    def _validation_score(self, rate: float) -> float:
        task, spare_seed = self._task, self._tuning.seeds
        predictions = self._predictions("rest", "validation", rate, spare_seed)
        if predictions is None:
            return -math.inf
        return Scorer(task.kind, task.validation, task.classes).score(predictions)

    def _predictions(self, train: str, test: str, rate: float, seed: int) -> Array | None:
        """A number or a class's index for each label of one part. None if training diverged."""
        task, are_numbers = self._task, self._task.kind is Kind.NUMBERS
        model = fine_tune(
            self._encoder,
            self._rows[train],
            targets_of(task.kind, self._examples[train], task.classes),
            outputs=1 if are_numbers else len(labels_in(task.train)),
            learning_rate=rate,
            steps=self._tuning.steps_for(task),
            seed=seed,
        )
        outputs = predict(model, self._rows[test])
        self._bar.update()
        if not np.isfinite(outputs).all():
            return None
        return outputs[:, 0] if are_numbers else outputs.argmax(1)


def _tokenizer(name: str, given: Any) -> Any:
    if isinstance(given, tuple):
        return given[1]
    if not isinstance(given, str | os.PathLike):
        raise TypeError(
            f"{name} must be a folder, a Hub name or a pair (model, tokenizer), got "
            f"{type(given).__name__}."
        )
    return tokenizer_of(os.fspath(given))


def _encoder(name: str, given: Any) -> Any:
    encoder = encoder_of(given[0]) if isinstance(given, tuple) else load_encoder(os.fspath(given))
    if not all(weight.isfinite().all() for weight in encoder.parameters()):
        raise ValueError(f"{name} has weights that are not finite. Use an earlier checkpoint.")
    return encoder


def _without_copies_by_ids(task: Task, tokenizer: Any) -> Task:
    """Two texts may differ only where a model does not read them, or in what it does not know."""
    limit = min(tokenizer.model_max_length, LONGEST)

    def as_read(examples: list[Example], step: int = 1) -> list[int]:
        untagged = [Example(each.whole_texts[::step], each.labels) for each in examples]
        return [hash(row.ids.tobytes()) for row in encode(untagged, tokenizer, limit)]

    trained = set(as_read(task.train))
    if len(task.train[0].whole_texts) == 2:
        trained.update(as_read(task.train, step=-1))
    pairs = zip(task.test, as_read(task.test), strict=True)
    fresh = [example for example, ids in pairs if ids not in trained]
    return task.tested_on(fresh, "have the token ids of a training text")


def _baseline(task: Task) -> dict[str, float]:
    """The scores of always guessing the commonest training label."""
    scorer = Scorer(task.kind, task.test, task.classes)
    ((commonest, _),) = Counter(targets_of(task.kind, task.train, task.classes)).most_common(1)
    scores = scorer.resampled(np.full_like(scorer.wanted, commonest))
    return {name: float(values[0]) for name, values in scores.items()}
