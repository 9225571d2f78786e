"""`token_weights` and the `mask_weights` column, from the examples to the batch."""

import copy
import pickle

import datasets
import numpy as np
import pytest
from support import (
    CLS,
    SEP,
    numbered,
    outcome,
    same_batch,
    tiny_model,
    toy_collator,
    toy_rows,
    toy_trainer,
    unpadded,
    weights,
    with_words,
)

from mlm_collator import MLMCollator, audit, explain, fast_dataset, pack_dataset

ROWS = 30_000
HEAVY = dict.fromkeys(range(4, 20), 6.0) | {20: 0.0, (30, 31): 9.0}


def frequencies(ids, columns=None, **options):
    row = {"input_ids": [CLS, *ids, SEP]} | (columns or {})
    target = outcome(toy_collator(seed=0, **options)([row] * ROWS))[0]
    assert not target[:, [0, -1]].any()
    return target[:, 1:-1]


@pytest.mark.parametrize("strategy", ["exact", "independent", "labml"])
def test_the_column_and_the_table_multiply_and_the_cap_shares_out_its_excess(strategy):
    column = {"mask_weights": [9, 1, 1, 2, 10, 0, 1, 1, 1, 9]}
    table = {10: 0.0, 12: 2.0, 13: 50.0, 14: 7.0}
    chosen = frequencies(
        range(10, 18), column, token_weights=table, mlm_probability=0.25, strategy=strategy
    )
    chances = [0, 1 / 8, 4 / 8, 1, 0, 1 / 8, 1 / 8, 1 / 8]
    assert chosen.mean(0) == pytest.approx(chances, abs=0.01)
    assert chosen[:, 3].all()
    assert not chosen[:, [0, 4]].any()


def test_counts_and_splits_stay_exact():
    rows = toy_rows(3000, 100, 100)
    target, masked, random, kept = outcome(toy_collator(10**5, token_weights=HEAVY, seed=0)(rows))
    assert set(target.sum(1)) == {15}
    assert set(masked.sum(1)) == {12}
    assert random.sum() / target.sum() == pytest.approx(0.1, abs=0.003)
    assert set(kept.sum(1)) == {1, 2}


def test_a_phrase_weighs_only_where_it_stands_whole_and_the_longest_wins():
    table = {(10, 11): 4.0, (10, 11, 12): 2.0, 12: 0.5}
    chosen = frequencies([10, 11, 13, 10, 13, 11, 12, 10, 11, 12], token_weights=table)
    expected = np.array([4, 4, 1, 1, 1, 1, 0.5, 2, 2, 2])
    assert chosen.mean(0) == pytest.approx(1.5 * expected / expected.sum(), abs=0.01)


@pytest.mark.parametrize("unit", ["word", "span"])
def test_words_and_spans_weigh_the_mean_of_their_tokens(unit):
    words = np.repeat(np.arange(12), [1, 2, 1] * 4)
    columns = {"word_ids": [None, *words.tolist(), None], "mask_weights": [1, *[1, 6, 0, 0] * 4, 1]}
    spans = {"max_span_length": 1} if unit == "span" else {}
    chosen = frequencies(range(10, 26), columns, unit=unit, **spans)
    assert chosen.mean(0) == pytest.approx(0.15 * np.array([1, 3, 3, 0] * 4) / 1.75, abs=0.01)


def test_longer_spans_keep_the_rate_and_lean_to_the_weights():
    words = {"word_ids": [None, *range(80), None], "mask_weights": [0] + [1] * 40 + [4] * 41}
    chosen = frequencies(range(10, 90), words, unit="span")
    assert chosen.mean() == pytest.approx(0.15, abs=0.002)
    assert chosen[:, 50:].mean() / chosen[:, :30].mean() == pytest.approx(4, rel=0.05)


def test_the_limits_on_the_count_hold_as_far_as_positive_weights_allow():
    few = {"mask_weights": [1, 0, 0, 3, 1, 0, 0, 1]}
    assert frequencies(range(10, 16), few, min_predictions=4).sum(0).tolist() == [
        0,
        0,
        ROWS,
        ROWS,
        0,
        0,
    ]
    capped = frequencies(range(10, 16), few, mlm_probability=0.9, max_predictions=1)
    assert capped.mean(0) == pytest.approx([0, 0, 0.75, 0.25, 0, 0], abs=0.01)
    assert not frequencies(range(10, 16), {"mask_weights": [0] * 8}).any()


def weighted_rows(count=24):
    rng = np.random.default_rng(0)
    return [r | {"mask_weights": rng.random(len(r["input_ids"])).tolist()} for r in toy_rows(count)]


@pytest.mark.parametrize("unit", ["token", "word", "span"])
def test_a_fixed_mask_depends_on_no_neighbour_and_no_form(unit):
    rows, fixed = with_words(weighted_rows()), toy_collator(token_weights=HEAVY, unit=unit).fixed()
    together = fixed(rows)
    assert "mask_weights" not in together
    assert unpadded(together) == [unpadded(fixed([row]))[0] for row in rows]
    arrow = fast_dataset(datasets.Dataset.from_list(rows)).__getitems__(list(range(len(rows))))
    assert same_batch(fixed(arrow), together)
    assert not same_batch(toy_collator(unit=unit).fixed()(with_words(toy_rows(24))), together)


def test_a_packed_sequence_gets_the_targets_that_it_gets_alone():
    rows, fixed = weighted_rows(), toy_collator(token_weights=HEAVY).fixed()
    packed = fixed(list(pack_dataset(datasets.Dataset.from_list(rows), 64)))["labels"]
    alone = fixed(rows)["labels"]
    assert len(packed) < len(alone)
    assert sorted(packed[packed != -100].tolist()) == sorted(alone[alone != -100].tolist())


def test_the_weights_are_saved_copied_and_never_shared_with_the_caller(tmp_path):
    table, rows = dict(HEAVY), toy_rows(24)
    collator = toy_collator(token_weights=table).fixed()
    expected = collator(rows)
    table[5] = 0.0
    collator.save_pretrained(tmp_path)
    twins = MLMCollator.from_pretrained(tmp_path), pickle.loads(pickle.dumps(collator))
    for twin in (collator, copy.deepcopy(collator), *twins):
        assert twin.token_weights == HEAVY
        assert same_batch(twin(rows), expected)


def test_a_trainer_keeps_the_column_and_resumes_exactly(tmp_path):
    def trained(rows, resume=None):
        settings = {"max_steps": 6, "save_strategy": "steps", "save_steps": 2}
        collator = toy_collator(token_weights=HEAVY)
        trainer = toy_trainer(tmp_path, tiny_model(dropout=0.1), collator, rows, **settings)
        trainer.train(resume)
        return weights(trainer.model)

    unweighted = trained(toy_rows(24))
    rows = datasets.Dataset.from_list(weighted_rows())
    whole = trained(rows)
    assert not whole.equal(unweighted)
    assert whole.equal(trained(rows, str(tmp_path / "checkpoint-2")))


def test_audit_and_explain_show_the_weights():
    collator = toy_collator(token_weights={10: 3.0, 11: 0.0}, seed=0)
    rows = numbered([{"input_ids": [CLS, *[10, 11, 12, 13, 14, 15] * 5, SEP]}] * 4000)
    report = audit(collator, rows)
    rates = {weight: rate.value for weight, rate in report.by_weight.items()}
    assert rates == pytest.approx({"0": 0, "1": 0.9 / 7, "3": 2.7 / 7}, abs=0.005)
    assert not report.findings
    assert "rate at weight 3" in str(report)
    assert explain(collator, rows[0]).stages["weight"][1:4] == ["3", "0", "1"]


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_a_negative_or_non_finite_weight_is_refused(bad):
    with pytest.raises(ValueError, match="gives 5 the weight"):
        toy_collator(token_weights={5: bad})
    with pytest.raises(ValueError, match="mask_weights holds"):
        toy_collator()([{"input_ids": [5, 6], "mask_weights": [1, bad]}])


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"fox": 2}, "neither a token id"),
        ({100: 2}, "100"),
        ([1, 2], "must map"),
        ({5: "2"}, "finite"),
    ],
)
def test_a_table_that_is_not_of_ids_and_numbers_is_refused(table, cause):
    with pytest.raises(ValueError, match=cause):
        toy_collator(token_weights=table)


def test_a_column_of_another_length_is_refused():
    with pytest.raises(ValueError, match="mask_weights"):
        toy_collator()([{"input_ids": [5, 6, 7], "mask_weights": [1, 1]}])
