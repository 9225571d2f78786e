"""What masking needs to know about the ids, read once from a tokenizer or given by hand."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from .. import kernel
from ..checks import integer, token_ids
from ..ragged import Array
from .special import how_to_set

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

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
    # The ids of EOS and SEP, if a tokenizer has told them.
    ends: tuple[int | None, ...] | None = field(default=None, compare=False)
    # By role, how to give the tokenizer the pad or mask token that it lacks.
    advice: Mapping[str, str] = field(default_factory=dict, compare=False)

    @classmethod
    def from_ids(
        cls, size: int, pad_id: int | None, mask_id: int | None, special_ids: Iterable[int]
    ) -> Vocabulary:
        size = integer("vocab_size", size, 1, 2**31)
        if pad_id is not None:
            pad_id = integer("pad_token_id", pad_id, 0, size - 1)
        if mask_id is not None:
            mask_id = integer("mask_token_id", mask_id, 0, size - 1)
        if pad_id is not None and pad_id == mask_id:
            raise ValueError(f"pad_token_id and mask_token_id must differ, but both are {pad_id}.")
        special = {*token_ids("special_token_ids", special_ids), pad_id, mask_id}
        vocabulary = cls(size, pad_id, mask_id, tuple(sorted(i for i in special if i is not None)))
        vocabulary.check("special_token_ids", vocabulary.special_ids)
        return vocabulary

    @classmethod
    def from_tokenizer(
        cls, tokenizer: PreTrainedTokenizerBase, tokens: list[str] | None = None
    ) -> Vocabulary:
        """`tokens` spares reading them again, where `tokens_by_id` has been called already."""
        tokens = tokens or tokens_by_id(tokenizer)
        added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        pad_id = tokenizer.pad_token_id
        framing = (tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.sep_token_id)
        special_ids = added.union(tokenizer.all_special_ids)
        text_tokens = (token for index, token in enumerate(tokens) if index not in special_ids)
        if all(token == "▁" for token in text_tokens):  # which an empty T5 tokenizer has too
            raise ValueError(
                f"The tokenizer has only special tokens, {len(tokens)} in all, so it has not read "
                "its vocabulary. transformers 5 ignores vocab_file=. Load the folder that holds "
                "the file instead, as in BertTokenizerFast.from_pretrained(folder)."
            )
        has_eos = tokenizer.eos_token_id is not None
        lacking = [role for role in ("pad", "mask") if getattr(tokenizer, f"{role}_token") is None]
        return cls(
            size=len(tokens),
            pad_id=pad_id,
            mask_id=tokenizer.mask_token_id,
            special_ids=tuple(sorted(special_ids)),
            unknown_id=tokenizer.unk_token_id,
            unused_ids=tuple(i for i, t in enumerate(tokens) if not t or _PLACEHOLDER.fullmatch(t)),
            pad_is_text=pad_id is not None and pad_id in framing,
            ends=(tokenizer.eos_token_id, tokenizer.sep_token_id),
            advice={role: how_to_set(role, tokens, has_eos) for role in lacking},
        )

    def lack(self, role: str) -> str:
        """Two sentences for an error: that there is no such token, and what to do."""
        advice = self.advice.get(role, f"Pass {role}_token_id.")
        return f"The tokenizer has no {'padding' if role == 'pad' else role} token. {advice}"

    def check(self, name: str, ids: ArrayLike) -> None:
        """Refuse ids that the vocabulary does not have."""
        if kernel.enabled and kernel.compiled.in_range(ids, self.size):
            return
        if not isinstance(ids, np.ndarray) or ids.dtype != np.int32:
            ids = np.asarray(ids, np.int64)
        unsigned = ids.view(f"u{ids.itemsize}")  # in which negative ids are huge
        if np.maximum.reduce(unsigned, axis=None, initial=0) >= self.size:
            stranger = ids[(ids < 0) | (ids >= self.size)][0]
            raise ValueError(
                f"{name} holds the id {stranger}, outside the vocabulary (0 to {self.size - 1}). "
                "Build the collator from the tokenizer that made the data."
            )

    def table(self, ids: Iterable[int | None]) -> Array:
        """id -> whether it is one of `ids`. A lookup costs less than any comparison."""
        table = np.zeros(self.size, bool)
        table[[i for i in ids if i is not None]] = True
        return table

    @property
    def unattended_id(self) -> int:
        """The id that is padding wherever it stands, or -1 if no id is."""
        return -1 if self.pad_id is None or self.pad_is_text else self.pad_id

    @cached_property
    def is_delimiter(self) -> Array:
        """id -> whether it is a special token that stands for no text, such as [SEP]."""
        return self.table(set(self.special_ids) - {self.unknown_id})

    @cached_property
    def is_closing(self) -> Array:
        """id -> whether it closes a text. Of bare ids, any special one may but padding and mask."""
        return self.table(self.ends or set(self.special_ids) - {self.pad_id, self.mask_id})


def tokens_by_id(tokenizer: PreTrainedTokenizerBase) -> list[str]:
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


def same_vocabulary(one: PreTrainedTokenizerBase, other: PreTrainedTokenizerBase) -> bool:
    """Whether the tokenizers have the same tokens, with the same ones special."""
    tokens = tokens_by_id(one)
    if tokens != tokens_by_id(other):
        return False
    return Vocabulary.from_tokenizer(one, tokens) == Vocabulary.from_tokenizer(other, tokens)


def spelled(tokenizer: PreTrainedTokenizerBase | None, token_id: int) -> str:
    """A token as the vocabulary writes it, unless that hides the text, as byte-level BPE can."""
    if tokenizer is None or (token := tokenizer.convert_ids_to_tokens(token_id)) is None:
        return str(token_id)
    text = tokenizer.decode([token_id], clean_up_tokenization_spaces=False).strip()
    shown = token if text in token or "\ufffd" in text else text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)
