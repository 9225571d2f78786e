"""Texts -> token ids, as the tokenizer's own call gives them but without its extras."""

from __future__ import annotations

import json
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from ..ragged import Array
from .cache import digest
from .repeats import encode_by_word, words_are_independent

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BATCH = 256  # texts. Tokenizing takes a hundred times their size in memory.
_PROBES = ["Hello,  wörld's 12th\n\tÉTÉ!", " leading", "كتاب 中文 ΟΔΟΣ\n", "MKTAYIAKQR"]


class Encoder:
    """It never asks the tokenizer to truncate, which would be saved with it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        # This call also ends any truncation or padding that an earlier one left in the backend.
        self.keeps_line_breaks = "\n" in tokenizer.decode(self._by_call(["a\nb"])[0])
        settings = self._backend_settings()
        self._is_direct = settings is not None
        self._by_word = settings is not None and words_are_independent(settings)
        # A digest of all that decides the ids, wherever the tokenizer was loaded from.
        self.identity = digest(json.dumps(settings or self._saved_files(), sort_keys=True))

    def __call__(self, texts: list[str]) -> tuple[Array, Array]:
        """The ids of all texts, with no special tokens, and how many each text has."""
        return encode_by_word(texts, self._encode) if self._by_word else self._encode(texts)

    def _encode(self, texts: list[str]) -> tuple[Array, Array]:
        ids = [np.empty(0, np.int32)]
        sizes: list[int] = []
        for at in range(0, len(texts), _BATCH):
            batch = texts[at : at + _BATCH]
            rows = self._by_backend(batch) if self._is_direct else self._by_call(batch)
            ids.append(np.fromiter(chain.from_iterable(rows), np.int32))
            sizes += map(len, rows)
        return np.concatenate(ids), np.array(sizes, np.int64)

    def _by_call(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _by_backend(self, texts: list[str]) -> list[list[int]]:
        backend = self._tokenizer.backend_tokenizer
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _backend_settings(self) -> dict[str, Any] | None:
        """Those of the Rust tokenizer, if there is one and the class adds nothing to it."""
        try:
            settings = json.loads(self._tokenizer.backend_tokenizer.to_str())
        except Exception:  # it is written in Python, wholly or in part
            return None
        probes = [*_PROBES, " ".join(self._tokenizer.all_special_tokens)]
        if self._by_backend(probes) != self._by_call(probes):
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
