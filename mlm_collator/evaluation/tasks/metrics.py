"""A task's metrics, on its test set and on resamples of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...corpus.readers.tags import Tag, parse
from ...ragged import Array, Ragged
from ...stats import FEWEST_EXAMPLES
from .examples import Example
from .labels import Kind

# By kind. The first chooses the learning rate and gives the verdict.
METRICS = {
    Kind.CLASSES: ("accuracy", "macro_f1"),
    Kind.TAGS: ("accuracy", "macro_f1"),
    Kind.ENTITIES: ("entity_f1", "accuracy", "macro_f1"),
    Kind.NUMBERS: ("spearman", "pearson"),
}
CORRELATIONS = METRICS[Kind.NUMBERS]  # from -1 to 1. The other metrics are shares.
_RESAMPLES = 400

Entity = tuple[str, int, int]  # its type, its first word and the word after its last


class Scorer:
    """Scores predictions, which have a number or a class's index for each label of `examples`."""

    def __init__(self, kind: Kind, examples: list[Example], classes: list[str]) -> None:
        self._kind, self._classes = kind, classes
        self._labels = Ragged.of_sizes(np.array([len(example.labels) for example in examples]))
        self.wanted = targets_of(kind, examples, classes)
        numbers = {key: n for n, key in enumerate(dict.fromkeys(each.key for each in examples))}
        self._text_of_example = np.array([numbers[example.key] for example in examples])

    def score(self, predictions: Array) -> float:
        """The task's own metric."""
        (values,) = self._metrics(predictions, [np.ones(len(self._labels), np.int64)])
        return values[0]

    def resampled(self, predictions: Array) -> dict[str, Array]:
        """Each metric on the test set, and then on resamples that are the same for every model."""
        values = np.array(list(self._metrics(predictions, self._draws())))
        return dict(zip(METRICS[self._kind], values.T, strict=True))

    def _draws(self) -> Iterator[Array]:
        """How often each example counts. A text's copies are drawn together."""
        yield np.ones(len(self._labels), np.int64)
        texts, rng = self._text_of_example.max() + 1, np.random.default_rng(0)
        for _ in range(_RESAMPLES if texts >= FEWEST_EXAMPLES else 0):
            yield rng.multinomial(texts, np.full(texts, 1 / texts))[self._text_of_example]

    def _metrics(self, predictions: Array, draws: Iterable[Array]) -> Iterator[list[float]]:
        entity_counts = self._entity_counts(predictions) if self._kind is Kind.ENTITIES else None
        for counts in draws:
            if self._kind is Kind.NUMBERS:
                guessed, wanted = predictions.repeat(counts), self.wanted.repeat(counts)
                yield [pearson(_ranks(guessed), _ranks(wanted)), pearson(guessed, wanted)]
                continue
            values = _accuracy_and_macro_f1(predictions, self.wanted, self._labels.spread(counts))
            if entity_counts is not None:
                right, guessed, wanted = counts @ entity_counts
                values.insert(0, 2 * right / max(guessed + wanted, 1))
            yield values

    def _entity_counts(self, predictions: Array) -> Array:
        """(examples, 3): the entities that are right, that were guessed and that were wanted."""
        names = np.array(self._classes)
        sentences = (
            Ragged(self._labels.bounds, names[x]).rows() for x in (predictions, self.wanted)
        )
        counts = []
        for guessed_tags, wanted_tags in zip(*sentences, strict=True):
            guessed, wanted = entities(guessed_tags.tolist()), entities(wanted_tags.tolist())
            counts.append((len(guessed & wanted), len(guessed), len(wanted)))
        return np.array(counts)


def targets_of(kind: Kind, examples: list[Example], classes: list[str]) -> Array:
    """For each label: its number, or its index among the classes."""
    labels = [label for example in examples for label in example.labels]
    if kind is Kind.NUMBERS:
        return np.array(labels, float)
    index = {label: number for number, label in enumerate(classes)}
    return np.array([index[label] for label in labels], np.int64)


def entities(tags: Sequence[str]) -> set[Entity]:
    """As `conlleval` counts them, in any scheme of tags. A stray I- begins an entity."""
    found: set[Entity] = set()
    current: tuple[str, int] | None = None  # the type and the first word of an open entity
    for at, tag in enumerate([*tags, "O"]):
        prefix, kind = parse(tag) or Tag("O")
        continues = current is not None and prefix in "IE" and kind == current[0]
        if current is not None and not continues:
            found.add((*current, at))
            current = None
        if current is None and prefix != "O":
            current = kind, at
        if current is not None and prefix in "ES":
            found.add((*current, at + 1))
            current = None
    return found


def pearson(one: Array, other: Array) -> float:
    """0 if either is constant."""
    if one.min() == one.max() or other.min() == other.max():
        return 0.0
    return float(np.corrcoef(one, other)[0, 1])


def _ranks(values: Array) -> Array:
    """Equal values share the mean of their ranks."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[which]


def _accuracy_and_macro_f1(guessed: Array, wanted: Array, weights: Array) -> list[float]:
    """Macro-F1 is the mean over the labels that the test set has."""
    classes = max(wanted.max(), guessed.max()) + 1
    sizes = np.bincount(wanted, weights, classes)
    hits = np.bincount(wanted, np.where(guessed == wanted, weights, 0), classes)
    sizes_and_guesses = sizes + np.bincount(guessed, weights, classes)
    f1 = 2 * hits[sizes > 0] / sizes_and_guesses[sizes > 0]
    return [hits.sum() / sizes.sum(), f1.mean()]
