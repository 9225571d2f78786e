"""`--new_vocabulary`: the tokenizer to move to, and the text on which the move is judged."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from itertools import filterfalse
from pathlib import Path

from tqdm.auto import tqdm
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ...checks import integer
from ...corpus.sources import sample
from ...corpus.tokenize import Encoder
from ...evaluation.compare import text_key
from .. import distributed
from .data import Data
from .tokenizer import SAMPLE_SIZE

VOCABULARY_SIZE = 16_000
_PASSAGES, _BYTES = 48, 96  # each token of each takes a pass of the model


def learned_like(old: PreTrainedTokenizerBase, data: Data) -> PreTrainedTokenizerBase:
    """A tokenizer with the algorithm, normalisation and special tokens of `old`, for the corpus.

    It is trained once, cached and sent to every rank, as two trainings give different ids.
    """
    job, split, weights = data.job, data.split, data.job.data.file_weights
    if data.is_tokenized or not old.is_fast:
        cause = "The data is tokenized" if data.is_tokenized else "The model's tokenizer is Python"
        raise ValueError(f"{cause}, so none can be learned. Name the new one: --tokenizer_name.")
    least = len(old.all_special_ids) + 1
    size = integer("--vocab_size", job.model.vocab_size or VOCABULARY_SIZE, least)

    def build(folder: Path) -> None:
        texts = data.passages.of(sample(data.sources.train, weights, SAMPLE_SIZE))
        kept = filterfalse(split.holds_out, texts)
        job.announce("Learning a vocabulary", has_bar=True)
        bar = tqdm(kept, "Learning a vocabulary", unit=" texts", disable=job.training.disable_tqdm)
        old.train_new_from_iterator(bar, size, show_progress=False).save_pretrained(folder)
        for copied in folder.glob("*.model"):  # SentencePiece's own file, with the old tokens
            copied.unlink()

    def trained() -> PreTrainedTokenizerBase:
        key = data.training_text_key, SAMPLE_SIZE, size, type(old).__name__, Encoder(old).identity
        entry = data.cache.entry("tokenizer", key, build)
        return AutoTokenizer.from_pretrained(entry, trust_remote_code=job.model.trust_remote_code)

    return distributed.run_on(job.training.process_index == 0, trained)[0]


def held_out_passages(data: Data) -> list[str]:
    """The openings of some held-out texts. No tokenizer has a say in which, or in their length."""
    if data.is_tokenized:
        return []
    texts: Iterable[str]
    if data.sources.validation:
        texts = sample(data.sources.validation, None, SAMPLE_SIZE)
    else:
        everything = data.passages.of(sample(data.sources.train, None, SAMPLE_SIZE))
        texts = filter(data.split.holds_out, everything)
    count = min(_PASSAGES, data.job.data.max_eval_samples or _PASSAGES)
    return heapq.nsmallest(count, {*map(_opening, texts)} - {""}, key=text_key)


def _opening(text: str) -> str:
    content = " ".join(text[: 2 * _BYTES].split()).encode()
    if len(content) > _BYTES:
        content = content[:_BYTES].rsplit(b" ", 1)[0]
    return content.decode(errors="ignore")
