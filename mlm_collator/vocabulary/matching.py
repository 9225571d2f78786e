"""Matches the tokens of two vocabularies by the text that they stand for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from .ids import tokens_by_id
from .token_bytes import spell
from .words import has_letters_at_both_ends

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Each role, and the one that stands in for it in a tokenizer that lacks it.
_ROLES = {"bos": "cls", "eos": "sep", "cls": "bos", "sep": "eos"}
_ROLES |= {role: role for role in ("pad", "unk", "mask")}


def match(
    old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase
) -> tuple[dict[int, int], dict[int, list[int]]]:
    """By new id: the old id of each shared token, and the old pieces of each other one.

    Special tokens match by their role. The others match however a word's start is marked, so
    `##ing` is `ing` in byte-level BPE, and `the` is `Ġthe` or `▁the`.
    """
    before, after = _spellings(old), _spellings(new)
    by_token = {each: index for index, each in enumerate(before)}
    by_text = {text: index for index, (_, text) in enumerate(before)}
    shared = {
        index: by_token.get((token, text), by_text[text])
        for index, (token, text) in enumerate(after)
        if text in by_text
    }
    for role, other in _ROLES.items():
        own = getattr(new, f"{role}_token_id")
        known = [getattr(old, f"{each}_token_id") for each in (role, other)]
        if own is not None and known != [None, None]:
            shared[own] = next(each for each in known if each is not None)

    def pieces(text: bytes) -> list[int]:
        word = text.decode(errors="ignore")
        if not (word.startswith(" ") and word.encode() == text):
            return list(_longest_first(text, by_text))
        ids = old(word, add_special_tokens=False, verbose=False)["input_ids"]
        return [each for each in ids if each != old.unk_token_id]

    return shared, {i: pieces(text) for i, (_, text) in enumerate(after) if i not in shared}


def _spellings(tokenizer: PreTrainedTokenizerBase) -> list[tuple[str, bytes]]:
    """Each token with its bytes, which open with a space if it opens a word."""
    tokens = tokens_by_id(tokenizer)
    spellings = spell(tokenizer, tokens)
    texts = [token.encode() for token in tokens] if spellings is None else spellings.as_bytes()
    for index, token in enumerate(tokens):
        # WordPiece parts punctuation and Chinese characters from words, with or without a space.
        sign = token.removeprefix("##")
        is_apart = len(sign) == 1 and not has_letters_at_both_ends(sign)
        if index == tokenizer.unk_token_id or (is_apart and texts[index].strip() == sign.encode()):
            texts[index] = token.encode()
    return list(zip(tokens, texts, strict=True))


def _longest_first(text: bytes, ids: dict[bytes, int]) -> Iterator[int]:
    """The pieces of a part of a word, which no tokenizer takes by itself. It skips the unknown."""
    while text:
        size = next((size for size in range(len(text), 0, -1) if text[:size] in ids), 0)
        if size:
            yield ids[text[:size]]
        text = text[size or 1 :]
