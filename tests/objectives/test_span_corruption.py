"""T5's spans and BART's infilling."""

import itertools
import math
from collections import Counter

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import CLS, HUB_NAMES, MASK, SEP, corpus_lines, load_tokenizer, toy_rows, toy_spans
from transformers import AutoModelForSeq2SeqLM

from mlm_collator import SpanCorruptionCollator, audit, explain, pack_dataset

FIRST = 199  # of the toy sentinels, which count down


def lists(batch):
    inputs = [
        ids[real == 1].tolist()
        for ids, real in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]
    return zip(inputs, [row[row != -100].tolist() for row in batch["labels"]], strict=True)


def spans_in(labels):
    assert labels[-1] == SEP
    marks = [at for at, token in enumerate(labels) if token >= 100] + [len(labels) - 1]
    assert marks[0] == 0
    return {labels[start]: labels[start + 1 : end] for start, end in itertools.pairwise(marks)}


@given(
    st.lists(st.lists(st.integers(2, 99), min_size=1, max_size=60), min_size=1, max_size=6),
    st.sampled_from([0, 0.15, 0.5, 0.9, 1]),
    st.sampled_from([1, 2.5, 3, 50]),
)
def test_inputs_and_labels_rebuild_the_example_and_the_count_is_exact(rows, rate, length):
    batch = toy_spans(mlm_probability=rate, mean_span_length=length, seed=0)(rows)
    for row, (inputs, labels) in zip(rows, lists(batch), strict=True):
        spans, sentinels = spans_in(labels), [token for token in inputs if token >= 100]
        assert sentinels == list(spans) == list(range(FIRST, FIRST - len(spans), -1))
        assert [token for each in inputs for token in spans.get(each, [each])] == row
        assert all(spans.values())
        assert not any(a >= 100 and b >= 100 for a, b in itertools.pairwise(inputs))
        hidden = [token for span in spans.values() for token in span]
        due = round(rate * sum(token > SEP for token in row), 9)
        assert len(hidden) in (math.floor(due), math.ceil(due))
        assert min(hidden, default=99) > SEP


def test_every_arrangement_is_as_likely_as_any_other():
    collator = toy_spans(mlm_probability=0.5, mean_span_length=2, seed=0)
    seen = Counter(tuple(inputs) for inputs, _ in lists(collator([list(range(10, 18))] * 30_000)))
    assert len(seen) == 3 * math.comb(
        5, 2
    )  # ways to cut four in two, and gaps among the other four
    assert np.array(list(seen.values())) / 30_000 == pytest.approx(1 / len(seen), abs=0.004)


def test_the_rate_and_the_span_length_hold_on_average_down_to_one_token():
    report = audit(toy_spans(seed=0), toy_rows(2000, 200, 400))
    lengths = report.run_lengths
    assert report.rate.value == pytest.approx(0.15, abs=2e-4)
    assert sum(k * v for k, v in lengths.items()) / sum(lengths.values()) == pytest.approx(3, 0.01)
    assert (report.masked.value, report.findings) == (1, [])
    lone = toy_spans(seed=0)([[7]] * 200_000)["input_ids"]
    assert (lone == FIRST).double().mean() == pytest.approx(0.15, abs=0.003)


def test_infilling_hides_the_same_spans_and_labels_the_whole_text():
    rows = toy_rows(20)
    t5, bart = (lists(toy_spans(infilling=flag).fixed()(rows)) for flag in (False, True))
    for row, (marked, _), (inputs, labels) in zip(rows, t5, bart, strict=True):
        assert labels == row["input_ids"]
        assert inputs == [MASK if token >= 100 else token for token in marked]


def test_padding_and_other_columns():
    rows = [row | {"token_type_ids": [0] * len(row["input_ids"]), "id": 7} for row in toy_rows(9)]
    assert set(toy_spans()(rows)) == {"input_ids", "attention_mask", "labels", "id"}
    batch = toy_spans(pad_to_multiple_of=8, return_tensors="np")(rows)
    assert batch["input_ids"].shape[1] % 8 == batch["labels"].shape[1] % 8 == 0
    fixed = toy_spans(max_length=20, padding="max_length")
    assert {(b["input_ids"].shape, b["labels"].shape) for b in map(fixed, ([r] for r in rows))} == {
        ((1, 20), (1, 7))
    }


def test_a_prompt_is_spared_and_explain_shows_where_each_span_went():
    row = {"input_ids": [CLS, *range(10, 40), SEP], "labels": [-100] * 11 + [0] * 21}
    collator = toy_spans(mlm_probability=0.3).fixed()
    stages = explain(collator, row).stages
    assert (sum(stages["selected"][:11]), sum(stages["selected"])) == (0, 6)
    assert [int(t) for t in stages["inputs"] if t] == collator([row])["input_ids"][0].tolist()


@pytest.mark.parametrize("length", [2, 17, 128, 512])
def test_the_raw_length_is_the_longest_that_always_fits(length):
    collator = SpanCorruptionCollator(load_tokenizer("t5"), seed=0)
    raw = collator.raw_length(length)
    widths = [collator([[50] * (n - 1) + [1]] * 400)["input_ids"].shape[1] for n in (raw, raw + 1)]
    assert widths == [length, length + 1]
    assert length != 512 or raw == 568 + 1  # T5's own figure, and its closing token


def test_what_would_give_a_wrong_id_is_refused(bert):
    t5 = SpanCorruptionCollator(load_tokenizer("t5"))
    with pytest.raises(ValueError, match="needs 150 sentinels, and there are 100"):
        t5([[50] * 3000])
    with pytest.raises(ValueError, match="sentinels, and there are 100"):
        t5.raw_length(4096)
    with pytest.raises(ValueError, match="no sentinels"):
        SpanCorruptionCollator(bert)
    with pytest.raises(ValueError, match="needs a mask token"):
        SpanCorruptionCollator(t5.tokenizer, infilling=True)
    with pytest.raises(ValueError, match="mean_span_length"):
        toy_spans(mean_span_length=0.5)
    with pytest.raises(ValueError, match="packed rows"):
        toy_spans()(list(pack_dataset(datasets.Dataset.from_list(toy_rows(9)), 64)))


@pytest.mark.slow
def test_t5_small_knows_the_format_and_learns_from_it():
    tokenizer = load_tokenizer("t5")
    model = AutoModelForSeq2SeqLM.from_pretrained(HUB_NAMES["t5"])
    texts = [line for line in corpus_lines("en_valid.txt", 60) if len(line) > 400][:8]
    batch = SpanCorruptionCollator(tokenizer).fixed()(
        tokenizer(texts, truncation=True, max_length=64)
    )
    labels = batch["labels"]
    shifted = {**batch, "labels": torch.where(labels >= 32_000, labels - 1, labels)}
    with torch.no_grad():
        assert model(**shifted).loss > model(**batch).loss + 1.5
    before = model(**batch).loss
    before.backward()
    torch.optim.Adam(model.parameters(), 1e-4).step()
    assert model(**batch).loss < before - 0.1
