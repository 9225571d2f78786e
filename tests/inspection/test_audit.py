import copy

import datasets
import numpy as np
import pytest
import torch
from support import CLS, MASK, PAD, SEP, load_tokenizer, toy_collator, toy_rows
from transformers import DataCollatorForLanguageModeling

from mlm_collator import MLM, MLMCollator, audit

ROWS = toy_rows(2000, 20, 100, vocab_size=5000)


def test_every_figure_on_a_batch_that_can_be_counted_by_eye():
    def fixed_answer(examples):
        inputs = [
            [CLS, MASK, MASK, 12, SEP, SEP],
            [MASK, 20, 21, SEP, PAD, PAD],
            [CLS, 9, SEP, 0, 0, 0],
        ]
        labels = [[-100, 10, 11, 12, 13, -100], [CLS, -100, 21, -100, -100, -100], [-100] * 6]
        return np.array(inputs), np.array(labels)

    report = audit(fixed_answer, [[CLS, 10, 11, 12, 13, SEP], [CLS, 20, 21, SEP], [CLS, 9, SEP]])
    assert report.eligible.tolist() == [4, 2, 1]
    assert report.treated.tolist() == [[2, 1, 1], [1, 0, 1], [0, 0, 0]]
    assert (report.without_target, report.specials_chosen, report.specials_inserted) == (1, 1, 1)
    assert report.run_lengths == {1: 2, 4: 1}
    assert "targets of special tokens" in str(report)


@pytest.mark.parametrize("label_pad", [-100, "pad"])
@pytest.mark.parametrize("hidden", [False, True])
def test_exact_masking_is_reported_as_exact(label_pad, hidden):
    collator = toy_collator(5000, label_pad=label_pad, pad_to_multiple_of=64)
    report = audit((lambda rows: collator(rows)) if hidden else collator, toy_rows(200, 100, 100))
    assert report.rate == pytest.approx((0.15, 0.15, 0.15))
    assert report.masked.value == pytest.approx(0.8)
    assert (report.findings, report.without_target, report.specials_inserted) == ([], 0, 0)


def test_catches_randn_in_place_of_rand():
    def slip(examples):
        ids = toy_collator(5000).pad(examples)["input_ids"]
        chosen = (torch.randn(ids.shape) < 0.15) & (ids > SEP)
        return {"input_ids": ids.masked_fill(chosen, MASK), "labels": ids.masked_fill(~chosen, PAD)}

    torch.manual_seed(0)
    report = audit(slip, ROWS)
    assert report.rate.value == pytest.approx(0.5596, abs=0.005)
    assert "torch.randn" in str(report)


def test_labmls_class_shows_its_81_10_9():
    torch.manual_seed(0)
    mlm = MLM(padding_token=PAD, mask_token=MASK, no_mask_tokens=[CLS, SEP], n_tokens=5000)
    report = audit(mlm, ROWS, repeats=8)
    assert list(map(float, (report.masked, report.random, report.kept))) == pytest.approx(
        [0.81, 0.1, 0.09], abs=0.003
    )
    assert report.masked.low > 0.8


def test_the_intervals_cover_the_truth_95_times_in_100():
    collator = toy_collator(5000, strategy="independent")
    rates = [audit(collator.fixed(seed), ROWS[:40]).rate for seed in range(400)]
    assert np.mean([rate.low < 0.15 < rate.high for rate in rates]) == pytest.approx(0.95, abs=0.03)


def test_the_rate_is_over_what_is_eligible_and_not_truncated():
    rows = [{"input_ids": [9] * 120, "labels": [-100] * 20 + [9] * 100}] * 4
    assert audit(toy_collator(), rows).rate.value == pytest.approx(0.15)
    assert audit(toy_collator(max_length=22), toy_rows(9, 90, 99)).rate.value == pytest.approx(0.15)


def test_compares_ours_with_the_stock_collator(tmp_path):
    tokenizer = load_tokenizer("bert", padding_side="left")
    texts = ["the kettle is broken", "it is"] * 200
    collators = {
        "ours $\\oops$": MLMCollator(tokenizer),
        "stock": DataCollatorForLanguageModeling(tokenizer),
    }
    dataset = datasets.Dataset.from_dict({"text": texts, **tokenizer(texts)})

    def contents(examples):
        return examples[:] if examples is dataset else examples

    for examples in (texts, dataset, dataset[:], dataset.to_list()):
        torch.manual_seed(0)
        before = copy.deepcopy(contents(examples))
        ours, stock = (report := audit(collators, examples)).values()
        assert (ours.without_target, ours.eligible.sum(), stock.eligible.sum()) == (0, 1200, 1200)
        assert stock.without_target == pytest.approx(200 * (0.85**4 + 0.85**2), abs=30)
        assert contents(examples) == before
    assert str(report).splitlines()[1].split() == ["ours", "$\\oops$", "stock"]
    figure = report.plot()
    figure.savefig(tmp_path / "audit.png")
    assert len(figure.axes) == 3


def test_a_rate_of_zero_still_prints_and_plots():
    report = audit(toy_collator(mlm_probability=0), toy_rows(3))
    assert "0.00% ± 0.00" in str(report)
    assert len(report.plot().axes) == 3


@pytest.mark.parametrize(
    ("collator", "examples", "message"),
    [
        (toy_collator(), [], "no examples"),
        (toy_collator(), ["text"], "Tokenize them"),
        (toy_collator(mlm=False), ROWS, "mlm=False"),
        (toy_collator(5000).pad, ROWS, "must return input_ids and labels"),
    ],
)
def test_bad_input_is_refused(collator, examples, message):
    with pytest.raises(ValueError, match=message):
        audit(collator, examples)


@pytest.mark.parametrize("batch_first", [False, True])
def test_exact_counts_of_mlm_hold_in_each_sequence_in_either_layout(batch_first):
    ids = {"padding_token": 0, "mask_token": 1, "no_mask_tokens": [], "n_tokens": 200}
    mlm = MLM(**ids, strategy="exact", batch_first=batch_first)
    report = audit(mlm, [list(range(100, 200)), list(range(10, 50))] * 40)
    assert set(report.sequence_rates.tolist()) == {0.15}
