"""A rate for each sequence, and weights: each position's frequency against its promised chance."""

import numpy as np
import pytest

from mlm_collator import masking
from mlm_collator.masking import Recipe, Replacements
from mlm_collator.ragged import Ragged


def targets(weights, rows=40_000, rate=0.25, exact=True, words=None, **more):
    """(rows, positions): whether each is a target."""
    size = len(weights)
    masked = masking.decide(
        Ragged(np.arange(rows + 1) * size, np.full(rows * size, 5)),
        np.ones(rows * size, bool),
        Recipe(rate, 0.8, 0.1, exact),
        Replacements(1, np.arange(4, 10)),
        salt=0,
        numbers=np.arange(rows),
        weights=np.tile(np.array(weights, float), rows) if np.ptp(weights) else None,
        word_begins=None if words is None else np.tile(np.diff(words, prepend=-1) > 0, rows),
        **more,
    )
    return masked.labels((rows, size), -100) == 5


def test_each_sequence_follows_its_own_rate():
    assert targets([1] * 20, 3, rates=np.array([0, 0.25, 1])).sum(1).tolist() == [0, 5, 20]


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    ("weights", "chances"),
    [
        ([0, 1, 1, 1, 1, 1, 2, 3], [0, 0.2, 0.2, 0.2, 0.2, 0.2, 0.4, 0.6]),
        ([100, 0, 1, 1, 1, 1, 2, 4], [1, 0, 0.1, 0.1, 0.1, 0.1, 0.2, 0.4]),
        ([1e300, 1e-300, 1e-300, 0, 0, 0, 0, 0], [1, 0.5, 0.5, 0, 0, 0, 0, 0]),
        ([7, 0, 0, 0, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0, 0, 0]),
    ],
)
def test_chances_follow_the_weights_up_to_the_cap(weights, chances, exact):
    chosen = targets(weights, exact=exact)
    assert chosen.mean(0) == pytest.approx(chances, abs=0.008)
    certain = np.isin(chances, [0, 1])
    assert (chosen[:, certain] == np.array(chances)[certain]).all()
    assert not exact or set(chosen.sum(1)) == {round(sum(chances))}


def test_a_word_weighs_the_mean_of_its_tokens_and_the_count_is_within_a_word():
    words = np.repeat(np.arange(12), [1, 3, 2, 1] * 3)
    chosen = targets([1, 6, 0, 0, 1, 1, 4] * 3, words=words, rate=0.2)
    means = np.array([1, 2, 2, 2, 1, 1, 4] * 3)
    assert chosen.mean(0) == pytest.approx(0.2 * means / means.mean(), abs=0.008)
    assert abs(chosen.sum(1) - 0.2 * 21).max() <= 3
