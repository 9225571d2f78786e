"""A task's examples as rows of token ids."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...batches.packing import Frame
from ...models.loading import pieces_of
from ...ragged import Array
from .examples import Example

LONGEST = 512  # tokens in a row
_BATCH = 64  # texts. Tokenizing takes a hundred times their size in memory.


class Row(NamedTuple):
    ids: Array
    token_types: Array | None = None  # of a pair, if the tokenizer marks its two texts
    word_starts: list[int] | None = None  # None if the row has one label

    @property
    def label_count(self) -> int:
        return 1 if self.word_starts is None else len(self.word_starts)


def encode(examples: list[Example], tokenizer: Any, limit: int) -> list[Row]:
    """A long text is truncated. A long list of words takes several rows, so each gets its tag."""
    if examples and examples[0].has_tags:
        return list(_rows_of_words(examples, tokenizer, limit))
    rows = []
    for at in range(0, len(examples), _BATCH):
        columns = list(zip(*(example.texts for example in examples[at : at + _BATCH]), strict=True))
        encoded = tokenizer(*map(list, columns), truncation=True, max_length=limit)
        has_types = len(columns) == 2 and "token_type_ids" in encoded
        for number, ids in enumerate(encoded["input_ids"]):
            types = np.array(encoded["token_type_ids"][number], np.int8) if has_types else None
            rows.append(Row(np.array(ids, np.int32), types))
    return rows


def count_cut(examples: list[Example], rows: list[Row], tokenizer: Any, limit: int) -> int:
    """How many of the examples have lost tokens in these, their rows."""
    if examples[0].has_tags:
        return 0
    full = [each for each, row in zip(examples, rows, strict=True) if len(row.ids) == limit]
    return sum(len(row.ids) > limit for row in encode(full, tokenizer, limit + 1))


def _rows_of_words(examples: list[Example], tokenizer: Any, limit: int) -> Iterator[Row]:
    frame = Frame.of(tokenizer)
    room = frame.room(limit)

    @cache
    def pieces(word: str) -> list[int]:
        return pieces_of(word, tokenizer)[:room] or [tokenizer.unk_token_id]

    def framed(ids: list[int], starts: list[int]) -> Row:
        return Row(np.array([*frame.opening, *ids, *frame.closing], np.int32), word_starts=starts)

    for example in examples:
        ids: list[int] = []
        starts: list[int] = []
        for word in example.texts:
            if len(ids) + len(pieces(word)) > room:
                yield framed(ids, starts)
                ids, starts = [], []
            starts.append(len(frame.opening) + len(ids))
            ids += pieces(word)
        yield framed(ids, starts)
