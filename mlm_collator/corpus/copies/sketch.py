"""A sample of the windows that a model was trained on, which a later run can test text against."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from ...ragged import Array, Ragged
from .overlap import UNTESTED, Verdict
from .windows import Windows, codes_of

SLOTS = 2**20
EMPTY = 2**63 - 1
_SPARE = 15  # an entry's lowest bits, which count down once for each text that has the window


@dataclass
class Sketch:
    """Each slot keeps the lowest hash that fell into it. Checkpoints store these.

    So a window with that hash was trained on, one with a lower hash was not, and one with a higher
    hash cannot be tested. Most can be tested after a million tokens, and 1 in 100 after 100M.
    """

    length: int  # of its windows
    entries: Array = field(default_factory=lambda: np.full(SLOTS, EMPTY, np.int64))
    corpus: str = ""  # a digest of all that decided the training text
    held_out: str = ""  # and of what that run held out
    tokenizer: str = ""  # its tokenizer.json, if the model has had another since
    has_short_texts: bool = True  # whether those that are shorter than a window were noted
    has_codes: bool = True  # whether ids were taken for their `codes_of`

    @classmethod
    def of_nothing_known(cls, held_out: str) -> Sketch:
        return cls(1, np.zeros(SLOTS, np.int64), held_out=held_out)

    def add(self, training: Windows) -> None:
        slots, entries = slots_of(training.hashes), training.hashes | _SPARE
        low = np.flatnonzero(entries <= self.entries.take(slots) | _SPARE)
        slots, entries = slots[low], entries[low]
        np.minimum.at(self.entries, slots, entries)
        is_kept = entries == self.entries[slots] | _SPARE
        slots, counts = training.count_texts(low[is_kept], slots[is_kept])
        self.entries[slots] -= np.minimum(counts, self.entries[slots] & _SPARE)

    def verdict(self, texts: Ragged, tokenizer: PreTrainedTokenizerBase) -> Verdict:
        """On texts in the ids of this tokenizer."""
        own = Tokenizer.from_str(self.tokenizer) if self.tokenizer else tokenizer
        ids = texts if own is tokenizer else _translated(texts, tokenizer, own)
        codes = codes_of(own.get_vocab()) if self.has_codes else None
        windows = Windows.of(ids, self.length, codes)
        entries, sought = self.entries[slots_of(windows.hashes)], windows.hashes | _SPARE
        counts = np.where(sought < entries, 0, UNTESTED)
        counts = np.where(sought == entries | _SPARE, sought - entries, counts)
        if not self.has_short_texts:
            counts[windows.by_text.spread(windows.texts.sizes < self.length)] = UNTESTED
        return Verdict.of(windows, counts)


def _translated(texts: Ragged, source: PreTrainedTokenizerBase, target: Tokenizer) -> Ragged:
    target.no_padding()
    target.no_truncation()
    spelled = [source.decode(row, clean_up_tokenization_spaces=False) for row in texts.rows()]
    rows = [each.ids for each in target.encode_batch_fast(spelled, add_special_tokens=False)]
    ids = np.array([token for row in rows for token in row], np.int64)
    return Ragged.of_sizes(np.array(list(map(len, rows))), ids)


def slots_of(hashes: Array) -> Array:
    return (hashes >> 8) & (SLOTS - 1)


def entries_of(lowest: Array, ceiling: int = EMPTY) -> Array:
    """The slots with these entries, and with `ceiling` in the others."""
    entries = np.full(SLOTS, ceiling, np.int64)
    np.minimum.at(entries, slots_of(lowest), lowest)
    return entries
