"""Texts -> token ids, as the tokenizer's own call gives them but without its extras."""

from __future__ import annotations

import json
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
from tokenizers import Tokenizer

from ..ragged import Array
from .cache import digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BATCH = 256  # texts. Tokenizing takes a hundred times their size in memory.
_PROBES = ["Hello,  wörld's 12th\n\tÉTÉ!", " leading", "كتاب 中文 ΟΔΟΣ\n", "MKTAYIAKQR"]


class Encoder:
    """Leaves the tokenizer as it is: a call that truncates would be saved with it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._backend = self._own_backend()
        self.keeps_line_breaks = "\n" in tokenizer.decode(self._by_call(["a\nb"])[0])

    def __call__(self, texts: list[str]) -> tuple[Array, Array]:
        """The ids of all texts, with no special tokens, and how many each text has."""
        ids = [np.empty(0, np.int32)]
        sizes: list[int] = []
        for at in range(0, len(texts), _BATCH):
            batch = texts[at : at + _BATCH]
            rows = _by_backend(self._backend, batch) if self._backend else self._by_call(batch)
            ids.append(np.fromiter(chain.from_iterable(rows), np.int32))
            sizes += map(len, rows)
        return np.concatenate(ids), np.array(sizes, np.int64)

    def _by_call(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _own_backend(self) -> Tokenizer | None:
        """A copy of the Rust tokenizer, if there is one and the class adds nothing to it."""
        try:
            backend = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        except Exception:  # it is written in Python, wholly or in part
            return None
        backend.no_truncation()
        backend.no_padding()
        probes = [*_PROBES, " ".join(self._tokenizer.all_special_tokens)]
        return backend if _by_backend(backend, probes) == self._by_call(probes) else None

    def identity(self) -> str:
        """A digest of all that decides the ids, wherever the tokenizer was loaded from."""
        if self._backend:
            settings = json.loads(self._backend.to_str()) | {"decoder": None}
            return digest(json.dumps(settings, sort_keys=True))
        with TemporaryDirectory() as folder:
            self._tokenizer.save_pretrained(folder)
            saved = {path.name: path.read_bytes() for path in sorted(Path(folder).glob("*.*"))}
        settings = json.loads(saved.pop("tokenizer_config.json"))
        for origin in ("is_local", "local_files_only"):
            settings.pop(origin, None)
        return digest(saved, json.dumps(settings, sort_keys=True))


def _by_backend(backend: Tokenizer, texts: list[str]) -> list[list[int]]:
    return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
