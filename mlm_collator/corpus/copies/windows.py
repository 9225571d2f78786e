"""Hashes of windows, which are runs of a few token ids within a text.

Ids leave out what the model cannot see, so no difference of spacing or layout changes a window's
hash unless the tokenizer keeps it. Nor does a token's letter case.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ...ragged import Array, Ragged
from ...vocabulary import Vocabulary

_BITS = 56  # in a window, at the tokens' frequencies: 6 tokens of prose, and 28 of DNA
_CHARACTERS = 27  # that six tokens of prose have
_LETTER_BITS = 6  # tokens that carry fewer are letters, if their text is not known
_LONGEST = 64  # tokens
_FEWEST_TOKENS = 10_000  # from which a source's own frequencies are taken
_BASE = 0x9E3779B97F4A7C15  # odd, so it has an inverse modulo 2**64


def window_length(counts: Sequence[Array], vocabulary: Vocabulary, width: float | None) -> int:
    """A length that is long enough for each source, given how often it has each id.

    The letters of a word foretell each other, and so carry about half of the bits that their
    frequencies show. Tokens whose mean `width` is few characters get up to twice the length.
    """

    def bits_per_token(own: Array) -> float:
        shares = own[own > 0] / own.sum()
        return float(-shares @ np.log2(shares))

    sources = [own[~vocabulary.is_delimiter] for own in counts]
    large = [own for own in sources if own.sum() >= _FEWEST_TOKENS]
    bits = min(map(bits_per_token, [np.sum(sources, axis=0), *large]))
    length = _BITS / max(bits, _BITS / _LONGEST)
    width = width or (1 if bits < _LETTER_BITS else _CHARACTERS)
    return math.ceil(max(length, min(_CHARACTERS / width, 2 * length)) - 0.01)


def codes_of(tokens: Mapping[str, int]) -> Array:
    """For each id, the lowest that is spelled alike but for its case and its opening space."""
    codes, lowest = np.arange(max(tokens.values()) + 1), dict[str, int]()
    for token, number in sorted(tokens.items(), key=itemgetter(1)):
        codes[number] = lowest.setdefault(token.lstrip("Ġ▁").lower(), number)
    return codes


class Windows(NamedTuple):
    """Every window of some texts. A text that is shorter than a window is one window."""

    texts: Ragged  # of ids
    by_text: Ragged  # of the windows' numbers
    length: int
    hashes: Array  # (windows,) none is negative

    @classmethod
    def of(cls, texts: Ragged, length: int, codes: Array | None = None) -> Windows:
        """A polynomial hash modulo 2**64, from running sums, so that any length costs the same."""
        count = len(texts.values)
        powers, inverse_powers = _powers(count.bit_length())
        terms = (texts.values if codes is None else codes.take(texts.values)).astype(np.uint64)
        terms += np.uint64(1)  # or the id 0 would leave no trace
        terms *= powers[1 : count + 1]
        sums = np.zeros(count + 1 + length, np.uint64)
        np.cumsum(terms, out=sums[1 : count + 1])

        hashes = np.subtract(sums[length:-1], sums[:count], out=terms)
        short = np.flatnonzero((texts.sizes > 0) & (texts.sizes < length))
        hashes[texts.starts[short]] = sums[texts.bounds[short + 1]] - sums[texts.starts[short]]
        hashes *= inverse_powers[:count]
        hashes >>= np.uint64(1)
        by_text = Ragged.of_sizes(np.maximum(texts.sizes - length + 1, texts.sizes > 0))
        return cls(texts, by_text, length, hashes.view(np.int64)[by_text.ranges(texts.starts)])

    @property
    def spans(self) -> tuple[Array, Array]:
        """Where each window starts and ends among the ids."""
        starts = self.by_text.ranges(self.texts.starts)
        return starts, starts + self.by_text.spread(np.minimum(self.texts.sizes, self.length))

    def without(self, is_unwanted: Array) -> Windows:
        """Less those of some texts."""
        by_text = Ragged.of_sizes(np.where(is_unwanted, 0, self.by_text.sizes))
        return self._replace(by_text=by_text, hashes=self.hashes[~self.by_text.spread(is_unwanted)])

    def text_of(self, windows: Array) -> Array:
        """The text that each of these ascending windows stands in."""
        return self.by_text.subset(windows).spread(np.arange(len(self.texts)))

    def count_texts(self, windows: Array, kinds: Array) -> tuple[Array, Array]:
        """The distinct `kinds` of these ascending windows, and how many texts have each."""
        pairs = np.sort(kinds * len(self.texts) + self.text_of(windows))
        distinct = pairs[np.diff(pairs, prepend=-1) > 0]
        return np.unique(distinct // max(len(self.texts), 1), return_counts=True)


@lru_cache(maxsize=4)
def _powers(bits: int) -> tuple[Array, Array]:
    """The first 2**bits powers of the base and of its inverse."""

    def of(base: int) -> Array:
        factors = np.full(2**bits, base, np.uint64)
        factors[0] = 1
        return np.cumprod(factors)

    return of(_BASE), of(pow(_BASE, -1, 2**64))
