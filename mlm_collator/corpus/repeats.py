"""Most words of a text are repeats. Where it is safe, each distinct one is tokenized only once.

It is safe if no token, and no rule of the tokenizer, can reach across the place where a space
follows a word. That holds for BERT's and GPT-2's ways of splitting, and is read off their settings.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from ..ragged import Array, Ragged

Encode = Callable[[list[str]], tuple[Array, Array]]  # texts -> all their ids, and each one's count

_SPACE = ord(" ")
_DROP_SPACES = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_KEEP_SPACES_APART = {"NFC", "NFD", "Lowercase"}  # they make no space, and remove nothing
_BY_CHARACTER = {*_KEEP_SPACES_APART, "NFKC", "NFKD", "BertNormalizer", "StripAccents"}


def words_are_independent(settings: dict[str, Any]) -> bool:
    """`settings` is the content of a tokenizer.json."""
    normalizers = {step["type"] for step in _steps(settings["normalizer"], "normalizers")}
    first, *others = _steps(settings["pre_tokenizer"], "pretokenizers") or [{"type": None}]
    if first["type"] == "ByteLevel":
        splits = first["use_regex"] and normalizers <= _KEEP_SPACES_APART
    else:
        splits = first["type"] in _DROP_SPACES and normalizers <= _BY_CHARACTER
    return (
        splits
        and all(step["type"] == "Split" for step in others)
        and not settings["model"].get("dropout")
        and not any(
            t["rstrip"] or re.search(r"\S\s", t["content"]) for t in settings["added_tokens"]
        )
    )


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if stage is None else stage.get(key, [stage])


def encode_by_word(texts: list[str], encode: Encode) -> tuple[Array, Array]:
    """What `encode(texts)` gives, for a tokenizer whose words are independent."""
    encoded = [text.encode() for text in texts]
    content = b"".join(encoded)
    text_bounds = Ragged.of_sizes(np.fromiter(map(len, encoded), np.int64)).bounds
    begins = np.append(_spaces_after_words(np.frombuffer(content, np.uint8)), False)
    begins[text_bounds] = True
    bounds = np.flatnonzero(begins)

    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(content)]
    words = pa.Array.from_buffers(pa.large_string(), len(bounds) - 1, buffers).dictionary_encode()
    ids, sizes = encode(words.dictionary.to_pylist())
    which = words.indices.to_numpy()
    tokens = Ragged.of_sizes(sizes[which])
    ids = ids[tokens.ranges(Ragged.of_sizes(sizes).starts[which])]
    return ids, np.diff(tokens.bounds[bounds.searchsorted(text_bounds)])


def _spaces_after_words(utf8: Array) -> Array:
    """Whether each byte is a space that follows something which is certainly no white space."""
    found = utf8 == _SPACE
    found[1:] &= utf8[:-1] > _SPACE
    found[2:] &= utf8[:-2] != 0xC2  # the other white space characters open with these bytes
    found[3:] &= (utf8[:-3] < 0xE1) | (utf8[:-3] > 0xE3)
    return found
