"""Tokenizes texts in bulk, giving the ids of the tokenizer's own call.

Most words of a text are repeats, so where it is safe each distinct one is tokenized only once. That
is about twice as fast. It is safe if no token, and no rule of the tokenizer, can reach across the
place where a space follows a word, as with BERT's and GPT-2's pre-tokenizers.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from ..ragged import Array, Ragged
from ..vocabulary import scripts
from .cache import digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BATCH = 256  # texts. Tokenizing takes a hundred times their size in memory.
_PROBES = ["Hello,  wörld's 12th\n\tÉTÉ!", " leading", "كتاب 中文 ΟΔΟΣ\n", "MKTAYIAKQR"]


class Encoder:
    """Encodes texts. It never asks the tokenizer to truncate, which would be saved with it.

    `respelled` maps ids that must not come from a text, such as sentinels, to those that do.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, respelled: dict[int, list[int]] | None = None
    ) -> None:
        self._tokenizer, self._respelled = tokenizer, respelled or {}
        # This call also ends any truncation or padding that an earlier one left in the backend.
        self.keeps_line_breaks = "\n" in tokenizer.decode(self._probe("a\nb"))
        self.folds_case = self._probe("C") == self._probe("c") != [tokenizer.unk_token_id]
        self.spaces_letters = self._wants_spaces()
        settings = self._backend_settings()
        self._is_direct = settings is not None
        self._by_word = settings is not None and words_are_independent(settings)
        # A digest of all that decides the ids, wherever the tokenizer was loaded from.
        saved = json.dumps(settings or self._saved_files(), sort_keys=True)
        self.identity = digest(saved, self.spaces_letters, self._respelled)

    def __call__(self, texts: list[str]) -> tuple[Array, Array]:
        """The ids of all texts, with no special tokens, and how many each text has."""
        if self.spaces_letters:
            texts = [" ".join("".join(text.split())) for text in texts]
        try:
            return encode_by_word(texts, self._encode) if self._by_word else self._encode(texts)
        except Exception as error:  # `tokenizers` has no narrower class
            if "Missing [UNK] token" not in str(error):
                raise
            word = next((w for text in texts for w in text.split() if not self._probe(w)), "")
            raise ValueError(
                f"The tokenizer lacks {word!r:.40}, and has no unknown token to stand for it. Add "
                "either to it."
            ) from None

    def _probe(self, text: str) -> list[int]:
        """A text's ids, or none if a tokenizer without an unknown token fails on it."""
        with suppress(Exception):
            return self._by_call([text])[0]
        return []

    def _wants_spaces(self) -> bool:
        """Whether its tokens are single letters, which it knows only apart, as ProtBERT's are."""
        tokens = self._tokenizer.get_vocab().keys() - self._tokenizer.get_added_vocab().keys()
        letters = sorted({token.removeprefix("▁") for token in tokens} - {""})
        if any(len(token) > 1 and token[0] not in "[<" for token in letters):
            return False
        letters = [letter for letter in letters if letter.isalpha()][:3]
        joined, apart = (self._probe(gap.join(letters)) for gap in ("", " "))
        unknown = self._tokenizer.unk_token_id
        return (unknown in joined or not joined) and bool(apart) and unknown not in apart

    def _encode(self, texts: list[str]) -> tuple[Array, Array]:
        ids = [np.empty(0, np.int32)]
        sizes: list[int] = []
        for at in range(0, len(texts), _BATCH):
            batch = texts[at : at + _BATCH]
            rows = self._by_backend(batch) if self._is_direct else self._by_call(batch)
            if respelled := self._respelled:
                rows = [[i for each in row for i in respelled.get(each, (each,))] for row in rows]
            ids.append(np.fromiter(chain.from_iterable(rows), np.int32))
            sizes += map(len, rows)
        return np.concatenate(ids), np.array(sizes, np.int64)

    def _by_call(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _by_backend(self, texts: list[str]) -> list[list[int]]:
        backend = self._tokenizer.backend_tokenizer
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _backend_settings(self) -> dict[str, Any] | None:
        """The Rust tokenizer's settings, if there is one and the Python class adds nothing."""
        try:
            settings = json.loads(self._tokenizer.backend_tokenizer.to_str())
        except Exception:  # it is written in Python, wholly or in part
            return None
        probes = [*_PROBES, " ".join(self._tokenizer.all_special_tokens)]
        probes = list(filter(self._probe, probes))
        if not probes or self._by_backend(probes) != self._by_call(probes):
            return None
        splits_special = self._tokenizer.split_special_tokens
        return settings | {"decoder": None, "split_special_tokens": splits_special}

    def _saved_files(self) -> dict[str, Any]:
        with TemporaryDirectory() as folder:
            self._tokenizer.save_pretrained(folder)
            saved = {path.name: path.read_bytes() for path in Path(folder).glob("*.*")}
        settings = json.loads(saved.pop("tokenizer_config.json"))
        saved.pop("special_tokens_map.json", None)  # which repeats them, in either of two forms
        origin = {"is_local": None, "local_files_only": None}
        return settings | origin | {name: digest(content) for name, content in saved.items()}


Encode = Callable[[list[str]], tuple[Array, Array]]  # texts -> all their ids, and each one's count

_SPACE = ord(" ")
_DROP_SPACES = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_KEEP_SPACES_APART = {"NFC", "NFD", "Lowercase"}  # they make no space, and remove nothing
_BY_CHARACTER = {*_KEEP_SPACES_APART, "NFKC", "NFKD", "BertNormalizer", "StripAccents"}


def words_are_independent(settings: dict[str, Any]) -> bool:
    """Whether words can be tokenized one by one, by the `settings` of a tokenizer.json."""
    steps = _steps(settings["normalizer"], "normalizers")
    normalizers = {step["type"] for step in steps if not _swaps_letters(step)}
    first, *others = _steps(settings["pre_tokenizer"], "pretokenizers") or [{"type": None}]
    if first.get("pattern") == {"Regex": scripts.WORD} and first["behavior"] == "Isolated":
        splits = normalizers <= _KEEP_SPACES_APART
    elif first["type"] == "ByteLevel":
        splits = first["use_regex"] and normalizers <= _KEEP_SPACES_APART
    else:
        splits = first["type"] in _DROP_SPACES and normalizers <= _BY_CHARACTER
    only_splits_further = all(step["type"] in ("Split", "ByteLevel") for step in others)
    is_random = bool(settings["model"].get("dropout"))
    a_token_takes_a_space = any(
        token["rstrip"] or re.search(r"\S\s", token["content"])
        for token in settings["added_tokens"]
    )
    return splits and only_splits_further and not is_random and not a_token_takes_a_space


def _swaps_letters(step: dict[str, Any]) -> bool:
    """Whether a normalizer puts one letter for another, as those of our new tokenizers do."""
    pattern = step["pattern"] if step["type"] == "Replace" else {}
    is_letter = pattern.get("String", "").isalpha() or pattern.get("Regex") == scripts.FINAL_SIGMA
    return is_letter and step["content"].isalpha()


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
