"""A tokenizer's tokens as the bytes that they stand for, whichever way it marks words."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from .words import Spellings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Byte-level BPE writes a printable byte as itself, and numbers the others from U+0100 up.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_UNPRINTABLE = dict(enumerate(sorted(set(range(256)) - _PRINTABLE), start=0x100))
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def spell(tokenizer: PreTrainedTokenizerBase, tokens: list[str]) -> Spellings | None:
    """Spell out `tokens`, which are in id order. None if they carry no sign of word boundaries."""
    convention = convention_of(tokenizer, tokens)
    if convention is None:
        return None
    spelled, standalone = list(map(convention, tokens)), []
    closing = b" " if convention("x").endswith(b" ") else b""  # where the ends of words are marked
    for index, added in tokenizer.added_tokens_decoder.items():
        if index == tokenizer.unk_token_id:
            spelled[index] = convention("x")  # it stands for letters that the vocabulary lacks
        elif not added.content.startswith(("##", "▁")):
            spelled[index] = _whole_word(added.content) + closing
            if not added.special:
                standalone.append(index)
    return Spellings(spelled, standalone)


def convention_of(
    tokenizer: PreTrainedTokenizerBase, tokens: list[str]
) -> Callable[[str], bytes] | None:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = getattr(backend, "model", None)
    if type(model).__name__ == "WordLevel":
        return _whole_word
    prefix = getattr(model, "continuing_subword_prefix", None) or "##"
    suffix = getattr(model, "end_of_word_suffix", None) or "</w>"

    def word_piece(token: str) -> bytes:
        continues = token.startswith(prefix) and token != prefix
        return token.removeprefix(prefix).encode() if continues else _whole_word(token)

    def word_ending(token: str) -> bytes:
        return token.replace(suffix, " ").encode()

    # Any marker can occur by chance (Ġ is a Maltese letter), so the commonest one decides, and
    # only if it is too common for chance or the tokenizer names it.
    text = "\n" + "\n".join(tokens) + "\n"
    votes = {
        word_piece: text.count(f"\n{prefix}") - text.count(f"\n{prefix}\n"),
        word_ending: text.count(f"{suffix}\n"),
        _byte_level: text.count("\nĠ"),
        _sentence_piece: text.count("\n▁"),
        _continued: text.count("@@\n"),
    }
    winner = max(votes, key=votes.__getitem__)
    steps = f"{getattr(backend, 'pre_tokenizer', '')} {getattr(backend, 'decoder', '')}"
    named = {word_ending: suffix, _byte_level: "ByteLevel", _sentence_piece: "▁"}.get(winner)
    if votes[winner] > max(1, len(tokens) // 1000) or (named and named in steps):
        return winner
    # A WordPiece vocabulary with no continuation piece, such as one of k-mers, has whole words.
    return word_piece if type(model).__name__ == "WordPiece" else None


def _continued(token: str) -> bytes:
    """fastBPE and subword-nmt end every piece but a word's last with @@."""
    return (token[:-2] if token.endswith("@@") and token != "@@" else token + " ").encode()


def _whole_word(token: str) -> bytes:
    return b" " + token.encode()


def _byte_level(token: str) -> bytes:
    return token.translate(_UNPRINTABLE).encode("latin-1", "replace")


def _sentence_piece(token: str) -> bytes:
    byte = token.startswith("<0x") and _FALLBACK_BYTE.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
