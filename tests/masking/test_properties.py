"""The promises, over lengths, rates, splits and vocabularies."""

import math
from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import PAD, outcome, toy_collator, toy_rows, unpadded, with_words

percent = st.integers(0, 100).map(lambda n: Fraction(n, 100))
seeds = st.integers(0, 2**64)
units = st.sampled_from(["token", "word", "span"])
strategies = st.sampled_from(["exact", "independent", "labml"])


@st.composite
def batches(draw):
    """A vocabulary's size, and rows with special tokens anywhere."""
    size = draw(st.sampled_from([6, 10, 300, 70_000]))
    rng = np.random.default_rng(draw(seeds))
    lengths = draw(st.lists(st.integers(2, 300), min_size=1, max_size=6))
    return size, [{"input_ids": rng.integers(1, size, n).tolist()} for n in lengths]


def is_rounding_of(count, exact):
    return math.floor(exact) <= count <= math.ceil(exact)


@given(batches(), percent, percent, percent, seeds)
def test_every_count_is_the_floor_or_the_ceiling_of_its_share(batch, rate, one, other, seed):
    (size, rows), (low, high) = batch, sorted([one, other])
    shares = [low, high - low, 1 - high]
    options = {"mask_replace_prob": float(shares[0]), "random_replace_prob": float(shares[1])}
    collator = toy_collator(size, mlm_probability=float(rate), min_predictions=0, **options)
    counts = np.stack(outcome(collator.fixed(seed)(rows))).sum(2).T
    for row, (targets, *treated) in zip(rows, counts.tolist(), strict=True):
        assert is_rounding_of(targets, rate * sum(token > 3 for token in row["input_ids"]))
        assert all(map(is_rounding_of, treated, [share * targets for share in shares]))


@given(batches(), percent, strategies, units, seeds)
def test_only_eligible_targets_change_and_their_labels_restore_them(
    batch, rate, strategy, unit, seed
):
    size, rows = batch[0], with_words(batch[1])
    collator = toy_collator(size, mlm_probability=float(rate), strategy=strategy, unit=unit)
    masked, original = collator.fixed(seed)(rows), collator.pad(rows)["input_ids"].numpy()
    target, _, random, _ = outcome(masked)
    assert np.array_equal(np.where(target, masked["labels"], masked["input_ids"]), original)
    assert (original[target] > 3).all()
    assert strategy == "labml" or (masked["input_ids"].numpy()[random] > 3).all()
    assert rate > 0 or not target.any()


@given(batches(), strategies, units, seeds)
def test_a_fixed_mask_does_not_depend_on_the_batch(batch, strategy, unit, seed):
    size, rows = batch[0], with_words(batch[1])
    collator = toy_collator(size, strategy=strategy, unit=unit).fixed(seed)
    alone = [unpadded(collator([row]))[0] for row in rows]
    collator.pad_to_multiple_of = 512
    assert unpadded(collator(rows[::-1]))[::-1] == alone


@given(units, seeds)
def test_nor_does_it_when_one_row_dwarfs_the_rest(unit, seed):
    rows = with_words([*toy_rows(1, 2000, 2000), *toy_rows(15, 5, 9)])
    collator = toy_collator(unit=unit).fixed(seed)
    assert unpadded(collator(rows)) == [unpadded(collator([row]))[0] for row in rows]


@given(batches(), strategies, units, st.integers(1, 20), seeds)
def test_the_maximum_and_the_label_padding_hold_in_every_mode(batch, strategy, unit, most, seed):
    size, rows = batch[0], with_words(batch[1])
    options = {"strategy": strategy, "unit": unit, "max_predictions": most, "mlm_probability": 0.5}
    labels = toy_collator(size, **options).fixed(seed)(rows)["labels"]
    padded = toy_collator(size, label_pad="pad", **options).fixed(seed)(rows)["labels"]
    assert (labels != -100).sum(1).max() <= most
    assert padded.equal(labels.masked_fill(labels == -100, PAD))


@given(st.lists(st.integers(1, 6), min_size=1, max_size=60), percent, seeds)
def test_words_are_whole_and_miss_the_count_by_at_most_the_longest(sizes, rate, seed):
    words = np.repeat(np.arange(len(sizes)), sizes)
    collator = toy_collator(unit="word", mlm_probability=float(rate), min_predictions=0)
    flags = outcome(collator.fixed(seed)([{"input_ids": words + 4, "word_ids": words}]))
    for flag in flags:
        assert all(len(set(flag[0, words == word])) == 1 for word in range(len(sizes)))
    assert abs(flags[0].sum() - rate * len(words)) <= max(sizes)
