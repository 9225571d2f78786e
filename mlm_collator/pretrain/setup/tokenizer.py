"""The tokenizer: a checkpoint's, one that was named, or a new one trained on the corpus."""

from __future__ import annotations

import json
from collections.abc import Iterable
from itertools import filterfalse
from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)
from tokenizers.processors import TemplateProcessing
from tqdm.auto import tqdm
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ...checks import integer
from ...collators.span_corruption import SENTINEL, sentinels_of
from ...corpus.sources import sample
from .. import distributed
from ..arguments import Job
from .data import Data

SAMPLE_SIZE = 2**27  # the characters that a new tokenizer learns from

_SPECIAL = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
_LONGEST_WORD = 100


def load_tokenizer(name: str, job: Job) -> PreTrainedTokenizerBase:
    fast = job.model.use_fast_tokenizer
    return AutoTokenizer.from_pretrained(name, use_fast=fast, **job.model.hub_arguments(name))


def new_tokenizer(data: Data, max_length: int) -> PreTrainedTokenizerBase:
    """Train once, cache the result and send it to every rank: two trainings give different ids."""
    job, split, passages = data.job, data.split, data.passages
    default_size = 4096 if job.data.is_builtin else 8192
    size = integer("--vocab_size", job.model.vocab_size or default_size, len(_SPECIAL) + 1)
    settings, weights = (job.model.tokenizer_type, size, job.model.lowercase), job.data.file_weights

    def build(folder: Path) -> None:
        texts = passages.of(sample(data.sources.train, weights, SAMPLE_SIZE))
        kept = filterfalse(split.holds_out, texts)
        bar = tqdm(kept, "Learning a vocabulary", unit=" texts", disable=job.training.disable_tqdm)
        train(bar, *settings).save(str(folder / "tokenizer.json"))

    def trained() -> str:
        key = data.identities, split.identity, passages, weights, settings, SAMPLE_SIZE
        entry = data.cache.entry("tokenizer", key, build)
        return (entry / "tokenizer.json").read_text(encoding="utf-8")

    (text,) = distributed.run_on(job.training.process_index == 0, trained)
    return wrap(Tokenizer.from_str(text), max_length)


def wrap(tokenizer: Tokenizer, max_length: int) -> PreTrainedTokenizerBase:
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_max_length=max_length,
        model_input_names=["input_ids", "attention_mask"],
        **_SPECIAL,
    )


def add_sentinels(tokenizer: PreTrainedTokenizerBase) -> None:
    """Add T5's hundred sentinel tokens, unless the tokenizer has some."""
    if not sentinels_of(tokenizer):
        names = map(SENTINEL.format, range(100))
        tokenizer.add_tokens(
            [AddedToken(name, special=True) for name in names], special_tokens=True
        )


def make_portable(folder: Path) -> None:
    """Give a saved tokenizer's class the name that transformers 4 and 5 both know."""
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes())
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        path.write_text(json.dumps(settings, indent=2) + "\n")


def train(texts: Iterable[str], kind: str, size: int, lowercase: bool = True) -> Tokenizer:
    settings: Any = {
        "vocab_size": size,
        # A byte-level token holds the space before its word, so the mask must take that in too.
        "special_tokens": [AddedToken(t, lstrip=t == "[MASK]") for t in _SPECIAL.values()],
        "show_progress": False,
    }
    words: Any
    trainer: Any
    if kind == "bpe":
        tokenizer = Tokenizer(models.BPE())
        words = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=words.alphabet(), **settings)
    elif kind == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        words = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        # A letter takes two ids, one to open a word and one to continue it.
        trainer = trainers.WordPieceTrainer(limit_alphabet=max(size // 2, 30), **settings)
    else:
        tokenizer = Tokenizer(models.WordLevel(unk_token="[UNK]"))
        words = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordLevelTrainer(**settings)

    # Accents stay: in most languages they tell words apart. Bytes can spell any white space too.
    cleaning: list[Any]
    if kind == "bpe":
        cleaning = [normalizers.Lowercase()] if lowercase else []
    else:
        cleaning = [normalizers.BertNormalizer(strip_accents=False, lowercase=lowercase)]
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), *cleaning])
    # WordPiece would turn a longer word, such as a whole protein, into one unknown token.
    bounded = pre_tokenizers.Split(Regex(f".{{1,{_LONGEST_WORD}}}"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, bounded])
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in ("[CLS]", "[SEP]")],
    )
    return tokenizer
