"""Whether whole-word masking keeps its promises on real text.

Words are found in the text itself and matched to tokens by their offsets, so nothing here relies
on the collator's own idea of a word.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from mlm_collator import MLMCollator, audit
from mlm_collator.ragged import Array

from .inputs import TOKENIZERS, Texts, tokenizer

TOKENS = 3_000_000  # to mask in each case, in as many passes as that takes


def measure(texts: Texts) -> Iterator[dict[str, str]]:
    cases = [("English", "en_valid.txt", name) for name in TOKENIZERS]
    cases += [("Arabic", "ar_valid.txt", name) for name in ("mBERT", "RoBERTa", "XLM-R")]
    cases += [("Chinese, word_ids", "zh_pud.words.txt", name) for name in ("mBERT", "XLM-R")]
    cases += [("Chinese, ids alone", "zh_pud.txt", name) for name in ("mBERT", "XLM-R")]
    for language, file, name in cases:
        if lines := texts.lines(file):
            read = _READERS.get(file, _spaced)
            rows, words = zip(*(read(tokenizer(name), line) for line in lines), strict=True)
            yield {"text": language, "tokenizer": name, **_figures(tokenizer(name), rows, words)}


# Each reader returns an example, and the token positions of each of its words.
Reading = tuple[dict[str, Any], list[list[int]]]


def _spaced(tokenizer: Any, line: str) -> Reading:
    """A word is a run of letters and their marks."""
    encoded = tokenizer(line, return_offsets_mapping=True, verbose=False)
    starts, ends = np.array(encoded["offset_mapping"]).T
    words, at = [], 0
    for is_word, characters in groupby(line, _is_spaced_letter):
        start, at = at, at + len(list(characters))
        if is_word:
            words.append(np.flatnonzero((starts < at) & (ends > start)).tolist())
    return {"input_ids": encoded["input_ids"]}, words


def _is_spaced_letter(character: str) -> bool:
    script = unicodedata.name(character, "").split(" ")[0].split("-")[0]
    unspaced = script in ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "TIBETAN", "KHMER")
    return unicodedata.category(character)[0] in "LM" and not unspaced


def _segmented(tokenizer: Any, line: str) -> Reading:
    encoded = tokenizer(line.split("\t"), is_split_into_words=True)
    word_ids = encoded.word_ids()
    runs = groupby(range(len(word_ids)), word_ids.__getitem__)
    words = [list(run) for word, run in runs if word is not None]
    return {"input_ids": encoded["input_ids"], "word_ids": word_ids}, words


def _unsegmented(tokenizer: Any, line: str) -> Reading:
    return {"input_ids": tokenizer(line)["input_ids"]}, []


_READERS = {"zh_pud.words.txt": _segmented, "zh_pud.txt": _unsegmented}


def _figures(tokenizer: Any, rows: Any, words: Any) -> dict[str, str]:
    collator = MLMCollator(tokenizer, unit="word", seed=0)
    passes = -(-TOKENS // sum(len(row["input_ids"]) for row in rows))
    report = audit({"ours": collator}, rows, repeats=passes)["ours"]
    split = [f"{100 * share.value:.1f}" for share in (report.masked, report.random, report.kept)]

    sizes: list[int] = []
    hits: list[Array] = []  # (passes,) how many of a word's tokens are targets
    for row, places in zip(rows, words, strict=True):
        target = collator([row] * passes, "np")["labels"] != -100
        sizes += [len(word) for word in places if word]
        hits += [target[:, word].sum(1) for word in places if word]
    counts, size = np.reshape(hits, (-1, passes)), np.array(sizes)

    def chosen(among: Array) -> str:
        return f"{np.mean(counts[among] > 0):.1%}" if among.any() else "-"

    return {
        "rate": f"{report.rate.value:.2%}",
        "mask / random / keep": " / ".join(split),
        "words partly chosen": f"{np.count_nonzero(counts % size[:, None]):,}" if sizes else "-",
        "1-token words chosen": chosen(size == 1),
        "words of 3+ tokens chosen": chosen(size >= 3),
    }
