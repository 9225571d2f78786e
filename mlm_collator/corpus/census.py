"""Token counts of a source's rows, and checks that its tokenizer suits it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..ragged import Array
from ..vocabulary import Vocabulary
from .chunking import Tokenized

_TOLERATED = 0.05  # the share of unknown tokens
_USELESS = 0.5
_NAMED = 10


class Census(NamedTuple):
    counts: Array  # (vocabulary,) how often each id occurs
    longest: int
    rows: int

    @classmethod
    def of(cls, tables: Iterable[pa.Table], vocabulary: Vocabulary) -> Census:
        counts, longest, rows = np.zeros(vocabulary.size, np.int64), 0, 0
        for table in filter(len, tables):
            ids = pc.list_flatten(table["input_ids"]).to_numpy()
            vocabulary.check("The data", ids)
            counts += np.bincount(ids, minlength=vocabulary.size)
            longest = max(longest, pc.max(pc.list_value_length(table["input_ids"])).as_py() or 0)
            rows += len(table)
        return cls(counts, longest, rows)

    def unknown(self, vocabulary: Vocabulary) -> tuple[int, int]:
        """The number of unknown tokens, and the number of all tokens that stand for text."""
        unknown = 0 if vocabulary.unknown_id is None else self.counts[vocabulary.unknown_id]
        return int(unknown), int(self.counts[~vocabulary.is_delimiter].sum())


class Tally(NamedTuple):
    """What became of some texts when they were tokenized."""

    texts: int = 0
    single: int = 0  # the texts of one token
    tokens: int = 0
    cut_off: int = 0  # of those tokens
    characters: int = 0
    unread: int = 0  # further characters, which were cut off without being tokenized

    @classmethod
    def of(cls, pieces: list[str], done: Tokenized, unread: int) -> Tally:
        single, tokens = int((done.tokens == 1).sum()), int(done.tokens.sum())
        return cls(len(pieces), single, tokens, done.cut_off, sum(map(len, pieces)), unread)

    @classmethod
    def total(cls, tallies: Iterable[Tally]) -> Tally:
        return cls(*map(sum, zip(*tallies, strict=True)))

    @property
    def width(self) -> float | None:
        """The characters of a token, on average."""
        return self.characters / self.tokens if self.tokens else None

    def check(self, name: str) -> None:
        if self.single > self.texts / 2:
            warnings.warn(
                f"Most texts of {name} have one token each, and a row of one token has no context "
                "to learn from. For sequences, pass --tokenizer_type character or 6mer.",
                stacklevel=2,
            )


def check_unknown(sources: Mapping[str, Mapping[str, tuple[int, int]]]) -> None:
    """Refuse a source that is mostly unknown, and warn of a file. Each has (unknown, all)."""
    for name, own in sources.items():
        unknown = sum(count for count, _ in own.values())
        tokens = sum(count for _, count in own.values())
        if unknown > _USELESS * tokens:
            raise ValueError(
                f"{unknown / tokens:.0%} of the tokens in {name} are unknown to the tokenizer. Use "
                "one that was made for such text or, for a new one, a larger --vocab_size or "
                "another --tokenizer_type."
            )
    files = {name: pair for own in sources.values() for name, pair in own.items()}
    if all(unknown == tokens for unknown, tokens in files.values()):
        raise ValueError("The corpus has no token that the tokenizer knows. Check both.")
    poor = [name for name, (unknown, tokens) in files.items() if unknown > _TOLERATED * tokens]
    for name in sorted(poor, key=files.__getitem__, reverse=True)[:_NAMED]:
        warnings.warn(
            f"{files[name][0] / files[name][1]:.0%} of the tokens are unknown to the tokenizer in "
            f"{name}. Use one for this language, or a larger --vocab_size.",
            stacklevel=2,
        )
    if len(poor) > _NAMED:
        warnings.warn(f"{len(poor) - _NAMED:,} more files have many unknown tokens.", stacklevel=2)
