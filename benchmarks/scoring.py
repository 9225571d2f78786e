"""Pseudo-log-likelihood with BERT-base: its speed beside minicons, and its accuracy on BLiMP."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from transformers import AutoModelForMaskedLM, AutoTokenizer

from mlm_collator import score

from .inputs import Texts
from .results import Result

MODEL = "google-bert/bert-base-cased"
SENTENCES, PEER_BATCH = 96, 16


def measure(texts: Texts) -> Iterator[Result]:
    pairs = [line.split("\t")[1:] for line in texts.lines("blimp.tsv")[1::10]]
    if not pairs:
        print("Not measured. This needs blimp.tsv in the folder given as --data.")
        return
    model, tokenizer = (
        AutoModelForMaskedLM.from_pretrained(MODEL),
        AutoTokenizer.from_pretrained(MODEL),
    )
    ours = partial(score, model, tokenizer, progress=False)

    sentences = [good for good, _ in pairs[:: len(pairs) // SENTENCES + 1]]
    theirs, peer_seconds = _timed(_minicons(), sentences)
    values, seconds = _timed(lambda some: ours(some).log_likelihoods, sentences)
    detail = f"{peer_seconds:.0f} s / {seconds:.0f} s for {len(sentences)} sentences"
    yield Result("score, against minicons", peer_seconds / seconds, detail)
    yield Result("the largest difference in a score", abs(values - theirs).max(), "nats", "{:.0e}")

    good, bad = ours([text for pair in pairs for text in pair]).log_likelihoods.reshape(-1, 2).T
    yield Result("BLiMP pairs won", (good > bad).sum(), f"of every tenth, {len(pairs)}", "{:.0f}")


def _timed(work: Callable[[list[str]], Any], sentences: list[str]) -> tuple[Any, float]:
    work(sentences[:1])
    start = time.process_time()
    return np.asarray(work(sentences)), time.process_time() - start


def _minicons() -> Callable[[list[str]], list[float]]:
    try:
        from minicons.scorer import MaskedLMScorer
    except ImportError:
        raise SystemExit("This needs minicons: pip install minicons") from None
    scorer = MaskedLMScorer(MODEL, "cpu")
    scorer.tokenizer.batch_encode_plus = scorer.tokenizer.__call__  # gone in transformers 5

    def scores(sentences: list[str]) -> list[float]:
        batches = (sentences[at : at + PEER_BATCH] for at in range(0, len(sentences), PEER_BATCH))
        total = partial(scorer.sequence_score, reduction=lambda values: values.sum(0).item())
        return [value for batch in batches for value in total(batch)]

    return scores
