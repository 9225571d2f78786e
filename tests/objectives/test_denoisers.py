"""BART's whole noise, UL2's mixture, and mixtures of one's own."""

import itertools
import math
import pickle
from collections import Counter

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import CLS, MASK, SEP, load_tokenizer, toy_collator, toy_rows, toy_spans

from mlm_collator import SpanCorruptionCollator, audit, explain

STOP = 4
UL2 = [(0.15, 3), (0.15, 8), (0.25, math.inf), (0.5, 3), (0.5, 8), (0.15, 64), (0.5, 64)]
POISSON = [{"rate": 0.3, "spans": "poisson"}]
SHUFFLE = [{"rate": 0, "shuffle_sentences": True}]


def infilling(denoisers, **options):
    settings = {"denoisers": denoisers, "infilling": True, "full_stop_ids": [STOP], "seed": 0}
    return toy_collator(2000, SpanCorruptionCollator, **settings | options)


def inputs(batch):
    pairs = zip(batch["input_ids"], batch["attention_mask"], strict=True)
    return [ids[real == 1].tolist() for ids, real in pairs]


def labels(batch):
    return [row[row != -100].tolist() for row in batch["labels"]]


def test_ul2_draws_the_papers_seven_denoisers_alike_and_each_count_is_exact():
    row = [*np.random.default_rng(0).integers(4, 100, 400).tolist(), SEP]
    batch, seen = toy_spans(denoisers="ul2", seed=0)([row] * 7000), Counter()
    for shown, wanted in zip(inputs(batch), labels(batch), strict=True):
        spans = sum(token >= 100 for token in wanted)
        seen[len(wanted) - spans - 1, spans, shown[:-2] == row[:300]] += 1
    counts = [(round(400 * rate), length) for rate, length in UL2]
    assert seen.keys() - {(60, 1, True)} == {  # one span of 60 may lie near the end by chance
        (hidden, max(round(hidden / length), 1), length == math.inf) for hidden, length in counts
    }
    assert sorted(seen.values())[-7:] == pytest.approx([1000] * 7, abs=90)


def test_a_weight_is_a_share_of_the_rows():
    collator = toy_spans(denoisers=[{"rate": 0, "weight": 3}, {"rate": 1}], seed=0)
    hidden = collator([[5, 6, 7]] * 40_000)["input_ids"][:, 0] != 5
    assert hidden.double().mean() == pytest.approx(0.25, abs=0.006)


def test_barts_lengths_are_poisson_and_an_empty_span_inserts_a_mask():
    row, lengths = [CLS, *range(10, 1010), SEP], Counter()
    for shown in inputs(infilling(POISSON)([row] * 500)):
        places = [None if token == MASK else row.index(token) for token in shown]
        own = [places[at + 1] - places[at - 1] - 1 for at, p in enumerate(places) if p is None]
        assert (sum(own), len(own)) == (300, 100)
        lengths.update(own)
    shares = [lengths[length] / lengths.total() for length in range(10)]
    assert shares == pytest.approx(stats.poisson(3).pmf(range(10)), abs=0.005)


def test_sentences_take_every_order_alike_and_stay_within_their_part():
    sentences, prompt = [(10, STOP), (11, 12, STOP, STOP), (13,)], [CLS, 20, STOP, 21, STOP]
    ids = [*prompt, *itertools.chain(*sentences), SEP, 30, STOP, SEP]
    row = {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}
    batch = infilling(SHUFFLE)([row] * 12_000)
    seen = Counter(map(tuple, inputs(batch)))
    orders = itertools.permutations(sentences)
    assert seen.keys() == {(*prompt, *itertools.chain(*o), SEP, 30, STOP, SEP) for o in orders}
    assert [*seen.values()] == pytest.approx([2000] * 6, abs=130)
    assert labels(batch) == [ids] * 12_000


@pytest.mark.parametrize(
    ("name", "sentences"),
    [
        ("roberta", [" Is 3.14 on a.com?", ' He said "no."', " It is off..."]),
        ("bert", [" is it on?", " no!", " it is off."]),
        ("xlm-r", [" هل هو 3.14 هنا؟", " 我在这里。", " यह घर है।"]),
    ],
)
def test_the_tokenizers_full_stops_end_the_sentences(name, sentences):
    tokenizer = load_tokenizer(name)
    collator = SpanCorruptionCollator(tokenizer, denoisers=SHUFFLE, infilling=True, seed=0)
    seen = {*map(tuple, inputs(collator([tokenizer("".join(sentences))] * 200)))}
    orders = itertools.permutations(sentences)
    assert seen == {tuple(tokenizer("".join(order))["input_ids"]) for order in orders}


def test_the_bart_preset_is_poisson_spans_over_shuffled_sentences():
    rows = toy_rows(50, 40, 80, vocab_size=12)
    preset = infilling("BART", infilling=False).fixed()(rows)
    own = infilling([POISSON[0] | {"shuffle_sentences": True}]).fixed()(rows)
    assert inputs(preset) == inputs(own) != inputs(infilling(POISSON).fixed()(rows))
    assert labels(preset) == [row["input_ids"] for row in rows]


_DENOISERS = st.fixed_dictionaries(
    {
        "rate": st.sampled_from([0, 0.15, 0.5, 1]),
        "mean_span_length": st.sampled_from([1, 3, 64]),
        "spans": st.sampled_from(["uniform", "poisson", "suffix"]),
        "shuffle_sentences": st.booleans(),
    }
)


@given(
    st.lists(st.lists(st.integers(2, 9), min_size=1, max_size=40), min_size=1, max_size=5),
    st.lists(_DENOISERS, min_size=1, max_size=3),
)
def test_no_row_grows_or_depends_on_its_batch_and_each_count_is_exact(rows, denoisers):
    collator = infilling(denoisers, no_mask_tokens=[9], max_length=40, padding="max_length").fixed()
    batch = collator(rows)
    assert labels(batch) == rows
    for row, shown in zip(rows, inputs(batch), strict=True):
        assert [shown] == inputs(collator([row]))
        assert len(shown) <= len(row)
        assert Counter(shown) - Counter(row) == Counter([MASK] * shown.count(MASK))
        hidden, eligible = Counter(row) - Counter(shown), sum(SEP < token < 9 for token in row)
        assert hidden.keys() <= {*range(STOP, 9)}
        dues = [round(each["rate"] * eligible, 9) for each in denoisers]
        assert any(math.floor(due) <= hidden.total() <= math.ceil(due) for due in dues)


def test_empty_spans_cannot_lengthen_a_row_whose_spans_are_all_cut_in_pieces():
    collator = infilling([POISSON[0] | {"mean_span_length": 1}], no_mask_tokens=[9])
    assert {*map(len, inputs(collator([[5, 9] * 20] * 50)))} == {40}


@pytest.mark.parametrize("denoisers", ["bart", "ul2"])
def test_padding_on_the_left_changes_no_noise(denoisers):
    prefixes = {"S": [7, 8]} if denoisers == "ul2" else None
    collator = toy_spans(denoisers=denoisers, full_stop_ids=[STOP], mode_prefixes=prefixes).fixed()
    rows = [row["input_ids"][1:] for row in toy_rows(40, vocab_size=12)]
    padded = [[0] * (40 - len(row)) + row for row in rows]
    assert inputs(collator(padded)) == inputs(collator(rows))


def test_a_list_of_one_gives_the_masks_of_the_plain_options():
    rows, listed = toy_rows(30), [{"rate": 0.4, "mean_span_length": 2}]
    plain = toy_spans(mlm_probability=0.4, mean_span_length=2).fixed()(rows)
    for denoisers in (listed, listed * 2):  # with the kernel, and without
        assert labels(toy_spans(denoisers=denoisers).fixed()(rows)) == labels(plain)


@pytest.mark.parametrize(("denoisers", "digest"), [("bart", "7b320e14"), ("ul2", "99ce94cc")])
def test_the_presets_fixed_masks_never_change(denoisers, digest):
    rows = [[CLS, *(4 + (i * i + n) % 23 for i in range(n)), SEP] for n in range(1, 200, 3)]
    batch = toy_spans(denoisers=denoisers, full_stop_ids=[STOP]).fixed()(rows)
    assert xxhash.xxh32_hexdigest(repr((inputs(batch), labels(batch))).encode()) == digest


@pytest.mark.parametrize("name", ["t5", "roberta"])
def test_a_prefix_opens_the_inputs_of_its_mode_as_the_tokenizer_would_write_it(name):
    tokenizer, prefixes = load_tokenizer(name), {"R": "[NLU]", "S": "[S2S]"}
    options = {"denoisers": "ul2", "infilling": name == "roberta"}
    bare = SpanCorruptionCollator(tokenizer, **options).fixed()
    prefixed = SpanCorruptionCollator(tokenizer, mode_prefixes=prefixes, **options).fixed()
    rows, modes = [tokenizer(f"room {n} has a kettle " * 5) for n in range(40)], set()
    for row, without, shown in zip(rows, inputs(bare(rows)), inputs(prefixed(rows)), strict=True):
        modes.add(mode := explain(bare, row).denoiser[0])
        opening = tokenizer(prefixes.get(mode, ""))["input_ids"][:-1]
        assert shown == opening + without[name == "roberta" :]
    assert modes == {"R", "S", "X"}
    assert labels(prefixed(rows)) == labels(bare(rows))


def test_a_sentinel_that_opens_a_text_comes_after_the_prefix():
    t5, options = load_tokenizer("t5"), {"denoisers": [{"rate": 0, "mode": "S"}]}
    collator = SpanCorruptionCollator(t5, mode_prefixes={"S": [7]}, **options)
    assert inputs(collator([[32_099, 50, 1]])) == [[7, 32_099, 50, 1]]
    with pytest.raises(ValueError, match="does not know"):
        SpanCorruptionCollator(t5, mode_prefixes={"S": "<S>"}, **options)


def test_the_raw_length_and_the_fixed_widths_hold_for_the_worst_denoiser():
    collator = toy_spans(denoisers="ul2", mode_prefixes={"R": [7, 8, 9]}, seed=0)
    raw = collator.raw_length(128)
    widths = [collator([[50] * n] * 2000)["input_ids"].shape[1] for n in (raw, raw + 1)]
    assert widths == [128, 129]
    collator.max_length, collator.padding = 6, "max_length"
    batch = collator([[50] * 6] * 500)
    assert (batch["input_ids"].shape[1], batch["labels"].shape[1]) == (9, 7)
    with pytest.raises(ValueError, match="sentinels, and there are 100"):
        collator.raw_length(1024)


@pytest.mark.parametrize(
    "options",
    [
        {"denoisers": "bart", "full_stop_ids": [STOP]},
        {"denoisers": "ul2", "mode_prefixes": {"X": [7]}},
        {"denoisers": [{"rate": np.float32(0.5), "weight": 2, "mode": "a"}, {"spans": "suffix"}]},
    ],
)
def test_denoisers_are_saved_and_pickled(options, tmp_path):
    collator, rows = toy_spans(**options).fixed(3), toy_rows(30, vocab_size=12)
    collator.save_pretrained(tmp_path)
    loaded = SpanCorruptionCollator.from_pretrained(tmp_path)
    for other in (loaded, pickle.loads(pickle.dumps(collator))):
        assert (other.options, inputs(other(rows))) == (collator.options, inputs(collator(rows)))


def test_audit_tells_what_each_denoiser_delivers():
    collator = toy_spans(denoisers="ul2", mode_prefixes={"R": [7, 8]}, seed=0)
    report = audit(collator, toy_rows(1400, 500, 500))
    assert (report.findings, report.expected_rate) == ([], pytest.approx(2.2 / 7))
    for found, (rate, length) in zip(report.by_denoiser.values(), UL2, strict=True):
        assert (found.share, found.rate.value) == (pytest.approx(1 / 7, abs=0.03), rate)
        assert found.mean_span_length == pytest.approx(min(length, 500 * rate), rel=0.2)
    assert "denoiser S: 25% at the end" in str(report)
    (bart,) = audit(infilling("bart"), toy_rows(50, 500, 500)).by_denoiser.values()
    assert (bart.share, bart.rate.value, bart.mean_span_length) == (1, 0.3, 3)


def test_audit_does_not_count_unknown_tokens_that_the_shuffling_moved():
    tokenizer = load_tokenizer("bert")
    text = "the tea is hot. a ☃ falls. we drink it ☃ ☃ now. it is all very good today."
    ids = tokenizer(text)["input_ids"]
    assert (len(ids), ids.count(tokenizer.unk_token_id)) == (25, 3)
    report = audit(SpanCorruptionCollator(tokenizer, denoisers="bart", seed=0), [ids] * 200)
    assert (set(report.eligible), report.rate.value, report.findings) == ({20}, 0.3, [])


def test_explain_shows_the_shuffling_the_insertions_and_the_real_labels():
    collator, inserted = infilling("bart").fixed(), 0
    for row in toy_rows(30, 60, 60, vocab_size=12):
        explained = explain(collator, row)
        stages = {name: [*filter(None, cells)] for name, cells in explained.stages.items()}
        assert [[*map(int, stages["inputs"])]] == inputs(collator([row]))
        assert stages["labels"] == stages["unshuffled"] == [*map(str, row["input_ids"])]
        inserted += explained.stages["tokens"].count("")
    assert inserted
    assert "denoiser 30% in Poisson spans of 3, shuffled" in str(explained)
    assert "<b>" not in explain(toy_spans(denoisers=[{"mode": "<b>"}]), row).html()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sentinel_ids": 5}, "list of token ids"),
        ({"sentinel_ids": [0, 5]}, "padding id"),
        ({"denoisers": "t5"}, '"bart", "ul2" or a list'),
        ({"denoisers": []}, '"bart", "ul2" or a list'),
        ({"denoisers": [(0.15, 3)]}, "a dict with any of rate, mean_span_length"),
        ({"denoisers": [{"density": 0.1}]}, "a dict with any of rate"),
        ({"denoisers": [{"rate": 15}]}, "rate must be a number from 0 to 1"),
        ({"denoisers": [{"weight": 0}]}, "weight must be above 0"),
        ({"denoisers": [{"spans": "normal"}]}, "spans must be one of"),
        ({"denoisers": POISSON}, "infilling=True"),
        ({"denoisers": "bart"}, "full_stop_ids"),
        ({"denoisers": "ul2", "mlm_probability": 0.3}, "no effect beside denoisers"),
        ({"denoisers": "ul2", "mode_prefixes": {"NLU": [7]}}, r"modes are \['R', 'S', 'X'\]"),
        ({"denoisers": "ul2", "mode_prefixes": ["[NLU]"]}, "must map modes"),
        ({"denoisers": "ul2", "mode_prefixes": {"S": "[S2S]"}}, "as a list of ids"),
        ({"denoisers": "ul2", "mode_prefixes": {"S": [199]}}, "holds a sentinel"),
    ],
)
def test_bad_denoisers_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        toy_spans(**options)
