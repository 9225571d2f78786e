"""A task's metrics against their references, and their intervals."""

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics import f1_score

from mlm_collator import stats
from mlm_collator.evaluation.tasks.examples import Example, labels_in
from mlm_collator.evaluation.tasks.labels import Kind
from mlm_collator.evaluation.tasks.metrics import Scorer
from mlm_collator.evaluation.tasks.report import TaskDifference, TaskScore

TAGS = ["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ("PER", "LOC"))]


def scorer_of(kind, labels, classes=None):
    """`labels` has a list for each example."""
    examples = [Example((str(n),), tuple(map(str, own))) for n, own in enumerate(labels)]
    return Scorer(kind, examples, classes or labels_in(examples))


def score_of(scorer, by_seed):
    resampled = [scorer.resampled(each) for each in by_seed]
    return TaskScore({k: np.stack([each[k] for each in resampled]) for k in resampled[0]}, 1.0)


def test_accuracy_and_macro_f1_are_their_definitions():
    scorer = scorer_of(Kind.CLASSES, "000011", ["0", "1", "2"])
    score = score_of(scorer, [np.array([0, 0, 0, 1, 1, 2])] * 2)
    assert score.accuracy.value == pytest.approx(4 / 6)
    assert score.macro_f1.value == pytest.approx((6 / 7 + 2 / 4) / 2)
    with pytest.raises(AttributeError, match="no spearman, but accuracy and macro_f1"):
        _ = score.spearman


@given(st.lists(st.lists(st.tuples(*[st.sampled_from(TAGS)] * 2), min_size=1), min_size=1))
@pytest.mark.filterwarnings("ignore")
def test_entity_f1_is_seqevals(sentences):
    wanted, guessed = ([[pair[side] for pair in own] for own in sentences] for side in (0, 1))
    predictions = np.array([TAGS.index(tag) for own in guessed for tag in own])
    found = scorer_of(Kind.ENTITIES, wanted, TAGS).score(predictions)
    assert found == pytest.approx(f1_score(wanted, guessed))


def test_the_correlations_are_scipys_with_ties():
    rng = np.random.default_rng(0)
    wanted = rng.integers(0, 9, 200) / 2
    guessed = np.round(wanted**2 + 5 * rng.normal(size=200))
    score = score_of(scorer_of(Kind.NUMBERS, wanted[:, None]), [guessed] * 2)
    assert score.spearman.value == pytest.approx(scipy.stats.spearmanr(guessed, wanted)[0])
    assert score.pearson.value == pytest.approx(scipy.stats.pearsonr(guessed, wanted)[0])


def test_no_interval_passes_the_metrics_range_and_one_seed_has_none():
    scorer = scorer_of(Kind.CLASSES, "01" * 10)
    right = np.arange(20) % 2
    score = score_of(scorer, [right, right, np.append(right[:-3], [0, 1, 0])])
    assert 0 < score.accuracy.low < score.accuracy.value < score.accuracy.high == 1
    assert f"{score_of(scorer, [right]).accuracy:.1%}" == "100.0%"


@pytest.mark.parametrize("kind", [Kind.CLASSES, Kind.ENTITIES, Kind.NUMBERS])
@pytest.mark.parametrize(("by_seed", "by_example"), [(0.4, 0), (0, 2)])
@pytest.mark.slow
def test_equal_models_seldom_differ_whether_by_their_seeds_or_on_the_examples(
    kind, by_seed, by_example
):
    rng, size = np.random.default_rng(0), 120
    numbers = rng.normal(size=size)
    labels = {
        Kind.CLASSES: [["a"]] * size,
        Kind.ENTITIES: [["B-PER"]] * size,
        Kind.NUMBERS: numbers[:, None],
    }
    scorer = scorer_of(kind, labels[kind], [str(labels[kind][0][0]), "B-LOC"])

    def score():
        skill = by_seed * rng.normal(size=(3, 1)) + by_example * rng.normal(size=size)
        skill = skill + 0.3 * rng.normal(size=(3, size))
        if kind is Kind.NUMBERS:
            return score_of(scorer, numbers + np.exp(-skill / 2) * rng.normal(size=size))
        return score_of(scorer, (skill < -0.2).astype(int))

    assert sum(TaskDifference.of("ab", score(), score()).winner is None for _ in range(20)) >= 18


def test_the_widening_for_few_values_is_students():
    for count in (2, 3, 5, 30):
        expected = scipy.stats.t.ppf(0.975, count - 1)
        assert 1.96 * stats._student(count) == pytest.approx(expected, 0.02)
