"""What the benchmarks work on."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import datasets
from transformers import AutoTokenizer

from mlm_collator.corpus import builtin

TOKENIZERS = {
    "BERT": "google-bert/bert-base-uncased",
    "mBERT": "google-bert/bert-base-multilingual-cased",
    "RoBERTa": "FacebookAI/roberta-base",
    "ModernBERT": "answerdotai/ModernBERT-base",
    "T5": "google-t5/t5-small",
    "XLM-R": "FacebookAI/xlm-roberta-base",
}
ENGLISH = "en_train.txt"


@dataclass(frozen=True)
class Texts:
    """The corpora in a folder. With no folder there is only English, from Python's own docs."""

    folder: Path | None

    def lines(self, name: str = ENGLISH) -> list[str]:
        if self.folder is not None:
            return (self.folder / name).read_text(encoding="utf-8").splitlines()
        return builtin.paragraphs() if name.startswith("en_") else []


@cache
def tokenizer(name: str = "BERT") -> Any:
    return AutoTokenizer.from_pretrained(TOKENIZERS[name])


def rows_of_length(texts: Texts, lengths: list[int], **settings: Any) -> list[dict[str, Any]]:
    """Running text as BERT's tokenizer returns it, in rows of exactly these lengths."""
    words, rows, at = " ".join(texts.lines()).split(), [], 0
    for length in lengths:
        text = " ".join(words[at : at + length])  # a word is at least one token
        rows.append(dict(tokenizer()(text, truncation=True, max_length=length, **settings)))
        at = (at + length) % (len(words) - max(lengths))
    return rows


def paragraphs(lines: list[str], words: str = "BERT", **settings: Any) -> datasets.Dataset:
    """A row for each line."""
    return datasets.Dataset.from_dict(dict(tokenizer(words)(lines, verbose=False, **settings)))
