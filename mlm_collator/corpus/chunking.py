"""Chunks texts into rows: blocks of running text, a text a row, or several packed into one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import datasets
import numpy as np
import pyarrow as pa

from ..batches.arrow import list_array
from ..batches.packing import Frame, pack_dataset
from ..ragged import Array, Ragged
from .cache import digest
from .copies.windows import codes_of
from .texts import Texts
from .tokenize import Encoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Kind = Literal["blocks", "lines", "packed"]


class Tokenized(NamedTuple):
    rows: pa.Table
    origins: Array  # (rows,) the text in which each row begins
    tokens: Array  # (texts,)
    unknown: Array  # (texts,) how many of those the tokenizer does not know
    cut_off: int  # the tokens that are in no row
    text_sizes: Array  # (texts,) how many of the rows' tokens each has, the special ones included

    @property
    def texts(self) -> Texts:
        return Texts(self.rows, self.text_sizes)


@dataclass(frozen=True)
class Passages:
    """Cuts long texts where a `RowFormat` would, before there is a tokenizer."""

    size: int  # in characters, roughly
    first_only: bool

    @classmethod
    def for_rows(cls, kind: Kind, length: int) -> Passages:
        return cls(max(2**14, 16 * length), first_only=kind == "lines")

    def of(self, records: Iterable[Any]) -> Iterator[Any]:
        """The passages of each text. A tokenized row stays as it is."""
        for record in records:
            if len(record) < self.size:
                yield record
                continue
            passages = list(cut(record, self.size))
            with_break = list(cut(record + "\n", self.size))
            if len(with_break) > len(passages):  # a layout that adds a line break cuts once more
                passages += with_break[-2:]
            yield from passages[:1] if self.first_only else passages


class RowFormat:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        kind: Kind,
        length: int,
        respelled: dict[int, list[int]] | None = None,
    ) -> None:
        self.tokenizer, self.kind, self.length = tokenizer, kind, length
        self._encode = Encoder(tokenizer, respelled)
        self._frame = Frame.of(tokenizer)
        self._room = self._frame.room(length)
        self._piece_size = Passages.for_rows(kind, length).size
        self._line_breaks = kind == "blocks" and self._encode.keeps_line_breaks

    @property
    def folds_case(self) -> bool:
        return self._encode.folds_case

    @cached_property
    def codes(self) -> Array:
        """What the search for copies takes each id for."""
        return codes_of(self.tokenizer.get_vocab())

    def identity(self) -> str:
        """A digest of all that decides what `pieces` and `tokenize` give."""
        shape = (self.kind, self._piece_size if self.kind == "packed" else self.length)
        special = self._frame, self.tokenizer.truncation_side, self.tokenizer.unk_token_id
        return digest(self._encode.identity, shape, special, self._line_breaks)

    def pieces(self, text: str) -> list[str]:
        """The parts of a text to tokenize: a long one is cut first."""
        if self._line_breaks:
            return list(cut(text + "\n", self._piece_size))
        pieces = [text]
        if len(text) > self._piece_size:
            first, *rest = cut(text, self._piece_size)
            pieces = [first.rstrip()]
            if self.kind != "lines":
                pieces += map(str.strip, rest)
        # Where line breaks are no tokens a line follows a space, which some tokenizers need to see.
        return [" " + piece for piece in pieces] if self.kind == "blocks" else pieces

    def unread(self, text: str) -> int:
        """The characters at a long text's end that `pieces` drops, as they can fit in no row."""
        is_cut = self.kind == "lines" and len(text) > self._piece_size
        return len(text) - len(next(cut(text, self._piece_size))) if is_cut else 0

    def tokenize(self, pieces: list[str]) -> Tokenized:
        """Rows framed by the special tokens. The last block may be short, and none is packed."""
        return self._laid_out(*self._encode(pieces))

    def texts(self, items: list[Any]) -> Texts:
        """Of pieces of text, or of rows that are tokenized already."""
        if items and isinstance(items[0], str):
            return self.tokenize(items).texts
        return Texts.of_rows(pa.Table.from_pylist(items))

    def without(self, texts: Texts, is_unwanted: Array) -> Texts:
        """Less some of the texts. Blocks are cut anew from the others."""
        if not is_unwanted.any():
            return texts
        rows = texts.tokens
        if np.array_equal(rows.sizes, texts.sizes):
            return texts.in_rows(~is_unwanted)
        opening, closing = map(len, self._frame)
        places = Ragged.of_sizes(rows.sizes - opening - closing).ranges(rows.starts + opening)
        sizes = Ragged.of_sizes(texts.sizes).subset(places).sizes
        ids = rows.values[places][~is_unwanted.repeat(sizes)]
        return self._laid_out(ids, sizes[~is_unwanted]).texts

    def _laid_out(self, ids: Array, sizes: Array) -> Tokenized:
        texts = Ragged.of_sizes(sizes)
        unknown = texts.subset(np.flatnonzero(ids == self.tokenizer.unk_token_id)).sizes
        rows, origins = texts, np.arange(len(texts))
        if self.kind == "blocks":
            rows = Ragged(np.append(np.arange(0, len(ids), self._room), len(ids)))
            origins = texts.bounds.searchsorted(rows.starts, "right") - 1
        elif self.kind == "lines":
            rows = Ragged.of_sizes(np.minimum(sizes, self._room))
            from_left = self.tokenizer.truncation_side == "left"
            ids = ids[rows.ranges(texts.bounds[1:] - rows.sizes if from_left else texts.starts)]
        cut_off = int(sizes.sum()) - len(ids)
        kept = texts if self.kind == "blocks" else rows
        text_sizes = self._framed_sizes(kept, origins)
        return Tokenized(self._framed(ids, rows), origins, sizes, unknown, cut_off, text_sizes)

    def _framed_sizes(self, texts: Ragged, origins: Array) -> Array:
        """Count a row's opening tokens for its first text, and its closing ones for its last."""
        opening, closing = map(len, self._frame)
        if self.kind != "blocks":
            return texts.sizes + opening + closing
        row_ends = np.minimum(np.arange(1, len(origins) + 1) * self._room, texts.bounds[-1])
        last_texts = texts.bounds.searchsorted(row_ends - 1, "right") - 1
        opens, closes = (np.bincount(each, minlength=len(texts)) for each in (origins, last_texts))
        return texts.sizes + opening * opens + closing * closes

    def _framed(self, ids: Array, rows: Ragged) -> pa.Table:
        opening, closing = self._frame
        framed = Ragged.of_sizes(rows.sizes + len(opening) + len(closing))
        tokens = np.empty(framed.bounds[-1], np.int32)
        tokens[rows.ranges(framed.starts + len(opening))] = ids
        tokens[framed.starts[:, None] + np.arange(len(opening))] = opening
        tokens[framed.bounds[1:, None] + np.arange(-len(closing), 0)] = closing
        return pa.table({"input_ids": list_array(tokens, framed.bounds)})

    def finished(self, rows: pa.Table) -> pa.Table:
        return self.pack(rows) if self.kind == "packed" and len(rows) else rows

    def pack(self, rows: pa.Table) -> pa.Table:
        in_memory = datasets.Dataset(rows, fingerprint="window")  # or it would hash them all
        return pack_dataset(in_memory, self.length, self.tokenizer).data.table


def cut(text: str, size: int) -> Iterator[str]:
    """A text in pieces of about `size` characters, each after the first opening with a space."""
    cuts, at = [0], 0
    while at + size < len(text):
        space = text.rfind(" ", at + size // 2, at + size)
        if space >= 0:
            cuts.append(space)
            at = space + 1
        else:
            at += size
            cuts.append(at)
    return (text[start:end] for start, end in pairwise([*cuts, len(text)]))
