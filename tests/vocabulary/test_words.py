"""Whole words, from ids alone, with real tokenizers and real text."""

from itertools import groupby

import numpy as np
import pytest
from support import corpus_lines, load_tokenizer, outcome, toy_collator

from mlm_collator import MLMCollator


def units(name, text):
    """The text's units, seen from outside: the tokens that are always chosen together."""
    tokenizer = load_tokenizer(name)
    row = tokenizer(text, return_offsets_mapping=True)
    collator = MLMCollator(tokenizer, unit="word", mlm_probability=0.5, seed=0)
    target = outcome(collator([row["input_ids"]] * 64))[0]
    chosen = [at for at in range(target.shape[1]) if target[:, at].any()]
    groups = [list(group) for _, group in groupby(chosen, lambda at: target[:, at].tobytes())]
    offsets = row["offset_mapping"]
    return [text[offsets[group[0]][0] : offsets[group[-1]][1]].strip() for group in groups]


ALL = ["bert", "mbert", "roberta", "modernbert", "xlm-r"]


@pytest.mark.parametrize("name", ALL)
@pytest.mark.slow
def test_pieces_join_and_punctuation_stands_alone(name):
    assert units(name, "(really) unbelievably broken.") == [
        "(", "really", ")", "unbelievably", "broken", ".",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "emoji"), [("roberta", "🦒"), ("modernbert", "🦒"), ("xlm-r", "🐘")]
)
def test_an_emoji_is_one_unit(name, emoji):
    assert units(name, f"nice {emoji} photo") == ["nice", emoji, "photo"]


def test_the_space_before_an_unknown_emoji_is_no_word():
    assert units("xlm-r", "nice 🦒 photo") == ["nice", "photo"]  # it is "▁" and the special <unk>


@pytest.mark.parametrize("name", ["mbert", "roberta", "modernbert", "xlm-r"])
@pytest.mark.parametrize("text", ["كَتَبَ الوَلَدُ", "हिन्दी भाषा", "Größenwahn привет"])
@pytest.mark.slow
def test_marks_and_bytes_stay_with_their_word(name, text):
    assert units(name, text) == text.split()


@pytest.mark.parametrize("name", ["mbert", "roberta", "xlm-r"])
@pytest.mark.parametrize(
    "text", ["今天的天气非常好我们一起去公园散步", "これはペンですがあれは本です"]
)
def test_unspaced_scripts_are_not_one_word(name, text):
    found = units(name, text)
    assert "".join(found) == text
    assert len(found) >= 6


@pytest.mark.parametrize(
    ("name", "file"),
    [(name, "en_valid.txt") for name in ALL]
    + [
        (name, file)
        for name in ("mbert", "xlm-r", "roberta")
        for file in ("ar_valid.txt", "zh_pud.txt")
    ],
)
@pytest.mark.slow
def test_real_text_keeps_the_rate_and_the_split(name, file):
    tokenizer = load_tokenizer(name)
    rows = tokenizer(corpus_lines(file, 1000), truncation=True, max_length=256)["input_ids"]
    collator = MLMCollator(tokenizer, whole_word_mask=True, seed=0, min_predictions=0)
    eligible = np.count_nonzero(~np.isin(np.concatenate(rows), tokenizer.all_special_ids))
    passes = [np.sum(outcome(collator(rows), tokenizer.mask_token_id), (1, 2)) for _ in range(10)]
    targets, *treated = np.mean(passes, 0)
    assert targets / eligible == pytest.approx(0.15, abs=0.002)
    assert treated / targets == pytest.approx([0.8, 0.1, 0.1], abs=0.006)


def test_gold_words_win_where_they_are_given():
    tokenizer = load_tokenizer("mbert")
    sentences = [line.split("\t") for line in corpus_lines("zh_pud.words.txt", 300)]
    encoded = tokenizer(sentences, is_split_into_words=True)
    rows = [
        {"input_ids": ids, "word_ids": encoded.word_ids(i)}
        for i, ids in enumerate(encoded["input_ids"])
    ]
    collator = MLMCollator(tokenizer, unit="word").fixed()
    target, words = outcome(collator(rows))[0], collator.pad(rows)["word_ids"].numpy()
    same_word = (words[:, 1:] == words[:, :-1]) & (words[:, 1:] >= 0)
    assert np.array_equal(target[:, 1:][same_word], target[:, :-1][same_word])
    assert target[:, 1:][same_word].mean() == pytest.approx(0.15, abs=0.02)


@pytest.mark.parametrize(
    ("strategy", "split"),
    [("exact", [0.8, 0.1, 0.1]), ("independent", [0.8, 0.1, 0.1]), ("labml", [0.81, 0.1, 0.09])],
)
def test_long_words_are_chosen_and_treated_as_short_ones(strategy, split):
    sizes = np.array([1, 8, 1, 1, 2, 5, 1, 3, 1, 1, 2, 1, 4, 1])
    words = np.repeat(np.arange(len(sizes)), sizes)
    collator = toy_collator(10_000, unit="word", strategy=strategy, seed=0, min_predictions=0)
    columns = {
        "input_ids": np.tile(words + 4, (100_000, 1)),
        "word_ids": np.tile(words, (100_000, 1)),
    }
    target, *treated = outcome(collator(columns))
    assert target.mean(0) == pytest.approx(0.15, abs=0.004)
    for flags, share in zip(treated, split, strict=True):
        assert flags.sum() / target.sum() == pytest.approx(share, abs=0.004)
        assert flags.sum(0) / target.sum(0) == pytest.approx(share, abs=0.012)


def test_a_word_with_a_protected_piece_is_protected(bert):
    ids = bert("a snowboarding dog")["input_ids"]
    collator = MLMCollator(bert, unit="word", mlm_probability=1, no_mask_tokens=[ids[3]])
    assert np.flatnonzero(outcome(collator([ids]))[0]).tolist() == [1, len(ids) - 2]


def test_where_boundaries_are_unknown_the_error_names_the_column():
    for collator in (toy_collator(unit="word"), MLMCollator(load_tokenizer("esm"), unit="word")):
        with pytest.raises(ValueError, match="word_ids"):
            collator([[5, 6, 7]])
