"""What masking needs to know about the ids, read once from a tokenizer or given by hand."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ..checks import integer, token_ids
from ..masking import Replacements
from ..ragged import Array

# Slots that a vocabulary reserves and no text produces: BERT's, Gemma's, ESM's and RoBERTa's.
_PLACEHOLDER = re.compile(r"\[unused\d+\]|<unused\d+>|<null_\d+>|madeupword\d{4}")


@dataclass(frozen=True)
class Vocabulary:
    size: int
    pad_id: int | None
    mask_id: int | None
    special_ids: tuple[int, ...]
    unknown_id: int | None = None
    unused_ids: tuple[int, ...] = ()
    pad_is_text: bool = False  # the padding id is also a real token, as when GPT-2 pads with EOS

    @classmethod
    def from_ids(
        cls, size: int, pad_id: int | None, mask_id: int | None, special_ids: Iterable[int]
    ) -> Vocabulary:
        size = integer("vocab_size", size, 1, 2**31)
        pad_id, mask_id = (
            None if value is None else integer(name, value, 0, size - 1)
            for name, value in (("pad_token_id", pad_id), ("mask_token_id", mask_id))
        )
        if pad_id is not None and pad_id == mask_id:
            raise ValueError(f"pad_token_id and mask_token_id must differ, but both are {pad_id}.")
        special = {*token_ids("special_token_ids", special_ids), pad_id, mask_id}
        vocabulary = cls(size, pad_id, mask_id, tuple(sorted(i for i in special if i is not None)))
        vocabulary.check("special_token_ids", vocabulary.special_ids)
        return vocabulary

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, tokens: list[str]) -> Vocabulary:
        added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        pad_id = tokenizer.pad_token_id
        return cls(
            size=len(tokens),
            pad_id=pad_id,
            mask_id=tokenizer.mask_token_id,
            special_ids=tuple(sorted(added.union(tokenizer.all_special_ids))),
            unknown_id=tokenizer.unk_token_id,
            unused_ids=tuple(i for i, t in enumerate(tokens) if not t or _PLACEHOLDER.fullmatch(t)),
            pad_is_text=pad_id is not None
            and pad_id in (tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.sep_token_id),
        )

    def check(self, name: str, ids: Any) -> None:
        """Refuse ids that the vocabulary does not have."""
        if getattr(ids, "dtype", None) != np.int32:
            ids = np.asarray(ids, np.int64)
        unsigned = ids.view(f"u{ids.itemsize}")  # in which negative ids are huge
        if np.maximum.reduce(unsigned, axis=None, initial=0) >= self.size:
            stranger = ids[(ids < 0) | (ids >= self.size)][0]
            raise ValueError(
                f"{name} holds the id {stranger}, outside the vocabulary (0 to {self.size - 1}). "
                "Build the collator from the tokenizer that made the data, after adding any tokens."
            )

    def table(self, ids: Iterable[int | None]) -> Array:
        """id -> whether it is one of `ids`. A lookup costs less than any comparison."""
        table = np.zeros(self.size, bool)
        table[[i for i in ids if i is not None]] = True
        return table

    @cached_property
    def is_delimiter(self) -> Array:
        """id -> whether it is a special token that stands for no text, such as [SEP]."""
        return self.table(set(self.special_ids) - {self.unknown_id})


def tokens_by_id(tokenizer: Any) -> list[str]:
    """The tokens in id order, with "" for any id that the tokenizer skips."""
    if not hasattr(tokenizer, "added_tokens_decoder"):
        raise TypeError(
            f"Expected a transformers tokenizer, got {tokenizer!r:.80}. Load one with "
            "AutoTokenizer.from_pretrained, or do without through MLMCollator.from_ids."
        )
    ids = tokenizer.get_vocab()
    tokens = [""] * (max(ids.values()) + 1)
    for token, index in ids.items():
        tokens[index] = token
    return tokens


# These two are cached because a rate schedule changes a collator's options at every step.


@lru_cache(maxsize=8)
def maskable(vocabulary: Vocabulary, no_mask_tokens: tuple[int, ...]) -> Array:
    """id -> whether it may be a target."""
    vocabulary.check("no_mask_tokens", no_mask_tokens)
    return ~vocabulary.table(vocabulary.special_ids + no_mask_tokens)


@lru_cache(maxsize=8)
def replacements(
    vocabulary: Vocabulary, random_tokens: tuple[int, ...] | None, *, any_id: bool
) -> Replacements:
    """What targets may be replaced by: ordinary tokens other than the original, or `any_id`."""
    if vocabulary.mask_id is None:
        raise ValueError(
            "The tokenizer has no mask token. Add one, or pass mlm=False to train a causal model."
        )
    barred = vocabulary.table(() if any_id else vocabulary.special_ids + vocabulary.unused_ids)
    if random_tokens is None:
        pool = np.flatnonzero(~barred)
    else:
        vocabulary.check("random_tokens", random_tokens)
        pool = np.array(random_tokens, np.int64)
        if barred[pool].any():
            raise ValueError(
                f"random_tokens holds the special or unused id {pool[barred[pool]][0]}. "
                'Leave it out, or use strategy="labml", which may insert any id.'
            )
    if any_id:
        return Replacements(vocabulary.mask_id, pool)
    return Replacements.avoiding_originals(vocabulary.mask_id, pool, vocabulary.size)
