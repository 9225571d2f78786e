import re

import numpy as np
import pytest
from support import SEP, corpus_lines, outcome, toy_collator

from mlm_collator import MLMCollator


def one_token_words(rows, length):
    ids = np.random.default_rng(0).integers(4, 10_000, (rows, length))
    return {"input_ids": ids, "word_ids": np.tile(np.arange(length), (rows, 1))}


def runs(target):
    """(row, start, end) of each run of targets."""
    rows = enumerate(target)
    return [(n, *run.span()) for n, row in rows for run in re.finditer(b"\x01+", row.tobytes())]


@pytest.mark.parametrize(("p", "shortest", "longest"), [(0.2, 1, 10), (0.5, 3, 6), (0.0, 2, 4)])
def test_lengths_are_geometric_cut_and_renormalised(p, shortest, longest):
    options = {"span_p": p, "min_span_length": shortest, "max_span_length": longest}
    target = outcome(
        toy_collator(10_000, unit="span", **options).fixed()(one_token_words(1500, 2000))
    )[0]
    lengths = np.array([end - start for _, start, end in runs(target) if end < 2000])
    expected = (1 - p) ** np.arange(longest - shortest + 1)
    assert (lengths.min(), lengths.max()) == (shortest, longest)
    assert np.bincount(lengths - shortest) / len(lengths) == pytest.approx(
        expected / expected.sum(), abs=0.005
    )


@pytest.mark.parametrize(
    ("strategy", "split"),
    [("exact", [0.8, 0.1, 0.1]), ("independent", [0.8, 0.1, 0.1]), ("labml", [0.81, 0.1, 0.09])],
)
def test_the_rate_holds_at_every_position_and_so_does_the_split(strategy, split):
    collator = toy_collator(10_000, unit="span", strategy=strategy).fixed()
    target, *treated = outcome(collator(one_token_words(60_000, 80)))
    assert target.mean() == pytest.approx(0.15, abs=0.002)
    assert target.mean(0) == pytest.approx(0.15, abs=0.007)
    assert [flags.sum() / target.sum() for flags in treated] == pytest.approx(split, abs=0.004)


def test_a_span_has_one_treatment_and_the_count_is_within_one_span():
    columns = one_token_words(500, 200)
    columns["input_ids"][:, 100] = SEP
    target, *treated = outcome(toy_collator(10_000, unit="span").fixed()(columns))
    assert not target[:, 100].any()
    assert abs(target.sum(1) - 0.15 * 199).max() <= 10
    assert all(any(flags[n, a:b].all() for flags in treated) for n, a, b in runs(target))


@pytest.mark.parametrize("shortest", [1, 6])
def test_short_sentences_keep_the_rate(shortest):
    collator = toy_collator(10_000, unit="span", min_span_length=shortest).fixed()
    shares = [outcome(collator(one_token_words(8000, n)))[0].mean() for n in range(7, 17)]
    assert np.mean(shares) == pytest.approx(0.15, abs=0.003)


def test_overlapping_k_mers_are_hidden_six_at_a_time():
    collator = toy_collator(10_000, unit="span", min_span_length=6).fixed()
    ids = one_token_words(3000, 200)["input_ids"]
    ids[:, [3, 50]] = SEP  # leaves a stretch too short for any span
    with pytest.warns(UserWarning, match="each token as a word"):
        target = outcome(collator(ids))[0]
    assert min(end - start for _, start, end in runs(target)) == 6
    assert target.sum() / (3000 * 198) == pytest.approx(0.15, abs=0.003)


def test_spans_of_real_text_are_whole_words(bert):
    rows = bert(corpus_lines("en_valid.txt", 500), truncation=True)["input_ids"]
    collator = MLMCollator(bert, unit="span").fixed()
    target, ids = outcome(collator(rows))[0], collator.pad(rows)["input_ids"].numpy()
    pieces = [i for token, i in bert.get_vocab().items() if re.fullmatch("##[a-z]+", token)]
    continues = np.isin(ids, pieces)[:, 1:]
    assert target[:, 1:][continues].any()
    assert np.array_equal(target[:, 1:][continues], target[:, :-1][continues])
