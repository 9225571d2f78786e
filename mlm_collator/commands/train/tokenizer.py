"""The tokenizer: a checkpoint's, one that was named, or a new one trained on the corpus."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Any

from accelerate.utils import broadcast_object_list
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
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ...checks import integer
from .arguments import Job

MAX_TEXTS = 500_000  # that a new tokenizer learns from

_SPECIAL = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
_LONGEST_WORD = 100


def load_tokenizer(name: str, job: Job) -> Any:
    fast = job.model.use_fast_tokenizer
    return AutoTokenizer.from_pretrained(name, use_fast=fast, **job.model.hub_arguments(name))


def new_tokenizer(texts: Any, job: Job, max_length: int) -> Any:
    """Train on the main process and send the result round: two trainings give different ids."""
    default_size = 4096 if job.data.is_builtin else 8192
    size = integer("--vocab_size", job.model.vocab_size or default_size, len(_SPECIAL) + 1)
    trained = [""]
    if job.training.process_index == 0:
        sample = (row["text"] for row in islice(texts, MAX_TEXTS))
        trained = [train(sample, job.model.tokenizer_type, size, job.model.lowercase).to_str()]
    return wrap(Tokenizer.from_str(broadcast_object_list(trained)[0]), max_length)


def wrap(tokenizer: Tokenizer, max_length: int) -> Any:
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_max_length=max_length,
        model_input_names=["input_ids", "attention_mask"],
        **_SPECIAL,
    )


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

    # Accents stay: in most languages they tell words apart.
    cleaning = normalizers.BertNormalizer(True, kind != "bpe", False, lowercase)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), cleaning])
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
