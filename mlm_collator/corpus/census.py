"""Token counts of a source's rows, and a warning if many tokens are unknown."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..ragged import Array
from ..vocabulary import Vocabulary

_TOLERATED = 0.05  # the share of unknown tokens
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


def check_unknown(files: Mapping[str, tuple[int, int]]) -> None:
    """Warn of each file with many unknown tokens, given (unknown, all) for each."""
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
