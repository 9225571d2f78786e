"""What may be a target, and what may replace one."""

import numpy as np
import pytest
from support import corpus_lines, load_tokenizer, outcome, toy_collator, toy_rows

from mlm_collator import MLMCollator

STRATEGIES = ["exact", "independent", "labml"]


def test_a_short_sentence_always_has_one_target(bert):
    collator, row = MLMCollator(bert), bert("the kettle is broken")
    assert {int((collator([row])["labels"] != -100).sum()) for _ in range(200)} == {1}


def test_a_hundred_tokens_always_have_fifteen_targets():
    _, *treated = outcome(toy_collator().fixed()(toy_rows(10_000, 100, 100)))
    splits = set(zip(*(flags.sum(1).tolist() for flags in treated), strict=True))
    assert splits == {(12, 2, 1), (12, 1, 2)}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("filler", [0, 2000])
def test_rows_padded_by_hand_have_no_target_in_the_padding(bert, strategy, filler):
    real = [101, 2000, 2001, 102]
    row = {"input_ids": real + [filler] * 28, "attention_mask": [1] * 4 + [0] * 28}
    row["special_tokens_mask"] = [1, 0, 0, 1] + [0] * 28
    target, *_ = outcome(MLMCollator(bert, strategy=strategy, mlm_probability=1)([row]))
    assert np.flatnonzero(target).tolist() == [1, 2]


def test_special_tokens_are_spared_by_id_and_by_column(bert):
    row = dict(bert("left part [SEP] right part", return_special_tokens_mask=True))
    row["special_tokens_mask"][1] = 1
    target, *_ = outcome(MLMCollator(bert, mlm_probability=1)([row]))
    assert np.flatnonzero(target).tolist() == [2, 4, 5]


@pytest.mark.parametrize("label_pad", [-100, "pad"])
def test_counts_are_exact_over_what_the_example_leaves_eligible(label_pad):
    row = {"input_ids": [10] * 50 + [11] * 20 + [12] * 40, "labels": [-100] * 50 + [0] * 60}
    labels = toy_collator(no_mask_tokens=[11], label_pad=label_pad)([row] * 300)["labels"]
    assert (labels > 0).sum(1).tolist() == [6] * 300
    assert (labels > 0).any(0).tolist() == [False] * 70 + [True] * 40


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_limits_win_over_the_rate(strategy):
    collator = toy_collator(strategy=strategy, min_predictions=3, max_predictions=5)
    rows = toy_rows(1, 2, 2) + toy_rows(1, 4, 4) + toy_rows(1, 400, 400)
    assert outcome(collator.fixed()(rows))[0].sum(1).tolist() == [2, 3, 5]


def test_a_protein_gains_no_special_token():
    esm = load_tokenizer("esm")
    rows = esm([line[:500] for line in corpus_lines("protein.txt", 200)])
    residues = esm.convert_tokens_to_ids(list("ACDEFGHIKLMNPQRSTVWY"))

    def inserted(**options):
        batch = MLMCollator(esm, **options).fixed()(rows)
        return set(batch["input_ids"].numpy()[outcome(batch, esm.mask_token_id)[2]].tolist())

    assert inserted().isdisjoint([*esm.all_special_ids, esm.convert_tokens_to_ids("<null_1>")])
    assert inserted(random_tokens=residues) == set(residues)


def test_replacements_are_never_unused_slots_or_the_original(bert):
    collator = MLMCollator(bert, mlm_probability=1, mask_replace_prob=0, random_replace_prob=1)
    shown = set(collator.fixed()([[2000] * 400_000])["input_ids"][0].tolist())
    assert shown <= set(range(999, 30522)) - {2000}
    assert len(shown) > 29_500


def test_a_row_of_a_million_tokens_is_exact():
    ids = np.random.default_rng(0).integers(4, 100, (1, 1_000_000))
    assert [flags.sum() for flags in outcome(toy_collator()(ids))] == [
        150_000,
        120_000,
        15_000,
        15_000,
    ]


@pytest.mark.parametrize("unit", ["token", "word"])
def test_a_batch_too_large_for_the_fast_sort_gets_the_same_masks(unit):
    ids = np.random.default_rng(0).integers(4, 100, (50_000, 8))
    words = np.broadcast_to(np.arange(8) // 2, ids.shape)
    collator = toy_collator(unit=unit, return_tensors="np").fixed()
    whole = collator({"input_ids": ids, "word_ids": words})
    last = collator({"input_ids": ids[-100:], "word_ids": words[-100:]})
    assert all(np.array_equal(whole[name][-100:], last[name]) for name in last)
