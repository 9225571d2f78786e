"""What the benchmarks work on."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.trainer_pt_utils import get_length_grouped_indices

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
BERT_SIZE = 30522


@dataclass(frozen=True)
class Texts:
    """The corpora in a folder. With no folder there is only English, from Python's own docs."""

    folder: Path | None

    def lines(self, name: str = ENGLISH) -> list[str]:
        if self.folder is not None:
            return (self.folder / name).read_text(encoding="utf-8").splitlines()
        return builtin.paragraphs() if name.startswith("en_") else []


@cache
def tokenizer(name: str = "BERT", size: int = BERT_SIZE) -> Any:
    """A published one, or "numbers", which has `size` ids and needs no download."""
    if name != "numbers":
        return AutoTokenizer.from_pretrained(TOKENIZERS[name])
    special = {f"{role}_token": f"[{role}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    tokens = [*special.values(), *map(str, range(len(special), size))]
    words = models.WordLevel({token: id for id, token in enumerate(tokens)}, "[unk]")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), **special)


def random_paragraphs(
    count: int, longest: int, size: int = BERT_SIZE, shortest: int = 8
) -> datasets.Dataset:
    """Random ids of the "numbers" tokenizer. A batch of them is about 40% real tokens."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(longest / 3), 0.7, count).astype(int).clip(shortest, longest)
    rows = [[2, *rng.integers(5, size, length - 2).tolist(), 3] for length in lengths]
    return datasets.Dataset.from_dict({"input_ids": rows})


def grouped_by_length(rows: datasets.Dataset, batch_size: int) -> datasets.Dataset:
    """In the order of Trainer's length grouping."""
    lengths, generator = [len(ids) for ids in rows["input_ids"]], torch.Generator().manual_seed(0)
    return rows.select(get_length_grouped_indices(lengths, batch_size, generator=generator))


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
